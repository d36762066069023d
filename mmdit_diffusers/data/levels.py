"""One scale for a whole set of deep or float images: the values that stand for black and for white."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from ..errors import UserError

HOT_PIXELS = 6  # an image may have this many wild values at each end, and one more in every 2,000
HOT_MARGIN = 0.25  # a value is wild when it lies further out than this share of the others' range
FULL_DEPTH = 65535
BLOCK_VALUES = 1 << 20

NumberKind: TypeAlias = Literal["integer", "float"]


class Levels(NamedTuple):
    black: float
    white: float


# A set that mixes integer and float images has levels for each, since their units have nothing in common.
SetLevels: TypeAlias = Mapping[NumberKind, Levels]


class UnknownLevels(Exception):
    """A deep image turned up in a set that has not been measured for its kind of number."""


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


def number_kind(pixels: np.ndarray) -> NumberKind:
    return "float" if pixels.dtype.kind in "bf" else "integer"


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


def measure(stack: np.ndarray) -> list[Extent]:
    """The extents of parts of a stack of images, which is never copied whole."""
    step = max(1, BLOCK_VALUES // stack[0].size)
    blocks = (stack[start : start + step] for start in range(0, len(stack), step))
    extents = (measure_block(block.reshape(len(block), -1)) for block in blocks)
    return [extent for extent in extents if extent is not None]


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


def choose_levels(kind: NumberKind, extents: Iterable[Extent]) -> Levels:
    low, high, lowest, highest = Extent.spanning(list(extents) or [Extent(0, 1, 0, 1)])
    if low == high:  # the few values that differ are all there is to see
        low = lowest
        high = highest
    levels = integer_levels(low, high) if kind == "integer" else float_levels(low, high)
    if levels.white <= levels.black:
        return Levels(levels.black, levels.black + 1)
    return levels


def find_levels(pixels: np.ndarray, known: SetLevels | None) -> Levels:
    """The set's levels for these pixels; with no set, their own."""
    kind = number_kind(pixels)
    if known is None:
        return choose_levels(kind, measure(pixels[None]))
    if kind not in known:
        raise UnknownLevels(kind)
    return known[kind]


def to_eight_bits(pixels: np.ndarray, levels: Levels) -> np.ndarray:
    scaled = (pixels.astype(np.float32) - levels.black) * (255 / (levels.white - levels.black))
    if not np.isfinite(scaled).all():
        raise UserError("has pixels that are not numbers")
    return scaled.round().clip(0, 255).astype(np.uint8)
