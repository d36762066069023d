"""Parse the files that may be tables: delimited text, workbooks, JSON and parquet."""

import csv
import io
import itertools
import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from ...errors import UserError, require
from ..conditions import plain
from ..damage import as_text, reading
from ..decoding import IMAGE_SUFFIXES
from ..listing import Listing, suffix_of

DECLARED_NAMES = {"metadata.csv", "metadata.tsv", "metadata.jsonl"}
WORKBOOK_SUFFIXES = {".xlsx", ".xlsm", ".xls", ".ods"}
TABLE_SUFFIXES = WORKBOOK_SUFFIXES | {".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json", ".parquet"}
FILE_COLUMNS = ("file_name", "image_file_name", "file", "image", "path")
FILE_COLUMN_WORDS = re.compile(r"id$|^id|name|file|image|img|path|key|photo|picture")
TABLE_WORDS = re.compile("metadata|label|caption")
SEPARATORS = ",;\t|"
HEADER_LINES = 50
SEARCHED_BYTES = 1 << 20  # a table must name one of the images this early

Row: TypeAlias = dict[str, object]
NamesImage: TypeAlias = Callable[[str], bool]


@dataclass
class Sheet:
    """The cells of a table, before anything is known of what they mean."""

    name: str
    columns: list[str]
    rows: list[Row]
    has_header: bool = True

    @classmethod
    def of_rows(cls, name: str, rows: list[Row]) -> "Sheet":
        return cls(name, list(dict.fromkeys(key for row in rows for key in row)), rows)


class Start(NamedTuple):
    """The line at which a table begins, under any titles."""

    line: int
    is_header: bool


def is_declared(name: str) -> bool:
    """Hugging Face's names say that a file is the table, whatever it holds."""
    return posixpath.basename(name).lower() in DECLARED_NAMES


def named_header(lines: Sequence[Sequence[str]], wanted: Sequence[str]) -> Start | None:
    names = set(map(plain, wanted))
    for index, cells in enumerate(lines[:HEADER_LINES]):
        if names.intersection(map(plain, cells)):
            return Start(index, True)
    return None


def header_above(lines: Sequence[Sequence[str]], first_row: int) -> Start:
    """Where a table begins, given a row of it."""
    least = min(2, sum(map(bool, lines[first_row])))
    above = [index for index in range(min(first_row, HEADER_LINES)) if sum(map(bool, lines[index])) >= least]
    headers = []
    for index in above:
        if any(suffix_of(cell.partition("#")[0]) in IMAGE_SUFFIXES for cell in lines[index]):
            break  # a row already, of an image that is not here
        headers.append(index)
    for index in reversed(headers):
        words = [plain(cell) for cell in lines[index] if len(cell.split()) <= 3]
        if len(lines[index]) >= len(lines[first_row]) and any(map(FILE_COLUMN_WORDS.search, words)):
            return Start(index, True)
    if headers:
        return Start(headers[0], True)
    return Start(min([*above, first_row]), False)


def first_row_naming(lines: Iterable[Sequence[str]], names_image: NamesImage) -> int | None:
    return next((index for index, cells in enumerate(lines) if any(map(names_image, cells))), None)


def split_roughly(line: str, separator: str) -> list[str]:
    """Good enough to find a header or a file's name, and unable to fail."""
    return [cell.strip("\"' \t\r\n") for cell in line.split(separator)]


def split_unquoted(line: str, separator: str) -> list[str]:
    if separator == " ":  # a caption has spaces of its own
        return line.strip().split(maxsplit=1)
    return line.rstrip().split(separator)


def as_sheet(name: str, lines: Iterable[list[str]], has_header: bool) -> Sheet:
    """Raises csv.Error while `lines` is at the line at fault."""
    lines = iter(lines)
    first = next(lines)
    header = [cell.strip() for cell in first]
    while header and not header[-1]:
        header.pop()
    if not has_header:
        header = [f"column {number}" for number in range(1, len(header) + 1)]
        lines = itertools.chain([first], lines)
    rows: list[Row] = []
    for cells in lines:
        stripped = [cell.strip() for cell in cells]
        if any(stripped[len(header) :]):
            raise csv.Error("more cells than the header has; put quotes around text that holds the separator")
        if any(stripped) and stripped[: len(header)] != header:
            rows.append(dict(zip(header, cells, strict=False)))
    return Sheet(name, header, rows, has_header)


