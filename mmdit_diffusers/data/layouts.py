"""Recognise how a folder keeps its data, and account for every file in it."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import digest_values
from . import litter
from .conditions import MissingColumn
from .decoding import IMAGE_SUFFIXES
from .listing import Listing, list_files, suffix_of, with_zips_opened, without_suffix, zip_members
from .readers import arrays, arrow
from .readers.folders import read_held_out, read_training
from .readers.inventory import Inventory
from .readers.partners import partner_files
from .readers.table_files import SEARCHED_BYTES, TABLE_SUFFIXES, is_declared
from .readers.webdataset import read_tars
from .records import Reader
from .splits import BESIDE_SPLITS, HELD_OUT, TRAIN, file_splits, pick_split, split_named

PACKED = {
    "parquet": re.compile(r"\.parquet$"),
    "Arrow": re.compile(r"\.arrow$"),
    "WebDataset": re.compile(r"\.(tar|tar\.gz|tgz)$"),
    "IDX": re.compile(r"[.-]idx\d-ubyte(\.gz)?$"),
    "npz": re.compile(r"\.npz$"),
}
SAVED_BY_DATASETS = ("state.json", "dataset_info.json", "dataset_dict.json")
ILLUSTRATIONS = 5  # so few pictures beside packed data belong to its README
IMAGE_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.DOTALL)

UNKNOWN = "not of a kind that is read"
BESIDE_DATA = "beside other data; give it as the data to read it"


def has_image_suffix(name: str) -> bool:
    return suffix_of(name) in IMAGE_SUFFIXES


def is_table(path: Path) -> bool:
    if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
        return False
    return path.suffix.lower() != ".parquet" or not arrow.embeds_images(list_files(path), path.name)


def list_data(path: Path) -> tuple[Listing, str | None]:
    """The files that a path stands for. A table stands for the folder of its images, and is returned too."""
    if not is_table(path):
        return list_files(path), None
    path = path.absolute()
    listing = list_files(path.parent)
    has_images = any(has_image_suffix(name) or suffix_of(name) in (".zip", ".npy") for name in listing.files)
    folder = path.parent.resolve()
    is_too_wide = Path.home().is_relative_to(folder.parent)
    if not has_images and not is_too_wide:  # as for annotations/captions.json
        return list_files(folder.parent), f"{folder.name}/{path.name}"
    if is_declared(path.name) and sum(is_declared(name) and "/" not in name for name in listing.files) == 1:
        return listing, None
    return listing, path.name


def add_sibling(listing: Listing, name: str) -> None:
    """The folder of conditioning images may lie beside the folder that was given."""
    root = listing.root.resolve()
    for folder in (listing.root / name, listing.root.parent / name):
        if folder.is_dir() and not folder.resolve().is_relative_to(root) and not root.is_relative_to(folder.resolve()):
            listing.sibling = list_files(folder)
            files = listing.sibling.files
            listing.sibling.files = [file for file in files if has_image_suffix(file) or suffix_of(file) == ".npy"]
            listing.stamp = digest_values(listing.stamp, listing.sibling.stamp)
            return


def find_images(listing: Listing) -> list[str]:
    """Files are known by their suffix, or by their content where they have none."""
    images = []
    for name in listing.files:
        suffix = suffix_of(name)
        if suffix in IMAGE_SUFFIXES or (
            (not suffix or suffix[1:].isdigit()) and listing.exists(name) and IMAGE_MAGIC.match(listing.read(name, 12))
        ):
            images.append(name)
    return images


def packed_kind(name: str) -> str | None:
    return next((kind for kind, ending in PACKED.items() if ending.search(name.lower())), None)


def count_zipped_images(path: Path) -> int:
    try:
        return sum(map(has_image_suffix, zip_members(path)))
    except UserError:  # it is named among the files that were left out
        return 0


def open_zips(listing: Listing) -> Listing:
    """Archives are read where they are the data. Beside unpacked data they are taken for its download or backup."""
    zips = [name for name in listing.files if suffix_of(name) == ".zip"]
    if not zips or any(map(packed_kind, listing.files)):
        return listing
    loose = [name for name in listing.files if has_image_suffix(name)]
    if not loose:
        return with_zips_opened(listing, zips)
    if all(split_named(posixpath.dirname(name)) not in (TRAIN, None) for name in loose):  # train.zip beside test/
        return with_zips_opened(listing, [name for name in zips if split_named(name) == TRAIN])
    if len(loose) > ILLUSTRATIONS:
        return listing
    for name in zips:
        count = count_zipped_images(listing.root / name)
        if count > ILLUSTRATIONS and split_named(name) in (TRAIN, None):
            raise UserError(
                f"{listing.root} mixes {len(loose)} images and {name}, which holds {count:,}. Give "
                f"{listing.root / name} as the data, or move it away to train on the others."
            )
    return listing


def find_caches(listing: Listing, images: Sequence[str], flags: DataConfig) -> list[str]:
    caches = litter.caches_beside_images(listing.files, images)
    if len(images) <= ILLUSTRATIONS:  # set.png may be the preview of set.npz
        caches = [name for name in caches if suffix_of(name) != ".npz" or not arrays.holds_images(listing, name, flags)]
    shards = litter.counted_shards(listing.files)
    if shards:
        tars = {without_suffix(name) for name in listing.files if suffix_of(name) == ".tar"}
        with_images = shards & {*tars, *map(posixpath.dirname, images)}
        caches += [shard + litter.SHARD_STATISTICS for shard in sorted(shards)]
        caches += [name for name in listing.files if name.removesuffix(".parquet") in with_images]
    return caches


def find_packed(
    listing: Listing, names: Sequence[str], images: Sequence[str], flags: DataConfig
) -> dict[str, list[str]]:
    """The packed files among `names`, by kind."""
    found: dict[str, list[str]] = {}
    for name in names:
        if kind := packed_kind(name):
            found.setdefault(kind, []).append(name)
    has_other_data = bool(images) or len(found) > 1
    if has_other_data and "parquet" in found and not arrow.embeds_images(listing, found["parquet"][-1]):
        del found["parquet"]
    if len(images) > ILLUSTRATIONS or len(found) > 1:
        found.pop("Arrow", None)  # `datasets` caches what it has read from the others
    if len(found) > 1 or (found and len(images) > ILLUSTRATIONS):
        kinds = [f"{kind} ({files[0]})" for kind, files in found.items()]
        if images:
            kinds.append(f"{len(images)} images")
        raise UserError(f"{listing.root} mixes {' and '.join(kinds)}; point to the folder or file that you mean.")
    if len(found.get("npz", [])) > 1:  # statistics may lie beside the images
        stacks = [name for name in found["npz"] if split_named(name) or arrays.holds_images(listing, name, flags)]
        found["npz"] = stacks or found["npz"]
    return found


def read_packed(
    listing: Listing, kind: str, names: Sequence[str], flags: DataConfig, held_out: bool, unused: dict[str, str]
) -> Reader | None:
    splits = file_splits(names)
    chosen = pick_split(splits, held_out)
    unused |= {name: HELD_OUT if split else BESIDE_SPLITS for name, split in splits.items()}
    for name in chosen:
        del unused[name]
    if kind == "npz":
        return arrays.read_npz(listing, chosen or names, flags, held_out_inside=held_out and not chosen)
    if not chosen:
        return None
    if kind == "parquet":
        return arrow.read_parquet(listing, chosen, flags)
    if kind == "WebDataset":
        return read_tars(listing, chosen, flags)
    if kind == "IDX":
        return arrays.read_idx(listing, chosen, flags)
    for name in listing.files:
        if posixpath.basename(name) in SAVED_BY_DATASETS:
            del unused[name]
    return arrow.read_saved(listing, chosen, flags)


def nothing_to_read(listing: Listing) -> UserError:
    counts = Counter(suffix_of(name) or "unnamed" for name in listing.files)
    found = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(5))
    return UserError(
        f"{listing.root} holds no images, and no zip, parquet, Arrow, tar, IDX, npz or npy files. "
        f"It has: {found or 'no files'}."
    )


def listed_arrays(listing: Listing, names: Sequence[str], table: str | None) -> list[str]:
    """The npy and npz files, if they are what the table names: each of them is then one image."""
    files = [name for name in names if suffix_of(name) in (".npy", ".npz")]
    tables = [table] if table else list(filter(is_declared, names))
    if not files or not tables or len(find_images(listing)) > len(files):
        return []
    beginning = listing.read(tables[0], SEARCHED_BYTES)
    return files if any(posixpath.basename(name).encode() in beginning for name in files[:100]) else []


def read_folder(folder: Inventory) -> Reader | None:
    return read_held_out(folder) if folder.held_out else read_training(folder)


def choose_reader(
    listing: Listing, table: str | None, flags: DataConfig, held_out: bool, unused: dict[str, str]
) -> Reader | None:
    images = find_images(listing)
    partners = []
    if flags.conditioning_image_column:
        arrays_too = [*images, *(name for name in listing.files if suffix_of(name) == ".npy")]
        partners = partner_files(arrays_too, flags.conditioning_image_column)
    are_images = {*images, *partners}
    others = [name for name in listing.files if name not in are_images]
    if partners:
        are_partners = set(partners)
        images = [name for name in images if name not in are_partners]
        unused |= dict.fromkeys(partners, BESIDE_DATA)
    for name in others:
        if packed_kind(name) or suffix_of(name) in (".zip", ".npy"):
            unused[name] = BESIDE_DATA
        elif not litter.is_documentation(name):
            unused[name] = UNKNOWN
    unused |= dict.fromkeys(find_caches(listing, images, flags), litter.CACHES)
    others = [name for name in others if unused.get(name) != litter.CACHES]

    if listed := listed_arrays(listing, others, table):
        return read_folder(Inventory(listing, [*images, *listed], partners, table, flags, held_out, unused))
    packed = {} if table else find_packed(listing, others, images, flags)
    npy_files = [name for name in others if suffix_of(name) == ".npy"]
    if npy_files and not packed and len(images) <= ILLUSTRATIONS:
        if arrays.are_single_images(listing, npy_files, flags) and len(npy_files) > len(images):
            unused |= dict.fromkeys(images, BESIDE_DATA)
            images = npy_files
        elif not images or any(arrays.is_long_stack(listing, name, ILLUSTRATIONS) for name in npy_files):
            unused |= dict.fromkeys(images, BESIDE_DATA)
            return arrays.read_npy(listing, npy_files, flags, held_out, unused)
    if packed:
        [(kind, names)] = packed.items()
        unused |= dict.fromkeys(images, BESIDE_DATA)
        return read_packed(listing, kind, names, flags, held_out, unused)
    if not images:
        raise nothing_to_read(listing)
    return read_folder(Inventory(listing, images, partners, table, flags, held_out, unused))


def recognise(listing: Listing, table: str | None, flags: DataConfig, held_out: bool) -> Reader | None:
    """The reader for the training split, or for the held-out one if the data has it."""
    unused: dict[str, str] = {}
    try:
        reader = choose_reader(open_zips(listing), table, flags, held_out, unused)
    except MissingColumn:
        if not held_out:
            raise
        return None  # a competition's test images come without their labels
    if reader and not held_out:
        reader.unused = unused
    return reader
