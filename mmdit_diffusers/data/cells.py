"""Turn the cells of an attribute's column into numbers, categories or lists of tags."""

import ast
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from ..errors import UserError
from ..storage import Json
from .records import Cell, tidy

MAX_CELL_CHARACTERS = 10_000
NOT_A_VALUE = {"", "nan", "<na>", "nat", "null", "#n/a"}
# "NA" and "none" may be real categories, but are no numbers.
NOT_A_NUMBER = {"na", "n/a", "n.a.", "none", "nil", "nd", "n.d.", "missing", "unknown", "?", ".", "-", "--", "\u2013"}
BOOLEANS = {"true", "false"}
SPACERS = " '\u2019"  # between groups of thousands
SIGNS = "%$\u20ac\u00a3\u00a5 "
TAG_SEPARATORS = ";|,"
TAG_COLUMN = re.compile("tags|keywords|labels|genres|findings", re.IGNORECASE)
QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
NUMBER_SHARE = 0.5  # of a column's different values, from which the rest are taken for slips
MANY_CATEGORIES = 50

Value: TypeAlias = float | str | list[str] | None


def number_pattern(point: str, grouping: str) -> re.Pattern[str]:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{grouping}{SPACERS}][0-9]{{3}})+|[0-9]+"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][+-]?[0-9]{{1,3}})?")


NOTATIONS = {".": number_pattern(".", ","), ",": number_pattern(",", ".")}


def as_text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        value = int(value)
    text = tidy(str(value))
    return text.lower() if text.lower() in BOOLEANS else text


def as_cell(value: object, column: str) -> Cell:
    """Whatever a format holds, as text, so that the same table gives the same values from every format."""
    if hasattr(value, "tolist"):  # of NumPy or torch
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    items = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Mapping | list | tuple) for item in items):
        raise UserError(f"The attribute {column!r} holds nested values; give each part a column of its own.")
    texts = [text for item in items if item is not None and (text := as_text(item)).lower() not in NOT_A_VALUE]
    if sum(map(len, texts)) > MAX_CELL_CHARACTERS:
        raise UserError(f"The attribute {column!r} has a value over the limit of {MAX_CELL_CHARACTERS:,} characters.")
    if isinstance(value, list | tuple):
        return tuple(texts)
    return texts[0] if texts else None


def bare_number(text: str) -> str:
    return text.replace("\u2212", "-").strip(SIGNS)


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(bare_number(text)) for pattern in NOTATIONS.values())


def written_list(text: str) -> list[str] | None:
    """A list that JSON, Python, NumPy or a database has printed into one cell."""
    if text[0] + text[-1] not in ("[]", "{}") and not (text[0] + text[-1] == "()" and QUOTED.search(text)):
        return None
    try:
        words = [ast.literal_eval(quoted) for quoted in QUOTED.findall(text)]
    except (ValueError, SyntaxError):
        return None
    return list(map(as_text, words or text[1:-1].split("," if "," in text else None)))


