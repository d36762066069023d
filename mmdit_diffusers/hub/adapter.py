"""Writing a LoRA adapter's file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import require
from ..pipeline_mmdit import MMDiTLoraMixin
from .card import ADAPTER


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
