"""The Watch tab: a run's progress, loss and previews."""

import time
from dataclasses import dataclass

import gradio as gr
import pandas as pd
from PIL import Image
from tqdm import tqdm

from ..engine.status import Status
from ..pipeline_mmdit import MOST_COPIES, copies_too_much
from .controls import Values
from .gallery import Updates
from .messages import with_messages
from .runs import WatchedRun

QUIET_SECONDS = 30  # a save or a long step may take this long


def headline(status: Status) -> str:
    done = f"step {status.step:,}, {status.share:.0%} of the budget, in {tqdm.format_interval(status.seconds)}"
    if status.state != "running":
        return f"{status.state.capitalize()} at {done}."
    quiet = time.time() - status.written_at
    if quiet > QUIET_SECONDS:
        return f"No news for {tqdm.format_interval(quiet)}, so it is saving or has been killed. Last seen at {done}."
    left = "" if status.seconds_left is None else f" {tqdm.format_interval(status.seconds_left)} left."
    return f"Training: {done}, at {status.images_per_second:,.0f} images/s.{left}"


def copies_line(share: float | None) -> str:
    if share is None:
        return "Copies of training images: not measured yet."
    warning = f" That is over the limit of {MOST_COPIES:.0%}." if copies_too_much(share) else ""
    return f"Copies of training images: {share:.1%} of the samples.{warning}"


def progress_html(run: WatchedRun, status: Status | None) -> str:
    """It holds figures, and no text of anyone's."""
    if status is None:
        return "<p>Getting ready to train.</p>" if run.is_live() else "<p>This run kept no record of its progress.</p>"
    bar = f'<progress value="{status.share:.4f}" aria-label="Progress"></progress>'
    return f"{bar}<p>{headline(status)}</p><p>{copies_line(status.copies)}</p>"


@dataclass(frozen=True)
class Seen:
    """What a visitor's page shows, so that only news is sent."""

    losses: int = 0
    previews: int = 0


class Watch:
    def __init__(self, run: WatchedRun) -> None:
        self.run = run
        self.seen = gr.State(Seen())
        self.progress = gr.HTML(elem_id="progress")
        with gr.Row():
            with gr.Column(min_width=300):
                self.loss = gr.LinePlot(x="step", y="loss", label="Loss", height=320, elem_id="loss")
            with gr.Column(min_width=300):
                self.preview = gr.Image(
                    label="No preview yet", format="png", buttons=["download"], interactive=False, elem_id="preview"
                )
                self.place = gr.Slider(1, 2, 1, step=1, precision=0, label="Previews through time", visible=False)
        self.inputs = {self.seen, self.place}
        self.outputs = [self.seen, self.progress, self.loss, self.preview, self.place]
        self.place.input(
            self.show_preview, self.place, self.preview, show_progress="hidden", trigger_mode="always_last"
        )

    @with_messages
    def show_preview(self, place: int) -> Updates:
        previews = list(self.run.previews().items())
        if not previews:
            return gr.skip()
        step, path = previews[min(place, len(previews)) - 1]
        with Image.open(path) as picture:  # the run's own files are never served
            return gr.update(value=picture.copy(), label=f"Step {step:,}")

    @with_messages
    def refresh(self, values: Values) -> Updates:
        before = values[self.seen]
        status = self.run.status()
        now = Seen(len(status.losses) if status else 0, len(self.run.previews()))
        updates = {self.seen: now, self.progress: progress_html(self.run, status)}
        if status and now.losses != before.losses:
            updates[self.loss] = pd.DataFrame(status.losses, columns=["step", "loss"])
        if now.previews and now.previews != before.previews:
            follows_newest = values[self.place] >= before.previews
            place = now.previews if follows_newest else min(values[self.place], now.previews)
            updates[self.place] = gr.update(maximum=max(2, now.previews), value=place, visible=now.previews > 1)
            updates[self.preview] = self.show_preview(place)
        return updates
