"""The MMDiT sampling pipeline.

This file is copied into every saved pipeline, so it imports nothing from its package, and only public names from
its libraries. In order: schedulers, latents, text, pictures, attributes, the sampling loop, stored weights, copies,
LoRA, and the pipeline.
"""

import contextlib
import copy
import hashlib
import inspect
import itertools
import json
import math
import numbers
import operator
import os
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NotRequired, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline, ImagePipelineOutput, ModelMixin, SchedulerMixin
from diffusers.image_processor import PipelineImageInput, VaeImageProcessor
from diffusers.loaders.lora_base import LoraBaseMixin
from diffusers.utils import logging
from diffusers.utils.torch_utils import randn_tensor
from huggingface_hub import HfApi, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError
from PIL import Image, ImageOps
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

FORMAT_VERSION = 2
OUTPUT_TYPES = ("pil", "np", "pt", "latent")
MOST_STEPS = 1000
COARSEST_BLOCKS = 4  # along a picture, in the coarsest octave but one
MOST_GUIDANCE = 100
VAE_SLICE_PIXELS = 2**17
UPSAMPLER_NOISE = 0.1
MOST_COPIES = 0.02  # the share of a model's samples that may be copies of training images

TRANSFORMERS = ("transformer", "guide")  # the components that are an MMDiT
TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")  # only SD3 has more than the first
TOKENIZERS = ("tokenizer", "tokenizer_2", "tokenizer_3")
MODELS = (*TRANSFORMERS, "vae", *TEXT_ENCODERS)

INDEX = "model_index.json"
ADAPTER = "pytorch_lora_weights.safetensors"
ADAPTER_RECORD = "adapter.json"  # takes the place of the index where an adapter is saved alone
CARD = "README.md"
SAMPLES = "samples.png"
LOSS_PLOT = "loss.png"
RESULTS = "evaluation.json"
COPIES_METRIC = "Copies of training images"

Json = dict[str, Any]
Conditioning = dict[str, Tensor]  # keyed by the transformer's argument names
ModelCall = Callable[..., Tensor]  # of the transformer's arguments, by name
Generators = torch.Generator | list[torch.Generator] | None
Labels = int | str | Sequence[int | str] | Tensor | np.ndarray
AttributeValues = Mapping[str, Any]  # by name: a number, a category, a list of tags, or None
StepCallback = Callable[["MMDiTPipeline", int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None]

logger = logging.get_logger("diffusers.mmdit")

# Threads may share a pipeline. These are the parts that change themselves when they are used.
SCHEDULER_LOCK = threading.Lock()
TOKENIZER_LOCK = threading.Lock()
VAE_LOCK = threading.Lock()


class PipelineError(ValueError):
    """An argument or a file that the pipeline cannot take."""


class NotFiniteError(PipelineError, FloatingPointError):
    """Sampling overflowed."""


# Schedulers

FLOW_SCHEDULERS = ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "UniPCMultistep", "DPMSolverMultistep")
DDPM_SCHEDULERS = ("DDPM", "DDIM", "UniPCMultistep", "DPMSolverMultistep")
DISTILLED_SCHEDULERS = ("FlowMatchEulerDiscrete",)

# What a scheduler must agree on with the model. A plain `from_config` gets several of these wrong, silently.
FLOW_SETTINGS = {
    "num_train_timesteps": 1000,
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "predict_x0": True,
    "final_sigmas_type": "zero",
    "shift_terminal": None,
    "use_karras_sigmas": False,
    "use_exponential_sigmas": False,
    "use_beta_sigmas": False,
    "use_lu_lambdas": False,
    "use_dynamic_shifting": False,
    "invert_sigmas": False,
}
DDPM_SETTINGS = {
    "num_train_timesteps": 1000,
    "prediction_type": "epsilon",
    "use_flow_sigmas": False,
    "beta_schedule": "linear",
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
    "timestep_spacing": "trailing",  # the default, "leading", would not start from pure noise
}


def check_scheduler(scheduler: SchedulerMixin, model: Json) -> None:
    allowed: tuple[str, ...]
    if model["jump_embedding"]:
        kind, allowed = "distilled", DISTILLED_SCHEDULERS
    elif model["prediction_type"] == "flow_prediction":
        kind, allowed = "flow", FLOW_SCHEDULERS
    else:
        kind, allowed = "DDPM", DDPM_SCHEDULERS
    name = type(scheduler).__name__
    if name.removesuffix("Scheduler") not in allowed:
        choices = ", ".join(f"{choice}Scheduler" for choice in allowed)
        raise PipelineError(f"{name} cannot sample this {kind} model; use one of: {choices}.")


def matched_scheduler(scheduler: SchedulerMixin, model: Json, in_pixels: bool) -> SchedulerMixin:
    """The scheduler, set to the noise process that the transformer with the config `model` was trained on."""
    check_scheduler(scheduler, model)
    config = scheduler.config
    accepted = inspect.signature(type(scheduler).__init__).parameters
    is_flow = model["prediction_type"] == "flow_prediction"
    wanted = dict(FLOW_SETTINGS if is_flow else DDPM_SETTINGS)
    if not in_pixels:
        wanted |= {"clip_sample": False, "thresholding": False}
    if not config.get("algorithm_type", "+").endswith("+"):
        wanted["algorithm_type"] = "dpmsolver++"
    # Schedulers have two names for the shift, so `from_config` leaves it at its default when it crosses over.
    for own_name, other_name in (("flow_shift", "shift"), ("shift", "flow_shift")):
        was_left_out = config.get(own_name) == 1 and own_name in config.get("_use_default_values", ())
        if is_flow and was_left_out:
            wanted[own_name] = config.get(other_name, 1.0)
    changes = {key: value for key, value in wanted.items() if key in accepted and config[key] != value}
    if not changes:
        return scheduler
    return type(scheduler).from_config(config, **changes)


def set_timesteps(scheduler: SchedulerMixin, steps: int, device: torch.device) -> None:
    # The flow-match schedulers' own grid wastes its last step on sigma 0.001, and shifts that end twice.
    sigmas = np.linspace(1, 1 / steps, steps)
    name = type(scheduler).__name__
    if name == "FlowMatchEulerDiscreteScheduler":
        scheduler.set_timesteps(sigmas=sigmas, device=device)
        return
    if name == "FlowMatchHeunDiscreteScheduler":  # takes no sigmas, but spaces its own between these two
        scheduler.sigma_max = sigmas[0]
        scheduler.sigma_min = sigmas[-1]
    scheduler.set_timesteps(steps, device=device)


def add_noise(data: Tensor, noise: Tensor, levels: tuple[Tensor, Tensor]) -> Tensor:
    """Mix by the transformer's `noise_levels`."""
    data_level, noise_level = levels
    return torch.addcmul(data_level * data, noise_level, noise)


# Latents


def vae_factor(vae: ModelMixin | None) -> int:
    """How many pixels make one side of a latent."""
    if vae is None:
        return 1
    return getattr(vae, "spatial_compression_ratio", None) or 2 ** (len(vae.config.block_out_channels) - 1)


def vae_channels(vae: ModelMixin) -> int:
    """Those of the pictures that it takes."""
    return vae.config.input_channels if takes_frames(vae) else vae.config.in_channels


def latent_channels(vae: ModelMixin) -> int:
    return vae.config.z_dim if takes_frames(vae) else vae.config.latent_channels


def takes_frames(vae: ModelMixin) -> bool:
    """Qwen-Image's is one for videos, to which a picture is a single frame."""
    return "z_dim" in vae.config


def latent_statistics(vae: ModelMixin, like: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and scale that give the VAE's latents unit variance. Both broadcast to `like`, (B, C, h, w)."""
    config = vae.config
    if "batch_norm_eps" in config:  # FLUX.2's has them for each channel and each place in a patch
        statistics = torch.stack([vae.bn.running_mean, vae.bn.running_var]).to(like)
        height, width = like.shape[2:]
        rows, columns = config.patch_size
        tiled = statistics.view(2, -1, rows, columns).tile(math.ceil(height / rows), math.ceil(width / columns))
        mean, variance = tiled[..., :height, :width]
        return mean, (variance + config.batch_norm_eps).rsqrt()
    shift = like.new_tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0)
    scale = config.get("scaling_factor", 1.0) / like.new_tensor(config.get("latents_std") or 1.0)
    return shift.view(-1, 1, 1), scale.view(-1, 1, 1)


@contextlib.contextmanager
def running(vae: ModelMixin, device: torch.device) -> Iterator[None]:
    """Many VAEs overflow in fp16 and give black images; they say so with `force_upcast`."""
    overflows = vae.config.get("force_upcast", False)
    with contextlib.ExitStack() as stack:
        if overflows or takes_frames(vae):  # the latter keeps earlier frames' features on itself
            stack.enter_context(VAE_LOCK)
        if overflows and torch.get_autocast_dtype(device.type) == torch.float16:
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if overflows and vae.dtype == torch.float16:
            stack.callback(vae.half)
            vae.float()
        yield


def through(vae: ModelMixin, half: Callable[..., Any], values: Tensor) -> Tensor:
    """Apply the VAE's `encode` or `decode` to (B, C, H, W). Of a posterior, the mean is taken."""
    if takes_frames(vae):
        values = values[:, :, None]
    result = half(values.to(vae.dtype), return_dict=False)[0]
    if not isinstance(result, Tensor):
        result = result.mode()
    return result[:, :, 0].float() if takes_frames(vae) else result.float()


