"""A variational autoencoder, whose latents an MMDiT can then be trained in."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL
from torch import Tensor, nn

from ..data.draws import Draws
from ..data.fields import Batch
from ..pipeline_mmdit import vae_factor


class GroupNorm(nn.GroupNorm):
    """CUDA's autocast would return float32, and double the traffic of the largest activations."""

    def forward(self, features: Tensor) -> Tensor:
        if not features.is_cuda:
            return super().forward(features)
        weight = self.weight.to(features.dtype)
        bias = self.bias.to(features.dtype)
        with torch.autocast("cuda", enabled=False):
            return F.group_norm(features, self.num_groups, weight, bias, self.eps)


class Reconstructor(nn.Module):
    """AutoencoderKL's own `forward` draws its noise itself, and does not return the posterior."""

    def __init__(self, vae: AutoencoderKL) -> None:
        super().__init__()
        self.vae = vae
        for name, layer in list(vae.named_modules()):
            if isinstance(layer, nn.GroupNorm):
                norm = GroupNorm(layer.num_groups, layer.num_channels, layer.eps)
                norm.load_state_dict(layer.state_dict())
                vae.set_submodule(name, norm)

    def forward(self, images: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction, and the posterior's divergence from a standard normal."""
        posterior = self.vae.encode(images).latent_dist
        mean = posterior.mean.float()
        log_variance = posterior.logvar.float()
        divergence = 0.5 * (mean.square() + log_variance.exp() - 1 - log_variance).mean()
        latents = mean + (log_variance / 2).exp() * noise
        return self.vae.decode(latents).sample.float(), divergence


@dataclass(frozen=True)
class Autoencoding:
    vae: AutoencoderKL
    kl_weight: float

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        size = (side // vae_factor(self.vae) for side in batch["data"].shape[2:])
        return {"data": batch["data"], "noise": draws.draw(torch.randn, (self.vae.config.latent_channels, *size))}

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        images, divergence = model(batch["data"], batch["noise"])
        return {
            "absolute_error": F.l1_loss(images, batch["data"]),
            "squared_error": F.mse_loss(images, batch["data"]),
            "divergence": self.kl_weight * divergence,
        }
