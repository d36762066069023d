"""Decode samples again, for a cache that keeps no pixels."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..config.data import DataConfig
from ..errors import UserError
from .cache import HASHES, IMAGES, PLACES, Dataset
from .decoder import Decoder, chunks, reduced_to_grey
from .images import Framing
from .records import Reader, Record
from .workers import Workers

CHUNK_RECORDS = 8


class Rereader:
    """A shard can only be read from its start, so it pays to ask for rows in order."""

    def __init__(self, data: Dataset, read: Callable[[], Reader], flags: DataConfig) -> None:
        self.read = read
        self.places = np.load(data.folder / PLACES, mmap_mode="r")  # (N, 2): the part, and the record in it
        self.hashes = data.hashes
        self.is_grey = data.shape[3] < data.scale.channels
        self.dtype = data.dtype
        self.slot_shape = data.slot_shape
        framing = Framing.from_config((data.shape[1], data.shape[2]), flags, data.scale)
        self.decoder = Decoder(
            {"image": framing}, [(height, width) for height, width in data.bucket_sizes], has_hashes=True
        )
        self.position = (-1, 0)  # of the next record
        self.records: Iterator[Record] = iter(())

    def record(self, row: int) -> Record:
        part, place = self.places[row].tolist()
        if part != self.position[0] or place < self.position[1]:
            self.records = self.read().parts[part].records()
            self.position = part, 0
        record = next(itertools.islice(self.records, place - self.position[1], None), None)
        self.position = part, place + 1
        return record or Record(f"sample {row}", problem="is gone")

    @contextlib.contextmanager
    def opened(self) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        """A function from rows to their slots."""
        with contextlib.closing(Workers(self.read().in_memory)) as workers:
            yield lambda rows: self.slots(rows, workers)

    def slots(self, rows: np.ndarray, workers: Workers) -> np.ndarray:
        distinct, inverse = np.unique(rows, return_inverse=True)
        slots = np.empty((len(distinct), *self.slot_shape), self.dtype)
        done = 0
        for records, decoded in workers.map(self.decoder, chunks(map(self.record, distinct), CHUNK_RECORDS)):
            part = slice(done, done + len(records))
            if decoded.stored[HASHES] != self.hashes[distinct[part]].tobytes():
                raise UserError(f"The data has changed since it was read, near {records[0].source!r}; start again.")
            pixels = reduced_to_grey(decoded.stored[IMAGES]) if self.is_grey else decoded.stored[IMAGES]
            slots[part] = np.frombuffer(pixels, self.dtype).reshape(-1, *self.slot_shape)
            done += len(records)
        return slots[inverse]
