"""One scale for a whole set of deep or float images: the values that stand for black and for white."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ..errors import UserError

HOT_PIXELS = 6  # an image may have this many wild values at each end, and one more in every 2,000
HOT_MARGIN = 0.25  # a value is wild when it lies further out than this share of the others' range
FULL_DEPTH = 65535
BLOCK_VALUES = 1 << 20
NARROW_SHARE = 1 / 8  # of a scale: a band that spans less would look flat on it
STEP_SAMPLE = 1 << 16
NOT_NUMBERS = "has pixels that are not numbers"

NumberKind: TypeAlias = Literal["integer", "float"]


class Levels(NamedTuple):
    black: float
    white: float


# A set that mixes integer and float images has levels for each, since their units have nothing in common.
SetLevels: TypeAlias = Mapping[NumberKind, Levels]

EIGHT_BIT_LEVELS = (Levels(0, 1), Levels(-1, 1), Levels(0, 255))  # in which people keep 8-bit pictures as arrays


class Extent(NamedTuple):
    """The least and greatest values, without hot pixels and with them."""

    low: float
    high: float
    lowest: float
    highest: float

    @classmethod
    def spanning(cls, extents: Iterable["Extent"]) -> "Extent":
        low, high, lowest, highest = zip(*extents, strict=True)
        return cls(min(low), max(high), min(lowest), max(highest))

    @property
    def ends(self) -> tuple[float, float]:
        if self.low == self.high:  # the few values that differ are all there is to see
            return self.lowest, self.highest
        return self.low, self.high


def number_kind(dtype: np.dtype) -> NumberKind:
    return "float" if dtype.kind in "bf" else "integer"


def measure_block(values: np.ndarray) -> Extent | None:
    """`values` is (images, values in each). Images with values that are not numbers are skipped later."""
    values = np.sort(values, axis=1)
    values = values[np.isfinite(values[:, [0, -1]]).all(axis=1)]
    if not len(values):
        return None
    length = values.shape[1]
    ends = min(HOT_PIXELS + length // 2000, length // 16) + 1
    darkest = values[:, :ends].astype(np.float64)
    brightest = values[:, -ends:].astype(np.float64)
    margin = HOT_MARGIN * (brightest[:, :1] - darkest[:, -1:])
    low = darkest[darkest >= darkest[:, -1:] - margin].min()
    high = brightest[brightest <= brightest[:, :1] + margin].max()
    return Extent(float(low), float(high), float(darkest.min()), float(brightest.max()))


def measure(stack: np.ndarray) -> Extent | None:
    """Of a stack of images, which is never copied whole."""
    step = max(1, BLOCK_VALUES // stack[0].size)
    blocks = (stack[start : start + step] for start in range(0, len(stack), step))
    extents = (measure_block(block.reshape(len(block), -1)) for block in blocks)
    found = [extent for extent in extents if extent is not None]
    return Extent.spanning(found) if found else None


def whole_steps(stack: np.ndarray) -> set[Levels]:
    """The usual levels with which 8 bits hold these values exactly, judged by a sample of them."""
    values = stack.flat[:: stack.size // STEP_SAMPLE | 1].astype(np.float64)
    values = values[np.isfinite(values)]
    steps = {levels: (values - levels.black) * (255 / (levels.white - levels.black)) for levels in EIGHT_BIT_LEVELS}
    return {levels for levels, scaled in steps.items() if (abs(scaled - scaled.round()) < 0.1).all()}


def integer_levels(low: float, high: float) -> Levels:
    if low < 0 or high > FULL_DEPTH:
        return Levels(min(low, 0), high)
    if high <= 1:
        return Levels(0, 1)
    bits = max(8, int(high).bit_length())
    if bits >= 15:  # no sensor has 15 bits, so this is a dark set of 16
        return Levels(0, FULL_DEPTH)
    return Levels(0, 2**bits - 1)


def float_levels(low: float, high: float) -> Levels:
    # The usual ranges, each with the least and the most that a set's peak may be. Resizing overshoots a little.
    for white, least, most in ((1, 1 / 8, 1.1), (255, 32, 280), (FULL_DEPTH, 2**14, 72_000)):
        if -0.1 * white <= low and least <= high <= most:
            return Levels(0, white)
    if -1.1 <= low <= -1 / 8 and high <= 1.1:
        return Levels(-1, 1)
    if 0 <= low <= high / 2 or low == high > 0:
        return Levels(0, high)
    return Levels(low, high)


def choose_levels(kind: NumberKind, extent: Extent) -> Levels:
    """The range that such values usually have."""
    levels = integer_levels(*extent.ends) if kind == "integer" else float_levels(*extent.ends)
    return with_span(levels)


def tight_levels(extent: Extent) -> Levels:
    return with_span(Levels(*extent.ends))


def with_span(levels: Levels) -> Levels:
    if levels.white <= levels.black:
        return Levels(levels.black, levels.black + max(1, abs(levels.black)))
    return levels


def is_narrow(extent: Extent, levels: Levels) -> bool:
    low, high = extent.ends
    return 0 < high - low < NARROW_SHARE * (levels.white - levels.black)


def find_levels(pixels: np.ndarray, known: SetLevels) -> Levels:
    """The set's levels for these pixels, or else their own."""
    kind = number_kind(pixels.dtype)
    return known.get(kind) or choose_levels(kind, measure(pixels[None]) or Extent(0, 1, 0, 1))


def to_unit_range(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    """Not yet clipped. The subtraction is exact for any type, since black may be large beside the span."""
    scaled = ((pixels - np.float64(levels.black)) / (levels.white - levels.black)).astype(np.float32)
    if not np.isfinite(scaled).all():
        raise UserError(NOT_NUMBERS)
    return scaled


def to_eight_bits(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    scaled = (pixels.astype(np.float32) - levels.black) * (255 / (levels.white - levels.black))
    if not np.isfinite(scaled).all():
        raise UserError(NOT_NUMBERS)
    return scaled.round().clip(0, 255).astype(np.uint8)
