"""What training has given so far."""

from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Trained:
    model: nn.Module  # the task's, with its weights averaged
    guide: nn.Module | None = None  # an earlier state of the same
