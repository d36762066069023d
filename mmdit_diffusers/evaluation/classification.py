"""Recognising images with the generator: the true class denoises an image best (Li et al. 2023)."""

from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import UserError
from ..objectives.denoising import shrink
from ..pipeline_mmdit import add_noise, encode_images

# Where the class matters most: with less noise the image speaks for itself, and with more little of it is left.
FLOW_TIMESTEPS, DDPM_TIMESTEPS = (300, 800), (130, 530)


@torch.no_grad()
def class_errors(pipe: Any, images: Tensor, trials: int, batch_size: int, seed: int = 0) -> Tensor:
    """(N, classes): how badly each class denoises each image in [0, 1]. All get the same noise."""
    model, device, classes = pipe.transformer, pipe.device, len(pipe.class_names)
    if classes < 2 or model.config.jump_embedding:
        raise UserError("Classifying needs an undistilled model with at least two classes.")
    flow = model.config.prediction_type == "flow_prediction"
    low, high = FLOW_TIMESTEPS if flow else DDPM_TIMESTEPS
    timesteps = (low + (high - low) * (torch.arange(trials, device=device) + 0.5) / trials).round()
    shape = (model.config.in_channels, *model.trained_size)
    noises = torch.randn((trials + 1) // 2, *shape, generator=torch.Generator().manual_seed(seed)).to(device)
    noises = torch.stack([noises, -noises], 1).flatten(0, 1)  # in opposite pairs, whose luck cancels
    errors = []
    for part in tqdm(images.split(batch_size), "Classifying", leave=False, delay=2):
        data = encode_images(pipe.vae, part.to(device) * 2 - 1)
        extra = {"low_resolution": shrink(data, small)} if (small := model.config.upsample_from) else {}
        total = data.new_zeros(len(data), classes)
        for pairs in torch.arange(total.numel(), device=device).split(batch_size):
            rows, labels = pairs // classes, pairs % classes
            clean, inputs = data[rows], {key: value[rows] for key, value in extra.items()}
            for timestep, noise in zip(timesteps, noises, strict=False):
                prediction = model(
                    add_noise(clean, noise, model.noise_levels(timestep)), timestep, labels, **inputs
                ).sample
                total[rows, labels] += (prediction - (noise - clean if flow else noise)).square().mean((1, 2, 3))
        errors.append(total.cpu() / trials)
    return torch.cat(errors)
