"""Turn the cells of an attribute's column into numbers, categories or lists of tags."""

import ast
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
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
    def __init__(self, name: str, cells: Sequence[Cell], sources: Sequence[str]) -> None:
        self.name = name
        self.cells: dict[str | tuple[str, ...], str] = {}  # each different one, with the first sample that has it
        for cell, source in zip(cells, sources, strict=True):
            if cell is not None:
                self.cells.setdefault(cell, source)
        self.filled = len(cells) - cells.count(None)
        self.texts = [cell for cell in self.cells if isinstance(cell, str)]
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

    @functools.cached_property
    def decimal_marks(self) -> list[str]:
        """Those with which every cell is a number."""
        self.single_values()
        misfits = {
            mark: [text for text in self.possible_numbers if not pattern.fullmatch(bare_number(text))]
            for mark, pattern in NOTATIONS.items()
        }
        if fewest := min(misfits.values(), key=len):
            remedy = f"Mend or empty that cell, or {self.insist('category')}"
            raise self.refuse(fewest[0], "which is no number like the others", remedy)
        return [mark for mark in misfits if not misfits[mark]]

    def decimal_mark(self, proven: Collection[str]) -> str:
        """`proven` are the marks of the columns that leave no doubt."""
        for marks in (self.decimal_marks, proven):
            if len(marks) == 1:
                return next(iter(marks))
        has_whole_numbers = any(text.isdecimal() for text in self.possible_numbers)
        for text in self.possible_numbers:  # a program that writes 3.000 for three would not write 20 for twenty
            if "," in text or (has_whole_numbers and "." in text and text.endswith("0")):
                remedy = "Save the column with a decimal point and no thousands separator"
                raise self.refuse(text, "where the mark may be for decimals or thousands", remedy)
        return "."

    def single_values(self) -> None:
        for cell in self.cells:
            if not isinstance(cell, str):
                raise self.refuse(cell, "and not one value", f"For a list, {self.insist('tags')}")

    def numbers(self, proven: Collection[str]) -> dict[Cell, Value]:
        mark = self.decimal_mark(proven)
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
    columns = [Column(name, [row[place] for row in rows], sources) for place, name in enumerate(asked)]
    kinds = {column.name: asked[column.name] or column.guess_kind() for column in columns}
    marks = [column.decimal_marks for column in columns if kinds[column.name] == "number"]
    proven = {possible[0] for possible in marks if len(possible) == 1}
    samples: list[dict[str, Json]] = [{} for _ in rows]
    for place, column in enumerate(columns):
        if kinds[column.name] == "number":
            values = column.numbers(proven)
        else:
            values = column.tags() if kinds[column.name] == "tags" else column.categories()
        for sample, row in zip(samples, rows, strict=True):
            if row[place] in values:
                sample[column.name] = values[row[place]]
    return kinds, samples


def namesakes(name: str, samples: Sequence[Mapping[str, Json]]) -> list[str]:
    """Some values of an attribute that differ only in case. They are kept apart, as the genotypes Aa and aa must be."""
    spellings = defaultdict(set)
    for sample in samples:
        value = sample.get(name, [])
        for word in [value] if isinstance(value, str) else value:
            spellings[word.casefold()].add(word)
    return next((sorted(words) for words in spellings.values() if len(words) > 1), [])
