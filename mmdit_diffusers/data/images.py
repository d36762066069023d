"""Frame an image as a person sees it: upright, in sRGB, on a background, at the training size."""

import functools
import io
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageColor, ImageOps

from ..config.data import DataConfig
from ..errors import UserError
from .decoding import Source, allow_large_images, load_upright, open_archive, open_image, open_source, to_picture
from .levels import SetLevels, find_levels, to_eight_bits
from .records import ZippedFile

__all__ = ["Framing", "allow_large_images", "check_background", "default_size", "open_image", "upright_size"]

SIDEWAYS = (5, 6, 7, 8)  # the EXIF orientations that swap height and width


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


@dataclass(frozen=True)
class Framing:
    """How any image becomes an RGB array of one size."""

    size: tuple[int, int]  # height, width
    crop: bool = True
    background: str = "white"
    interpolation: str = "bicubic"
    levels: SetLevels | None = None  # of the set that the images belong to; without one, each has its own

    def __post_init__(self) -> None:
        check_background(self.background)

    @classmethod
    def from_config(cls, size: tuple[int, int], flags: DataConfig, levels: SetLevels | None = None) -> "Framing":
        return cls(size, flags.center_crop, flags.background, flags.image_interpolation_mode, levels)

    @property
    def resampling(self) -> Image.Resampling:
        # Pillow's nearest is the one that torchvision calls exact.
        return Image.Resampling[self.interpolation.removesuffix("_exact").upper()]

    def decode(self, source: Source) -> np.ndarray:
        """(height, width, 3) of 8 bits."""
        return np.frombuffer(self.decode_bytes(source), np.uint8).reshape(*self.size, 3)

    def decode_bytes(self, source: Source) -> bytes:
        if isinstance(source, ZippedFile):  # unpacking it in one go is faster than in Pillow's blocks
            source = open_archive(source.archive).read(source.name)
        with open_source(source) as image:
            if isinstance(image, np.ndarray):
                return self.frame_array(image)
            if image.format in ("JPEG", "MPO") and self.resampling != Image.Resampling.NEAREST:
                # JPEG decodes at 1/2, 1/4 or 1/8 size for a fraction of the work; twice the target keeps it sharp.
                side = 2 * max(self.size)
                image.draft(None, (side, side))
            return self.frame(load_upright(source, image, self.levels))

    def frame_array(self, pixels: np.ndarray) -> bytes:
        if pixels.dtype != np.uint8:
            pixels = to_eight_bits(pixels, find_levels(pixels, self.levels))
        if pixels.shape == (*self.size, 3):
            return pixels.tobytes()
        if pixels.shape == (*self.size, 1):
            return pixels.repeat(3, axis=2).tobytes()
        return self.frame(to_picture(pixels))

    def frame(self, image: Image.Image) -> bytes:
        height, width = self.size
        profile = image.info.get("icc_profile")
        if image.has_transparency_data:
            image = image.convert("RGBA")
        elif image.mode not in ("RGB", "L", "CMYK"):
            image = image.convert("RGB")
        if image.size != (width, height):
            image = self.resize(image)
        if profile and image.mode != "L" and (transform := srgb_transform(profile, image.mode)):
            image = transform.apply(image)
        if image.mode == "RGBA" or image.size != (width, height):
            image = self.on_background(image)
        if image.mode != "RGB":
            image = image.convert("RGB")
        return image.tobytes()

    def resize(self, image: Image.Image) -> Image.Image:
        """Pillow weights by alpha, so hidden colours do not bleed."""
        height, width = self.size
        if self.crop:
            return ImageOps.fit(image, (width, height), self.resampling)
        scale = min(width / image.width, height / image.height)
        whole = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        return image.resize(whole, self.resampling)

    def on_background(self, image: Image.Image) -> Image.Image:
        height, width = self.size
        canvas = Image.new("RGB", (width, height), self.background)
        corner = ((width - image.width) // 2, (height - image.height) // 2)
        mask = image if image.mode == "RGBA" else None
        canvas.paste(image, corner, mask)
        return canvas

    def picture(self, path: Path) -> Image.Image:
        """Decode one file that the user named on the command line."""
        allow_large_images()
        try:
            return Image.fromarray(self.decode(path))
        except Exception as error:  # decoders raise many kinds
            raise UserError(f"{path}: {error}") from error
