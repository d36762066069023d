"""The MMDiT sampling pipeline.

This file is copied into every saved pipeline, so it imports nothing from its package.
"""

import contextlib
import inspect
import json
import math
import operator
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import DiffusionPipeline, ImagePipelineOutput, ModelMixin, SchedulerMixin
from diffusers.image_processor import PipelineImageInput, VaeImageProcessor
from diffusers.loaders.lora_base import LoraBaseMixin, _fetch_state_dict
from diffusers.utils import logging
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image, ImageOps
from torch import Tensor

FORMAT_VERSION = 1
OUTPUT_TYPES = ("pil", "np", "pt", "latent")
VAE_SLICE_PIXELS = 2**17
UPSAMPLER_NOISE = 0.1  # hides the flaws of a generated small image, in training and sampling alike

Conditioning = dict[str, Tensor]  # keyed by the transformer's argument names
Predictor = Callable[[Tensor, int], Tensor]  # of the latents and the step's index
Generators = torch.Generator | list[torch.Generator] | None

logger = logging.get_logger("diffusers.mmdit")

# What a scheduler must agree on with the model. A plain `from_config` gets several of these wrong, silently.
FLOW_SCHEDULERS = ("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete", "UniPCMultistep", "DPMSolverMultistep")
DDPM_SCHEDULERS = ("DDPM", "DDIM", "UniPCMultistep", "DPMSolverMultistep")
FLOW_SETTINGS = {
    "prediction_type": "flow_prediction",
    "use_flow_sigmas": True,
    "predict_x0": True,
    "final_sigmas_type": "zero",
    "shift_terminal": None,
    **dict.fromkeys(["use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas"], False),
    **dict.fromkeys(["use_dynamic_shifting", "invert_sigmas"], False),
}
DDPM_SETTINGS = {
    "prediction_type": "epsilon",
    "use_flow_sigmas": False,
    "beta_schedule": "linear",
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "trained_betas": None,
    "rescale_betas_zero_snr": False,
    "timestep_spacing": "trailing",  # the default, "leading", would not start from pure noise
}


def matched_scheduler(scheduler: SchedulerMixin, model: Any, in_pixels: bool) -> SchedulerMixin:
    """The scheduler, set to the noise process that the model was trained on."""
    flow = model.prediction_type == "flow_prediction"
    allowed = FLOW_SCHEDULERS[:1] if model.jump_embedding else FLOW_SCHEDULERS if flow else DDPM_SCHEDULERS
    if type(scheduler).__name__.removesuffix("Scheduler") not in allowed:
        kind = "distilled" if model.jump_embedding else "flow" if flow else "DDPM"
        choices = ", ".join(f"{name}Scheduler" for name in allowed)
        raise ValueError(f"{type(scheduler).__name__} cannot sample this {kind} model; use one of: {choices}.")
    config, accepted = scheduler.config, inspect.signature(type(scheduler).__init__).parameters
    wanted: dict[str, Any] = {"num_train_timesteps": 1000, **(FLOW_SETTINGS if flow else DDPM_SETTINGS)}
    if not in_pixels:
        wanted |= {"clip_sample": False, "thresholding": False}
    if not config.get("algorithm_type", "+").endswith("+"):
        wanted["algorithm_type"] = "dpmsolver++"
    own, other = ("flow_shift", "shift") if "flow_shift" in accepted else ("shift", "flow_shift")
    if flow and config.get(own) == 1 and own in config.get("_use_default_values", ()):
        wanted[own] = config.get(other, 1.0)  # the same setting, under the previous scheduler's name for it
    changes = {key: value for key, value in wanted.items() if key in accepted and config[key] != value}
    return type(scheduler).from_config(config, **changes) if changes else scheduler


