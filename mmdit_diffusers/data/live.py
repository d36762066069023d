"""Fields that run their encoders on each batch, for a stream."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from diffusers import ModelMixin
from torch import Tensor

from ..pipeline_mmdit import MMDiTPipeline, encode_images
from .captions import text_inputs
from .fields import Batch, Choices, Field, Pixels


@dataclass(frozen=True, kw_only=True)
class LiveLatents(Pixels):
    vae: ModelMixin
    autocast: Callable[[], AbstractContextManager[object]]

    @torch.no_grad()
    def decode(self, stored: Batch, choices: Choices) -> Batch:
        pixels = super().decode(stored, choices)[self.name]
        with self.autocast():
            return {self.name: encode_images(self.vae, pixels).float()}


@dataclass(frozen=True)
class LiveCaptions(Field):
    captions: Sequence[str]  # of each sample
    pipe: MMDiTPipeline  # with its text encoders on the device

    @property
    def is_condition(self) -> bool:
        return True  # without running the encoders

    def embed(self, prompts: Sequence[str]) -> Batch:
        """A GPU wants one shape for its graphs; a CPU wants no work on padding."""
        device = self.pipe.transformer.device
        inputs = text_inputs(self.pipe, prompts, padded=device.type != "cpu")
        return {
            name: value.to(device, torch.half if value.is_floating_point() else None) for name, value in inputs.items()
        }

    def read(self, rows: Tensor) -> Batch:
        return {"rows": rows}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        assert choices.dropped is not None
        rows = stored["rows"].masked_fill(choices.dropped, -1).tolist()
        return self.embed(["" if row < 0 else self.captions[row] for row in rows])

    def null(self) -> Batch:
        return self.embed([""])
