"""Decode a reader's records, in parallel, into a cache."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import atomically, digest_values, write_json
from .cache import CONDITIONS, IMAGES, INDEX, SOURCES
from .conditions import refuse_measurements
from .decoding import Source, deep_pixels, open_source
from .images import Framing, default_size, upright_size
from .levels import FULL_DEPTH, Extent, Levels, NumberKind, UnknownLevels, choose_levels, measure, number_kind
from .listing import unzip
from .records import Reader, Record, ZipMember, natural_order
from .workers import Workers

CHUNK_BYTES = 4 << 20
CHUNK_RECORDS = 256
SIZE_SAMPLE = 200


class Decoded(NamedTuple):
    pixels: bytes  # RGB, of the usable records only
    problems: list[str | None]  # for every record
    is_grey: bool


def image_of(record: Record) -> Source:
    assert record.image is not None and not isinstance(record.image, ZipMember)
    return record.image


def size_in_memory(record: Record) -> int:
    if isinstance(record.image, bytes):
        return len(record.image)
    if isinstance(record.image, np.ndarray):
        return record.image.nbytes
    if isinstance(record.image, Image.Image):
        return 4 * record.image.width * record.image.height
    return 0


def chunks(records: Iterable[Record], length: int) -> Iterator[list[Record]]:
    """Parcels of work that can be sent to another process."""
    chunk: list[Record] = []
    size = 0
    for record in map(unzip, records):
        chunk.append(record)
        size += size_in_memory(record)
        if len(chunk) == length or size > CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def chunk_length(reader: Reader, workers: Workers) -> int:
    """Short enough that every worker gets several chunks."""
    return max(1, min(CHUNK_RECORDS, (reader.count or 4096) // (4 * workers.count)))


def usable(reader: Reader) -> Iterator[Record]:
    return (record for record in reader.records() if record.image is not None)


def chunk_sizes(records: list[Record]) -> list[tuple[int, int]]:
    sizes = []
    for record in records:
        with contextlib.suppress(Exception):  # reported when it is decoded
            sizes.append(upright_size(image_of(record)))
    return sizes


def choose_size(reader: Reader, workers: Workers, limit: int, multiple: int) -> tuple[int, int]:
    stride = 1
    if reader.seekable:
        stride = max(1, (reader.count or 0) // SIZE_SAMPLE)
    sample = itertools.islice(usable(reader), 0, stride * SIZE_SAMPLE, stride)
    sizes = [size for _, part in workers.map(chunk_sizes, chunks(sample, SIZE_SAMPLE)) for size in part]
    return default_size(sizes or [(limit, limit)], limit, multiple)


def chunk_extents(kind: NumberKind, records: list[Record]) -> list[Extent]:
    extents = []
    for record in records:
        source = image_of(record)
        with contextlib.suppress(Exception), open_source(source) as image:  # reported when it is decoded
            pixels = deep_pixels(source, image)
            if pixels is not None and number_kind(pixels) == kind:
                extents += measure(pixels[None])
    return extents


def survey(reader: Reader, kind: NumberKind, workers: Workers) -> list[Extent]:
    """The extents of the deep images that hold this kind of number."""
    extents: list[Extent] = []
    if reader.stacks:
        for stack in reader.stacks:
            if stack.dtype != np.uint8 and number_kind(stack) == kind:
                extents += measure(stack)
        return extents
    work = chunks(usable(reader), min(16, chunk_length(reader, workers)))
    with tqdm(desc="Measuring images", total=reader.count, unit="image", leave=False, delay=1) as progress:
        for chunk, found in workers.map(partial(chunk_extents, kind), work):
            progress.update(len(chunk))
            if not found:
                continue
            extent = Extent.spanning(extents + found)
            extents = [extent]
            if kind == "integer" and extent.low < extent.high and choose_levels(kind, extents) == (0, FULL_DEPTH):
                break  # 16 bits hold nothing brighter
    return extents


def decode_chunk(framing: Framing, records: list[Record]) -> Decoded:
    frames: list[bytes] = []
    problems = []
    latest = None
    for record in records:
        problem = record.problem
        if record.image is not None and record.source == latest:  # another caption of the same image
            frames.append(frames[-1])
        elif record.image is not None:
            try:
                frames.append(framing.decode_bytes(image_of(record)))
                latest = record.source
            except UnknownLevels:
                raise
            except UserError as error:
                problem = str(error)
            except Exception as error:  # decoders raise many kinds on damaged files
                problem = f"cannot be decoded: {error}"
        problems.append(problem)
    pixels = b"".join(frames)
    return Decoded(pixels, problems, pixels[0::3] == pixels[1::3] == pixels[2::3])


@dataclass
class Contents:
    """All that is learnt about the samples while their pixels are written."""

    sources: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # each sample's label or caption
    kinds: set[str] = field(default_factory=set)
    skipped: list[list[str]] = field(default_factory=list)
    is_grey: bool = True

    def add(self, record: Record) -> None:
        self.sources.append(record.source)
        self.values.append(record.label or record.caption or "")
        if record.label:
            self.kinds.add("classes")
        elif record.caption is not None:
            self.kinds.add("captions")
        else:
            self.kinds.add("nothing")

    def check(self, label_column: str | None) -> None:
        if len(self.kinds) > 1:
            kinds = " and others ".join(sorted(self.kinds))
            raise UserError(f"Some parts of the data have {kinds}; make their columns agree.")
        if self.kinds == {"captions"} and not any(self.values):
            raise UserError("Every caption is empty; fill them in, or ignore them with --label_column none.")
        if label_column:
            refuse_measurements(set(self.values), len(self.values), label_column)

    def names(self, fixed_order: Iterable[str]) -> list[str]:
        present = set(self.values)
        names = [name for name in dict.fromkeys(fixed_order) if name in present]
        order = natural_order if "classes" in self.kinds else None
        return names + sorted(present - set(names), key=order)


def write_pixels(path: Path, reader: Reader, framing: Framing, workers: Workers) -> Contents:
    contents = Contents()
    height, width = framing.size
    length = min(chunk_length(reader, workers), max(1, CHUNK_BYTES // (3 * height * width)))
    progress = tqdm(desc="Caching images", total=reader.count, unit="image", leave=False, delay=1)
    with path.open("wb") as file, progress:
        for records, decoded in workers.map(partial(decode_chunk, framing), chunks(reader.records(), length)):
            file.write(decoded.pixels)
            contents.is_grey = contents.is_grey and decoded.is_grey
            for record, problem in zip(records, decoded.problems, strict=True):
                if problem:
                    contents.skipped.append([record.source, problem])
                else:
                    contents.add(record)
            progress.update(len(records))
    return contents


def reduce_to_grey(path: Path) -> None:
    with path.open("rb") as source, path.open("r+b") as target:  # writing trails reading
        while block := source.read(3 << 20):
            target.write(Image.frombytes("RGB", (len(block) // 3, 1), block).convert("L").tobytes())
        target.truncate()


def write_cache(folder: Path, reader: Reader, framing: Framing, channels: int | None, workers: Workers) -> None:
    folder.mkdir()
    contents = write_pixels(folder / IMAGES, reader, framing, workers)
    contents.check(reader.label_column)
    if channels is None:
        channels = 1 if contents.is_grey else 3
    if channels == 1:
        reduce_to_grey(folder / IMAGES)

    names = contents.names(reader.class_names or [])
    places = {name: place for place, name in enumerate(names)}
    conditions = np.array([places[value] for value in contents.values], np.int64)
    np.save(folder / CONDITIONS, conditions)
    with (folder / IMAGES).open("rb") as file:
        content_hash = hashlib.file_digest(file, lambda: hashlib.sha256(conditions.tobytes())).hexdigest()
    shape = [len(contents.sources), *framing.size, channels]
    write_json(folder / SOURCES, contents.sources)
    index = {
        "layout": reader.layout,
        "shape": shape,
        "class_names": names if "classes" in contents.kinds else None,
        "captions": names if "captions" in contents.kinds else None,
        "skipped": contents.skipped,
        "digest": digest_values(content_hash, shape, names, sorted(contents.kinds)),
        "unused": reader.unused,
        "levels": framing.levels,
    }
    write_json(folder / INDEX, index)


def build_cache(
    folder: Path, reader: Reader, training: Callable[[], Reader], flags: DataConfig, limit: int, multiple: int
) -> None:
    """`training` gives the training split, whose scale a held-out split must share."""
    with contextlib.closing(Workers(reader.in_memory)) as workers:
        if flags.resolution:
            size = flags.resolution[0], flags.resolution[-1]
        else:
            size = choose_size(reader, workers, limit, multiple)
        levels: dict[NumberKind, Levels] = {}
        while True:  # most sets have only 8 bits, so none is measured until a deep image turns up
            framing = Framing.from_config(size, flags, dict(levels))
            try:
                with atomically(folder) as partial_folder:
                    write_cache(partial_folder, reader, framing, flags.channels, workers)
                return
            except UnknownLevels as unknown:
                [kind] = unknown.args
            extents = survey(training(), kind, workers) or survey(reader, kind, workers)
            levels[kind] = choose_levels(kind, extents)
