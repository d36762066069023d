"""Which axis of an array holds its bands, and which bands can be trained on."""

import numpy as np

from ..errors import UserError

MAX_BANDS = 16  # an axis up to this long, beside two longer ones, is taken for bands
OPAQUE_SHARE = 0.05


def bands_last(stack: np.ndarray) -> np.ndarray:
    """(N, H, W), (N, H, W, C) or (N, C, H, W) as (N, H, W, C)."""
    if stack.ndim == 3:
        return stack[..., None]
    _, first, middle, last = stack.shape
    if last > 4 and (first <= 4 or first < min(middle, last)):
        return stack.transpose(0, 2, 3, 1)
    return stack


def looks_like_alpha(band: np.ndarray) -> bool:
    """Much of what shows through an alpha band is fully opaque. A measured band seldom reaches its peak."""
    peak = 255 if band.dtype == np.uint8 else band.max()
    return bool(np.count_nonzero(band == peak) >= OPAQUE_SHARE * np.count_nonzero(band > band.min()))


def band_problem(count: int) -> str:
    found = f"{count} bands"
    if count == 4:
        found += ", the last of which is not transparency"
    return f"has {found}; only grey, RGB and RGBA can be trained on, so save the one or three bands that you want"


def check_bands(pixels: np.ndarray) -> None:
    """`pixels` has its bands last. The error is a phrase that follows the name of the file."""
    count = pixels.shape[-1]
    if count in (1, 3) or (count == 4 and looks_like_alpha(pixels[..., 3])):
        return
    raise UserError(band_problem(count))
