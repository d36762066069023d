"""LoRA weights under the names of diffusers' SD3, which ComfyUI reads too, and under ours."""

import math
import re
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from ..storage import Json
from .layout import Config, Layer, State, idle_layers, layers

PREFIX = "transformer."


class Factors(NamedTuple):
    """What is added to a weight is `up @ down`."""

    down: Tensor  # (rank, inputs, ...)
    up: Tensor  # (outputs, rank, ...)

    def named(self, layer: str) -> State:
        return {f"{PREFIX}{layer}.lora_A.weight": self.down, f"{PREFIX}{layer}.lora_B.weight": self.up}


def take_factors(state: State, layer: str) -> Factors | None:
    """Remove a layer's weights from `state`, if both are there."""
    keys = [f"{PREFIX}{layer}.lora_{letter}.weight" for letter in "AB"]
    if not all(key in state for key in keys):
        return None
    return Factors(*(state.pop(key) for key in keys))


def adapter_to_sd3(ours: State, scale: float, config: Config) -> State:
    """The scale goes into the weights, because ComfyUI does not read it from the metadata."""
    left = dict(ours)
    theirs: State = {}
    for layer in layers(config):
        if factors := take_factors(left, layer.ours):
            for name, up in layer.split(scale * factors.up).items():
                theirs |= Factors(factors.down.clone(), up).named(name)
    assert not left, f"SD3 has no place for {sorted(left)}"
    return theirs


def has_sd3_names(state: State) -> bool:
    """Those of diffusers, or of the other trainers, whose formats are then refused by name."""
    return any(re.search(r"transformer_blocks|joint_blocks|^text_encoder", key) for key in state)


def stored_scale(layer: str, rank: int, metadata: dict[str, Json]) -> float:
    """As peft computes it from the settings that diffusers stores. Without them it is 1."""
    alpha = metadata.get(f"{PREFIX}lora_alpha", rank)
    for pattern, own_alpha in (metadata.get(f"{PREFIX}alpha_pattern") or {}).items():
        if f".{layer}".endswith("." + pattern.removeprefix("^").replace("\\", "")):
            alpha = own_alpha
            break
    return alpha / (math.sqrt(rank) if metadata.get(f"{PREFIX}use_rslora") else rank)


def joined(layer: Layer, parts: list[Factors | None]) -> Factors:
    """One adapter for our layer, from those of the layers that are stacked in it. Their ranks add up."""
    given = [part for part in parts if part]
    if len(given) == len(parts) and all(torch.equal(part.down, given[0].down) for part in given):
        return Factors(given[0].down, layer.joined([part.up for part in given]))
    nothing = given[0].up[:, :0]
    up = torch.block_diag(*(part.up if part else nothing for part in parts))
    return Factors(torch.cat([part.down for part in given]), up)


def adapter_from_sd3(theirs: State, metadata: dict[str, Json], config: Config) -> State:
    """With a scale of 1."""
    left = dict(theirs)

    def scaled(name: str) -> Factors | None:
        factors = take_factors(left, name)
        return factors and Factors(factors.down, factors.up * stored_scale(name, len(factors.down), metadata))

    ours: State = {}
    for layer in layers(config):
        parts = [scaled(name) for name in layer.theirs]
        if any(parts):
            ours |= joined(layer, parts).named(layer.ours)
    for name in idle_layers(config):
        take_factors(left, name)
    if left:
        raise UserError(
            f"This is no plain LoRA for this model in diffusers' format: {len(left)} of its weights have no place,"
            f" such as {min(left)}."
        )
    return ours
