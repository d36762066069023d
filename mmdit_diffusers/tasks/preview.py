"""The pictures that a checkpoint shows."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..data.cache import to_picture
from ..pictures import grid


@dataclass(frozen=True)
class Preview:
    images: np.ndarray  # uint8 (N, H, W, C)
    columns: int | None

    def picture(self) -> Image.Image:
        return grid([to_picture(image) for image in self.images], self.columns)


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
