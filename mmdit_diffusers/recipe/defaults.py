"""The recipe of a new run. These numbers may be tuned freely: a run that has begun keeps its own."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..config.training import TrainConfig
from ..convert import TUTORIAL_CONFIG
from ..data.attributes import describe_attributes
from ..data.encoded import to_signed
from ..errors import UserError
from ..hardware import Machine
from ..inputs import Inputs
from ..modeling_mmdit import MOST_PATCHES_A_SIDE
from ..pipeline_mmdit import latent_channels, vae_factor
from ..storage import Json
from . import schema
from .layouts import count_layouts
from .overrides import with_architecture, with_given_values
from .presets import ARTICLE_PRESETS, autoencoder_config
from .sd3 import for_sd3, without_watching
from .sizing import Plan, Planner
from .small_sets import against_memorising, with_augmentation

LOGIT_MEAN = 0.1  # of sigma: a little towards noise, where the layout of a picture is decided
# A cramped model keeps to the middle noise levels, where shapes form.
CRAMPED_LOGIT_MEAN = -0.1
CRAMPED_LOGIT_STD = 0.75
WEIGHT_DECAY = 0.1  # Muon's updates never shrink, so without it the activations outgrow fp16
WHITEN_WIDTH = 256  # beyond it, the optimizer's state for whitening would outweigh the model
EMA_POWER = 17  # the average spans about the last twentieth of the run, however long

WHITENING = schema.Whitening(
    memory=0.9,
    damping=0.3,
    onset_steps=200,  # before then, the strongest directions are what there is to learn
    most_inputs=1024,  # the state grows with their square, and a refresh with their cube
    early_interval=10,
    late_interval=30,  # the inputs change ever more slowly
    late_from_step=600,
)
MUON = schema.Muon(
    momentum=0.9,  # the usual 0.95 lags too far behind in runs of a few thousand steps
    newton_schulz_coefficients=[3.4445, -4.7750, 2.0315],  # Jordan et al. 2024
    newton_schulz_steps=5,
    update_rms=0.2,  # that of AdamW (Liu et al. 2025), so that one rate serves both
    weight_decay=WEIGHT_DECAY,
    whitening=None,
)
ADAMW = schema.AdamW(beta1=0.9, beta2=0.95, eps=1e-8, weight_decay=WEIGHT_DECAY)
# A guide that is too weak steers samples to flat, harsh colours.
GUIDE = schema.Guide(share=0.2, least_steps=200, most_share=0.3)
CONTROL_VALUES = 2**24  # that a control picture's mean and spread are measured on


def choose_recipe(config: TrainConfig, inputs: Inputs, machine: Machine) -> schema.Recipe:
    planner = Planner(config, inputs, machine)
    plan = planner.plan()
    recipe = common_recipe(config, plan)
    if config.model.objective == "vae":
        recipe = for_autoencoding(recipe, inputs, machine)
    elif config.model.distill_from:
        recipe = for_distillation(recipe, inputs)
    elif inputs.is_sd3:
        recipe = for_sd3(recipe, config, inputs)
    elif inputs.base:
        recipe = for_fine_tuning(recipe, config, inputs)
    elif config.model.preset in ARTICLE_PRESETS:
        recipe = for_article(recipe, config, inputs)
    else:
        recipe = for_new_model(recipe, planner, plan)
    if planner.could_memorise:
        recipe = against_memorising(recipe, planner, plan)
    if planner.could_memorise and inputs.is_sd3:
        recipe = without_watching(recipe)
    if config.optimization.augment is not None:
        recipe = with_augmentation(recipe, inputs.data, config.optimization.augment)
    return with_given_values(recipe, config.optimization)


def with_learning_rate(recipe: schema.Recipe, learning_rate: float) -> schema.Recipe:
    return replace(recipe, schedule=replace(recipe.schedule, learning_rate=learning_rate))


def peak_learning_rate(plan: Plan) -> float:
    """Fitted to widths 64 to 128 and a few thousand steps; beyond those it errs towards a low rate."""
    for_width = (64 / plan.size.width) ** 0.8
    for_length = min(1.0, (1000 / plan.steps) ** 0.3)
    for_batch = min(2.0, math.sqrt(plan.batch_size / 64))
    return 1.5e-2 * for_width * for_length * for_batch


def common_recipe(config: TrainConfig, plan: Plan) -> schema.Recipe:
    """What all kinds of run start from."""
    asked = config.optimization
    return schema.Recipe(
        model={},
        lora=None,
        augmentation=None,
        guide=None,
        overfitting=None,
        batching=schema.Batching(
            batch_size=plan.batch_size,
            seed=asked.seed,
            random_flip=asked.random_flip,
            condition_dropout=asked.condition_dropout,
            noise_block=256,
            class_repeats={},
            held_out=schema.HeldOut(share=0.05, most=512) if config.output.validation_steps else None,
        ),
        schedule=schema.Schedule(
            learning_rate=peak_learning_rate(plan),
            warmup_steps=round(min(2000, max(20, plan.steps / 100))),
            warmup_share=0.1,
            decay_share=0.7,
            decay_shape="linear",
        ),
        optimization=schema.Optimization(ADAMW, MUON, asked.max_grad_norm, EMA_POWER, ema_decay=None),
        sampling=schema.Sampling(
            "second_order_euler", shift=1.0, num_inference_steps=10, guidance_scale=1.0, balanced_guidance=False
        ),
        denoising=None,
        distillation=None,
        autoencoding=None,
    )


def for_new_model(recipe: schema.Recipe, planner: Planner, plan: Plan) -> schema.Recipe:
    config = planner.config
    inputs = planner.inputs
    model = transformer_config(config, inputs, plan.patch_size) | plan.size.config()
    model["pixel_range"] = inputs.vae is None
    model["data_std"] = data_std(config, inputs)
    shift = resolution_shift(inputs.model_size)
    denoising = schema.Denoising(LOGIT_MEAN + math.log(shift), logit_std=1.0)
    if planner.is_cramped(plan.size):
        model["num_layouts"] = count_layouts(inputs.data)
        shift = math.sqrt(shift)  # it gains more from detail than from the highest noise
        denoising = schema.Denoising(CRAMPED_LOGIT_MEAN + math.log(shift), CRAMPED_LOGIT_STD)
    model = with_architecture(model, inputs.architecture)
    whitening = WHITENING if plan.size.width <= WHITEN_WIDTH else None
    is_guided = can_be_guided(config, inputs)
    sampling = replace(recipe.sampling, shift=shift)
    if is_guided:
        sampling = with_guidance(sampling, planner, has_layouts=bool(model.get("num_layouts")))
    return replace(
        recipe,
        model=model,
        guide=GUIDE if is_guided else None,
        optimization=replace(recipe.optimization, muon=replace(MUON, whitening=whitening)),
        sampling=sampling,
        denoising=denoising,
    )


def for_article(recipe: schema.Recipe, config: TrainConfig, inputs: Inputs) -> schema.Recipe:
    """The MMDiT article's model, with its own recipe."""
    patch_size = config.model.patch_size or inputs.architecture.get("patch_size", 4)
    model = transformer_config(config, inputs, patch_size) | TUTORIAL_CONFIG
    model["position_table_size"] = [math.ceil(side / patch_size) for side in inputs.model_size]
    return replace(
        recipe,
        model=with_architecture(model, inputs.architecture),
        schedule=replace(recipe.schedule, learning_rate=1e-4, warmup_steps=1, decay_share=0.0),
        optimization=replace(recipe.optimization, adamw=replace(ADAMW, beta2=0.999, weight_decay=0.01), muon=None),
        sampling=replace(recipe.sampling, flow_scheduler="euler", num_inference_steps=100),
        denoising=schema.Denoising(logit_mean=None, logit_std=1.0),
    )


