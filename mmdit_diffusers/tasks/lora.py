"""Training a LoRA adapter: attaching it, and merging it."""

import copy
import re

import torch
from diffusers.loaders import PeftAdapterMixin
from torch import Tensor, nn

from ..errors import require
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..recipe.schema import Lora


def attach(model: MMDiTTransformer2DModel, lora: Lora, known_classes: int) -> None:
    """Freeze the model; only the adapter and the rows of new classes will learn."""
    peft = require("peft", "lora")
    layer_types = tuple(getattr(nn, name) for name in lora.layer_types)
    targets = [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, layer_types) and re.fullmatch(lora.layer_names, name)
        if getattr(layer, "groups", 1) == 1  # peft cannot merge a depthwise one
    ]
    model.requires_grad_(False)
    model.add_adapter(peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets))

    classes = len(model.config.class_names or [])
    if model.label_embedding is None or classes == known_classes:
        return

    def only_new_rows(layer: nn.Module, arguments: tuple[Tensor], rows: Tensor) -> Tensor:
        [labels] = arguments
        is_new = (labels >= known_classes) & (labels < classes)
        return torch.where(is_new[:, None], rows, rows.detach())

    model.label_embedding.weight.requires_grad_()
    model.label_embedding.register_forward_hook(only_new_rows)  # sharding would lose a hook on the weight itself


def is_attached(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def merged(model: PeftAdapterMixin) -> nn.Module:
    model = copy.deepcopy(model)
    model.fuse_lora()
    model.unload_lora()
    return model
