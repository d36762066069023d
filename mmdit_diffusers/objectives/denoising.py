"""Rectified flow and DDPM: predict the velocity, or the noise, of a noised image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.batches import Batch, Draws
from ..pipeline_mmdit import UPSAMPLER_NOISE, add_noise


def shrink(images: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


@dataclass
class Denoising:
    noise_levels: Callable[[Tensor], tuple[Tensor, Tensor]]
    flow: bool
    logit_mean: float | None = None  # of a logit-normal sigma (Esser et al. 2024, section 3.1); None is uniform
    upsample_from: Sequence[int] | None = None

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        time = draws.stratified()
        if self.flow and self.logit_mean is not None:
            time = torch.sigmoid(torch.erfinv(2 * time - 1) * 2**0.5 + self.logit_mean)
        timestep = 1000 * time if self.flow else (1000 * time).floor().clamp(max=999)
        batch = batch | {"timestep": timestep, "noise": draws.normal(batch["data"])}
        if self.upsample_from:
            small = shrink(batch["data"], self.upsample_from)
            batch["low_resolution"] = small + UPSAMPLER_NOISE * draws.normal(small)
        return batch

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        inputs = dict(batch)
        data, noise = inputs.pop("data"), inputs.pop("noise")
        noisy = add_noise(data, noise, self.noise_levels(inputs["timestep"]))
        return F.mse_loss(model(noisy, **inputs, return_dict=False)[0], noise - data if self.flow else noise)
