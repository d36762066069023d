"""Stacks of images in npz and IDX files."""

import gzip
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...config.data import DataConfig
from ...errors import UserError
from ..records import IMAGE_COLUMNS, Condition, Reader, Record, find_column
from .damage import reading
from .folders import as_text


def array_reader(
    layout: str, tables: dict[str, dict[str, np.ndarray]], flags: DataConfig, class_names: Sequence[str] | None = None
) -> Reader:
    """Each table has "image" as (N, H, W) or with channels, and columns of N values."""
    conditions = {}
    for name, table in tables.items():
        table["image"] = as_pictures(table["image"], name)
        conditions[name] = condition = Condition.among([key for key in table if key != "image"], flags, name)
        for column in filter(None, condition):
            if table[column].shape not in ((len(table["image"]),), (len(table["image"]), 1)):
                shapes = f"{len(table['image'])} images but {column} of shape {table[column].shape}"
                raise UserError(f"{name} has {shapes}; it needs one value for each image.")

    def records() -> Iterator[Record]:
        for name, table in tables.items():
            column = conditions[name].caption or conditions[name].label
            values = table[column].ravel().tolist() if column else itertools.repeat(None)
            for index, (image, value) in enumerate(zip(table["image"], values, strict=False)):
                value = as_text(value, name) if isinstance(value, bytes) else value
                yield conditions[name].record(f"{name}#{index}", image, {column or "": value})

    return Reader(layout, records, sum(len(table["image"]) for table in tables.values()), class_names)


def as_pictures(array: np.ndarray, where: str) -> np.ndarray:
    if array.ndim == 4 and array.shape[3] > 4 >= array.shape[1]:
        array = array.transpose(0, 2, 3, 1)
    if array.ndim == 4 and array.shape[3] == 1:
        array = array[..., 0]
    if not array.size or array.dtype.kind not in "buif" or not (array.ndim == 3 or array.ndim == 4 >= array.shape[3]):
        raise UserError(f"{where}: images must be numbers shaped (N, H, W) or (N, H, W, C), not {array.shape}.")
    if array.dtype == np.uint8:
        return array
    low, high = float(array.min()), float(array.max())
    ranges = [(0, 255), (0, 65535)] if array.dtype.kind in "ui" else [(0, 1), (-1, 1), (0, 255)]
    for black, white in ranges:
        if black <= low and high <= white:
            return ((array.astype(np.float32) - black) * (255 / (white - black))).round().astype(np.uint8)
    raise UserError(f"{where}: pixels run from {low} to {high}; save them as uint8.")


def read_npz(root: Path, names: Sequence[str], flags: DataConfig, held_out: bool) -> Reader | None:
    tables = {}
    for name in names:
        with reading(root / name), np.load(root / name, allow_pickle=False) as file:
            # Keras keeps both splits in one file, as x_train, y_train, x_test and y_test.
            parts = {
                key: re.fullmatch(r"(?:(train|test|val)_)?(.*?)(?:_(train|test|val))?", key.lower()) for key in file
            }
            splits = {key: match[1] or match[3] for key, match in parts.items() if match}
            wanted = ("test" if "test" in splits.values() else "val") if held_out else "train"
            inside = any(splits.values())
            keys = {match[2]: key for key, match in parts.items() if match and splits[key] in (wanted, None)}
            usual = [*IMAGE_COLUMNS, "x", "data", "arr_0"]
            image = find_column(list(keys), flags.image_column, usual, "--image_column", name)
            if held_out and (image is None or not inside):
                return None
            if image is None:
                raise UserError(f"{name}: name the images among {', '.join(file)} with --image_column.")
            columns = {"label" if key in ("y", "arr_1", "targets") else key: keys[key] for key in keys if key != image}
            needed = filter(None, Condition.among(list(columns), flags, name))
            tables[name] = {"image": file[keys[image]], **{column: file[columns[column]] for column in needed}}
    return array_reader("npz", tables, flags)


def read_idx_file(path: Path) -> np.ndarray:
    from torchvision.datasets.mnist import read_sn3_pascalvincent_tensor

    with reading(path), tempfile.TemporaryDirectory() as scratch:  # torchvision reads unpacked files only
        unpacked = Path(scratch, "idx")
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as source, unpacked.open("wb") as target:
            shutil.copyfileobj(source, target)
        return read_sn3_pascalvincent_tensor(str(unpacked)).numpy()


def read_idx(root: Path, names: Sequence[str], flags: DataConfig) -> Reader:
    # torchvision leaves each file both packed and unpacked.
    files = {re.sub(r"[.-]idx(\d)", r"-idx\1", name.lower().removesuffix(".gz")): name for name in names}
    tables = {}
    for key, name in files.items():
        if "idx1" not in key:
            tables[name] = {"image": read_idx_file(root / name)}
            if labels := files.get(re.sub(r"images-idx\d", "labels-idx1", key)) if "images-idx" in key else None:
                tables[name]["label"] = read_idx_file(root / labels)
    if not tables:
        raise UserError(f"{root} has IDX labels but no IDX images.")
    return array_reader("IDX", tables, flags)
