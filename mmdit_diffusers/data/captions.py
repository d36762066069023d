"""Captions as a field: their embeddings are computed once, and kept beside the image cache."""

from collections.abc import Callable, Sequence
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
SD3_CAPTIONS_AT_ONCE = 8  # each has some 300 tokens, padding included
CALLS_A_GROUP = 8  # of the encoders, that one process takes on at a time


@dataclass(frozen=True)
class Captions(Field):
    ids: Tensor  # (N,), each sample's caption
    tokens: Tensor  # (all tokens, width): the captions end to end, the empty one last
    starts: Tensor  # (captions + 1,)
    padded_length: int | None  # a GPU wants one shape for its graphs; a CPU wants no work on padding

    @property
    def is_condition(self) -> bool:
        return True  # without reading the empty caption's length back from the device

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


@dataclass(frozen=True)
class PooledCaptions(Field):
    """SD3's. All have one length, with no mask, and a pooled vector."""

    ids: Tensor  # (N,), each sample's caption
    embeddings: Tensor  # (captions, values): the tokens and then the pooled vector. The empty caption comes last
    width: int
    pooled_width: int

    @property
    def is_condition(self) -> bool:
        return True  # without reading the empty caption's length back from the device

    @property
    def null_id(self) -> int:
        return len(self.embeddings) - 1

    def unpacked(self, embeddings: Tensor) -> Batch:
        return {
            "encoder_hidden_states": embeddings[:, : -self.pooled_width].unflatten(1, (-1, self.width)),
            "pooled_projections": embeddings[:, -self.pooled_width :],
        }

    def read(self, rows: Tensor) -> Batch:
        """With the empty caption as one more row, for `decode` to choose."""
        return {"embeddings": self.embeddings[F.pad(self.ids[rows], (0, 1), value=self.null_id)]}

    def decode(self, stored: Batch, choices: Choices) -> Batch:
        assert choices.dropped is not None
        embeddings = stored["embeddings"]
        return self.unpacked(torch.where(choices.dropped[:, None], embeddings[-1:], embeddings[:-1]))

    def null(self) -> Batch:
        return self.unpacked(self.embeddings[-1:])


@torch.no_grad()
def text_inputs(pipe: MMDiTPipeline, prompts: Sequence[str], padded: bool = False) -> Batch:
    """The model's arguments for these prompts. With `padded`, their shapes are always the same."""
    inputs = pipe.embed_prompts(prompts)
    mask = inputs.pop("encoder_attention_mask")
    if pipe.is_sd3:  # its mask hides nothing, and the fastest attention kernels take none
        return inputs
    missing = pipe.token_limit - mask.shape[1] if padded else 0
    return {
        "encoder_hidden_states": F.pad(inputs["encoder_hidden_states"], (0, 0, 0, missing)),
        "encoder_attention_mask": F.pad(mask, (0, missing)),
    }


def all_captions(data: Dataset) -> list[str]:
    """Each distinct one. The empty one, which guidance needs, comes last."""
    return [*(data.captions or []), ""]


def token_lengths(captions: list[str], pipe: MMDiTPipeline) -> np.ndarray:
    groups = (captions[start : start + CAPTIONS_AT_ONCE] for start in range(0, len(captions), CAPTIONS_AT_ONCE))
    return np.array([length for group in groups for length in pipe.count_tokens(group)])


def cached_embeddings(
    data: Dataset,
    pipe: MMDiTPipeline,
    shapes: Sequence[Sequence[int]],
    at_once: int,
    rows_of: Callable[[Batch], Tensor],
    say: Callable[[str], None],
) -> np.ndarray:
    """`shapes` are those of each caption's rows, which `rows_of` takes from the model's arguments."""
    captions = all_captions(data)
    encoders = [digest_model(encoder) for encoder in pipe.text_encoders]
    vocabularies = [tokenizer.get_vocab() for tokenizer in pipe.tokenizers]
    key = digest_values(*encoders, *vocabularies, pipe.config.max_sequence_length, pipe.transformer.config.text_dim)

    def compute(items: list[int]) -> Tensor:
        prompts = [captions[index] for index in items]
        batches = (text_inputs(pipe, prompts[start : start + at_once]) for start in range(0, len(items), at_once))
        return torch.cat(list(map(rows_of, batches)))

    keys = list(map(digest_values, captions))
    return fill(data.encoded_folder / f"text-{key}", keys, shapes, CALLS_A_GROUP * at_once, compute, "captions", say)


def cached_text(
    data: Dataset, pipe: MMDiTPipeline, say: Callable[[str], None] = print
) -> tuple[np.ndarray, np.ndarray, int]:
    """All distinct captions' tokens end to end, where each starts, and how many were cut."""
    lengths = token_lengths(all_captions(data), pipe)
    kept = lengths.clip(max=pipe.token_limit)
    shapes = [(length, pipe.transformer.config.text_dim) for length in kept.tolist()]

    def rows_of(inputs: Batch) -> Tensor:
        return inputs["encoder_hidden_states"][inputs["encoder_attention_mask"]]

    tokens = cached_embeddings(data, pipe, shapes, CAPTIONS_AT_ONCE, rows_of, say)
    return tokens, np.concatenate([[0], kept.cumsum()]), int((lengths > pipe.token_limit).sum())


def cached_pooled_text(data: Dataset, pipe: MMDiTPipeline, say: Callable[[str], None]) -> tuple[np.ndarray, int]:
    """The `embeddings` of `PooledCaptions`, and how many captions were cut."""
    captions = all_captions(data)
    config = pipe.transformer.config
    tokens = pipe.tokenizer.model_max_length + pipe.config.max_sequence_length
    shapes = [(1, tokens * config.text_dim + config.pooled_dim)] * len(captions)

    def rows_of(inputs: Batch) -> Tensor:
        return torch.cat([inputs["encoder_hidden_states"].flatten(1), inputs["pooled_projections"]], dim=1)

    embeddings = cached_embeddings(data, pipe, shapes, SD3_CAPTIONS_AT_ONCE, rows_of, say)
    return embeddings, int((token_lengths(captions, pipe) > pipe.token_limit).sum())


def encode_captions(data: Dataset, pipe: MMDiTPipeline, say: Callable[[str], None]) -> Field:
    ids = torch.from_numpy(data.conditions)
    if pipe.is_sd3:
        embeddings, cut = cached_pooled_text(data, pipe, say)
        if cut:
            say(f"{cut:,} captions were cut to the base's {pipe.token_limit} tokens.")
        config = pipe.transformer.config
        return PooledCaptions(ids, as_tensor(embeddings), config.text_dim, config.pooled_dim)
    tokens, starts, cut = cached_text(data, pipe, say)
    if cut:
        say(f"{cut:,} captions were cut to {pipe.token_limit} tokens (--max_sequence_length).")
    padded_length = None if pipe.device.type == "cpu" else int(np.diff(starts).max())
    return Captions(ids, as_tensor(tokens), torch.from_numpy(starts), padded_length)
