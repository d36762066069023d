"""Opening a pipeline, and data that suits it, for the commands that use one."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

import torch
from diffusers.utils import logging

from .. import hardware
from ..config.data import DataConfig
from ..data.cache import Dataset
from ..drawing.sampler import Sampler, Source
from ..errors import UserError, require
from ..pipeline import MMDiTPipeline
from .flags import DrawingFlags, PipelineFlags

Flags = TypeVar("Flags", bound=DataConfig)


def usable_device(asked: str | torch.device | None) -> torch.device:
    try:
        return torch.empty(0, device=asked or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {asked} cannot be used: {error}") from error


def open_pipeline(source: str, device: str | torch.device | None, precision: str | None = None) -> MMDiTPipeline:
    logging.disable_progress_bar()
    hardware.keep_freed_memory()
    device = usable_device(device)
    dtype = None if hardware.choose_precision(device, precision) == "no" else "auto"
    pipe = MMDiTPipeline.from_pretrained(source, dtype=dtype).placed_on(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def open_sampler(flags: DrawingFlags) -> Sampler:
    pipe = open_pipeline(flags.pipeline, flags.device, flags.mixed_precision)
    if flags.lora:
        require("peft", "lora")
        pipe.load_lora_weights(flags.lora, allow_other_base=flags.allow_other_base)
    upsampler = open_pipeline(flags.upsampler, flags.device, flags.mixed_precision) if flags.upsampler else None
    source = Source(flags.pipeline, flags.lora, flags.allow_other_base, flags.upsampler, flags.mixed_precision)
    return Sampler(source, pipe, upsampler, flags.batch_size)


def mixed_precision(pipe: MMDiTPipeline, flags: PipelineFlags) -> AbstractContextManager[object]:
    return hardware.autocast(pipe.device, hardware.choose_precision(pipe.device, flags.mixed_precision))


def framed_for(pipe: MMDiTPipeline, flags: Flags) -> Flags:
    """The flags, with the size and channels that the pipeline takes."""
    channels, *size = pipe.image_shape
    asked = flags.resolution or size  # one number stands for both sides
    if [asked[0], asked[-1]] != size or flags.channels not in (None, channels):
        raise UserError(f"The pipeline sets the size ({size}) and channels ({channels}); leave those flags out.")
    return replace(flags, resolution=size, channels=channels)


def known_classes(pipe: MMDiTPipeline, data: Dataset) -> list[str]:
    """The data's classes, all of which the pipeline must have."""
    if not data.class_names:
        raise UserError(f"The pipeline follows classes, but the data is {data.summary()}.")
    if unknown := sorted(set(data.class_names) - set(pipe.class_names)):
        raise UserError(f"The pipeline lacks the data's classes {unknown[:10]}; it has {pipe.class_names[:10]}.")
    return data.class_names
