"""Hugging Face tables with their images inside: parquet files, and the folders that `save_to_disk` writes."""

import functools
import json
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ...config.data import DataConfig
from ...errors import UserError, require
from ...storage import Json
from ..conditions import IMAGE_COLUMNS, Condition, Extras, find_column, free_columns
from ..damage import reading
from ..listing import Listing
from ..records import Part, Reader, Record

if TYPE_CHECKING:
    import datasets
    import pyarrow

BATCH_ROWS = 64
DOWNLOAD_COLUMNS = ("status", "error_message")  # img2dataset keeps a row for each download that failed


def class_names_of(feature: Mapping[str, Json]) -> list[str] | None:
    """Of a `ClassLabel`, or of a list of them."""
    return feature.get("feature", feature).get("names")


def named(value: object, names: Sequence[str] | None) -> object:
    if isinstance(value, list):
        return [named(item, names) for item in value]
    if names and isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value


def embedded_file(value: object) -> bytes | None:
    if isinstance(value, dict):
        value = value.get("bytes")
    return value if isinstance(value, bytes) else None


class ArrowColumns:
    """The image and condition columns of a table, found from its schema."""

    def __init__(self, schema: "pyarrow.Schema", flags: DataConfig, where: str) -> None:
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = {name: kind for name, kind in info.get("features", {}).items() if isinstance(kind, dict)}
        self.extras = Extras.among(schema.names, flags, where)
        free = free_columns(schema.names, flags)
        typed = [name for name, kind in features.items() if kind.get("_type") == "Image"]
        image = find_column(free, flags.image_column, [*IMAGE_COLUMNS, *typed, "webp"], "--image_column", where)
        if image is None:
            raise UserError(f"{where}: name the images among {', '.join(free)} with --image_column.")
        self.image = image
        self.condition = Condition.among(schema.names, flags, where)
        classes = [name for name in free if features.get(name, {}).get("_type") == "ClassLabel"]
        if classes and self.condition.column is None and flags.guesses_a_condition:
            raise UserError(f"{where}: choose among {', '.join(classes)} with --label_column.")
        self.wanted = [image, *filter(None, [self.condition.column]), *self.extras.columns]
        self.names = {column: class_names_of(features.get(column, {})) for column in self.wanted}
        self.class_names = self.names.get(self.condition.label or "")
        self.label_column = None if self.class_names else self.condition.label
        self.lists_failures = set(DOWNLOAD_COLUMNS) <= set(schema.names)

    def row_records(self, source: str, row: Mapping[str, object]) -> list[Record]:
        if row[self.image] is None and self.lists_failures:
            return []
        image = embedded_file(row[self.image])
        if image is None:
            return [Record(source, problem=f"has no image file embedded in {self.image!r}")]
        row = {column: named(row.get(column), names) for column, names in self.names.items()}
        records = self.condition.records(source, image, row.get(self.condition.column or ""))
        return self.extras.add_to(records, row, embedded_file(row.get(self.extras.control or "")))

    def records(self, name: str, batches: Iterable["pyarrow.RecordBatch"]) -> Iterator[Record]:
        rows = (row for batch in batches for row in batch.to_pylist())
        for index, row in enumerate(rows):
            yield from self.row_records(f"{name}#{index}", row)


def embeds_images(listing: Listing, name: str) -> bool:
    """Whether a parquet file has a column of bytes. One without can only be a table about other files."""
    parquet = require("pyarrow.parquet", "data")
    with reading(listing.describe(name)), listing.open(name) as file:
        return any("binary" in str(column.type) for column in parquet.read_schema(file))


def read_parquet(listing: Listing, names: Sequence[str], flags: DataConfig) -> Reader:
    """A stream starts without opening every shard, so its classes and its size are judged by the first."""
    parquet = require("pyarrow.parquet", "data")
    opened = names[:1] if flags.streaming else names
    shards = []
    count = 0
    for name in opened:
        with reading(listing.describe(name)), listing.open(name) as stream:
            file = parquet.ParquetFile(stream)
            shards.append(ArrowColumns(file.schema_arrow, flags, listing.describe(name)))
            count += file.metadata.num_rows

    def records(name: str) -> Iterator[Record]:
        with reading(listing.describe(name)), listing.open(name) as stream:
            file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            columns = ArrowColumns(file.schema_arrow, flags, listing.describe(name))
            yield from columns.records(name, file.iter_batches(BATCH_ROWS, columns=columns.wanted, use_threads=False))

    return Reader(
        "parquet",
        [listing.part(name, records) for name in names],
        count if len(opened) == len(names) else None,
        list(dict.fromkeys(name for columns in shards for name in columns.class_names or [])) or None,
        label_column=shards[0].label_column,
        estimate=count * len(names) // len(opened),
    )


def datasets_reader(layout: str, parts: dict[str, "datasets.Dataset"], flags: DataConfig) -> Reader:
    datasets = require("datasets", "data")
    columns = {name: ArrowColumns(data.features.arrow_schema, flags, name) for name, data in parts.items()}

    def records(name: str) -> Iterator[Record]:
        batches = parts[name].select_columns(columns[name].wanted).with_format("arrow").iter(BATCH_ROWS)
        # A repo of loose files gives paths where parquet gives bytes.
        return columns[name].records(name, map(datasets.table.embed_table_storage, batches))

    class_names = list(dict.fromkeys(name for part in columns.values() for name in part.class_names or []))
    label_column = next(iter(columns.values())).label_column
    tables = [Part(name, None, functools.partial(records, name)) for name in parts]
    return Reader(layout, tables, sum(map(len, parts.values())), class_names or None, label_column=label_column)


def read_saved(listing: Listing, names: Sequence[str], flags: DataConfig) -> Reader:
    """`names` are the .arrow files of one or more folders."""
    datasets = require("datasets", "data")
    parts = {}
    for name in names:
        if name in listing.members:
            raise UserError(f"{listing.describe(name)} cannot be read inside an archive; unpack it first.")
        folder = posixpath.dirname(name)
        with reading(listing.describe(name)):
            if posixpath.join(folder, "state.json") not in listing.files:  # as in the library's own cache
                parts[name] = datasets.Dataset.from_file(str(listing.root / name))
            elif (folder or listing.root.name) not in parts:
                parts[folder or listing.root.name] = datasets.Dataset.load_from_disk(str(listing.root / folder))
    return datasets_reader("Arrow", parts, flags)
