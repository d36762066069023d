import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms

from mmdit_diffusers.data.images import Framing, default_size, upright_size
from mmdit_diffusers.errors import UserError

RAMP = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))


def encoded(image, format="png", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize("format", ["jpeg", "png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "stored"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_before_cropping(format, orientation, stored):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = encoded(Image.fromarray(np.rot90(upright, stored)), format, exif=exif)
    pixels = Framing((8, 8)).decode(file)
    assert pixels[:3].min() > 240 and pixels[5:].max() < 15
    assert upright_size(file) == (64, 32)


@pytest.mark.parametrize("size", [8, 4])
def test_colour_hidden_under_zero_alpha_never_shows(size):
    pixels = np.full((8, 8, 4), (255, 0, 0, 0), np.uint8)
    pixels[:, :3] = (0, 0, 255, 255)
    result = Framing((size, size), background="#00ff00").decode(encoded(Image.fromarray(pixels)))
    assert result[..., 0].max() == 0 and result[0, -1, 1] > 250 and result[0, 0, 2] > 250


def test_palette_and_grey_transparency():
    grey = Image.new("L", (4, 4), 10)
    deep = Image.fromarray(np.full((4, 4), 9, np.uint16))
    for file in (
        encoded(grey.convert("P"), transparency=10),
        encoded(grey, transparency=10),
        encoded(Image.new("LA", (4, 4), (10, 0))),
        encoded(deep, transparency=9),
    ):
        assert Framing((4, 4)).decode(file).min() == 255


@pytest.mark.parametrize(
    ("image", "format"),
    [
        (Image.fromarray(RAMP.astype(np.uint16) * 257), "png"),
        (Image.fromarray(RAMP.astype(np.uint16) * 257), "ppm"),
        (Image.fromarray((RAMP.astype(np.uint16) * 257).astype(">u2")), "tiff"),
        (Image.fromarray(RAMP.astype(np.float32) / 255), "tiff"),
        (Image.fromarray(RAMP).convert("CMYK"), "tiff"),
        (Image.fromarray(RAMP).convert("RGB").convert("LAB"), "tiff"),
        (Image.fromarray(RAMP).convert("P"), "gif"),
        (Image.fromarray(RAMP), "bmp"),
        (Image.fromarray(RAMP).convert("RGB"), "heif"),
        (Image.fromarray(RAMP).convert("RGB"), "avif"),
    ],
)
def test_modes_and_depths_look_the_same(image, format):
    Framing((1, 1)).decode(encoded(Image.new("L", (1, 1))))  # registers the HEIF plug-in
    pixels = Framing((16, 16)).decode(encoded(image, format))
    assert np.abs(pixels - RAMP[..., None].astype(int)).max() <= (8 if format in ("heif", "avif") else 2)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = Image.new("RGB", (2, 2), "red")
    assert Framing((2, 2)).decode(encoded(red, icc_profile=swapped))[0, 0].tolist() == [0, 0, 255]
    assert Framing((2, 2)).decode(encoded(red, icc_profile=b"damaged"))[0, 0].tolist() == [255, 0, 0]


@pytest.mark.parametrize("format", ["png", "jpeg"])
def test_shrinking_is_antialiased(format):
    board = Image.fromarray((np.indices((255, 255)).sum(0) % 2 * 255).astype(np.uint8))
    assert np.abs(Framing((16, 16)).decode(encoded(board, format)) - 127.5).max() < 6


@given(st.tuples(*[st.integers(1, 70)] * 4), st.booleans())
def test_any_size_becomes_the_training_size(sides, crop):
    pixels = Framing(sides[2:], crop, "black").decode(encoded(Image.new("RGB", sides[:2], "white")))
    assert pixels.shape == (*sides[2:], 3) and pixels.max() == 255
    assert pixels.min() == 255 or not crop


def test_a_sliver_is_still_fitted():
    assert Framing((8, 8), False, "black").decode(encoded(Image.new("RGB", (900, 1), "white"))).max() == 255


def test_too_many_pixels_are_refused_from_the_header():
    with pytest.raises(UserError, match="over the limit"):
        Framing((8, 8)).decode(b"P5 16000 16000 255\n")


def test_postscript_is_never_opened():
    with pytest.raises(UserError, match="not an image"):
        Framing((8, 8)).decode(encoded(Image.new("L", (4, 4)), "eps"))


@pytest.mark.parametrize(
    ("sizes", "multiple", "expected"),
    [
        ([(28, 28)] * 3, 1, (28, 28)),
        ([(20, 30)] * 3, 1, (20, 30)),
        ([(3000, 4000)] * 3, 1, (56, 72)),
        ([(3000, 4000), (4000, 3000)], 1, (64, 64)),
        ([(28, 28)], 8, (32, 32)),
    ],
)
def test_default_size(sizes, multiple, expected):
    assert default_size(sizes, 64, multiple) == expected
