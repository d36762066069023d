"""The memory-mapped cache in which every reader ends."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..errors import UserError
from ..storage import digest_values, read_json, write_json
from .images import Framing
from .records import Reader, Record, natural_order
from .workers import Workers

CHUNK_BYTES = 4 << 20


@dataclass
class Dataset:
    folder: Path
    layout: str
    shape: list[int]  # N, height, width, channels
    class_names: list[str] | None
    captions: list[str] | None  # each distinct caption once
    skipped: list[list[str]]  # source, reason
    digest: str  # of the content, wherever the files lie

    @classmethod
    def open(cls, folder: Path) -> "Dataset":
        """Raises OSError or ValueError if it is damaged. Once open, it outlives the deletion of its folder."""
        data = cls(folder, **read_json(folder / "index.json"))
        if len(data) and len(data.images) != len(data.conditions):
            raise ValueError(f"{folder} is damaged.")
        return data

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def images(self) -> np.ndarray:
        # Read-only: Linux refuses a writable private map that is larger than memory.
        return np.memmap(self.folder / "images.u8", np.uint8, "r", shape=tuple(self.shape))

    @cached_property
    def conditions(self) -> np.ndarray:
        """Each sample's index into `class_names` or `captions`."""
        return np.load(self.folder / "conditions.npy")

    @property
    def sources(self) -> list[str]:
        return read_json(self.folder / "sources.json")

    def summary(self) -> str:
        count, height, width, channels = self.shape
        kind = f"{len(self.class_names)} classes" if self.class_names else "no classes or captions"
        kind = f"{len(self.captions):,} distinct captions" if self.captions else kind
        return f"{count:,} {'grey' if channels == 1 else 'colour'} images, {height} x {width}, {kind} ({self.layout})"


def to_picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def decode_chunk(framing: Framing, records: list[Record]) -> tuple[bytes, list[str | None]]:
    """The pixels of the usable records, and every record's problem."""
    pixels, problems = [], []
    for record in records:
        problem = record.problem
        if record.image is not None:
            try:
                pixels.append(framing.decode(record.image).tobytes())
            except Exception as error:  # decoders raise many kinds on damaged files
                problem = str(error) if isinstance(error, UserError) else f"cannot be decoded: {error}"
        problems.append(problem)
    return b"".join(pixels), problems


def size_in_memory(record: Record) -> int:
    if isinstance(record.image, bytes):
        return len(record.image)
    if isinstance(record.image, np.ndarray):
        return record.image.nbytes
    if isinstance(record.image, Image.Image):
        return 4 * record.image.width * record.image.height
    return 0


def chunks(records: Iterable[Record], length: int) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += size_in_memory(record)
        if len(chunk) == length or size > CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def decoded(
    reader: Reader, framing: Framing, workers: Workers
) -> Iterator[tuple[list[Record], bytes, list[str | None]]]:
    share = (reader.count or 4096) // (4 * workers.count)
    length = min(256, CHUNK_BYTES // (3 * framing.size[0] * framing.size[1]), share)
    for chunk, result in workers.map(partial(decode_chunk, framing), chunks(reader.records(), max(length, 1))):
        yield chunk, *result


def reduce_to_grey(path: Path) -> None:
    with path.open("rb") as source, path.open("r+b") as target:  # writing trails reading
        while block := source.read(3 << 20):
            target.write(Image.frombytes("RGB", (len(block) // 3, 1), block).convert("L").tobytes())
        target.truncate()


def build(folder: Path, reader: Reader, framing: Framing, channels: int | None, workers: Workers) -> None:
    folder.mkdir()
    sources, values, skipped, grey = [], [], [], True
    kinds: set[str] = set()
    progress = tqdm(desc="Caching images", total=reader.count, unit="image", leave=False, delay=1)
    with (folder / "images.u8").open("wb") as file, progress:
        for records, pixels, problems in decoded(reader, framing, workers):
            file.write(pixels)
            grey = grey and pixels[0::3] == pixels[1::3] == pixels[2::3]
            for record, problem in zip(records, problems, strict=True):
                if problem:
                    skipped.append([record.source, problem])
                else:
                    sources.append(record.source)
                    values.append(record.label or record.caption or "")
                    kinds.add("classes" if record.label else "nothing" if record.caption is None else "captions")
            progress.update(len(records))
    if len(kinds) > 1:
        raise UserError(f"Some parts of the data have {' and others '.join(sorted(kinds))}; make their columns agree.")
    if kinds == {"captions"} and not any(values):
        raise UserError("Every caption is empty; fill them in, or ignore them with --label_column none.")
    channels = channels or (1 if grey else 3)
    if channels == 1:
        reduce_to_grey(folder / "images.u8")

    present = set(values)
    names = [name for name in reader.class_names or [] if name in present]
    names += sorted(present - set(names), key=natural_order if "classes" in kinds else None)
    places = {name: place for place, name in enumerate(names)}
    conditions = np.array([places[value] for value in values], np.int64)
    np.save(folder / "conditions.npy", conditions)
    with (folder / "images.u8").open("rb") as file:
        content = hashlib.file_digest(file, lambda: hashlib.sha256(conditions.tobytes())).hexdigest()
    shape = [len(sources), *framing.size, channels]
    write_json(folder / "sources.json", sources)
    index = {
        "layout": reader.layout,
        "shape": shape,
        "class_names": names if "classes" in kinds else None,
        "captions": names if "captions" in kinds else None,
        "skipped": skipped,
        "digest": digest_values(content, shape, names, sorted(kinds)),
    }
    write_json(folder / "index.json", index)
