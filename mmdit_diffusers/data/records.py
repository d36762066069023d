"""What every reader produces."""

import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image


class ZipMember(NamedTuple):
    archive: zipfile.ZipFile
    info: zipfile.ZipInfo


class ZippedFile(NamedTuple):
    """A member that another process can open for itself."""

    archive: str
    name: str


# A path, an encoded file, or pixels. An array is (height, width, bands), at the depth that it was stored with.
ImageSource: TypeAlias = str | ZipMember | ZippedFile | bytes | np.ndarray | Image.Image
Cell: TypeAlias = str | tuple[str, ...] | None  # an attribute's value, before its column's kind is known


class Record(NamedTuple):
    """One sample, or the reason why there is none."""

    source: str
    image: ImageSource | None = None
    label: str | None = None
    caption: str | None = None
    problem: str | None = None
    control: ImageSource | None = None
    cells: tuple[Cell, ...] = ()  # in the order of --attribute_columns


class Part(NamedTuple):
    """A shard or a group of files: what is cached, or streamed, as one."""

    name: str
    stamp: str | None  # changes whenever its records do; None where only the whole data's stamp can tell
    records: Callable[[], Iterator[Record]]


@dataclass
class Reader:
    layout: str
    parts: Sequence[Part]
    count: int | None = None  # of images, where it is known without reading everything
    class_names: Sequence[str] | None = None  # where the format fixes their order
    seekable: bool = False  # whether passing over a record is free
    in_memory: bool = False
    label_column: str | None = None  # where labels are a column's own values, which might be measurements
    stacks: Sequence[np.ndarray] = ()  # all the images, where they are arrays already
    unused: dict[str, str] = field(default_factory=dict)  # the files that were passed over, each with its reason
    estimate: int = 0  # of the count, where that is not known

    def records(self) -> Iterator[Record]:
        return (record for part in self.parts for record in part.records())


def normal(text: str) -> str:
    """macOS stores names with their accents apart; they must equal the same names as typed."""
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    return " ".join(normal(text).split())


def natural_order(name: str) -> tuple[list[int | str], str]:
    """A sorting key that puts 2 before 10."""
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
