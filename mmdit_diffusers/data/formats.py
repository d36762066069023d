"""How data must be stored to suit a model that exists, or to match another split."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from ..storage import Json

if TYPE_CHECKING:
    from ..pipeline_mmdit import MMDiTPipeline
    from .cache import Dataset


@dataclass(frozen=True)
class ImageFormat:
    """What is None is left to the data."""

    channels: int | None = None
    pixel_format: dict[str, Json] | None = None  # the keywords of a `PixelFormat`; empty for 8-bit grey or RGB


@dataclass(frozen=True)
class Formats:
    image: ImageFormat = ImageFormat()
    control: ImageFormat = ImageFormat()
    attribute_kinds: Mapping[str, str] = field(default_factory=dict)  # these columns are read, if none are named
    keeps_pixels: bool = True  # which a run on latents can do without

    @classmethod
    def of_pipeline(cls, pipe: "MMDiTPipeline") -> Self:
        image = ImageFormat(pipe.image_shape[0], dict(pipe.config.pixels or {}))
        control = image  # which is what an upsampler follows
        if pipe.transformer.config.control:
            control = ImageFormat(pipe.control_channels, dict(pipe.config.control_pixels or {}))
        return cls(image, control, {attribute.name: attribute.kind for attribute in pipe.attributes})

    @classmethod
    def of_data(cls, data: "Dataset") -> Self:
        control = ImageFormat()
        if data.control is not None:
            control = ImageFormat(data.control.shape[3], data.control.pixel_format)
        return cls(ImageFormat(data.shape[3], data.pixel_format), control, data.attribute_kinds, data.has_pixels)


OWN_FORMATS = Formats()
AS_IN_0_2 = Formats(ImageFormat(pixel_format={}))  # for runs which that version began: it stored only 8 bits
