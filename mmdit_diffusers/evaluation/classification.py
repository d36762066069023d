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
def best_classes(pipe: Any, images: Tensor, trials: int, batch_size: int, seed: int = 0) -> Tensor:
    """The id of the class that best denoises each image in [0, 1]. All get the same noise.

    Each round of two trials ends the worse half of an image's classes, down to two, so most trials go to close calls.
    """
    model, device, classes = pipe.transformer, pipe.device, len(pipe.class_names)
    if classes < 2 or model.config.jump_embedding:
        raise UserError("Classifying needs an undistilled model with at least two classes.")
    flow = model.config.prediction_type == "flow_prediction"
    low, high = FLOW_TIMESTEPS if flow else DDPM_TIMESTEPS
    timesteps = (low + (high - low) * (torch.arange(trials, device=device) + 0.5) / trials).round()
    shape = (model.config.in_channels, *model.trained_size)
    noises = torch.randn((trials + 1) // 2, *shape, generator=torch.Generator().manual_seed(seed)).to(device)
    noises = torch.stack([noises, -noises], 1).flatten(0, 1)  # in opposite pairs, whose luck cancels
    # The noisiest go first: alone they tell classes apart best, so they are the least likely to drop the right one.
    rounds = list(zip(timesteps.split(2), noises.split(2), strict=True))[::-1]
    found = []
    for part in tqdm(images.split(batch_size), "Classifying", leave=False, delay=2):
        data = encode_images(pipe.vae, part.to(device) * 2 - 1)
        extra = {"low_resolution": shrink(data, small)} if (small := model.config.upsample_from) else {}
        left, errors = torch.arange(classes, device=device).expand(len(data), -1), data.new_zeros(len(data), classes)
        for round_timesteps, round_noises in rounds:
            for pairs in torch.arange(left.numel(), device=device).split(batch_size):
                rows, places = pairs // left.shape[1], pairs % left.shape[1]
                clean, inputs = data[rows], {key: value[rows] for key, value in extra.items()}
                for timestep, noise in zip(round_timesteps, round_noises, strict=False):
                    noisy = add_noise(clean, noise, model.noise_levels(timestep))
                    prediction = model(noisy, timestep, left[rows, places], **inputs).sample
                    errors[rows, places] += (prediction - (noise - clean if flow else noise)).square().mean((1, 2, 3))
            errors, kept = errors.topk(max(2, -(-left.shape[1] // 2)), largest=False)
            left = left.gather(1, kept)
        found.append(left[:, 0].cpu())
    return torch.cat(found)
