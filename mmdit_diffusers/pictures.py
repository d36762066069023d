"""Stored pixels as pictures, and grids of them, for people to look at."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

GAP = 2
SMALLEST_CELL = 56
CHEQUER_SIDE = 8
CHEQUER_GREYS = (255, 204)


def to_picture(pixels: np.ndarray, alpha: bool = False) -> Image.Image:
    """Stored pixels (H, W, C), in 8 bits. Of measured bands, the first three are shown as RGB, or of two the first."""
    if pixels.dtype != np.uint8:
        pixels = (pixels * (255 / np.iinfo(pixels.dtype).max)).round().astype(np.uint8)
    if alpha:
        return Image.fromarray(pixels)
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0])


def to_rgb(pixels: np.ndarray, alpha: bool = False) -> np.ndarray:
    """Stored pixels (B, H, W, C) as other programs take them: RGB in 8 bits, and on white."""
    pictures = [to_picture(image, alpha) for image in pixels]
    if alpha:
        white = Image.new("RGBA", pictures[0].size, "white")
        pictures = [Image.alpha_composite(white, picture) for picture in pictures]
    return np.stack([np.asarray(picture.convert("RGB")) for picture in pictures])


def on_chequerboard(picture: Image.Image) -> Image.Image:
    if picture.mode != "RGBA":
        return picture
    rows, columns = np.indices((picture.height, picture.width)) // CHEQUER_SIDE
    board = Image.fromarray(np.array(CHEQUER_GREYS, np.uint8)[(rows + columns) % 2])
    return Image.alpha_composite(board.convert("RGBA"), picture)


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
        sheet.paste(on_chequerboard(image.resize((width, height), Image.Resampling.NEAREST)), corner)
    return sheet
