"""Open one image, from a file or from memory, and read it with all its bits, or upright in 8."""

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
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin

from ..config.data import MAX_CHANNELS
from ..errors import UserError, require
from ..pictures import to_picture
from .bands import Measured, bands_last
from .conditions import IMAGE_KEYS
from .levels import FULL_DEPTH, SetLevels, find_levels, to_eight_bits
from .records import ZippedFile

if TYPE_CHECKING:
    import tifffile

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
NPZ_MAGIC = b"PK\x03\x04"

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


def check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise UserError(f"has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")
    if bands > MAX_CHANNELS:
        raise UserError(f"has {bands:,} bands or pages, over the limit of {MAX_CHANNELS}")
    if height * width * bands > 4 * MAX_PIXELS:
        raise UserError(f"has {width} x {height} x {bands} values, over the limit of {4 * MAX_PIXELS:,}")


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


def one_image(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or not pixels.size:
        raise UserError(f"is not one image, but an array of {pixels.dtype} shaped {pixels.shape}")
    pixels = bands_last(pixels[None])[0]
    check_size(*pixels.shape)
    return pixels


def read_npz(file: File) -> np.ndarray:
    with np.load(readable(file), allow_pickle=False) as arrays:
        names = [name for name in arrays if name.lower() in IMAGE_KEYS] or list(arrays)
        if len(names) != 1:
            raise UserError(f"holds the arrays {', '.join(arrays)}; call the one that you mean 'image'")
        return one_image(np.asarray(arrays[names[0]]))


def needs_tifffile(image: TiffImagePlugin.TiffImageFile) -> bool:
    """Pillow shows only the first page, drops bands that are not colours, and misreads deep planes."""
    bands = image.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)
    is_planar = image.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2
    is_deep = max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, [1])) > 8
    return image.is_animated or bands > len(image.getbands()) or (bands > 1 and is_planar and is_deep)


def read_pages(tiff: "tifffile.TiffFile") -> np.ndarray | None:
    """Pages of the first one's size as bands; None if there are no others."""
    first = tiff.pages.first
    pages = [page for page in itertools.islice(tiff.pages, 2 * MAX_CHANNELS) if page.shape == first.shape]
    if len(pages) == 1:
        return None
    check_size(first.imagelength, first.imagewidth, len(pages))
    if first.samplesperpixel > 1 or tiff.series[0].ndim > 3:
        raise UserError(f"has {len(pages)} pages that are not one picture's bands; save each picture as a file")
    return np.stack([page.asarray() for page in pages], axis=-1).view(Measured)


def read_tiff(file: File, pillow_opens_it: bool) -> np.ndarray | None:
    """The bands of a TIFF, or None if it is one ordinary picture with its thumbnails."""
    import tifffile

    with tifffile.TiffFile(readable(file)) as tiff:
        page = tiff.pages.first
        check_size(page.imagelength, page.imagewidth, page.samplesperpixel)
        if (pixels := read_pages(tiff)) is not None:
            return pixels
        is_colour = page.photometric != tifffile.PHOTOMETRIC.MINISBLACK
        has_other_bands = len(page.extrasamples) > 1 or tifffile.EXTRASAMPLE.UNSPECIFIED in page.extrasamples
        is_ordinary = page.samplesperpixel == 1 or (page.bitspersample == 8 and is_colour and not has_other_bands)
        if pillow_opens_it and is_ordinary:
            return None
        pixels = page.asarray()
    if "S" not in page.axes:
        return pixels[..., None]
    pixels = np.moveaxis(pixels, page.axes.index("S"), -1)
    return pixels if is_colour and not has_other_bands else pixels.view(Measured)


def read_without_pillow(file: File) -> np.ndarray | None:
    start = first_bytes(file)
    if start.startswith(NUMPY_MAGIC):
        return one_image(np.load(readable(file), allow_pickle=False))
    if start.startswith(NPZ_MAGIC):
        return read_npz(file)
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


def is_deep(source: Source, image: Image.Image | np.ndarray) -> bool:
    """Whether an opened image has more than 8 bits. Ask before it is loaded."""
    if isinstance(image, np.ndarray):
        return image.dtype != np.uint8
    return image.mode[0] in "IF" or (is_deep_colour(image) and isinstance(source, File))


def stored_pixels(source: Source, image: Image.Image | np.ndarray) -> np.ndarray:
    """All the bits and bands of an opened image, as (height, width, bands)."""
    if isinstance(image, np.ndarray):
        return image
    if is_deep_colour(image) and isinstance(source, File):
        return np.asarray(image).astype(np.uint16) << 8 | lower_bytes(source)
    pixels = np.atleast_3d(np.asarray(image))
    is_widened = isinstance(image, TiffImagePlugin.TiffImageFile) and image.mode == "I"
    if is_widened and image.tag_v2[TiffImagePlugin.BITSPERSAMPLE] == (16,):  # type: ignore[attr-defined]
        return pixels.astype(np.int16)
    return pixels


def upright_pixels(source: Source, image: Image.Image | np.ndarray) -> np.ndarray:
    pixels = stored_pixels(source, image)
    if isinstance(image, np.ndarray) or not needs_turning(image):
        return pixels
    height, width, bands = pixels.shape
    places = Image.fromarray(np.arange(height * width, dtype=np.int32).reshape(height, width))
    places.info = dict(image.info)
    return pixels.reshape(-1, bands)[np.asarray(ImageOps.exif_transpose(places))]


def needs_turning(image: Image.Image) -> bool:
    """Pillow turns a TIFF upright as it loads it."""
    return image.format != "TIFF" and not ORIENTATION_KEYS.isdisjoint(image.info)


def reduce_depth(source: Source, image: Image.Image, levels: SetLevels) -> Image.Image:
    if not is_deep(source, image):
        return image
    if is_deep_colour(image) and levels.get("integer") == (0, FULL_DEPTH):
        return image  # the upper bytes are the answer
    pixels = stored_pixels(source, image)[..., :3]
    reduced = to_picture(to_eight_bits(pixels, find_levels(pixels, levels)))
    if image.mode == "RGBA":
        reduced.putalpha(image.getchannel("A"))
    elif "transparency" in image.info:
        reduced.putalpha(Image.fromarray((pixels != image.info["transparency"]).any(axis=2)))
    reduced.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return reduced


def load_upright(source: Source, image: Image.Image, levels: SetLevels) -> Image.Image:
    """In 8 bits."""
    is_tiff = image.format == "TIFF"
    image = reduce_depth(source, image, levels)
    image.load()
    if not is_tiff and needs_turning(image):
        ImageOps.exif_transpose(image, in_place=True)
    return image
