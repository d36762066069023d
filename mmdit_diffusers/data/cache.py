"""The memory-mapped cache in which every reader ends."""

import hashlib
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from ..storage import Json, read_json
from .buckets import slot_pixels, stretched
from .cells import namesakes
from .images import Scale
from .levels import Levels, SetLevels

if TYPE_CHECKING:
    from .rereading import Rereader
    from .stream import Stream

INDEX = "index.json"
IMAGES = "images.raw"
THUMBNAILS = "thumbnails.raw"
HASHES = "hashes.raw"
CONDITIONS = "conditions.npy"
BUCKETS = "buckets.npy"
PLACES = "places.npy"
SOURCES = "sources.json"
ATTRIBUTES = "attributes.json"
CONTROL = "control"
CONTROL_IMAGES = f"{CONTROL}/{IMAGES}"
THUMBNAIL_SIZE = (32, 32)  # all that the check for copies looks at
HASH_BYTES = 12


def hash_pixels(pixels: bytes, size: Sequence[int]) -> bytes:
    return hashlib.sha256(repr(tuple(size)).encode() + pixels).digest()[:HASH_BYTES]


class ImagesOnDemand:
    """Stands for `Dataset.images` where they are not stored as such. Each is stretched to the set's own size."""

    def __init__(self, data: "Dataset") -> None:
        self.data = data
        self.shape = tuple(data.shape)
        self.dtype = np.dtype(data.dtype)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: Any) -> np.ndarray:
        rows = np.arange(len(self))[index]
        images = np.empty((rows.size, *self.shape[1:]), self.dtype)
        for place, image in enumerate(self.data.framed(rows.ravel())):
            images[place] = stretched(image, self.shape[1:3])
        return images.reshape(*rows.shape, *self.shape[1:])

    def __array__(self, dtype: object = None, copy: bool | None = None) -> np.ndarray:
        return self[:]


