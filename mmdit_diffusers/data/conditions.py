"""Which column a model follows, and how its values become classes or captions."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..config.data import DataConfig
from ..errors import UserError
from .cells import as_cell
from .records import ImageSource, Record, normal, tidy

MAX_CAPTION_CHARACTERS = 10_000
IMAGE_COLUMNS = ("image", "img", "images", "jpg", "png")
IMAGE_KEYS = (*IMAGE_COLUMNS, "x", "data", "arr_0", "imgs")  # of arrays
CAPTION_COLUMNS = ("text", "caption", "prompt", "txt", "captions")
LABEL_COLUMNS = ("label", "labels", "class", "cls")
MAX_NUMERIC_LEVELS = 20  # as many different doses or sizes may still be meant as classes
NUMBER = re.compile(r"[+-]?([0-9]{1,18}([.,][0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,2})?")


class MissingColumn(UserError):
    """A flag names a column that the data lacks."""


def plain(column: str) -> str:
    return re.sub(r"[\s_-]", "", normal(column)).casefold()


def find_column(columns: Sequence[str], asked: str | None, usual: Sequence[str], flag: str, where: str) -> str | None:
    """The column that was `asked` for with `flag`, or else the first of the `usual` ones that is there."""
    for wanted in [asked] if asked else usual:
        found = [column for column in columns if plain(column) == plain(wanted)]
        if len(found) > 1:
            raise UserError(f"{where} has {len(found)} columns called {wanted!r}; keep one.")
        if found:
            return found[0]
    if asked:
        raise MissingColumn(f"{where} has no column {asked!r} for {flag}; it has: {', '.join(columns) or 'none'}.")
    return None


def undecided(where: str, columns: Sequence[str]) -> UserError:
    return UserError(
        f"{where}: choose among {', '.join(columns)} with --label_column for classes, --caption_column for "
        "captions or --attribute_columns for numbers and tags, or ignore them with --label_column none."
    )


def are_captions(values: Sequence[object]) -> bool:
    """For values without a telling name. Class names are short, and come up again and again."""
    if any(isinstance(value, list) and value and isinstance(value[0], str) for value in values):
        return True
    texts = {value for value in values if isinstance(value, str)}
    words = [len(text.split()) for text in texts]
    if not words or max(words) <= 1:
        return False
    return sum(words) >= 3 * len(words) or 2 * len(texts) > len(values)


def refuse_measurements(labels: Collection[str], count: int, column: str) -> None:
    """`labels` are the different values that `count` samples have."""
    numbers = [float(label.replace(",", ".")) for label in labels if NUMBER.fullmatch(label)]
    if not numbers or len(numbers) < 0.8 * len(labels):
        return
    are_many = len(numbers) > MAX_NUMERIC_LEVELS
    seldom_repeat = 2 * len(numbers) > count
    if all(number.is_integer() for number in numbers):
        are_scattered = max(numbers) - min(numbers) > 2 * len(numbers)
        measured = are_many and seldom_repeat and are_scattered
    else:
        measured = are_many or (seldom_repeat and len(numbers) > 3)
    if measured:
        raise UserError(
            f"The column {column!r} holds measurements, not classes: {len(numbers):,} different numbers from "
            f"{min(numbers):g} to {max(numbers):g}. Follow them with --attribute_columns {column!r} in place of "
            "--label_column, or train without them with --label_column none."
        )


def free_columns(columns: Sequence[str], flags: DataConfig) -> list[str]:
    """Those that are neither attributes nor the conditioning image."""
    taken = {plain(name) for name in (*flags.attributes, flags.conditioning_image_column) if name}
    return [column for column in columns if plain(column) not in taken]


class Extras(NamedTuple):
    """The columns of the attributes and of the conditioning image, in data that has its images in its rows."""

    attributes: tuple[str, ...] = ()
    control: str | None = None

    @classmethod
    def among(cls, columns: Sequence[str], flags: DataConfig, where: str) -> "Extras":
        attributes = (find_column(columns, name, (), "--attribute_columns", where) or name for name in flags.attributes)
        control = find_column(columns, flags.conditioning_image_column, (), "--conditioning_image_column", where)
        return cls(tuple(attributes), control)

    @property
    def columns(self) -> list[str]:
        return [*self.attributes, *filter(None, [self.control])]

    def add_to(self, records: list[Record], row: Mapping[str, object], control: ImageSource | None) -> list[Record]:
        if not (self.attributes or self.control):
            return records
        if self.control and control is None:
            return [Record(records[0].source, problem=f"has no conditioning image in {self.control!r}")]
        cells = tuple(as_cell(row.get(column), column) for column in self.attributes)
        return [record._replace(control=control, cells=cells) for record in records]


class Condition(NamedTuple):
    """The column of classes or of captions that a model will follow; at most one is set."""

    label: str | None = None
    caption: str | None = None
    default_caption: str | None = None

    @classmethod
    def among(cls, columns: Sequence[str], flags: DataConfig, where: str) -> "Condition":
        prompt = tidy(flags.instance_prompt) if flags.instance_prompt else None
        if flags.unconditional:
            return cls(default_caption=prompt)
        columns = free_columns(columns, flags)
        if not flags.label_column:
            caption = find_column(columns, flags.caption_column, CAPTION_COLUMNS, "--caption_column", where)
            if caption or prompt:
                return cls(caption=caption, default_caption=prompt)
        return cls(label=find_column(columns, flags.label_column, LABEL_COLUMNS, "--label_column", where))

    @property
    def column(self) -> str | None:
        return self.caption or self.label

    def records(self, source: str, image: ImageSource, value: object) -> list[Record]:
        """One record for the column's value, or one for each of an image's captions."""
        if self.column is None:
            return [Record(source, image, caption=self.default_caption)]
        if self.caption and isinstance(value, list) and value:
            return [self.record(source, image, caption) for caption in value]
        return [self.record(source, image, value)]

    def record(self, source: str, image: ImageSource, value: object) -> Record:
        is_missing = value is None or value == [] or (isinstance(value, float) and math.isnan(value))
        if self.default_caption and is_missing:
            value = ""
        if value is None or isinstance(value, list | dict | bytes):
            return Record(source, problem=f"has no single value for {self.column!r}")
        if self.label and isinstance(value, float) and value.is_integer():
            value = int(value)
        text = str(value)
        if len(text) > MAX_CAPTION_CHARACTERS:
            limit = f"{MAX_CAPTION_CHARACTERS:,} characters"
            return Record(source, problem=f"its {self.column!r} is over the limit of {limit}")
        text = tidy(text)
        if self.caption:
            return Record(source, image, caption=text or self.default_caption or "")
        if not text:
            return Record(source, problem=f"its {self.column!r} is empty")
        return Record(source, image, label=text)