class Column:
    """`cells` has each different cell that is not empty, with the first sample that has it."""

    def __init__(self, name: str, cells: Mapping[str | tuple[str, ...], str], filled: int) -> None:
        self.name = name
        self.cells = cells
        self.filled = filled
        self.texts = [cell for cell in cells if isinstance(cell, str)]
        self.possible_numbers = [text for text in self.texts if text.lower() not in NOT_A_NUMBER]

    def refuse(self, cell: str | tuple[str, ...], problem: str, remedy: str) -> UserError:
        return UserError(f"The attribute {self.name!r} is {cell!r} for {self.cells[cell]}, {problem}. {remedy}.")

    def insist(self, kind: str) -> str:
        return f"give --attribute_columns '{self.name}:{kind}'"

    def guess_kind(self) -> str:
        if len(self.texts) < len(self.cells) or any(written_list(text) is not None for text in self.texts):
            return "tags"
        numbers = list(filter(is_number, self.possible_numbers))
        are_codes = any(re.fullmatch("0[0-9]+", text) for text in numbers)  # as 007 is
        if len(numbers) > NUMBER_SHARE * len(self.possible_numbers) and not are_codes:
            return "number"
        if self.tag_separator(is_guess=True):
            return "tags"
        if len(self.texts) > MANY_CATEGORIES and 2 * len(self.texts) > self.filled:
            remedy = f"Make it a plain number, give it as --caption_column, or {self.insist('category')}"
            raise self.refuse(self.texts[0], "and its values seldom repeat", remedy)
        return "category"

    def tag_separator(self, is_guess: bool) -> str | None:
        """Tags come up again in other company, which the parts of a name such as "Smith, J." seldom do."""
        is_named = bool(TAG_COLUMN.search(self.name))
        for separator in TAG_SEPARATORS + " " * is_named:
            if not any(separator in text for text in self.texts):
                continue
            words = Counter(word.strip() for text in self.texts for word in set(text.split(separator)))
            recur = max(words.values()) > 1
            if recur or (separator != " " and (is_named or not is_guess)):
                return separator
        return None

    def decimal_mark(self) -> str:
        bare = {text: bare_number(text) for text in self.possible_numbers}
        misfits = {
            mark: [text for text in bare if not pattern.fullmatch(bare[text])] for mark, pattern in NOTATIONS.items()
        }
        mark = min(misfits, key=lambda mark: len(misfits[mark]))
        if misfits[mark]:
            remedy = f"Mend or empty that cell, or {self.insist('category')}"
            raise self.refuse(misfits[mark][0], "which is no number like the others", remedy)
        with_comma = [text for text in bare if "," in text]
        if with_comma and not any(misfits.values()):
            remedy = "Save the column with a decimal point and no thousands separator"
            raise self.refuse(with_comma[0], "where the comma may mark decimals or thousands", remedy)
        return mark

    def single_values(self) -> None:
        for cell in self.cells:
            if not isinstance(cell, str):
                raise self.refuse(cell, "and not one value", f"For a list, {self.insist('tags')}")

    def numbers(self) -> dict[Cell, Value]:
        self.single_values()
        mark = self.decimal_mark()
        values: dict[Cell, Value] = {}
        for text in self.possible_numbers:
            number = float(re.sub(rf"[^0-9eE+{mark}-]", "", bare_number(text)).replace(mark, "."))
            if math.isinf(number):
                raise self.refuse(text, "which is too large", "Mend or empty that cell")
            values[text] = number
        return values

    def categories(self) -> dict[Cell, Value]:
        self.single_values()
        if set(self.possible_numbers) == BOOLEANS:
            return {text: text for text in BOOLEANS}
        return {text: text for text in self.texts}

    def tags(self) -> dict[Cell, Value]:
        separator = self.tag_separator(is_guess=False)
        values: dict[Cell, Value] = {}
        for cell in self.cells:
            words = written_list(cell) if isinstance(cell, str) else list(cell)
            if words is None:
                assert isinstance(cell, str)
                words = cell.split(separator) if separator else [cell]
            elif len(words) > 1 and all(is_number(word) and "." in word for word in words):
                raise self.refuse(cell, "which are measurements and no tags", "Give each number a column of its own")
            values[cell] = sorted({word.strip() for word in words} - {""})
        return values


def read_attributes(
    asked: Mapping[str, str | None], rows: Sequence[Sequence[Cell]], sources: Sequence[str]
) -> tuple[dict[str, str], list[dict[str, Json]]]:
    """Each attribute's kind, and each sample's values. `asked` has the kinds that are given, in the rows' order."""
    kinds = {}
    samples: list[dict[str, Json]] = [{} for _ in rows]
    for place, (name, kind) in enumerate(asked.items()):
        cells = [row[place] for row in rows]
        first_sources: dict[str | tuple[str, ...], str] = {}
        for cell, source in zip(cells, sources, strict=True):
            if cell is not None:
                first_sources.setdefault(cell, source)
        column = Column(name, first_sources, len(cells) - cells.count(None))
        kinds[name] = kind or column.guess_kind()
        values = {"number": column.numbers, "category": column.categories, "tags": column.tags}[kinds[name]]()
        for sample, cell in zip(samples, cells, strict=True):
            if cell in values:
                sample[name] = values[cell]
    return kinds, samples
