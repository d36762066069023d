"""The memory-mapped cache in which every reader ends."""

import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from ..storage import Json, read_json

INDEX = "index.json"
IMAGES = "images.raw"
CONDITIONS = "conditions.npy"
SOURCES = "sources.json"
ATTRIBUTES = "attributes.json"
CONTROL = "control"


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

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """Raises OSError or ValueError if it is damaged. Once open, it outlives the deletion of its folder."""
        data = cls(folder, **read_json(folder / INDEX))
        if len(data) and len(data.images) != len(data.conditions):
            raise ValueError(f"{folder} is damaged.")
        if data.control is not None and len(data.control) != len(data):
            raise ValueError(f"{folder} is damaged.")
        if data.attribute_kinds and len(data.attributes) != len(data):
            raise ValueError(f"{folder} is damaged.")
        return data

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def images(self) -> np.ndarray:
        # Read-only: Linux refuses a writable private map that is larger than memory.
        return np.memmap(self.folder / IMAGES, self.dtype, "r", shape=tuple(self.shape))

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
        if self.captions:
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
        return f"{count:,} {self.colour} images, {height} x {width}, {condition} ({self.layout})"

    def notes(self, most: int = 3) -> list[str]:
        """What a user should know besides the skipped samples, with at most `most` names in a line."""
        lines = self.scale_notes("pixels")
        if self.control is not None:
            lines += self.control.scale_notes("conditioning images")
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
