"""Frame one file that a user gives to a pipeline, as training would have framed it."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from ..config.data import DataConfig
from ..errors import UserError
from .decoding import allow_large_images
from .formats import Formats
from .images import Framing, Scale

if TYPE_CHECKING:
    from ..pipeline_mmdit import MMDiTPipeline


def frame_for(
    pipe: "MMDiTPipeline",
    path: Path,
    size: tuple[int, int],
    as_control: bool = False,
    flags: DataConfig | None = None,
) -> np.ndarray:
    """(height, width, channels) in [0, 1], for the call's `image` or `control_image`.

    The file is a picture, a TIFF of bands, or an npy or npz file of one image. Deep values are in the data's units.
    """
    formats = Formats.of_pipeline(pipe)
    wanted = formats.control if as_control else formats.image
    keeps_masks = as_control and bool(pipe.transformer.config.control)
    framing = Framing.from_config(size, flags or DataConfig(), Scale(wanted.pixel_format or {}), keeps_masks)
    allow_large_images()
    try:
        pixels = framing.decode(path)
    except Exception as error:  # decoders raise many kinds
        raise UserError(f"{path}: {error}") from error
    if wanted.channels == 1 and pixels.shape[2] == 3:
        pixels = np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return pixels / np.float32(np.iinfo(pixels.dtype).max)