def set_timesteps(scheduler: SchedulerMixin, steps: int, device: torch.device) -> None:
    # The flow-match schedulers' own grid wastes its last step on sigma 0.001, and shifts that end twice.
    sigmas = np.linspace(1, 1 / steps, steps)
    name = type(scheduler).__name__
    if name == "FlowMatchEulerDiscreteScheduler":
        scheduler.set_timesteps(sigmas=sigmas, device=device)
        return
    if name == "FlowMatchHeunDiscreteScheduler":  # takes no sigmas, but spaces its own between these two
        scheduler.sigma_max, scheduler.sigma_min = sigmas[0], sigmas[-1]
    scheduler.set_timesteps(steps, device=device)


def add_noise(data: Tensor, noise: Tensor, levels: tuple[Tensor, Tensor]) -> Tensor:
    """Mix by the transformer's `noise_levels`."""
    return torch.addcmul(levels[0] * data, levels[1], noise)


def vae_factor(vae: ModelMixin | None) -> int:
    if vae is None:
        return 1
    return getattr(vae, "spatial_compression_ratio", None) or 2 ** (len(vae.config.block_out_channels) - 1)


def latent_statistics(vae: ModelMixin, like: Tensor) -> tuple[Tensor, Tensor]:
    """The shift and scale that give the VAE's latents unit variance."""
    config = vae.config
    shift = like.new_tensor(config.get("latents_mean") or config.get("shift_factor") or 0.0)
    scale = config.scaling_factor / like.new_tensor(config.get("latents_std") or 1.0)
    return shift.view(-1, 1, 1), scale.view(-1, 1, 1)


@contextlib.contextmanager
def overflow_guard(vae: ModelMixin, device: torch.device) -> Iterator[None]:
    """Many VAEs overflow in fp16 and give black images; they say so with `force_upcast`."""
    fragile = vae.config.get("force_upcast", False)
    half_weights = fragile and vae.dtype == torch.float16
    half_autocast = fragile and torch.get_autocast_dtype(device.type) == torch.float16
    with torch.autocast(device.type, enabled=False) if half_autocast else contextlib.nullcontext():
        try:
            if half_weights:
                vae.float()
            yield
        finally:
            if half_weights:
                vae.half()


