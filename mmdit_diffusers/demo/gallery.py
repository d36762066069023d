"""The latest batch of one visitor, and the picture that is picked from it."""

from typing import Any

import gradio as gr

from ..drawing.sampler import Sampler
from ..errors import UserError
from .controls import Values
from .messages import with_messages
from .results import Result, Results, view

Updates = dict[Any, Any]  # new values or properties, by component
ALL_BANDS = -1
PICKED_SIDE = 320
COLUMNS = 8


def command_field(label: str, elem_id: str) -> gr.Textbox:
    return gr.Textbox(label=label, interactive=False, buttons=["copy"], max_lines=6, elem_id=elem_id)


class Gallery:
    def __init__(self, sampler: Sampler) -> None:
        self.results = gr.State()
        self.picked = gr.State()
        self.pictures = gr.Gallery(
            label="Pictures",
            show_label=False,
            format="png",
            columns=COLUMNS,
            height="auto",
            object_fit="contain",
            allow_preview=False,
            buttons=[],
            interactive=False,
            elem_id="pictures",
        )
        channels = sampler.pipe.image_shape[0]
        bands = [(f"Band {band + 1}", band) for band in range(channels)]
        self.band = gr.Radio(
            [*[("Bands 1 to 3 as colour", ALL_BANDS)] * (channels >= 3), *bands],
            value=ALL_BANDS if channels >= 3 else 0,
            label="View",
            visible=bool(sampler.pipe.pixel_format.dtype) and channels > 1,
        )
        with gr.Row():
            self.enlarged = gr.Image(
                label="Picked", format="png", buttons=[], interactive=False, height=240, min_width=240, elem_id="picked"
            )
            with gr.Column(scale=2, min_width=260):
                self.command = command_field("Draw it again", "command")
                self.files = gr.File(label="At its true size", interactive=False, visible=False, elem_id="files")
                self.archive = gr.DownloadButton("Download all as a data set", interactive=False, size="md")
        self.outputs = [self.results, self.picked, self.pictures, self.enlarged, self.command, self.files, self.archive]

        details = [self.picked, self.enlarged, self.command, self.files]
        self.pictures.select(self.on_select, {self.results, self.band}, details, show_progress="hidden")
        self.band.input(self.on_band, {self.results, self.picked, self.band}, [self.pictures, self.enlarged])

    def chosen_band(self, values: Values) -> int | None:
        return None if values[self.band] == ALL_BANDS else values[self.band]

    def picked_result(self, values: Values) -> Result:
        if values[self.picked] is None:
            raise UserError("Draw some pictures first, and pick one.")
        return values[self.picked]

    def thumbnails(self, results: Results, values: Values) -> list[tuple[object, str | None]]:
        conditions = [picture.plan.subject.condition for picture in results.pictures]
        captions = conditions if len(set(conditions)) > 1 else [None] * len(conditions)
        return list(zip(results.views(self.chosen_band(values)), captions, strict=True))

    def pick(self, results: Results, index: int, values: Values) -> Updates:
        result = results.pictures[index]
        return {
            self.picked: result,
            self.enlarged: view(result.image, results.pixel_format, self.chosen_band(values), PICKED_SIDE),
            self.command: result.command,
            self.files: gr.update(value=result.downloads, visible=True),
        }

    def show(self, results: Results, values: Values) -> Updates:
        """With the first one picked."""
        return self.pick(results, 0, values) | {
            self.results: results,
            self.pictures: gr.update(value=self.thumbnails(results, values), selected_index=None),
            self.archive: gr.update(value=str(results.archive), interactive=True),
        }

    @with_messages
    def on_select(self, values: Values, selection: gr.SelectData) -> Updates:
        results = values[self.results]
        if results is None or selection.index not in range(len(results.pictures)):
            raise UserError("The server no longer has these pictures; draw them again.")
        return self.pick(results, selection.index, values)

    def on_band(self, values: Values) -> Updates:
        results = values[self.results]
        if results is None:
            return gr.skip()
        enlarged = view(values[self.picked].image, results.pixel_format, self.chosen_band(values), PICKED_SIDE)
        return {self.pictures: self.thumbnails(results, values), self.enlarged: enlarged}
