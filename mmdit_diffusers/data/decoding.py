"""Open one image, from a file or from memory, and make it upright and 8 bits deep."""

import functools
import io
import itertools
import sys
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from ..errors import UserError, require
from .bands import band_problem, bands_last, check_bands
from .levels import FULL_DEPTH, SetLevels, find_levels, to_eight_bits
from .records import ZippedFile

MAX_PIXELS = 250_000_000
HEIF_SUFFIXES = {".heic", ".heif"}
IMAGE_SUFFIXES = HEIF_SUFFIXES | {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga"),
}
# Pillow goes by content, and would hand PostScript that is called .png to Ghostscript.
FORMATS = ["JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000", "HEIF", "TGA"]
ORIENTATION_KEYS = {"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"}  # where `Image.getexif` looks
NUMPY_MAGIC = b"\x93NUMPY"

File: TypeAlias = str | Path | ZippedFile | bytes  # a path, or the file's content
Source: TypeAlias = File | np.ndarray | Image.Image


class UnknownFormat(UserError):
    """Pillow cannot open the file."""


def allow_large_images() -> None:
    """Pillow's limit is below what phones take. It holds for a whole process, so it is changed only for files."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `check_size` refuses these


@functools.cache
def formats() -> list[str]:
    if find_spec("pillow_heif"):
        require("pillow_heif", "data").register_heif_opener()
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


@functools.lru_cache(4)
def open_archive(path: str) -> zipfile.ZipFile:
    """Only workers call this, and they end with the cache that they build."""
    return zipfile.ZipFile(path, metadata_encoding="utf-8")


def readable(file: File) -> str | Path | IO[bytes]:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if isinstance(file, ZippedFile):
        return open_archive(file.archive).open(file.name)
    return file


def first_bytes(file: File) -> bytes:
    opened = readable(file)
    with Path(opened).open("rb") if isinstance(opened, str | Path) else opened as stream:
        return stream.read(8)


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise UserError(f"has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


def open_image(file: File) -> ImageFile.ImageFile:
    """Read the header only."""
    try:
        image = Image.open(readable(file), formats=formats())
    except Image.DecompressionBombError as error:
        raise UserError(f"is over the limit on its size: {error}") from error
    except Image.UnidentifiedImageError as error:
        if isinstance(file, str | Path) and Path(file).suffix.lower() in HEIF_SUFFIXES:
            require("pillow_heif", "data")
        raise UnknownFormat("is not an image in a supported format") from error
    try:
        check_size(image.height, image.width)
    except UserError:
        image.close()
        raise
    return image


def read_npy(file: File) -> np.ndarray:
    pixels = np.load(readable(file), allow_pickle=False)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or not pixels.size:
        raise UserError(f"is not one image, but an array of {pixels.dtype} shaped {pixels.shape}")
    pixels = bands_last(pixels[None])[0]
    check_bands(pixels)
    return pixels


def needs_tifffile(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Pillow shows only the first page, drops bands that are not colours, and misreads deep planes."""
    bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    is_planar = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    is_deep = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, [1])) > 8
    return image.is_animated or bands > len(image.getbands()) or (bands > 1 and is_planar and is_deep)


def read_tiff(file: File, pillow_opens_it: bool) -> np.ndarray | None:
    """The bands of a TIFF, or None if it is one ordinary picture with its thumbnails."""
    import tifffile

    with tifffile.TiffFile(readable(file)) as tiff:
        page = tiff.pages.first
        check_size(page.imagelength, page.imagewidth)
        series = tiff.series[0]
        if series.axes == "CYX" and series.shape[0] == 3:
            return np.moveaxis(series.asarray(), 0, -1)
        if any(other.shape == page.shape for other in itertools.islice(tiff.pages, 1, 8)):
            raise UserError(f"has {len(tiff.pages)} pages or bands; save the one that you want, or three as RGB")
        if page.samplesperpixel not in (1, 3, 4):
            raise UserError(band_problem(page.samplesperpixel))
        if page.samplesperpixel == 4 and page.extrasamples == (tifffile.EXTRASAMPLE.UNSPECIFIED,):
            raise UserError(band_problem(4))
        if pillow_opens_it and page.samplesperpixel == 1:
            return None
        if pillow_opens_it and page.bitspersample == 8 and page.photometric != tifffile.PHOTOMETRIC.MINISBLACK:
            return None
        if page.photometric == tifffile.PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 4:
            raise UserError(band_problem(4))
        pixels = page.asarray()
    if "S" not in page.axes:
        return pixels[..., None]
    pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
    check_bands(pixels)
    return pixels


