"""Open a stream by its first samples, which stand for it wherever a run needs to look at its data."""

import itertools
import math
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from ..storage import Json, digest_values
from .build import Request, decode_parts
from .cache import CONTROL_IMAGES, IMAGES, Dataset
from .cells import read_attributes
from .decoder import Decoder, reduced_to_grey, size_in_memory
from .images import Framing
from .lanes import Parcel, persistently
from .records import Part, Reader, Record, natural_order

HEAD_SAMPLES = 2048
HEAD_BYTES = 64 << 20  # of files, and of pixels
HEAD_SHARDS = 32
HEAD_THREADS = 8


class Window(NamedTuple):
    """Some decoded samples of a stream."""

    images: np.ndarray
    control: np.ndarray | None
    values: list[str]  # each one's label or caption
    attributes: list[dict[str, Json]]


@dataclass(frozen=True)
class Stream:
    parts: Sequence[Part]
    decoder: Decoder
    count: int
    is_counted: bool  # rather than estimated
    shapes: dict[str, list[int]]  # of one sample, by file of the cache
    class_names: list[str] | None
    attribute_kinds: dict[str, str]
    max_skipped: float

    def notes(self, first: int) -> list[str]:
        lines = ["Streaming shuffles only nearby samples, and its order depends on the number of processes."]
        if first < self.count:
            lines.append(f"The size, scale, previews and check for copies go by {first:,} of the samples.")
        return lines

    def pixels(self, parcels: Sequence[Parcel], file: str, framing: Framing) -> np.ndarray:
        blocks = [parcel.stored[file] for parcel in parcels]
        if self.shapes[file][2] < framing.scale.channels:
            blocks = list(map(reduced_to_grey, blocks))
        return np.frombuffer(b"".join(blocks), framing.scale.dtype).reshape(-1, *self.shapes[file])

    def window(self, parcels: Sequence[Parcel]) -> Window:
        framings = self.decoder.framings
        control = self.pixels(parcels, CONTROL_IMAGES, framings["control"]) if "control" in framings else None
        cells = [row for parcel in parcels for row in parcel.cells]
        sources = [source for parcel in parcels for source in parcel.sources]
        _, attributes = read_attributes(self.attribute_kinds, cells, sources)
        values = [value for parcel in parcels for value in parcel.values]
        return Window(self.pixels(parcels, IMAGES, framings["image"]), control, values, attributes)


def first_records(part: Part, most: int, most_bytes: int) -> tuple[list[Record], bool]:
    """And whether they are all that it has."""
    records: list[Record] = []
    size = 0
    for record in persistently(part, 0):
        if len(records) == most or size > most_bytes:
            return records, False
        records.append(record)
        size += size_in_memory(record.image) if isinstance(record.image, bytes) else 0
    return records, True


def read_head(reader: Reader, most: int) -> tuple[list[Record], bool]:
    """From all over the stream; and whether they are all of it."""
    if reader.seekable or reader.stacks:
        stride = math.ceil((reader.count or 1) / most)
        return list(itertools.islice(reader.records(), 0, None, stride)), stride == 1
    parts = reader.parts[:: math.ceil(len(reader.parts) / HEAD_SHARDS)]
    share = math.ceil(most / len(parts))
    with ThreadPoolExecutor(HEAD_THREADS) as pool:
        heads = list(pool.map(lambda part: first_records(part, share, HEAD_BYTES // len(parts)), parts))
    is_whole = len(parts) == len(reader.parts) and all(is_whole for _, is_whole in heads)
    return [record for records, _ in heads for record in records], is_whole


def all_classes(reader: Reader, seen: Sequence[str], given: Sequence[str]) -> list[str]:
    if given:
        if others := [name for name in seen if name not in set(given)]:
            raise UserError(f"The data has the classes {others[:5]}, which --class_names lacks.")
        return list(dict.fromkeys(given))
    if reader.class_names:
        return list(dict.fromkeys([*reader.class_names, *seen]))
    if reader.seekable or reader.stacks:
        return sorted({record.label for record in reader.records() if record.label}, key=natural_order)
    ids = [int(name) for name in seen if name.isdecimal() and name == str(int(name))]
    if len(ids) == len(seen) and max(ids) - min(ids) < 2 * len(ids):  # those between are taken to come later
        return list(map(str, range(min(ids), max(ids) + 1)))
    return list(seen)


def open_stream(reader: Reader, request: Request) -> Dataset:
    flags = request.flags
    sides = flags.resolution or [request.limit]
    records, is_whole = read_head(reader, max(16, min(HEAD_SAMPLES, HEAD_BYTES // (3 * sides[0] * sides[-1]))))
    head = replace(reader, parts=[Part("head", "head", records.__iter__)], count=len(records), stacks=())
    scratch = Path(tempfile.mkdtemp(prefix="mmdit-stream-"))
    try:
        with_pixels = replace(request, formats=replace(request.formats, keeps_pixels=True))
        build = decode_parts(head, lambda: head, with_pixels, scratch / "head", scratch / "parts")
        build.join(scratch / "head")
        data = Dataset.open(scratch / "head")
    except BaseException:
        shutil.rmtree(scratch)
        raise
    weakref.finalize(data, shutil.rmtree, scratch, ignore_errors=True)

    if data.class_names:
        names = all_classes(reader, data.class_names, flags.class_names)
        ids = {name: index for index, name in enumerate(names)}
        data.conditions = np.array([ids[name] for name in data.class_names])[data.conditions]
        data.class_names = names
    decoder = build.parts.decoder
    framings = {
        role: replace(each, scale=replace(each.scale, is_guess=False)) for role, each in decoder.framings.items()
    }
    shapes = {IMAGES: data.shape[1:]}
    if data.control is not None:
        shapes[CONTROL_IMAGES] = data.control.shape[1:]
    count = len(data) if is_whole else max(len(records) + 1, reader.count or reader.estimate)
    is_counted = is_whole or reader.count is not None
    data.stream = Stream(
        reader.parts,
        Decoder(framings),
        count,
        is_counted,
        shapes,
        data.class_names,
        data.attribute_kinds,
        flags.max_skipped,
    )
    data.digest = digest_values("streamed", data.digest, [part.name for part in reader.parts], data.class_names)
    return data
