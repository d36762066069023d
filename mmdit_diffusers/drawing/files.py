"""Drawn pictures as files: PNG, or for measured data, TIFF and npz in its own units."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
import tifffile
import torch
from PIL import Image
from torch import Tensor

from ..pictures import grid
from ..pipeline_mmdit import PixelFormat, to_pil

TIFF_SUFFIXES = (".tiff", ".tif")
ANIMATION_SUFFIXES = (".gif", ".webp")
FRAME_MILLISECONDS = 100


def suffix_for(pixel_format: PixelFormat) -> str:
    """Of the format that loses nothing."""
    return ".tiff" if pixel_format.dtype else ".png"


def in_units(images: Tensor, pixel_format: PixelFormat) -> np.ndarray:
    """From (..., C, H, W) in [0, 1] to (..., H, W, C), as the training data had them."""
    return pixel_format.to_units(images.movedim(-3, -1).numpy())


def write_picture(file: Path | IO[bytes], image: Tensor, pixel_format: PixelFormat) -> None:
    """`image` is (C, H, W) in [0, 1]. The format is that of `suffix_for`."""
    if not pixel_format.dtype:
        to_pil(image[None], pixel_format)[0].save(file, "png")
        return
    values = in_units(image, pixel_format)
    if len(image) == 1:
        tifffile.imwrite(file, values[..., 0])
    elif len(image) == 3 or pixel_format.alpha:
        tifffile.imwrite(file, values, photometric="rgb")
    else:
        tifffile.imwrite(file, values, photometric="minisblack", planarconfig="contig")


def mosaic(images: Tensor, columns: int) -> Tensor:
    """From (B, C, H, W) to one picture, at true size and without gaps."""
    columns = min(columns, len(images))
    rows = math.ceil(len(images) / columns)
    filled = torch.cat([images, images.new_zeros(rows * columns - len(images), *images.shape[1:])])
    return filled.unflatten(0, (rows, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)


def holds_units(path: Path, pixel_format: PixelFormat) -> bool:
    """Whether `write_grid` keeps all bands and their depth in such a file."""
    return not pixel_format.dtype or path.suffix.lower() in TIFF_SUFFIXES


def write_grid(path: Path, images: Tensor, columns: int, pixel_format: PixelFormat) -> None:
    """One picture is written as it is. Several are laid out for looking at, unless they are measured data in a TIFF."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixel_format.dtype and holds_units(path, pixel_format):
        write_picture(path, mosaic(images, columns), pixel_format)
        return
    pictures = to_pil(images, pixel_format)
    sheet = grid(pictures, columns) if len(pictures) > 1 else pictures[0]
    sheet.save(path)


def write_animation(path: Path, frames: Sequence[Image.Image], last_milliseconds: int = FRAME_MILLISECONDS) -> None:
    first, *rest = frames
    milliseconds = [FRAME_MILLISECONDS] * len(rest) + [last_milliseconds]
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0, lossless=True)


def there_and_back(frames: Sequence[Image.Image]) -> list[Image.Image]:
    """So that a morph loops without a jump."""
    return [*frames, *frames[-2:0:-1]]
