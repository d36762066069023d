"""Measure a set that has deep or multi-band images, and choose how all of it is stored."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from ..errors import UserError
from ..storage import Json
from .bands import has_alpha
from .decoding import Source, is_deep, open_source, stored_pixels
from .formats import ImageFormat
from .images import Scale, is_photograph
from .levels import (
    EIGHT_BIT_LEVELS,
    Extent,
    Levels,
    NumberKind,
    choose_levels,
    is_narrow,
    measure,
    number_kind,
    tight_levels,
    whole_steps,
)

ALPHA_SAMPLE = 1000
PICTURES = "pictures"  # the families of a set's images; any other is a number of bands
DEEP = "deep"


class Sort(NamedTuple):
    """What one image is."""

    bands: int
    dtype: str
    is_picture: bool  # it has 8 bits, transparency or a colour profile, and so is meant for the eye

    @property
    def family(self) -> str | int:
        if self.is_picture:
            return PICTURES
        return DEEP if self.bands in (1, 3) else self.bands

    @property
    def kind(self) -> NumberKind:
        return number_kind(np.dtype(self.dtype))


PLAIN = Sort(3, "uint8", is_picture=True)


@dataclass
class Survey:
    counts: Counter[Sort] = field(default_factory=Counter)
    extents: dict[tuple[Sort, int], Extent] = field(default_factory=dict)  # by sort and band
    steps: set[Levels] = field(default_factory=lambda: set(EIGHT_BIT_LEVELS))  # with which 8 bits hold every value

    @classmethod
    def of_stack(cls, stack: np.ndarray, is_picture: bool) -> Self:
        """(N, H, W, C)."""
        count, _, _, bands = stack.shape
        if stack.dtype == np.uint8 and bands in (1, 3):
            return cls(Counter({PLAIN: count}))
        sort = Sort(bands, stack.dtype.name, is_picture)
        extents = {(sort, band): extent for band in range(bands) if (extent := measure(stack[..., band]))}
        return cls(Counter({sort: count}), extents, whole_steps(stack))

    @classmethod
    def of_image(cls, source: Source) -> Self:
        with open_source(source) as image:
            may_have_bands = isinstance(image, np.ndarray) or (image.format, image.mode) == ("TIFF", "RGBA")
            if not (may_have_bands or is_deep(source, image)):
                return cls(Counter([PLAIN]))
            pixels = stored_pixels(source, image)
            if may_have_bands and pixels.shape[2] == 4:
                return cls.of_stack(pixels[None], has_alpha(pixels))
            return cls.of_stack(pixels[None], isinstance(image, Image.Image) and is_photograph(image))

    def add(self, other: "Survey") -> None:
        self.counts += other.counts
        self.steps &= other.steps
        for key, extent in other.extents.items():
            self.extents[key] = Extent.spanning([extent, self.extents.get(key, extent)])

    def extent(self, sorts: Iterable[Sort], bands: Iterable[int]) -> Extent:
        found = [self.extents[sort, band] for band in bands for sort in sorts if (sort, band) in self.extents]
        return Extent.spanning(found or [Extent(0, 1, 0, 1)])

    def commonest_family(self) -> str | int:
        families: Counter[str | int] = Counter({PICTURES: 0})  # which wins a tie
        for sort, count in self.counts.items():
            families[sort.family] += count
        return max(families, key=families.__getitem__)


def survey_sources(sources: Sequence[Source]) -> Survey:
    survey = Survey()
    for source in sources:
        with contextlib.suppress(Exception):  # reported when it is decoded
            survey.add(Survey.of_image(source))
    return survey


def survey_stacks(stacks: Sequence[np.ndarray]) -> Survey:
    survey = Survey()
    for stack in stacks:
        survey.add(Survey.of_stack(stack, has_alpha(stack[:: max(1, len(stack) // ALPHA_SAMPLE)])))
    return survey


def deep_format(sorts: Sequence[Sort], levels: Sequence[Levels]) -> dict[str, Json]:
    dtype = np.result_type(*(sort.dtype for sort in sorts))
    return {
        "dtype": {"bool": "uint8", "float16": "float32"}.get(dtype.name, dtype.name),
        "black": [float(band.black) for band in levels],
        "white": [float(band.white) for band in levels],
    }


def picture_levels(survey: Survey, sorts: Iterable[Sort]) -> dict[NumberKind, Levels]:
    """For those of these images that are deep, and are brought to 8 bits."""
    deep = [sort for sort in sorts if sort.dtype != "uint8" and sort.bands in (1, 3, 4)]
    by_kind = {sort.kind: [other for other in deep if other.kind == sort.kind] for sort in deep}
    return {kind: choose_levels(kind, survey.extent(alike, range(3))) for kind, alike in sorted(by_kind.items())}


def scale_of_bands(survey: Survey, count: int, asked: ImageFormat) -> Scale:
    if asked.channels not in (None, count) or asked.pixel_format is not None:
        wanted = "a model of pictures" if asked.channels in (None, count) else f"{asked.channels} channels"
        raise UserError(
            f"The images have {count} measured bands, which do not suit {wanted}. Leave out --channels and any "
            "pretrained model to train on all of them, or save the ones that you want."
        )
    sorts = [sort for sort in survey.counts if sort.bands == count]
    return Scale(deep_format(sorts, [tight_levels(survey.extent(sorts, [band])) for band in range(count)]))


def scale_of_deep_pictures(survey: Survey, channels: int | None) -> Scale | None:
    """Grey or RGB. None if they are 8-bit pictures in another type, or in units that have nothing in common."""
    sorts = [sort for sort in survey.counts if sort.family == DEEP]
    if len({sort.kind for sort in sorts}) > 1:
        return None
    whole = survey.extent(sorts, range(3))
    usual = choose_levels(sorts[0].kind, whole)
    if usual in survey.steps and not is_narrow(whole, usual):
        return None
    channels = channels or max(sort.bands for sort in sorts)
    extents = [whole] * channels
    if all(sort.bands == channels for sort in sorts):
        extents = [survey.extent(sorts, [band]) for band in range(channels)]
    levels = [usual] * channels  # one scale for all bands keeps a photograph's colours
    if any(is_narrow(extent, usual) for extent in extents):
        levels = list(map(tight_levels, extents))
    pictures = [sort for sort in survey.counts if sort.is_picture]
    return Scale(deep_format(sorts, levels), picture_levels(survey, pictures))


def eight_bit_format(asked: ImageFormat) -> dict[str, Json]:
    return {"alpha": True} if asked.channels == 4 else {}


def choose_scale(survey: Survey, asked: ImageFormat) -> Scale:
    """Most of the images decide. Any that cannot be stored like them are skipped, and named."""
    family = survey.commonest_family()
    if isinstance(family, int):
        return scale_of_bands(survey, family, asked)
    if asked.channels not in (None, 1, 3, 4):
        raise UserError(f"--channels is {asked.channels}, but the images are grey or colour pictures; leave it out.")
    may_be_deep = family == DEEP and asked.pixel_format is None and asked.channels != 4
    if may_be_deep and (scale := scale_of_deep_pictures(survey, asked.channels)):
        return scale
    return Scale(eight_bit_format(asked), picture_levels(survey, survey.counts))


def first_scale(asked: ImageFormat) -> Scale | None:
    """The scale to try without a survey, which most sets never need."""
    if asked.pixel_format and "dtype" in asked.pixel_format:
        return Scale(asked.pixel_format)
    if asked.channels in (None, 1, 3, 4):
        return Scale(eight_bit_format(asked), is_guess=True)
    return None
