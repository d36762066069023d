"""Turn a chunk of records into the bytes that are stored. This is what the workers run."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from ..errors import UserError
from .buckets import Size, nearest_bucket, slot_pixels, stretched
from .cache import CONTROL_IMAGES, HASH_BYTES, HASHES, IMAGES, THUMBNAIL_SIZE, THUMBNAILS, hash_pixels
from .decoding import Source
from .images import Frame, Framing, NeedsSurvey, upright_size
from .listing import unzip
from .records import ImageSource, Record, ZipMember

CHUNK_BYTES = 4 << 20
ASPECT_TOLERANCE = 0.05

Role: TypeAlias = Literal["image", "control"]
FILES: dict[Role, str] = {"image": IMAGES, "control": CONTROL_IMAGES}


def source_of(record: Record, role: Role) -> Source:
    source = record.image if role == "image" else record.control
    assert source is not None and not isinstance(source, ZipMember)
    return source


def size_in_memory(image: ImageSource | None) -> int:
    if isinstance(image, bytes):
        return len(image)
    if isinstance(image, np.ndarray):
        return image.nbytes
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    return 0


def chunks(records: Iterable[Record], length: int) -> Iterator[list[Record]]:
    """Parcels of work that can be sent to another process."""
    chunk: list[Record] = []
    size = 0
    for record in map(unzip, records):
        chunk.append(record)
        size += size_in_memory(record.image) + size_in_memory(record.control)
        if len(chunk) == length or size > CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def reduced_to_grey(rgb: bytes) -> bytes:
    return Image.frombytes("RGB", (len(rgb) // 3, 1), rgb).convert("L").tobytes()


class Sample(NamedTuple):
    stored: dict[str, bytes]  # by file
    bucket: int
    remark: str | None


class Decoded(NamedTuple):
    """Of the usable records only, but for the problems."""

    stored: dict[str, bytes]  # by file
    buckets: list[int]
    remarks: list[str]
    coloured: set[str]  # the files that hold more than grey
    problems: list[str | None]


@dataclass(frozen=True)
class Decoder:
    framings: Mapping[Role, Framing]
    bucket_sizes: Sequence[Size] = ()
    keeps_pixels: bool = True
    has_hashes: bool = False  # by which samples are known without their pixels

    @functools.cached_property
    def sizes(self) -> Sequence[Size]:
        return self.bucket_sizes or [self.framings["image"].size]

    @functools.cached_property
    def framings_by_bucket(self) -> list[dict[Role, Framing]]:
        return [{role: replace(framing, size=size) for role, framing in self.framings.items()} for size in self.sizes]

    @property
    def has_thumbnails(self) -> bool:
        return bool(self.bucket_sizes) or not self.keeps_pixels

    @functools.cached_property
    def sample_bytes(self) -> dict[str, int]:
        """For each file that is written."""
        pixel_bytes = {role: framing.scale.pixel_bytes for role, framing in self.framings.items()}
        sizes = {FILES[role]: slot_pixels(self.sizes) * each for role, each in pixel_bytes.items()}
        if self.has_thumbnails:
            sizes[THUMBNAILS] = math.prod(THUMBNAIL_SIZE) * pixel_bytes["image"]
        if not self.keeps_pixels:
            del sizes[IMAGES]
        if self.has_hashes:
            sizes[HASHES] = HASH_BYTES
        return sizes

    @property
    def most_records(self) -> int:
        """In a chunk."""
        return max(1, CHUNK_BYTES // (slot_pixels(self.sizes) * self.framings["image"].scale.pixel_bytes))

    def frames(self, record: Record) -> tuple[int, dict[Role, Frame]]:
        """With their bucket. The error is a phrase that follows the sample's name."""
        frames = {}
        bucket = 0
        for role in self.framings:
            subject = "" if role == "image" else "has a conditioning image that "
            source = source_of(record, role)
            try:
                if self.bucket_sizes and role == "image":
                    bucket = nearest_bucket(self.sizes, upright_size(source))
                frames[role] = self.framings_by_bucket[bucket][role].frame(source)
            except NeedsSurvey:
                raise NeedsSurvey(role) from None
            except UserError as error:
                raise UserError(f"{subject}{error}") from error
            except Exception as error:  # decoders raise many kinds on damaged files
                raise UserError(f"{subject}cannot be decoded: {error}") from error
        if "control" in frames and abs(frames["control"].aspect / frames["image"].aspect - 1) > ASPECT_TOLERANCE:
            raise UserError("has a conditioning image of another shape, which would not line up with it")
        return bucket, frames

    def sample(self, record: Record) -> Sample:
        bucket, frames = self.frames(record)
        stored = {FILES[role]: frame.pixels for role, frame in frames.items()}
        size = self.sizes[bucket]
        if self.has_hashes:
            stored[HASHES] = hash_pixels(stored[IMAGES], size)
        if self.has_thumbnails:
            pixels = np.frombuffer(stored[IMAGES], self.framings["image"].scale.dtype).reshape(*size, -1)
            stored[THUMBNAILS] = stretched(pixels, THUMBNAIL_SIZE).tobytes()
            stored = {file: stored[file].ljust(length, b"\0") for file, length in self.sample_bytes.items()}
        return Sample(stored, bucket, frames["image"].remark)

    def __call__(self, records: list[Record]) -> Decoded:
        samples: list[Sample] = []
        problems = []
        latest = None
        for record in records:
            problem = record.problem
            if record.image is not None and record.source == latest:  # another caption of the same image
                samples.append(samples[-1])
            elif record.image is not None:
                try:
                    samples.append(self.sample(record))
                    latest = record.source
                except UserError as error:
                    problem = str(error)
            problems.append(problem)
        stored = {file: b"".join(sample.stored[file] for sample in samples) for file in self.sample_bytes}
        coloured = {file for file, values in stored.items() if not values[0::3] == values[1::3] == values[2::3]}
        remarks = [sample.remark for sample in samples if sample.remark]
        return Decoded(stored, [sample.bucket for sample in samples], remarks, coloured, problems)