def for_fine_tuning(recipe: schema.Recipe, config: TrainConfig, inputs: Inputs) -> schema.Recipe:
    assert inputs.base is not None
    shift = base_shift(inputs)
    sampling = replace(
        recipe.sampling,
        shift=shift,
        num_inference_steps=inputs.base.config.num_inference_steps,
        guidance_scale=inputs.base.config.guidance_scale,
        balanced_guidance=inputs.base.config.balanced_guidance,
    )
    recipe = replace(recipe, sampling=sampling, denoising=schema.Denoising(LOGIT_MEAN + math.log(shift), logit_std=1.0))
    rank = config.model.rank
    if not rank:
        recipe = replace(recipe, guide=GUIDE if inputs.base.guide else None)
        return with_learning_rate(recipe, recipe.schedule.learning_rate / 4)
    return replace(
        recipe,
        lora=schema.Lora(rank, config.model.lora_alpha or rank, layer_types=["Linear", "Conv2d"], layer_names=".*"),
        # AdamW has only the label table, where the base's rows must stay as they are.
        optimization=replace(recipe.optimization, adamw=replace(ADAMW, weight_decay=0.0)),
    )


def for_distillation(recipe: schema.Recipe, inputs: Inputs) -> schema.Recipe:
    return replace(
        with_learning_rate(recipe, recipe.schedule.learning_rate / 4),
        batching=replace(recipe.batching, condition_dropout=0.0),
        sampling=schema.Sampling(
            "euler", base_shift(inputs), num_inference_steps=2, guidance_scale=1.0, balanced_guidance=False
        ),
        distillation=schema.Distillation(teacher_steps=16),
    )


