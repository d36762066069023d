"""Latents and caption embeddings: computed once, and kept beside the image cache."""

import contextlib
import functools
import hashlib
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ..errors import UserError
from ..pipeline_mmdit import VAE_SLICE_PIXELS, PixelFormat, encode_images, latent_channels, vae_factor
from ..storage import digest_values
from .cache import Dataset
from .reuse import gather

GROUP_IMAGES = 256  # that one process takes on at a time,
GROUP_PIXELS = 2**23  # and the most pixels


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
    return stored.permute(0, 3, 1, 2).float().div_(torch.iinfo(stored.dtype).max)


def to_stored(images: Tensor, dtype: str = "uint8") -> np.ndarray:
    """The inverse of `to_unit`."""
    stored = (images.float() * np.iinfo(dtype).max).round().to(getattr(torch, dtype))
    return stored.permute(0, 2, 3, 1).cpu().numpy()


def to_signed(data: Dataset, rows: np.ndarray | slice) -> Tensor:
    """Those pictures as a model takes them: (B, C, H, W) in [-1, 1]."""
    return PixelFormat(**data.pixel_format).to_signed(to_unit(data.images[rows]))


def as_bytes(values: Tensor, what: str) -> bytes:
    """In float16."""
    halves = values.half()
    if not halves.isfinite().all():
        raise UserError(f"The encoder gave {what} that are not finite; try --mixed_precision no.")
    return halves.cpu().numpy().tobytes()


def fill(
    folder: Path,
    keys: Sequence[str],
    shapes: Sequence[Sequence[int]],
    group: int,
    compute: Callable[[list[int]], Tensor],
    what: str,
    say: Callable[[str], None],
) -> np.ndarray:
    """A float16 array on disk, with each item's rows in turn. `compute` gives those of up to `group` items."""

    @torch.no_grad()
    def encode(items: list[int]) -> bytes:
        return as_bytes(compute(items), what)

    gathered = gather(folder, keys, [2 * math.prod(shape) for shape in shapes], group, encode, what)
    for line in gathered.report(what):
        say(line)
    return np.memmap(gathered.path, np.float16, "r").reshape(-1, *shapes[0][1:])


def cached_latents(
    data: Dataset, vae: ModelMixin, mirrored: bool, precision: str, say: Callable[[str], None] = print
) -> np.ndarray:
    """(N, 1 or 2, C, h, w): the second of each pair is that of the mirrored image. With buckets, (h, w) is a slot."""
    factor = vae_factor(vae)
    height, width = (side // factor for side in data.shape[1:3])
    if data.bucket_sizes:
        height, width = data.slot_shape[0] // factor**2, 1
    shape = (1 + mirrored, latent_channels(vae), height, width)
    pixel_format = PixelFormat(**data.pixel_format)
    pixels_each = math.prod(data.shape[1:3])
    slice_length = max(1, VAE_SLICE_PIXELS // pixels_each)

    def encode(images: list[np.ndarray]) -> Tensor:
        pixels = pixel_format.to_signed(to_unit(np.stack(images))).to(vae.device)
        views = [encode_images(vae, view) for view in (pixels, pixels.flip(3))[: 1 + mirrored]]
        return torch.stack(views, 1).flatten(3).float().cpu()

    def compute(items: list[int]) -> Tensor:
        rows = np.array(items)
        images = list(map(data.unpacked, reader()(rows), rows))
        latents = torch.zeros(len(rows), *shape[:2], height * width)
        for bucket in np.unique(data.buckets[rows]):
            for places in torch.from_numpy(np.flatnonzero(data.buckets[rows] == bucket)).split(slice_length):
                values = encode([images[place] for place in places])
                latents[places, :, :, : values.shape[3]] = values
        return latents

    settings = digest_model(vae), mirrored, precision, shape, data.pixel_format
    keys = [row.tobytes().hex() for row in np.asarray(data.hashes)]
    group = max(1, min(GROUP_IMAGES, GROUP_PIXELS // pixels_each))
    with contextlib.ExitStack() as stack:
        reader = functools.cache(lambda: stack.enter_context(data.reading_slots()))  # most starts need none
        folder = data.encoded_folder / f"latents-{digest_values(*settings)}"
        return fill(folder, keys, [(1, *shape)] * len(keys), group, compute, "latents", say)
