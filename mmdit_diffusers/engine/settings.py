"""What makes a run the same run. Paths, hardware and the budget do not."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path

from ..config.training import OptimizationConfig, TrainConfig
from ..data.encoded import digest_model
from ..errors import UserError
from ..inputs import Inputs
from ..storage import Json

MODEL_FLAGS = ("objective", "preset", "dual_stream", "patch_size", "upsample_from", "rank", "lora_alpha")
BATCH_FLAGS = ("train_batch_size", "gradient_accumulation_steps")  # only their product must stay the same
OPTIMIZATION_FLAGS = [flag.name for flag in fields(OptimizationConfig) if flag.name not in BATCH_FLAGS]


def describe_settings(config: TrainConfig, inputs: Inputs) -> dict[str, Json]:
    """The keys are stored, and shown to the user."""
    models = {
        "base model": inputs.base.transformer if inputs.base else None,
        "--vae": inputs.vae,
        "--text_encoder": inputs.text_encoder,
    }
    return {
        **{f"--{name}": getattr(config.model, name) for name in MODEL_FLAGS},
        **{f"--{name}": getattr(config.optimization, name) for name in OPTIMIZATION_FLAGS},
        "--model_config": inputs.architecture or None,
        "--max_sequence_length": inputs.max_sequence_length,
        "base model has T5": bool(inputs.base and inputs.base.text_encoder_3),
        "--distill_from given": bool(config.model.distill_from),
        "--validation_steps given": bool(config.output.validation_steps),  # which can hold samples out
        "data (count, resolution, channels)": inputs.data.shape,
        "data (content)": inputs.data.digest,
        **{f"{name} (weights)": digest_model(model) if model else None for name, model in models.items()},
    }


def differences(saved: Mapping[str, Json], given: Mapping[str, Json]) -> list[str]:
    changed = [key for key in saved if saved[key] != given.get(key)]
    return [f"  {key}: {shown(saved[key])} then, {shown(given.get(key))} now" for key in changed]


def check_same(saved: Mapping[str, Json], given: Mapping[str, Json], where: Path) -> None:
    changed = differences(saved, given)
    if not changed:
        return
    lines = [f"{where} holds a run with other settings or data:", *changed]
    lines.append("Nothing was changed. Use the same settings and data to carry it on, or another --output_dir.")
    if saved.get("--objective") != "vae" and not saved.get("--distill_from given"):
        lines.append(f"To start that new run from these weights, add --pretrained_model_name_or_path {where}")
    raise UserError("\n".join(lines))


def shown(value: Json) -> str:
    return "not set" if value is None else str(value)