def read_without_pillow(file: File) -> np.ndarray | None:
    start = first_bytes(file)
    if start.startswith(NUMPY_MAGIC):
        return read_npy(file)
    if start.startswith(tuple(TiffImagePlugin.PREFIXES)):
        return read_tiff(file, pillow_opens_it=False)
    return None


@contextmanager
def open_source(source: Source) -> Iterator[Image.Image | np.ndarray]:
    """A picture of which only the header has been read, or an array shaped (height, width, bands)."""
    if isinstance(source, np.ndarray | Image.Image):
        yield source
        return
    try:
        image = open_image(source)
    except UnknownFormat:
        pixels = read_without_pillow(source)
        if pixels is None:
            raise
        yield pixels
        return
    with image:
        pixels = None
        if isinstance(image, TiffImagePlugin.TiffImageFile) and needs_tifffile(image):
            pixels = read_tiff(source, pillow_opens_it=True)
        yield image if pixels is None else pixels


def raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow is about to keep only the upper 8 of 16 bits."""
    if image.format not in ("PNG", "TIFF") or not isinstance(image, ImageFile.ImageFile) or not image.tile:
        return False
    return raw_mode(image.tile[0]).startswith(("RGB;16", "RGBA;16"))


def lower_bytes(file: File) -> np.ndarray:
    """What Pillow drops from 16-bit colour. Told that the byte order is the other one, it keeps just that."""
    opposite = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    with Image.open(readable(file), formats=["PNG", "TIFF"]) as image:
        for index, tile in enumerate(image.tile):
            mode = raw_mode(tile)
            swapped = mode[:-1] + opposite[mode[-1]]
            image.tile[index] = tile._replace(
                args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            )
        return np.asarray(image)


def deep_pixels(source: Source, image: Image.Image | np.ndarray) -> np.ndarray | None:
    """All the bits of an opened image, without its alpha; None if it has only 8."""
    if isinstance(image, np.ndarray):
        return None if image.dtype == np.uint8 else image
    if image.mode[0] in "IF":
        return np.asarray(image)
    if is_deep_colour(image) and isinstance(source, File):
        return (np.asarray(image).astype(np.uint16) << 8 | lower_bytes(source))[..., :3]
    return None


def to_picture(pixels: np.ndarray) -> Image.Image:
    """(height, width, channels) of 8 bits as a picture."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def reduce_depth(source: Source, image: Image.Image, levels: SetLevels | None) -> Image.Image:
    if is_deep_colour(image) and levels and levels.get("integer") == (0, FULL_DEPTH):
        return image  # the upper bytes are the answer
    pixels = deep_pixels(source, image)
    if pixels is None:
        return image
    reduced = Image.fromarray(to_eight_bits(pixels, find_levels(pixels, levels)))
    if image.mode == "RGBA":
        reduced.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        is_shown = np.atleast_3d(pixels != image.info["transparency"]).any(axis=2)
        reduced.putalpha(Image.fromarray(is_shown))
    reduced.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return reduced


def load_upright(source: Source, image: Image.Image, levels: SetLevels | None) -> Image.Image:
    is_tiff = image.format == "TIFF"
    image = reduce_depth(source, image, levels)
    image.load()
    if is_tiff:  # which Pillow turns upright as it loads it
        if image.mode == "RGBA":  # tifffile and GDAL call any fourth band alpha
            check_bands(np.asarray(image))
    elif not ORIENTATION_KEYS.isdisjoint(image.info):
        ImageOps.exif_transpose(image, in_place=True)
    return image
