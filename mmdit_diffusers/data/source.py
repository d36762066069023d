"""Batches of named fields. Each is a function of the seed and the step, so resuming needs no loader's state."""

import functools
import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..hardware import free_memory
from ..storage import Json
from .draws import Draws, epoch_order
from .fields import Batch, Choices, Field

PREFETCH = 4  # batches
RESIDENT_SHARE = 1 / 8  # of the device's free memory; larger data stays on disk


@dataclass(frozen=True)
class Samples:
    fields: Mapping[str, Field]
    rows: Tensor  # those of the fields' rows that are used

    def __len__(self) -> int:
        return len(self.rows)

    def split(self, count: int) -> tuple[Self, Self]:
        """The rest, and `count` samples. They are the same for every seed."""
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(self)))
        rest = self.rows[order[count:].sort().values]
        chosen = self.rows[order[:count].sort().values]
        return replace(self, rows=rest), replace(self, rows=chosen)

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
        self.is_conditional = bool(samples.null(device))
        self.device = device
        self.batch_size = batch_size
        self.share = share
        self.seed = seed
        self.random_flip = random_flip
        self.condition_dropout = condition_dropout
        self.noise_block = noise_block
        self.epoch_rows = functools.lru_cache(2)(self.shuffled_rows)

    def batches(self, first_step: int) -> Iterator[tuple[Batch, Draws]]:
        """Without end. The draws are for whatever else the step needs from chance."""
        stored = map(self.read, itertools.count(first_step)) if self.is_resident else self.prefetched(first_step)
        return map(self.decode, itertools.count(first_step), stored)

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

    def shuffled_rows(self, epoch: int) -> Tensor:
        rows = self.samples.rows
        return rows[upload(epoch_order(self.seed, epoch, len(rows)), rows.device)]

    def rows(self, step: int) -> Tensor:
        count = len(self.samples)
        start = step * self.batch_size + self.share.start  # places in the run
        stop = start + len(self.share)
        epochs = range(start // count, (stop - 1) // count + 1)
        pieces = [self.epoch_rows(epoch)[max(0, start - epoch * count) : stop - epoch * count] for epoch in epochs]
        return torch.cat(pieces)

    def read(self, step: int) -> dict[str, Batch]:
        rows = self.rows(step)
        return {name: field.read(rows) for name, field in self.samples.fields.items()}

    def decode(self, step: int, stored: dict[str, Batch]) -> tuple[Batch, Draws]:
        draws = Draws(self.seed, step, self.batch_size, self.share, self.device, self.noise_block)
        choices = Choices(
            dropped=draws.uniform() < self.condition_dropout if self.is_conditional else None,
            mirrored=draws.uniform() < 0.5 if self.random_flip else None,
            draws=draws,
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
