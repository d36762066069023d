"""How far a run has come, in steps and on the clock, and the learning rate that follows from it."""

import math
from dataclasses import dataclass, field
from typing import Self

from ..config.training import BudgetConfig
from ..recipe.schema import Overfitting, Schedule
from ..storage import Json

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
    kept_step: int = 0  # the latest at which the model was found not to copy
    copying_step: int = 0  # the one at which it was found to
    copies: float | None = None  # their share, among the samples of the latest checkpoint that had time to look
    losses: list[list[float]] = field(default_factory=list)  # step, loss
    validation: list[dict[str, float]] = field(default_factory=list)
    scaler: dict[str, float] = field(default_factory=dict)  # in fp16
    sources: list[dict[str, Json]] = field(default_factory=list)  # where each process is in the data

    @property
    def has_begun_copying(self) -> bool:
        """At this very step. A run that is told to train on leaves that behind."""
        return 0 < self.copying_step == self.step

    @property
    def falls_back(self) -> bool:
        """Whether users get the model of `kept_step`."""
        return self.has_begun_copying and self.kept_step > 0


@dataclass
class Budget:
    """Whichever runs out first ends the run."""

    steps: int | None
    seconds: float | None
    overfitting: Overfitting | None = None  # None trains on regardless
    reserve: float = 0.0  # seconds for the last save

    @classmethod
    def of(cls, asked: BudgetConfig, samples: int, batch_size: int, overfitting: Overfitting | None) -> Self:
        step_limits = [overfitting.most_steps] if overfitting else []
        if asked.max_train_steps:
            step_limits.append(asked.max_train_steps)
        if asked.num_train_epochs:
            step_limits.append(math.ceil(asked.num_train_epochs * samples / batch_size))
        seconds = 60 * asked.minutes if asked.minutes else None
        return cls(min(step_limits, default=None), seconds, overfitting)

    def is_spent(self, progress: Progress) -> bool:
        by_steps = self.steps is not None and progress.step >= self.steps
        by_time = self.seconds is not None and progress.spent_budget >= self.seconds
        return by_steps or by_time or self.is_ended_by_copies(progress)

    def is_ended_by_copies(self, progress: Progress) -> bool:
        return self.overfitting is not None and progress.has_begun_copying

    def is_ended_by_passes(self, progress: Progress) -> bool:
        return self.overfitting is not None and progress.step >= self.overfitting.most_steps

    def seconds_left(self, progress: Progress) -> float:
        if self.seconds is None:
            return math.inf
        left = self.seconds - self.reserve - progress.seconds
        owed = LEAST_TRAINING_SHARE * self.seconds - progress.training_seconds
        return max(0.0, left, owed)

    def time_share(self, progress: Progress) -> float:
        return progress.training_seconds / (progress.training_seconds + self.seconds_left(progress))

    def share(self, progress: Progress) -> float:
        """How much of it is spent."""
        by_steps = progress.step / self.steps if self.steps else 0.0
        return max(by_steps, self.time_share(progress))


def learning_rate(schedule: Schedule, budget: Budget, progress: Progress) -> float:
    """It needs no step count in advance, so it can follow the clock."""
    warmup_steps = schedule.warmup_steps
    if budget.steps:
        warmup_steps = min(warmup_steps, 1 + int(schedule.warmup_share * budget.steps))
    by_steps = (progress.step + 1) / warmup_steps
    by_time = budget.time_share(progress) / schedule.warmup_share  # a machine may be far slower than was planned for
    factor = min(1.0, max(by_steps, by_time))
    if schedule.decay_share:
        left = min(1.0, max(0.0, 1 - budget.share(progress)) / schedule.decay_share)
        if schedule.decay_shape == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        factor = min(factor, left)
    return schedule.learning_rate * factor
