"""Training a transformer that draws: from scratch, from a base, as an adapter, or from a teacher."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import (
    DDIMScheduler,
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
    ModelMixin,
    SchedulerMixin,
)
from torch import nn

from .. import hardware
from ..data.cache import Dataset
from ..data.draws import Draws
from ..data.encoded import to_stored
from ..data.fields import Batch
from ..data.source import Samples
from ..errors import UserError
from ..evaluation.generation import generate_like
from ..hub.adapter import save_adapter, save_adapter_alone
from ..inputs import Inputs
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..objectives import Objective
from ..objectives.denoising import Denoising
from ..objectives.distillation import Distillation
from ..pictures import to_picture
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import TEXT_ENCODERS, TOKENIZERS, Conditioning, matched_scheduler, vae_factor
from ..recipe.schema import Recipe
from ..storage import Json
from ..visits import copied_to, visiting, weights_of
from . import lora, sd3
from .augmentation import Augmenter
from .encoding import encode_samples
from .preview import Preview, evenly_spaced
from .recomputation import recompute_activations
from .trained import Trained
from .weights import with_weights

PREVIEW_ROWS = 16
PREVIEW_COLUMNS = 8
PREVIEW_PIXELS = 2**17
REMEMBERED_BATCHES = 32  # of prompts
SD3_PREVIEWS = 4  # each costs about as much as training on 25 images


class GenerationTask:
    def __init__(
        self,
        recipe: Recipe,
        inputs: Inputs,
        device: torch.device,
        precision: str,
        preview_prompts: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        self.recipe = recipe
        self.inputs = inputs
        self.device = device
        self.precision = precision
        self.preview_prompts = preview_prompts
        self.say = say
        self.sd3 = inputs.base if inputs.base and inputs.base.is_sd3 else None
        self.draws_slowly = self.sd3 is not None
        self.adapter_base = self.sd3.as_base() if self.sd3 and recipe.lora else None  # before its weights are rounded
        self.model = build_transformer(recipe, inputs, precision)
        self.augmenter = None
        if recipe.augmentation:
            self.augmenter = Augmenter(recipe.augmentation, colour_channels(inputs), inputs.data.has_alpha)
            projection = nn.Linear(self.augmenter.description_size, self.model.output.in_features, bias=False)
            self.model.augmentation_projection = projection
        self.model.to(device).train()
        if inputs.vae and not self.sd3:  # beside SD3 it only visits, as the text encoders do
            inputs.vae.to(device)
        self.base_guide = None
        if inputs.base and inputs.base.guide and not recipe.guide:
            self.base_guide = inputs.base.guide.variant(inputs.model_size).to(device).eval()
        self.draws_new_pictures = not (self.model.config.upsample_from or self.model.config.control)
        self.remembered_prompts = functools.lru_cache(REMEMBERED_BATCHES)(self.embed_prompts)
        self.samples = self.encode(inputs.data)
        self.objective = self.build_objective()

    def build_objective(self) -> Objective:
        if self.recipe.denoising:
            return Denoising(self.model, self.recipe.denoising.logit_mean, self.recipe.denoising.logit_std)
        assert self.recipe.distillation is not None and self.inputs.base is not None
        return Distillation(
            teacher=self.inputs.base.transformer.to(self.device),
            guidance_scale=self.inputs.base.config.guidance_scale,
            null=self.samples.null(self.device),
            shift=self.recipe.sampling.shift,
            teacher_steps=self.recipe.distillation.teacher_steps,
            guide=self.base_guide,
            is_balanced=self.inputs.base.config.balanced_guidance,
        )

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        if self.augmenter:
            batch = self.augmenter(batch, draws)
        return self.objective.draw(batch, draws)

    def pipeline(self, trained: Trained) -> MMDiTPipeline:
        """Its text encoders are on the host."""
        inputs = self.inputs
        further_encoders: dict[str, Any] = {
            name: getattr(self.sd3, name, None) for name in (*TEXT_ENCODERS[1:], *TOKENIZERS[1:])
        }
        guide = without_layouts(trained.guide) if trained.guide else self.base_guide
        pipe = MMDiTPipeline(
            trained.model,
            self.scheduler(),
            inputs.vae,
            inputs.text_encoder,
            inputs.tokenizer,
            num_inference_steps=self.recipe.sampling.num_inference_steps,
            guidance_scale=self.recipe.sampling.guidance_scale,
            balanced_guidance=self.recipe.sampling.balanced_guidance,
            max_sequence_length=inputs.base.config.max_sequence_length if inputs.base else inputs.max_sequence_length,
            guide=None if self.recipe.distillation else guide,
            second_order=self.recipe.sampling.flow_scheduler == "second_order_euler",
            pixels=inputs.data.pixel_format or None,
            control_pixels=(inputs.data.control and inputs.data.control.pixel_format) or None,
            **further_encoders,
        )
        pipe.set_progress_bar_config(disable=True)
        pipe.cuda_graphs = False  # previews are rare, and a graph would hold memory between them
        return pipe

    def vae_on_device(self) -> AbstractContextManager[None]:
        return copied_to(weights_of([self.inputs.vae] if self.inputs.vae else []), self.device)

    def embed_prompts(self, *prompts: str) -> Conditioning:
        pipe = self.pipeline(Trained(self.model))
        with visiting(pipe.text_encoders, self.device):
            return {name: value.cpu() for name, value in pipe.embed_prompts(prompts).items()}

    def drawing_pipeline(self, trained: Trained) -> MMDiTPipeline:
        """Every preview has the same prompts, so only the first needs the text encoders."""
        pipe = self.pipeline(trained)
        pipe.embed_prompts = lambda prompts: dict(self.remembered_prompts(*prompts))  # type: ignore[method-assign]
        return pipe

    def scheduler(self) -> SchedulerMixin:
        sampling = self.recipe.sampling
        if self.model.config.prediction_type == "epsilon":
            scheduler = DDIMScheduler()
        elif sampling.flow_scheduler == "dpm_solver":
            scheduler = DPMSolverMultistepScheduler(flow_shift=sampling.shift)
        else:
            scheduler = FlowMatchEulerDiscreteScheduler(shift=sampling.shift)
        return matched_scheduler(scheduler, self.model.config, in_pixels=self.inputs.vae is None)

    def encode(self, data: Dataset) -> Samples:
        pipe = self.pipeline(Trained(self.model))
        if data.stream:  # the encoders' work is never done
            pipe.to(self.device)
        with visiting(pipe.text_encoders, self.device), self.vae_on_device():
            return encode_samples(data, pipe, self.recipe.batching, self.precision, self.say)

    def repeated_parts(self) -> list[nn.Module]:
        return list(self.model.blocks)

    def enable_gradient_checkpointing(self) -> None:
        recompute_activations(self.model)

    def images_like(self, trained: Trained, data: Dataset, rows: np.ndarray, seed: int = 0) -> np.ndarray:
        with hardware.autocast(self.device, self.precision), self.vae_on_device():
            return generate_like(self.drawing_pipeline(trained), data, rows, seed)

    def preview(self, trained: Trained) -> Preview:
        """A line of pictures for each of some classes or prompts, always from the same noise."""
        data = self.inputs.data
        prompts = list(self.preview_prompts) if self.inputs.text_encoder else []
        if not self.draws_new_pictures:
            prompts = []
        examples = preview_examples(data, SD3_PREVIEWS if self.sd3 else PREVIEW_ROWS)
        lines = len(prompts or examples)
        decoding_cost = 8 if vae_factor(self.inputs.vae) >= 8 else 1  # a large VAE costs more than the sampling
        affordable = PREVIEW_PIXELS // (decoding_cost * lines * math.prod(data.shape[1:3]))
        if self.sd3:
            affordable = SD3_PREVIEWS // lines
        columns = max(1, min(PREVIEW_COLUMNS, affordable))
        sizes = []
        if self.model.config.upsample_from:
            images = self.images_like(trained, data, np.array(evenly_spaced(len(data), lines * columns)))
        elif prompts:
            images = self.draw_prompts(trained, prompts, columns)
        else:
            rows = rows_alike(data, examples, columns)
            images = self.images_like(trained, data, rows)
            sizes = [data.sizes[bucket] for bucket in data.buckets[rows]]
        controls = []
        if self.model.config.control and data.control:
            controls = [to_picture(image, data.control.has_alpha) for image in data.control.framed(examples)]
        return Preview(images, columns if columns > 2 else None, not prompts, data.has_alpha, controls, sizes)

    def draw_prompts(self, trained: Trained, prompts: list[str], repeats: int) -> np.ndarray:
        pipe = self.drawing_pipeline(trained)
        generator = torch.Generator().manual_seed(0)
        with hardware.autocast(self.device, self.precision), self.vae_on_device():
            images = pipe(prompts, num_images_per_prompt=repeats, generator=generator, output_type="pt").images
        return to_stored(images, self.inputs.data.dtype)

    def export(self, trained: Trained, folder: Path, record: dict[str, Json]) -> None:
        if self.adapter_base:
            save_adapter_alone(trained.model, folder, self.adapter_base, record)
            return
        model = for_sampling(trained.model)
        guide = for_sampling(trained.guide) if trained.guide else None
        if self.recipe.lora:
            assert self.inputs.base is not None
            save_adapter(model, folder, self.inputs.base.class_names, record["base_model"], record.get("copies"))
            model = lora.merged(model)
        pipe = self.pipeline(Trained(model, guide))
        pipe.register_to_config(training=record)
        pipe.save_pretrained(folder)


def build_transformer(recipe: Recipe, inputs: Inputs, precision: str) -> MMDiTTransformer2DModel:
    if inputs.base is None:
        return MMDiTTransformer2DModel(**recipe.model)
    base = inputs.base.transformer
    if lora.is_attached(base) and not recipe.lora:
        inputs.base.fuse_lora()
        inputs.base.unload_lora_weights()
    if inputs.base.is_sd3 and not recipe.distillation:
        return sd3.make_trainable(inputs.base, recipe.lora, inputs.model_size, precision)
    model = base.variant(sample_size=inputs.model_size, jump_embedding=recipe.distillation is not None)
    known = inputs.base.class_names
    if known:  # a new class starts as the null label, which already draws plausible images
        null = model.label_embedding.weight[-1].detach()
        model.set_classes({name: null for name in inputs.data.class_names or [] if name not in known})
    if recipe.lora:
        if model.config.position_table_size != base.config.position_table_size:
            raise UserError(
                "This model's learned positions cannot grow in an adapter; leave out --rank or --resolution."
            )
        lora.attach(model, recipe.lora, len(known))
    return model


def colour_channels(inputs: Inputs) -> int:
    """Those that an offset would tint: neither opacity nor latents."""
    if inputs.vae:
        return 0
    return inputs.data.shape[3] - inputs.data.has_alpha


def for_sampling(model: ModelMixin) -> ModelMixin:
    """Without the weights that only training uses."""
    if model.augmentation_projection is None:
        return model
    model = with_weights(model, {})
    model.augmentation_projection = None
    return model


def without_layouts(guide: ModelMixin) -> ModelMixin:
    """Layouts are learnt early. A guide that knew them would steer samples away from them."""
    if guide.layouts is None:
        return guide
    guide = with_weights(guide, {})
    guide.layouts = None
    guide.register_to_config(num_layouts=0)
    return guide


def rows_alike(data: Dataset, examples: np.ndarray, count: int) -> np.ndarray:
    """`count` rows for each example. With buckets they are others of its class or caption, and so of other shapes."""
    if not data.bucket_sizes or data.is_paired or data.attribute_kinds:
        return examples.repeat(count)
    alike = (row + np.flatnonzero(data.conditions[row:] == data.conditions[row]) for row in examples)
    return np.concatenate([np.resize(rows, count) for rows in alike])


def preview_examples(data: Dataset, most: int) -> np.ndarray:
    """A row of the data for each line of a preview."""
    if not (data.class_names or data.captions):
        return np.linspace(0, len(data) - 1, PREVIEW_COLUMNS).astype(np.int64)
    _, first_rows = np.unique(data.conditions, return_index=True)
    return first_rows[evenly_spaced(len(first_rows), most)]
