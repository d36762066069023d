"""The pictures that a user gives, framed as training would frame them."""

from pathlib import Path

from PIL import Image, ImageOps
from torch import Tensor

from ..data.decoding import allow_large_images, open_image
from ..data.single import frame_for
from ..errors import UserError
from ..pipeline_mmdit import MMDiTPipeline, mask_weights, read_images


def framed_image(pipe: MMDiTPipeline, path: Path, size: tuple[int, int]) -> Tensor:
    """(1, C, H, W) in [0, 1]."""
    return read_images(frame_for(pipe, path, size), pipe.image_shape[0])


def framed_control(pipe: MMDiTPipeline, path: Path, output_size: tuple[int, int]) -> Tensor:
    """(1, C, h, w) in [0, 1]."""
    return read_images(frame_for(pipe, path, pipe.image_size(output_size), as_control=True), pipe.control_channels)


def framed_mask(path: Path, size: tuple[int, int]) -> Image.Image:
    """Cropped like the picture. It is read first, because framing would flatten its depth and transparency."""
    allow_large_images()
    try:
        with open_image(path) as mask:
            weights = mask_weights(mask)
    except (OSError, ValueError) as error:
        raise UserError(f"--mask_image {path}: {error}") from error
    height, width = size
    return ImageOps.fit(Image.fromarray((weights * 255).round().astype("uint8")), (width, height))
