"""Files that other tools leave among images, and that are no samples: masks, caches and statistics."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from .listing import suffix_of, without_suffix

MASKS = "masks of other images"
CACHES = "another tool's caches or statistics"

MASK_ENDING = re.compile(r"[-_. ](masklabel|condlabel|mask|seg|segmentation)(_\d+)?$", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"(.*[-_ ])?(masks|segmentations?|annotations?|trimaps?|labels|gt|ground[-_ ]?truths?)|((train|val|test)_)?mask",
    re.IGNORECASE,
)
CACHE_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt")
DOCUMENTATION = ("readme", "license", "licence")
SHARD_STATISTICS = "_stats.json"


def is_documentation(name: str) -> bool:
    return posixpath.basename(name).lower().startswith(DOCUMENTATION)


def masks_beside_images(images: Sequence[str]) -> list[str]:
    """a_mask.png, where there is also an a.jpg."""
    stems = list(map(without_suffix, images))
    present = set(stems)
    masks = []
    for name, stem in zip(images, stems, strict=True):
        ending = MASK_ENDING.search(stem[-20:])
        if ending and stem.removesuffix(ending[0]) in present:
            masks.append(name)
    return masks


def masks_in_folders(images: Sequence[str]) -> list[str]:
    """The files of a folder called masks or the like, where a folder beside it holds the same names."""
    folders = {posixpath.dirname(name) for name in images}
    candidates = set()
    for folder in folders:
        parts = folder.split("/")
        candidates |= {"/".join(parts[: depth + 1]) for depth, part in enumerate(parts) if MASK_FOLDER.fullmatch(part)}
    if not candidates:
        return []
    inside = defaultdict(list)
    beside = defaultdict(set)
    parents = {posixpath.dirname(candidate) for candidate in candidates}
    for name in images:
        parts = name.split("/")
        for depth, part in enumerate(parts[:-1]):
            parent = "/".join(parts[:depth])
            if posixpath.join(parent, part) in candidates:
                inside[parent, part].append(name)
            elif parent in parents and "mask" not in part.lower():  # mask/ and no_mask/ are classes
                beside[parent].add(without_suffix(parts[-1]))
    masks = []
    for (parent, _), names in inside.items():
        stems = [MASK_ENDING.sub("", without_suffix(posixpath.basename(name))) for name in names]
        if sum(stem in beside[parent] for stem in stems) >= 0.9 * len(names):
            masks += names
    return masks


def caches_beside_images(files: Sequence[str], images: Sequence[str]) -> list[str]:
    """Arrays that are named after an image, as a.npz and a_0512x0512_flux.npz are after a.jpg."""
    arrays = [name for name in files if suffix_of(name) in CACHE_SUFFIXES]
    if not arrays:
        return []
    stems = {*images, *map(without_suffix, images)}
    caches = []
    for name in arrays:
        stem = without_suffix(name)
        beginnings = [stem[: found.start()] for found in re.finditer("_|$", stem)]
        if stems.intersection(beginnings):
            caches.append(name)
    return caches


def counted_shards(files: Collection[str]) -> set[str]:
    """The shards that img2dataset wrote, each of which has its statistics beside it."""
    return {name.removesuffix(SHARD_STATISTICS) for name in files if name.endswith(SHARD_STATISTICS)}


def is_submission(name: str) -> bool:
    """Kaggle's example of an answer names the test images, with made-up labels."""
    return "submission" in posixpath.basename(name).lower()
