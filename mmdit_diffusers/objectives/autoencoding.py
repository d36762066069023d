"""A variational autoencoder, whose latents an MMDiT can then be trained in."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Batch, Draws
from ..pipeline_mmdit import vae_factor

KL_WEIGHT = 1e-3  # enough to keep the latents smooth and bounded, too little to blur the pictures


class Reconstructor(nn.Module):
    """AutoencoderKL's own `forward` draws its noise itself, and does not return the posterior."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self.vae.encode(images).latent_dist
        mean, log_variance = posterior.mean.float(), posterior.logvar.float()
        divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()
        return self.vae.decode(mean + (log_variance / 2).exp() * noise).sample.float(), divergence


@dataclass
class Autoencoding:
    vae: Any

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        size = (side // vae_factor(self.vae) for side in batch["data"].shape[2:])
        return {"data": batch["data"], "noise": draws.draw(torch.randn, (self.vae.config.latent_channels, *size))}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        images, divergence = model(batch["data"], batch["noise"])
        return F.l1_loss(images, batch["data"]) + F.mse_loss(images, batch["data"]) + KL_WEIGHT * divergence
