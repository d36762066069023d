"""Deep and float pixels, bands, and resizing."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from helpers import mmdit, tiny_pipeline
from hypothesis import given
from hypothesis import strategies as st
from layouts import npy, npz, png, read, write
from PIL import Image

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.formats import AS_IN_0_2, Formats
from mmdit_diffusers.data.images import Framing
from mmdit_diffusers.data.load import load, load_split
from mmdit_diffusers.data.single import frame_for
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.pipeline_mmdit import PixelFormat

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
    """In steps of 8 bits."""
    return 255 * np.abs(data.images.reshape(expected.shape) / np.iinfo(data.dtype).max - expected).max()


def in_units(data):
    return PixelFormat(**data.pixel_format).to_units(data.images / 32767)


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
    assert error(data, COLOUR) < 0.04 and "4095 as white" in data.notes()[0]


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
    assert np.abs(data.images[..., 0] / 32767 - SET)[~hot].max() < 0.001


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


def as_pages(image):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for band in image.transpose(2, 0, 1):
            writer.write(band)
    return file.getvalue()


BANDS = {
    "npz": lambda stack: {"a.npz": npz(images=stack)},
    "bands first": lambda stack: {"a.npz": npz(images=stack.transpose(0, 3, 1, 2))},
    "npy files": lambda stack: files(stack, npy, ".npy"),
    "pages": lambda stack: files(stack, as_pages, ".tif"),
    "samples": lambda stack: files(
        stack, lambda one: tiff(one, photometric="minisblack", planarconfig="contig"), ".tif"
    ),
    "planes": lambda stack: files(
        stack, lambda one: tiff(one.transpose(2, 0, 1), photometric="minisblack", planarconfig="separate"), ".tif"
    ),
}


@pytest.mark.parametrize("layout", BANDS)
@pytest.mark.parametrize(("count", "dtype"), [(2, "u1"), (4, "u1"), (4, "u2"), (5, "u2"), (5, "f4")])
def test_all_bands_are_kept(layout, count, dtype, tmp_path):
    stack = NOISE[..., :count].astype(dtype)
    data = read(tmp_path, BANDS[layout](stack))
    assert data.pixel_format["dtype"] == stack.dtype.name and np.allclose(in_units(data), stack, atol=0.01)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("extra", [0, 2])
def test_a_fourth_band_that_is_called_alpha_is_a_band(dtype, extra, tmp_path):
    stack = NOISE[..., :4].astype(dtype)
    data = read(tmp_path, files(stack, lambda image: tiff(image, photometric="rgb", extrasamples=[extra]), ".tif"))
    assert (in_units(data) == stack).all()


@given(st.integers(0, 2**32), st.sampled_from([1, 3, 5]))
def test_a_band_with_a_narrow_range_gets_its_own_scale(seed, count):
    rng = np.random.default_rng(seed)
    spans = np.append(rng.integers(30, 4000, count - 1), rng.integers(30, 200))
    stack = (rng.integers(2000, 60_000, count) + rng.random((3, 16, 16, count)) * spans).astype(np.uint16)
    data = load(stack, DataConfig())
    assert (in_units(data) == stack).all() and (data.images / 32767).std((0, 1, 2)).min() > 0.25


def test_images_that_cannot_be_stored_like_the_rest(tmp_path):
    scans = files((SET * 4095).astype(np.uint16), png, ".png")
    data = read(tmp_path, scans | {"8.png": png(NOISE[0, ..., 0]), "9.npy.tif": as_pages(NOISE[0])})
    assert data.skipped == [["9.npy.tif", "has 5 bands, where a grey or colour picture is needed"]]
    assert error(data, np.stack([*SET, NOISE[0, ..., 0] / 255])) < 0.1
    with pytest.raises(UserError, match="5 measured bands, which do not suit 3 channels"):
        load(NOISE, DataConfig(channels=3))
    with pytest.raises(UserError, match="--channels is 5, but the images are"):
        load(NOISE[..., :3], DataConfig(channels=5))


def test_deep_images_are_framed_as_others_are(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    wide = (np.hstack([RAMP, RAMP.T]) * 255).round()
    for name, pixels in (("deep", wide.astype("u2") * 257), ("plain", wide.astype("u1"))):
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png", exif=exif)
    for flags in ({"resolution": [8]}, {"resolution": [20], "center_crop": False, "background": "grey"}):
        assert error(read(tmp_path / "deep", **flags), read(tmp_path / "plain", **flags).images / 255) < 1.5


def test_data_and_single_files_are_read_in_a_pipelines_format(tmp_path):
    pipe = tiny_pipeline(in_channels=5)
    pipe.register_to_config(pixels={"dtype": "uint16", "black": [0] * 5, "white": [510] * 5})
    formats = Formats.of_pipeline(pipe)
    assert error(load(NOISE.astype("u2"), DataConfig(), formats=formats), NOISE / 510) < 0.01
    assert "were clipped" in load(NOISE * np.uint16(9), DataConfig(), formats=formats).notes()[1]
    write(tmp_path, {"a.npz": npz(image=NOISE[:1]), "a.npy": npy(NOISE[0]), "a.tif": as_pages(NOISE[0])})
    for path in tmp_path.iterdir():
        assert np.allclose(frame_for(pipe, path, (16, 16)), NOISE[0] / 510, atol=1e-4)
    with pytest.raises(UserError, match=r"a\.tif: has 5 bands"):
        frame_for(tiny_pipeline(), tmp_path / "a.tif", (8, 8))


def test_sixteen_bits_can_be_read_as_version_0_2_read_them(tmp_path):
    write(tmp_path, files((SET * 65535).astype(np.uint16), png, ".png"))
    assert load(tmp_path, DataConfig(), formats=AS_IN_0_2).digest == "58e49e38eaac492c2934"


def test_transparency_is_kept_with_clean_edges(tmp_path):
    sprite = np.full((16, 8, 4), (255, 0, 0, 0), np.uint8)
    sprite[:7] = (0, 0, 255, 255)
    data = read(tmp_path, {"a.png": png(sprite)}, channels=4, resolution=[8], center_crop=False)
    [image] = data.images
    assert data.pixel_format == {"alpha": True} and 0 < image[3, 3, 3] < 255
    assert not image[..., 0].any() and (image[..., 2] == 255 * (image[..., 3] > 0)).all() and not image[:, :2].any()
    assert "--channels 4" in read(tmp_path).notes()[0]
    assert (load(NOISE[..., :3], DataConfig(channels=4)).images[..., 3] == 255).all()


@pytest.mark.parametrize("flags", [{}, {"channels": 4}])
def test_an_export_reads_back(flags, tmp_path):
    write(tmp_path / "data", {"a.npz": npz(images=NOISE[..., :3] if flags else NOISE * np.uint16(16))})
    mmdit("inspect", tmp_path / "data", export=tmp_path / "out", **flags)
    assert read(tmp_path / "out", **flags).digest == read(tmp_path / "data", **flags).digest


def test_true_alpha_and_thumbnails_are_no_bands(tmp_path):
    sprite = NOISE[0, ..., :4].copy()
    sprite[..., 3] = 255 * (RAMP > 0.5)
    expected = np.where(sprite[..., 3:], sprite[..., :3], 255)
    with tifffile.TiffWriter(tmp_path / "b.tif") as writer:
        writer.write(expected)
        writer.write(expected[::4, ::4], subfiletype=1)
    assert (read(tmp_path, {"a.tif": tiff(sprite)}).images == expected).all()
    assert (load(sprite[None], DataConfig()).images == expected).all()
    assert not load(NOISE[..., :4], DataConfig(channels=4)).has_alpha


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
