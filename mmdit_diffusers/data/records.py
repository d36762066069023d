"""What every reader produces, and the rules for names and columns that they share."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..config.data import DataConfig
from ..errors import UserError

MAX_CAPTION_CHARACTERS = 10_000
IMAGE_COLUMNS = ("image", "img", "images", "jpg", "png")
CAPTION_COLUMNS = ("text", "caption", "prompt", "txt", "captions")
LABEL_COLUMNS = ("label", "labels", "class", "cls")

ImageSource = str | bytes | np.ndarray | Image.Image


class Record(NamedTuple):
    """One sample, or the reason why there is none."""

    source: str
    image: ImageSource | None = None  # a path, an encoded file, or pixels
    label: str | None = None
    caption: str | None = None
    problem: str | None = None


@dataclass
class Reader:
    layout: str
    records: Callable[[], Iterator[Record]]
    count: int | None = None  # where it is known without reading everything
    class_names: Sequence[str] | None = None  # where the format fixes their order
    seekable: bool = False  # whether passing over a record is free
    in_memory: bool = False


def normal(text: str) -> str:
    """macOS stores names with their accents apart; they must equal the same names as typed."""
    return unicodedata.normalize("NFC", text)


def natural_order(name: str) -> tuple[list[Any], str]:
    parts = re.split(r"([0-9]{1,18})", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def find_column(columns: Sequence[str], asked: str | None, usual: Sequence[str], flag: str, where: str) -> str | None:
    for wanted in [asked] if asked else usual:
        found = [column for column in columns if plain(column) == plain(wanted)]
        if len(found) > 1:
            raise UserError(f"{where} has {len(found)} columns called {wanted!r}; keep one.")
        if found:
            return found[0]
    if asked:
        raise UserError(f"{where} has no column {asked!r} for {flag}; it has: {', '.join(columns) or 'none'}.")
    return None


def plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", normal(column)).casefold()


class Condition(NamedTuple):
    """The column that a model will follow; at most one is set."""

    label: str | None
    caption: str | None

    @classmethod
    def among(cls, columns: Sequence[str], flags: DataConfig, where: str) -> "Condition":
        if flags.unconditional:
            return cls(None, None)
        if not flags.label_column and (
            caption := find_column(columns, flags.caption_column, CAPTION_COLUMNS, "--caption_column", where)
        ):
            return cls(None, caption)
        return cls(find_column(columns, flags.label_column, LABEL_COLUMNS, "--label_column", where), None)

    def record(self, source: str, image: ImageSource, row: dict[str, Any]) -> Record:
        column = self.caption or self.label
        if column is None:
            return Record(source, image)
        value = row.get(column)
        if self.caption and isinstance(value, list) and value:  # several captions of one image, as in COCO
            value = value[0]
        if value is None or isinstance(value, list | dict | bytes):
            return Record(source, problem=f"has no single value for {column!r}")
        if self.label and isinstance(value, float) and value.is_integer():
            value = int(value)
        if len(text := str(value)) > MAX_CAPTION_CHARACTERS:
            return Record(source, problem=f"its {column!r} is over the limit of {MAX_CAPTION_CHARACTERS:,} characters")
        text = " ".join(normal(text).split())
        if self.caption:
            return Record(source, image, caption=text)
        return Record(source, image, label=text) if text else Record(source, problem=f"its {column!r} is empty")
