"""What the one training loop can minimise."""

from typing import Protocol

from torch import Tensor, nn

from ..data.batches import Batch, Draws


class Objective(Protocol):
    def draw(self, batch: Batch, draws: Draws) -> Batch:
        """Add everything random, so that `loss` can be split into parts or replayed as a CUDA graph."""

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The mean over the batch."""
