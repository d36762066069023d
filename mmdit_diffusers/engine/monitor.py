"""A run's figures: on the progress bar, in `progress.json`, in the trackers, and in the loss plot."""

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from accelerate.tracking import GeneralTracker
from tqdm import tqdm

from ..tasks.preview import Preview
from .budget import Budget, Progress
from .display import Display
from .status import RunState, Status
from .step import StepReport
from .trackers import LOCAL_TRACKERS, log_picture

MOST_POINTS = 1000  # of the stored loss curve, roughly
STATUS_SECONDS = 2


class Monitor:
    def __init__(
        self,
        budget: Budget,
        progress: Progress,
        batch_size: int,
        display: Display,
        trackers: Sequence[GeneralTracker],
        status_folder: Path | None,
    ) -> None:
        self.budget = budget
        self.progress = progress
        self.batch_size = batch_size
        self.display = display
        self.trackers = trackers
        self.first_step = progress.step
        self.first_second = progress.training_seconds
        self.loss = math.nan
        self.status_folder = status_folder
        self.status_due = 0.0

    def images_per_second(self) -> float:
        steps = self.progress.step - self.first_step
        seconds = self.progress.training_seconds - self.first_second
        return self.batch_size * steps / max(seconds, 1e-9)  # Windows' clock can stand still for a whole step

    def share(self) -> float:
        if self.budget.is_spent(self.progress):
            return 1.0
        return min(1.0, self.budget.share(self.progress))

    def seconds_left(self) -> float:
        if self.budget.is_spent(self.progress):
            return 0.0
        seconds = self.budget.seconds_left(self.progress)
        if self.budget.steps and (rate := self.images_per_second()):
            seconds = min(seconds, (self.budget.steps - self.progress.step) * self.batch_size / rate)
        return seconds

    def advance(self) -> None:
        rate = self.images_per_second()
        left = tqdm.format_interval(self.seconds_left())
        text = f"step {self.progress.step}, loss {self.loss:.4f}, {rate:,.0f} images/s, {left} left"
        self.display.show_progress(self.share(), text)
        if time.monotonic() >= self.status_due:
            self.write_status("running")

    def write_status(self, state: RunState) -> None:
        self.status_due = time.monotonic() + STATUS_SECONDS
        if self.status_folder is None:
            return
        progress = self.progress
        seconds_left = self.seconds_left()
        status = Status(
            state=state,
            step=progress.step,
            share=self.share(),
            seconds=progress.seconds,
            seconds_left=seconds_left if math.isfinite(seconds_left) else None,
            images_per_second=self.images_per_second(),
            losses=progress.losses,
            copies=progress.copies,
            written_at=time.time(),
        )
        status.write(self.status_folder)

    def log_preview(self, whole: Preview, public: Preview | None) -> None:
        """A tracker that uploads what it is given gets only the preview that is free of training images."""
        for tracker in self.trackers:
            if preview := whole if tracker.name in LOCAL_TRACKERS else public:
                log_picture(tracker, preview.picture(), self.progress.step)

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

    def __enter__(self) -> None:
        self.write_status("running")

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        is_finished = error_type is None and self.budget.is_spent(self.progress)
        self.write_status("finished" if is_finished else "stopped")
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
