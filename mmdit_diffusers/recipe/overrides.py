"""What the user's own values change in a recipe, so that a published one can be followed."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import torch

from ..config.training import OptimizationConfig
from ..errors import UserError
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..storage import Json
from . import schema

Part = TypeVar("Part", schema.AdamW, schema.Muon, schema.Denoising)

ADAMW_RATE_SHARE = 0.1  # of Muon's; its steps are not evened out over directions, so it is less stable
# The keys that the data and other flags decide.
DECIDED_KEYS = (
    "sample_size",
    "in_channels",
    "class_names",
    "text_dim",
    "pooled_dim",
    "prediction_type",
    "upsample_from",
    "jump_embedding",
    "attributes",
    "control",
)


def with_architecture(model: dict[str, Json], given: Mapping[str, Json]) -> dict[str, Json]:
    """A new model's config, with the keys of --model_config."""
    if not given:
        return model
    for key in DECIDED_KEYS:
        decided = model.get(key)
        value = given.get(key)
        if key == "sample_size" and isinstance(value, int):
            value = [value, value]
        if value and value != decided:
            raise UserError(
                f"--model_config sets `{key}` to {value}, but the data and flags make it {decided}; drop it."
            )
    model = model | {key: value for key, value in given.items() if key not in DECIDED_KEYS}
    if "gaussian_head" not in given and not (model.get("conv_channels") and model.get("data_std")):
        model["gaussian_head"] = False
    try:
        with torch.device("meta"):
            MMDiTTransformer2DModel(**model)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"--model_config describes no possible model: {error}") from error
    return model


def with_given_values(recipe: schema.Recipe, asked: OptimizationConfig) -> schema.Recipe:
    optimization = given_optimization(recipe.optimization, asked)
    schedule = given_schedule(recipe.schedule, asked)
    if asked.learning_rate:
        schedule = replace(schedule, learning_rate=asked.learning_rate)
    elif recipe.optimization.muon and not optimization.muon:
        schedule = replace(schedule, learning_rate=schedule.learning_rate * ADAMW_RATE_SHARE)
    denoising = recipe.denoising and given_noise_levels(recipe.denoising, asked)
    return replace(recipe, optimization=optimization, schedule=schedule, denoising=denoising)


def with_those_set(part: Part, **values: float | None) -> Part:
    changes: dict[str, Json] = {name: value for name, value in values.items() if value is not None}
    return replace(part, **changes)


def given_optimization(usual: schema.Optimization, asked: OptimizationConfig) -> schema.Optimization:
    if asked.optimizer == "muon" and not usual.muon:
        raise UserError("This kind of run trains with AdamW; leave --optimizer out.")
    adamw = with_those_set(usual.adamw, beta1=asked.adam_beta1, beta2=asked.adam_beta2, weight_decay=asked.weight_decay)
    muon = None
    if usual.muon and asked.optimizer != "adamw":
        muon = with_those_set(usual.muon, weight_decay=asked.weight_decay)
    return replace(usual, adamw=adamw, muon=muon, ema_decay=asked.ema_decay)


def given_schedule(schedule: schema.Schedule, asked: OptimizationConfig) -> schema.Schedule:
    if asked.lr_scheduler == "linear" or asked.lr_scheduler == "cosine":
        schedule = replace(schedule, decay_share=1.0, decay_shape=asked.lr_scheduler)
    elif asked.lr_scheduler:
        schedule = replace(schedule, decay_share=0.0)
    if asked.lr_scheduler == "constant":
        return replace(schedule, warmup_steps=1)
    if asked.lr_warmup_steps is not None:
        return replace(schedule, warmup_steps=max(1, asked.lr_warmup_steps), warmup_share=1.0)
    return schedule


def given_noise_levels(usual: schema.Denoising, asked: OptimizationConfig) -> schema.Denoising:
    if asked.weighting_scheme == "uniform":
        return replace(usual, logit_mean=None)
    if asked.sets_noise_levels and usual.logit_mean is None:
        usual = replace(usual, logit_mean=0.0)
    return with_those_set(usual, logit_mean=asked.logit_mean, logit_std=asked.logit_std)
