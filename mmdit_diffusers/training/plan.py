"""Choosing a model and a recipe from the data, the device and the budget. Nothing here knows a data set's name."""

import math
from dataclasses import dataclass
from typing import Any

from .. import hardware
from ..data.cache import Dataset
from ..errors import UserError
from ..flags import TrainFlags
from ..hub.convert import TUTORIAL_CONFIG
from ..pipeline_mmdit import vae_factor
from .team import Team

AUTOENCODER_MULTIPLE = 4


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    tokens: int  # about how many patches an image is cut into
    conv_channels: int

    @property
    def parameters(self) -> float:
        return 36 * self.layers * self.width**2


SIZES = {
    "micro": Size(2, 64, 64, 32),
    "tiny": Size(3, 96, 64, 32),
    "mini": Size(6, 160, 64, 48),
    "small": Size(8, 256, 256, 64),
    "base": Size(12, 384, 256, 64),
    "large": Size(16, 640, 256, 128),
    "xl": Size(14, 1024, 1024, 128),
    "xxl": Size(18, 1280, 1024, 128),
}
AUTOMATIC = ("micro", "tiny", "mini", "small", "base", "large")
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
    num_inference_steps: int = 16
    guidance_scale: float = 1.0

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


def choose_plan(flags: TrainFlags, data: Dataset, vae: Any, text_encoder: Any, base: Any, team: Team) -> Plan:
    grid = [side // vae_factor(vae) for side in data.shape[1:3]]
    ways = team.size * flags.gradient_accumulation_steps
    given_batch = flags.train_batch_size and flags.train_batch_size * ways
    usual_batch = 64 if team.device.type == "cpu" else 256

    def samples_seen(size: Size) -> float:
        flops = training_flops(
            size, grid, flags.patch_size or choose_patch(grid, size.tokens), 16 if text_encoder else 2
        )
        return min(
            (flags.max_train_minutes or math.inf)
            * 60
            * team.size
            * hardware.nominal_flops(team.device, team.precision)
            / flops,
            (flags.max_train_steps or math.inf) * (given_batch or usual_batch),
            (flags.num_train_epochs or math.inf) * len(data),
        )

    def affordable(size: Size) -> bool:
        enough_data = size.parameters <= math.prod(data.shape) / 2  # a larger model would only memorise
        return (
            enough_data and samples_seen(size) >= LEAST_SAMPLES * (size.parameters / SIZES["micro"].parameters) ** 0.75
        )

    automatic = [SIZES[name] for name in AUTOMATIC if affordable(SIZES[name])] or [SIZES["micro"]]
    size = SIZES.get(flags.preset or "", automatic[-1])
    if base:
        size = Size(base.transformer.config.num_layers, base.transformer.output.in_features, 64, 0)
    article = flags.preset in ("tutorial", "dit")
    batch = given_batch or ways * math.ceil((256 if article else usual_batch) / ways)
    steps = samples_seen(size) / batch
    rate = 1.6e-2 * (64 / size.width) ** 0.8 * min(1.0, (1000 / steps) ** 0.3) * min(2.0, math.sqrt(batch / 64))
    # Larger images keep more of their shape under the same noise (Esser et al. 2024, section 5.3.2).
    shift = math.sqrt(max(1.0, math.prod(grid) / 32**2))

    if flags.objective == "vae":
        widths = [16, 32, 64] if team.device.type == "cpu" else [64, 128, 256]
        model = autoencoder_config(data, widths)
        return Plan(model, given_batch or ways * math.ceil(usual_batch / 4 / ways), flags.learning_rate or rate / 4)
    if base:
        shift = (
            base.scheduler.config.get("shift", 1.0)
            * shift
            / math.sqrt(max(1.0, math.prod(base.transformer.trained_size) / 32**2))
        )
        plan = Plan(
            {},
            batch,
            flags.learning_rate or rate / (1 if flags.rank else 8 if flags.distill_from else 4),
            logit_mean=0.3 + math.log(shift),
            shift=shift,
        )
        plan.num_inference_steps = 2 if flags.distill_from else base.config.num_inference_steps
        plan.guidance_scale = 1.0 if flags.distill_from else base.config.guidance_scale
        return plan

    model = {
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
        return Plan(
            model, batch, rate, muon=False, beta2=0.999, weight_decay=0.01, anneal=False, num_inference_steps=100
        )
    head_width = 64 if size.width >= 256 else 32
    model |= {
        "num_layers": size.layers,
        "num_attention_heads": size.width // head_width,
        "attention_head_dim": head_width,
        "conv_channels": size.conv_channels,
        "qk_norm": size.layers > 4,  # deep models need it to stay stable
        "data_std": 1.0 if vae else 0.25 if flags.upsample_from else 0.5,
    }
    guided = flags.condition_dropout > 0 and bool(data.class_names or text_encoder) and not flags.upsample_from
    guidance = (2.0 if text_encoder else 1.3) if guided else 1.0
    return Plan(
        model,
        batch,
        flags.learning_rate or rate,
        logit_mean=0.3 + math.log(shift),
        shift=shift,
        guidance_scale=guidance,
    )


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
