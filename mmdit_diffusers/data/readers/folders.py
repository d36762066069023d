"""Image files in folders: by class, flat, with sidecar captions, or listed in a metadata table."""

import csv
import io
import json
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...config.data import DataConfig
from ...errors import UserError
from ..records import MAX_CAPTION_CHARACTERS, Condition, Reader, Record, find_column, normal, plain

TABLE_NAMES = {"metadata.csv", "metadata.tsv", "metadata.jsonl"}
SIDECAR_SUFFIXES = (".caption", ".txt")
FILE_COLUMNS = ("file_name", "image_file_name", "file", "image", "path")


def as_text(raw: bytes, where: object) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{where}, line {line}, is not UTF-8 text; save it as UTF-8.") from error


def read_csv(path: Path, file_columns: Sequence[str]) -> tuple[list[str], list[dict[str, Any]]]:
    """The header is the first line that names the file column, which also reveals the separator."""
    lines = io.StringIO(as_text(path.read_bytes(), path), newline="").readlines()
    wanted = set(map(plain, file_columns))
    starts = (
        (index, separator)
        for index, line in enumerate(lines[:50])
        for separator in ",;\t|"
        if wanted & {plain(cell.strip("\"' \r\n")) for cell in line.split(separator)}
    )
    start, separator = next(starts, (None, ","))
    if start is None:
        raise UserError(f"{path} has no header with a {file_columns[0]} column; add one, or give --image_column.")
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    rows = []
    try:
        header = [cell.strip() for cell in next(reader)]
        while not header[-1]:
            header.pop()
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"more cells than the header has; put quotes around text that holds {separator!r}")
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells[: len(header)]] != header:
                rows.append(dict(zip(header, cells, strict=False)))
    except csv.Error as error:
        raise UserError(f"{path}, line {start + reader.line_num}: {error}.") from error
    return header, rows


def read_jsonl(path: Path) -> tuple[list[str], list[dict[str, Any]]]:
    rows = []
    for number, line in enumerate(io.StringIO(as_text(path.read_bytes(), path), newline=None), 1):
        if line.strip():
            try:
                row = json.loads(line, parse_int=str, parse_float=str)  # a caption of 1.50 stays 1.50
                rows.append({plain(key): value for key, value in row.items()})
            except (ValueError, AttributeError, RecursionError) as error:
                raise UserError(f"{path}, line {number}, is not one JSON object: {error}.") from error
    return list(dict.fromkeys(key for row in rows for key in row)), rows


def class_folders(images: Sequence[str]) -> dict[str, str]:
    """Each image's class: its folder at the first level where folders differ."""
    folders = {posixpath.dirname(name) for name in images}
    shared = posixpath.commonpath(list(folders))
    if len(folders) == 1:
        return {name: posixpath.basename(shared) for name in images if shared}
    skip = len(shared) + bool(shared)
    return {name: name[skip:].split("/")[0] for name in images if "/" in name[skip:]}


def table_records(root: Path, tables: Sequence[str], images: Sequence[str], flags: DataConfig) -> Iterator[Record]:
    exact = {normal(name): name for name in images}
    caseless = defaultdict(list)
    for name in images:
        caseless[normal(name).casefold()].append(name)
    classes = class_folders(images)
    listed: dict[str, list[Record]] = defaultdict(list)
    if len({posixpath.dirname(table) for table in tables}) < len(tables):
        raise UserError(f"{root} holds {' and '.join(tables)}; keep one table in a folder.")
    for table in tables:
        path = root / table
        wanted = [flags.image_column] if flags.image_column else FILE_COLUMNS
        columns, rows = read_jsonl(path) if table.lower().endswith("l") else read_csv(path, wanted)
        file_column = find_column(columns, flags.image_column, FILE_COLUMNS, "--image_column", str(path))
        if file_column is None:
            raise UserError(f"{path} has no file_name column; name the right one with --image_column.")
        by_folder = ["label"] if classes and "label" not in map(plain, columns) else []
        condition = Condition.among([*columns, *by_folder], flags, str(path))
        unused = [column for column in columns if column not in (file_column, "source", "")]
        if unused and not any(condition) and not flags.unconditional:
            raise UserError(
                f"{path}: choose among {', '.join(unused)} with --caption_column or --label_column (or none)."
            )
        for row in rows:
            typed = str(row.get(file_column) or "").strip().replace("\\", "/").removeprefix(f"{root.as_posix()}/")
            key = normal(posixpath.normpath(posixpath.join(posixpath.dirname(table), typed)))
            matches = [exact[key]] if key in exact else caseless.get(key.casefold(), [])
            if len(matches) != 1:
                yield Record(typed or table, problem=f"is listed in {table}, but no such image is in the folder")
                continue
            name = matches[0]
            record = condition.record(name, f"{root}/{name}", {"label": classes.get(name), **row})
            if record not in listed[name]:
                listed[name].append(record)
    for name in images:
        if name not in listed:
            yield Record(name, problem=f"has no row in {posixpath.basename(tables[0])}")
        elif len({record.label for record in listed[name]} - {None}) > 1:
            yield Record(name, problem="is listed with different labels")
        else:
            yield from listed[name]


def read_sidecar(path: Path) -> str:
    # Past four bytes a character it is over the limit in any encoding, and need not be read.
    too_long = path.stat().st_size > 4 * (MAX_CAPTION_CHARACTERS + 1)
    return "?" * (MAX_CAPTION_CHARACTERS + 1) if too_long else as_text(path.read_bytes(), path)


def find_sidecars(files: Sequence[str], images: Sequence[str]) -> dict[str, str]:
    texts = {normal(name).casefold(): name for name in files if name.lower().endswith(SIDECAR_SUFFIXES)}
    exact, found = set(texts.values()), {}
    for name in images if texts else []:
        options = [stem + suffix for suffix in SIDECAR_SUFFIXES for stem in (name, posixpath.splitext(name)[0])]
        matches = [option if option in exact else texts.get(normal(option).casefold()) for option in options]
        if match := next(filter(None, matches), None):
            found[name] = match
    return found


def read_folder(root: Path, files: Sequence[str], images: Sequence[str], flags: DataConfig) -> Reader:
    if tables := [name for name in files if posixpath.basename(name).lower() in TABLE_NAMES]:
        layout, records = posixpath.basename(tables[0]).lower(), list(table_records(root, tables, images, flags))
        return Reader(layout, lambda: iter(records), len(records), seekable=True)

    sidecars, classes = find_sidecars(files, images), class_folders(images)
    columns = ["text"] * bool(sidecars) + ["label"] * bool(classes)
    condition = Condition.among(columns, flags, str(root))

    def record(name: str) -> Record:
        if condition.caption and name not in sidecars:
            return Record(name, problem="has no .txt or .caption file, though other images do")
        if condition.label and name not in classes:
            return Record(name, problem="lies outside the class folders")
        value = read_sidecar(root / sidecars[name]) if condition.caption else classes.get(name)
        return condition.record(name, f"{root}/{name}", {"text": value, "label": value})

    records = list(map(record, images))
    if condition.caption:
        paired = set(sidecars.values())
        records += [
            Record(name, problem="is a caption without an image of its own")
            for name in files
            if name.lower().endswith(SIDECAR_SUFFIXES)
            and name not in paired
            and not posixpath.basename(name).lower().startswith(("readme", "license", "licence"))
        ]
    layout = "sidecar captions" if condition.caption else "class folders" if condition.label else "flat folder"
    return Reader(layout, lambda: iter(records), len(records), seekable=True)
