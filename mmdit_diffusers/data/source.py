"""Batches of named fields. Each is a function of the seed and the step, so resuming needs no loader's state."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..hardware import free_memory
from ..storage import Json
from .draws import BUCKET_STREAM, Draws, epoch_order
from .fields import Batch, Choices, Field
from .stream import Stream, Window

PREFETCH = 4  # batches
RESIDENT_SHARE = 1 / 8  # of the device's free memory; larger data stays on disk


class Buckets(NamedTuple):
    sizes: Sequence[Sequence[int]]
    of_rows: np.ndarray  # each row's index into `sizes`


class Further(NamedTuple):
    stream: Stream
    fields: Callable[[Window], Mapping[str, Field]]


class BucketTurns:
    """In as many steps as there are samples, each bucket has as many turns as it has samples, in a random order."""

    def __init__(self, buckets: np.ndarray, seed: int) -> None:
        self.buckets = buckets
        self.counts = np.bincount(buckets)
        self.seed = seed
        self.round = functools.lru_cache(2)(self.shuffled)

    def shuffled(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Each step's bucket, and the turns that it has had in this round."""
        order = np.random.default_rng([self.seed, BUCKET_STREAM, index]).permutation(self.buckets)
        earlier = np.empty(len(order), np.int64)
        earlier[order.argsort(kind="stable")] = np.concatenate([np.arange(count) for count in self.counts])
        return order, earlier

    def at(self, step: int) -> tuple[int, int]:
        rounds, place = divmod(step, len(self.buckets))
        order, earlier = self.round(rounds)
        return int(order[place]), int(rounds * self.counts[order[place]] + earlier[place])


@dataclass(frozen=True)
class Samples:
    fields: Mapping[str, Field]
    rows: Tensor  # those of the fields' rows that are used
    buckets: Buckets | None = None
    further: Further | None = None  # where these are only the first samples of a stream
    repeats: Tensor | None = None  # how often a pass of training shows each of the fields' rows

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, count: int) -> tuple[Self, Self]:
        """The rest, and `count` samples. They are the same for every seed."""
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(self)))
        rest = self.rows[order[count:].sort().values]
        chosen = self.rows[order[:count].sort().values]
        return replace(self, rows=rest), replace(self, rows=chosen)

    def repeated(self) -> Self:
        if self.repeats is None:
            return self
        return replace(self, rows=self.rows.repeat_interleave(self.repeats[self.rows]), repeats=None)

    def fits(self, device: torch.device) -> bool:
        size = sum(tensor.nbytes for field in self.fields.values() for tensor in field.tensors().values())
        return size <= RESIDENT_SHARE * free_memory(device)

    def to(self, device: torch.device) -> Self:
        """On a CPU the memory maps stay: once read they are as fast, and processes share them."""
        fields = {name: field.to(device) for name, field in self.fields.items()}
        return replace(self, fields=fields, rows=self.rows.to(device))

    def null(self, device: torch.device) -> Batch:
        """The conditions of one sample that has none."""
        return {name: value.to(device) for field in self.fields.values() for name, value in field.null().items()}


class BatchSource:
    """This process's `share` of each global batch."""

    def __init__(
        self,
        samples: Samples,
        device: torch.device,
        batch_size: int,
        share: range,
        seed: int = 0,
        random_flip: bool = False,
        condition_dropout: float = 0.0,
        noise_block: int = 256,
    ) -> None:
        self.is_resident = samples.fits(device)
        self.samples = samples.to(device) if self.is_resident else samples
        self.is_conditional = any(field.is_condition for field in samples.fields.values())
        self.device = device
        self.batch_size = batch_size
        self.share = share
        self.seed = seed
        self.random_flip = random_flip
        self.condition_dropout = condition_dropout
        self.noise_block = noise_block
        self.turns = None
        self.bucket_rows = [self.samples.rows]
        if samples.buckets:
            buckets = samples.buckets.of_rows[samples.rows.numpy()]
            self.turns = BucketTurns(buckets, seed)
            members = (np.flatnonzero(buckets == bucket) for bucket in range(len(samples.buckets.sizes)))
            self.bucket_rows = [self.samples.rows[torch.from_numpy(places)] for places in members]
        self.epoch_rows = functools.lru_cache(2 * len(self.bucket_rows))(self.shuffled_rows)

    def batches(self, first_step: int) -> Generator[tuple[Batch, Draws], None, None]:
        """Without end. The draws are for whatever else the step needs from chance."""
        stored = map(self.read, itertools.count(first_step)) if self.is_resident else self.prefetched(first_step)
        yield from map(self.decode, itertools.count(first_step), stored)

    def state_dict(self) -> dict[str, Json]:
        """Empty, since the step says it all."""
        return {}

    def load_state_dict(self, states: Sequence[Mapping[str, Json]]) -> None:
        """`states` are those of all the processes that saved the run."""

    def batch(self, step: int) -> tuple[Batch, Draws]:
        return self.decode(step, self.read(step))

    def prefetched(self, first_step: int) -> Iterator[dict[str, Batch]]:
        """The threads only read from disk: not every device may be used from several."""
        with ThreadPoolExecutor(PREFETCH) as pool:
            ahead = deque(pool.submit(self.read, first_step + offset) for offset in range(PREFETCH))
            for step in itertools.count(first_step + PREFETCH):
                ahead.append(pool.submit(self.read, step))
                yield ahead.popleft().result()

    def shuffled_rows(self, epoch: int, bucket: int) -> Tensor:
        rows = self.bucket_rows[bucket]
        return rows[upload(epoch_order(self.seed, epoch, len(rows)), rows.device)]

    def turn(self, step: int) -> tuple[int, int]:
        """The step's bucket, and how many batches that has given before."""
        return self.turns.at(step) if self.turns else (0, step)

    def rows(self, step: int) -> Tensor:
        bucket, batches = self.turn(step)
        count = len(self.bucket_rows[bucket])
        start = batches * self.batch_size + self.share.start  # places in the bucket's run
        stop = start + len(self.share)
        epochs = range(start // count, (stop - 1) // count + 1)
        pieces = [
            self.epoch_rows(epoch, bucket)[max(0, start - epoch * count) : stop - epoch * count] for epoch in epochs
        ]
        return torch.cat(pieces)

    def read(self, step: int) -> dict[str, Batch]:
        return self.read_rows(self.rows(step))

    def read_rows(self, rows: Tensor) -> dict[str, Batch]:
        return {name: field.read(rows) for name, field in self.samples.fields.items()}

    def decode(self, step: int, stored: dict[str, Batch]) -> tuple[Batch, Draws]:
        draws = Draws(self.seed, step, self.batch_size, self.share, self.device, self.noise_block)
        choices = Choices(
            dropped=draws.uniform() < self.condition_dropout if self.is_conditional else None,
            mirrored=draws.uniform() < 0.5 if self.random_flip else None,
            draws=draws,
            size=self.samples.buckets.sizes[self.turn(step)[0]] if self.samples.buckets else None,
        )
        batch: Batch = {}
        for name, field in self.samples.fields.items():
            on_device = {key: upload(value, self.device) for key, value in stored[name].items()}
            batch |= field.decode(on_device, choices)
        return batch, draws


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Only CUDA keeps the source of a copy alive until it is done, and so only CUDA's copies may run ahead."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