def find_dialect(
    lines: Sequence[str], name: str, wanted: Sequence[str], names_image: NamesImage
) -> tuple[Start, str] | None:
    """The header that names the file column reveals the separator. Failing that, the first image's name does."""
    headers = []
    for separator in SEPARATORS:
        if start := named_header([split_roughly(line, separator) for line in lines[:HEADER_LINES]], wanted):
            headers.append((start, separator))
    header = min(headers, key=lambda found: found[0].line, default=None)
    if header and is_declared(name):
        return header
    separators = header[1] if header else SEPARATORS
    for index, line in enumerate(lines):
        cells = [(cell, separator) for separator in separators for cell in split_roughly(line, separator)]
        if named := [(cell, separator) for cell, separator in cells if names_image(cell)]:
            # With the wrong separator, a path drags the cells before it along.
            _, separator = min(named, key=lambda found: (len(found[0]), found[1] not in line))
            above = [split_roughly(line, separator) for line in lines[: index + 1]]
            return header or (header_above(above, index), separator)
        words = line.split()
        if not header and len(words) > 1 and suffix_of(words[0]) in IMAGE_SUFFIXES and names_image(words[0]):
            return header_above([line.split(maxsplit=1) for line in lines[: index + 1]], index), " "
    return None


def read_delimited(listing: Listing, name: str, wanted: Sequence[str], names_image: NamesImage) -> list[Sheet]:
    where = listing.describe(name)
    beginning = listing.read(name, SEARCHED_BYTES)
    text = beginning.decode(json.detect_encoding(beginning), "replace")  # a file that is no table may hold anything
    dialect = find_dialect(io.StringIO(text, newline="").readlines(), name, wanted, names_image)
    if is_declared(name) and not (dialect and dialect[0].is_header):
        raise UserError(f"{where} has no header with a {wanted[0]} column; add one, or give --image_column.")
    if dialect is None:
        return []
    start, separator = dialect
    lines = io.StringIO(as_text(listing.read(name), where), newline="").readlines()[start.line :]
    is_plain_list = not start.is_header and suffix_of(name) == ".txt" and separator != ","
    if separator == " " or is_plain_list:  # "name label" or "name<tab>caption", without quoting
        cells = (split_unquoted(line, separator) for line in lines)
        try:
            return [as_sheet(name, cells, start.is_header)]
        except csv.Error as error:
            raise UserError(f"{where}: its lines do not all have the same columns.") from error
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return [as_sheet(name, reader, start.is_header)]
    except csv.Error as error:
        raise UserError(f"{where}, line {start.line + reader.line_num}: {error}.") from error


def cell_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():  # a workbook has no whole numbers
        return str(int(value))
    return str(value)


def read_workbook(listing: Listing, name: str, wanted: Sequence[str], names_image: NamesImage) -> list[Sheet]:
    from python_calamine import CalamineError, CalamineWorkbook

    where = listing.describe(name)
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(listing.read(name)))
        grids = {
            title: book.get_sheet_by_name(title, load_merged_cells=False).to_python() for title in book.sheet_names
        }
    except CalamineError as error:
        raise UserError(f"{where} cannot be read, and may be damaged or locked: {error}") from error
    sheets = []
    for title, grid in grids.items():
        lines = [list(map(cell_text, cells)) for cells in grid]
        first_row = first_row_naming(lines, names_image)
        if first_row is None:
            continue
        start = named_header(lines, wanted) or header_above(lines, first_row)
        if start.is_header:  # remarks may stand beside a table, under no heading
            lines[start.line] = [cell or "_" for cell in lines[start.line]]
        with reading(where):
            sheets.append(as_sheet(f"{name}[{title}]", lines[start.line :], start.is_header))
    return sheets


def parse_json(text: str) -> object:
    return json.loads(text, parse_int=str, parse_float=str)  # a caption of 1.50 stays 1.50


def plain_keys(row: dict[str, object]) -> Row:
    return {plain(key): value for key, value in row.items()}


def read_json_lines(listing: Listing, name: str, names_image: NamesImage) -> list[Sheet]:
    if not (is_declared(name) or quotes_an_image(listing.read(name, SEARCHED_BYTES), names_image)):
        return []
    where = listing.describe(name)
    rows = []
    for number, line in enumerate(io.StringIO(as_text(listing.read(name), where), newline=None), 1):
        if not line.strip():
            continue
        try:
            row = parse_json(line)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{where}, line {number}, is not one JSON object: {error}.") from error
        if not isinstance(row, dict):
            raise UserError(f"{where}, line {number}, is not one JSON object.")
        rows.append(plain_keys(row))
    return [Sheet.of_rows(name, rows)]


