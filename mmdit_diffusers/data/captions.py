"""Captions as a field: their embeddings are computed once, and kept beside the image cache."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..pipeline_mmdit import MMDiTPipeline
from ..storage import digest_values
from .cache import Dataset
from .encoded import as_tensor, digest_model, fill
from .fields import Batch, Choices, Field

CAPTIONS_AT_ONCE = 64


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


def cached_text(data: Dataset, pipe: MMDiTPipeline) -> tuple[np.ndarray, np.ndarray, int]:
    """All distinct captions' tokens end to end, where each starts, and how many were cut.

    The empty caption, which guidance needs, comes last.
    """
    captions, limit = [*(data.captions or []), ""], pipe.config.max_sequence_length
    groups = [captions[start : start + CAPTIONS_AT_ONCE] for start in range(0, len(captions), CAPTIONS_AT_ONCE)]
    lengths = np.array([length for group in groups for length in pipe.count_tokens(group)])
    starts = np.concatenate([[0], lengths.clip(max=limit).cumsum()])

    def compute(index: int) -> Tensor:
        embeds, mask = pipe.encode_prompt(groups[index])
        return embeds[mask]

    key = digest_values(digest_model(pipe.text_encoder), pipe.tokenizer.get_vocab(), limit)
    ends = [*starts[CAPTIONS_AT_ONCE:-1:CAPTIONS_AT_ONCE].tolist(), int(starts[-1])]
    shape = (ends[-1], pipe.transformer.config.text_dim)
    return fill(data.folder / f"text-{key}.f16", shape, ends, compute, "captions"), starts, int((lengths > limit).sum())


def encode_captions(data: Dataset, pipe: MMDiTPipeline, say: Callable[[str], None]) -> Captions:
    tokens, starts, cut = cached_text(data, pipe)
    if cut:
        say(f"{cut:,} captions were cut to {pipe.config.max_sequence_length} tokens (--max_sequence_length).")
    padded_length = None if pipe.device.type == "cpu" else int(np.diff(starts).max())
    return Captions(torch.from_numpy(data.conditions), as_tensor(tokens), torch.from_numpy(starts), padded_length)
