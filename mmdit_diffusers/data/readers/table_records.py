"""Choose the tables and the column that a model follows, and turn their rows into records."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ...config.data import DataConfig
from ...errors import UserError
from ..conditions import Condition, MissingColumn, are_captions, plain, undecided
from ..listing import Listing
from ..records import Record
from ..splits import TRAIN, split_named
from .table_files import Row
from .tables import Table, cell

OTHER_CAPTION_COLUMNS = ("comment", "description", "sentence", "sentences")
OTHER_LABEL_COLUMNS = ("classname", "labelname", "category", "target", "classid", "labelid")
NUMBERED_CAPTION = re.compile(r"(caption|text|prompt)\d+")
BOOKKEEPING = re.compile(
    r"|source|url|id|index|unnamed:0|seed|width|height|size|bytes|licen[cs]e|author|photographer|credit|date|md5"
    r"|sha\d*|hash|.*mask(path|file|name|filename)?"
)
ONE_HOT = {"0": 0, "0.0": 0, "": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


class Reading(NamedTuple):
    """How one table gives each of its rows a value."""

    table: Table
    condition: Condition
    columns: Sequence[str] = ()  # where the value is spread over several: one-hot classes, or numbered captions
    by_folder: bool = False

    def value(self, row: Row, folder_class: str | None) -> object:
        if self.by_folder:
            return folder_class
        if self.columns and self.condition.caption:
            return [row[column] for column in self.columns if cell(row, column)] or ""
        if self.columns:
            return next(column for column in self.columns if ONE_HOT[cell(row, column).lower()])
        return row.get(self.condition.column or "")


def are_one_hot(table: Table, columns: Sequence[str]) -> bool:
    for entry in table.entries:
        marks = [ONE_HOT.get(cell(entry.row, column).lower(), 2) for column in columns]
        if sum(marks) != 1:
            return False
    return len(columns) > 1


def meaningful_columns(table: Table) -> list[str]:
    return [column for column in table.other_columns if not BOOKKEEPING.fullmatch(plain(column))]


def guess_reading(table: Table) -> Reading | None:
    """For a table without a column that is called caption, label or the like."""
    columns = meaningful_columns(table)
    by_name = {plain(column): column for column in columns}
    if numbered := [column for column in columns if NUMBERED_CAPTION.fullmatch(plain(column))]:
        return Reading(table, Condition(caption="caption"), numbered)
    if are_one_hot(table, columns):
        return Reading(table, Condition(label="label"), columns)
    for name in OTHER_LABEL_COLUMNS:
        if name in by_name and not by_name.keys() & OTHER_CAPTION_COLUMNS:
            return Reading(table, Condition(label=by_name[name]))
    for name in OTHER_CAPTION_COLUMNS:
        if name in by_name and not by_name.keys() & OTHER_LABEL_COLUMNS:
            return Reading(table, Condition(caption=by_name[name]))
    if len(columns) != 1:
        return None
    values = [entry.row.get(columns[0]) for entry in table.entries]
    if are_captions(values):
        is_unnamed = not table.has_header or columns == ["value"]
        return Reading(table, Condition(caption=columns[0])) if is_unnamed else None
    if 1 < len(set(map(str, values))) <= len(values) / 2:
        return Reading(table, Condition(label=columns[0]))
    return None


def certain_reading(table: Table, classes: Collection[str], flags: DataConfig, held_out: bool) -> Reading:
    """For a table that is to be used. `classes` are those that folders would give."""
    has_label = "label" in map(plain, table.columns)
    from_folders = ["label"] if classes and not has_label else []
    condition = Condition.among([*table.columns, *from_folders], flags, table.where)
    by_folder = bool(from_folders) and condition.label == "label"
    columns = meaningful_columns(table)
    if flags.label_column or flags.caption_column or not columns:
        return Reading(table, condition, by_folder=by_folder)
    if by_folder and len(classes) == 1:  # a lone folder such as images/ says less than any column
        condition = Condition.among(table.columns, flags, table.where)
        by_folder = False
    if condition.column:
        return Reading(table, condition, by_folder=by_folder)
    if reading := guess_reading(table):
        return reading
    if held_out:
        return Reading(table, condition)
    raise undecided(table.where, columns)


def asked_readings(tables: Sequence[Table], classes: Collection[str], flags: DataConfig) -> list[Reading]:
    readings = []
    missing = []
    for table in tables:
        try:
            readings.append(Reading(table, Condition.among(table.columns, flags, table.where)))
        except MissingColumn as error:
            missing.append(error)
    folders_serve = len(classes) > 1 and plain(flags.label_column or "") == "label"
    if missing and not readings and not folders_serve:
        raise missing[0]
    return readings


def implied_readings(
    tables: Sequence[Table], images: Collection[str], classes: Collection[str], flags: DataConfig, held_out: bool
) -> list[Reading]:
    """Class folders yield only to columns that are called caption or label, in tables that cover the images."""

    def cover(some: Sequence[Table]) -> bool:
        return 2 * len({image for table in some for image in table.images if image in images}) >= len(images)

    readings = [Reading(table, Condition.among(table.columns, flags, table.where)) for table in tables]
    readings = [reading for reading in readings if reading.condition.column]
    if len(classes) > 1:
        return readings if cover([reading.table for reading in readings]) else []
    readings = readings or [reading for reading in map(guess_reading, tables) if reading]
    unclear = [table for table in tables if meaningful_columns(table)]
    if not readings and not held_out and cover(unclear):
        raise undecided(unclear[0].where, meaningful_columns(unclear[0]))
    return readings


def choose_readings(
    tables: Sequence[Table], images: Collection[str], classes: Collection[str], flags: DataConfig, held_out: bool
) -> list[Reading]:
    """`tables` are those that concern `images`. An empty list leaves the conditions to the folders."""
    if certain := [table for table in tables if table.is_certain]:
        return [certain_reading(table, classes, flags, held_out) for table in certain]
    if flags.unconditional or not tables:
        return []
    if flags.names_a_condition:
        return asked_readings(tables, classes, flags)
    readings = implied_readings(tables, images, classes, flags, held_out)
    return [reading for reading in readings if reading.condition.caption] or readings


def table_records(
    listing: Listing, readings: Sequence[Reading], classes: Mapping[str, str | None], split: str
) -> list[Record]:
    """`classes` has each of the split's images, in order, with the class of its folder."""
    records = []
    listed: dict[str, dict[Record, None]] = defaultdict(dict)  # each image's records, without repeats
    listed_in: dict[str, Table] = {}
    for reading in readings:
        table = reading.table
        own: dict[str, dict[Record, None]] = defaultdict(dict)
        for typed, images, row_split, row in table.entries:
            if len(images) == 1 and images[0] in classes:
                [name] = images
                found = reading.condition.records(name, listing.image(name), reading.value(row, classes[name]))
                own[name] |= dict.fromkeys(found)
            elif len(images) > 1 and images[0] in classes:
                problem = f"is listed in {table.name}, but could be {images[0]} or {images[1]}; give its folder too"
                records.append(Record(typed, problem=problem))
            elif not images and split == (
                row_split or split_named(posixpath.dirname(f"{table.file}/{typed}")) or TRAIN
            ):
                problem = f"is listed in {table.name}, but no such image is in the folder"
                records.append(Record(typed or table.name, problem=problem))
        for name, found_here in own.items():
            other = listed_in.setdefault(name, table)
            if other is not table and not table.is_certain and listed[name].keys() != found_here.keys():
                raise UserError(
                    f"{other.name} and {table.name} say different things about {name}. Give the one that you mean as "
                    f"the data (--train_data_dir {other.where}), or ignore both with --label_column none."
                )
            listed[name] |= found_here
    prompt = readings[0].condition.default_caption
    for name in classes:
        if name not in listed and prompt:
            records.append(Record(name, listing.image(name), caption=prompt))
        elif name not in listed:
            records.append(Record(name, problem=f"has no row in {posixpath.basename(readings[0].table.name)}"))
        elif len({record.label for record in listed[name]} - {None}) > 1:
            records.append(Record(name, problem="is listed with different labels"))
        else:
            records += listed[name]
    return records