def quotes_an_image(raw: bytes, names_image: NamesImage) -> bool:
    """Whether any string or number in some JSON, which may be cut short or broken, is an image's name."""
    text = raw.decode(json.detect_encoding(raw), "replace")
    for token in re.finditer(r'"(?:[^"\\\n]|\\.)*+"|\d+', text):
        try:
            value = parse_json(token[0])
        except ValueError:
            continue
        if names_image(str(value)):
            return True
    return False


def are_objects(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def coco_rows(images: list[Row], annotations: list[Row]) -> list[Row]:
    captions: dict[str, list[object]] = {}
    for annotation in annotations:
        if "caption" in annotation:
            captions.setdefault(str(annotation.get("image_id")), []).append(annotation["caption"])
    if not captions:
        return []
    return [{"file_name": image.get("file_name"), "caption": captions.get(str(image.get("id")))} for image in images]


def json_rows(content: object) -> list[Row]:
    """Rows from the shapes in which JSON holds a table."""
    if isinstance(content, list):
        if are_objects(content):
            return list(map(plain_keys, content))
        pairs = [pair for pair in content if isinstance(pair, list) and len(pair) == 2]
        return [{"file_name": name, "value": value} for name, value in pairs]
    if not isinstance(content, dict):
        return []
    if are_objects(content.get("images")) and are_objects(content.get("annotations")):
        return coco_rows(content["images"], content["annotations"])
    if isinstance(content.get("labels"), list):  # StyleGAN's [name, label] pairs
        return [{"file_name": row.get("file_name"), "label": row.get("value")} for row in json_rows(content["labels"])]
    tables = [value for value in content.values() if are_objects(value)]
    if len(tables) == 1:
        return json_rows(tables[0])
    rows = []
    for name, value in content.items():
        cells = plain_keys(value) if isinstance(value, dict) else {"value": value}
        rows.append({"key": name} | cells)
    return rows


def read_json(listing: Listing, name: str, names_image: NamesImage) -> list[Sheet]:
    beginning = listing.read(name, SEARCHED_BYTES)
    if not (b'"image_id"' in beginning or quotes_an_image(beginning, names_image)):
        return []
    raw = listing.read(name)
    if b'"bbox"' in raw and b'"caption"' not in raw:  # boxes only, and often hundreds of megabytes of them
        return []
    where = listing.describe(name)
    try:
        content = parse_json(as_text(raw, where))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":
            return read_json_lines(listing, name, names_image)
        raise UserError(f"{where} is not JSON: {error}.") from error
    except RecursionError as error:
        raise UserError(f"{where} is nested too deeply to be a table.") from error
    return [Sheet.of_rows(name, json_rows(content))]


def is_meant_as_table(listing: Listing, name: str, names_image: NamesImage) -> bool:
    """For a file that cannot be parsed: whether its name or its text shows that it is about the images."""
    if TABLE_WORDS.search(posixpath.basename(name).lower()):
        return True
    if not listing.exists(name):
        return False
    beginning = listing.read(name, SEARCHED_BYTES)
    text = beginning.decode(json.detect_encoding(beginning), "replace")
    named = {cell for cell in set(re.split(r'[,;\t|"\r\n]+', text)) if names_image(cell)}
    if not FILE_COLUMN_WORDS.search(plain(text.partition("\n")[0][:200])):
        named = {cell for cell in named if not cell.strip().isdigit()}
    return len(named) >= 3


def read_parquet_table(listing: Listing, name: str) -> list[Sheet]:
    parquet = require("pyarrow.parquet", "data")
    with reading(listing.describe(name)), listing.open(name) as file:
        table = parquet.ParquetFile(file).read(use_threads=False)
    return [Sheet(name, table.column_names, table.to_pylist())]


def read_sheets(listing: Listing, name: str, wanted: Sequence[str], names_image: NamesImage) -> list[Sheet]:
    """The tables in a file. `wanted` are the names that the column of images may have."""
    suffix = suffix_of(name)
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook(listing, name, wanted, names_image)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(listing, name, names_image)
    if suffix == ".json":
        return read_json(listing, name, names_image)
    if suffix == ".parquet":
        return read_parquet_table(listing, name)
    return read_delimited(listing, name, wanted, names_image)
