"""Training a LoRA adapter: attaching it, and saving it both alone and merged."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import require
from ..hub.card import ADAPTER
from ..pipeline_mmdit import MMDiTLoraMixin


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


def save_adapter(model: Any, folder: Path, known_classes: Sequence[str], base_model: str | None) -> None:
    state = require("peft", "lora").get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {f"transformer.{name}": value for name, value in state.items()}
    for index, name in enumerate(model.config.class_names or []):
        if index >= len(known_classes):
            weights[MMDiTLoraMixin.CLASS_PREFIX + name] = model.label_embedding.weight[index]
    config = model.peft_config["default"]
    settings = {"r": config.r, "lora_alpha": config.lora_alpha, "target_modules": sorted(config.target_modules)}
    metadata = {f"transformer.{key}": value for key, value in settings.items()} | {"base_model": base_model}
    MMDiTLoraMixin.write_lora_layers(weights, str(folder), True, ADAPTER, None, True, metadata)


def merged(model: Any) -> nn.Module:
    model = copy.deepcopy(model)
    model.fuse_lora()
    model.unload_lora()
    return model
