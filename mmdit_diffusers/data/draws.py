"""Random numbers as a function of the seed and each sample's place in the run.

So resuming needs no generator's state, and a run does not depend on how many processes share a batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

ORDER_STREAM = 0
NOISE_STREAM = 1
BUCKET_STREAM = 2
WINDOW_STREAM = 4  # 3 is for the order of shards, which is drawn without torch


def epoch_order(seed: int, epoch: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, ORDER_STREAM, epoch]).permutation(count))


class Draws:
    """Random numbers for the samples `share` of one step's global batch.

    Each block of samples has its own generator, so a process draws only the blocks that its share touches.
    """

    def __init__(
        self, seed: int, step: int, batch_size: int, share: range, device: torch.device, block_size: int = 256
    ) -> None:
        self.batch_size = batch_size
        self.share = share
        self.device = device
        self.offset = share.start % block_size
        self.blocks = []
        for start in range(share.start - self.offset, share.stop, block_size):
            [state] = np.random.SeedSequence([seed, NOISE_STREAM, step, start]).generate_state(1, np.uint64)
            generator = torch.Generator(device).manual_seed(int(state))
            self.blocks.append((generator, min(block_size, batch_size - start)))

    def draw(self, sampler: Callable[..., Tensor], shape: Sequence[int]) -> Tensor:
        """(samples, *shape), from a function such as `torch.randn`."""
        blocks = [sampler((rows, *shape), generator=generator, device=self.device) for generator, rows in self.blocks]
        values = torch.cat(blocks) if len(blocks) > 1 else blocks[0]
        return values[self.offset : self.offset + len(self.share)]

    def normal(self, like: Tensor) -> Tensor:
        return self.draw(torch.randn, like.shape[1:])

    def uniform(self) -> Tensor:
        return self.draw(torch.rand, ())

    def stratified(self) -> Tensor:
        """Uniform, but spread evenly over the global batch, which steadies the gradient."""
        places = torch.arange(self.share.start, self.share.stop, device=self.device)
        return (places + self.uniform()) / self.batch_size
