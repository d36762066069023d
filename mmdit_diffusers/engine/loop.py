"""The training loop, the same for every task."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from ..data.fields import Batch
from ..errors import UserError
from ..recipe.schema import Schedule
from .budget import Budget, Progress, learning_rate
from .runtime import Runtime
from .signals import StopRequest
from .step import Step, StepReport
from .watch import is_due

REPORT_EVERY = 10  # steps; the only moments at which the host waits for the device
MOST_FAILURES = 30  # in a row; fp16's scaler can need 16 to find its range
CHECKPOINT_SECONDS = 60
CHECKPOINT_SHARE = 0.015  # of the run, at most
EXIT_SECONDS = 3.0  # for Python and the launcher to shut down


class Observer(Protocol):
    """Everything that a run does besides training."""

    def advance(self) -> None: ...

    def record(self, report: StepReport) -> None: ...

    def validate(self) -> None: ...

    def check_copies(self) -> None: ...

    def save(self, finished: bool, in_a_hurry: bool) -> None: ...


@dataclass(frozen=True)
class Intervals:
    checkpointing_steps: int | None  # by default, checkpoints follow the clock
    validation_steps: int | None


class Clock:
    """Keeps the run's times, and from them says when it ends and when it saves. All processes get the same answers."""

    def __init__(self, budget: Budget, progress: Progress) -> None:
        self.budget = budget
        self.progress = progress
        self.began = time.monotonic()  # which does not jump, nor count a laptop's sleep
        self.first_step = progress.step
        self.elapsed = 0.0
        # An early first checkpoint also measures how much time the last one needs.
        self.checkpoint_due = min(CHECKPOINT_SECONDS, 0.15 * (budget.seconds or math.inf))
        budget.reserve = EXIT_SECONDS + 2

    def read(self) -> float:
        return time.monotonic() - self.began

    def advance_to(self, elapsed: float) -> None:
        self.progress.seconds += elapsed - self.elapsed
        self.progress.training_seconds += elapsed - self.elapsed
        self.elapsed = elapsed
        steps = self.progress.step - self.first_step
        next_step_seconds = elapsed / steps if steps > 10 else 0  # the first few say nothing of the pace
        if self.budget.seconds and self.budget.seconds_left(self.progress) <= next_step_seconds:
            self.progress.spent_budget = self.budget.seconds

    def wants_checkpoint(self) -> bool:
        near_the_end = self.budget.seconds_left(self.progress) <= 2 * self.budget.reserve
        return self.elapsed >= self.checkpoint_due and not near_the_end

    def note_checkpoint(self, seconds: float) -> None:
        self.progress.saving_seconds += seconds
        self.budget.reserve = EXIT_SECONDS + 1.2 * seconds
        self.checkpoint_due = self.elapsed + max(CHECKPOINT_SECONDS, seconds / CHECKPOINT_SHARE)


def run_loop(
    step: Step,
    batches: Iterable[Batch],
    schedule: Schedule,
    budget: Budget,
    intervals: Intervals,
    runtime: Runtime,
    observer: Observer,
    stop: StopRequest,
) -> int:
    """Train to the end of the budget and return 0, or until a signal and return its number."""
    progress = step.state.progress
    clock = Clock(budget, progress)
    for batch in batches:
        step(batch, learning_rate(schedule, budget, progress))
        elapsed, signal = runtime.largest(clock.read(), stop.signal)
        clock.advance_to(elapsed)
        if step.state.guide:
            step.state.guide.update(progress.step, budget.share(progress))

        if budget.overfitting and is_due(budget.overfitting, progress.step, is_last=budget.is_spent(progress)):
            observer.check_copies()

        finished = budget.is_spent(progress)
        validating = is_multiple(progress.step, intervals.validation_steps) and not signal
        if intervals.checkpointing_steps:
            saving = finished or bool(signal) or is_multiple(progress.step, intervals.checkpointing_steps)
        else:
            saving = finished or bool(signal) or clock.wants_checkpoint()

        if saving or validating or is_multiple(progress.step, REPORT_EVERY):
            report = step.report()
            observer.record(report)
            check_finite(report, progress.step, finished)
            saving = saving and (finished or not report.failures_in_a_row)
        observer.advance()
        if validating:
            observer.validate()
        if saving:
            before = clock.read()
            observer.save(finished, in_a_hurry=bool(signal))
            clock.note_checkpoint(*runtime.largest(clock.read() - before))
        if finished or signal:
            return 0 if finished else int(signal)
    raise AssertionError("The batches never end.")


def is_multiple(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def check_finite(report: StepReport, step: int, finished: bool) -> None:
    limit = min(MOST_FAILURES, (step + 1) // 2) if finished else MOST_FAILURES
    if report.failures_in_a_row >= limit:
        raise UserError(
            f"The last {report.failures_in_a_row} steps, up to step {step}, were not finite. None was saved, and"
            " earlier checkpoints are intact. Run again with another --mixed_precision, or start a new run with a"
            " lower --learning_rate."
        )
