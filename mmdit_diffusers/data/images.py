"""Frame an image at the training size: a picture as a person sees it, and measurements at their full depth."""

import functools
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageColor, ImageOps

from ..config.data import DataConfig
from ..errors import UserError
from ..pictures import to_picture
from ..storage import Json
from .bands import has_alpha, opaque_value
from .decoding import (
    Source,
    is_deep,
    load_upright,
    open_archive,
    open_source,
    upright_pixels,
)
from .levels import Levels, SetLevels, find_levels, to_eight_bits, to_unit_range
from .masks import is_mask
from .records import ZippedFile

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width
DEEP_WHITE = np.iinfo(np.int16).max  # torch has few kernels for uint16
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
CLIPPED_SHARE = 0.05
ON_BACKGROUND = "have transparency, and were put on the --background; --channels 4 keeps it"
CLIPPED = "have many values outside the scale, which were clipped to it"


def upright_size(source: Source) -> tuple[int, int]:
    """Height and width."""
    with open_source(source) as image:
        if isinstance(image, np.ndarray):
            return image.shape[0], image.shape[1]
        # PNG's own `getexif` would decode the image, and a TIFF's size is already the upright one.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        if orientation in SIDEWAYS and image.format != "TIFF":
            return image.width, image.height
        return image.height, image.width


def default_size(sizes: Sequence[tuple[int, int]], limit: int, multiple: int) -> tuple[int, int]:
    """The images' own size where most agree on a shape, else a square; scaled down to about `limit` squared."""
    aspect = statistics.median(height / width for height, width in sizes)
    agreeing = sum(abs(height / width / aspect - 1) < 0.05 for height, width in sizes)
    if agreeing >= 0.8 * len(sizes):
        height, width = sorted(sizes, key=math.prod)[len(sizes) // 2]
    else:
        height = width = statistics.median_low(map(min, sizes))
    scale = min(1, limit / math.sqrt(height * width))
    step = multiple
    if scale < 1:
        step = max(multiple, 8)
    return max(1, round(height * scale / step)) * step, max(1, round(width * scale / step)) * step


@functools.lru_cache(16)
def srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        target_mode = "RGBA" if "A" in mode else "RGB"
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, target_mode)
    except (ImageCms.PyCMSError, OSError):  # viewers also pass over a damaged or mismatched profile
        return None


def check_background(background: str) -> None:
    try:
        colour = ImageColor.getrgb(background)
    except ValueError as error:
        raise UserError(f"--background {background!r} is not a colour name or #rrggbb.") from error
    if colour[3:] not in ((), (255,)):
        raise UserError(f"--background {background!r} is transparent; give an opaque colour, as a name or #rrggbb.")


def is_photograph(image: Image.Image) -> bool:
    """Whether its values are not yet what is seen, since it has transparency or colours other than sRGB's."""
    profile = image.info.get("icc_profile")
    return image.has_transparency_data or bool(profile and image.mode == "RGB" and srgb_transform(profile, "RGB"))


def to_deep_bytes(values: np.ndarray) -> bytes:
    return (values.clip(0, 1) * DEEP_WHITE).round().astype(np.int16).tobytes()


class NeedsSurvey(Exception):
    """A deep or multi-band image turned up in a set that was taken for 8-bit pictures."""


@dataclass(frozen=True)
class Scale:
    """How a set's values are stored."""

    pixel_format: dict[str, Json] = field(default_factory=dict)
    levels: SetLevels = field(default_factory=dict)  # of deep images that are brought to 8 bits; else each has its own
    is_guess: bool = False

    @property
    def alpha(self) -> bool:
        return bool(self.pixel_format.get("alpha"))

    @property
    def is_deep(self) -> bool:
        return "dtype" in self.pixel_format

    @property
    def dtype(self) -> str:
        return "int16" if self.is_deep else "uint8"

    @property
    def channels(self) -> int:
        """Grey pictures of 8 bits are framed as RGB, since it takes the whole set to tell that they are grey."""
        if self.is_deep:
            return len(self.pixel_format["black"])
        return 4 if self.alpha else 3

    @property
    def pixel_bytes(self) -> int:
        return self.channels * np.dtype(self.dtype).itemsize

    @property
    def band_levels(self) -> list[Levels]:
        return list(map(Levels, self.pixel_format["black"], self.pixel_format["white"]))