def for_autoencoding(recipe: schema.Recipe, inputs: Inputs, machine: Machine) -> schema.Recipe:
    _, height, width, channels = inputs.data.shape
    return replace(
        with_learning_rate(recipe, 3e-3),
        model=autoencoder_config([height, width], channels, on_cpu=machine.device_type == "cpu"),
        # Enough to keep the latents smooth and bounded, too little to blur the pictures.
        autoencoding=schema.Autoencoding(kl_weight=1e-3),
    )


def transformer_config(config: TrainConfig, inputs: Inputs, patch_size: int) -> dict[str, Json]:
    """The keys that follow from the data and the flags, whatever the model's size."""
    asked = config.model
    height, width = inputs.model_size
    longest = max(height, width)
    if patch_size > max(2, longest) or longest > MOST_PATCHES_A_SIDE * patch_size:
        raise UserError(
            f"--patch_size must give 1 to {MOST_PATCHES_A_SIDE} patches a side, and the model sees {height} x {width}."
        )
    return {
        "sample_size": [height, width],
        "in_channels": latent_channels(inputs.vae) if inputs.vae else inputs.data.shape[3],
        "class_names": inputs.data.class_names,
        "text_dim": inputs.text_encoder.config.hidden_size if inputs.text_encoder else None,
        "dual_stream": asked.dual_stream and asked.preset != "dit",
        "prediction_type": "epsilon" if asked.objective == "ddpm" else "flow_prediction",
        "upsample_from": small_size(asked.upsample_from, height, width) if asked.upsample_from else None,
        "attributes": describe_attributes(inputs.data) or None,
        "control": describe_control(inputs),
        "patch_size": patch_size,
    }


def describe_control(inputs: Inputs) -> dict[str, Json] | None:
    control = inputs.data.control
    if control is None:
        return None
    count = min(len(control), math.ceil(CONTROL_VALUES / math.prod(control.shape[1:])))
    std, mean = torch.std_mean(to_signed(control, np.linspace(0, len(control) - 1, count).astype(int)), dim=(0, 2, 3))
    return {"mean": mean.tolist(), "std": torch.where(std > 0, std, 1).tolist(), "factor": vae_factor(inputs.vae)}


def small_size(small_height: int, height: int, width: int) -> list[int]:
    if small_height >= height:
        raise UserError(f"--upsample_from {small_height} must be less than the images' height, {height}.")
    return [small_height, max(1, round(width * small_height / height))]


def data_std(config: TrainConfig, inputs: Inputs) -> float:
    if inputs.vae:
        return 1.0
    if config.model.upsample_from:  # it models only what the enlarged picture lacks
        return 0.25
    return 0.5


def can_be_guided(config: TrainConfig, inputs: Inputs) -> bool:
    """The guide is given no condition, which it must have met in training."""
    is_conditional = inputs.data.class_names or inputs.text_encoder or inputs.data.attribute_kinds
    return not config.model.upsample_from and bool(config.optimization.condition_dropout or not is_conditional)


def with_guidance(sampling: schema.Sampling, planner: Planner, has_layouts: bool) -> schema.Sampling:
    """The more there is to get right, the more guidance helps before it costs variety."""
    data = planner.inputs.data
    if data.pixel_format.get("dtype") and data.shape[3] not in (1, 3):  # guidance would distort measurements
        return sampling
    if data.shape[3] == 1 and not planner.inputs.text_encoder:
        return replace(sampling, guidance_scale=1.3)
    if has_layouts:  # the guide lacks them, and so is weaker than usual
        return replace(sampling, guidance_scale=1.7)
    if planner.draws_rich_pictures:
        return replace(sampling, guidance_scale=2.2, balanced_guidance=True)
    return replace(sampling, guidance_scale=2.0)


def resolution_shift(size: Sequence[int]) -> float:
    """Larger images keep more of their shape under the same noise (Esser et al. 2024, section 5.3.2)."""
    return math.sqrt(max(1.0, math.prod(size) / 32**2))


def base_shift(inputs: Inputs) -> float:
    """The base's own shift, carried over to the size of the new data."""
    assert inputs.base is not None
    scheduler = inputs.base.scheduler
    is_multistep = hasattr(scheduler, "convert_model_output")
    shift = scheduler.config.get("flow_shift" if is_multistep else "shift", 1.0)
    return shift * (resolution_shift(inputs.model_size) / resolution_shift(inputs.base.transformer.trained_size))
