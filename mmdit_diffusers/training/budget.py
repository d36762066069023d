"""How far a run has come, in steps and on the clock, and the learning rate that follows from it."""

import math
from dataclasses import dataclass, field
from typing import Any

DECAY_SHARE = 0.7
LEAST_TRAINING_SHARE = 0.25  # of a time budget, however long starting took


@dataclass
class Progress:
    """Saved in every checkpoint."""

    step: int = 0
    seconds: float = 0.0  # on the clock, over all starts of the command
    training_seconds: float = 0.0  # of those, inside the loop
    saving_seconds: float = 0.0  # of those, on checkpoints and previews
    spent_budget: float = 0.0  # the time budget that it ran to the end of
    skipped_steps: int = 0
    losses: list[list[float]] = field(default_factory=list)  # step, loss
    validation: list[dict[str, float]] = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)


@dataclass
class Budget:
    """Whichever runs out first ends the run."""

    steps: int | None
    seconds: float | None
    reserve: float = 0.0  # for the last save

    def is_spent(self, progress: Progress) -> bool:
        by_steps = self.steps is not None and progress.step >= self.steps
        return by_steps or (self.seconds is not None and progress.spent_budget >= self.seconds)

    def seconds_left(self, progress: Progress) -> float:
        if self.seconds is None:
            return math.inf
        left = self.seconds - self.reserve - progress.seconds
        return max(0.0, left, LEAST_TRAINING_SHARE * self.seconds - progress.training_seconds)

    def time_share(self, progress: Progress) -> float:
        return progress.training_seconds / (progress.training_seconds + self.seconds_left(progress))

    def share(self, progress: Progress) -> float:
        return max(progress.step / self.steps if self.steps else 0.0, self.time_share(progress))

    def rate_factor(self, progress: Progress, warmup_steps: int) -> float:
        """Warm up, hold, then fall linearly to zero at the end of the budget."""
        warm_up = min(warmup_steps, 1 + (self.steps or 10**9) // 10)
        return max(0.0, min(1.0, (progress.step + 1) / warm_up, (1 - self.share(progress)) / DECAY_SHARE))
