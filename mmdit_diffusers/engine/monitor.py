"""A run's figures: on the progress bar, in the trackers, and in the loss plot."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from accelerate.tracking import GeneralTracker
from tqdm import tqdm

from .budget import Budget, Progress
from .display import Display
from .step import StepReport

MOST_POINTS = 1000  # of the stored loss curve, roughly


class Monitor:
    def __init__(
        self, budget: Budget, progress: Progress, batch_size: int, display: Display, trackers: Sequence[GeneralTracker]
    ) -> None:
        self.budget = budget
        self.progress = progress
        self.batch_size = batch_size
        self.display = display
        self.trackers = trackers
        self.first_step = progress.step
        self.first_second = progress.training_seconds
        self.loss = math.nan

    def images_per_second(self) -> float:
        steps = self.progress.step - self.first_step
        seconds = self.progress.training_seconds - self.first_second
        return self.batch_size * steps / max(seconds, 1e-9)  # Windows' clock can stand still for a whole step

    def advance(self) -> None:
        progress = self.progress
        rate = self.images_per_second()
        seconds_left = self.budget.seconds_left(progress)
        if self.budget.steps:
            seconds_left = min(seconds_left, (self.budget.steps - progress.step) * self.batch_size / rate)
        share = 1.0 if self.budget.is_spent(progress) else min(1.0, self.budget.share(progress))
        left = tqdm.format_interval(seconds_left)
        self.display.show_progress(
            share, f"step {progress.step}, loss {self.loss:.4f}, {rate:,.0f} images/s, {left} left"
        )

    def log(self, values: Mapping[str, float]) -> None:
        for tracker in self.trackers:
            tracker.log(dict(values), step=self.progress.step)

    def record(self, report: StepReport) -> None:
        step = self.progress.step
        if report.skipped_steps:
            self.display.note(f"Skipped {report.skipped_steps} steps that were not finite, up to step {step}.")
        if not report.losses:
            return
        self.loss = sum(report.losses.values())
        self.log(
            {"loss": self.loss, "learning_rate": report.learning_rate, "images_per_second": self.images_per_second()}
        )
        if len(report.losses) > 1:
            self.log({f"loss/{name}": value for name, value in report.losses.items()})
        curve = self.progress.losses
        if not curve or step - curve[-1][0] >= 2 * step / MOST_POINTS:  # ever sparser, so that it stays small
            curve.append([step, round(self.loss, 5)])

    def record_validation(self, values: Mapping[str, float]) -> None:
        self.progress.validation.append({"step": self.progress.step, **values})
        self.log(values)
        figures = ", ".join(f"{name} {value:.4g}" for name, value in values.items())
        self.display.note(f"Step {self.progress.step}: {figures}")

    def close(self) -> None:
        self.display.close()
        for tracker in self.trackers:
            tracker.finish()


def plot_losses(progress: Progress, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.2))
    figure.subplots_adjust(left=0.14, bottom=0.15, right=0.97, top=0.96)
    axes = figure.subplots()
    axes.plot(*zip(*progress.losses, strict=True), linewidth=1, label="training")
    if points := [(entry["step"], entry["held_out_loss"]) for entry in progress.validation]:
        axes.plot(*zip(*points, strict=True), "o-", label="held out")
        axes.legend()
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    figure.savefig(path, format="png")
