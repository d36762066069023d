"""A sample is a set of named fields. Each knows how it is stored, and what the model gets of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from ..pipeline_mmdit import PLAIN_PIXELS, PixelFormat
from .cache import Dataset
from .draws import Draws
from .encoded import as_tensor, to_unit

Batch = dict[str, Tensor]  # "data", and conditions under the names of the model's arguments


@dataclass(frozen=True)
class Choices:
    """What chance has decided for each sample of a batch, (B,) each. All of a sample's fields follow it."""

    dropped: Tensor | None  # whose conditions are replaced by the null ones
    mirrored: Tensor | None
    draws: Draws | None = None  # for a field with choices of its own
    size: Sequence[int] | None = None  # in pixels, of the whole batch's bucket


@dataclass(frozen=True)
class Field:
    @property
    def is_condition(self) -> bool:
        """One that is sometimes dropped."""
        return bool(self.null())

    def read(self, rows: Tensor) -> Batch:
        """These samples as they are stored. It may run in another thread, on the host."""
        raise NotImplementedError

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        """From what `read` gave, now on the device, to the model's inputs."""
        raise NotImplementedError

    def null(self) -> Batch:
        """A condition's value for one sample that has none. Guidance steers away from it."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> Self:
        return replace(self, **{name: value.to(device) for name, value in self.tensors().items()})


@dataclass(frozen=True)
class Pixels(Field):
    images: Tensor  # (N, H, W, C), as the cache stores them
    pixel_format: PixelFormat = PLAIN_PIXELS
    name: str = "data"  # in the batch

    @classmethod
    def of(cls, data: Dataset, name: str = "data") -> Self:
        return cls(as_tensor(data.slots), PixelFormat(**data.pixel_format), name)

    def read(self, rows: Tensor) -> Batch:
        return {"images": self.images.index_select(0, rows)}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        pixels = stored["images"]
        if choices.size:
            pixels = pixels[:, : math.prod(choices.size), 0].unflatten(1, choices.size)
        images = to_unit(pixels)  # (B, C, H, W)
        # Without alpha the conversion can be done in place, which spares two copies.
        images = self.pixel_format.to_signed(images) if self.pixel_format.alpha else images.mul_(2).sub_(1)
        if choices.mirrored is not None:
            images = torch.where(choices.mirrored.view(-1, 1, 1, 1), images.flip(3), images)
        return {self.name: images}


@dataclass(frozen=True)
class Latents(Field):
    views: Tensor  # (N, 1 or 2, C, h, w); the second is of the mirrored image
    factor: int = 1  # from latents to pixels

    def read(self, rows: Tensor) -> Batch:
        return {"views": self.views.index_select(0, rows)}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        views = stored["views"].float()
        if choices.size:
            size = [side // self.factor for side in choices.size]
            views = views[..., : math.prod(size), 0].unflatten(3, size).contiguous()
        if choices.mirrored is None:
            return {"data": views[:, 0]}
        return {"data": torch.where(choices.mirrored.view(-1, 1, 1, 1), views[:, 1], views[:, 0])}


@dataclass(frozen=True)
class Labels(Field):
    ids: Tensor  # (N,)
    null_id: int

    def read(self, rows: Tensor) -> Batch:
        return {"ids": self.ids[rows]}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        assert choices.dropped is not None
        return {"class_labels": stored["ids"].masked_fill(choices.dropped, self.null_id)}

    def null(self) -> Batch:
        return {"class_labels": self.ids.new_full((1,), self.null_id)}
