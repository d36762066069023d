"""Writing a LoRA adapter: beside the pipeline that has it merged in, or, for SD3, alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from diffusers import ModelMixin
from torch import Tensor

from ..errors import UserError, require
from ..pipeline_mmdit import (
    ADAPTER,
    ADAPTER_RECORD,
    INDEX,
    Copies,
    Json,
    MMDiTLoraMixin,
    model_fingerprint,
    read_record,
)
from ..sd3.adapters import PREFIX, adapter_to_sd3
from ..storage import write_json

BASE_LOCATION = "base.json"  # it may hold a local path, and so is never shared


@dataclass(frozen=True)
class BaseModel:
    source: str  # a path or a Hub id
    public_name: str | None
    is_stock: bool  # whether diffusers' own SD3 pipeline can load it
    fingerprint: list[str]


def adapter_weights(model: ModelMixin) -> dict[str, Tensor]:
    state = require("peft", "lora").get_peft_model_state_dict(model, save_embedding_layers=False)
    return {f"{PREFIX}{name}": value for name, value in state.items()}


def write_adapter(folder: Path, weights: dict[str, Tensor], rank: int, alpha: int, facts: Json) -> None:
    layers = {key.removeprefix(PREFIX).partition(".lora_")[0] for key in weights if key.startswith(PREFIX)}
    settings = {f"{PREFIX}r": rank, f"{PREFIX}lora_alpha": alpha, f"{PREFIX}target_modules": sorted(layers)}
    MMDiTLoraMixin.write_lora_layers(
        weights,
        str(folder),
        is_main_process=True,
        weight_name=ADAPTER,
        save_function=None,
        safe_serialization=True,
        lora_adapter_metadata=settings | facts,
    )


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
    weights = adapter_weights(model)
    for index, name in enumerate(model.config.class_names or []):
        if index >= len(known_classes):
            weights[MMDiTLoraMixin.CLASS_PREFIX + name] = model.label_embedding.weight[index]
    config = model.peft_config["default"]
    facts = {"base_model": base_model, "base_weights": model_fingerprint(model), "copies": copies}
    write_adapter(folder, weights, config.r, config.lora_alpha, facts)


def save_adapter_alone(model: ModelMixin, folder: Path, base: BaseModel, record: Json) -> None:
    """In the format of diffusers' SD3, so that its tools take the folder or its repo as it is."""
    config = model.peft_config["default"]
    weights = adapter_to_sd3(adapter_weights(model), config.lora_alpha / config.r, model.config)
    facts = {"base_model": base.public_name, "base_weights": base.fingerprint, "copies": record.get("copies")}
    write_adapter(folder, weights, config.r, config.r, facts)
    write_json(folder / BASE_LOCATION, {"source": base.source})
    training = record | {"base_model": base.public_name}
    write_json(folder / ADAPTER_RECORD, {"rank": config.r, "base_is_stock": base.is_stock, "training": training})


def is_adapter_alone(folder: Path) -> bool:
    return (folder / ADAPTER_RECORD).is_file() and not (folder / INDEX).is_file()


def adapter_base(folder: Path, named: str) -> str:
    """Where the base of an adapter that is alone can be had: where its run found it, or else on the Hub."""
    try:
        public_name = read_record(folder / ADAPTER_RECORD)["training"]["base_model"]
        source = read_record(folder / BASE_LOCATION)["source"] if (folder / BASE_LOCATION).is_file() else None
    except (KeyError, TypeError) as error:
        raise UserError(f"The records in {named} are damaged: {error!r}") from error
    if source and (Path(source).exists() or not Path(source).is_absolute()):
        return source
    if public_name:
        return public_name
    raise UserError(
        f"{named} holds only an adapter, and its base{f', {source},' if source else ''} is not on this machine."
        f" Name the base as the pipeline, and add --lora {named} (in Python, call `load_lora_weights`)."
    )
