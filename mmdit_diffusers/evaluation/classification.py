"""Recognising images with the generator: the true class denoises an image best (Li et al. 2023)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import UserError
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..pipeline_mmdit import MMDiTPipeline, add_noise, encode_images, shrink, upsampler_input

# Where the class matters most: with less noise the image speaks for itself, and with more little of it is left.
TIMESTEP_RANGES = {"flow_prediction": (300, 800), "epsilon": (130, 530)}


@dataclass
class Trial:
    """One way of noising an image. All images and classes get the same."""

    timestep: Tensor  # ()
    noise: Tensor  # (C, H, W)
    small_noise: Tensor | None  # (C, h, w), for an upsampler's small picture


def plan_rounds(model: MMDiTTransformer2DModel, count: int, seed: int, device: torch.device) -> list[list[Trial]]:
    """`count` trials, two to a round. The two have opposite noise, whose luck cancels."""
    generator = torch.Generator().manual_seed(seed)

    def opposite_pairs(size: tuple[int, ...]) -> list[Tensor]:
        noises = torch.randn(math.ceil(count / 2), model.config.in_channels, *size, generator=generator).to(device)
        return [signed for noise in noises for signed in (noise, -noise)]

    low, high = TIMESTEP_RANGES[model.config.prediction_type]
    timesteps = (low + (high - low) * (torch.arange(count, device=device) + 0.5) / count).round()
    noises = opposite_pairs(model.trained_size)
    small_size = model.config.upsample_from
    small_noises = opposite_pairs(small_size) if small_size else [None] * count
    trials = [Trial(timesteps[index], noises[index], small_noises[index]) for index in range(count)]
    # The noisiest go first: alone they tell classes apart best, so they are the least likely to drop the right one.
    return [trials[start : start + 2] for start in reversed(range(0, count, 2))]


def denoising_error(model: MMDiTTransformer2DModel, data: Tensor, labels: Tensor, trial: Trial) -> Tensor:
    """(B,): the training loss of each of `data` (B, C, H, W), given its label."""
    inputs = {"class_labels": labels}
    if trial.small_noise is not None:
        inputs["control"] = upsampler_input(shrink(data, model.config.upsample_from), trial.small_noise)
    noisy = add_noise(data, trial.noise, model.noise_levels(trial.timestep))
    prediction = model(noisy, trial.timestep, **inputs).sample
    return (prediction - model.target(data, trial.noise)).square().mean((1, 2, 3))


def knock_out(model: MMDiTTransformer2DModel, data: Tensor, rounds: list[list[Trial]], batch_size: int) -> Tensor:
    """(B,). Each round ends the worse half of an image's classes, down to two, so most trials go to close calls."""
    classes = len(model.config.class_names)
    candidates = torch.arange(classes, device=data.device).expand(len(data), -1)  # (B, classes left)
    errors = data.new_zeros(candidates.shape)
    for trials in rounds:
        left = candidates.shape[1]
        for pairs in torch.arange(candidates.numel(), device=data.device).split(batch_size):
            rows = pairs // left
            columns = pairs % left
            for trial in trials:
                errors[rows, columns] += denoising_error(model, data[rows], candidates[rows, columns], trial)
        errors, kept = errors.topk(max(2, math.ceil(left / 2)), largest=False)
        candidates = candidates.gather(1, kept)
    return candidates[:, 0]


@torch.no_grad()
def best_classes(pipe: MMDiTPipeline, images: Tensor, trials: int, batch_size: int, seed: int = 0) -> Tensor:
    """(N,): the id of the class that best denoises each of `images`, (N, C, H, W) in [0, 1]."""
    model = pipe.transformer
    if len(pipe.class_names) < 2 or model.config.jump_embedding:
        raise UserError("Classifying needs an undistilled model with at least two classes.")
    if model.config.control:
        raise UserError("A model that follows a paired picture cannot classify one alone.")
    rounds = plan_rounds(model, trials, seed, pipe.device)
    found = []
    for part in tqdm(images.split(batch_size), "Classifying", leave=False, delay=2):
        data = encode_images(pipe.vae, pipe.pixel_format.to_signed(part.to(pipe.device)))
        found.append(knock_out(model, data, rounds, batch_size).cpu())
    return torch.cat(found)
