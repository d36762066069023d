"""Data that is already in memory: arrays, lists, columns, and the data sets of torch and of `datasets`."""

import hashlib
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...config.data import DataConfig
from ...errors import UserError
from ...storage import digest_values
from ..bands import bands_last
from ..conditions import (
    IMAGE_COLUMNS,
    Condition,
    Extras,
    MissingColumn,
    are_captions,
    find_column,
    free_columns,
    undecided,
)
from ..decoding import check_size
from ..levels import Levels, to_eight_bits
from ..records import Part, Reader, Record
from ..splits import pick_split, split_named
from .arrays import is_one_hot
from .arrow import named

WHERE = "data"
ACCEPTED = (
    "a path, an array or tensor of images, an (images, labels or captions) pair, a dict of columns, "
    "a list of images, a torch Dataset, or a datasets.Dataset"
)
TARGET = "target"  # the second of a pair, until it is known to be a class or a caption
OVERSHOOT = 0.1  # bicubic resizing may leave a value just outside its range

Row = dict[str, object]


@dataclass
class Rows:
    """Any data in memory, as rows that can be gone through more than once."""

    read: Callable[[], Iterable[object]]
    class_names: Mapping[str, Sequence[str]]  # by column
    image_columns: Sequence[str] = ()
    from_torch: bool = False  # whose floats went through transforms, and are no measurements

    def __iter__(self) -> Iterator[Row]:
        return map(as_row, self.read())


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: nothing can be of a class whose library was never loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def to_numpy(value: Any) -> Any:
    if not is_instance(value, "torch", "Tensor"):
        return value
    tensor = value.detach().cpu()
    if tensor.is_floating_point():
        tensor = tensor.float()  # NumPy has no bfloat16
    return tensor.numpy()


def to_plain(value: object) -> object:
    value = to_numpy(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def to_python(value: object) -> object:
    value = to_numpy(value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if value.size == 1:
        return value.item()
    if is_one_hot(np.atleast_2d(value)) and value.ndim == 1:
        return int(value.argmax())
    return value.tolist()


def as_row(item: object) -> Row:
    if isinstance(item, Mapping) and set(item) != {"bytes", "path"}:
        return {str(column): value for column, value in item.items()}
    if isinstance(item, tuple | list) and len(item) in (1, 2):
        return dict(zip(("image", TARGET), item, strict=False))
    if isinstance(item, tuple):
        raise UserError(f"{WHERE}: an item has {len(item)} parts; make it (image, label or caption), or a dict.")
    return {"image": item}


def as_pixels(value: object, source: str, channels: int | None) -> np.ndarray:
    """(height, width, bands), in the values that it came with."""
    try:
        pixels = np.asarray(to_numpy(value))
    except ValueError as error:
        raise UserError(f"{source} is not an image: {error}") from error
    if pixels.dtype.kind not in "buif" or pixels.ndim not in (2, 3) or not pixels.size:
        raise UserError(
            f"{source} is not an image, but a {type(value).__name__} of shape {pixels.shape}. "
            "An image is a PIL image, a file, or numbers shaped (H, W), (H, W, C) or (C, H, W)."
        )
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3) and is_instance(value, "torch", "Tensor"):
        return pixels.transpose(1, 2, 0)
    pixels = bands_last(pixels[None], channels)[0]
    try:
        check_size(*pixels.shape)
    except UserError as error:
        raise UserError(f"{source} {error}.") from error
    return pixels


def jpeg_file(image: Image.Image) -> bytes | None:
    """The file of an opened and unchanged JPEG. Files are shrunk while they are decoded, which gives other pixels."""
    path = Path(getattr(image, "filename", ""))
    if image.format != "JPEG" or not path.is_file():
        return None
    with Image.open(path) as stored:
        if (stored.size, stored.mode) != (image.size, image.mode):
            return None
        never_loaded = bool(getattr(image, "tile", None))
        if never_loaded or stored.tobytes() == image.tobytes():
            return path.read_bytes()
    return None


def as_image(value: object, source: str, channels: int | None = None) -> bytes | np.ndarray | Image.Image:
    if isinstance(value, Mapping):  # how `datasets` stores an image
        value = value.get("bytes") or value.get("path")
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser().read_bytes()
    if isinstance(value, bytes):
        return value
    if isinstance(value, Image.Image):
        return jpeg_file(value) or value.copy()
    return as_pixels(value, source, channels)


def column_rows(columns: Mapping[Any, Any]) -> Rows:
    for name, values in columns.items():
        if not isinstance(values, Sized) or isinstance(values, str) or getattr(values, "ndim", 1) == 0:
            raise UserError(f"{WHERE}: {name!r} must hold one value for each image, not a {type(values).__name__}.")
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{len(values):,} of {name!r}" for name, values in columns.items())
        raise UserError(f"{WHERE} has {lengths}; it needs one value for each image.")

    def read() -> Iterator[Row]:
        for values in zip(*map(items_of, columns.values()), strict=True):
            yield dict(zip(columns, values, strict=True))

    return Rows(read, {})


def items_of(data: Any) -> Iterable[object]:
    if isinstance(data, Iterable):
        return data
    return (data[index] for index in range(len(data)))  # a torch Dataset need not raise IndexError at its end


def hugging_face_rows(data: Any) -> Rows:
    datasets = sys.modules["datasets"]
    features = data.features or {}
    items = {name: getattr(kind, "feature", kind) for name, kind in features.items()}  # of a list, too
    class_names = {name: kind.names for name, kind in items.items() if isinstance(kind, datasets.ClassLabel)}
    images = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
    if isinstance(data, datasets.Dataset) and data.format["type"] != "custom":  # a transform expects decoded images
        data = data.with_format(None)
        for name in images:
            data = data.cast_column(name, datasets.Image(decode=False))
    return Rows(lambda: data, class_names, images)


def torch_classes(data: object) -> list[str]:
    while is_instance(data, "torch.utils.data", "Subset"):
        data = data.dataset  # type: ignore[attr-defined]
    names = [str(name) for name in getattr(data, "classes", ())]
    return [name.partition(" - ")[0] if name.startswith(f"{index} - ") else name for index, name in enumerate(names)]


def check_stack(images: object) -> None:
    shape = tuple(getattr(images, "shape", ()))
    if not hasattr(images, "dtype") or images.dtype == object or len(shape) == 1:
        return
    is_one_image = len(shape) == 3 and shape[2] in (1, 3, 4) and shape[1] > 4
    if len(shape) not in (3, 4) or is_one_image:
        raise UserError(f"{WHERE}: images must be shaped (N, H, W), (N, H, W, C) or (N, C, H, W), not {shape}.")


def as_rows(data: Any) -> Rows:
    if is_instance(data, "datasets", "Dataset") or is_instance(data, "datasets", "IterableDataset"):
        return hugging_face_rows(data)
    if is_instance(data, "torch.utils.data", "DataLoader"):
        raise UserError(f"{WHERE} is a DataLoader; give its `dataset`, since training makes its own batches.")
    if isinstance(data, Mapping) or is_instance(data, "pandas", "DataFrame"):
        return column_rows(dict(data.items()))
    if isinstance(data, tuple) and len(data) == 2 and not isinstance(data[0], Image.Image):
        check_stack(data[0])
        return column_rows({"image": data[0], TARGET: data[1]})
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, bytes)
    if not (is_indexed or is_instance(data, "torch.utils.data", "IterableDataset")):
        raise UserError(f"{WHERE} must be {ACCEPTED}, not a {type(data).__name__}.")
    check_stack(data)
    classes = torch_classes(data)
    class_names = dict.fromkeys((TARGET, "label", "labels"), classes)
    return Rows(lambda: items_of(data), class_names, from_torch=is_instance(data, "torch.utils.data", "Dataset"))


