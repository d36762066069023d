"""Latents and caption embeddings: computed once, kept beside the image cache, and resumable."""

import hashlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from diffusers import ModelMixin
from filelock import FileLock
from torch import Tensor, nn
from tqdm import tqdm

from ..errors import UserError
from ..pipeline_mmdit import VAE_SLICE_PIXELS, PixelFormat, encode_images, latent_channels, vae_factor
from ..storage import digest_values
from .cache import Dataset


def digest_model(model: ModelMixin) -> str:
    """Identifies a model by its weights and settings, since a name can come to mean other weights."""
    digest = hashlib.sha256()
    for tensor in nn.Module.state_dict(model).values():
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    settings = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
    return digest_values(digest.hexdigest(), [getattr(model.config, name, None) for name in settings])


def as_tensor(array: np.ndarray) -> Tensor:
    """Without copying, also from a read-only memory map, which nothing here writes to."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)


def to_unit(pixels: np.ndarray | Tensor) -> Tensor:
    """From stored pixels (B, H, W, C) to float (B, C, H, W) in [0, 1]."""
    stored = pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)
    return stored.permute(0, 3, 1, 2) / torch.iinfo(stored.dtype).max


def to_stored(images: Tensor, dtype: str = "uint8") -> np.ndarray:
    """The inverse of `to_unit`."""
    stored = (images.float() * np.iinfo(dtype).max).round().to(getattr(torch, dtype))
    return stored.permute(0, 2, 3, 1).cpu().numpy()


def to_signed(data: Dataset, rows: np.ndarray | slice) -> Tensor:
    """Those pictures as a model takes them: (B, C, H, W) in [-1, 1]."""
    return PixelFormat(**data.pixel_format).to_signed(to_unit(data.images[rows]))


def fill(
    path: Path, shape: tuple[int, ...], ends: list[int], compute: Callable[[int], Tensor], what: str
) -> np.ndarray:
    """A float16 array on disk, whose rows up to `ends[i]` come from `compute(i)`.

    Parts are only ever appended, so the file's length says where an interrupted run stopped.
    """
    row_bytes = 2 * int(np.prod(shape[1:]))
    with FileLock(path.with_suffix(".lock")), path.open("ab") as file:
        done = int(np.searchsorted(ends, path.stat().st_size // row_bytes, side="right"))
        if done < len(ends):
            file.truncate(row_bytes * ([0, *ends][done]))
        parts: Iterator[int] = tqdm(range(done, len(ends)), f"Encoding {what}", len(ends), False, initial=done, delay=1)
        for index in parts:
            with torch.no_grad():
                values = compute(index).half()
            if not values.isfinite().all():
                raise UserError(f"The encoder gave {what} that are not finite; try --mixed_precision no.")
            file.write(values.cpu().numpy().tobytes())
            file.flush()
    return np.memmap(path, np.float16, "r", shape=shape)


def cached_latents(data: Dataset, vae: ModelMixin, mirrored: bool, precision: str) -> np.ndarray:
    """(N, 1 or 2, C, h, w): the second of each pair is that of the mirrored image."""
    count, height, width, _ = data.shape
    factor = vae_factor(vae)
    length = max(1, VAE_SLICE_PIXELS // (height * width))

    def compute(index: int) -> Tensor:
        pixels = to_signed(data, slice(index * length, (index + 1) * length)).to(vae.device)
        return torch.stack([encode_images(vae, view) for view in (pixels, pixels.flip(3))[: 1 + mirrored]], 1)

    shape = (count, 1 + mirrored, latent_channels(vae), height // factor, width // factor)
    path = data.folder / f"latents-{digest_values(digest_model(vae), mirrored, precision)}.f16"
    return fill(path, shape, [*range(length, count, length), count], compute, "latents")
