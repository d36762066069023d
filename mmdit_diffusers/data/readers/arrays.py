"""Stacks of images in npz, npy and IDX files."""

import gzip
import posixpath
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...config.data import DataConfig
from ...errors import UserError
from ..bands import MAX_BANDS, bands_last, check_bands
from ..conditions import IMAGE_COLUMNS, Condition, find_column
from ..damage import as_text, reading
from ..listing import Listing, suffix_of, without_suffix
from ..records import Reader, Record
from ..splits import HELD_OUT, SPLITS, TRAIN, choose_split, file_splits, pick_split

IMAGE_KEYS = (*IMAGE_COLUMNS, "x", "data", "arr_0", "imgs")
LABEL_KEYS = ("y", "arr_1", "targets")
SPLIT_WORDS = "|".join(SPLITS)
KEY = re.compile(f"(?:({SPLIT_WORDS})[-_])?(.*?)(?:[-_]({SPLIT_WORDS}))?", re.DOTALL)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
ALPHA_SAMPLE = 1000


def as_images(array: np.ndarray, where: str) -> np.ndarray:
    """(N, H, W, C)."""
    if not array.size or array.dtype.kind not in "buif" or array.ndim not in (3, 4):
        raise UserError(f"{where}: images must be numbers shaped (N, H, W) or (N, H, W, C), not {array.shape}.")
    images = bands_last(array)
    try:
        check_bands(images[:: max(1, len(images) // ALPHA_SAMPLE)])
    except UserError as error:
        raise UserError(f"{where}, shaped {array.shape}, {error}.") from error
    return images


def is_one_hot(array: np.ndarray) -> bool:
    if array.ndim != 2 or array.shape[1] < 2 or array.dtype.kind not in "buif":
        return False
    return bool((np.count_nonzero(array, axis=1) == 1).all() and (array.max(axis=1) == 1).all())


def as_values(array: np.ndarray, count: int, condition: Condition, where: str) -> list[object]:
    if condition.label and is_one_hot(array):
        array = array.argmax(axis=1)
    if array.shape == (count, 1):
        array = array[:, 0]
    has_several_captions = condition.caption and array.ndim == 2 and array.dtype.kind == "U"
    if array.shape[:1] != (count,) or (array.ndim > 1 and not has_several_captions):
        shapes = f"{count} images but {condition.column} of shape {array.shape}"
        raise UserError(f"{where} has {shapes}; it needs one value for each image.")
    return [as_text(value, where) if isinstance(value, bytes) else value for value in array.tolist()]


class Stack(NamedTuple):
    name: str
    images: np.ndarray  # (N, H, W, C)
    condition: Condition
    values: Sequence[object]

    @classmethod
    def of(cls, name: str, array: np.ndarray, columns: Mapping[str, np.ndarray], flags: DataConfig) -> "Stack":
        images = as_images(array, name)
        if flags.label_column == "folder" and "folder" not in columns:  # one file for each class
            label = posixpath.basename(without_suffix(name))
            return cls(name, images, Condition(label="folder"), [label] * len(images))
        condition = Condition.among(list(columns), flags, name)
        if condition.column is None:
            return cls(name, images, condition, [None] * len(images))
        return cls(name, images, condition, as_values(columns[condition.column], len(images), condition, name))


def stack_reader(layout: str, stacks: Sequence[Stack], class_names: Sequence[str] | None = None) -> Reader:
    def records() -> Iterator[Record]:
        for stack in stacks:
            for index, (image, value) in enumerate(zip(stack.images, stack.values, strict=True)):
                yield from stack.condition.records(f"{stack.name}#{index}", image, value)

    arrays = [stack.images for stack in stacks]
    label_column = stacks[0].condition.label
    return Reader(layout, records, sum(map(len, arrays)), class_names, label_column=label_column, stacks=arrays)


class Keys(NamedTuple):
    """The arrays that belong to one split, among those of an npz file or a folder of npy files."""

    image: str | None
    columns: dict[str, str]  # each column's key
    has_splits: bool


def parse_key(key: str) -> tuple[str | None, str]:
    """The split, and the rest of the name."""
    match = KEY.fullmatch(key.lower())
    assert match
    return SPLITS.get(match[1] or match[3]), match[2]


def sort_keys(keys: Sequence[str], flags: DataConfig, held_out: bool, where: str) -> Keys:
    """Keras keeps both splits together, as x_train, y_train, x_test and y_test."""
    splits = {}
    bare = {}
    for key in keys:
        splits[key], bare[key] = parse_key(key)
    wanted = choose_split(splits.values(), held_out)
    chosen = {bare[key]: key for key in keys if splits[key] in (wanted, None)}
    image = find_column(list(chosen), flags.image_column, IMAGE_KEYS, "--image_column", where)
    columns = {"label" if name in LABEL_KEYS else name: key for name, key in chosen.items() if name != image}
    return Keys(chosen.get(image or ""), columns, has_splits=wanted is not None and wanted in splits.values())


def needed_columns(keys: Keys, flags: DataConfig, where: str) -> list[str]:
    if flags.label_column == "folder" and "folder" not in keys.columns:
        return []
    return list(filter(None, Condition.among(list(keys.columns), flags, where)))


def holds_images(listing: Listing, name: str, flags: DataConfig) -> bool:
    """Whether an npz file has an array that is named as images are."""
    with reading(listing.describe(name)), listing.open(name) as stream, np.load(stream, allow_pickle=False) as file:
        return bool(flags.image_column) or any(parse_key(key)[1] in IMAGE_KEYS for key in file)


def read_npz(listing: Listing, names: Sequence[str], flags: DataConfig, held_out_inside: bool) -> Reader | None:
    stacks = []
    for name in names:
        with reading(listing.describe(name)), listing.open(name) as stream, np.load(stream, allow_pickle=False) as file:
            keys = sort_keys(list(file), flags, held_out_inside, name)
            if held_out_inside and not (keys.image and keys.has_splits):
                return None
            if keys.image is None:  # a file of one split may repeat that split's name in its keys
                keys = sort_keys(list(file), flags, True, name)
            if keys.image is None:
                raise UserError(f"{name}: name the images among {', '.join(file)} with --image_column.")
            columns = {column: file[keys.columns[column]] for column in needed_columns(keys, flags, name)}
            stacks.append(Stack.of(name, file[keys.image], columns, flags))
    return stack_reader("npz", stacks)


def load_npy(listing: Listing, name: str) -> np.ndarray:
    with reading(listing.describe(name)):
        if name not in listing.members:
            return np.asarray(np.load(listing.root / name, mmap_mode="r", allow_pickle=False))
        with listing.open(name) as stream:
            return np.load(stream, allow_pickle=False)


def is_one_image(shape: tuple[int, ...]) -> bool:
    """Whether each of many npy files is an image, rather than a stack of them or of flattened ones."""
    if len(shape) == 2:
        return shape[1] != 28 * 28 and max(shape) <= 8 * min(shape)
    if len(shape) != 3:
        return False
    return shape[0] in (1, 3) or shape[2] <= 4 or (shape[2] <= MAX_BANDS and shape[2] < min(shape[:2]))


def named_arrays(names: Sequence[str]) -> dict[str, str]:
    return {posixpath.basename(without_suffix(name)): name for name in names}


def are_single_images(listing: Listing, names: Sequence[str], flags: DataConfig) -> bool:
    keys = named_arrays(names)
    if len(names) < 2 or flags.image_column in keys or any(parse_key(key)[1] in IMAGE_KEYS for key in keys):
        return False
    return all(is_one_image(load_npy(listing, name).shape) for name in names[:8])


def is_long_stack(listing: Listing, name: str, least: int) -> bool:
    try:
        shape = load_npy(listing, name).shape
    except UserError:  # beside images, it may be anything
        return False
    return len(shape) in (3, 4) and shape[0] > least and not is_one_image(shape)


def npy_stacks(
    listing: Listing, names: Sequence[str], flags: DataConfig, held_out: bool, unused: dict[str, str]
) -> list[Stack]:
    """The npy files of one folder: named like the arrays of an npz file, or else each a stack."""
    files = named_arrays(names)
    keys = sort_keys(list(files), flags, held_out, str(listing.root))
    if keys.image is not None:
        if held_out and not keys.has_splits:
            return []
        name = files[keys.image]
        used = {column: files[keys.columns[column]] for column in needed_columns(keys, flags, name)}
        unused |= {other: HELD_OUT for other, split in file_splits(names).items() if split not in (TRAIN, None)}
        for file in (name, *used.values()):
            unused.pop(file, None)
        columns = {column: load_npy(listing, file) for column, file in used.items()}
        return [Stack.of(name, load_npy(listing, name), columns, flags)]

    arrays = {name: load_npy(listing, name) for name in names}
    stacks = [name for name, array in arrays.items() if array.ndim >= 3] or names
    if len(stacks) < len(names) and not flags.unconditional:
        raise UserError(
            f"{listing.root} holds the arrays {', '.join(files)}; name the images with --image_column and their "
            "classes with --label_column, or ignore all but the images with --label_column none."
        )
    chosen = pick_split(file_splits(stacks), held_out)
    unused |= dict.fromkeys(stacks, HELD_OUT)
    for name in chosen:
        del unused[name]
    return [Stack.of(name, arrays[name], {}, flags) for name in chosen]


def read_npy(
    listing: Listing, names: Sequence[str], flags: DataConfig, held_out: bool, unused: dict[str, str]
) -> Reader | None:
    folders = defaultdict(list)
    for name in names:
        folders[posixpath.dirname(name)].append(name)
    chosen = pick_split(file_splits(list(folders)), held_out)
    held_out_inside = held_out and not chosen
    stacks = []
    for folder, inside in folders.items():
        if folder in chosen or held_out_inside:
            stacks += npy_stacks(listing, inside, flags, held_out_inside, unused)
        else:
            unused |= dict.fromkeys(inside, HELD_OUT)
    return stack_reader("npy", stacks) if stacks else None


def load_idx(listing: Listing, name: str) -> np.ndarray:
    """Two zero bytes, the type, the number of axes, each axis' length, and the values; all big-endian."""
    raw = listing.read(name)
    with reading(listing.describe(name)):
        if suffix_of(name) == ".gz":
            raw = gzip.decompress(raw)
        if len(raw) < 4 or raw[:2] != b"\0\0" or raw[2] not in IDX_TYPES or len(raw) < 4 + 4 * raw[3]:
            raise ValueError("it has no IDX header")
        shape = struct.unpack_from(f">{raw[3]}I", raw, 4)
        return np.frombuffer(raw, IDX_TYPES[raw[2]], offset=4 + 4 * len(shape)).reshape(shape)


def read_idx(listing: Listing, names: Sequence[str], flags: DataConfig) -> Reader:
    # torchvision leaves each file both packed and unpacked.
    files = {re.sub(r"[.-]idx(\d)", r"-idx\1", name.lower().removesuffix(".gz")): name for name in names}
    stacks = []
    for key, name in files.items():
        if "idx1" in key:
            continue
        columns = {}
        labels = files.get(re.sub(r"images-idx\d", "labels-idx1", key))
        if labels and labels != name:
            columns["label"] = load_idx(listing, labels)
        stacks.append(Stack.of(name, load_idx(listing, name), columns, flags))
    if not stacks:
        raise UserError(f"{listing.root} has IDX labels but no IDX images.")
    return stack_reader("IDX", stacks)
