"""Opening a pipeline, and data that suits it, for the commands that use one."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

import torch
from diffusers.utils import logging

from .. import hardware
from ..config.data import DataConfig
from ..data.cache import Dataset
from ..errors import UserError
from ..pipeline import MMDiTPipeline
from .flags import PipelineFlags

Flags = TypeVar("Flags", bound=DataConfig)


def open_pipeline(source: str, device: str | torch.device | None) -> MMDiTPipeline:
    logging.disable_progress_bar()
    hardware.keep_freed_memory()
    try:
        device = torch.empty(0, device=device or torch.accelerator.current_accelerator(check_available=True)).device
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"--device {device} cannot be used: {error}") from error
    pipe = MMDiTPipeline.from_pretrained(source).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def mixed_precision(pipe: MMDiTPipeline, flags: PipelineFlags) -> AbstractContextManager[object]:
    return hardware.autocast(pipe.device, hardware.choose_precision(pipe.device, flags.mixed_precision))


def framed_for(pipe: MMDiTPipeline, flags: Flags) -> Flags:
    channels, *size = pipe.image_shape
    if (
        flags.resolution[:1] not in ([], size[:1])
        or flags.resolution[-1:] not in ([], size[1:])
        or flags.channels not in (None, channels)
    ):
        raise UserError(f"The pipeline sets the size ({size}) and channels ({channels}); leave those flags out.")
    return replace(flags, resolution=size, channels=channels)


def known_classes(pipe: MMDiTPipeline, data: Dataset) -> list[str]:
    """The data's classes, all of which the pipeline must have."""
    if not data.class_names:
        raise UserError(f"The pipeline follows classes, but the data is {data.summary()}.")
    if unknown := sorted(set(data.class_names) - set(pipe.class_names)):
        raise UserError(f"The pipeline lacks the data's classes {unknown[:10]}; it has {pipe.class_names[:10]}.")
    return data.class_names
