"""Writing a LoRA adapter's file."""

from collections.abc import Sequence
from pathlib import Path

from diffusers import ModelMixin

from ..errors import require
from ..pipeline_mmdit import ADAPTER, Copies, MMDiTLoraMixin, model_fingerprint


def save_adapter(
    model: ModelMixin,
    folder: Path,
    known_classes: Sequence[str],
    base_model: str | None,
    copies: Copies | None = None,
) -> None:
    """`model` has the adapter attached and not merged, so the base's weights lie unchanged beneath it.

    `base_model` is the base's Hub id, and `copies` the merged model's figure, which goes wherever the file is fused.
    """
    state = require("peft", "lora").get_peft_model_state_dict(model, save_embedding_layers=False)
    weights = {f"transformer.{name}": value for name, value in state.items()}
    for index, name in enumerate(model.config.class_names or []):
        if index >= len(known_classes):
            weights[MMDiTLoraMixin.CLASS_PREFIX + name] = model.label_embedding.weight[index]
    config = model.peft_config["default"]
    metadata = {
        "transformer.r": config.r,
        "transformer.lora_alpha": config.lora_alpha,
        "transformer.target_modules": sorted(config.target_modules),
        "base_model": base_model,
        "base_weights": model_fingerprint(model),
        "copies": copies,
    }
    MMDiTLoraMixin.write_lora_layers(
        weights,
        str(folder),
        is_main_process=True,
        weight_name=ADAPTER,
        save_function=None,
        safe_serialization=True,
        lora_adapter_metadata=metadata,
    )
