"""Choosing a model and a recipe from the data, the device and the budget. Nothing here knows a data set's name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .. import hardware
from ..config.training import TrainFlags
from ..convert import TUTORIAL_CONFIG
from ..data.cache import Dataset
from ..errors import UserError
from .parts import Parts
from .team import Team

LOGIT_MEAN = 0.1  # of sigma: a little towards noise, where the layout of a picture is decided


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    tokens: int  # about how many patches an image is cut into
    conv_channels: int
    mlp_kernel: int = 1  # above 1, the MLPs see neighbouring patches and are a quarter narrower

    @property
    def parameters(self) -> float:
        return 36 * self.layers * self.width**2


SIZES = {
    "micro": Size(2, 64, 64, 32, 3),
    "tiny": Size(3, 96, 64, 48, 3),
    "mini": Size(6, 160, 64, 48),
    "small": Size(8, 256, 256, 64),
    "base": Size(12, 384, 256, 64),
    "large": Size(16, 640, 256, 128),
    "xl": Size(14, 1024, 1024, 128),
    "xxl": Size(18, 1280, 1024, 128),
}
AUTOMATIC = ("micro", "tiny", "mini", "small", "base", "large")
RECOMPUTE_PARAMETERS = 400e6  # from here on, gradient checkpointing is the default
WHITEN_WIDTH = 256  # beyond it, the optimizer's state for whitening would outweigh the model
WEIGHT_DECAY = 0.05  # Muon's updates never shrink, so without it activations outgrow fp16
LEAST_SAMPLES = 75_000  # that the smallest model needs to see; a larger one needs more


@dataclass
class Plan:
    """Saved with the run, so that it carries on unchanged on other hardware or with a longer budget."""

    model: dict[str, Any]  # the config of a new model; empty when there is a base
    batch_size: int  # of all processes and accumulation steps together
    learning_rate: float
    muon: bool = True
    beta2: float = 0.95
    weight_decay: float = 0.0
    anneal: bool = True
    logit_mean: float | None = None
    shift: float = 1.0
    multistep: bool = True  # sample a flow with DPMSolver, which needs about half of Euler's steps
    num_inference_steps: int = 10
    guidance_scale: float = 1.0
    whiten: bool = False
    adapt_convolutions: bool = False  # with --rank
    warmup_steps: int = 20

    def summary(self) -> str:
        model, shape = self.model, ""
        if "patch_size" in model:
            width = model["num_attention_heads"] * model["attention_head_dim"]
            shape = f"width {width}, depth {model['num_layers']}, patch {model['patch_size']}, "
        return f"{shape}batch {self.batch_size}, {'Muon' if self.muon else 'AdamW'} at {self.learning_rate:.2g}"


def choose_patch(grid: list[int], tokens: int) -> int:
    patches = (2**power for power in range(1, 13))
    return next(patch for patch in patches if math.prod(-(-side // patch) for side in grid) <= 1.6 * tokens)


def training_flops(size: Size, grid: list[int], patch: int, text_tokens: int) -> float:
    """For one image, forward and backward."""
    tokens, pixels = math.prod(-(-side // patch) for side in grid) + text_tokens, math.prod(grid) / 4
    blocks = size.layers * tokens * (12 * size.width**2 + 2 * tokens * size.width)
    return 6 * (blocks + pixels * size.conv_channels * (9 * size.conv_channels + 2 * size.width))


def samples_seen(size: Size, parts: Parts, team: Team, batch: int) -> float:
    """About how many the budget pays for."""
    flags, grid = parts.flags, parts.grid
    flops = training_flops(
        size, grid, flags.patch_size or choose_patch(grid, size.tokens), 16 if parts.text_encoder else 2
    )
    per_minute = 60 * team.size * hardware.nominal_flops(team.device, team.precision) / flops
    budgets = [
        (flags.max_train_minutes, per_minute),
        (flags.max_train_steps, batch),
        (flags.num_train_epochs, len(parts.data)),
    ]
    return min(amount * samples for amount, samples in budgets if amount)


def choose_size(parts: Parts, team: Team, batch: int) -> Size:
    """The largest that the budget can train and that the data can fill, unless it is given."""
    if parts.base:
        model = parts.base.transformer
        tokens = math.ceil(math.prod(parts.grid) / model.config.patch_size**2)
        return Size(model.config.num_layers, model.output.in_features, tokens, model.config.conv_channels)
    if parts.flags.preset in SIZES:
        return SIZES[parts.flags.preset]
    smallest, *larger = (SIZES[name] for name in AUTOMATIC)
    for size in reversed(larger):
        needed = LEAST_SAMPLES * (size.parameters / smallest.parameters) ** 0.75
        if size.parameters <= math.prod(parts.data.shape) / 2 and samples_seen(size, parts, team, batch) >= needed:
            return size
    return smallest


def images_that_fit(size: Size, parts: Parts, team: Team) -> int:
    """A power of two whose activations take, by a rough count, under half of the device's memory."""
    patch = parts.flags.patch_size or choose_patch(parts.grid, size.tokens)
    tokens = math.prod(parts.grid) / patch**2 + (parts.flags.max_sequence_length if parts.text_encoder else 2)
    recomputed = size.parameters >= RECOMPUTE_PARAMETERS or parts.flags.gradient_checkpointing
    values = tokens * size.width * (24 + size.layers if recomputed else 24 * size.layers)
    values += 3 * math.prod(parts.grid) * size.conv_channels
    room = hardware.total_memory(team.device) / 2 / (values * (4 if team.precision == "no" else 2))
    return 2 ** max(0, math.floor(math.log2(room)))


