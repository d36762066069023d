"""Shapes of about equal area, and the slots of one length in which images of all of them are stored."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image

Size: TypeAlias = tuple[int, int]  # height, width

ASPECTS = (1, 4 / 3, 3 / 2, 16 / 9, 2)  # and each on its side
STEPS_A_SIDE = 8
MOST_AREA = 1.1  # of the run's own size, by which its memory is planned


def bucket_sizes(size: Size, multiple: int) -> list[Size]:
    """`size` first. The other sides are multiples of the usual patch sizes, in pixels or in latents."""
    area = math.prod(size)
    side = math.sqrt(area)
    step = multiple * 2 ** max(1, math.floor(math.log2(side / multiple / STEPS_A_SIDE)))
    sides = range(step, max(2 * step, round(2 * side)), step)
    candidates = [
        (short, long) for short in sides for long in sides if short <= long and short * long <= MOST_AREA * area
    ]

    def nearest(aspect: float) -> Size:
        def misfit(shape: Size) -> float:
            return abs(math.log(shape[1] / shape[0] / aspect)) + abs(math.log(math.prod(shape) / area))

        return min(candidates, key=misfit, default=size)

    wide = list(map(nearest, ASPECTS))
    return list(dict.fromkeys([size, *wide, *((width, height) for height, width in wide)]))


def nearest_bucket(sizes: Sequence[Size], original: Size) -> int:
    aspect = original[0] / original[1]
    return min(range(len(sizes)), key=lambda index: abs(math.log(sizes[index][0] / sizes[index][1] / aspect)))


def slot_pixels(sizes: Sequence[Sequence[int]]) -> int:
    return max(map(math.prod, sizes))


def stretched(pixels: np.ndarray, size: Sequence[int]) -> np.ndarray:
    """Stored pixels (H, W, C) at another size, whatever its shape."""
    height, width = size
    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
        return np.asarray(Image.fromarray(pixels).resize((width, height)))
    planes = [Image.fromarray(plane).resize((width, height)) for plane in np.moveaxis(pixels.astype(np.float32), 2, 0)]
    values = np.stack(list(map(np.asarray, planes)), axis=2)
    return values.round().clip(0, np.iinfo(pixels.dtype).max).astype(pixels.dtype)


def on_equal_cells(pictures: Sequence[Image.Image]) -> list[Image.Image]:
    """Each in the middle of a cell that any of them fits, for a grid."""
    width, height = map(max, zip(*(picture.size for picture in pictures), strict=True))
    cells = []
    for picture in pictures:
        cell = Image.new(picture.mode, (width, height), "grey")
        cell.paste(picture, ((width - picture.width) // 2, (height - picture.height) // 2))
        cells.append(cell)
    return cells
