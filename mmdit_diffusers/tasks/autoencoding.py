"""Training an autoencoder."""

import copy
import math
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL
from torch import Tensor, nn

from ..data.cache import Dataset
from ..data.draws import Draws
from ..data.encoded import to_signed, to_stored
from ..data.fields import Batch
from ..data.source import Samples
from ..objectives.autoencoding import Autoencoding, Reconstructor
from ..pipeline_mmdit import VAE_SLICE_PIXELS, PixelFormat
from ..recipe.schema import Recipe
from ..storage import Json
from .encoding import pixel_samples
from .preview import Preview, evenly_spaced
from .recomputation import recompute_activations
from .trained import Trained

PREVIEW_PAIRS = 16
LEAST_IMAGES_FOR_SCALE = 64


class AutoencodingTask:
    draws_new_pictures = False
    draws_slowly = False

    def __init__(self, recipe: Recipe, data: Dataset, device: torch.device) -> None:
        assert recipe.autoencoding is not None
        self.data = data
        self.device = device
        self.model = Reconstructor(AutoencoderKL(**recipe.model)).to(device)
        self.objective = Autoencoding(self.model.vae, recipe.autoencoding.kl_weight)
        self.samples = self.encode(data)
        self.slice_length = max(1, VAE_SLICE_PIXELS // math.prod(data.shape[1:3]))

    def encode(self, data: Dataset) -> Samples:
        return pixel_samples(data)

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        return self.objective.draw(batch, draws)

    def repeated_parts(self) -> list[nn.Module]:
        return [self.model]

    def enable_gradient_checkpointing(self) -> None:
        recompute_activations(self.model.vae)

    def slices(self, data: Dataset, rows: np.ndarray) -> tuple[Tensor, ...]:
        """As the autoencoder takes them, a few at a time."""
        return to_signed(data, rows).to(self.device).split(self.slice_length)

    @torch.no_grad()
    def images_like(self, trained: Trained, data: Dataset, rows: np.ndarray, seed: int = 0) -> np.ndarray:
        vae = trained.model.get_submodule("vae")
        reconstructions = torch.cat([vae(images).sample.float() for images in self.slices(data, rows)])
        return to_stored(PixelFormat(**data.pixel_format).from_signed(reconstructions), data.dtype)

    def preview(self, trained: Trained) -> Preview:
        """Training images, each beside its reconstruction."""
        rows = np.array(evenly_spaced(len(self.data), PREVIEW_PAIRS))
        pairs = np.stack([self.data.images[rows], self.images_like(trained, self.data, rows)], axis=1)
        return Preview(np.concatenate(pairs), columns=8, alpha=self.data.has_alpha)

    @torch.no_grad()
    def export(self, trained: Trained, folder: Path, record: dict[str, Json]) -> None:
        """With the shift and scale that give its latents unit variance."""
        vae: AutoencoderKL = copy.deepcopy(trained.model.get_submodule("vae"))
        rows = evenly_spaced(len(self.data), max(LEAST_IMAGES_FOR_SCALE, 2 * self.slice_length))
        latents = torch.cat(
            [vae.encode(images).latent_dist.mode() for images in self.slices(self.data, np.array(rows))]
        )
        vae.register_to_config(
            shift_factor=latents.mean().item(),
            scaling_factor=1 / latents.std().item(),
            _training=record,
        )
        vae.save_pretrained(folder)