def choose_plan(parts: Parts, team: Team) -> Plan:
    plan, steps = plan_for_task(parts, team)
    if not plan.muon:
        return plan
    return replace(plan, weight_decay=WEIGHT_DECAY, warmup_steps=round(min(2000, max(20, steps / 100))))


def plan_for_task(parts: Parts, team: Team) -> tuple[Plan, float]:
    flags, data, vae, text_encoder, grid = parts.flags, parts.data, parts.vae, parts.text_encoder, parts.grid
    article, on_cpu = flags.preset in ("tutorial", "dit"), team.device.type == "cpu"
    usual = 256 if article else (64 if on_cpu else 256) // (4 if flags.objective == "vae" else 1)
    ways = team.size * flags.gradient_accumulation_steps
    each = flags.train_batch_size or math.ceil(usual / ways)
    size = choose_size(parts, team, ways * each)
    batch = ways * (flags.train_batch_size or min(each, images_that_fit(size, parts, team)))
    steps = samples_seen(size, parts, team, batch) / batch
    # Fitted to widths 64 to 128 and a few thousand steps; beyond those it errs towards a low rate.
    rate = 1.5e-2 * (64 / size.width) ** 0.8 * min(1.0, (1000 / steps) ** 0.3) * min(2.0, math.sqrt(batch / 64))
    shift = resolution_shift(grid)

    if flags.objective == "vae":
        return Plan(
            autoencoder_config(data, [16, 32, 64] if on_cpu else [64, 128, 256]), batch, flags.learning_rate or 3e-3
        ), steps
    if parts.base:
        return tuning_plan(flags, parts.base, batch, rate, grid), steps

    model: dict[str, Any] = {
        "sample_size": grid,
        "in_channels": vae.config.latent_channels if vae else data.shape[3],
        "class_names": data.class_names,
        "text_dim": text_encoder.config.hidden_size if text_encoder else None,
        "dual_stream": flags.dual_stream and flags.preset != "dit",
        "prediction_type": "epsilon" if flags.objective == "ddpm" else "flow_prediction",
        "upsample_from": small_size(flags.upsample_from, grid) if flags.upsample_from else None,
        "patch_size": flags.patch_size or (4 if article else choose_patch(grid, size.tokens)),
    }
    patches = [-(-side // model["patch_size"]) for side in grid]
    if model["patch_size"] > max(2, *grid) or max(patches) > 256:
        raise UserError(f"--patch_size must give 1 to 256 patches a side, and the model sees {grid[0]} x {grid[1]}.")
    if article:
        model |= TUTORIAL_CONFIG | {"position_table_size": patches}
        rate = flags.learning_rate or 1e-4
        recipe = Plan(model, batch, rate, muon=False, beta2=0.999, weight_decay=0.01, anneal=False)
        return replace(recipe, multistep=False, num_inference_steps=100), steps
    head_width = 64 if size.width >= 256 else 32
    model |= {
        "num_layers": size.layers,
        "num_attention_heads": size.width // head_width,
        "attention_head_dim": head_width,
        "conv_channels": size.conv_channels,
        "gaussian_head": True,
        "pixel_range": vae is None,
        "mlp_kernel_size": size.mlp_kernel,
        "mlp_ratio": 3.0 if size.mlp_kernel > 1 else 4.0,
        "qk_norm": size.layers > 4,  # deep models need it to stay stable
        "data_std": 1.0 if vae else 0.25 if flags.upsample_from else 0.5,
    }
    guided = flags.condition_dropout > 0 and bool(data.class_names or text_encoder) and not flags.upsample_from
    # The more there is to get right, the more guidance helps before it costs variety.
    guidance = (2.0 if text_encoder or data.shape[3] > 1 else 1.3) if guided else 1.0
    return Plan(
        model,
        batch,
        flags.learning_rate or rate,
        logit_mean=LOGIT_MEAN + math.log(shift),
        shift=shift,
        guidance_scale=guidance,
        whiten=size.width <= WHITEN_WIDTH,
    ), steps


def resolution_shift(grid: Sequence[int]) -> float:
    """Larger images keep more of their shape under the same noise (Esser et al. 2024, section 5.3.2)."""
    return math.sqrt(max(1.0, math.prod(grid) / 32**2))


def tuning_plan(flags: TrainFlags, base: Any, batch: int, rate: float, grid: list[int]) -> Plan:
    """`rate` is what a new model of the base's size would get."""
    stored = base.scheduler.config
    shift = stored.get("flow_shift" if hasattr(base.scheduler, "convert_model_output") else "shift", 1.0)
    shift *= resolution_shift(grid) / resolution_shift(base.transformer.trained_size)
    if flags.distill_from:
        return Plan({}, batch, flags.learning_rate or rate / 4, shift=shift, multistep=False, num_inference_steps=2)
    plan = Plan({}, batch, flags.learning_rate or (rate if flags.rank else rate / 4), shift=shift)
    defaults = {name: base.config[name] for name in ("num_inference_steps", "guidance_scale")}
    return replace(plan, logit_mean=LOGIT_MEAN + math.log(shift), adapt_convolutions=True, **defaults)


def small_size(height: int, grid: list[int]) -> list[int]:
    if height >= grid[0]:
        raise UserError(f"--upsample_from {height} must be less than the images' height, {grid[0]}.")
    return [height, max(1, round(grid[1] * height / grid[0]))]


def autoencoder_config(data: Dataset, widths: list[int]) -> dict[str, Any]:
    """Four times smaller a side."""
    return {
        "sample_size": data.shape[1:3],
        "in_channels": data.shape[3],
        "out_channels": data.shape[3],
        "latent_channels": 4 if data.shape[3] == 1 else 8,
        "block_out_channels": widths,
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "layers_per_block": 1,
        "norm_num_groups": widths[0] // 4,
        "mid_block_add_attention": False,
    }
