"""Data sets packed into few files: parquet, WebDataset tars, IDX and npz."""

import gzip
import itertools
import json
import posixpath
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ..config.data import DataConfig
from ..errors import UserError, require
from .folders import as_text
from .images import IMAGE_SUFFIXES
from .records import Condition, Reader, Record, find_column

IMAGE_COLUMNS = ("image", "img", "images", "jpg", "png")
DAMAGE = (ValueError, OSError, EOFError, AssertionError, KeyError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file when a library finds it damaged."""
    try:
        yield
    except UserError:
        raise
    except DAMAGE as error:
        raise UserError(f"{path} cannot be read, and may be damaged or incomplete: {error}") from error


class ArrowColumns:
    """The image and condition columns of a Hugging Face table, found from its schema."""

    def __init__(self, schema: Any, flags: DataConfig, where: str) -> None:
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = {name: kind for name, kind in info.get("features", {}).items() if isinstance(kind, dict)}
        typed = [name for name, kind in features.items() if kind.get("_type") == "Image"]
        image = find_column(schema.names, flags.image_column, [*IMAGE_COLUMNS, *typed], "--image_column", where)
        if image is None:
            raise UserError(f"{where}: name the images among {', '.join(schema.names)} with --image_column.")
        self.image, self.condition = image, Condition.among(schema.names, flags, where)
        classes = [name for name, kind in features.items() if kind.get("_type") == "ClassLabel"]
        if classes and not any(self.condition) and not flags.unconditional:
            raise UserError(f"{where}: choose among {', '.join(classes)} with --label_column.")
        self.class_names = features.get(self.condition.label, {}).get("names")
        self.wanted = [image, *filter(None, self.condition)]

    def records(self, name: str, batches: Iterable[Any]) -> Iterator[Record]:
        names, label = dict(enumerate(self.class_names or [])), self.condition.label
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row[self.image]
            image = image.get("bytes") if isinstance(image, dict) else image
            if not isinstance(image, bytes):
                yield Record(f"{name}#{index}", problem=f"has no image file embedded in {self.image!r}")
                continue
            if names and label:
                row[label] = names.get(row[label])
            yield self.condition.record(f"{name}#{index}", image, row)


def read_parquet(root: Path, names: Sequence[str], flags: DataConfig) -> Reader:
    parquet = require("pyarrow.parquet", "data")
    shards, count = {}, 0
    for name in names:
        with reading(root / name), parquet.ParquetFile(root / name) as file:
            shards[name] = ArrowColumns(file.schema_arrow, flags, str(root / name))
            count += file.metadata.num_rows

    def records() -> Iterator[Record]:
        for name, columns in shards.items():
            with reading(root / name), parquet.ParquetFile(root / name, buffer_size=1 << 20) as file:
                yield from columns.records(name, file.iter_batches(64, columns=columns.wanted, use_threads=False))

    class_names = dict.fromkeys(name for columns in shards.values() for name in columns.class_names or [])
    return Reader("parquet", records, count, list(class_names) or None)


def tar_samples(path: Path) -> Iterator[tuple[str, dict[str, bytes]]]:
    """WebDataset's convention: neighbours whose names agree up to the first dot are one sample."""

    def key(member: tarfile.TarInfo) -> str:
        folder, name = posixpath.split(member.name)
        return posixpath.join(folder, name.split(".")[0])

    with reading(path), tarfile.open(path, "r|*") as tar:
        members = (member for member in tar if member.isfile() and posixpath.basename(member.name)[0] != ".")
        for name, group in itertools.groupby(members, key):
            parts = {
                member.name[len(name) + 1 :].lower(): file.read()
                for member in group
                if (file := tar.extractfile(member))
            }
            yield name, parts
    # tarfile takes a cut between two members, or inside a header, for the end.
    if path.suffix.lower() == ".tar" and path.stat().st_size < tar.offset + tarfile.BLOCKSIZE:
        raise UserError(f"{path} ends early, and is probably incomplete.")


def tar_fields(source: str, parts: dict[str, bytes]) -> dict[str, Any]:
    try:
        fields = json.loads(parts.get("json", "{}"))
    except ValueError as error:
        raise UserError(f"{source}.json is not JSON: {error}") from error
    texts = {part: as_text(parts[part], source) for part in ("txt", "caption", "cls") if part in parts}
    return {**(fields if isinstance(fields, dict) else {}), **texts}


def read_tars(root: Path, names: Sequence[str], flags: DataConfig) -> Reader:
    def samples() -> Iterator[tuple[str, bytes | None, dict[str, Any]]]:
        for name in names:
            for key, parts in tar_samples(root / name):
                images = [part for part in parts if "." + part.rpartition(".")[2] in IMAGE_SUFFIXES]
                chosen = flags.image_column or next(iter(images), "")
                yield f"{name}#{key}", parts.get(chosen), tar_fields(f"{name}#{key}", parts)

    first = list(itertools.islice(samples(), 100))
    condition = Condition.among(list(dict.fromkeys(key for *_, row in first for key in row)), flags, names[0])

    def records() -> Iterator[Record]:
        folders: dict[str, str] = {}
        for source, image, row in samples():
            shard, _, key = source.rpartition("#")
            nested = folders.setdefault(shard, posixpath.dirname(key)) != posixpath.dirname(key)
            if not (any(condition) or flags.unconditional) and (
                nested or posixpath.basename(key) == "metadata"
            ):  # labels would be lost
                raise UserError(f"{root / shard} is an archive of a folder, not a WebDataset shard; unpack it first.")
            yield (
                Record(source, problem="has no image next to it")
                if image is None
                else condition.record(source, image, row)
            )

    return Reader("WebDataset", records)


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
