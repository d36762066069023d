"""Fine-tuning Stable Diffusion 3. It draws well already, so the aim is to change it little, and not to sample often."""

import math
from dataclasses import replace

from ..config.training import TrainConfig
from ..errors import UserError
from ..inputs import Inputs
from . import schema

# The rates suit this width, that of the Medium models. An adapter's is that of diffusers' DreamBooth guide.
MEDIUM_WIDTH = 1536
ADAPTER_RATE = 4e-4
FULL_RATE = 1e-5
ADAMW = schema.AdamW(beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=1e-4)
ATTENTION_LAYERS = r".*attention\.(qkv|out)"


def for_sd3(recipe: schema.Recipe, config: TrainConfig, inputs: Inputs) -> schema.Recipe:
    base = inputs.base
    assert base is not None
    if config.optimization.augment:
        raise UserError("--augment needs an input that SD3 lacks; leave it out. --random_flip does work.")
    rank = config.model.rank
    narrowness = MEDIUM_WIDTH / base.transformer.output.in_features
    rate = ADAPTER_RATE * math.sqrt(narrowness) if rank else FULL_RATE * narrowness
    shift = base.scheduler.config.get("shift", 1.0)  # diffusers and ComfyUI sample with it at every size
    return replace(
        recipe,
        lora=schema.Lora(rank, config.model.lora_alpha or rank, ["Linear"], ATTENTION_LAYERS) if rank else None,
        schedule=replace(recipe.schedule, learning_rate=rate),
        optimization=replace(recipe.optimization, adamw=ADAMW, muon=None),
        sampling=schema.Sampling(
            "euler", shift, base.config.num_inference_steps, base.config.guidance_scale, balanced_guidance=False
        ),
        denoising=schema.Denoising(logit_mean=math.log(shift), logit_std=1.0),
    )


def without_watching(recipe: schema.Recipe) -> schema.Recipe:
    """The limit on passes stays. Checks along the way would cost more than the training, so only the end has one."""
    assert recipe.overfitting is not None
    return replace(recipe, overfitting=replace(recipe.overfitting, first_check=None), augmentation=None)