def choose_split(data: object, held_out: bool) -> object | None:
    is_split = is_instance(data, "datasets", "DatasetDict") or is_instance(data, "datasets", "IterableDatasetDict")
    if not isinstance(data, Mapping) or not (is_split or "train" in data):
        return None if held_out else data
    chosen = pick_split({name: split_named(str(name)) for name in data}, held_out)
    if "train" in chosen:
        return data["train"]
    if len(chosen) > 1 and not held_out:
        raise UserError(f"{WHERE} has the splits {', '.join(chosen)}; give the one to train on.")
    return data[chosen[0]] if chosen else None


def transform_levels(low: float, high: float) -> Levels:
    """The values of black and white in floats that came from torch."""
    for black, white, least_peak in ((0, 1, 0), (-1, 1, -1), (0, 255, 16)):
        margin = OVERSHOOT * (white - black)
        if black - margin <= low and least_peak <= high <= white + margin:
            return Levels(black, white)
    raise UserError(
        f"{WHERE}: pixels run from {low:.4g} to {high:.4g}. They must run over 0 to 1 (ToTensor), "
        "-1 to 1 (Normalize(0.5, 0.5)) or 0 to 255; leave out any other normalisation."
    )


def fingerprint(image: object) -> bytes:
    if isinstance(image, Image.Image):
        return repr((image.mode, image.size, image.getpalette("RGBA"), image.info)).encode() + image.tobytes()
    if isinstance(image, np.ndarray):
        return repr((image.dtype.str, image.shape)).encode() + image.tobytes()
    if isinstance(image, bytes):
        return hashlib.sha256(image).digest()
    return b""


