"""From plans to pictures, by calls of a pipeline."""

import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .. import hardware
from ..errors import UserError
from ..evaluation.generation import CallArguments, call_arguments, default_batch_size
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import vae_factor
from .given import framed_control, framed_image, framed_mask
from .plans import Plan, Settings, Subject

StepWatcher = Callable[[int, Tensor], None]  # of a step's number, and the latents (B, C, h, w) after it


@dataclass(frozen=True)
class Source:
    """How a sampler was opened, named as the flags of `mmdit sample` are."""

    pipeline: str
    lora: str | None = None
    allow_other_base: bool = False
    upsampler: str | None = None
    mixed_precision: str | None = None


class Batch(NamedTuple):
    plans: list[Plan]
    images: Tensor  # (B, C, H, W) in [0, 1], on the CPU


def follows(pipe: MMDiTPipeline) -> str | None:
    """The name of the argument that takes its prompts or classes."""
    return next((name for name in pipe.inputs if name not in ("attributes", "control_image")), None)


def example_prompt(pipe: MMDiTPipeline) -> str:
    training = pipe.config.training or {}
    return training.get("example_prompt") or training.get("prompt") or ""


def usual_count(pipe: MMDiTPipeline) -> int:
    """Of the pictures for one class or prompt. Each of SD3's takes dozens of calls of a very large model."""
    return 1 if pipe.is_sd3 else 8


def check_upsampler(upsampler: MMDiTPipeline, pipe: MMDiTPipeline, size: tuple[int, int]) -> None:
    if not upsampler.transformer.config.upsample_from:
        raise UserError("--upsampler takes no small pictures; it must be a model trained with --upsample_from.")
    channels = upsampler.image_shape[0]
    small_size = list(upsampler.transformer.config.upsample_from)
    drawn = [pipe.image_shape[0], *size]
    if drawn != [channels, *small_size]:
        raise UserError(f"--upsampler takes {channels} channels at {small_size}, but the pictures are {drawn}.")
    if upsampler.pixel_format != pipe.pixel_format:
        raise UserError(f"--upsampler takes {upsampler.pixel_format}, but the pictures are {pipe.pixel_format}.")
    if follows(upsampler) not in (None, follows(pipe)):
        raise UserError(f"--upsampler needs a {follows(upsampler)}, which the first pipeline does not have.")


