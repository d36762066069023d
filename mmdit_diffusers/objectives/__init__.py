"""What the one training loop can minimise."""

from typing import Protocol

from torch import Tensor, nn

from ..data.draws import Draws
from ..data.fields import Batch


class Objective(Protocol):
    def draw(self, batch: Batch, draws: Draws) -> Batch:
        """Add everything random, so that `losses` can be run in parts or replayed as a CUDA graph."""

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Named means over the batch. Their sum is minimised."""
