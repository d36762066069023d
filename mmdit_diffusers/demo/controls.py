"""The fields that say what to draw. Which there are follows from the inputs that the pipeline takes."""

from collections.abc import Mapping
from typing import Any

import gradio as gr
from PIL import Image

from ..drawing.attributes import Value, parse_value
from ..drawing.given import framed_control
from ..drawing.plans import Settings, Subject
from ..drawing.sampler import Sampler, example_prompt, usual_count
from ..errors import UserError
from ..pipeline_mmdit import Attribute, vae_factor
from . import limits
from .messages import with_messages
from .models import Models
from .results import view
from .uploads import checked_upload, upload_field

Values = Mapping[Any, Any]  # what Gradio hands over for a set of components: each one's value, by the component


def attribute_field(attribute: Attribute) -> gr.Textbox | gr.Dropdown:
    if attribute.kind == "number":
        span = f"{attribute.knots[0]:g} to {attribute.knots[-1]:g}"
        return gr.Textbox(label=attribute.name, placeholder=f"Any. Training saw {span}", max_length=40)
    if attribute.kind == "tags":
        return gr.Dropdown(attribute.values, value=[], multiselect=True, label=attribute.name)
    return gr.Dropdown([("(any)", ""), *attribute.values], value="", label=attribute.name)


def attribute_value(attribute: Attribute, given: str | list[str] | None) -> Value:
    if isinstance(given, list):
        return given or None
    return parse_value(attribute, given or "")


def prompt_field(label: str, value: str = "") -> gr.Textbox:
    return gr.Textbox(value, label=label, max_length=limits.MOST_PROMPT_CHARACTERS)


def checked_prompt(text: str | None) -> str:
    if len(text or "") > limits.MOST_PROMPT_CHARACTERS:
        raise UserError(f"A prompt may have up to {limits.MOST_PROMPT_CHARACTERS:,} characters.")
    return text or ""


def side_field(sampler: Sampler, label: str, axis: int) -> gr.Dropdown:
    pipe = sampler.pipe
    factor = vae_factor(pipe.vae)
    multiple = factor * pipe.transformer.config.patch_size
    trained = pipe.image_shape[1 + axis]
    largest = min(limits.MOST_ENLARGEMENT * trained, pipe.transformer.largest_size[axis] * factor)
    sides = sorted({trained, *(side for side in range(multiple, largest + 1, multiple) if 2 * side >= trained)})
    return gr.Dropdown(sides, value=trained, label=label, min_width=80, visible=sampler.upsampler is None)


class Controls:
    """Lays the fields out, and reads them. It keeps no model, since a run's next checkpoint will replace that."""

    def __init__(self, models: Models, defaults: Settings, seed: int) -> None:
        self.models = models
        sampler = models.newest()
        self.inputs = sampler.pipe.inputs
        self.class_names = sampler.pipe.class_names
        self.add_subject(sampler)
        with gr.Row():
            self.seed = gr.Number(seed, label="Seed", precision=0, min_width=80)
            label = "Pictures of each" if self.class_names else "Pictures"
            self.count = gr.Number(usual_count(sampler.pipe), label=label, precision=0, min_width=80)
        with gr.Row():
            self.draw = gr.Button("Draw", variant="primary", min_width=80)
            self.draw_next = gr.Button("Next seed", min_width=80)
        with gr.Accordion("Settings", open=False):
            self.add_settings(sampler, sampler.complete(defaults))

    def add_subject(self, sampler: Sampler) -> None:
        self.condition = None
        if "class_labels" in self.inputs:
            self.condition = gr.Dropdown(
                self.class_names,
                value=self.class_names[:1],
                multiselect=True,
                label="Classes",
                info="Type to search. Empty draws all.",
            )
        elif "prompt" in self.inputs:
            self.condition = prompt_field("Prompt", example_prompt(sampler.pipe))
        self.attributes = {attribute: attribute_field(attribute) for attribute in sampler.pipe.attributes}
        self.control = None
        if "control_image" in self.inputs:
            self.control = upload_field("Control picture", "control")
            seen = gr.Image(
                label="As the model sees it", format="png", buttons=[], interactive=False, height=160, elem_id="seen"
            )
            self.control.change(self.show_control, self.control, seen)

    def add_settings(self, sampler: Sampler, defaults: Settings) -> None:
        steps = defaults.num_inference_steps or 1
        guidance = defaults.guidance_scale or 0
        self.steps = gr.Slider(1, max(limits.MOST_STEPS, steps), steps, step=1, precision=0, label="Steps")
        self.guidance = gr.Slider(
            0,
            max(limits.MOST_GUIDANCE, guidance),
            guidance,
            step=0.05,
            label="Guidance",
            visible=not sampler.pipe.transformer.config.jump_embedding,
        )
        self.negative_prompt = prompt_field("Negative prompt") if "prompt" in self.inputs else None
        with gr.Row():
            self.height = side_field(sampler, "Height", 0)
            self.width = side_field(sampler, "Width", 1)
        self.lora_scale = None
        if sampler.source.lora:
            scale = 1 if defaults.lora_scale is None else defaults.lora_scale
            self.lora_scale = gr.Slider(min(0, scale), max(2, scale), scale, step=0.05, label="Adapter strength")

    @property
    def fields(self) -> set[Any]:
        subject = {self.condition, *self.attributes.values(), self.control}
        settings = {self.steps, self.guidance, self.negative_prompt, self.height, self.width, self.lora_scale}
        return (subject | settings | {self.seed, self.count}) - {None}

    @with_messages
    def show_control(self, name: str | None) -> Image.Image | None:
        if name is None:
            return None
        pipe = self.models.newest().pipe
        return view(framed_control(pipe, checked_upload(name), pipe.output_size())[0], pipe.control_format)

    def conditions(self, values: Values) -> list[str]:
        if "class_labels" in self.inputs:
            return values[self.condition] or self.class_names
        return [checked_prompt(values.get(self.condition))]

    def subjects(self, values: Values) -> list[Subject]:
        given = {
            attribute.name: attribute_value(attribute, values[field]) for attribute, field in self.attributes.items()
        }
        attributes = {name: value for name, value in given.items() if value is not None}
        control = None
        if self.control:
            if not values[self.control]:
                raise UserError("This model follows a picture; upload a control picture first.")
            control = checked_upload(values[self.control])
        return [Subject(condition, attributes, control) for condition in self.conditions(values)]

    def settings(self, values: Values) -> Settings:
        return Settings(
            num_inference_steps=values[self.steps],
            guidance_scale=float(values[self.guidance]),
            negative_prompt=checked_prompt(values.get(self.negative_prompt)) or None,
            height=values[self.height],
            width=values[self.width],
            lora_scale=values.get(self.lora_scale),
        )

    def chosen_seed(self, values: Values) -> int:
        seed = values[self.seed]
        if seed is None or not 0 <= seed <= limits.MOST_SEED:
            raise UserError(f"The seed must be a whole number from 0 to {limits.MOST_SEED:,}.")
        return seed

    def chosen_count(self, values: Values) -> int:
        count = values[self.count]
        if count is None or not 1 <= count <= limits.MOST_PICTURES:
            raise UserError(f"The number of pictures must be from 1 to {limits.MOST_PICTURES}.")
        return count
