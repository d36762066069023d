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
from ..pipeline_mmdit import VAE_SLICE_PIXELS, MMDiTPipeline, encode_images, vae_factor
from ..storage import digest_values
from .cache import Dataset

CAPTIONS_AT_ONCE = 64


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
    """From uint8 (B, H, W, C) to float (B, C, H, W) in [0, 1]."""
    return (pixels if isinstance(pixels, Tensor) else torch.tensor(pixels)).permute(0, 3, 1, 2) / 255


def to_bytes(images: Tensor) -> np.ndarray:
    """The inverse of `to_unit`."""
    return (images * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()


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
    images, factor, length = data.images, vae_factor(vae), max(1, VAE_SLICE_PIXELS // (height * width))

    def compute(index: int) -> Tensor:
        pixels = to_unit(images[index * length : (index + 1) * length]).to(vae.device) * 2 - 1
        return torch.stack([encode_images(vae, view) for view in (pixels, pixels.flip(3))[: 1 + mirrored]], 1)

    shape = (count, 1 + mirrored, vae.config.latent_channels, height // factor, width // factor)
    path = data.folder / f"latents-{digest_values(digest_model(vae), mirrored, precision)}.f16"
    return fill(path, shape, [*range(length, count, length), count], compute, "latents")


def cached_text(data: Dataset, pipe: MMDiTPipeline) -> tuple[np.ndarray, np.ndarray, int]:
    """All distinct captions' tokens end to end, where each starts, and how many were cut.

    The empty caption, which guidance needs, comes last.
    """
    captions, limit = [*(data.captions or []), ""], pipe.config.max_sequence_length
    groups = [captions[start : start + CAPTIONS_AT_ONCE] for start in range(0, len(captions), CAPTIONS_AT_ONCE)]
    lengths = np.array([length for group in groups for length in pipe.count_tokens(group)])
    starts = np.concatenate([[0], lengths.clip(max=limit).cumsum()])

    def compute(index: int) -> Tensor:
        embeds, mask = pipe.encode_prompt(groups[index])
        return embeds[mask]

    key = digest_values(digest_model(pipe.text_encoder), pipe.tokenizer.get_vocab(), limit)
    ends = [*starts[CAPTIONS_AT_ONCE:-1:CAPTIONS_AT_ONCE].tolist(), int(starts[-1])]
    shape = (ends[-1], pipe.transformer.config.text_dim)
    return fill(data.folder / f"text-{key}.f16", shape, ends, compute, "captions"), starts, int((lengths > limit).sum())
