"""Which axis of an array holds its bands, and whether a fourth band is transparency."""

import numpy as np

FEW_BANDS = 16  # an axis up to this long, beside two longer ones, is taken for bands
OPAQUE_VALUES = (1, 255, 65535)
OPAQUE_SHARE = 0.05


class Measured(np.ndarray):
    """Bands of which their file says that none is transparency."""


def bands_last(stack: np.ndarray, channels: int | None = None) -> np.ndarray:
    """(N, H, W), (N, H, W, C) or (N, C, H, W) as (N, H, W, C). `channels` settles it where there are many."""
    if stack.ndim == 3:
        return stack[..., None]
    _, first, middle, last = stack.shape
    if last <= 4 or last == channels != first:
        return stack
    if first <= 4 or first == channels != last or first < min(middle, last) or first != middle == last:
        return stack.transpose(0, 2, 3, 1)
    return stack


def opaque_value(band: np.ndarray) -> int:
    peak = 255 if band.dtype == np.uint8 else band.max()
    return next((value for value in OPAQUE_VALUES if peak <= value), OPAQUE_VALUES[-1])


def has_alpha(pixels: np.ndarray) -> bool:
    """Much of what shows through an alpha band is fully opaque. A measured band seldom reaches its type's peak."""
    if pixels.shape[-1] != 4 or isinstance(pixels, Measured):
        return False
    band = pixels[..., 3]
    return bool(np.count_nonzero(band == opaque_value(band)) >= OPAQUE_SHARE * np.count_nonzero(band > band.min()))