class Rows:
    """The rows of one call: one for each plan, and a second for each plan that has another subject.

    The two start from the same noise, and are set to their weighted mean after every step. Each scheduler's step is
    linear in the predictions, so this follows the mean of what the model predicts for the two subjects.
    """

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.count = len(plans)
        self.mixed = [index for index, plan in enumerate(plans) if plan.other]
        self.shares = torch.tensor([plans[index].other_share for index in self.mixed]).view(-1, 1, 1, 1)
        self.subjects = [plan.subject for plan in plans] + [plan.other for plan in plans if plan.other]
        self.noises = [plan.noise for plan in plans] + [plan.noise for plan in plans if plan.other]

    def blended(self, latents: Tensor) -> Tensor:
        if not self.mixed:
            return latents
        own = latents[: self.count].clone()
        own[self.mixed] = own[self.mixed].lerp(latents[self.count :], self.shares.to(latents))
        return torch.cat([own, own[self.mixed]])

    def callback(self, watch: StepWatcher | None = None) -> Callable[..., dict[str, Tensor]]:
        def on_step_end(pipe: object, step: int, timestep: Tensor, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            latents = self.blended(tensors["latents"])
            if watch:
                watch(step, latents[: self.count])
            return {"latents": latents}

        return on_step_end


def subject_arguments(pipe: MMDiTPipeline, subjects: Sequence[Subject], control: Tensor | None) -> CallArguments:
    names = {attribute.name for attribute in pipe.attributes}  # an upsampler may have fewer than the first stage
    attributes = [{name: subject.attributes[name] for name in names & set(subject.attributes)} for subject in subjects]
    return call_arguments(pipe, [subject.condition for subject in subjects], control, attributes)


class Sampler:
    """A pipeline, with any adapter loaded, and any upsampler after it. Threads may share it."""

    def __init__(
        self, source: Source, pipe: MMDiTPipeline, upsampler: MMDiTPipeline | None = None, batch_size: int | None = None
    ) -> None:
        self.source = source
        self.pipe = pipe
        self.upsampler = upsampler
        self.batch_size = batch_size or default_batch_size(pipe)
        self.precision = hardware.choose_precision(pipe.device, source.mixed_precision)
        self.lock = threading.Lock()  # the adapter's strength is part of the model

    def complete(self, settings: Settings) -> Settings:
        """With the pipeline's own steps, guidance and size where none are given."""
        config = self.pipe.config
        height, width = self.pipe.output_size(settings.height, settings.width)
        if self.upsampler:
            check_upsampler(self.upsampler, self.pipe, (height, width))
        settings = replace(settings, height=height, width=width)
        if settings.num_inference_steps is None:
            settings = replace(settings, num_inference_steps=config.num_inference_steps)
        if settings.guidance_scale is None:
            settings = replace(settings, guidance_scale=config.guidance_scale)
        return settings

    def first_size(self, settings: Settings) -> tuple[int, int]:
        """The height and width before any upsampler."""
        return self.pipe.output_size(settings.height, settings.width)

    def final_size(self, settings: Settings) -> tuple[int, int]:
        return self.upsampler.output_size() if self.upsampler else self.first_size(settings)

    def shared_arguments(self, settings: Settings) -> CallArguments:
        size = self.first_size(settings)
        arguments: CallArguments = {
            "height": size[0],
            "width": size[1],
            "negative_prompt": settings.negative_prompt,
            "num_inference_steps": settings.num_inference_steps,
            "guidance_scale": settings.guidance_scale,
            "strength": settings.strength,
        }
        if settings.image:
            arguments["image"] = framed_image(self.pipe, settings.image, size)
        if settings.mask_image:
            arguments["mask_image"] = framed_mask(settings.mask_image, size)
        return arguments

    def draw(self, plans: Iterable[Plan], settings: Settings, watch: StepWatcher | None = None) -> Iterator[Batch]:
        """A picture does not depend on the others in its batch, but for rounding."""
        size = self.first_size(settings)
        shared = self.shared_arguments(settings)
        read_control = functools.lru_cache(2)(lambda path: framed_control(self.pipe, path, size))
        remaining = iter(plans)
        while part := list(itertools.islice(remaining, self.batch_size)):
            rows = Rows(part)
            controls = [read_control(subject.control) for subject in rows.subjects if subject.control]
            arguments = shared | subject_arguments(self.pipe, rows.subjects, torch.cat(controls) if controls else None)
            with self.lock, hardware.autocast(self.pipe.device, self.precision):
                self.set_adapter_strength(settings.lora_scale)
                images = self.call(rows, size, arguments, watch)
            yield Batch(part, images.cpu())

    def set_adapter_strength(self, scale: float | None) -> None:
        if self.source.lora:
            self.pipe.set_adapters(self.pipe.get_active_adapters(), 1.0 if scale is None else scale)

    def call(self, rows: Rows, size: tuple[int, int], arguments: CallArguments, watch: StepWatcher | None) -> Tensor:
        factor = vae_factor(self.pipe.vae)
        shape = (self.pipe.transformer.config.in_channels, size[0] // factor, size[1] // factor)
        latents, sources = zip(*(noise.draw(shape) for noise in rows.noises), strict=True)
        both_stages: CallArguments = {"generator": list(sources), "output_type": "pt"}
        images = self.pipe(
            **arguments, **both_stages, latents=torch.stack(latents), callback_on_step_end=rows.callback(watch)
        ).images
        if self.upsampler:
            arguments = subject_arguments(self.upsampler, rows.subjects, images)
            images = self.upsampler(**arguments, **both_stages, callback_on_step_end=rows.callback()).images
        return images[: rows.count]
