"""List a folder, pick its training or held-out split, and recognise the layout."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..config.data import DataConfig
from ..errors import UserError
from .images import IMAGE_SUFFIXES
from .readers.arrays import read_idx, read_npz
from .readers.arrow import read_parquet
from .readers.folders import TABLE_NAMES, read_folder
from .readers.webdataset import read_tars
from .records import Reader, natural_order, normal

LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "thumbs.db", "desktop.ini"}
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test", "t10k": "test"}
SPLITS |= {"val": "val", "valid": "val", "validation": "val"}
PACKED = {
    "parquet": r"\.parquet$",
    "WebDataset": r"\.(tar|tar\.gz|tgz)$",
    "IDX": r"[.-]idx\d-ubyte(\.gz)?$",
    "npz": r"\.npz$",
}


@dataclass
class Listing:
    root: Path
    files: list[str]  # relative, with forward slashes
    stamp: str  # changes whenever any file does


def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
    if (real := os.path.realpath(folder)) in above:  # a link back to a folder that contains it
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: natural_order(normal(entry.name)))
    for entry in entries:
        if entry.name.startswith((".", "~$")) or entry.name.lower() in LITTER:
            continue
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, version(entry.stat())
        elif entry.is_symlink() and not Path(entry.path).exists():
            yield prefix + entry.name, "broken link"  # to be reported, if it is named like an image


def version(status: os.stat_result) -> str:
    # ctime notices a replacement that kept the size and the modification time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def list_files(path: Path) -> Listing:
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    path = path.absolute()
    if path.name.lower() in TABLE_NAMES:
        path = path.parent
    root, files, stamp = path if path.is_dir() else path.parent, [], hashlib.sha256()
    for name, state in walk(str(path), "", frozenset()) if path.is_dir() else [(path.name, version(path.stat()))]:
        files.append(name)
        stamp.update(os.fsencode(f"{name}\0{state}\0"))
    return Listing(root, files, stamp.hexdigest()[:20])


def is_image(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in IMAGE_SUFFIXES


def pick_split(splits: dict[str, str | None], held_out: bool) -> list[str]:
    present = set(splits.values())
    if "train" not in present:
        return [] if held_out else list(splits)
    wanted = ("test" if "test" in present else "val") if held_out else "train"
    return [name for name, split in splits.items() if split == wanted]


def split_in_name(name: str) -> str | None:
    return next((SPLITS[word] for word in reversed(re.split(r"[/_. -]", name.lower())) if word in SPLITS), None)


def read_loose(listing: Listing, images: Sequence[str], flags: DataConfig, held_out: bool) -> Reader | None:
    root, files = listing.root, listing.files
    shared = posixpath.commonpath([posixpath.dirname(name) for name in images])
    below = len(shared) + bool(shared)
    tops = {name[below:].split("/")[0] for name in images if "/" in name[below:]}
    others = {top for top in tops if top.lower() not in SPLITS}
    splits = {top: SPLITS[top.lower()] for top in tops - others}
    # Beside other classes, a folder called train holds pictures of trains.
    if others and {"train"} < set(splits.values()):
        raise UserError(f"{root} holds splits and also {', '.join(sorted(others)[:5])}; point to its train folder.")
    if others or "train" not in splits.values():
        if posixpath.basename(shared).lower() in SPLITS and not any(
            posixpath.basename(name).lower() in TABLE_NAMES and not name.startswith(shared) for name in files
        ):  # a lone split is no class
            root, images = root / shared, [name[below:] for name in images]
            files = [name[below:] for name in files if name.startswith(shared + "/")]
        return None if held_out else read_folder(root, files, images, flags)
    chosen = pick_split(dict(splits), held_out)
    if not chosen:
        return None
    prefix = posixpath.join(shared, min(chosen), "")
    tables = [name for name in files if posixpath.basename(name).lower() in TABLE_NAMES]
    if any(
        prefix.startswith(posixpath.join(posixpath.dirname(name), "")) and not name.startswith(prefix)
        for name in tables
    ):
        # One table above the splits lists them all.
        everything = read_folder(root, files, images, flags)
        records = [record for record in everything.records() if record.source.startswith(prefix)]
        return Reader(everything.layout, lambda: iter(records), len(records), seekable=True)
    files = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
    return read_folder(root / prefix, files, list(filter(is_image, files)), flags)


def recognise(listing: Listing, flags: DataConfig, held_out: bool) -> Reader | None:
    """The reader for the training split, or for the held-out one if the data has it."""
    root = listing.root
    found = {kind: [name for name in listing.files if re.search(end, name, re.I)] for kind, end in PACKED.items()}
    images = list(filter(is_image, listing.files))
    found = {kind: names for kind, names in found.items() if names}
    if len(found) > 1 or (found and len(images) > 5):  # a few pictures beside packed data illustrate its README
        kinds = [f"{kind} ({names[0]})" for kind, names in found.items()] + [f"{len(images)} images"] * bool(images)
        raise UserError(f"{root} mixes {' and '.join(kinds)}; point to the folder or file that you mean.")
    if not found:
        if not images:
            raise UserError(f"{root} holds no images, and no parquet, tar, IDX or npz files.")
        return read_loose(listing, images, flags, held_out)
    [(kind, names)] = found.items()
    chosen = pick_split({name: split_in_name(name) for name in names}, held_out)
    if kind == "npz":
        return read_npz(root, chosen or names, flags, held_out and not chosen)
    readers = {"parquet": read_parquet, "WebDataset": read_tars, "IDX": read_idx}
    return readers[kind](root, chosen, flags) if chosen else None
