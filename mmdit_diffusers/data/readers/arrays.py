"""Stacks of images in npz, npy and IDX files."""

import gzip
import posixpath
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...config.data import MAX_CHANNELS, DataConfig
from ...errors import UserError
from ..bands import FEW_BANDS, bands_last
from ..conditions import IMAGE_KEYS, Condition, Extras, find_column, free_columns
from ..damage import as_text, reading
from ..listing import Listing, suffix_of, without_suffix
from ..records import Part, Reader, Record
from ..splits import HELD_OUT, SPLITS, TRAIN, choose_split, file_splits, pick_split

LABEL_KEYS = ("y", "arr_1", "targets")
SPLIT_WORDS = "|".join(SPLITS)
KEY = re.compile(f"(?:({SPLIT_WORDS})[-_])?(.*?)(?:[-_]({SPLIT_WORDS}))?", re.DOTALL)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def as_images(array: np.ndarray, where: str, channels: int | None = None) -> np.ndarray:
    """(N, H, W, C)."""
    if not array.size or array.dtype.kind not in "buif" or array.ndim not in (3, 4):
        raise UserError(f"{where}: images must be numbers shaped (N, H, W) or (N, H, W, C), not {array.shape}.")
    images = bands_last(array, channels)
    if images.shape[3] > MAX_CHANNELS:
        raise UserError(f"{where}, shaped {array.shape}, has more bands than the limit of {MAX_CHANNELS}.")
    return images


def is_one_hot(array: np.ndarray) -> bool:
    if array.ndim != 2 or array.shape[1] < 2 or array.dtype.kind not in "buif":
        return False
    return bool((np.count_nonzero(array, axis=1) == 1).all() and (array.max(axis=1) == 1).all())


def one_for_each(array: np.ndarray, count: int, column: str | None, where: str, most_axes: int = 4) -> np.ndarray:
    if array.shape == (count, 1):
        array = array[:, 0]
    if array.shape[:1] != (count,) or array.ndim > most_axes:
        shapes = f"{count} images but {column} of shape {array.shape}"
        raise UserError(f"{where} has {shapes}; it needs one value for each image.")
    return array


def as_values(array: np.ndarray, count: int, condition: Condition, where: str) -> list[object]:
    if condition.label and is_one_hot(array):
        array = array.argmax(axis=1)
    may_be_several = condition.caption and array.dtype.kind == "U"
    array = one_for_each(array, count, condition.column, where, most_axes=2 if may_be_several else 1)
    return [as_text(value, where) if isinstance(value, bytes) else value for value in array.tolist()]


class Stack(NamedTuple):
    name: str
    images: np.ndarray  # (N, H, W, C)
    condition: Condition
    values: Sequence[object]
    extras: Extras
    columns: Mapping[str, np.ndarray]  # of the extras

    @classmethod
    def of(cls, name: str, array: np.ndarray, columns: Mapping[str, np.ndarray], flags: DataConfig) -> "Stack":
        images = as_images(array, name, flags.channels)
        extras = Extras.among(list(columns), flags, name)
        further = {column: one_for_each(columns[column], len(images), column, name) for column in extras.columns}
        if extras.control:
            further[extras.control] = as_images(columns[extras.control], f"{name}, {extras.control}")
        values: Sequence[object] = [None] * len(images)
        if flags.label_column == "folder" and "folder" not in columns:  # one file for each class
            condition = Condition(label="folder")
            values = [posixpath.basename(without_suffix(name))] * len(images)
        else:
            condition = Condition.among(list(columns), flags, name)
            if condition.column:
                values = as_values(columns[condition.column], len(images), condition, name)
        return cls(name, images, condition, values, extras, further)

    def records(self) -> Iterator[Record]:
        for index, (image, value) in enumerate(zip(self.images, self.values, strict=True)):
            row = {column: values[index] for column, values in self.columns.items()}
            records = self.condition.records(f"{self.name}#{index}", image, value)
            yield from self.extras.add_to(records, row, row.get(self.extras.control or ""))


def stack_reader(layout: str, stacks: Sequence[Stack], class_names: Sequence[str] | None = None) -> Reader:
    parts = [Part(stack.name, None, stack.records) for stack in stacks]
    arrays = [stack.images for stack in stacks]
    label_column = stacks[0].condition.label
    return Reader(layout, parts, sum(map(len, arrays)), class_names, label_column=label_column, stacks=arrays)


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
    free = free_columns(list(chosen), flags)
    image = find_column(free, flags.image_column, IMAGE_KEYS, "--image_column", where)
    labels = set(LABEL_KEYS).intersection(free)
    columns = {"label" if name in labels else name: key for name, key in chosen.items() if name != image}
    return Keys(chosen.get(image or ""), columns, has_splits=wanted is not None and wanted in splits.values())


def needed_columns(keys: Keys, flags: DataConfig, where: str) -> list[str]:
    columns = Extras.among(list(keys.columns), flags, where).columns
    if flags.label_column == "folder" and "folder" not in keys.columns:
        return columns
    return [*columns, *filter(None, [Condition.among(list(keys.columns), flags, where).column])]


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
    return shape[0] in (1, 3) or shape[2] <= 4 or (shape[2] <= FEW_BANDS and shape[2] < min(shape[:2]))


def named_arrays(names: Sequence[str]) -> dict[str, str]:
    return {posixpath.basename(without_suffix(name)): name for name in names}


def are_single_images(listing: Listing, names: Sequence[str], flags: DataConfig) -> bool:
    keys = named_arrays(names)
    if len(names) < 2 or flags.image_column in keys or any(parse_key(key)[1] in IMAGE_KEYS for key in keys):
        return False
    shapes = [load_npy(listing, name).shape for name in names[:8]]
    if len(names) > FEW_BANDS or flags.channels:  # many short stacks, all of one length, are bands
        lengths = {shape[0] if len(shape) == 3 else 0 for shape in shapes}
        if lengths == {flags.channels} or (len(lengths) == 1 and len(names) > FEW_BANDS >= min(lengths) > 0):
            return True
    return all(map(is_one_image, shapes))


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
