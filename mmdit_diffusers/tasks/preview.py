"""The pictures that a checkpoint shows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from ..data.cache import to_picture
from ..pictures import grid

BLANK = 128  # the grey between a grid's cells


@dataclass(frozen=True)
class Preview:
    images: np.ndarray  # uint8 (N, H, W, C)
    columns: int | None
    follows_data: bool = True  # whether they were drawn for the data's own classes or captions

    def without(self, hidden: np.ndarray) -> Self:
        """With blanks in the places that this mask (N,) marks."""
        return replace(self, images=np.where(hidden[:, None, None, None], np.uint8(BLANK), self.images))

    def picture(self) -> Image.Image:
        return grid([to_picture(image) for image in self.images], self.columns)


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
