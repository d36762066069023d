"""Decode an image as a person sees it: upright, in sRGB, on a background, at the training size."""

import functools
import io
import math
import statistics
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageColor, ImageOps

from ..errors import UserError, require

MAX_PIXELS = 250_000_000
HEIF_SUFFIXES = {".heic", ".heif"}
IMAGE_SUFFIXES = HEIF_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"),
}
# Pillow goes by content, and would hand PostScript that is called .png to Ghostscript.
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF", "TGA"]

Source = str | Path | bytes | np.ndarray | Image.Image


def allow_large_images() -> None:
    """Pillow's own limit is below what phones take. It holds for a whole process, so only ours may change it."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` refuses these


@functools.cache
def formats() -> list[str]:
    if find_spec("pillow_heif"):
        require("pillow_heif", "data").register_heif_opener()
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def open_image(source: Source) -> Image.Image:
    """Read the header only."""
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    if isinstance(source, Image.Image):
        return source
    try:
        image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats())
    except Image.UnidentifiedImageError as error:
        if not isinstance(source, bytes) and Path(source).suffix.lower() in HEIF_SUFFIXES:
            require("pillow_heif", "data")
        raise UserError("is not an image in a supported format") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"is over the limit on its size: {error}") from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise UserError(f"has {image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}")
    return image


def upright_size(source: Source) -> tuple[int, int]:
    with open_image(source) as image:
        # PNG's own `getexif` would decode the image, and a TIFF's size is already the upright one.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        on_its_side = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return image.size if on_its_side else image.size[::-1]


def default_size(sizes: Sequence[tuple[int, int]], limit: int, multiple: int) -> tuple[int, int]:
    """The images' own size where most agree on a shape, else a square; scaled down to about `limit` squared."""
    aspect = statistics.median(height / width for height, width in sizes)
    if sum(abs(height / width / aspect - 1) < 0.05 for height, width in sizes) >= 0.8 * len(sizes):
        height, width = sorted(sizes, key=math.prod)[len(sizes) // 2]
    else:
        height = width = statistics.median_low(map(min, sizes))
    scale = min(1, limit / math.sqrt(height * width))
    step = max(multiple, 8) if scale < 1 else multiple
    return max(1, round(height * scale / step)) * step, max(1, round(width * scale / step)) * step


def to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey images, which Pillow's `convert` would clip to white."""
    pixels = np.asarray(image)
    peak = pixels.max()
    if not np.isfinite(peak):
        raise UserError("has pixels that are not numbers")
    ranges = (1, 255, 65535) if image.mode == "F" else (65535, 2**31 - 1)
    white = next((top for top in ranges if peak <= top * 1.5), peak)
    grey = Image.fromarray((pixels * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(pixels != image.info["transparency"]))
    return grey


@functools.lru_cache(16)
def srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGBA" if "A" in mode else "RGB")
    except (ImageCms.PyCMSError, OSError):  # viewers also pass over a damaged or mismatched profile
        return None


@dataclass(frozen=True)
class Framing:
    """How any image becomes an RGB array of one size."""

    size: tuple[int, int]  # height, width
    crop: bool = True
    background: str = "white"

    def __post_init__(self) -> None:
        try:
            ImageColor.getrgb(self.background)
        except ValueError as error:
            raise UserError(f"--background {self.background!r} is not a colour name or #rrggbb.") from error

    def decode(self, source: Source) -> np.ndarray:
        height, width = self.size
        with open_image(source) as opened:
            image: Image.Image = opened
            # JPEG decodes at 1/2, 1/4 or 1/8 size for a fraction of the work; twice the target keeps it sharp.
            image.draft(None, (2 * max(self.size),) * 2)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            profile = image.info.get("icc_profile")
            if image.mode[0] in "IF":
                image = to_eight_bits(image)
            if image.has_transparency_data:
                image = image.convert("RGBA")
            elif image.mode not in ("RGB", "L", "CMYK"):
                image = image.convert("RGB")
            if image.size != (width, height):  # Pillow weights by alpha, so hidden colours do not bleed
                scale = min(width / image.width, height / image.height)
                whole = max(1, round(image.width * scale)), max(1, round(image.height * scale))
                image = ImageOps.fit(image, (width, height)) if self.crop else image.resize(whole)  # both bicubic
            if profile and image.mode != "L" and (transform := srgb_transform(profile, image.mode)):
                image = transform.apply(image)
            if image.mode == "RGBA" or image.size != (width, height):
                canvas = Image.new("RGB", (width, height), self.background)
                corner = ((width - image.width) // 2, (height - image.height) // 2)
                canvas.paste(image, corner, image if image.mode == "RGBA" else None)
                image = canvas
            return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))

    def picture(self, path: Path) -> Image.Image:
        """Decode one file that the user named on the command line."""
        allow_large_images()
        try:
            return Image.fromarray(self.decode(path))
        except Exception as error:  # decoders raise many kinds
            raise UserError(f"{path}: {error}") from error
