"""A table that names the images: which column does so, and which image each row means."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...config.data import DataConfig
from ...errors import UserError
from ..conditions import CAPTION_COLUMNS, LABEL_COLUMNS, NUMBER, MissingColumn, find_column, free_columns, plain
from ..listing import Listing
from ..splits import SPLITS, split_named
from .names import ImageIndex
from .table_files import FILE_COLUMN_WORDS, FILE_COLUMNS, Row, Sheet, is_declared, read_sheets

SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset", "usage", "fold", "phase")
CONTROL_COLUMNS = ("conditioning_image", "control_image")
SAMPLE_COLUMNS = {"seed", "settings"}  # `mmdit sample` writes these; all its other unusual columns are attributes
SAMPLED_ROWS = 2000


class Entry(NamedTuple):
    typed: str
    images: list[str]  # one, unless the name is of none or of several
    split: str | None
    row: Row


@dataclass
class Table:
    file: str
    name: str  # the file's, and the sheet's if it has several
    where: str
    columns: list[str]
    other_columns: list[str]  # those that might hold its classes or captions
    control_column: str | None
    entries: list[Entry]
    has_header: bool
    is_certain: bool  # its name, or the user, says that this is the table

    @property
    def images(self) -> set[str]:
        return {entry.images[0] for entry in self.entries if len(entry.images) == 1}


def cell(row: Row, column: str) -> str:
    value = row.get(column)
    return "" if value is None else str(value).strip()


def count_named(sheet: Sheet, column: str, index: ImageIndex) -> int:
    """How many different images a sample of the column names."""
    rows = sheet.rows[:: max(1, len(sheet.rows) // SAMPLED_ROWS)]
    if len(index.images) < SAMPLED_ROWS:  # a few images from a large set may be anywhere in its table
        rows = sheet.rows
    named = {value for value in {cell(row, column) for row in rows} if index.like(value)}
    if all(map(NUMBER.fullmatch, named)):  # any column of counts would match 1.jpg, 2.jpg and so on
        is_split_list = len(sheet.columns) == 1 and split_named(sheet.name)
        if not (FILE_COLUMN_WORDS.search(plain(column)) or is_split_list):
            return 0
    return sum(index.like(value)[0] not in index.masks for value in named)


def find_file_column(sheet: Sheet, index: ImageIndex, flags: DataConfig, where: str, is_certain: bool) -> str | None:
    try:
        columns = free_columns(sheet.columns, flags)
        usual = find_column(columns, flags.image_column, FILE_COLUMNS, "--image_column", where)
    except MissingColumn:
        if is_certain or any(count_named(sheet, column, index) > len(index.images) / 2 for column in sheet.columns):
            raise
        return None
    if usual and (flags.image_column or is_declared(sheet.name) or count_named(sheet, usual, index)):
        return usual
    counts = {column: count_named(sheet, column, index) for column in free_columns(sheet.columns, flags)}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    if is_certain:
        raise UserError(f"{where} has no file_name column, nor another that names the images; give --image_column.")
    return None


def find_split_column(sheet: Sheet) -> str | None:
    for column in sheet.columns:
        if plain(column) in SPLIT_COLUMNS and any(cell(row, column).lower() in SPLITS for row in sheet.rows):
            return column
    return None


def find_control_column(sheet: Sheet, flags: DataConfig, where: str) -> str | None:
    """Hugging Face's tables add _file_name to the name of a column of images."""
    names = [flags.conditioning_image_column] if flags.conditioning_image_column else CONTROL_COLUMNS
    usual = [name + ending for name in names for ending in ("", "_file_name")]
    return find_column(sheet.columns, None, usual, "--conditioning_image_column", where)


def condition_columns(columns: Sequence[str], flags: DataConfig) -> list[str]:
    columns = free_columns(columns, flags)
    if flags.instance_prompt:
        return [column for column in columns if plain(column) in CAPTION_COLUMNS]
    if flags.attribute_columns or SAMPLE_COLUMNS.issubset(columns):
        return [column for column in columns if plain(column) in (*CAPTION_COLUMNS, *LABEL_COLUMNS)]
    return columns


def match_rows(sheet: Sheet, file: str, file_column: str, split_column: str | None, index: ImageIndex) -> list[Entry]:
    folder = posixpath.dirname(file)
    own_split = split_named(posixpath.basename(sheet.name))
    names = [cell(row, file_column) for row in sheet.rows]
    exact = [index.at_path(typed, folder) for typed in names]
    taken = set(exact)
    entries = []
    for row, typed, image in zip(sheet.rows, names, exact, strict=True):
        split = split_named(cell(row, split_column)) if split_column else own_split
        if image:
            images = [image]
        else:
            images = index.find(typed, folder, split or split_named(folder), row.values())
            if len(images) == 1 and images[0] in taken:  # it has a row of its own, so this is another file's
                images = []
        entries.append(Entry(typed, images, split, row))
    return entries


def names_the_images(entries: Sequence[Entry], index: ImageIndex) -> bool:
    """Either most of its rows are of these images, or it has rows for most of them."""
    found = sum(bool(entry.images) for entry in entries)
    return found > 0 and 2 * found >= min(len(entries), len(index.images))


def read_tables(listing: Listing, file: str, index: ImageIndex, flags: DataConfig, is_given: bool) -> list[Table]:
    """The tables in a file that name the images."""
    is_certain = is_given or is_declared(file)
    wanted = [flags.image_column] if flags.image_column else FILE_COLUMNS
    where = listing.describe(file)
    tables = []
    for sheet in read_sheets(listing, file, wanted, index.has):
        file_column = find_file_column(sheet, index, flags, where, is_certain)
        if file_column is None:
            continue
        split_column = find_split_column(sheet)
        entries = match_rows(sheet, file, file_column, split_column, index)
        if not (is_certain or names_the_images(entries, index)):
            continue
        if split_column and plain(split_column) == plain(flags.label_column or ""):  # asked for as the classes
            entries = [entry._replace(split=None) for entry in entries]
            split_column = None
        control = find_control_column(sheet, flags, where)
        used = (file_column, split_column, control)
        others = condition_columns([column for column in sheet.columns if column not in used], flags)
        tables.append(
            Table(file, sheet.name, where, sheet.columns, others, control, entries, sheet.has_header, is_certain)
        )
    if is_given and not any(table.images for table in tables):
        raise UserError(f"{where} names none of the images under {listing.root}.")
    return tables