def encode_images(vae: ModelMixin | None, images: Tensor) -> Tensor:
    """From pixels (B, C, H, W) in [-1, 1] to what the transformer models."""
    if vae is None:
        return images
    parts = images.split(max(1, VAE_SLICE_PIXELS // images[0, 0].numel()))
    with running(vae, images.device):
        latents = torch.cat([through(vae, vae.encode, part) for part in parts])
    shift, scale = latent_statistics(vae, latents)
    return (latents - shift) * scale


def decode_latents(vae: ModelMixin | None, latents: Tensor) -> Tensor:
    """From what the transformer models to pixels (B, C, H, W) in about [-1, 1]."""
    if vae is None:
        return latents
    shift, scale = latent_statistics(vae, latents)
    pixels_each = latents[0, 0].numel() * vae_factor(vae) ** 2
    parts = (latents / scale + shift).split(max(1, VAE_SLICE_PIXELS // pixels_each))
    with running(vae, latents.device):
        return torch.cat([through(vae, vae.decode, part) for part in parts])


# Text


def tokenize(tokenizer: Any, prompts: list[str], limit: int, device: torch.device, padding: bool | str = True) -> Any:
    with TOKENIZER_LOCK:
        tokens = tokenizer(
            prompts,
            padding=padding,
            padding_side="right",
            truncation=True,
            max_length=limit,
            return_attention_mask=True,
            return_tensors="pt",
        )
    return tokens.to(device)


def token_counts(tokenizer: Any, prompts: Sequence[str]) -> list[int]:
    with TOKENIZER_LOCK:
        return [len(ids) for ids in tokenizer(list(prompts), verbose=False).input_ids]


def embed_with_one(encoder: Any, tokenizer: Any, prompts: list[str], limit: int, device: torch.device) -> Conditioning:
    """A prompt's tokens come out the same whatever else is in the batch."""
    # Some language models' tokenizers add no token of their own, and so would give none for the empty prompt.
    counts = token_counts(tokenizer, prompts)
    prompts = [prompt if count else tokenizer.pad_token for prompt, count in zip(prompts, counts, strict=True)]
    tokens = tokenize(tokenizer, prompts, limit, device)
    ids = tokens.input_ids
    if encoder.config.model_type.startswith("siglip"):  # it was trained to attend to padding, of its full length
        full = F.pad(ids, (0, encoder.config.max_position_embeddings - ids.shape[1]), value=tokenizer.pad_token_id)
        embeds = encoder(input_ids=full)[0][:, : ids.shape[1]]
    else:
        embeds = encoder(input_ids=ids, attention_mask=tokens.attention_mask)[0]
    return {"encoder_hidden_states": embeds, "encoder_attention_mask": tokens.attention_mask.bool()}


def embed_as_sd3(
    encoders: Sequence[Any], tokenizers: Sequence[Any], prompts: list[str], limit: int, width: int, device: torch.device
) -> Conditioning:
    """Two CLIPs' tokens side by side, and then `limit` of T5's, or zeros (Esser et al. 2024, appendix B.2).

    SD3 was trained to attend to all the padding.
    """

    def padded_ids(index: int, length: int) -> Tensor:
        return tokenize(tokenizers[index], prompts, length, device, padding="max_length").input_ids

    length = tokenizers[0].model_max_length
    clips = [encoders[index](padded_ids(index, length), output_hidden_states=True) for index in (0, 1)]
    embeds = torch.cat([clip.hidden_states[-2] for clip in clips], dim=2)  # (B, length, both widths)
    embeds = F.pad(embeds, (0, width - embeds.shape[2]))
    if len(encoders) > 2:
        embeds = torch.cat([embeds, encoders[2](padded_ids(2, limit))[0]], dim=1)
    else:
        embeds = F.pad(embeds, (0, 0, 0, limit))
    return {
        "encoder_hidden_states": embeds,
        "encoder_attention_mask": torch.ones(embeds.shape[:2], dtype=torch.bool, device=embeds.device),
        "pooled_projections": torch.cat([clip.text_embeds for clip in clips], dim=1),
    }


# Pictures


@dataclass(frozen=True)
class PixelFormat:
    """What the channels of a model's pictures mean. The default is 8-bit grey or RGB."""

    alpha: bool = False  # whether the last channel is opacity
    dtype: str | None = None  # of deep or multi-band data, whose values
    black: Sequence[float] = (0,)  # from these, one for each band,
    white: Sequence[float] = (255,)  # to these, are 0 to 1 here

    def to_signed(self, images: Tensor) -> Tensor:
        """From (B, C, H, W) in [0, 1] to [-1, 1]. Colour fades with opacity, so what cannot be seen is not learnt."""
        signed = images * 2 - 1
        if not self.alpha:
            return signed
        return torch.cat([signed[:, :-1] * images[:, -1:], signed[:, -1:]], dim=1)

    def from_signed(self, signed: Tensor) -> Tensor:
        images = (signed / 2 + 0.5).clamp(0, 1)
        if not self.alpha:
            return images
        opacity = images[:, -1:]
        colour = (signed[:, :-1] / opacity.clamp(min=1e-3) / 2 + 0.5).clamp(0, 1)
        return torch.cat([colour * (opacity >= 0.5 / 255), opacity], dim=1)

    def to_units(self, images: np.ndarray) -> np.ndarray:
        """From (..., C) in [0, 1] to the values and the dtype of the training data."""
        values = self.black + images * np.subtract(self.white, self.black)
        dtype = np.dtype(self.dtype or "uint8")
        if dtype.kind != "f":
            values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return values.astype(dtype)

    def from_units(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `to_units`."""
        check_numbers(values)
        return ((values.astype(np.float64) - self.black) / np.subtract(self.white, self.black)).clip(0, 1).astype("f4")


PLAIN_PIXELS = PixelFormat()


def shrink(images: Tensor, size: Sequence[int]) -> Tensor:
    """The small pictures from which an upsampler should restore `images`."""
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def upsampler_input(small: Tensor, noise: Tensor) -> Tensor:
    """An upsampler's `control`, from small pictures in [-1, 1]. The noise hides the flaws of generated ones."""
    return small + UPSAMPLER_NOISE * noise


def to_pil(images: Tensor, pixel_format: PixelFormat = PLAIN_PIXELS) -> list[Image.Image]:
    """From (B, C, H, W) in [0, 1]. Of measured bands, the first three are shown as RGB, or of two the first."""
    if pixel_format.dtype and not pixel_format.alpha:
        images = images[:, : 3 if images.shape[1] >= 3 else 1]
    if images.shape[1] > 4:
        raise PipelineError(f'{images.shape[1]} channels are no picture: give the pipeline a vae, or ask for "latent".')
    pixels = (images * 255).round().byte().permute(0, 2, 3, 1).squeeze(3)  # (B, H, W, C), or (B, H, W) if grey
    return [Image.fromarray(image) for image in pixels.cpu().numpy()]


def is_deep(picture: Image.Image) -> bool:
    """Whether it has more than 8 bits, which Pillow's `convert` would clip to white."""
    return picture.mode[0] in "IF"


def check_numbers(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise PipelineError("The picture has pixels that are not numbers.")


def value_range(values: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, leaving out a few hot or dead pixels that lie far from the rest."""
    ordered = np.sort(values, axis=None).astype(np.float64)
    suspects = min(6 + ordered.size // 2000, ordered.size // 16)
    inner_low = ordered[suspects]
    inner_high = ordered[-1 - suspects]
    margin = (inner_high - inner_low) / 4
    ordinary = ordered[(ordered >= inner_low - margin) & (ordered <= inner_high + margin)]
    if ordinary[0] == ordinary[-1]:
        ordinary = ordered
    return float(ordinary[0]), float(ordinary[-1])


def black_and_white(values: np.ndarray) -> tuple[float, float]:
    """What they are in a deep picture, which does not say. These are the trainer's rules, for a set of one."""
    low, high = value_range(values)
    if values.dtype.kind != "f":
        if low < 0 or high > 65535:
            return min(low, 0), high
        bits = int(high).bit_length()
        if bits <= 1:
            return 0, 1
        return 0, 65535 if bits >= 15 else 2 ** max(bits, 8) - 1
    for white, least_peak, greatest_peak in ((1, 1 / 8, 1.1), (255, 32, 280), (65535, 2**14, 72_000)):
        if low >= -0.1 * white and least_peak <= high <= greatest_peak:
            return 0, white
    if -1.1 <= low <= -1 / 8 and high <= 1.1:
        return -1, 1
    if 0 <= low <= high / 2 or low == high > 0:
        return 0, high
    return low, high


def deep_values(stored: np.ndarray) -> np.ndarray:
    """In [0, 1]."""
    check_numbers(stored)
    black, white = black_and_white(stored)
    span = (white - black) or 1
    return ((stored.astype(np.float32) - black) / span).clip(0, 1)


def picture_values(picture: Image.Image, channels: int, pixel_format: PixelFormat) -> np.ndarray:
    """(H, W) or (H, W, C), upright, and on white unless the model has transparency."""
    picture = ImageOps.exif_transpose(picture)
    if is_deep(picture) and pixel_format.dtype:
        return pixel_format.from_units(np.asarray(picture)[..., None])
    if is_deep(picture):
        stored = np.asarray(picture)
        values = deep_values(stored)
        if "transparency" in picture.info:
            values[stored == picture.info["transparency"]] = 1
        return values
    if pixel_format.alpha:
        return np.array(picture.convert("RGBA"))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.array(picture.convert("L" if channels == 1 else "RGB"))


def as_batch(image: object) -> Tensor:
    """An array with its channels last, or a tensor with them first, as (B, C, H, W)."""
    if not isinstance(image, np.ndarray | Tensor):
        raise PipelineError(f"An image must be a PIL image, an array or a tensor, not {type(image).__name__}.")
    if not 2 <= image.ndim <= 4 or 0 in image.shape:
        raise PipelineError(f"An image needs 2 to 4 axes, none of them empty; this has shape {tuple(image.shape)}.")
    if isinstance(image, np.ndarray):
        image = torch.tensor(np.ascontiguousarray(image))
        if image.ndim > 2:
            image = image.movedim(-1, -3)
    return image[(None,) * (4 - image.ndim)]


def in_unit_range(values: np.ndarray, channels: int, pixel_format: PixelFormat) -> np.ndarray:
    if values.ndim == 2:
        values = values[..., None]
    if values.shape[-1:] != (channels,):
        raise PipelineError(f"An image needs {channels} bands on its last axis; this has shape {values.shape}.")
    return pixel_format.from_units(values)


def as_list(given: PipelineImageInput) -> list[PipelineImageInput]:
    if not isinstance(given, list | tuple):
        return [given]
    if not given:
        raise PipelineError("The list of images is empty.")
    return list(given)


def read_images(
    given: PipelineImageInput,
    channels: int,
    size: Sequence[int] | None = None,
    pixel_format: PixelFormat = PLAIN_PIXELS,
) -> Tensor:
    """PIL images, or arrays or tensors in [0, 1], as (B, C, H, W) in [0, 1]. Integer arrays are in the data's units."""
    batches = []
    for item in as_list(given):
        if isinstance(item, Image.Image):
            item = picture_values(item, channels, pixel_format)
        elif pixel_format.dtype and isinstance(item, np.ndarray) and item.dtype.kind in "iu":
            item = in_unit_range(item, channels, pixel_format)
        batch = as_batch(item)
        batch = batch / 255 if batch.dtype == torch.uint8 else batch.float()
        if pixel_format.alpha and batch.shape[1] in (1, 3):  # it is opaque
            batch = torch.cat([batch.expand(-1, 3, -1, -1), torch.ones_like(batch[:, :1])], dim=1)
        in_range = batch.min() >= -1e-3 and batch.max() <= 1 + 1e-3
        if batch.shape[1] not in (1, channels) or not in_range:
            found = f"{batch.shape[1]} in [{batch.min():.3g}, {batch.max():.3g}]"
            raise PipelineError(f"An image needs {channels} channels with values in [0, 1]; this has {found}.")
        if size and batch.shape[2:] != tuple(size):
            resized = F.interpolate(pixel_format.to_signed(batch), tuple(size), mode="bicubic", antialias=True)
            batch = pixel_format.from_signed(resized)
        batches.append(batch.expand(-1, channels, -1, -1))
    if len({batch.shape[2:] for batch in batches}) > 1:
        raise PipelineError("The images differ in size; pass `height` and `width`.")
    return torch.cat(batches)


def marked_by_brightness(values: np.ndarray) -> np.ndarray:
    """(H, W) in [0, 1]. In a mask of zeros and one other value, that value is white, whatever it is."""
    check_numbers(values)
    peak = float(values.max())
    if values.min() == 0 and np.isin(values, (0, peak)).all():
        return (values > 0).astype(np.float32)
    white = next((white for white in (1, 255, 65535) if peak <= 1.5 * white), peak)
    return (values.astype(np.float32) / white).clip(0, 1)


def marked_by_alpha(grey: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """A partly clear mask is either paint on a clear layer, or something opaque with a part erased. All are (H, W)."""
    opacity = alpha / max(alpha.max(), np.float32(1e-6))  # a translucent brush counts in full
    visible = grey[opacity >= 0.5]
    if not visible.size:
        return opacity
    is_flat = np.ptp(visible) < 0.1
    is_black_and_white = np.isin(visible, (0, 1)).all()
    if visible.max() > 0.9 and (is_flat or is_black_and_white):  # white is redrawn, as in any other mask
        return grey * opacity
    border = np.concatenate([opacity[0], opacity[-1], opacity[:, 0], opacity[:, -1]])
    if is_flat and border.mean() <= 0.5:
        return opacity
    return 1 - opacity


def mask_weights(mask: Image.Image) -> np.ndarray:
    """(H, W) in [0, 1]: how much a person meant each pixel to be redrawn."""
    mask = ImageOps.exif_transpose(mask)
    if is_deep(mask):
        return marked_by_brightness(np.asarray(mask))
    grey, alpha = (np.asarray(band, np.float32) for band in mask.convert("RGBA").convert("LA").split())
    if alpha.min() < 128:
        return marked_by_alpha(grey / 255, alpha / 255)
    return marked_by_brightness(grey)


def read_masks(given: PipelineImageInput, size: Sequence[int]) -> Tensor:
    """(B, 1, H, W), true where the picture is redrawn."""
    weights = []
    for item in as_list(given):
        if isinstance(item, Image.Image):
            weights.append(mask_weights(item))
            continue
        batch = as_batch(item)
        if batch.shape[1] != 1:
            raise PipelineError(f"As an array or a tensor, `mask_image` needs one channel, not {batch.shape[1]}.")
        weights.extend(marked_by_brightness(mask) for mask in batch[:, 0].float().cpu().numpy())
    redraw = read_images(weights, 1, size) >= 0.5
    if not redraw.flatten(1).any(1).all():
        height, width = size
        raise PipelineError(f"`mask_image` selects nothing at {height} x {width}; paint the part to redraw in white.")
    return redraw


# Attributes


def some_of(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:30]))
    return f"{shown}, ..." if len(names) > 30 else shown


def is_missing(value: object) -> bool:
    return value is None or (isinstance(value, numbers.Real) and math.isnan(value))


def rank_among(value: float, knots: Sequence[float]) -> float:
    """About -1.7 to 1.7 from the first knot to the last, and straight on beyond. Knots are the data's quantiles."""
    if len(knots) < 2:
        return 0.0
    segment = int(np.searchsorted(knots[1:-1], value))
    place = segment + (value - knots[segment]) / (knots[segment + 1] - knots[segment])
    return math.sqrt(3) * (2 * place / (len(knots) - 1) - 1)


class Attribute:
    """One entry of the transformer's `attributes`. Its first feature says that it is given; its value follows."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.name: str = config["name"]
        self.kind: str = config["kind"]  # "number", "category" or "tags"
        self.size: int = config["features"]
        self.knots: list[float] = config.get("knots", [])
        self.values: list[str] = config.get("values", [])
        self.places = {value: 1 + index for index, value in enumerate(self.values)}

    def features(self, value: Any) -> dict[int, float]:
        """Those that are not zero, by their place."""
        if isinstance(value, np.generic | np.ndarray | Tensor):
            value = value.tolist()
        if is_missing(value):
            return {}
        if self.kind == "number":
            if not isinstance(value, numbers.Real) or math.isinf(value):
                raise PipelineError(f"The attribute {self.name!r} takes a number, not {value!r}.")
            return {0: 1.0, 1: rank_among(float(value), self.knots)}
        is_several = self.kind == "tags" and isinstance(value, list | tuple | set)
        return {0: 1.0} | {self.place_of(word): 1.0 for word in (value if is_several else [value])}

    def place_of(self, word: object) -> int:
        text = str(word).lower() if isinstance(word, bool) else str(word)
        if text not in self.places:
            raise PipelineError(f"The attribute {self.name!r} has no value {word!r}; use {some_of(self.values)}.")
        return self.places[text]


class Attributes:
    """Turns values by name into the transformer's `attributes`."""

    def __init__(self, config: Sequence[Mapping[str, Any]]) -> None:
        self.by_name = {entry["name"]: Attribute(entry) for entry in config}
        *starts, self.size = itertools.accumulate((entry["features"] for entry in config), initial=0)
        self.starts = dict(zip(self.by_name, starts, strict=True))

    def features(self, values: AttributeValues) -> dict[int, float]:
        if not isinstance(values, Mapping):
            raise PipelineError(f"`attributes` must be a dict, or a list of dicts, not {values!r}.")
        features = {}
        for name, value in values.items():
            if name not in self.by_name:
                raise PipelineError(f"This model has no attribute {name!r}; it has {some_of(list(self.by_name))}.")
            for place, amount in self.by_name[name].features(value).items():
                features[self.starts[name] + place] = amount
        return features

    def encode(self, rows: Sequence[AttributeValues]) -> Tensor:
        """(B, features)"""
        encoded = np.zeros((len(rows), self.size), np.float32)
        for index, values in enumerate(rows):
            features = self.features(values)
            encoded[index, list(features)] = list(features.values())
        return torch.from_numpy(encoded)


# The sampling loop


def call_inputs(model: Json, has_text_encoder: bool) -> tuple[str, ...]:
    """The arguments of a call that say what to draw, for a transformer with the config `model`."""
    inputs = []
    if model.get("text_dim") and has_text_encoder:
        inputs.append("prompt")
    elif model.get("text_dim"):
        inputs.append("prompt_embeds")
    elif model.get("class_names"):
        inputs.append("class_labels")
    if model.get("attributes"):
        inputs.append("attributes")
    if model.get("control") or model.get("upsample_from"):
        inputs.append("control_image")
    return tuple(inputs)


@dataclass
class Text:
    """A call's prompt or its negative prompt, as words or as embeddings."""

    prompt: str | Sequence[str] | None
    embeds: Tensor | None  # (B, tokens, width)
    attention_mask: Tensor | None  # (B, tokens)
    pooled_embeds: Tensor | None  # (B, pooled width)

    @property
    def is_given(self) -> bool:
        return any(value is not None for value in vars(self).values())


@dataclass
class BatchLayout:
    """A call draws `repeats` images for each of its `prompts`, which may also be labels or pictures."""

    prompts: int
    repeats: int

    @property
    def size(self) -> int:
        return self.prompts * self.repeats

    def spread(self, rows: Tensor, name: str) -> Tensor:
        """Give each image its own row, from one in all, one for each prompt, or one each already."""
        if len(rows) not in (1, self.prompts, self.size):
            raise PipelineError(
                f"Got {len(rows)} of `{name}` for {self.prompts} prompts or labels; pass one, or one for each."
            )
        return rows.repeat_interleave(self.size // len(rows), dim=0)


def join(first: Conditioning, second: Conditioning) -> Conditioning:
    """One batch of both, with the shorter text padded (and so masked)."""

    def padded(value: Tensor, other: Tensor) -> Tensor:
        if value.ndim == 1 or value.shape[1] >= other.shape[1]:
            return value
        later_axes = (0, 0) * (value.ndim - 2)
        return F.pad(value, (*later_axes, 0, other.shape[1] - value.shape[1]))

    return {key: torch.cat([padded(value, second[key]), padded(second[key], value)]) for key, value in first.items()}


def without_idle_mask(conditioning: Conditioning) -> Conditioning:
    """The fastest attention kernels take no mask, so one that hides nothing is left out."""
    return {key: value for key, value in conditioning.items() if key != "encoder_attention_mask" or not value.all()}


def detail_bands(images: Tensor) -> list[Tensor]:
    """Octaves from fine to coarse, each (B, C, H, W). They are orthogonal, and sum to the images less their means."""
    height, width = images.shape[2:]
    levels = [images]
    side = 2
    while side <= max(height, width) / COARSEST_BLOCKS:
        means = F.avg_pool2d(images, side, ceil_mode=True)
        levels.append(F.interpolate(means, scale_factor=side)[..., :height, :width])
        side *= 2
    levels.append(images.mean((2, 3), keepdim=True))
    return [finer - coarser for finer, coarser in itertools.pairwise(levels)]


def balanced(push: Tensor, noisy: Tensor) -> Tensor:
    """Without the parts that would only tint `noisy`, or make an octave of its detail stronger or weaker.

    Those feed on themselves from step to step, until a plain picture is flat and a busy one is all specks.
    """
    push = push - push.mean((2, 3), keepdim=True)
    for band in detail_bands(noisy):
        direction = F.normalize(band.flatten(1)).view_as(band)
        push = push - direction * (push * direction).sum((1, 2, 3), keepdim=True)
    return push


@dataclass
class Guidance:
    """Steering away from a worse prediction (Ho and Salimans 2022), at some noise levels (Kynkäänniemi et al. 2024)."""

    scale: float
    interval: Sequence[float] = (0.0, 1.0)  # of timestep / 1000
    is_balanced: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.scale <= MOST_GUIDANCE:
            raise PipelineError(f"`guidance_scale` must be from 0 to {MOST_GUIDANCE}, not {self.scale}.")
        if len(self.interval) != 2 or not 0 <= self.interval[0] <= self.interval[1] <= 1:
            raise PipelineError(f"`guidance_interval` must be a range within 0 and 1, not {self.interval}.")

    @property
    def is_on(self) -> bool:
        return self.scale != 1

    def applies_at(self, timestep: float) -> bool:
        low, high = self.interval
        return self.is_on and low <= timestep / 1000 <= high

    def steer(self, better: Tensor, worse: Tensor, noisy: Tensor) -> Tensor:
        """From two predictions for `noisy`, all (B, C, H, W)."""
        if not self.is_balanced:
            return worse.lerp(better, self.scale)
        push = balanced(better.float() - worse.float(), noisy.float())
        return (better + (self.scale - 1) * push).to(better.dtype)


class Extrapolator:
    """Makes Euler's steps second order at no cost (Adams-Bashforth): it hands them the velocity at their middle."""

    def __init__(self, sigmas: Tensor) -> None:
        self.step_sizes = sigmas.diff().tolist()
        self.previous: Tensor | None = None

    def __call__(self, velocity: Tensor, index: int) -> Tensor:
        previous = self.previous
        self.previous = velocity
        if previous is None:
            return velocity
        return velocity + (velocity - previous) * self.step_sizes[index] / (2 * self.step_sizes[index - 1])


class Predictor:
    """The model as the sampling loop sees it, with its conditioning and guidance inside. Each call has its own."""

    def __init__(
        self,
        model: ModelCall,
        guide: ModelCall | None,
        timesteps: Tensor,
        positive: Conditioning,
        negative: Conditioning,
        guidance: Guidance,
        takes_jump: bool,
    ) -> None:
        self.model = model
        self.guide = guide
        self.timesteps = timesteps
        self.host_timesteps = [*timesteps.tolist(), 0.0]  # reading them at each step would wait for the device
        self.guidance = guidance
        self.takes_jump = takes_jump
        self.positive = without_idle_mask(positive)
        self.both: Conditioning | None = None
        if guide:
            self.negative = without_idle_mask(positive | negative)
            self.negative.pop("class_labels", None)  # which leaves its own null label, whatever classes were added
        elif negative:
            self.both = without_idle_mask(join(positive, positive | negative))

    def __call__(self, latents: Tensor, index: int) -> Tensor:
        """The prediction for `latents` (B, C, H, W) at the step with this index."""
        is_guided = self.guidance.applies_at(self.host_timesteps[index])
        if is_guided and self.guide:
            positive = self.evaluate(self.model, latents, index, self.positive)
            negative = self.evaluate(self.guide, latents, index, self.negative)
        elif is_guided and self.both:
            positive, negative = self.evaluate(self.model, torch.cat([latents, latents]), index, self.both).chunk(2)
        else:
            return self.evaluate(self.model, latents, index, self.positive)
        return self.guidance.steer(positive, negative, latents)

    def evaluate(self, model: ModelCall, latents: Tensor, index: int, conditioning: Conditioning) -> Tensor:
        times = {"timestep": self.timesteps[index].float().expand(len(latents))}
        if self.takes_jump:
            times["jump"] = times["timestep"] - self.host_timesteps[index + 1]
        return model(hidden_states=latents, **times, **conditioning)


@dataclass
class Edit:
    """A picture to start from (Meng et al. 2022), and the part of it that may change."""

    pixels: Tensor  # (B, C, H, W) in [0, 1]
    original: Tensor  # (B, c, h, w): the same, as the transformer sees it
    noise: Tensor  # (B, c, h, w)
    noise_levels: Callable[[Tensor], tuple[Tensor, Tensor]]
    redraw: Tensor | None = None  # (B, 1, H, W); None redraws everything
    keep: Tensor | None = None  # (B, 1, h, w): the latents that `redraw` does not touch

    def first_step(self, steps: int, strength: float | None) -> int:
        if strength is None:
            strength = 0.6 if self.redraw is None else 1.0
        return steps - max(1, round(steps * strength))

    def noised(self, timestep: Tensor) -> Tensor:
        return add_noise(self.original, self.noise, self.noise_levels(timestep))

    def restore_latents(self, latents: Tensor, timesteps_left: Tensor) -> Tensor:
        """Put the kept part back, as noisy as the next step expects it."""
        if self.keep is None:
            return latents
        known = self.noised(timesteps_left[0]) if len(timesteps_left) else self.original
        return torch.where(self.keep, known, latents)

    def restore_pixels(self, images: Tensor) -> Tensor:
        """A VAE does not give back exactly what it was given."""
        if self.redraw is None:
            return images
        return torch.where(self.redraw, images, self.pixels)


# Stored weights

WEIGHTS_FILE = re.compile(
    r"(?:diffusion_pytorch_)?model"
    r"(?:(?:\.(?P<variant>[\w-]+?))?(?:-\d{5}-of-\d{5})?\.safetensors"
    r"|\.safetensors\.index(?:\.(?P<index_variant>[\w-]+))?\.json)"
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
)
SEAL = "<!-- Generated card {}. Once edited, it is never overwritten. -->"
FINGERPRINT_VALUES = 1024  # from the start of each weight


def variant_of(name: str) -> str | None:
    """The variant that a file of weights belongs to: "" for the plain weights, and None for any other file."""
    match = WEIGHTS_FILE.fullmatch(name)
    if match is None:
        return None
    return match["variant"] or match["index_variant"] or ""


def is_pipeline_file(name: str) -> bool:
    """Whether saving a pipeline can write a file with this path, which is relative and has forward slashes."""
    component, _, file = name.rpartition("/")
    if component in MODELS and (file == "config.json" or variant_of(file) is not None):
        return True
    if component in TOKENIZERS:
        return file in TOKENIZER_FILES
    if component in TRANSFORMERS:
        return file == "modeling_mmdit.py"
    return name in (INDEX, "pipeline_mmdit.py", "scheduler/scheduler_config.json")


def pipeline_files(folder: Path) -> list[str]:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
    return sorted(filter(is_pipeline_file, names))


def weight_files(model_folder: Path) -> list[Path]:
    """One whole set of a model's weights: the plain one, or else its first variant."""
    sets: dict[str, list[Path]] = {}
    for path in sorted(model_folder.glob("*.safetensors")):
        variant = variant_of(path.name)
        if variant is not None:
            sets.setdefault(variant, []).append(path)
    return sets[min(sets)] if sets else []


def weights_digest(folder: Path) -> str:
    """Names the exact files of a pipeline's transformer, or of an adapter that is alone. An evaluation records it."""
    digests = []
    for path in weight_files(folder / "transformer") or folder.glob(ADAPTER):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return hashlib.sha256(json.dumps([digests]).encode()).hexdigest()[:20]


def fingerprint(weights: Mapping[str, Tensor]) -> list[str]:
    """Digests of a sample of the weights as they are, and as fp16 and bf16 would round them.

    Class rows are left out, since adapters add to them.
    """
    names = sorted(weights.keys() - {"label_embedding.weight"})
    sample = torch.cat([weights[name].detach().flatten()[:FINGERPRINT_VALUES].float().cpu() for name in names])
    roundings = (sample.to(dtype).float() for dtype in (torch.float32, torch.float16, torch.bfloat16))
    return [hashlib.sha256(values.numpy().tobytes()).hexdigest()[:20] for values in roundings]


def same_weights(first: Sequence[str], second: Sequence[str]) -> bool:
    """Of two fingerprints: whether the weights are equal, or the one a rounding of the other."""
    return bool(first and second) and (first[0] in second or second[0] in first)


def offloaded_weight(layer: nn.Module, name: str) -> Tensor:
    """Sequential offloading leaves a placeholder in the layer, and keeps the weight in one of its hooks."""
    hook: Any = layer._hf_hook
    maps = (getattr(part, "weights_map", None) for part in getattr(hook, "hooks", [hook]))
    return next(weights for weights in maps if weights is not None)[name]


def model_fingerprint(model: nn.Module) -> list[str]:
    """That of the model under any adapters, whether it is compiled or offloaded."""
    weights = {}
    for prefix, layer in model.named_modules():
        if "lora_" in prefix:
            continue
        for name, weight in layer.named_parameters(recurse=False):
            path = [part for part in [*prefix.split("."), name] if part not in ("", "_orig_mod", "base_layer")]
            values = offloaded_weight(layer, name) if weight.is_meta else weight
            weights[".".join(path)] = values.detach().flatten()[:FINGERPRINT_VALUES].clone()
    return fingerprint(weights)


def folder_fingerprint(folder: Path) -> list[str]:
    """That of a saved pipeline's transformer; empty if the folder has none that can be read."""
    weights = {}
    for path in weight_files(folder / "transformer"):
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    weights[name] = file.get_tensor(name).flatten()[:FINGERPRINT_VALUES].clone()
        except SafetensorError:
            return []
    return fingerprint(weights) if weights else []


def read_record(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise PipelineError(f"{path} is not valid JSON: {error}") from error


def shareable(training: Json | None) -> Json | None:
    """The training record without `prompt`, in which version 0.2.0 could store a training caption."""
    if training is None:
        return None
    return {key: value for key, value in training.items() if key != "prompt"}


def sealed(text: str) -> str:
    """A generated card ends in its own checksum, which tells it from one that someone has edited."""
    checksum = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{text}\n\n{SEAL.format(checksum)}\n"


def was_edited(path: Path) -> bool:
    if not path.exists():
        return False
    text = path.read_text("utf-8", errors="replace")
    # A repo created on the Hub's website starts with a licence and nothing else.
    if re.fullmatch(r"\s*(---\s*license: \S+\s*---)?\s*", text):
        return False
    return text != sealed(text.rpartition("\n\n")[0])


def tidy_configs(folder: Path, variant: str | None) -> None:
    """The libraries record local paths in configs, and a dtype that would then apply to every variant."""
    for path in [folder / INDEX, *folder.glob("*/*config.json")]:
        config = {key: value for key, value in read_record(path).items() if not key.endswith("name_or_path")}
        if variant:
            config.pop("dtype", None)
        path.write_text(json.dumps(config, indent=2) + "\n")


def replace_file(source: Path, target: Path) -> None:
    """Windows refuses while a virus scanner has either open, which seldom lasts."""
    for pause in (0.05, 0.2, 0.5, 1, 2, 4):
        try:
            source.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    source.replace(target)


def move_pipeline(source: Path, folder: Path, variant: str | None, replaces_another: bool) -> None:
    """Move a whole pipeline into `folder`, the index last, and delete what would shadow or misdescribe it."""
    written = [path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()]
    components = {name.partition("/")[0] for name in written}
    stale = []
    for name in set(pipeline_files(folder)).difference(written):
        component, _, file = name.partition("/")
        is_other_variant = variant_of(file) not in (None, variant or "")
        if replaces_another or (component in components and not is_other_variant):
            stale.append(name)
    if replaces_another:
        stale += [SAMPLES, LOSS_PLOT, RESULTS, ADAPTER, ADAPTER_RECORD]
    if replaces_another and not was_edited(folder / CARD):
        stale.append(CARD)
    for name in sorted(written, key=lambda name: name == INDEX):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copymode(source / INDEX, source / name)  # safetensors writes for the owner only
        replace_file(source / name, folder / name)
    for name in stale:
        (folder / name).unlink(missing_ok=True)


# Copies of training images


class Copies(TypedDict):
    """How many of a model's samples were copies. A model that nobody tried to measure has no such record."""

    share: float | None  # None: it was not measured, as when training was interrupted
    samples: int
    evaluated: NotRequired[bool]  # whether `mmdit evaluate` found it, and not the trainer


def copies_too_much(share: float | None) -> bool:
    return share is not None and share > MOST_COPIES


def worst_copies(*records: Copies | None) -> Copies | None:
    """Not knowing is worse than any share that is allowed, and better than any that is not."""

    def badness(record: Copies) -> tuple[float, bool]:
        if record["share"] is None:
            return MOST_COPIES, True
        return record["share"], False

    return max(filter(None, records), key=badness, default=None)


def current_results(folder: Path) -> list[Json]:
    """The evaluations of the very weights in a pipeline's folder; training on makes earlier ones void."""
    if not (folder / RESULTS).is_file():
        return []
    results = read_record(folder / RESULTS)
    is_ours = isinstance(results, list) and all(isinstance(entry, dict) and "weights" in entry for entry in results)
    if not is_ours:
        return []
    digest = weights_digest(folder)
    return [result for result in results if result["weights"] == digest]


def with_evaluations(record: Copies | None, folder: Path) -> Copies | None:
    """`record` of the weights in `folder`, once its evaluations are counted. They settle an unknown share."""
    evaluated = [
        Copies(share=result["metrics"][COPIES_METRIC], samples=result["num_samples"], evaluated=True)
        for result in current_results(folder)
        if COPIES_METRIC in result["metrics"]
    ]
    if evaluated and record and record["share"] is None:
        record = None
    return worst_copies(record, *evaluated)


def folder_copies(folder: Path) -> Copies | None:
    """All that is known of a saved pipeline, or of an adapter that is alone."""
    for name in (INDEX, ADAPTER_RECORD):
        if (folder / name).is_file():
            training = read_record(folder / name).get("training") or {}
            return with_evaluations(training.get("copies"), folder)
    return None


def reason_to_stay_private(record: Copies | None) -> str | None:
    """Why a model with this record must not be made public unasked, or None if it may be."""
    if record is None:
        return None
    share = record["share"]
    if share is None:
        finding = (
            "This model was saved without a check for copies of its training images, so it was not made public."
            " `mmdit evaluate FOLDER --data TRAINING_DATA` does that check."
        )
    elif copies_too_much(share):
        finding = (
            f"{share:.1%} of this model's samples are copies of its training images (the limit is {MOST_COPIES:.0%}),"
            " so it was not made public: anyone with the weights could get those images back."
        )
    else:
        return None
    return (
        f"{finding} You can push it to a private repo, by leaving out --hub_public (in Python, private=False)."
        " If the training images may be public too, pass --allow_copies (in Python, allow_copies=True)."
    )


# LoRA


@dataclass
class Adapter:
    """What the pipeline remembers of a loaded LoRA."""

    digest: str  # of its own weights
    base: list[str]  # the fingerprint of the weights that it was loaded onto
    classes: dict[str, Tensor]  # the rows of the classes that it brought
    copies: Copies | None


def find_adapter(
    source: str, weight_name: str | None = None, subfolder: str | None = None, **download: str | bool | None
) -> Path:
    """The file of an adapter that is given as a file, a folder or a Hub id."""
    path = Path(source).expanduser()
    weight_name = weight_name or ADAPTER
    if path.is_dir():
        path = path / (subfolder or "") / weight_name
        if not path.is_file():
            raise PipelineError(f"{source} holds no adapter: it has no {weight_name}.")
    if path.is_file():
        return path
    names = ("revision", "cache_dir", "token", "local_files_only", "force_download")
    options: Json = {name: download[name] for name in names if name in download}
    try:
        return Path(hf_hub_download(source, weight_name, subfolder=subfolder, **options))
    except (HFValidationError, HfHubHTTPError, EntryNotFoundError) as error:
        raise PipelineError(f"{source!r} is no file, folder or Hub repo with an adapter: {error}") from error


def read_adapter(path: Path) -> tuple[dict[str, Tensor], Json]:
    """Its weights and its metadata."""
    try:
        with safe_open(path, "pt") as file:
            state = {name: file.get_tensor(name) for name in file.offset_keys()}
            metadata = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    except (SafetensorError, json.JSONDecodeError) as error:
        raise PipelineError(f"{path} is damaged, or no safetensors file: {error}") from error
    # The trainer writes an adapter beside a pipeline that has it merged in, and whose record so applies to both.
    beside = folder_fingerprint(path.parent) if path.name == ADAPTER else []
    if beside and not same_weights(beside, metadata.get("base_weights", [])):
        metadata["copies"] = folder_copies(path.parent) or metadata.get("copies")
        metadata["merged_weights"] = beside
    elif path.name == ADAPTER and (path.parent / ADAPTER_RECORD).is_file():
        metadata["copies"] = folder_copies(path.parent)
    return state, metadata


def check_adapter_fits(state: Mapping[str, Tensor], model: nn.Module) -> None:
    layers = {f"transformer.{name}": layer for name, layer in model.named_modules()}
    targets = {key.partition(".lora_")[0] for key in state}
    if not targets or not targets <= layers.keys():
        strangers = sorted(targets - layers.keys())[:3]
        raise PipelineError(f"This is no LoRA for this model: it has weights for {strangers or 'no layer'}.")
    for target in sorted(targets):
        down = state.get(f"{target}.lora_A.weight")  # (rank, inputs, ...)
        up = state.get(f"{target}.lora_B.weight")  # (outputs, rank, ...)
        if down is None or up is None:
            raise PipelineError(f"This LoRA is incomplete: {target} lacks its lora_A or lora_B weight.")
        weight = getattr(layers[target], "weight", None)
        if weight is None or weight.shape != (len(up), *down.shape[1:]):
            raise PipelineError(f"This is no LoRA for this model: its weights for {target} have another shape.")


@contextlib.contextmanager
def without_missing_keys_warning() -> Iterator[None]:
    """diffusers reports other adapters' weights as missing if the new one's name, such as "b", occurs in theirs."""

    def is_wanted(record: Any) -> bool:
        return not record.getMessage().startswith("Loading adapter weights from state_dict led to missing keys")

    source = logging.get_logger("diffusers.utils.peft_utils")
    source.addFilter(is_wanted)
    try:
        yield
    finally:
        source.removeFilter(is_wanted)


class MMDiTLoraMixin(LoraBaseMixin):
    """LoRA as in diffusers. An adapter may also bring classes that the base model lacks."""

    _lora_loadable_modules: Sequence[str] = ("transformer",)
    CLASS_PREFIX = "classes."  # followed by the class's name
    _adapters: dict[str, Adapter]

    def load_lora_weights(
        self,
        source: str | os.PathLike | dict[str, Tensor],
        adapter_name: str | None = None,
        allow_other_base: bool = False,
        **kwargs: Any,
    ) -> None:
        """Load an adapter and make it the active one. Adapters that are fused by now stay in the weights for good.

        One that was trained on other weights is refused, unless `allow_other_base`.
        """
        given = (source, {}) if isinstance(source, dict) else read_adapter(find_adapter(os.fspath(source), **kwargs))
        state, metadata = self._in_own_names(*given)
        layers = {key: value for key, value in state.items() if not key.startswith(self.CLASS_PREFIX)}
        rows = {key.removeprefix(self.CLASS_PREFIX): value for key, value in state.items() if key not in layers}
        check_adapter_fits(layers, self.transformer)
        if rows and not self.transformer.config.class_names:
            raise PipelineError("This is no LoRA for this model: it brings classes, and the model follows none.")
        adapter = Adapter(fingerprint(layers)[0], model_fingerprint(self.transformer), {}, metadata.get("copies"))
        if not allow_other_base:
            self._check_base(adapter, metadata)
        self._keep_fused(list(self._adapters))

        if adapter_name is None:
            names = (f"default_{number}" for number in itertools.count(len(self._adapters)))
            adapter_name = next(name for name in names if name not in self._adapters)
        settings = {key: value for key, value in metadata.items() if key.startswith("transformer.")}
        with without_missing_keys_warning():
            self.transformer.load_lora_adapter(layers, adapter_name=adapter_name, metadata=settings, _pipeline=self)
        own_classes = set(self.transformer.config.class_names or []) - self._adapter_classes()
        adapter.classes = {name: row for name, row in rows.items() if name not in own_classes}
        self._adapters[adapter_name] = adapter
        self.transformer.set_classes(adapter.classes)
        self._load_into_encoders(*given, adapter_name)

    def set_adapters(self, adapter_names: list[str] | str, adapter_weights: Any = None) -> None:
        super().set_adapters(adapter_names, adapter_weights)
        for name in self.get_active_adapters():  # two adapters may each have their own row for one name
            if name in self._adapters:
                self.transformer.set_classes(self._adapters[name].classes)

    def fuse_lora(self, components: Sequence[str] = (), **kwargs: Any) -> None:
        super().fuse_lora(list(components or self._lora_loadable_modules), **kwargs)

    def unfuse_lora(self, components: Sequence[str] = (), **kwargs: Any) -> None:
        super().unfuse_lora(list(components or self._lora_loadable_modules), **kwargs)

    def delete_adapters(self, adapter_names: list[str] | str) -> None:
        names = [adapter_names] if isinstance(adapter_names, str) else list(adapter_names)
        fused = self._keep_fused(names)
        unfused = [name for name in names if name not in fused]
        super().delete_adapters(unfused)
        self._forget(unfused)

    def unload_lora_weights(self) -> None:
        self._keep_fused(list(self._adapters))
        super().unload_lora_weights()
        self._forget(list(self._adapters))

    def _in_own_names(self, state: dict[str, Tensor], metadata: Json) -> tuple[dict[str, Tensor], Json]:
        """Where the installed pipeline translates adapters that are in the format of diffusers' SD3."""
        return state, metadata

    def _load_into_encoders(self, state: dict[str, Tensor], metadata: Json, adapter_name: str) -> None:
        """Where it loads the part of such an adapter that changes the CLIPs."""

    def _adapter_classes(self) -> set[str]:
        return {name for adapter in self._adapters.values() for name in adapter.classes}

    def _fusions(self) -> list[Json]:
        """Each adapter that is in the weights, and the weights that it went into."""
        fusions = list((self.config.training or {}).get("fused", []))
        for name, adapter in self._adapters.items():
            if name in self.fused_loras:
                fusions.append({"adapter": adapter.digest, "base": adapter.base})
        return fusions

    def _check_base(self, adapter: Adapter, metadata: Json) -> None:
        remedy = "To load it all the same, pass --allow_other_base (in Python, allow_other_base=True)."
        fusions = self._fusions()
        trained_on = metadata.get("base_weights")  # version 0.2.0 did not record it
        is_fused = any(fusion["adapter"] == adapter.digest for fusion in fusions)
        is_own_pipeline = trained_on is None and same_weights(metadata.get("merged_weights", []), adapter.base)
        if is_fused or is_own_pipeline:
            raise PipelineError(f"This adapter is fused into the model already, and would apply twice. {remedy}")
        if trained_on is None:
            return
        ancestors = [adapter.base, *(fusion["base"] for fusion in fusions)]
        if not any(same_weights(trained_on, ancestor) for ancestor in ancestors):
            base = metadata.get("base_model") or "the pipeline that its run was given"
            raise PipelineError(
                f"This adapter was trained on other weights: its base is {base}. Load it onto that, or use the"
                f" adapter's own folder as a pipeline, which has it applied already. {remedy}"
            )

    def _keep_fused(self, names: Sequence[str]) -> list[str]:
        """Make the fused ones among these adapters part of the model, which peft would undo at the next load."""
        fused = [name for name in names if name in self.fused_loras and name in self._adapters]
        if not fused:
            return []
        training = dict(self.config.training or {})
        training.pop("run", None)  # these are no longer the weights of that run
        for name in fused:
            adapter = self._adapters.pop(name)
            training["fused"] = [*training.get("fused", []), {"adapter": adapter.digest, "base": adapter.base}]
            if adapter.copies:
                training["copies"] = worst_copies(training.get("copies"), adapter.copies)
            for other in self._adapters.values():
                other.classes = {label: row for label, row in other.classes.items() if label not in adapter.classes}
        self.register_to_config(training=training)
        for layer in (layer for name in self._lora_loadable_modules for layer in getattr(self, name).modules()):
            if hasattr(layer, "merged_adapters"):
                layer.merged_adapters = [name for name in layer.merged_adapters if name not in fused]
        super().delete_adapters(fused)
        self._merged_adapters = self.fused_loras - set(fused)
        return fused

    def _forget(self, names: Sequence[str]) -> None:
        """Drop the classes that came with these adapters, unless another still has them."""
        before = self._adapter_classes()
        for name in names:
            self._adapters.pop(name, None)
        self.transformer.set_classes({}, without=before - self._adapter_classes())


# The pipeline


class MMDiTPipeline(DiffusionPipeline, MMDiTLoraMixin):
    """Draws images with an MMDiT, from classes, prompts or nothing, in pixels or in a VAE's latents.

    `num_inference_steps` and `guidance_scale` are the defaults of a call.
    `training` holds the facts for the card.
    `guide` is a weaker model of the same data, which guidance then steers away from (Karras et al. 2024). With
    `second_order`, the Euler scheduler is given velocities that are extrapolated from the step before. With
    `balanced_guidance`, the guide changes a picture's shapes, but not its mean colour or its amount of detail.
    `pixels` and `control_pixels` hold the `PixelFormat` of its pictures, and of those that it follows.
    With `text_encoder_2`, prompts are encoded as Stable Diffusion 3 does: by two CLIPs, and a T5 if there is one.
    """

    scheduler: SchedulerMixin
    model_cpu_offload_seq = "text_encoder->text_encoder_2->text_encoder_3->transformer->vae"
    _optional_components: ClassVar = ["vae", "guide", *TEXT_ENCODERS, *TOKENIZERS]
    _callback_tensor_inputs: ClassVar = ["latents", "prediction"]

    def __init__(
        self,
        transformer: ModelMixin,
        scheduler: SchedulerMixin,
        vae: ModelMixin | None = None,
        text_encoder: torch.nn.Module | None = None,
        tokenizer: Any = None,
        num_inference_steps: int = 16,
        guidance_scale: float = 1.0,
        max_sequence_length: int = 77,
        training: dict | None = None,
        format_version: int = FORMAT_VERSION,
        guide: ModelMixin | None = None,
        second_order: bool = False,
        pixels: dict | None = None,
        control_pixels: dict | None = None,
        text_encoder_2: torch.nn.Module | None = None,
        tokenizer_2: Any = None,
        text_encoder_3: torch.nn.Module | None = None,
        tokenizer_3: Any = None,
        balanced_guidance: bool = False,
    ) -> None:
        super().__init__()
        if format_version > FORMAT_VERSION:
            raise PipelineError(f"This pipeline has format {format_version}, newer than {FORMAT_VERSION}; upgrade.")
        if vae is not None and not hasattr(vae, "_hf_hook") and any(weight.is_meta for weight in vae.parameters()):
            raise PipelineError("Some of the vae's weights are missing from its file.")
        self.register_modules(
            transformer=transformer,
            scheduler=scheduler,
            vae=vae,
            text_encoder=text_encoder,
            tokenizer=tokenizer,
            guide=guide,
            text_encoder_2=text_encoder_2,
            tokenizer_2=tokenizer_2,
            text_encoder_3=text_encoder_3,
            tokenizer_3=tokenizer_3,
        )
        self.register_to_config(
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            balanced_guidance=balanced_guidance,
            max_sequence_length=max_sequence_length,
            training=training,
            format_version=format_version,
            second_order=second_order,
            pixels=pixels,
            control_pixels=control_pixels,
        )
        self._adapters = {}
        self._interrupted: dict[int, bool] = {}  # for each thread that is sampling

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> "MMDiTPipeline":
        # diffusers drops a model whose class is not the very one annotated, and this file cannot name ours.
        pipe = super().from_pipe(pipeline, **(pipeline.components | kwargs))
        if pipe.transformer is pipeline.transformer:
            pipe._adapters = getattr(pipeline, "_adapters", {})
        return pipe

    @property
    def inputs(self) -> tuple[str, ...]:
        """The arguments of a call that say what to draw, in this order.

        One of `prompt`, `prompt_embeds` and `class_labels`; `attributes`; and `control_image`, which is required.
        """
        return call_inputs(self.transformer.config, self.text_encoder is not None)

    @property
    def class_names(self) -> list[str]:
        return list(self.transformer.config.class_names or [])

    @property
    def attributes(self) -> list[Attribute]:
        return [Attribute(entry) for entry in self.transformer.config.attributes or []]

    @property
    def pixel_format(self) -> PixelFormat:
        return PixelFormat(**self.config.pixels or {})

    @property
    def control_format(self) -> PixelFormat:
        if self.transformer.config.upsample_from:
            return self.pixel_format
        return PixelFormat(**self.config.control_pixels or {})

    @property
    def control_channels(self) -> int:
        control = self.transformer.config.control
        return len(control["mean"]) if control else self.image_shape[0]

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the pictures it was trained on."""
        channels = self.transformer.config.in_channels if self.vae is None else vae_channels(self.vae)
        height, width = (side * vae_factor(self.vae) for side in self.transformer.trained_size)
        return channels, height, width

    @property
    def text_encoders(self) -> list[Any]:
        return [getattr(self, name) for name in TEXT_ENCODERS if getattr(self, name) is not None]

    @property
    def tokenizers(self) -> list[Any]:
        return [getattr(self, name) for name in TOKENIZERS[: len(self.text_encoders)]]

    @property
    def is_sd3(self) -> bool:
        """Whether it is a whole Stable Diffusion 3 or 3.5, or was fine-tuned from one."""
        return self.text_encoder_2 is not None

    @property
    def _interrupt(self) -> bool:
        """diffusers' way to stop early. Set in a callback, it stops that call; set in any other thread, all of them."""
        return self._interrupted.get(threading.get_ident(), False)

    @_interrupt.setter
    def _interrupt(self, value: bool) -> None:
        threads = list(self._interrupted)
        if threading.get_ident() in threads:
            threads = [threading.get_ident()]
        self._interrupted.update(dict.fromkeys(threads, value))

    def class_ids(self, labels: Labels) -> Tensor:
        """(B,), from ids or names."""
        names = self.class_names
        ids = {name: index for index, name in enumerate(names)}

        def find(label: Any) -> int:
            if isinstance(label, str) and label in ids:
                return ids[label]
            if hasattr(label, "__index__") and not isinstance(label, bool) and 0 <= label < len(names):
                return operator.index(label)
            raise PipelineError(
                f"Unknown class {label!r}: use an id from 0 to {len(names) - 1}, or a name among {some_of(names)}."
            )

        if isinstance(labels, Tensor | np.ndarray):
            labels = labels.tolist()
        if not isinstance(labels, list | tuple | range):
            return torch.tensor([find(labels)])
        return torch.tensor([find(label) for label in labels])

    def encode_prompt(self, prompt: str | Sequence[str]) -> tuple[Tensor, ...]:
        """The `prompt_embeds` (B, tokens, width) and `prompt_attention_mask` (B, tokens) of some prompts.

        For SD3, the `pooled_prompt_embeds` follow.
        """
        return tuple(self.embed_prompts([prompt] if isinstance(prompt, str) else prompt).values())

    def embed_prompts(self, prompts: Sequence[str]) -> Conditioning:
        """The same, as arguments of the transformer."""
        if self.text_encoder is None:
            raise PipelineError(
                "This pipeline has no text encoder: pass `prompt_embeds`, and either `negative_prompt_embeds` or"
                " `guidance_scale=1`."
            )
        limit = self.config.max_sequence_length
        device = self._execution_device
        with torch.autocast(device.type, enabled=False):  # T5 overflows in fp16
            if self.is_sd3:
                width = self.transformer.config.text_dim
                return embed_as_sd3(self.text_encoders, self.tokenizers, list(prompts), limit, width, device)
            return embed_with_one(self.text_encoder, self.tokenizer, list(prompts), limit, device)

    @property
    def token_limit(self) -> int:
        """Where prompts are cut, for the encoder that reads furthest."""
        if self.is_sd3 and self.text_encoder_3 is None:
            return self.tokenizer.model_max_length
        return self.config.max_sequence_length

    def count_tokens(self, prompts: Sequence[str]) -> list[int]:
        """Their lengths for that encoder, before any cut."""
        return [max(1, count) for count in token_counts(self.tokenizers[-1], prompts)]

    def output_size(
        self, height: int | None = None, width: int | None = None, latents: Tensor | None = None
    ) -> tuple[int, int]:
        """The height and width that a call with these arguments draws. An impossible size is an error."""
        factor = vae_factor(self.vae)
        multiple = factor * self.transformer.config.patch_size

        def checked(name: str, side: int | None, axis: int) -> int:
            trained = self.transformer.trained_size[axis] * factor
            largest = self.transformer.largest_size[axis] * factor
            if side is None:
                side = trained if latents is None else latents.shape[axis - 2] * factor
            if side != trained and (side % multiple or not 0 < side <= largest):
                allowed = f"{trained}, as in training, or a multiple of {multiple} up to {largest}"
                raise PipelineError(f"`{name}` {side} is not possible; use {allowed}.")
            return side

        return checked("height", height, 0), checked("width", width, 1)

    def image_size(self, output_size: Sequence[int]) -> tuple[int, int]:
        """The height and width that a given picture is brought to: the output's, or less for an upsampler."""
        trained = self.image_shape[1:]
        small = self.transformer.config.upsample_from or trained
        height, width = (round(small[axis] * output_size[axis] / trained[axis]) for axis in (0, 1))
        return height, width

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        class_labels: Labels | None = None,
        attributes: AttributeValues | Sequence[AttributeValues] | None = None,
        control_image: PipelineImageInput | None = None,
        negative_prompt: str | Sequence[str] | None = None,
        image: PipelineImageInput | None = None,
        mask_image: PipelineImageInput | None = None,
        strength: float | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: Sequence[float] | None = None,
        num_images_per_prompt: int = 1,
        generator: Generators = None,
        latents: Tensor | None = None,
        prompt_embeds: Tensor | None = None,
        prompt_attention_mask: Tensor | None = None,
        pooled_prompt_embeds: Tensor | None = None,
        negative_prompt_embeds: Tensor | None = None,
        negative_prompt_attention_mask: Tensor | None = None,
        negative_pooled_prompt_embeds: Tensor | None = None,
        output_type: str = "pil",
        callback_on_step_end: StepCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        return_dict: bool = True,
    ) -> Any:  # an ImagePipelineOutput or a tuple, by diffusers' `return_dict`
        """Draw `num_images_per_prompt` images for each prompt or label. Arguments follow diffusers, and:

        Args:
            class_labels: Ids (int) or names (str). Default: every class.
            attributes: Values by name, or a list of such. What is left out is left to the model.
            control_image: The picture to follow. An upsampler takes its small picture here, or as `image`.
            image: The picture to start from.
            mask_image: White, painted or erased where `image` is to be redrawn; the rest stays as it is.
            strength: The share of the steps that run on `image`. Default: 0.6, or 1 with a mask.
            guidance_scale: 1 is unguided.
            guidance_interval: Guide only where `timestep / 1000` lies in this range, which saves model calls.
            latents: The noise to start from.
        """
        steps = self._steps(num_inference_steps)
        guidance = self._guidance(guidance_scale, guidance_interval)
        size = self.output_size(height, width, latents)
        if self.transformer.config.upsample_from:
            image, control_image = None, self._small_picture(image, control_image)
        self._check_editing(image, mask_image, strength)
        if output_type not in OUTPUT_TYPES:
            raise PipelineError(f"`output_type` must be one of {OUTPUT_TYPES}, not {output_type!r}.")
        on_step_end = self._step_hook(callback_on_step_end, callback_on_step_end_tensor_inputs)

        text = Text(prompt, prompt_embeds, prompt_attention_mask, pooled_prompt_embeds)
        negative_text = Text(
            negative_prompt, negative_prompt_embeds, negative_prompt_attention_mask, negative_pooled_prompt_embeds
        )
        positive, negative = self._conditioning(class_labels, text, negative_text, guidance)
        pixels = self._pixels(image, size)
        positive |= self._attributes(attributes) | self._control(control_image, size)
        if "attributes" in positive and guidance.is_on:
            negative["attributes"] = torch.zeros_like(positive["attributes"][:1])
        layout = self._layout(positive, pixels, latents, num_images_per_prompt)
        positive = self._spread(positive, layout, "prompt or class_labels")
        negative = self._spread(negative, layout, "negative_prompt")
        noise = self._noise(latents, layout, size, generator)

        scheduler = self._own_scheduler(steps)
        edit = None
        first = 0
        if self.transformer.config.upsample_from:
            small = positive["control"]
            positive["control"] = upsampler_input(
                small, randn_tensor(small.shape, generator, small.device, small.dtype)
            )
        if pixels is not None:
            edit = self._edit(pixels, mask_image, noise, layout)
            first = edit.first_step(steps, strength) * scheduler.order
        start = edit.noised(scheduler.timesteps[first]) if edit and first else noise

        predict = self._predictor(scheduler.timesteps, positive, negative, guidance)
        result = self._denoise(predict, scheduler, start, first, edit, generator, on_step_end)
        images = self._output(result, edit, output_type)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def _steps(self, steps: int | None) -> int:
        if steps is None:
            steps = self.config.num_inference_steps
        if not 1 <= steps <= MOST_STEPS:
            raise PipelineError(f"`num_inference_steps` must be from 1 to {MOST_STEPS}, not {steps}.")
        return steps

    def _guidance(self, scale: float | None, interval: Sequence[float] | None) -> Guidance:
        if scale is None:
            scale = self.config.guidance_scale
        is_balanced = self.config.balanced_guidance and self.guide is not None
        guidance = Guidance(scale, (0.0, 1.0) if interval is None else interval, is_balanced)
        if guidance.is_on and self.transformer.config.jump_embedding:
            raise PipelineError("Guidance is built into a distilled model; leave it at 1.")
        return guidance

    def _small_picture(
        self, image: PipelineImageInput | None, control_image: PipelineImageInput | None
    ) -> PipelineImageInput:
        if (image is None) == (control_image is None):
            raise PipelineError("This is an upsampler: pass the small pictures as `image` or as `control_image`.")
        return control_image if image is None else image

    def _check_editing(
        self, image: PipelineImageInput | None, mask: PipelineImageInput | None, strength: float | None
    ) -> None:
        if image is None and (strength is not None or mask is not None):
            raise PipelineError("`strength` and `mask_image` need an `image` to edit.")
        if strength is not None and not 0 < strength <= 1:
            raise PipelineError(f"`strength` must be in (0, 1], not {strength}.")

    def _step_hook(
        self, callback: StepCallback | None, wanted: Sequence[str]
    ) -> Callable[[int, Tensor, Tensor, Tensor], Tensor]:
        """A function of a step's number, timestep, result and prediction that gives the next step's input."""
        wanted = getattr(callback, "tensor_inputs", wanted)
        if not set(wanted) <= set(self._callback_tensor_inputs):
            raise PipelineError(f"A callback can ask for {self._callback_tensor_inputs}, not {wanted}.")

        def on_step_end(number: int, timestep: Tensor, latents: Tensor, prediction: Tensor) -> Tensor:
            if callback is None:
                return latents
            offered = {"latents": latents, "prediction": prediction}
            changes = callback(self, number, timestep, {name: offered[name] for name in wanted}) or {}
            return changes.get("latents", latents)

        return on_step_end

    def _embed(self, text: Text) -> Conditioning:
        if text.embeds is None:
            conditioning = self._embed_words(text.prompt)
        elif text.prompt is not None:
            raise PipelineError("Pass a prompt or its embeddings, not both.")
        else:
            mask = torch.ones(text.embeds.shape[:2]) if text.attention_mask is None else text.attention_mask
            conditioning = {"encoder_hidden_states": text.embeds, "encoder_attention_mask": mask.bool()}
        if text.pooled_embeds is not None:
            conditioning["pooled_projections"] = text.pooled_embeds
        return conditioning

    def _embed_words(self, prompt: str | Sequence[str] | None) -> Conditioning:
        prompts = [prompt or ""] if isinstance(prompt, str | None) else list(prompt)
        if not prompts or not all(isinstance(prompt, str) for prompt in prompts):
            raise PipelineError("A prompt must be a string, or a list of at least one string.")
        conditioning = self.embed_prompts(prompts)
        if cut := sum(length > self.token_limit for length in self.count_tokens(prompts)):
            logger.warning(f"{cut} prompts were cut to {self.token_limit} tokens.")
        return conditioning

    def _conditioning(
        self, class_labels: Labels | None, text: Text, negative_text: Text, guidance: Guidance
    ) -> tuple[Conditioning, Conditioning]:
        """What is asked for, and what guidance steers away from (empty when unguided)."""
        if class_labels is not None and not self.class_names:
            raise PipelineError("This model has no classes, so it takes no `class_labels`.")
        if self.transformer.config.text_dim:
            return self._text_conditioning(text, negative_text, guidance)
        if text.is_given or negative_text.is_given:
            remedy = "; pass `class_labels`" if self.class_names else ""
            raise PipelineError(f"This model was not trained on text, so it takes no prompt{remedy}.")
        if self.class_names:
            return self._class_conditioning(class_labels, guidance)
        return {}, {}

    def _text_conditioning(
        self, text: Text, negative_text: Text, guidance: Guidance
    ) -> tuple[Conditioning, Conditioning]:
        positive = self._embed(text)
        if not guidance.is_on:
            return positive, {}
        negative = self._embed(negative_text)
        if negative.keys() != positive.keys():
            raise PipelineError("Pass both `pooled_prompt_embeds` and `negative_pooled_prompt_embeds`, or neither.")
        return positive, negative

    def _class_conditioning(self, labels: Labels | None, guidance: Guidance) -> tuple[Conditioning, Conditioning]:
        if labels is None:
            labels = self.class_names
        ids = self.class_ids(labels)
        if not len(ids):
            raise PipelineError("`class_labels` is empty.")
        if not guidance.is_on:
            return {"class_labels": ids}, {}
        null_label = torch.tensor([len(self.class_names)])
        return {"class_labels": ids}, {"class_labels": null_label}

    def _pixels(self, image: PipelineImageInput | None, output_size: Sequence[int]) -> Tensor | None:
        if image is None:
            return None
        return read_images(image, self.image_shape[0], output_size, self.pixel_format).to(self._execution_device)

    def _attributes(self, given: AttributeValues | Sequence[AttributeValues] | None) -> Conditioning:
        if given is None:
            return {}
        if "attributes" not in self.inputs:
            raise PipelineError("This model was not trained with attributes, so it takes no `attributes`.")
        rows: Any = given if isinstance(given, list | tuple) else [given]
        return {"attributes": Attributes(self.transformer.config.attributes).encode(rows or [{}])}

    def _control(self, given: PipelineImageInput | None, output_size: Sequence[int]) -> Conditioning:
        if "control_image" not in self.inputs:
            if given is not None:
                raise PipelineError("This model was not trained on pairs, so it takes no `control_image`.")
            return {}
        if given is None:
            raise PipelineError("This model follows a picture: pass it as `control_image`.")
        images = read_images(given, self.control_channels, self.image_size(output_size), self.control_format)
        return {"control": self.control_format.to_signed(images)}

    def _layout(
        self, conditioning: Conditioning, pixels: Tensor | None, latents: Tensor | None, repeats: int
    ) -> BatchLayout:
        if repeats < 1:
            raise PipelineError(f"`num_images_per_prompt` must be at least 1, not {repeats}.")
        counts = [len(value) for value in conditioning.values()]
        if pixels is not None:
            counts.append(len(pixels))
        if not counts and latents is not None:
            counts.append(len(latents) // repeats)
        return BatchLayout(max([1, *counts]), repeats)

    def _spread(self, conditioning: Conditioning, layout: BatchLayout, name: str) -> Conditioning:
        device = self._execution_device
        names = {"attributes": "attributes", "control": "control_image"}
        return {key: layout.spread(value.to(device), names.get(key, name)) for key, value in conditioning.items()}

    def _noise(self, latents: Tensor | None, layout: BatchLayout, size: Sequence[int], generator: Generators) -> Tensor:
        """In float32: a scheduler returns the dtype that it is given, and would round at every step."""
        height, width = (side // vae_factor(self.vae) for side in size)
        shape = (layout.size, self.transformer.config.in_channels, height, width)
        if isinstance(generator, list) and len(generator) != layout.size:
            raise PipelineError(f"Got {len(generator)} generators for {layout.size} images; pass one, or one for each.")
        if latents is None:
            return randn_tensor(shape, generator, self._execution_device, torch.float32)
        if latents.shape != shape:
            raise PipelineError(f"`latents` has shape {tuple(latents.shape)}, but this call needs {shape}.")
        return latents.to(self._execution_device).float()

    def _own_scheduler(self, steps: int) -> SchedulerMixin:
        """A copy for one call to step through. The pipeline's own shows the schedule, and takes no steps."""
        with SCHEDULER_LOCK:
            self.scheduler = matched_scheduler(self.scheduler, self.transformer.config, in_pixels=self.vae is None)
            set_timesteps(self.scheduler, steps, self._execution_device)
            return copy.deepcopy(self.scheduler)

    def _edit(self, pixels: Tensor, mask: PipelineImageInput | None, noise: Tensor, layout: BatchLayout) -> Edit:
        original = layout.spread(encode_images(self.vae, self.pixel_format.to_signed(pixels)), "image")
        edit = Edit(layout.spread(pixels, "image"), original, noise, self.transformer.noise_levels)
        if mask is not None:
            edit.redraw = layout.spread(read_masks(mask, pixels.shape[2:]).to(pixels.device), "mask_image")
            edit.keep = F.max_pool2d(edit.redraw.float(), vae_factor(self.vae)) == 0
        return edit

    def _model_call(self, model: ModelMixin) -> ModelCall:
        return lambda hidden_states, **inputs: model(hidden_states, **inputs, return_dict=False)[0]

    def _predictor(
        self, timesteps: Tensor, positive: Conditioning, negative: Conditioning, guidance: Guidance
    ) -> Predictor:
        model = self._model_call(self.transformer)
        guide = None if self.guide is None else self._model_call(self.guide)
        return Predictor(model, guide, timesteps, positive, negative, guidance, self.transformer.config.jump_embedding)

    def _extrapolator(self, scheduler: SchedulerMixin) -> Extrapolator | None:
        """The other schedulers have their own higher orders, and a distilled model's jumps need none."""
        is_euler = type(scheduler).__name__ == "FlowMatchEulerDiscreteScheduler"
        if self.config.second_order and is_euler and not self.transformer.config.jump_embedding:
            return Extrapolator(scheduler.sigmas)
        return None

    def _denoise(
        self,
        predict: Predictor,
        scheduler: SchedulerMixin,
        latents: Tensor,
        first: int,
        edit: Edit | None,
        generator: Generators,
        on_step_end: Callable[[int, Tensor, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """The one sampling loop, from the timestep with the index `first`."""
        timesteps = scheduler.timesteps
        if hasattr(scheduler, "set_begin_index"):  # else it would search for its place, waiting for the device
            scheduler.set_begin_index(first)
        offered = {"generator": generator, "use_clipped_model_output": True, "return_dict": False}
        options = {key: offered[key] for key in inspect.signature(scheduler.step).parameters if key in offered}
        extrapolate = self._extrapolator(scheduler)
        self._interrupted[threading.get_ident()] = False
        try:
            for index in self.progress_bar(range(first, len(timesteps))):
                prediction = predict(latents, index)
                direction = extrapolate(prediction, index) if extrapolate else prediction
                latents = scheduler.step(direction, timesteps[index], latents, **options)[0]
                if edit:
                    latents = edit.restore_latents(latents, timesteps[index + 1 :])
                latents = on_step_end(index - first, timesteps[index], latents, prediction)
                if self._interrupt:
                    break
        finally:
            self._interrupted.pop(threading.get_ident(), None)
        return latents

    def _output(self, latents: Tensor, edit: Edit | None, output_type: str) -> Tensor | np.ndarray | list[Image.Image]:
        if output_type == "latent":
            return latents
        images = decode_latents(self.vae, latents)
        if not images.isfinite().all():
            raise NotFiniteError("The images are not finite; sample in bfloat16 or float32, or with less guidance.")
        images = self.pixel_format.from_signed(images)
        if edit:
            images = edit.restore_pixels(images)
        if output_type == "pil":
            return to_pil(images, self.pixel_format)
        if output_type == "np":
            return VaeImageProcessor.pt_to_numpy(images)
        return images

    @property
    def _origin(self) -> Path | None:
        """The folder that it was loaded from, if any."""
        source = self.config.get("_name_or_path")
        if source and Path(source).is_dir():
            return Path(source)
        return None

    def is_stored_in(self, folder: Path) -> bool:
        """Whether that folder's transformer has these weights, in any precision."""
        stored = folder_fingerprint(folder)
        return bool(stored) and same_weights(stored, model_fingerprint(self.transformer))

    def known_copies(self) -> Copies | None:
        """The worst that training, an evaluation in its folder or an adapter's record says of this model."""
        record = (self.config.training or {}).get("copies")
        source = self._origin
        if source and (source / RESULTS).is_file():
            evaluated = with_evaluations(record, source)
            still_copies = evaluated is not None and copies_too_much(evaluated["share"])
            if still_copies or self.is_stored_in(source):  # changed weights keep a bad result, and no good one
                record = evaluated
        return worst_copies(record, *(adapter.copies for adapter in self._adapters.values()))

    def to_json_string(self) -> str:
        """Point the index at the two source files in the folder, so that it loads with diffusers alone."""
        index = json.loads(super().to_json_string())
        index["_class_name"] = ["pipeline_mmdit", "MMDiTPipeline"]
        index["format_version"] = FORMAT_VERSION
        for name in TRANSFORMERS:
            if getattr(self, name) is not None:
                index[name] = ["modeling_mmdit", "MMDiTTransformer2DModel"]
        index["training"] = shareable(index["training"])
        return json.dumps(index, indent=2) + "\n"

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write safetensors, configs and the two source files, replacing each only once all are written.

        A folder holds one model: saving over another deletes its weights, pictures, results and adapter.
        """
        folder = Path(save_directory).expanduser()
        hub_names = ("private", "token", "commit_message", "create_pr", "allow_copies")
        hub_options = {name: kwargs.pop(name) for name in hub_names if name in kwargs}
        repo_id = kwargs.pop("repo_id", folder.name)
        variant = kwargs.get("variant")
        if not kwargs.get("safe_serialization", True):
            raise PipelineError("MMDiT pipelines are saved as safetensors only.")
        holds_a_model = (folder / INDEX).is_file() or (folder / ADAPTER_RECORD).is_file()
        replaces_another = holds_a_model and not self.is_stored_in(folder)
        if variant and replaces_another:
            raise PipelineError(f"{folder} holds other weights, of which these are no variant; use another folder.")

        copies = self.known_copies()
        if not replaces_another:
            copies = with_evaluations(copies, folder)
        if copies:  # an evaluation names its weights' files, so in another dtype only the index would remember it
            self.register_to_config(training=(self.config.training or {}) | {"copies": copies})
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            super().save_pretrained(scratch, **kwargs)
            shutil.copyfile(__file__, Path(scratch, "pipeline_mmdit.py"))
            tidy_configs(Path(scratch), variant)
            move_pipeline(Path(scratch), folder, variant, replaces_another)
        self._describe(folder)
        if push_to_hub:
            self.push_to_hub(repo_id, variant=variant, **hub_options)

    def _describe(self, folder: Path) -> None:
        """Where the installed pipeline adds its model card."""

    def push_to_hub(
        self, repo_id: str, *, private: bool | None = None, allow_copies: bool = False, **kwargs: Any
    ) -> str:
        """As in diffusers, but a new repo is private unless `private=False`.

        A model that copies its training images goes to a public repo only with `allow_copies`.
        """
        reason = reason_to_stay_private(self.known_copies())
        if reason and not allow_copies:
            if private is False:
                raise PipelineError(reason)
            api = HfApi(token=kwargs.get("token"))
            repo_id = api.create_repo(repo_id, private=True, exist_ok=True).repo_id
            if not api.model_info(repo_id).private:
                raise PipelineError(f"{repo_id} is public. {reason}")
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)
