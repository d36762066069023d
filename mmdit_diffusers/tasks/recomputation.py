"""Gradient checkpointing."""

import functools

from diffusers import ModelMixin
from torch.utils.checkpoint import checkpoint


def recompute_activations(model: ModelMixin) -> None:
    # Nothing in the blocks is random, and reading the generator's state cannot be part of a CUDA graph.
    model.enable_gradient_checkpointing(functools.partial(checkpoint, use_reentrant=False, preserve_rng_state=False))
