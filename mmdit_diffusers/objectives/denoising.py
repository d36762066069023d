"""Rectified flow and DDPM: predict the velocity, or the noise, of a noised image."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.draws import Draws
from ..data.fields import Batch
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..pipeline_mmdit import add_noise, shrink, upsampler_input


@dataclass(frozen=True)
class Denoising:
    process: MMDiTTransformer2DModel  # asked only how data and noise mix; `losses` is handed the weights to use
    logit_mean: float | None = None  # of a logit-normal sigma (Esser et al. 2024, section 3.1); None is uniform
    logit_std: float = 1.0

    def timesteps(self, uniform: Tensor) -> Tensor:
        if not self.process.is_flow:
            return (1000 * uniform).floor().clamp(max=999)
        if self.logit_mean is None:
            return 1000 * uniform
        normal = torch.erfinv(2 * uniform - 1) * 2**0.5
        return 1000 * torch.sigmoid(normal * self.logit_std + self.logit_mean)

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        batch = dict(batch)
        batch["timestep"] = self.timesteps(draws.stratified())
        batch["noise"] = draws.normal(batch["data"])
        if small_size := self.process.config.upsample_from:
            small = shrink(batch["data"], small_size)
            batch["control"] = upsampler_input(small, draws.normal(small))
        return batch

    def losses(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        inputs = dict(batch)
        data = inputs.pop("data").contiguous()
        noise = inputs.pop("noise")
        noisy = add_noise(data, noise, self.process.noise_levels(inputs["timestep"]))
        [prediction] = model(noisy, **inputs, return_dict=False)
        return {"denoising": F.mse_loss(prediction, self.process.target(data, noise))}
