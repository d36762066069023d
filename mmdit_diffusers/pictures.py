"""Grids of images, for people to look at."""

import math
from collections.abc import Sequence

from PIL import Image

GAP = 2
SMALLEST_CELL = 56


def grid(images: Sequence[Image.Image], columns: int | None = None) -> Image.Image:
    """Lay images of one size out in rows, enlarging tiny ones by a whole factor."""
    columns = min(columns or math.ceil(math.sqrt(len(images))), len(images))
    zoom = math.ceil(SMALLEST_CELL / max(images[0].size))
    width = images[0].width * zoom
    height = images[0].height * zoom
    rows = math.ceil(len(images) / columns)
    sheet = Image.new("RGB", (columns * (width + GAP) + GAP, rows * (height + GAP) + GAP), "grey")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        corner = (GAP + column * (width + GAP), GAP + row * (height + GAP))
        sheet.paste(image.resize((width, height), Image.Resampling.NEAREST), corner)
    return sheet
