"""Look at some of a set, or at all of it if need be, to choose its size and its scale."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from ..config.data import DataConfig
from .buckets import Size, bucket_sizes
from .cache import THUMBNAIL_SIZE
from .decoder import Decoder, Role, chunks, source_of
from .formats import Formats, ImageFormat
from .images import Framing, Scale, default_size, upright_size
from .records import Reader, Record
from .survey import Survey, choose_scale, first_scale, survey_sources, survey_stacks
from .workers import Workers

CHUNK_RECORDS = 256
SIZE_SAMPLE = 200


def chunk_length(reader: Reader, workers: Workers) -> int:
    """Short enough that every worker gets several chunks."""
    return max(1, min(CHUNK_RECORDS, (reader.count or 4096) // (4 * workers.count)))


def usable(reader: Reader) -> Iterator[Record]:
    return (record for record in reader.records() if record.image is not None)


def chunk_sizes(records: list[Record]) -> list[Size]:
    sizes = []
    for record in records:
        with contextlib.suppress(Exception):  # reported when it is decoded
            sizes.append(upright_size(source_of(record, "image")))
    return sizes


def choose_size(reader: Reader, workers: Workers, limit: int, multiple: int) -> Size:
    stride = 1
    if reader.seekable:
        stride = max(1, (reader.count or 0) // SIZE_SAMPLE)
    sample = itertools.islice(usable(reader), 0, stride * SIZE_SAMPLE, stride)
    sizes = [size for _, part in workers.map(chunk_sizes, chunks(sample, SIZE_SAMPLE)) for size in part]
    return default_size(sizes or [(limit, limit)], limit, multiple)


def survey_chunk(role: Role, records: list[Record]) -> Survey:
    return survey_sources([source_of(record, role) for record in records])


def survey(reader: Reader, role: Role, workers: Workers) -> Survey:
    if reader.stacks and role == "image":
        return survey_stacks(reader.stacks)
    found = Survey()
    work = chunks(usable(reader), min(16, chunk_length(reader, workers)))
    with tqdm(desc="Measuring images", total=reader.count, unit="image", leave=False, delay=1) as progress:
        for chunk, part in workers.map(partial(survey_chunk, role), work):
            progress.update(len(chunk))
            found.add(part)
    return found


class Plan:
    """Most sets have only 8 bits, so none is measured until another image turns up.

    `training` gives the training split, whose scale a held-out split must share.
    """

    def __init__(
        self,
        size: Size,
        multiple: int,
        flags: DataConfig,
        formats: Formats,
        training: Callable[[], Reader],
        workers: Workers,
    ) -> None:
        self.size = size
        self.flags = flags
        self.training = training
        self.workers = workers
        self.bucket_sizes = bucket_sizes(size, multiple) if flags.aspect_buckets else []
        self.keeps_pixels = formats.keeps_pixels or math.prod(size) <= math.prod(THUMBNAIL_SIZE)
        self.asked: dict[Role, ImageFormat] = {"image": replace(formats.image, channels=flags.channels)}
        if flags.conditioning_image_column:
            self.asked["control"] = formats.control
        self.scales = {role: first_scale(asked) or self.surveyed(role) for role, asked in self.asked.items()}

    def surveyed(self, role: Role) -> Scale:
        return choose_scale(survey(self.training(), role, self.workers), self.asked[role])

    def measure(self, role: Role) -> None:
        self.scales[role] = self.surveyed(role)

    def decoder(self) -> Decoder:
        framings = {
            role: Framing.from_config(self.size, self.flags, scale, keeps_masks=role == "control")
            for role, scale in self.scales.items()
        }
        return Decoder(framings, self.bucket_sizes, self.keeps_pixels, has_hashes=not self.keeps_pixels)
