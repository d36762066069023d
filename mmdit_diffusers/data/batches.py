"""Batches and their random numbers, as functions of the seed and each sample's place in the run.

So resuming needs no loader state, and the run does not depend on how many processes share a batch.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import psutil
import torch
from torch import Tensor

from .encoded import to_unit

Batch = dict[str, Tensor]  # "data", and conditioning keyed by the model's argument names
BLOCK = 256  # samples that share a generator; a process draws only the blocks that its share touches
PREFETCH = 4
ORDER_STREAM, NOISE_STREAM = 0, 1


class Draws:
    """Random numbers for the samples `share` of one step's global batch."""

    def __init__(self, seed: int, step: int, batch_size: int, share: range, device: torch.device) -> None:
        self.batch_size, self.share, self.device = batch_size, share, device
        self.blocks = []
        for start in range(share.start // BLOCK * BLOCK, share.stop, BLOCK):
            state = np.random.SeedSequence([seed, NOISE_STREAM, step, start]).generate_state(1, np.uint64)
            self.blocks.append((torch.Generator(device).manual_seed(int(state[0])), min(BLOCK, batch_size - start)))

    def draw(self, sampler: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        parts = [sampler((rows, *shape), generator=generator, device=self.device) for generator, rows in self.blocks]
        offset = self.share.start % BLOCK
        return (torch.cat(parts) if parts[1:] else parts[0])[offset : offset + len(self.share)]

    def normal(self, like: Tensor) -> Tensor:
        return self.draw(torch.randn, like.shape[1:])

    def uniform(self) -> Tensor:
        return self.draw(torch.rand, ())

    def stratified(self) -> Tensor:
        """Uniform, but spread evenly over the global batch, which steadies the gradient."""
        places = torch.arange(self.share.start, self.share.stop, device=self.device)
        return (places + self.uniform()) / self.batch_size


@dataclass
class Samples:
    """A data set as tensors."""

    data: Tensor  # uint8 pixels (N, H, W, C), or latents (N, 1 or 2, C, h, w)
    rows: Tensor  # those of them that are used
    conditions: Tensor | None = None  # each one's class or caption
    null: int = 0  # the null class, or the empty caption
    text: Tensor | None = None  # all captions' tokens end to end
    text_starts: Tensor | None = None

    def placed(self, device: torch.device) -> "Samples | None":
        """A copy that lives on the device, unless it is too large."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
        if sum(value.nbytes for value in tensors.values()) > room // 8:
            return None
        # On a CPU the memory map stays: once read it is as fast, and processes share it.
        return replace(self, **{name: value.to(device) for name, value in tensors.items()})  # type: ignore[arg-type]

    @functools.cached_property
    def longest_text(self) -> int:
        assert self.text_starts is not None
        return int(self.text_starts.diff().max())

    def conditioning(self, conditions: Tensor, trim: bool = False) -> Batch:
        if self.text is None or self.text_starts is None:
            return {"class_labels": conditions}
        starts, ends = self.text_starts[conditions, None], self.text_starts[conditions + 1, None]
        length = int((ends - starts).max()) if trim else self.longest_text
        places = starts + torch.arange(length, device=starts.device)
        tokens = self.text[torch.minimum(places, ends - 1)]
        return {"encoder_hidden_states": tokens, "encoder_attention_mask": places < ends}


@dataclass
class Batches:
    samples: Samples
    device: torch.device
    batch_size: int  # of all processes together
    share: range  # this process's part of it
    seed: int = 0
    flip: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        resident = self.samples.placed(self.device)
        self.streams, self.samples = resident is None, resident or self.samples
        self.order = functools.lru_cache(2)(self.epoch_order)
        self.null = self.move(self.null_conditioning())

    def epoch_order(self, epoch: int) -> Tensor:
        rows = self.samples.rows
        order = np.random.default_rng([self.seed, ORDER_STREAM, epoch]).permutation(len(rows))
        return rows[torch.from_numpy(order).to(rows.device, non_blocking=True)]

    def rows(self, step: int) -> Tensor:
        size = len(self.samples.rows)
        start, stop = (step * self.batch_size + place for place in (self.share.start, self.share.stop))
        epochs = range(start // size, (stop - 1) // size + 1)
        return torch.cat([self.order(epoch)[max(0, start - epoch * size) : stop - epoch * size] for epoch in epochs])

    def null_conditioning(self) -> Batch:
        if (conditions := self.samples.conditions) is None:
            return {}
        return self.samples.conditioning(conditions.new_tensor([self.samples.null]), trim=True)

    def move(self, batch: Batch) -> Batch:
        pin = self.streams and self.device.type == "cuda"
        return {
            key: (value.pin_memory() if pin else value).to(self.device, non_blocking=pin)
            for key, value in batch.items()
        }

    def read(self, step: int) -> tuple[Batch, Draws]:
        samples, rows = self.samples, self.rows(step)
        draws = Draws(self.seed, step, self.batch_size, self.share, self.device)
        batch = {"data": samples.data.index_select(0, rows)}
        if samples.conditions is not None:
            dropped = (draws.uniform() < self.dropout).to(rows.device)
            conditions = samples.conditions[rows].masked_fill(dropped, samples.null)
            # A GPU wants one shape for its graphs; a CPU wants no work on padding.
            batch |= samples.conditioning(conditions, trim=self.device.type == "cpu")
        return batch, draws

    def finish(self, batch: Batch, draws: Draws) -> tuple[Batch, Draws]:
        batch = self.move(batch)
        stored = batch["data"]
        in_pixels = stored.dtype == torch.uint8
        data = to_unit(stored).mul_(2).sub_(1) if in_pixels else stored[:, 0].float()
        if self.flip:
            mirrored = data.flip(3) if in_pixels else stored[:, 1].float()
            data = torch.where(draws.uniform().view(-1, 1, 1, 1) < 0.5, mirrored, data)
        return batch | {"data": data}, draws

    def starting_at(self, first: int) -> Iterator[tuple[Batch, Draws]]:
        if not self.streams:
            yield from (self.finish(*self.read(step)) for step in count(first))
        with ThreadPoolExecutor(PREFETCH) as pool:
            ahead = deque(pool.submit(self.read, first + offset) for offset in range(PREFETCH))
            for step in count(first + PREFETCH):
                ahead.append(pool.submit(self.read, step))
                yield self.finish(*ahead.popleft().result())
