"""Hugging Face tables, as parquet."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...config.data import DataConfig
from ...errors import UserError, require
from ..records import IMAGE_COLUMNS, Condition, Reader, Record, find_column
from .damage import reading


class ArrowColumns:
    """The image and condition columns of a Hugging Face table, found from its schema."""

    def __init__(self, schema: Any, flags: DataConfig, where: str) -> None:
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = {name: kind for name, kind in info.get("features", {}).items() if isinstance(kind, dict)}
        typed = [name for name, kind in features.items() if kind.get("_type") == "Image"]
        image = find_column(schema.names, flags.image_column, [*IMAGE_COLUMNS, *typed], "--image_column", where)
        if image is None:
            raise UserError(f"{where}: name the images among {', '.join(schema.names)} with --image_column.")
        self.image, self.condition = image, Condition.among(schema.names, flags, where)
        classes = [name for name, kind in features.items() if kind.get("_type") == "ClassLabel"]
        if classes and not any(self.condition) and not flags.unconditional:
            raise UserError(f"{where}: choose among {', '.join(classes)} with --label_column.")
        self.class_names = features.get(self.condition.label, {}).get("names")
        self.wanted = [image, *filter(None, self.condition)]

    def records(self, name: str, batches: Iterable[Any]) -> Iterator[Record]:
        names, label = dict(enumerate(self.class_names or [])), self.condition.label
        for index, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            image = row[self.image]
            image = image.get("bytes") if isinstance(image, dict) else image
            if not isinstance(image, bytes):
                yield Record(f"{name}#{index}", problem=f"has no image file embedded in {self.image!r}")
                continue
            if names and label:
                row[label] = names.get(row[label])
            yield self.condition.record(f"{name}#{index}", image, row)


def read_parquet(root: Path, names: Sequence[str], flags: DataConfig) -> Reader:
    parquet = require("pyarrow.parquet", "data")
    shards, count = {}, 0
    for name in names:
        with reading(root / name), parquet.ParquetFile(root / name) as file:
            shards[name] = ArrowColumns(file.schema_arrow, flags, str(root / name))
            count += file.metadata.num_rows

    def records() -> Iterator[Record]:
        for name, columns in shards.items():
            with reading(root / name), parquet.ParquetFile(root / name, buffer_size=1 << 20) as file:
                yield from columns.records(name, file.iter_batches(64, columns=columns.wanted, use_threads=False))

    class_names = dict.fromkeys(name for columns in shards.values() for name in columns.class_names or [])
    return Reader("parquet", records, count, list(class_names) or None)