PLAIN_SCALE = Scale()


class Frame(NamedTuple):
    pixels: bytes
    aspect: float  # the original's height over its width
    remark: str | None = None  # of what was lost, to follow "12 images"


@dataclass(frozen=True)
class Framing:
    """How any image becomes an array of one size and type."""

    size: tuple[int, int]  # height, width
    crop: bool = True
    background: str = "white"
    interpolation: str = "bicubic"
    scale: Scale = PLAIN_SCALE
    keeps_masks: bool = False  # whether images of class ids are resized without blending

    def __post_init__(self) -> None:
        check_background(self.background)

    @classmethod
    def from_config(
        cls, size: tuple[int, int], flags: DataConfig, scale: Scale = PLAIN_SCALE, keeps_masks: bool = False
    ) -> Self:
        return cls(size, flags.center_crop, flags.background, flags.image_interpolation_mode, scale, keeps_masks)

    @property
    def resampling(self) -> Image.Resampling:
        # Pillow's nearest is the one that torchvision calls exact.
        return Image.Resampling[self.interpolation.removesuffix("_exact").upper()]

    def decode(self, source: Source) -> np.ndarray:
        """(height, width, channels), as the scale stores it."""
        return np.frombuffer(self.frame(source).pixels, self.scale.dtype).reshape(*self.size, -1)

    def frame(self, source: Source) -> Frame:
        if isinstance(source, ZippedFile):  # unpacking it in one go is faster than in Pillow's blocks
            source = open_archive(source.archive).read(source.name)
        with open_source(source) as image:
            if self.scale.is_guess and is_deep(source, image):
                raise NeedsSurvey
            if self.scale.is_deep:
                return self.frame_deep(source, image)
            return self.frame_eight_bits(source, image)

    def frame_eight_bits(self, source: Source, image: Image.Image | np.ndarray) -> Frame:
        if isinstance(image, np.ndarray):
            return self.frame_array(image)
        if image.format in ("JPEG", "MPO") and self.resampling != Image.Resampling.NEAREST:
            # JPEG decodes at 1/2, 1/4 or 1/8 size for a fraction of the work; twice the target keeps it sharp.
            side = 2 * max(self.size)
            image.draft(None, (side, side))
        # tifffile and GDAL call any fourth band alpha.
        if self.scale.is_guess and image.format == "TIFF" and image.mode == "RGBA" and not has_alpha(np.asarray(image)):
            raise NeedsSurvey
        return self.frame_picture(load_upright(source, image, self.scale.levels))

    def frame_array(self, pixels: np.ndarray) -> Frame:
        height, width, bands = pixels.shape
        if self.scale.is_guess and bands not in (1, 3) and not has_alpha(pixels):
            raise NeedsSurvey
        if bands not in (1, 3, 4):
            raise UserError(f"has {bands} bands, where a grey or colour picture is needed")
        if pixels.dtype != np.uint8:
            pixels = self.in_eight_bits(pixels)
        if (height, width) == self.size and bands < 4 and not self.scale.alpha:
            return Frame(pixels.repeat(3 // bands, axis=2).tobytes(), height / width)
        return self.frame_picture(to_picture(pixels, alpha=bands == 4))

    def in_eight_bits(self, pixels: np.ndarray) -> np.ndarray:
        levels = find_levels(pixels[..., :3], self.scale.levels)
        reduced = to_eight_bits(pixels, levels)
        if pixels.shape[2] == 4 and levels.black >= 0:  # opacity keeps its range, however dark the colours are
            reduced[..., 3] = to_eight_bits(pixels[..., 3], Levels(0, opaque_value(pixels[..., 3])))
        return reduced

    def frame_picture(self, image: Image.Image) -> Frame:
        height, width = self.size
        aspect = image.height / image.width
        profile = image.info.get("icc_profile")
        has_palette = image.mode == "P"
        if self.scale.alpha or image.has_transparency_data:
            image = image.convert("RGBA")
        elif image.mode not in ("RGB", "L", "CMYK"):
            image = image.convert("RGB")
        if image.size != (width, height):
            image = self.resize(image, self.resampling_for(image, has_palette))
        if profile and image.mode != "L" and (transform := srgb_transform(profile, image.mode)):
            image = transform.apply(image)
        if self.scale.alpha:
            pixels = np.array(self.centred(image, Image.new("RGBA", (width, height))))
            pixels[pixels[..., 3] == 0] = 0
            return Frame(pixels.tobytes(), aspect)
        remark = None
        if image.mode == "RGBA" and image.getchannel("A").getextrema()[0] != 255:
            remark = ON_BACKGROUND
        if image.mode == "RGBA" or image.size != (width, height):
            image = self.centred(image, Image.new("RGB", (width, height), self.background))
        if image.mode != "RGB":
            image = image.convert("RGB")
        return Frame(image.tobytes(), aspect, remark)

    def frame_deep(self, source: Source, image: Image.Image | np.ndarray) -> Frame:
        channels = self.scale.channels
        if channels in (1, 3):
            is_picture = has_alpha(image) if isinstance(image, np.ndarray) else is_photograph(image)
            if is_picture or not is_deep(source, image):
                frame = self.frame_eight_bits(source, image)
                values = np.frombuffer(frame.pixels, np.uint8).reshape(*self.size, 3) / np.float32(255)
                return Frame(to_deep_bytes(values @ LUMA if channels == 1 else values), frame.aspect)
        pixels = upright_pixels(source, image)
        height, width, bands = pixels.shape
        resampling = self.resampling_for(pixels)
        if (bands, channels) == (3, 1):
            pixels = (pixels @ LUMA)[..., None]
        elif (bands, channels) == (1, 3):
            pixels = np.broadcast_to(pixels, (height, width, 3))
        elif bands != channels:
            raise UserError(f"has {bands} bands, where {channels} are needed")

        planes = []
        clipped = 0
        for band, (levels, padding) in enumerate(zip(self.scale.band_levels, self.deep_padding(), strict=True)):
            values = to_unit_range(pixels[..., band], levels)
            plane = values.clip(0, 1)
            clipped += int(np.count_nonzero(plane != values))
            if plane.shape != self.size:
                canvas = Image.new("F", self.size[::-1], padding)
                plane = np.asarray(self.centred(self.resize(Image.fromarray(plane), resampling), canvas))
            planes.append(plane)
        remark = CLIPPED if clipped > CLIPPED_SHARE * pixels.size else None
        return Frame(to_deep_bytes(np.stack(planes, axis=-1)), height / width, remark)

    def deep_padding(self) -> list[float]:
        """The background in a picture, and the least value in measured bands."""
        colour = np.array(ImageColor.getrgb(self.background)[:3]) / 255
        channels = self.scale.channels
        return {1: [float(colour @ LUMA)], 3: colour.tolist()}.get(channels, [0.0] * channels)

    def resampling_for(self, image: Image.Image | np.ndarray, has_palette: bool = False) -> Image.Resampling:
        if not self.keeps_masks:
            return self.resampling
        pixels = np.atleast_3d(np.asarray(image))
        shrinkage = min(pixels.shape[0] / self.size[0], pixels.shape[1] / self.size[1])
        return Image.Resampling.NEAREST if is_mask(pixels, shrinkage, has_palette) else self.resampling

    def resize(self, image: Image.Image, resampling: Image.Resampling) -> Image.Image:
        """Pillow weights by alpha, so hidden colours do not bleed."""
        height, width = self.size
        if self.crop:
            return ImageOps.fit(image, (width, height), resampling)
        scale = min(width / image.width, height / image.height)
        whole = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        return image.resize(whole, resampling)

    def centred(self, image: Image.Image, canvas: Image.Image) -> Image.Image:
        corner = ((canvas.width - image.width) // 2, (canvas.height - image.height) // 2)
        shows_through = image.mode == "RGBA" and canvas.mode == "RGB"
        canvas.paste(image, corner, image if shows_through else None)
        return canvas
