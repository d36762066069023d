"""Decode those parts of the data, shards or groups of files, that no earlier cache holds."""

import contextlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Self

from filelock import BaseFileLock
from tqdm import tqdm

from ..errors import UserError
from ..storage import atomically, digest_values
from .conditions import refuse_measurements
from .decoder import Decoded, Decoder, chunks
from .pieces import Span, claim, pieces_in
from .records import Cell, Part, Record, natural_order
from .workers import Workers

CONTENTS = "contents.jsonl"


@dataclass
class Contents:
    """All that is learnt about some samples while their pixels are written."""

    sources: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # each sample's label or caption
    cells: list[Sequence[Cell]] = field(default_factory=list)
    buckets: list[int] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # among the records of its part
    skipped: list[list[str]] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)  # of condition
    coloured: list[str] = field(default_factory=list)  # files

    @classmethod
    def read(cls, span: Span) -> Self:
        contents = cls(**json.loads(b"".join(span.blocks())))
        contents.cells = [[tuple(cell) if isinstance(cell, list) else cell for cell in row] for row in contents.cells]
        return contents

    @classmethod
    def joined(cls, parts: Sequence["Contents"]) -> Self:
        whole = cls(*([item for part in parts for item in getattr(part, each.name)] for each in fields(cls)))
        whole.kinds = sorted(set(whole.kinds))
        return whole

    def add(self, records: Sequence[Record], decoded: Decoded) -> None:
        kinds = set(self.kinds)
        for record, problem in zip(records, decoded.problems, strict=True):
            if problem:
                self.skipped.append([record.source, problem])
                continue
            self.places.append(len(self.sources) + len(self.skipped))
            self.sources.append(record.source)
            self.values.append(record.label or record.caption or "")
            self.cells.append(record.cells)
            kinds.add(kind_of(record))
        self.buckets += decoded.buckets
        self.remarks += decoded.remarks
        self.kinds = sorted(kinds)
        self.coloured = sorted({*self.coloured, *decoded.coloured})

    def check(self, label_column: str | None) -> None:
        if len(self.kinds) > 1:
            kinds = " and others ".join(self.kinds)
            raise UserError(f"Some parts of the data have {kinds}; make their columns agree.")
        if self.kinds == ["captions"] and not any(self.values):
            raise UserError("Every caption is empty; fill them in, or ignore them with --label_column none.")
        if label_column:
            refuse_measurements(set(self.values), len(self.values), label_column)

    def names(self, fixed_order: Iterable[str]) -> list[str]:
        present = set(self.values)
        names = [name for name in dict.fromkeys(fixed_order) if name in present]
        order = natural_order if "classes" in self.kinds else None
        return names + sorted(present - set(names), key=order)


def kind_of(record: Record) -> str:
    if record.label:
        return "classes"
    return "nothing" if record.caption is None else "captions"


class PartWriter:
    """Writes one part's files into the workshop. Its contents come last, and say that it is whole."""

    def __init__(self, paths: Mapping[str, Path], lock: BaseFileLock) -> None:
        self.paths = paths
        self.lock = lock
        self.contents = Contents()
        for file, path in paths.items():
            if file != CONTENTS:
                path.write_bytes(b"")

    def add(self, records: Sequence[Record], decoded: Decoded) -> None:
        self.contents.add(records, decoded)
        for file, values in decoded.stored.items():
            with self.paths[file].open("ab") as stream:
                stream.write(values)

    def finish(self) -> None:
        with atomically(self.paths[CONTENTS]) as partial:
            partial.write_text(json.dumps(vars(self.contents)) + "\n")
        self.lock.release()


class DecodedParts:
    """Where each part's bytes are: in one of the `earlier` caches, or else in the `workshop`."""

    def __init__(self, parts: Sequence[Part], decoder: Decoder, workshop: Path, earlier: Iterable[Path]) -> None:
        self.decoder = decoder
        self.workshop = workshop
        self.files = [*decoder.sample_bytes, CONTENTS]
        self.keys = [digest_values(part.stamp, repr(decoder)) for part in parts]
        self.by_key = dict(zip(self.keys, parts, strict=True))
        self.held: dict[str, dict[str, Span]] = {}
        for folder in earlier:
            spans = {file: pieces_in(folder / file) for file in self.files}
            whole = [key for key in self.keys if all(key in pieces for pieces in spans.values())]
            self.held |= {key: {file: pieces[key] for file, pieces in spans.items()} for key in whole}

    def paths(self, key: str) -> dict[str, Path]:
        return {file: self.workshop / f"{key}-{file.replace('/', '-')}" for file in self.files}

    def span(self, key: str, file: str) -> Span:
        return self.held[key][file] if key in self.held else Span.whole(self.paths(key)[file])

    def decode(self, workers: Workers, length: int, count: int | None, is_needless: Callable[[], bool]) -> None:
        """`is_needless` once another process has finished the whole cache."""
        missing = [key for key in self.keys if key not in self.held]
        self.workshop.mkdir(parents=True, exist_ok=True)

        def is_done(key: str) -> bool:
            return self.paths(key)[CONTENTS].exists() or is_needless()

        total = count if len(missing) == len(self.keys) else None
        with tqdm(desc="Caching images", total=total, unit="image", leave=False, delay=1) as progress:
            for wait in (False, True):
                for done in self.decode_claimed(claim(self.workshop, missing, is_done, wait), workers, length):
                    progress.update(done)

    def decode_claimed(
        self, claims: Iterable[tuple[str, BaseFileLock]], workers: Workers, length: int
    ) -> Iterator[int]:
        """The workers go on from one part to the next without a pause. An empty chunk marks the end of each."""
        writers: deque[PartWriter] = deque()
        with contextlib.ExitStack() as locks:

            def work() -> Iterator[list[Record]]:
                for key, lock in claims:
                    locks.callback(lock.release)
                    writers.append(PartWriter(self.paths(key), lock))
                    yield from chunks(self.by_key[key].records(), length)
                    yield []

            for records, decoded in workers.map(self.decoder, work()):
                if records:
                    writers[0].add(records, decoded)
                else:
                    writers.popleft().finish()
                yield len(records)
