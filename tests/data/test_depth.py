"""Deep and float pixels, bands, and resizing."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from layouts import npy, npz, png, read, write
from PIL import Image

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.images import Framing
from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.errors import UserError

RAMP = np.linspace(0, 1, 256).reshape(16, 16)
SET = np.stack([RAMP, RAMP.T, RAMP / 4])  # the last is dim, and must stay so
COLOUR = np.stack([SET, SET[:, ::-1], SET / 2], axis=-1)
NOISE = np.random.default_rng(0).integers(0, 256, (3, 16, 16, 5), np.uint8)


def tiff(pixels, **options):
    tifffile.imwrite(file := io.BytesIO(), pixels, **options)
    return file.getvalue()


def colour_png(pixels):
    """16 bits a channel, which Pillow cannot write."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def files(stack, encode, suffix):
    return {f"{index}{suffix}": encode(image) for index, image in enumerate(stack)}


def error(data, expected):
    return np.abs(data.images.reshape(expected.shape) - 255 * expected).max()


TWELVE_BIT_COLOUR = {
    "png": lambda stack: files(stack, colour_png, ".png"),
    "tiff": lambda stack: files(stack, tiff, ".tif"),
    "big-endian tiff": lambda stack: files(stack, lambda image: tiff(image, byteorder=">"), ".tif"),
    "compressed tiff": lambda stack: files(stack, lambda image: tiff(image, compression="zlib"), ".tif"),
    "planar tiff": lambda stack: files(stack, lambda image: tiff(image.transpose(2, 0, 1), photometric="rgb"), ".tif"),
    "imagej": lambda stack: files(stack, lambda image: tiff(image.transpose(2, 0, 1), imagej=True), ".tif"),
    "npz": lambda stack: {"set.npz": npz(images=stack)},
    "npy files": lambda stack: files(stack, npy, ".npy"),
}


@pytest.mark.parametrize("layout", TWELVE_BIT_COLOUR)
def test_twelve_bits_of_colour_fill_the_range(layout, tmp_path):
    data = read(tmp_path, TWELVE_BIT_COLOUR[layout]((COLOUR * 4095).round().astype(np.uint16)))
    assert error(data, COLOUR) < 1 and "4095 as white" in data.notes()[0]


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [("u2", 0, 1023), ("u2", 0, 4095), ("u2", 0, 65535), ("i2", -1024, 3071), ("f4", 0, 1.8), ("f8", 280, 310)],
)
def test_a_set_has_one_scale(dtype, black, white, tmp_path):
    stack = (black + SET * (white - black)).astype(dtype)
    data = read(tmp_path, files(stack, tiff, ".tif"))
    assert error(data, SET) < 1 and load(stack, DataConfig()).digest == data.digest


@given(st.integers(0, 2**32), st.sampled_from([("u2", 4095, 65535), ("f4", 3.0, 1e6), ("f4", 700, -1e6)]))
def test_a_few_hot_pixels_do_not_move_the_scale(seed, numbers):
    dtype, white, wild = numbers
    stack = (SET * white).astype(dtype)
    hot = np.zeros(stack.shape, bool)
    for image in hot:
        image[1:15].flat[np.random.default_rng(seed).choice(224, 4)] = True
    data = load(np.where(hot, wild, stack).astype(dtype), DataConfig())
    assert np.abs(data.images[..., 0] - 255 * SET)[~hot].max() < 1


def test_the_held_out_split_has_the_training_scale(tmp_path):
    stack = (SET * 4095).astype(np.uint16)
    write(tmp_path, {"train/a.png": png(stack[0]), "test/b.png": png(stack[2])})
    assert error(load_split(tmp_path, DataConfig(), held_out=True), SET[2]) < 1
    for factor in (1, 2):
        held_out = load_split({"train": stack * factor, "test": stack[2:]}, DataConfig(), held_out=True)
        assert error(held_out, SET[2] / factor) < 1


def test_an_image_that_is_not_numbers_is_skipped(tmp_path):
    broken = np.where(RAMP > 0.5, np.nan, RAMP)
    data = read(tmp_path, files(np.float32([*SET, broken]) * 40_000, tiff, ".tif"))
    assert data.skipped == [["3.tif", "has pixels that are not numbers"]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a.npz": npz(images=NOISE[..., :2])}, "has 2 bands"),
        (lambda: {"a.npz": npz(images=NOISE[..., :4])}, "has 4 bands, the last of which is not transparency"),
        (lambda: {"a.npz": npz(images=NOISE)}, "has 5 bands"),
        (lambda: {"a.npz": npz(images=NOISE.transpose(0, 3, 1, 2))}, "has 5 bands"),
        (lambda: files(NOISE, npy, ".npy"), "has 5 bands"),
        (lambda: {"a.tif": tiff(NOISE[0].transpose(2, 0, 1))}, "has 5 pages"),
        (lambda: {"a.tif": tiff(NOISE[0], photometric="minisblack", planarconfig="contig")}, "has 5 bands"),
        (lambda: {"a.tif": tiff(NOISE[0, ..., :2], photometric="minisblack", planarconfig="contig")}, "has 2 bands"),
        (lambda: {"a.tif": tiff(NOISE[0, ..., :4])}, "has 4 bands"),
        (lambda: {"a.tif": tiff(NOISE[0, ..., :4].astype("u2") * 16)}, "has 4 bands"),
        (lambda: {"a.tif": tiff(NOISE[0, ..., :4], photometric="rgb", extrasamples=[0])}, "has 4 bands"),
    ],
)
def test_other_numbers_of_bands_are_refused(make, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(tmp_path, make())


def test_true_alpha_and_thumbnails_are_no_bands(tmp_path):
    sprite = NOISE[0, ..., :4].copy()
    sprite[..., 3] = 255 * (RAMP > 0.5)
    expected = np.where(sprite[..., 3:], sprite[..., :3], 255)
    with tifffile.TiffWriter(tmp_path / "b.tif") as writer:
        writer.write(expected)
        writer.write(expected[::4, ::4], subfiletype=1)
    assert (read(tmp_path, {"a.tif": tiff(sprite)}).images == expected).all()
    assert (load(sprite[None], DataConfig()).images == expected).all()
    with pytest.raises(UserError, match="has 4 bands"):
        load(NOISE[..., :4], DataConfig())


@pytest.mark.parametrize(("stored", "trained"), [(1, 2), (8, 1)])
def test_nearest_keeps_pixel_art_crisp(stored, trained, tmp_path):
    sprite = NOISE[0, ..., :3]
    write(tmp_path, {"a.png": png(sprite.repeat(stored, 0).repeat(stored, 1))})
    expected = sprite.repeat(trained, 0).repeat(trained, 1)
    assert not (read(tmp_path, resolution=[16 * trained]).images == expected).all()
    assert (read(tmp_path, resolution=[16 * trained], image_interpolation_mode="nearest").images == expected).all()
    with pytest.raises(UserError, match="must be one of bicubic"):
        DataConfig(image_interpolation_mode="cubic")


@pytest.mark.parametrize("colour", ["#00000000", "#0008", "rgba(0, 0, 0, 254)"])
def test_a_transparent_background_is_refused(colour, tmp_path):
    with pytest.raises(UserError, match=r"--background .* is transparent"):
        read(tmp_path, {"a.png": png(NOISE[0, ..., 0])}, background=colour)
    assert Framing((1, 1), background="#010203ff").decode(Image.new("RGBA", (1, 1))).tolist() == [[[1, 2, 3]]]
