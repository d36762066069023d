"""Tell a mask, whose values name classes and must not be blended, from a photograph or a line drawing."""

import numpy as np

FEW_CLASSES = 32
INK_CONTRAST = 128
MOST_PIXELS = 1 << 18  # that are looked at


def is_mask(pixels: np.ndarray, shrinkage: float, has_palette: bool = False) -> bool:
    """(H, W, C). Picking one pixel in `shrinkage` would break thin lines, so those are blended."""
    stride = max(1, round(shrinkage / 2))
    while pixels.shape[0] * pixels.shape[1] > MOST_PIXELS * stride**2:
        stride += 1
    seen = pixels[::stride, ::stride]
    codes = seen.astype(np.float64) @ 257.0 ** np.arange(seen.shape[2])[::-1].clip(max=5)  # one number for a colour
    values, counts = np.unique(codes, return_counts=True)
    if len(values) > 2 and (has_palette or len(values) <= FEW_CLASSES):
        return True
    if len(values) == 2 and np.ptp(seen.astype(np.float64), axis=(0, 1)).max() < INK_CONTRAST:
        return True
    inner = codes[:-1, :-1]
    is_shape = inner != values[counts.argmax()]
    is_flat = (inner == codes[1:, :-1]) & (inner == codes[:-1, 1:])
    return bool(2 * np.count_nonzero(is_flat & is_shape) > np.count_nonzero(is_shape))
