"""Generating many images in batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from ..data.cache import Dataset
from ..data.encoded import to_unit
from ..hardware import efficient_batch
from ..objectives.denoising import shrink


def default_batch_size(pipe: Any) -> int:
    return efficient_batch(pipe.transformer, pipe.transformer.trained_size, pipe.device)


def generators(seed: int, places: Sequence[int] | np.ndarray) -> list[torch.Generator]:
    """One for each image, so that a picture does not depend on the batch or the process that draws it."""
    seeds = (np.random.SeedSequence([seed, int(place)]).generate_state(1)[0] for place in places)
    return [torch.Generator().manual_seed(int(value)) for value in seeds]


def generate_like(
    pipe: Any, data: Dataset, rows: np.ndarray, seed: int, first: int = 0, batch_size: int | None = None, **call: Any
) -> np.ndarray:
    """uint8 (N, H, W, C): for each of `rows`, an image with the same class, caption or small picture."""
    conditions, values = data.conditions, data.captions or data.class_names or []
    batch_size, batches, known = batch_size or default_batch_size(pipe), [], set(pipe.class_names)
    for start in tqdm(range(0, len(rows), batch_size), "Generating", leave=False, delay=2):
        part = rows[start : start + batch_size]
        asked: dict[str, Any] = {"num_images_per_prompt": len(part)}
        if pipe.transformer.config.text_dim:
            asked = {"prompt": [values[index] for index in conditions[part]]}
        elif known:  # a held-out split may have a class that training lacks
            asked = {"class_labels": [values[index] if values[index] in known else 0 for index in conditions[part]]}
        if small := pipe.transformer.config.upsample_from:
            asked |= {"image": shrink(to_unit(data.images[part]), small), "num_images_per_prompt": 1}
        noise = generators(seed, range(first + start, first + start + len(part)))
        images = pipe(**asked, **call, generator=noise, output_type="pt").images
        batches.append((images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy())
    return np.concatenate(batches) if batches else data.images[:0]
