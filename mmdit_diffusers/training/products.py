"""What a run makes: the model to train, its objective and samples, and how it is previewed and saved."""

import copy
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, DPMSolverMultistepScheduler, FlowMatchEulerDiscreteScheduler
from PIL import Image
from torch import nn

from ..data.batches import Batch, Samples
from ..data.cache import Dataset
from ..data.encoded import as_tensor, cached_latents, cached_text, to_unit
from ..errors import UserError
from ..hub.adapter import save_adapter
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..objectives import Objective
from ..objectives.autoencoding import Autoencoding, Reconstructor
from ..objectives.denoising import Denoising, shrink
from ..objectives.distillation import Distillation
from ..pictures import grid
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import VAE_SLICE_PIXELS, matched_scheduler, to_pil, vae_factor
from . import lora
from .parts import Parts
from .plan import Plan
from .team import Team

PREVIEW_ROWS = 16
PREVIEW_PIXELS = 2**17


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices, evenly over `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def pixel_samples(data: Dataset) -> Samples:
    return Samples(as_tensor(data.images), torch.arange(len(data)))


def build_transformer(parts: Parts, plan: Plan) -> MMDiTTransformer2DModel:
    if parts.base is None:
        return MMDiTTransformer2DModel(**plan.model)
    base = parts.base.transformer
    model = base.variant(sample_size=parts.grid, jump_embedding=bool(parts.flags.distill_from))
    known = parts.base.class_names
    if known:  # a new class starts as the null label, which already draws plausible images
        null = model.label_embedding.weight[-1].detach()
        model.set_classes({name: null for name in parts.data.class_names or [] if name not in known})
    if parts.flags.rank:
        if model.config.position_table_size != base.config.position_table_size:
            raise UserError(
                "This model's learned positions cannot grow in an adapter; leave out --rank or --resolution."
            )
        lora.attach(model, parts.flags.rank, parts.flags.lora_alpha, known, plan.adapt_convolutions)
    return model


def build_scheduler(model: Any, plan: Plan, in_pixels: bool) -> Any:
    if model.prediction_type == "epsilon":
        scheduler = DDIMScheduler()
    elif plan.multistep:
        scheduler = DPMSolverMultistepScheduler(flow_shift=plan.shift)
    else:
        scheduler = FlowMatchEulerDiscreteScheduler(shift=plan.shift)
    return matched_scheduler(scheduler, model, in_pixels)


class PipelineProduct:
    def __init__(self, parts: Parts, plan: Plan, team: Team) -> None:
        self.parts, self.plan, self.team = parts, plan, team
        self.model = build_transformer(parts, plan).to(team.device).train()
        self.flow = self.model.config.prediction_type == "flow_prediction"
        # The averaged weights take the transformer's place whenever the pipeline is used.
        self.pipe = MMDiTPipeline(
            self.model,
            build_scheduler(self.model.config, plan, in_pixels=parts.vae is None),
            parts.vae,
            parts.text_encoder,
            parts.tokenizer,
            num_inference_steps=plan.num_inference_steps,
            guidance_scale=plan.guidance_scale,
            max_sequence_length=parts.base.config.max_sequence_length
            if parts.base
            else parts.flags.max_sequence_length,
        ).to(team.device)
        self.pipe.set_progress_bar_config(disable=True)
        self.pipe.cuda_graphs = False  # previews are rare, and a graph would hold memory between them
        captions = parts.data.captions or []
        self.prompts = parts.flags.validation_prompts or [
            captions[index] for index in spread(len(captions), PREVIEW_ROWS)
        ]
        # An upsampler's previews are sharpened training images, which must not go into the card.
        self.previews_are_public = not self.model.config.upsample_from

    def objective(self, null: Batch) -> Objective:
        if self.parts.flags.distill_from:
            teacher = self.parts.base.transformer.to(self.team.device)
            return Distillation(teacher, self.parts.base.config.guidance_scale, null, self.plan.shift)
        return Denoising(self.model.noise_levels, self.flow, self.plan.logit_mean, self.model.config.upsample_from)

    def samples(self, data: Dataset) -> Samples:
        samples, pipe, conditions = pixel_samples(data), self.pipe, torch.from_numpy(data.conditions)
        if pipe.vae is not None:
            with self.team.accelerator.autocast():
                latents = cached_latents(data, pipe.vae, self.parts.flags.random_flip, self.team.precision)
            samples.data = as_tensor(latents)
        if pipe.text_encoder is not None:
            text, starts, cut = cached_text(data, pipe)
            if cut:
                self.team.say(
                    f"{cut:,} captions were cut to {pipe.config.max_sequence_length} tokens (--max_sequence_length)."
                )
            samples.text, samples.text_starts = as_tensor(text), torch.from_numpy(starts)
            samples.conditions, samples.null = conditions, len(starts) - 2
        elif pipe.class_names:
            ids = {name: index for index, name in enumerate(pipe.class_names)}
            samples.null = len(ids)  # also for a held-out class that training lacks
            samples.conditions = torch.tensor([ids.get(name, len(ids)) for name in data.class_names or [""]])[
                conditions
            ]
        return samples

    def using(self, averaged: nn.Module) -> MMDiTPipeline:
        self.pipe.transformer = averaged
        return self.pipe

    def preview(self, averaged: nn.Module) -> Image.Image:
        pipe, data = self.using(averaged), self.parts.data
        names = data.class_names if pipe.class_names and data.class_names else []
        call: dict[str, Any] = (
            {"class_labels": [names[index] for index in spread(len(names), PREVIEW_ROWS)]} if names else {}
        )
        call = {"prompt": self.prompts} if pipe.text_encoder is not None else call
        rows = len(next(iter(call.values()))) if call else 8
        decoding = 8 if vae_factor(pipe.vae) >= 8 else 1  # a large VAE costs more than the sampling
        columns = max(1, min(8, PREVIEW_PIXELS // (decoding * rows * math.prod(data.shape[1:3]))))
        call["num_images_per_prompt"] = columns if call else rows * columns
        if small := pipe.transformer.config.upsample_from:
            chosen = spread(len(data), rows * columns)
            values = [(data.captions or data.class_names or [""])[index] for index in data.conditions[chosen]]
            call = {key: values for key in call if key != "num_images_per_prompt"}
            call["image"] = shrink(to_unit(data.images[chosen]), small)
        with self.team.accelerator.autocast():
            images = pipe(**call, generator=torch.Generator().manual_seed(0)).images
        return grid(images, columns if columns > 2 else None)

    def save(self, averaged: nn.Module, folder: Path, training: dict[str, Any]) -> None:
        self.pipe.register_to_config(training=training | ({"prompt": self.prompts[0]} if self.prompts else {}))
        if self.parts.flags.rank:
            save_adapter(averaged, folder, self.parts.base.class_names, training["base_model"])
            averaged = lora.merged(averaged)
        self.using(averaged).save_pretrained(folder)


class AutoencoderProduct:
    previews_are_public = False  # they are reconstructions of training images

    def __init__(self, parts: Parts, plan: Plan, team: Team) -> None:
        self.data, self.team = parts.data, team
        self.model = Reconstructor(AutoencoderKL(**plan.model)).to(team.device)

    def objective(self, null: Batch) -> Objective:
        return Autoencoding(self.model.vae)

    def samples(self, data: Dataset) -> Samples:
        return pixel_samples(data)

    def some_images(self, count: int) -> torch.Tensor:
        return to_unit(self.data.images[spread(len(self.data), count)]).to(self.team.device) * 2 - 1

    @torch.no_grad()
    def preview(self, averaged: Any) -> Image.Image:
        images = self.some_images(16)
        pairs = torch.stack([images, averaged.vae(images).sample], 1).flatten(0, 1)
        return grid(to_pil((pairs / 2 + 0.5).clamp(0, 1)), 8)

    @torch.no_grad()
    def save(self, averaged: Any, folder: Path, training: dict[str, Any]) -> None:
        vae, at_once = copy.deepcopy(averaged.vae), max(1, VAE_SLICE_PIXELS // math.prod(self.data.shape[1:3]))
        images = self.some_images(max(64, 2 * at_once))
        latents = torch.cat([vae.encode(part).latent_dist.mode() for part in images.split(at_once)])
        vae.register_to_config(
            shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item(), _training=training
        )
        vae.save_pretrained(folder)


Product = PipelineProduct | AutoencoderProduct