@dataclass
class Dataset:
    folder: Path
    layout: str
    shape: list[int]  # N, height, width, channels
    class_names: list[str] | None
    captions: list[str] | None  # each distinct caption once
    skipped: list[list[str]]  # source, reason
    digest: str  # of the content, wherever the files lie
    unused: dict[str, str] = field(default_factory=dict)  # files that are no samples, each with its reason
    levels: dict[str, list[float]] = field(default_factory=dict)  # black and white of "integer" and "float" images
    dtype: str = "uint8"  # or "int16" for deep data; black is 0, and white the type's greatest value
    pixel_format: dict[str, Json] = field(default_factory=dict)  # the keywords of a `PixelFormat`
    attribute_kinds: dict[str, str] = field(default_factory=dict)  # "number", "category" or "tags", by name
    is_paired: bool = False
    remarks: dict[str, int] = field(default_factory=dict)  # what framing lost, and of how many images
    bucket_sizes: list[list[int]] = field(default_factory=list)
    has_pixels: bool = True
    has_thumbnails: bool = False
    # These are not stored.
    rereader: "Rereader | None" = None  # for want of pixels
    stream: "Stream | None" = None  # of which these are only the first samples
    lasting_folder: Path | None = None  # for what is worth keeping when the data changes

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """Raises OSError or ValueError if it is damaged. Once open, it outlives the deletion of its folder."""
        data = cls(folder, **read_json(folder / INDEX))
        if len(data) and any(len(column) != len(data) for column in data.columns()):
            raise ValueError(f"{folder} is damaged.")
        return data

    def columns(self) -> Iterator["np.ndarray | Dataset | list[dict[str, Json]]"]:
        yield from (self.slots if self.has_pixels else self.hashes, self.thumbnails, self.conditions, self.buckets)
        if self.control is not None:
            yield self.control
        if self.attribute_kinds:
            yield self.attributes

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def total(self) -> int:
        """The samples of one pass, which for a stream is an estimate."""
        return self.stream.count if self.stream else len(self)

    @property
    def encoded_folder(self) -> Path:
        """Where latents and caption embeddings are kept."""
        return self.lasting_folder or self.folder

    @property
    def scale(self) -> Scale:
        return Scale(self.pixel_format, cast(SetLevels, {kind: Levels(*ends) for kind, ends in self.levels.items()}))

    def mapped(self, file: str, dtype: str, shape: Sequence[int]) -> np.ndarray:
        # Read-only: Linux refuses a writable private map that is larger than memory.
        return np.memmap(self.folder / file, dtype, "r", shape=(len(self), *shape))

    @property
    def slot_shape(self) -> list[int]:
        """With buckets, a column of pixels that is long enough for any of them."""
        if self.bucket_sizes:
            return [slot_pixels(self.bucket_sizes), 1, self.shape[3]]
        return self.shape[1:]

    @cached_property
    def slots(self) -> np.ndarray:
        return self.mapped(IMAGES, self.dtype, self.slot_shape)

    @cached_property
    def images(self) -> np.ndarray:
        """(N, H, W, C). Index it for the rows that are needed: they may have to be decoded."""
        if self.has_pixels and not self.bucket_sizes:
            return self.slots
        return cast(np.ndarray, ImagesOnDemand(self))

    @cached_property
    def buckets(self) -> np.ndarray:
        """Each sample's index into `sizes`."""
        return np.load(self.folder / BUCKETS) if self.bucket_sizes else np.zeros(len(self), np.int8)

    @property
    def sizes(self) -> list[list[int]]:
        return self.bucket_sizes or [self.shape[1:3]]

    def reading_slots(self) -> AbstractContextManager[Callable[[np.ndarray], np.ndarray]]:
        """A function from rows to their slots."""
        return self.rereader.opened() if self.rereader else nullcontext(self.slots.__getitem__)

    def unpacked(self, slot: np.ndarray, row: int) -> np.ndarray:
        height, width = self.sizes[self.buckets[row]]
        return slot.reshape(-1, self.shape[3])[: height * width].reshape(height, width, -1)

    def framed(self, rows: np.ndarray) -> list[np.ndarray]:
        """Those images as training sees them, each (H, W, C) in its bucket's size."""
        if not len(rows):
            return []
        with self.reading_slots() as read:
            return list(map(self.unpacked, read(rows), rows))

    @cached_property
    def thumbnails(self) -> np.ndarray:
        """Every image at one size, and stored, for the check for copies."""
        if self.has_thumbnails:
            return self.mapped(THUMBNAILS, self.dtype, [*THUMBNAIL_SIZE, self.shape[3]])
        return self.images

    def as_thumbnails(self, images: np.ndarray) -> np.ndarray:
        if not (self.has_thumbnails and len(images)):
            return images
        return np.stack([stretched(image, THUMBNAIL_SIZE) for image in images])

    @cached_property
    def hashes(self) -> np.ndarray:
        """(N, bytes), of each image's pixels."""
        if not self.has_pixels:
            return self.mapped(HASHES, "uint8", [HASH_BYTES])
        pairs = zip(self.slots, self.buckets, strict=True)
        joined = b"".join(hash_pixels(slot.tobytes(), self.sizes[bucket]) for slot, bucket in pairs)
        return np.frombuffer(joined, np.uint8).reshape(-1, HASH_BYTES)

    @cached_property
    def conditions(self) -> np.ndarray:
        """Each sample's index into `class_names` or `captions`."""
        return np.load(self.folder / CONDITIONS)

    @cached_property
    def attributes(self) -> list[dict[str, Json]]:
        """Each sample's values by name: a float, a text or a list of texts. Those that it lacks are left out."""
        return read_json(self.folder / ATTRIBUTES)

    @cached_property
    def control(self) -> "Dataset | None":
        """The picture that goes with each sample, at the same size."""
        return Dataset.open(self.folder / CONTROL) if self.is_paired else None

    @property
    def has_alpha(self) -> bool:
        return bool(self.pixel_format.get("alpha"))

    @property
    def sources(self) -> list[str]:
        return read_json(self.folder / SOURCES)

    @property
    def colour(self) -> str:
        if self.has_alpha:
            return "transparent"
        return {1: "grey", 3: "colour"}.get(self.shape[3], f"{self.shape[3]}-band")

    def scale_notes(self, what: str) -> list[str]:
        lines = [
            f"Scaled {kind} {what} to 8 bits, with {black:g} as black and {white:g} as white."
            for kind, (black, white) in self.levels.items()
        ]
        if dtype := self.pixel_format.get("dtype"):
            ranges = list(zip(self.pixel_format["black"], self.pixel_format["white"], strict=True))
            if len(set(ranges)) == 1:
                scale = "{:g} as black and {:g} as white".format(*ranges[0])
            else:
                each = ", ".join(f"{black:g} to {white:g}" for black, white in ranges)
                scale = f"a scale for each band: {textwrap.shorten(each, 300)}"
            lines.insert(0, f"Kept the depth of the {dtype} {what}, with {scale}.")
        return lines + [f"{count:,} of the images {remark}." for remark, count in self.remarks.items()]

    def summary(self) -> str:
        count, height, width, _ = self.shape
        if self.captions and self.stream:
            condition = "captions"
        elif self.captions:
            condition = f"{len(self.captions):,} distinct captions"
        elif self.class_names:
            condition = f"{len(self.class_names)} classes"
        else:
            condition = "no classes or captions"
        if self.attribute_kinds:
            kinds = ", ".join(f"{name} ({kind})" for name, kind in self.attribute_kinds.items())
            condition += f", the attributes {kinds}"
        if self.control is not None:
            condition += f", each with a {self.control.colour} conditioning image"
        size = f"{height} x {width}"
        if self.bucket_sizes:
            size = f"{len(set(self.buckets.tolist()))} shapes with about the area of {size}"
        if self.stream:
            about = "" if self.stream.is_counted else "about "
            return f"{about}{self.total:,} {self.colour} images, {size}, {condition} (streamed {self.layout})"
        return f"{count:,} {self.colour} images, {size}, {condition} ({self.layout})"

    def notes(self, most: int = 3) -> list[str]:
        """What a user should know besides the skipped samples, with at most `most` names in a line."""
        lines = self.scale_notes("pixels")
        if self.control is not None:
            lines += self.control.scale_notes("conditioning images")
        if self.bucket_sizes:
            counts = zip(self.bucket_sizes, np.bincount(self.buckets).tolist(), strict=False)
            shapes = [f"{height} x {width} ({count:,})" for (height, width), count in sorted(counts) if count]
            lines.append(f"Shapes, as height x width: {', '.join(shapes)}.")
        for name, kind in self.attribute_kinds.items():
            if kind != "number" and (words := namesakes(name, self.attributes)):
                lines.append(f"The attribute {name!r} has {' and '.join(map(repr, words))}, which count as different.")
        if self.stream:
            lines += self.stream.notes(len(self))
        by_reason = defaultdict(list)
        for name, reason in self.unused.items():
            by_reason[reason].append(name)
        for reason, names in by_reason.items():
            listed = ", ".join(map(repr, names[:most]))
            if len(names) > most:
                listed += f" and {len(names) - most:,} more"
            noun = "file" if len(names) == 1 else "files"
            lines.append(f"Left out {len(names):,} {noun} ({reason}): {listed}")
        return lines