class MemorySource:
    """Goes through the data once, to learn its state, its range of values and what its targets are."""

    def __init__(self, rows: Rows, flags: DataConfig) -> None:
        self.rows = rows
        first = next(iter(rows), None)
        if first is None:
            raise UserError(f"{WHERE} holds no images.")
        self.channels = flags.channels
        self.extras = Extras.among(list(first), flags, WHERE)
        columns = free_columns(list(first), flags)
        usual = [*IMAGE_COLUMNS, *rows.image_columns, "pixel_values", "x"]
        image_column = find_column(columns, flags.image_column, usual, "--image_column", WHERE)
        if image_column is None:
            raise UserError(f"{WHERE}: name the images among {', '.join(columns)} with --image_column.")
        self.image_column = image_column
        self.condition = self.choose_condition([column for column in columns if column != image_column], flags)
        self.column = self.condition.column
        self.from_torch = rows.from_torch or is_instance(first[image_column], "torch", "Tensor")
        self.class_names = rows.class_names.get(self.condition.label or "") or None
        content, values = self.survey()
        is_undecided = self.column == TARGET and not (flags.label_column or flags.caption_column or self.class_names)
        if is_undecided and are_captions(values):
            self.condition = self.condition._replace(label=None, caption=TARGET)
        if self.condition.default_caption:
            self.condition = self.condition._replace(label=None)
        self.stamp = digest_values(content, self.condition, self.class_names, self.from_torch)

    def choose_condition(self, columns: Sequence[str], flags: DataConfig) -> Condition:
        if list(columns) in ([TARGET], ["y"]) and not flags.unconditional:
            default = Condition.among([], replace(flags, label_column=None, caption_column=None), WHERE)
            return default._replace(caption=columns[0]) if flags.caption_column else default._replace(label=columns[0])
        condition = Condition.among(columns, flags, WHERE)
        if columns and condition.column is None and flags.guesses_a_condition:
            raise undecided(WHERE, columns)
        return condition

    def sample(self, source: str, row: Row) -> Record:
        """Without its class or caption."""
        if row.get(self.image_column) is None:
            return Record(source, problem="has no image")
        control = row.get(self.extras.control or "")
        try:
            record = Record(source, as_image(row[self.image_column], source, self.channels))
            control_image = None if control is None else as_image(control, source)
        except OSError as error:
            return Record(source, problem=f"cannot be read: {error}")
        names = self.rows.class_names
        cells = {name: named(to_plain(row.get(name)), names.get(name)) for name in self.extras.attributes}
        return self.extras.add_to([record], cells, control_image)[0]

    def samples(self) -> Iterator[tuple[Record, object]]:
        for index, row in enumerate(self.rows):
            yield self.sample(f"{WHERE}#{index}", row), to_python(row.get(self.column or ""))

    def is_transformed(self, pixels: np.ndarray) -> bool:
        return self.from_torch and pixels.dtype.kind == "f" and pixels.shape[2] in (1, 3)

    def survey(self) -> tuple[str, list[object]]:
        """A digest of the content, and each sample's class or caption."""
        content = hashlib.sha256()
        values = []
        self.needs_measuring = False
        low = math.inf
        high = -math.inf
        for record, value in self.samples():
            values.append(value)
            content.update(fingerprint(record.image) + fingerprint(record.control))
            content.update(repr((value, record.problem, record.cells)).encode())
            pixels = record.image
            if not isinstance(pixels, np.ndarray):
                continue
            if pixels.dtype != np.uint8 and not self.is_transformed(pixels):
                self.needs_measuring = True
            if self.is_transformed(pixels) and np.isfinite(pixels).all():  # any other is skipped later
                low = min(low, float(pixels.min()))
                high = max(high, float(pixels.max()))
        self.count = len(values)
        self.levels = transform_levels(low, high) if low <= high else Levels(0, 1)
        return content.hexdigest(), values

    def records(self) -> Iterator[Record]:
        for record, value in self.samples():
            image = record.image
            if image is None:
                yield record
                continue
            if isinstance(image, np.ndarray) and self.is_transformed(image) and np.isfinite(image).all():
                image = to_eight_bits(image, self.levels)
            for complete in self.condition.records(record.source, image, named(value, self.class_names)):
                yield complete._replace(control=record.control, cells=record.cells)

    def reader(self) -> Reader:
        label_column = self.condition.label
        return Reader(
            "in memory",
            [Part(WHERE, self.stamp, self.records)],
            self.count,
            self.class_names,
            in_memory=True,
            label_column=label_column,
        )


def open_memory(data: object, flags: DataConfig, held_out: bool) -> MemorySource | None:
    split = choose_split(data, held_out)
    if split is None:
        return None
    try:
        source = MemorySource(as_rows(split), flags)
    except MissingColumn:
        if not held_out:
            raise
        return None  # a test split may come without its labels
    if held_out and source.needs_measuring:  # its scale is the training split's, and so changes with that
        training = MemorySource(as_rows(choose_split(data, held_out=False)), flags)
        source.stamp = digest_values(source.stamp, training.stamp)
    return source
