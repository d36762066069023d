"""Checkpoints of formats 1 and 2 stored a short plan, and took the rest of their recipe from constants in the code.

The numbers here are those constants. They describe runs that exist, so they must never be tuned.
"""

from collections.abc import Mapping

from ..storage import Json
from . import schema

LATER_FLAGS = (
    "augment",
    "model_config",
    "lr_scheduler",
    "lr_warmup_steps",
    "optimizer",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "ema_decay",
    "weighting_scheme",
    "logit_mean",
    "logit_std",
)


def recipe_from_plan(plan: Mapping[str, Json], settings: Mapping[str, Json]) -> schema.Recipe:
    distilling = settings["--distill_from given"]
    autoencoding = settings["--objective"] == "vae"
    return schema.Recipe(
        model=plan["model"],
        lora=lora(plan, settings),
        augmentation=None,
        guide=None,
        overfitting=None,
        batching=schema.Batching(
            batch_size=plan["batch_size"],
            seed=settings["--seed"],
            random_flip=settings["--random_flip"],
            condition_dropout=0.0 if distilling else settings["--condition_dropout"],
            noise_block=256,
            class_repeats={},
            held_out=schema.HeldOut(share=0.05, most=512) if settings["--validation_steps given"] else None,
        ),
        schedule=schedule(plan),
        optimization=schema.Optimization(
            adamw=schema.AdamW(beta1=0.9, beta2=plan["beta2"], eps=1e-8, weight_decay=plan["weight_decay"]),
            muon=muon(plan),
            max_grad_norm=settings["--max_grad_norm"],
            ema_power=17,
            ema_decay=None,
        ),
        sampling=schema.Sampling(
            flow_scheduler="dpm_solver" if plan["multistep"] else "euler",
            shift=plan["shift"],
            num_inference_steps=plan["num_inference_steps"],
            guidance_scale=plan["guidance_scale"],
            balanced_guidance=False,
        ),
        denoising=None if distilling or autoencoding else schema.Denoising(plan["logit_mean"], logit_std=1.0),
        distillation=schema.Distillation(teacher_steps=16) if distilling else None,
        autoencoding=schema.Autoencoding(kl_weight=1e-3) if autoencoding else None,
    )


def current_settings(settings: Mapping[str, Json]) -> dict[str, Json]:
    """With the flags that did not exist yet, as not given."""
    return {**settings, **{f"--{name}": None for name in LATER_FLAGS}}


def lora(plan: Mapping[str, Json], settings: Mapping[str, Json]) -> schema.Lora | None:
    rank = settings["--rank"]
    if not rank:
        return None
    layer_types = ["Linear", "Conv2d"] if plan.get("adapt_convolutions") else ["Linear"]
    return schema.Lora(rank, settings["--lora_alpha"] or rank, layer_types, layer_names=".*")


def schedule(plan: Mapping[str, Json]) -> schema.Schedule:
    if plan["anneal"]:
        return schema.Schedule(
            plan["learning_rate"], warmup_steps=20, warmup_share=0.1, decay_share=0.7, decay_shape="linear"
        )
    return schema.Schedule(
        plan["learning_rate"], warmup_steps=1, warmup_share=0.1, decay_share=0.0, decay_shape="linear"
    )


def muon(plan: Mapping[str, Json]) -> schema.Muon | None:
    if not plan["muon"]:
        return None
    whitening = schema.Whitening(
        memory=0.9,
        damping=0.3,
        onset_steps=200,
        most_inputs=1024,
        early_interval=10,
        late_interval=30,
        late_from_step=600,
    )
    return schema.Muon(
        momentum=0.9,
        newton_schulz_coefficients=[3.4445, -4.7750, 2.0315],
        newton_schulz_steps=5,
        update_rms=0.2,
        weight_decay=plan["weight_decay"],
        whitening=whitening if plan.get("whiten") else None,
    )
