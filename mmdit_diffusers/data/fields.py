"""A sample is a set of named fields. Each knows how it is stored, and what the model gets of it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .encoded import to_unit

Batch = dict[str, Tensor]  # "data", and conditions under the names of the model's arguments


@dataclass(frozen=True)
class Choices:
    """What chance has decided for each sample of a batch, (B,) each. All of a sample's fields follow it."""

    dropped: Tensor | None  # whose conditions are replaced by the null ones
    mirrored: Tensor | None


@dataclass(frozen=True)
class Field:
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
    images: Tensor  # uint8 (N, H, W, C)

    def read(self, rows: Tensor) -> Batch:
        return {"images": self.images.index_select(0, rows)}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        images = to_unit(stored["images"]).mul_(2).sub_(1)  # (B, C, H, W)
        if choices.mirrored is not None:
            images = torch.where(choices.mirrored.view(-1, 1, 1, 1), images.flip(3), images)
        return {"data": images}


@dataclass(frozen=True)
class Latents(Field):
    views: Tensor  # (N, 1 or 2, C, h, w); the second is of the mirrored image

    def read(self, rows: Tensor) -> Batch:
        return {"views": self.views.index_select(0, rows)}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        views = stored["views"].float()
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


@dataclass(frozen=True)
class Captions(Field):
    ids: Tensor  # (N,), each sample's caption
    tokens: Tensor  # (all tokens, width): the captions end to end, the empty one last
    starts: Tensor  # (captions + 1,)
    padded_length: int | None  # a GPU wants one shape for its graphs; a CPU wants no work on padding

    @property
    def null_id(self) -> int:
        return len(self.starts) - 2

    def gather(self, ids: Tensor, length: int | None) -> Batch:
        starts = self.starts[ids, None]
        ends = self.starts[ids + 1, None]
        length = length or int((ends - starts).max())
        places = starts + torch.arange(length, device=starts.device)  # (B, length)
        return {
            "encoder_hidden_states": self.tokens[torch.minimum(places, ends - 1)],
            "encoder_attention_mask": places < ends,
        }

    def read(self, rows: Tensor) -> Batch:
        """With the empty caption as one more row, for `decode` to choose."""
        return self.gather(F.pad(self.ids[rows], (0, 1), value=self.null_id), self.padded_length)

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        assert choices.dropped is not None
        count = len(choices.dropped)
        rows = torch.arange(count, device=choices.dropped.device).masked_fill(choices.dropped, count)
        length = self.padded_length or int(stored["encoder_attention_mask"][rows].sum(1).max())
        return {name: value[rows, :length] for name, value in stored.items()}

    def null(self) -> Batch:
        return self.gather(self.ids.new_full((1,), self.null_id), length=None)
