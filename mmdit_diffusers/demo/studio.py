"""The Draw tab: the controls, the gallery, and three ways to explore from a picture."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gradio as gr
import numpy as np
from PIL import Image

from ..drawing.commands import command
from ..drawing.files import suffix_for, there_and_back, write_animation, write_picture
from ..drawing.given import framed_image
from ..drawing.plans import Settings, morph, series, variations
from ..errors import UserError
from ..pictures import grid
from . import limits
from .controls import Controls, Values
from .gallery import Gallery, Updates, command_field
from .messages import with_messages
from .models import Models
from .results import Result, Workspace, file_name, view
from .uploads import checked_upload, upload_field

CANVAS_SIDE = 384
BRUSH_COLOUR = "#ff3b6b"
STRIP_SIDE = 64


@dataclass
class Studio:
    models: Models
    workspace: Workspace
    controls: Controls
    gallery: Gallery

    def on_click(self, button: gr.Button, handler: Callable[[Values], Updates], *fields: Any) -> None:
        """For a handler that draws a new batch. All of them wait in one line."""
        button.click(
            with_messages(handler),
            self.controls.fields | {self.gallery.picked, self.gallery.band, *fields},
            [*self.gallery.outputs, self.controls.seed],
            concurrency_id="drawing",
            show_progress_on=self.gallery.pictures,
        )

    def draw_series(self, values: Values, settings: Settings) -> Updates:
        subjects = self.controls.subjects(values)
        repeats = self.controls.chosen_count(values)
        plans = series(subjects, repeats, self.controls.chosen_seed(values))
        results = self.workspace.draw(self.models.newest(), plans, len(subjects) * repeats, settings)
        return self.gallery.show(results, values)

    def draw(self, values: Values) -> Updates:
        return self.draw_series(values, self.controls.settings(values))

    def draw_next(self, values: Values) -> Updates:
        seed = {self.controls.seed: self.controls.chosen_seed(values) + 1}
        return self.draw({**values, **seed}) | seed


class Variations:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        self.distance = gr.Slider(0.05, 1, 0.3, step=0.05, label="Distance", info="0.1 is near, and 1 is unrelated.")
        studio.on_click(gr.Button("Vary the picked picture"), self.draw, self.distance)

    def draw(self, values: Values) -> Updates:
        studio = self.studio
        original = studio.gallery.picked_result(values)
        count = studio.controls.chosen_count(values)
        plans = variations([original.plan], count, values[self.distance], studio.controls.chosen_seed(values))
        return studio.gallery.show(
            studio.workspace.draw(studio.models.newest(), plans, count, original.settings), values
        )


def shared_settings(start: Result, end: Result) -> Settings:
    differing = [name for name, value in vars(start.settings).items() if value != getattr(end.settings, name)]
    if differing:
        raise UserError(f"A morph needs two pictures with the same settings; these differ in {', '.join(differing)}.")
    return start.settings


class Morph:
    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        gallery = studio.gallery
        self.start = gr.State()
        self.frames = gr.Slider(3, limits.MOST_FRAMES, 12, step=1, precision=0, label="Frames")
        with gr.Row():
            keep = gr.Button("Start from the picked picture")
            go = gr.Button("Morph to the picked picture")
        with gr.Row():
            self.first = gr.Image(
                label="Start", format="png", buttons=[], interactive=False, height=200, elem_id="first"
            )
            self.animation = gr.Image(
                label="Animation", buttons=["download"], interactive=False, height=200, elem_id="animation"
            )
        self.strip = gr.Image(show_label=False, format="png", buttons=["download"], interactive=False, elem_id="strip")
        self.command = command_field("Draw the morph again", "morph-command")
        self.archive = gr.DownloadButton("Download the frames", interactive=False, size="md")

        keep.click(self.keep_start, {gallery.picked, gallery.results, gallery.band}, [self.start, self.first])
        go.click(
            self.draw,
            {self.start, self.frames, gallery.picked, gallery.band},
            [self.animation, self.strip, self.command, self.archive],
            concurrency_id="drawing",
        )

    @with_messages
    def keep_start(self, values: Values) -> Updates:
        gallery = self.studio.gallery
        start = gallery.picked_result(values)
        shown = view(start.image, values[gallery.results].pixel_format, gallery.chosen_band(values))
        return {self.start: start, self.first: shown}

    @with_messages
    def draw(self, values: Values) -> Updates:
        start = values[self.start]
        end = self.studio.gallery.picked_result(values)
        if start is None or start.plan == end.plan:
            raise UserError("Choose a picture to start from, then pick another. You may draw new ones in between.")
        sampler = self.studio.models.newest()
        settings = shared_settings(start, end)
        keys = [start.plan, end.plan]
        frames = values[self.frames]
        again = command(sampler, settings, keys, file_name, morph=frames, output="strip.png", animation="morph.gif")
        results = self.studio.workspace.draw(sampler, morph(keys, frames), frames, settings, again)

        band = self.studio.gallery.chosen_band(values)
        animation = results.archive.with_name("morph.gif")
        write_animation(animation, there_and_back(results.views(band)))
        return {
            self.animation: str(animation),
            self.strip: grid(results.views(band, STRIP_SIDE), frames),
            self.command: again,
            self.archive: gr.update(value=str(results.archive), interactive=True),
        }


def painted_mask(layers: list[Image.Image], size: tuple[int, int]) -> Image.Image | None:
    """White where the brush went, at this height and width."""
    height, width = size
    covers = [np.asarray(layer.getchannel("A").resize((width, height), Image.Resampling.BOX)) for layer in layers]
    if not any(cover.any() for cover in covers):
        return None
    cover = np.max(covers, axis=0)
    return Image.fromarray(np.where(cover >= cover.max() / 2, 255, 0).astype(np.uint8))


class Redrawing:
    """The canvas shows the picture as the model will get it, enlarged. Only the paint is read from it."""

    def __init__(self, studio: Studio) -> None:
        self.studio = studio
        self.start = gr.State()
        with gr.Row(equal_height=True):
            self.upload = upload_field("A picture to redraw", "start")
            take = gr.Button("Or use the picked picture")
        self.canvas = gr.ImageEditor(
            label="Paint a part",
            type="pil",
            format="png",
            sources=(),
            transforms=(),
            layers=False,
            buttons=[],
            brush=gr.Brush(default_size=CANVAS_SIDE // 12, colors=[BRUSH_COLOUR], color_mode="fixed"),
            canvas_size=(CANVAS_SIDE, CANVAS_SIDE),
            height=CANVAS_SIDE + 100,
            interactive=True,
            elem_id="canvas",
        )
        hint = "How much changes. With no paint, the whole picture is redrawn."
        self.strength = gr.Slider(0.05, 1, 0.8, step=0.05, label="Strength", info=hint)
        studio.on_click(gr.Button("Redraw"), self.draw, self.start, self.canvas, self.strength)

        size = {studio.controls.height, studio.controls.width}
        self.upload.upload(self.take_upload, {self.upload, *size}, [self.start, self.canvas])
        take.click(self.take_picked, {studio.gallery.picked, *size}, [self.start, self.canvas])

    @with_messages
    def take_upload(self, values: Values) -> Updates:
        return self.take(checked_upload(values[self.upload]), values)

    @with_messages
    def take_picked(self, values: Values) -> Updates:
        return self.take(self.studio.gallery.picked_result(values).file, values)

    def take(self, path: Path, values: Values) -> Updates:
        controls = self.studio.controls
        pipe = self.studio.models.newest().pipe
        height, width = pipe.output_size(values[controls.height], values[controls.width])
        [image] = framed_image(pipe, path, (height, width))
        start = self.studio.workspace.new_folder() / f"start{suffix_for(pipe.pixel_format)}"
        write_picture(start, image, pipe.pixel_format)
        shown = view(image, pipe.pixel_format, side=CANVAS_SIDE)
        return {
            self.start: Settings(image=start, height=height, width=width),
            self.canvas: {"background": shown, "layers": [], "composite": shown},
        }

    def draw(self, values: Values) -> Updates:
        start = values[self.start]
        if start is None:
            raise UserError("Upload a picture to redraw first, or use the picked one.")
        settings = self.studio.controls.settings(values)
        settings = replace(settings, image=start.image, height=start.height, width=start.width)
        mask = painted_mask((values[self.canvas] or {}).get("layers", []), (start.height, start.width))
        if mask:
            settings = replace(settings, mask_image=self.studio.workspace.new_folder() / "mask.png")
            mask.save(str(settings.mask_image))
        return self.studio.draw_series(values, replace(settings, strength=values[self.strength]))


def add_studio(models: Models, workspace: Workspace, defaults: Settings, seed: int) -> None:
    sampler = models.newest()
    with gr.Row():
        with gr.Column(scale=1, min_width=280):
            controls = Controls(models, defaults, seed)
        with gr.Column(scale=3, min_width=300):
            studio = Studio(models, workspace, controls, Gallery(sampler))
            with gr.Tabs():
                with gr.Tab("Variations"):
                    Variations(studio)
                with gr.Tab("Morph"):
                    Morph(studio)
                if not sampler.pipe.transformer.config.upsample_from:  # whose `image` is its small picture
                    with gr.Tab("Redraw"):
                        Redrawing(studio)
    studio.on_click(controls.draw, studio.draw)
    studio.on_click(controls.draw_next, studio.draw_next)
