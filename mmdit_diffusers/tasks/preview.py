"""The pictures that a checkpoint shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from ..data.buckets import on_equal_cells, stretched
from ..pictures import grid, to_picture


@dataclass(frozen=True)
class Preview:
    images: np.ndarray  # (N, H, W, C), as the data is stored
    columns: int | None
    follows_data: bool = True  # whether they were drawn for the data's own classes or captions
    alpha: bool = False
    controls: Sequence[Image.Image] = ()  # the picture that each line follows
    sizes: Sequence[Sequence[int]] = ()  # at which they were drawn, if they have been stretched to one

    def without(self, hidden: np.ndarray) -> Self:
        """With blanks in the places that this mask (N,) marks."""
        images = self.images.copy()
        images[hidden] = np.iinfo(images.dtype).max // 2 + 1  # the grey between a grid's cells
        return replace(self, images=images)

    def picture(self) -> Image.Image:
        images = map(stretched, self.images, self.sizes) if self.sizes else self.images
        pictures = [to_picture(image, self.alpha) for image in images]
        if not self.controls:
            return grid(on_equal_cells(pictures), self.columns)
        columns = len(pictures) // len(self.controls)
        lines = ([control, *pictures[line * columns :][:columns]] for line, control in enumerate(self.controls))
        return grid(on_equal_cells([picture for line in lines for picture in line]), 1 + columns)


def evenly_spaced(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()