def encode_images(vae: ModelMixin | None, images: Tensor) -> Tensor:
    """From pixels in [-1, 1] to what the transformer models."""
    if vae is None:
        return images
    with overflow_guard(vae, images.device):
        slices = images.split(max(1, VAE_SLICE_PIXELS // images[0, 0].numel()))
        codes = (vae.encode(part.to(vae.dtype), return_dict=False)[0] for part in slices)
        latents = torch.cat([code if isinstance(code, Tensor) else code.mode() for code in codes]).float()
    shift, scale = latent_statistics(vae, latents)
    return (latents - shift) * scale


def decode_latents(vae: ModelMixin | None, latents: Tensor) -> Tensor:
    if vae is None:
        return latents
    shift, scale = latent_statistics(vae, latents)
    slices = (latents / scale + shift).split(max(1, VAE_SLICE_PIXELS // (latents[0, 0].numel() * vae_factor(vae) ** 2)))
    with overflow_guard(vae, latents.device):
        return torch.cat([vae.decode(part.to(vae.dtype), return_dict=False)[0].float() for part in slices])


def to_pil(images: Tensor) -> list[Image.Image]:
    """From (B, C, H, W) in [0, 1]."""
    if images.shape[1] > 4:
        raise ValueError(f'{images.shape[1]} channels are no picture: give the pipeline a vae, or ask for "latent".')
    pixels = (images * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).cpu().numpy()
    return [Image.fromarray(image) for image in pixels]


def read_images(
    given: PipelineImageInput, channels: int, size: Sequence[int] | None = None, background: str = "white"
) -> Tensor:
    """PIL images, or arrays or tensors in [0, 1], as (B, C, H, W) in [0, 1]."""
    batches = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if isinstance(item, Image.Image):
            item = ImageOps.exif_transpose(item)
            if item.has_transparency_data:
                item = Image.alpha_composite(Image.new("RGBA", item.size, background), item.convert("RGBA"))
            deep = item.mode.startswith("I")
            item = (
                np.array(item, np.float32) / 65535 if deep else np.array(item.convert("L" if channels == 1 else "RGB"))
            )
        if isinstance(item, np.ndarray):
            item = torch.tensor(item) if item.ndim == 2 else torch.tensor(item).movedim(-1, -3)
        if not isinstance(item, Tensor):
            raise ValueError(f"An image must be a PIL image, an array or a tensor, not {type(item).__name__}.")
        item = item / 255 if item.dtype == torch.uint8 else item.float()
        item = item[(None,) * (4 - item.ndim)]
        if item.shape[1] not in (1, channels) or item.min() < -1e-3 or item.max() > 1 + 1e-3:
            found = f"{item.shape[1]} in [{item.min():.3g}, {item.max():.3g}]"
            raise ValueError(f"An image needs {channels} channels with values in [0, 1]; this has {found}.")
        if size and item.shape[2:] != tuple(size):
            item = F.interpolate(item, tuple(size), mode="bicubic", antialias=True).clamp(0, 1)
        batches.append(item.expand(-1, channels, -1, -1))
    if len({batch.shape[2:] for batch in batches}) > 1:
        raise ValueError("The images differ in size; pass `height` and `width`.")
    return torch.cat(batches)


def stretch(batch: Tensor, prompts: int, repeats: int, name: str) -> Tensor:
    """Give each output image its own row, from one in all, one for each prompt, or one each already."""
    if len(batch) not in (1, prompts, prompts * repeats):
        raise ValueError(f"Got {len(batch)} of `{name}` for {prompts} prompts or labels; pass one, or one for each.")
    return batch.repeat_interleave(prompts * repeats // len(batch), dim=0)


def join(first: Conditioning, second: Conditioning) -> Conditioning:
    """One batch of both, with the shorter text padded (and so masked)."""

    def padded(value: Tensor, other: Tensor) -> Tensor:
        missing = max(0, other.shape[1] - value.shape[1]) if value.ndim > 1 else 0
        return F.pad(value, (0, 0) * (value.ndim - 2) + (0, missing)) if missing else value

    return {key: torch.cat([padded(value, second[key]), padded(second[key], value)]) for key, value in first.items()}


class MMDiTLoraMixin(LoraBaseMixin):
    """LoRA as in diffusers. An adapter may also bring classes that the base model lacks."""

    _lora_loadable_modules: ClassVar = ["transformer"]
    CLASS_PREFIX = "classes."  # followed by the class's name
    _adapter_classes: dict[str, dict[str, Tensor]]

    def load_lora_weights(self, source: Any, adapter_name: str | None = None, **kwargs: Any) -> None:
        named = isinstance(source, dict) or str(source).endswith(".safetensors")
        options = {"weight_name": None if named else "pytorch_lora_weights.safetensors", "use_safetensors": True}
        state = _fetch_state_dict(source if isinstance(source, dict) else os.fspath(source), options | kwargs)
        layers = {f"transformer.{name}": layer for name, layer in self.transformer.named_modules()}
        rows = {key.removeprefix(self.CLASS_PREFIX): state[key] for key in state if key.startswith(self.CLASS_PREFIX)}
        targets = {key.partition(".lora_")[0] for key in state if not key.startswith(self.CLASS_PREFIX)}
        if not targets or not targets <= layers.keys():
            strangers = sorted(targets - layers.keys())[:3]
            raise ValueError(f"This is no LoRA for this model: it has weights for {strangers or 'no layer'}.")
        before = set(self.get_list_adapters().get("transformer", []))
        self.transformer.load_lora_adapter(state, adapter_name=adapter_name, _pipeline=self)
        [added] = set(self.get_list_adapters()["transformer"]) - before
        known = set(self.transformer.config.class_names or []).difference(*self._adapter_classes.values())
        self._adapter_classes[added] = {name: row for name, row in rows.items() if name not in known}
        self.transformer.set_classes(self._adapter_classes[added])

    def set_adapters(self, adapter_names: list[str] | str, adapter_weights: Any = None) -> None:
        super().set_adapters(adapter_names, adapter_weights)
        for name in self.get_active_adapters():  # two adapters may each have their own row for one name
            self.transformer.set_classes(self._adapter_classes.get(name, {}))

    def fuse_lora(self, components: Sequence[str] = ("transformer",), **kwargs: Any) -> None:
        super().fuse_lora(list(components), **kwargs)

    def unfuse_lora(self, components: Sequence[str] = ("transformer",), **kwargs: Any) -> None:
        super().unfuse_lora(list(components), **kwargs)

    def delete_adapters(self, adapter_names: list[str] | str) -> None:
        super().delete_adapters(adapter_names)
        self._forget([adapter_names] if isinstance(adapter_names, str) else adapter_names)

    def unload_lora_weights(self) -> None:
        super().unload_lora_weights()
        self._forget(list(self._adapter_classes))
        self._merged_adapters: set[str] = set()

    def _forget(self, adapters: list[str]) -> None:
        """Drop the classes that came with these adapters, unless they were fused in or another still has them."""
        gone = {name: self._adapter_classes.pop(name, {}) for name in adapters}
        kept = [*self._adapter_classes.values(), *(gone[name] for name in gone if name in self._merged_adapters)]
        self.transformer.set_classes({}, without=set().union(*gone.values()).difference(*kept))


class MMDiTPipeline(DiffusionPipeline, MMDiTLoraMixin):
    """Draws images with an MMDiT, from classes, prompts or nothing, in pixels or in a VAE's latents.

    `num_inference_steps` and `guidance_scale` are the defaults of a call. `training` holds the facts for the card.
    """

    scheduler: SchedulerMixin
    model_cpu_offload_seq = "text_encoder->transformer->vae"
    _optional_components: ClassVar = ["vae", "text_encoder", "tokenizer"]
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
    ) -> None:
        super().__init__()
        if format_version > FORMAT_VERSION:
            raise ValueError(f"This pipeline has format {format_version}, newer than {FORMAT_VERSION}; upgrade.")
        if vae is not None and not hasattr(vae, "_hf_hook") and any(weight.is_meta for weight in vae.parameters()):
            raise ValueError("Some of the vae's weights are missing from its file.")
        self.register_modules(
            transformer=transformer, scheduler=scheduler, vae=vae, text_encoder=text_encoder, tokenizer=tokenizer
        )
        self.register_to_config(
            num_inference_steps=num_inference_steps,
            guidance_scale=guidance_scale,
            max_sequence_length=max_sequence_length,
            training=training,
            format_version=format_version,
        )
        self._adapter_classes = {}

    @classmethod
    def from_pipe(cls, pipeline: DiffusionPipeline, **kwargs: Any) -> "MMDiTPipeline":
        # diffusers drops a model whose class is not the very one annotated, and this file cannot name ours.
        return super().from_pipe(pipeline, **(pipeline.components | kwargs))

    @property
    def class_names(self) -> list[str]:
        return list(self.transformer.config.class_names or [])

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """Channels, height and width of the pictures it was trained on."""
        height, width = (side * vae_factor(self.vae) for side in self.transformer.trained_size)
        return (self.transformer if self.vae is None else self.vae).config.in_channels, height, width

    def class_ids(self, labels: Any) -> Tensor:
        names = self.class_names
        labels = labels.tolist() if isinstance(labels, Tensor | np.ndarray) else labels
        ids = {name: index for index, name in enumerate(names)}

        def find(label: Any) -> int:
            if isinstance(label, str) and label in ids:
                return ids[label]
            if hasattr(label, "__index__") and not isinstance(label, bool) and 0 <= label < len(names):
                return operator.index(label)
            shown = ", ".join(map(repr, names[:30])) + ", ..." * (len(names) > 30)
            raise ValueError(f"Unknown class {label!r}: use an id from 0 to {len(names) - 1}, or a name among {shown}.")

        return torch.tensor(
            [find(label) for label in (labels if isinstance(labels, list | tuple | range) else [labels])]
        )

    def encode_prompt(self, prompt: str | Sequence[str]) -> tuple[Tensor, Tensor]:
        """The `prompt_embeds` (B, tokens, width) and `prompt_attention_mask` (B, tokens) of some prompts."""
        if self.text_encoder is None:
            raise ValueError("This pipeline has no text encoder: pass `prompt_embeds` (and negative ones to guide).")
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        limit = self.config.max_sequence_length
        tokens = self.tokenizer(prompts, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        ids, mask = tokens.input_ids.to(self._execution_device), tokens.attention_mask.to(self._execution_device)
        with torch.autocast(ids.device.type, enabled=False):  # T5 overflows in fp16
            return self.text_encoder(input_ids=ids, attention_mask=mask)[0], mask.bool()

    def count_tokens(self, prompts: Sequence[str]) -> list[int]:
        """Their lengths before any cut."""
        return [len(ids) for ids in self.tokenizer(list(prompts), verbose=False).input_ids]

    def _text(self, prompt: Any, embeds: Tensor | None, mask: Tensor | None, pooled: Tensor | None) -> Conditioning:
        if embeds is None:
            prompts = [prompt or ""] if isinstance(prompt, str | None) else list(prompt)
            if not prompts or not all(isinstance(text, str) for text in prompts):
                raise ValueError("A prompt must be a string, or a list of at least one string.")
            embeds, mask = self.encode_prompt(prompts)
            if cut := sum(length > self.config.max_sequence_length for length in self.count_tokens(prompts)):
                logger.warning(f"{cut} prompts were cut to {self.config.max_sequence_length} tokens.")
        elif prompt is not None:
            raise ValueError("Pass a prompt or its embeddings, not both.")
        mask = torch.ones(embeds.shape[:2], dtype=torch.bool) if mask is None else mask.bool()
        text = {"encoder_hidden_states": embeds, "encoder_attention_mask": mask}
        return text if pooled is None else text | {"pooled_projections": pooled}

    def _conditioning(
        self, class_labels: Any, text: tuple[Any, ...], negative: tuple[Any, ...], guided: bool
    ) -> tuple[Conditioning, Conditioning]:
        """What is asked for, and what guidance steers away from (empty when unguided)."""
        if class_labels is not None and not self.class_names:
            raise ValueError("This model has no classes, so it takes no `class_labels`.")
        if self.transformer.config.text_dim:
            return self._text(*text), self._text(*negative) if guided else {}
        if any(value is not None for value in (*text, *negative)):
            remedy = "; pass `class_labels`" * bool(self.class_names)
            raise ValueError(f"This model was not trained on text, so it takes no prompt{remedy}.")
        if not self.class_names:
            return {}, {}
        labels = self.class_ids(self.class_names if class_labels is None else class_labels)
        if not len(labels):
            raise ValueError("`class_labels` is empty.")
        return {"class_labels": labels}, {"class_labels": torch.tensor([len(self.class_names)])} if guided else {}

    def _output_size(self, height: int | None, width: int | None, latents: Tensor | None) -> list[int]:
        factor, trained = vae_factor(self.vae), self.image_shape[1:]
        step, size = factor * self.transformer.config.patch_size, []
        for axis, (name, side) in enumerate({"height": height, "width": width}.items()):
            if side is None:
                side = trained[axis] if latents is None else latents.shape[axis - 2] * factor
            largest = self.transformer.largest_size[axis] * factor
            if side != trained[axis] and (side % step or not 0 < side <= largest):
                allowed = f"{trained[axis]}, as in training, or a multiple of {step} up to {largest}"
                raise ValueError(f"`{name}` {side} is not possible; use {allowed}.")
            size.append(side)
        return size

    def _denoise(
        self,
        predict: Predictor,
        latents: Tensor,
        first: int,
        generator: Generators,
        after: Callable[[int, Tensor, Tensor], Tensor],
    ) -> Tensor:
        """The one sampling loop. `after` takes a step's index, result and prediction, and gives the next input."""
        scheduler, self._interrupt = self.scheduler, False
        if hasattr(scheduler, "set_begin_index"):  # else it would search for its place, waiting for the device
            scheduler.set_begin_index(first)
        options = {"generator": generator, "use_clipped_model_output": True, "return_dict": False}
        options = {key: options[key] for key in inspect.signature(scheduler.step).parameters if key in options}
        for index in self.progress_bar(range(first, len(scheduler.timesteps))):
            prediction = predict(latents, index)
            latents = scheduler.step(prediction, scheduler.timesteps[index], latents, **options)[0]
            latents = after(index, latents, prediction)
            if self._interrupt:
                break
        return latents

    def _model_call(self) -> Callable[..., Tensor]:
        return lambda hidden_states, **inputs: self.transformer(hidden_states, **inputs, return_dict=False)[0]

    def _predictor(
        self, wanted: Conditioning, unwanted: Conditioning, scale: float, interval: Sequence[float]
    ) -> Predictor:
        """The model as the sampling loop sees it, with its conditioning and guidance inside."""
        both = join(wanted, wanted | unwanted) if unwanted else wanted
        for conditioning in (wanted, both):  # the fastest attention kernels take no mask
            if "encoder_attention_mask" in conditioning and conditioning["encoder_attention_mask"].all():
                del conditioning["encoder_attention_mask"]
        timesteps, model = [*self.scheduler.timesteps.tolist(), 0.0], self._model_call()

        def predict(latents: Tensor, index: int) -> Tensor:
            guided = bool(unwanted) and interval[0] <= timesteps[index] / 1000 <= interval[1]
            inputs = torch.cat([latents, latents]) if guided else latents
            times = {"timestep": self.scheduler.timesteps[index].float().expand(len(inputs))}
            if self.transformer.config.jump_embedding:
                times["jump"] = times["timestep"] - timesteps[index + 1]
            prediction = model(hidden_states=inputs, **times, **(both if guided else wanted))
            return prediction[len(latents) :].lerp(prediction[: len(latents)], scale) if guided else prediction

        return predict

    @torch.no_grad()
    def __call__(
        self,
        prompt: str | Sequence[str] | None = None,
        *,
        class_labels: int | str | Sequence[int | str] | Tensor | None = None,
        negative_prompt: str | Sequence[str] | None = None,
        image: PipelineImageInput | None = None,
        mask_image: PipelineImageInput | None = None,
        strength: float | None = None,
        height: int | None = None,
        width: int | None = None,
        num_inference_steps: int | None = None,
        guidance_scale: float | None = None,
        guidance_interval: Sequence[float] = (0.0, 1.0),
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
        callback_on_step_end: Callable[[Any, int, Tensor, dict[str, Tensor]], dict[str, Tensor] | None] | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        return_dict: bool = True,
    ) -> Any:
        """Draw `num_images_per_prompt` images for each prompt or label. Arguments follow diffusers, and:

        Args:
            class_labels: Ids (int) or names (str). Default: every class.
            image: The picture to start from or, for an upsampler, the small picture.
            mask_image: White where `image` is to be redrawn; the rest stays as it is.
            strength: The share of the steps that run on `image`. Default: 0.6, or 1 with a mask.
            guidance_scale: 1 is unguided.
            guidance_interval: Guide only where `timestep / 1000` lies in this range, which saves model calls.
            latents: The noise to start from.
        """
        model, device, factor = self.transformer, self._execution_device, vae_factor(self.vae)
        steps = self.config.num_inference_steps if num_inference_steps is None else num_inference_steps
        scale = self.config.guidance_scale if guidance_scale is None else guidance_scale
        repeats, small_size = num_images_per_prompt, model.config.upsample_from
        (low, high), offered = guidance_interval, self._callback_tensor_inputs
        stray = (image is None or small_size) and (strength is not None or mask_image is not None)
        callback_inputs = getattr(callback_on_step_end, "tensor_inputs", callback_on_step_end_tensor_inputs)
        for wrong, message in [
            (not 1 <= steps <= 1000, f"`num_inference_steps` must be from 1 to 1000, not {steps}."),
            (not 0 <= scale < math.inf, f"`guidance_scale` must be 0 or more, not {scale}."),
            (model.config.jump_embedding and scale != 1, "Guidance is built into a distilled model; leave it at 1."),
            (not 0 <= low <= high <= 1, f"`guidance_interval` must be a range within 0 and 1, not {low}, {high}."),
            (repeats < 1, f"`num_images_per_prompt` must be at least 1, not {repeats}."),
            (output_type not in OUTPUT_TYPES, f"`output_type` must be one of {OUTPUT_TYPES}, not {output_type!r}."),
            (small_size and image is None, "This is an upsampler: pass the small pictures as `image`."),
            (stray, "`strength` and `mask_image` need an `image` to edit."),
            (strength is not None and not 0 < strength <= 1, f"`strength` must be in (0, 1], not {strength}."),
            (set(callback_inputs) - set(offered), f"A callback can ask for {offered}, not {callback_inputs}."),
        ]:
            if wrong:
                raise ValueError(message)

        wanted, unwanted = self._conditioning(
            class_labels,
            (prompt, prompt_embeds, prompt_attention_mask, pooled_prompt_embeds),
            (negative_prompt, negative_prompt_embeds, negative_prompt_attention_mask, negative_pooled_prompt_embeds),
            guided=scale != 1,
        )
        if unwanted and unwanted.keys() != wanted.keys():
            raise ValueError("Pass both `pooled_prompt_embeds` and `negative_pooled_prompt_embeds`, or neither.")
        (channels, *trained), size = self.image_shape, self._output_size(height, width, latents)
        if small_size:
            small_size = [round(small_size[axis] * size[axis] / trained[axis]) for axis in (0, 1)]
        pixels = None if image is None else read_images(image, channels, small_size or size).to(device)

        given = [len(value) for value in wanted.values()] + ([] if pixels is None else [len(pixels)])
        prompts = max(given or [1 if latents is None else max(1, len(latents) // repeats)])
        shape = (prompts * repeats, model.config.in_channels, size[0] // factor, size[1] // factor)
        if isinstance(generator, list) and len(generator) != shape[0]:
            raise ValueError(f"Got {len(generator)} generators for {shape[0]} images; pass one, or one for each.")
        if latents is not None and latents.shape != shape:
            raise ValueError(f"`latents` has shape {tuple(latents.shape)}, but this call needs {shape}.")
        wanted, unwanted = (
            {key: stretch(value.to(device), prompts, repeats, name) for key, value in conditioning.items()}
            for conditioning, name in ((wanted, "prompt or class_labels"), (unwanted, "negative_prompt"))
        )
        # The state stays in float32: a scheduler returns what it is given, and would round at every step.
        noise = randn_tensor(shape, generator, device, torch.float32) if latents is None else latents.to(device).float()

        self.scheduler = matched_scheduler(self.scheduler, model.config, self.vae is None)
        set_timesteps(self.scheduler, steps, device)
        timesteps, first, latents, keep = self.scheduler.timesteps, 0, noise, None
        if pixels is not None and small_size:
            small = stretch(pixels * 2 - 1, prompts, repeats, "image")
            grain = randn_tensor(small.shape, generator, device, small.dtype)
            wanted["low_resolution"] = small + UPSAMPLER_NOISE * grain
        elif pixels is not None:
            original = stretch(encode_images(self.vae, pixels * 2 - 1), prompts, repeats, "image")
            if mask_image is not None:
                mask = read_images(mask_image, 1, size, background="black").to(device)
                redraw = stretch(mask >= 0.5, prompts, repeats, "mask_image")
                keep = F.max_pool2d(redraw.float(), factor) == 0
            strength = strength or (0.6 if keep is None else 1.0)
            if first := (steps - max(1, round(steps * strength))) * self.scheduler.order:
                latents = add_noise(original, noise, model.noise_levels(timesteps[first]))

        def after(index: int, latents: Tensor, prediction: Tensor) -> Tensor:
            if keep is not None:
                last = index + 1 == len(timesteps)
                known = original if last else add_noise(original, noise, model.noise_levels(timesteps[index + 1]))
                latents = torch.where(keep, known, latents)
            if callback_on_step_end is None:
                return latents
            tensors = {key: latents if key == "latents" else prediction for key in callback_inputs}
            return (callback_on_step_end(self, index - first, timesteps[index], tensors) or {}).get("latents", latents)

        predict = self._predictor(wanted, unwanted, scale, guidance_interval)
        latents = self._denoise(predict, latents, first, generator, after)
        images: Any = latents
        if output_type != "latent":
            images = decode_latents(self.vae, latents)
            if not images.isfinite().all():
                raise FloatingPointError("The images are not finite; load the pipeline in bfloat16 or float32.")
            images = (images / 2 + 0.5).clamp(0, 1)
            if pixels is not None and keep is not None:  # a VAE does not give back exactly what it was given
                images = torch.where(redraw, images, stretch(pixels, prompts, repeats, "image"))
            if output_type != "pt":
                images = to_pil(images) if output_type == "pil" else VaeImageProcessor.pt_to_numpy(images)
        self.maybe_free_model_hooks()
        return ImagePipelineOutput(images=images) if return_dict else (images,)

    def to_json_string(self) -> str:
        """Point the index at the two source files in the folder, so that it loads with diffusers alone."""
        index = json.loads(super().to_json_string())
        index["_class_name"] = ["pipeline_mmdit", "MMDiTPipeline"]
        index["transformer"] = ["modeling_mmdit", "MMDiTTransformer2DModel"]
        return json.dumps(index, indent=2) + "\n"

    def save_pretrained(self, save_directory: str | os.PathLike, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Write safetensors, configs and the two source files, replacing each only once all are written."""
        folder = Path(save_directory)
        hub_options = {key: kwargs.pop(key) for key in ("private", "token", "commit_message") if key in kwargs}
        repo_id = kwargs.pop("repo_id", folder.name)
        if not kwargs.get("safe_serialization", True):
            raise ValueError("MMDiT pipelines are saved as safetensors only.")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
            super().save_pretrained(scratch, **kwargs)
            shutil.copyfile(__file__, Path(scratch, "pipeline_mmdit.py"))
            for path in Path(scratch).rglob("*"):
                if path.name == "model_index.json" or path.name.endswith("config.json"):  # they record local paths
                    config = json.loads(path.read_bytes())
                    public = {key: value for key, value in config.items() if not key.endswith("name_or_path")}
                    path.write_text(json.dumps(public, indent=2) + "\n")
            for path in sorted(Path(scratch).rglob("*"), key=lambda path: path.name == "model_index.json"):
                target = folder / path.relative_to(scratch)
                if path.is_file():
                    target.parent.mkdir(exist_ok=True)
                    shutil.copymode(Path(scratch, "model_index.json"), path)  # safetensors writes for the owner only
                    path.replace(target)
        if push_to_hub:
            self.push_to_hub(repo_id, variant=kwargs.get("variant"), **hub_options)

    def push_to_hub(self, repo_id: str, *, private: bool | None = None, **kwargs: Any) -> str:
        """As in diffusers, but a new repo is private unless `private=False`."""
        return super().push_to_hub(repo_id, private=private is not False, **kwargs)
