"""The training loop, the same for every objective."""

import math
import time
from dataclasses import dataclass

from ..config.training import TrainFlags
from ..data.batches import Batches
from ..errors import UserError
from .budget import Budget, Progress
from .monitor import Monitor
from .plan import Plan
from .saving import Saver
from .step import Step
from .team import Team
from .validation import Validation

REPORT_EVERY = 10  # steps; the only moments at which the host waits for the device
MOST_FAILURES = 30  # in a row; fp16's scaler can need 16 to find its range
CHECKPOINT_SECONDS = 60
CHECKPOINT_SHARE = 0.015  # of the run, at most
EXIT_SECONDS = 3.0  # for Python and the launcher to shut down


@dataclass
class Loop:
    flags: TrainFlags
    team: Team
    plan: Plan
    budget: Budget
    progress: Progress
    batches: Batches
    step: Step
    monitor: Monitor
    save: Saver
    validation: Validation | None

    def report(self, steps: int, last: bool) -> bool:
        """Log the latest steps, and say whether the weights are fit to be saved."""
        progress = self.progress
        loss, good = self.team.accelerator.reduce(self.step.totals.clone(), "mean").tolist()
        self.step.totals.zero_()
        progress.skipped_steps += steps - round(good)
        self.monitor.record(loss / good if good else None, steps - round(good), self.step.optimizer.rate.item())
        failures = int(self.step.optimizer.failed_in_a_row.item())
        if failures >= (min(MOST_FAILURES, (progress.step + 1) // 2) if last else MOST_FAILURES):
            raise UserError(
                f"The last {failures} steps, up to step {progress.step}, were not finite. None was saved, and"
                " earlier checkpoints are intact. Run again with another --mixed_precision, or start a new run with a"
                " lower --learning_rate."
            )
        return failures == 0

    def validate(self) -> None:
        assert self.validation is not None
        self.monitor.record_validation(self.validation.measure(self.step.optimizer.averaged, self.step.objective))

    def checkpoint(self, in_a_hurry: bool) -> float:
        """Save, and return how long it took."""
        before = time.monotonic()
        self.team.lead(lambda: self.save(in_a_hurry))
        [cost] = self.team.largest(time.monotonic() - before)
        self.progress.saving_seconds += cost
        self.budget.reserve = EXIT_SECONDS + 1.2 * cost
        return cost

    def run(self) -> int:
        """Train to the end of the budget and return 0, or until a signal and return its number."""
        flags, team, budget, progress = self.flags, self.team, self.budget, self.progress
        [progress.seconds] = team.largest(progress.seconds + time.time() - team.start_time)
        # From here on the clock is monotonic: it does not jump, nor count a laptop's sleep.
        began, seconds, trained = time.monotonic(), progress.seconds, progress.training_seconds
        # An early first checkpoint also measures how much time the last one needs.
        due = min(CHECKPOINT_SECONDS, 0.15 * (budget.seconds or math.inf))
        budget.reserve, reported, first = EXIT_SECONDS + 2, progress.step, progress.step

        for batch, draws in self.batches.starting_at(progress.step):
            factor = budget.rate_factor(progress, self.plan.warmup_steps) if self.plan.anneal else 1.0
            self.step.optimizer.rate.fill_(self.plan.learning_rate * factor)
            self.step.optimizer.refresh(progress.step)
            self.step(self.step.objective.draw(batch, draws))
            progress.step += 1

            running, signal = team.largest(time.monotonic() - began, team.stop_requested())
            progress.seconds, progress.training_seconds = seconds + running, trained + running
            left = budget.seconds_left(progress)
            taken = progress.step - first  # the first few may include compiling, and say nothing of the pace
            if budget.seconds and left <= (running / taken if taken > 10 else 0):
                progress.spent_budget = budget.seconds
            finished, every = budget.is_spent(progress), flags.checkpointing_steps
            routine = progress.step % every == 0 if every else running >= due and left > 2 * budget.reserve
            saving = finished or signal or routine
            validating = flags.validation_steps and not signal and progress.step % flags.validation_steps == 0

            healthy = True
            if saving or validating or progress.step % REPORT_EVERY == 0:
                healthy, reported = self.report(progress.step - reported, finished), progress.step
            self.monitor.advance()
            if validating:
                team.lead(self.validate)
            if saving and (healthy or finished):
                due = running + max(CHECKPOINT_SECONDS, self.checkpoint(bool(signal)) / CHECKPOINT_SHARE)
            if finished or signal:
                return 0 if finished else int(signal)
        raise AssertionError("batches never end")
