"""Give the records of loose files their attributes and conditioning images, from tables, sidecars or a folder."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..cells import as_cell
from ..conditions import MissingColumn, find_column, plain
from ..records import Cell, ImageSource, Record
from .inventory import Inventory
from .partners import match_partners
from .sidecars import read_fields


class Missing(NamedTuple):
    problem: str


def known_columns(folder: Inventory) -> str:
    return ", ".join(dict.fromkeys(column for table in folder.tables for column in table.columns)) or "none"


def cells_in_tables(folder: Inventory, name: str) -> dict[str, set[Cell]]:
    cells = defaultdict(set)
    for table in folder.tables:
        if plain(name) not in map(plain, table.columns):
            continue
        column = find_column(table.columns, name, (), "--attribute_columns", table.where) or name
        folder.use([table.file])
        for entry in table.entries:
            if len(entry.images) == 1:
                cells[entry.images[0]].add(as_cell(entry.row.get(column), name))
    return cells


def cells_in_sidecars(folder: Inventory, images: Iterable[str], name: str) -> dict[str, set[Cell]]:
    """A key that only some of the files have is missing from the others."""
    cells = {}
    is_found = False
    for image in images:
        if image in folder.fields:
            fields = {plain(key): value for key, value in read_fields(folder.listing, folder.fields[image]).items()}
            is_found = is_found or plain(name) in fields
            cells[image] = {as_cell(fields.get(plain(name)), name)}
    if not is_found:
        return {}
    folder.use([folder.fields[image] for image in cells])
    return cells


def find_attributes(folder: Inventory, images: Sequence[str]) -> dict[str, tuple[Cell, ...] | Missing]:
    columns = {}
    for name in folder.flags.attributes:
        columns[name] = cells_in_tables(folder, name) or cells_in_sidecars(folder, images, name)
        if not columns[name].keys() & images:
            raise MissingColumn(
                f"{folder.listing.root} has no table or JSON file that gives its images a {name!r} for "
                f"--attribute_columns; its tables have: {known_columns(folder)}."
            )

    def cells_of(image: str) -> tuple[Cell, ...] | Missing:
        if not any(image in cells for cells in columns.values()):
            return Missing("has no row with its attributes")
        row = []
        for name, cells in columns.items():
            given = cells.get(image, set()) - {None}
            if len(given) > 1:
                return Missing(f"is listed with different values of {name!r}")
            row.append(next(iter(given), None))
        return tuple(row)

    return {image: cells_of(image) for image in images}


def find_controls(folder: Inventory, images: Sequence[str], name: str) -> dict[str, ImageSource | Missing]:
    listing = folder.listing
    if folder.listed_partners is not None:
        partners = folder.listed_partners
        folder.use([table.file for table in folder.tables if table.control_column])
    elif folder.partners:
        partners = match_partners(list(folder.places), folder.partners, name)
    elif listing.sibling:
        listing = listing.sibling
        partners = match_partners(list(folder.places), listing.files, name)
    else:
        folders = ", ".join(sorted({posixpath.dirname(image) for image in folder.places} - {""})[:10]) or "none"
        raise MissingColumn(
            f"{listing.root} has no column or folder {name!r} for --conditioning_image_column. Its tables have: "
            f"{known_columns(folder)}. Its folders are: {folders}."
        )

    controls: dict[str, ImageSource | Missing] = {}
    for image in images:
        files = partners.get(image, [])
        if len(files) == 1:
            controls[image] = listing.image(files[0])
            if listing is folder.listing:
                folder.use(files)
        elif files:
            controls[image] = Missing(f"has several conditioning images: {files[0]} and {files[1]}")
        else:
            controls[image] = Missing(f"has no conditioning image of its own in {name!r}")
    return controls


def with_extras(folder: Inventory, records: list[Record]) -> list[Record]:
    flags = folder.flags
    if not flags.has_extras:
        return records
    images = list(dict.fromkeys(record.source for record in records if record.image is not None))
    if not images:
        return records
    attributes = find_attributes(folder, images) if flags.attributes else {}
    controls = find_controls(folder, images, flags.conditioning_image_column) if flags.conditioning_image_column else {}

    def complete(record: Record) -> Record:
        if record.image is None:
            return record
        cells = attributes.get(record.source, ())
        control = controls.get(record.source)
        if isinstance(cells, Missing):
            return Record(record.source, problem=cells.problem)
        if isinstance(control, Missing):
            return Record(record.source, problem=control.problem)
        return record._replace(cells=cells, control=control)

    return list(map(complete, records))
