"""What a run shows: the progress bar, the trackers and the loss plot."""

import contextlib
import sys
from pathlib import Path

from tqdm import tqdm

from .budget import Budget, Progress
from .team import Team

MOST_POINTS = 1000


class Monitor:
    def __init__(self, team: Team, budget: Budget, progress: Progress, batch_size: int) -> None:
        self.team, self.budget, self.progress, self.batch_size = team, budget, progress, batch_size
        self.first_step, self.first_second = progress.step, progress.training_seconds
        self.loss = float("nan")
        self.bar = tqdm(
            total=1.0,
            bar_format="{percentage:3.0f}%|{bar}| {desc}",
            disable=team.rank != 0,
            file=sys.stdout,  # `accelerate launch` relays stderr through a pipe, late and never as a terminal
            mininterval=0.2 if sys.stdout.isatty() else 15,
            miniters=0,
        )

    def images_per_second(self) -> float:
        progress = self.progress
        return self.batch_size * (progress.step - self.first_step) / (progress.training_seconds - self.first_second)

    def advance(self) -> None:
        budget, progress, rate = self.budget, self.progress, self.images_per_second()
        left = [budget.seconds_left(progress)]
        left += [(budget.steps - progress.step) * self.batch_size / rate] if budget.steps else []
        text = (
            f"step {progress.step}, loss {self.loss:.4f}, {rate:,.0f} images/s, {tqdm.format_interval(min(left))} left"
        )
        self.bar.set_description_str(text, refresh=False)
        with contextlib.suppress(BrokenPipeError):  # the launcher that was reading is gone; the run must still save
            self.bar.update((1.0 if budget.is_spent(progress) else min(1.0, budget.share(progress))) - self.bar.n)

    def note(self, message: str) -> None:
        if self.team.rank == 0:
            with contextlib.suppress(BrokenPipeError):
                tqdm.write(message, sys.stderr)

    def record(self, loss: float | None, skipped: int, rate: float) -> None:
        step, losses = self.progress.step, self.progress.losses
        if skipped:
            self.note(f"Skipped {skipped} steps that were not finite, up to step {step}.")
        if loss is not None:
            self.loss = loss
            values = {"loss": loss, "learning_rate": rate, "images_per_second": self.images_per_second()}
            self.team.accelerator.log(values, step)
            if not losses or step - losses[-1][0] >= 2 * step / MOST_POINTS:  # ever sparser, so it stays small
                losses.append([step, round(loss, 5)])

    def record_validation(self, values: dict[str, float]) -> None:
        self.progress.validation.append({"step": self.progress.step, **values})
        self.team.accelerator.log(values, self.progress.step)
        self.note(f"Step {self.progress.step}: " + ", ".join(f"{name} {value:.4g}" for name, value in values.items()))

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.2))
        figure.subplots_adjust(left=0.14, bottom=0.15, right=0.97, top=0.96)
        axes = figure.subplots()
        axes.plot(*zip(*self.progress.losses, strict=True), linewidth=1, label="training")
        if points := [(entry["step"], entry["held_out_loss"]) for entry in self.progress.validation]:
            axes.plot(*zip(*points, strict=True), "o-", label="held out")
            axes.legend()
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        figure.savefig(path, format="png")
