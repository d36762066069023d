"""Training a LoRA adapter: attaching it, and merging it."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ..errors import require


def attach(model: Any, rank: int, alpha: int | None, known_classes: Sequence[str], convolutions: bool) -> None:
    """Freeze the model; only the adapter and the rows of new classes will learn."""
    peft = require("peft", "lora")
    targets = [
        name
        for name, layer in model.named_modules()  # peft cannot merge an adapter into a depthwise convolution
        if isinstance(layer, nn.Linear) or (convolutions and isinstance(layer, nn.Conv2d) and layer.groups == 1)
    ]
    model.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=rank, lora_alpha=alpha or rank, target_modules=targets))
    if new := len(model.config.class_names or []) - len(known_classes):
        rows = slice(len(known_classes), len(known_classes) + new)

        def only_new_rows(gradient: torch.Tensor) -> torch.Tensor:
            kept = torch.zeros_like(gradient)
            kept[rows] = gradient[rows]
            return kept

        model.label_embedding.weight.requires_grad_().register_hook(only_new_rows)


def merged(model: Any) -> nn.Module:
    model = copy.deepcopy(model)
    model.fuse_lora()
    model.unload_lora()
    return model
