"""Pictures and masks are read as people mean them, in Python and on the command line."""

import numpy as np
import pytest
import torch
from helpers import draw, mmdit, tiny_pipeline
from PIL import Image

from mmdit_diffusers.data.single import frame_for
from mmdit_diffusers.pipeline_mmdit import read_images
from mmdit_diffusers.pretrained import load_text_encoder

PHOTO = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
REGION = np.zeros((8, 8), bool)
REGION[2:5, 3:7] = True


def two_colours(inside, outside):
    return Image.fromarray(np.where(REGION[..., None], inside, outside).astype(np.uint8))


def with_palette():
    mask = Image.fromarray(REGION.astype(np.uint8))
    mask.putpalette([0, 0, 0, 128, 0, 0])
    return mask


MASKS = {
    "white on black": Image.fromarray(REGION.astype(np.uint8) * 255),
    "noisy white on black": Image.fromarray(np.where(REGION, 250, 0).astype(np.uint8) + PHOTO[..., 0] % 5),
    "zeros and ones": Image.fromarray(REGION.astype(np.uint8)),
    "palette": with_palette(),
    "16 bits": Image.fromarray(REGION.astype(np.uint16) * 65535),
    "I to 255": Image.fromarray(REGION.astype(np.int32) * 255),
    "I to 1": Image.fromarray(REGION.astype(np.int32)),
    "F to 1": Image.fromarray(REGION.astype(np.float32)),
    "soft F": Image.fromarray(np.where(REGION, 0.9, 0.1).astype(np.float32)),
    "opaque with alpha": two_colours((255, 255, 255, 255), (0, 0, 0, 255)),
    "white on clear": two_colours((255, 255, 255, 255), (255, 255, 255, 0)),
    "black on clear": two_colours((0, 0, 0, 255), (0, 0, 0, 0)),
    "translucent red on clear": two_colours((255, 0, 0, 100), (0, 0, 0, 0)),
    "erased from black": two_colours((0, 0, 0, 0), (0, 0, 0, 255)),
    "erased from the photo": Image.fromarray(np.dstack([PHOTO, ~REGION * np.uint8(255)])),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("editing")
    tiny_pipeline().save_pretrained(folder / "pipeline")
    Image.fromarray(PHOTO).save(folder / "photo.png")
    return folder


def changed(picture):
    return (np.asarray(picture) != PHOTO).any(2)


def redraw(mask):
    return draw(tiny_pipeline(), class_labels=0, image=PHOTO, mask_image=mask, output_type="pil")[0]


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_selects_what_was_meant(name, folder, tmp_path):
    assert np.array_equal(changed(redraw(MASKS[name])), REGION)
    MASKS[name].save(tmp_path / "mask.tiff")
    files = {"image": folder / "photo.png", "mask_image": tmp_path / "mask.tiff", "output": tmp_path / "out.png"}
    mmdit("sample", folder / "pipeline", class_labels="cat", num_images=1, **files)
    assert np.array_equal(changed(Image.open(tmp_path / "out.png")), REGION)


@pytest.mark.parametrize(
    "mask", [REGION, REGION.astype(np.uint8), REGION * 255, torch.tensor(REGION)[None].float(), REGION[..., None] * 1.0]
)
def test_arrays_as_masks(mask):
    assert np.array_equal(changed(redraw(mask)), REGION)


@pytest.mark.parametrize("mask", [Image.new("L", (8, 8)), Image.new("RGBA", (8, 8)), Image.new("L", (8, 8), 20)])
def test_a_mask_that_selects_nothing_is_an_error(mask, folder, tmp_path):
    with pytest.raises(ValueError, match="selects nothing"):
        redraw(mask)
    mask.save(tmp_path / "mask.png")
    files = {"image": folder / "photo.png", "mask_image": tmp_path / "mask.png", "output": tmp_path / "out.png"}
    with pytest.raises(SystemExit, match="selects nothing"):
        mmdit("sample", folder / "pipeline", **files)


@pytest.mark.parametrize("hot_pixel", [False, True])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *((np.float32, 0, white) for white in (0.01, 1, 1.6, 255, 3000, 65535)),
        (np.float32, -1, 1),
        (np.float32, 280, 320),
        *((np.uint16, 0, white) for white in (200, 4095, 20_000, 65535)),
        (np.int32, 0, 2e9),
        (np.int32, -1000, 3000),
    ],
)
def test_deep_pictures_are_read_as_training_reads_them(dtype, black, white, hot_pixel, tmp_path):
    values = (black + PHOTO[..., 0] / 255 * (white - black)).astype(dtype)
    if hot_pixel:
        values[0, 0] = 65535
    picture = Image.fromarray(values)
    picture.save(tmp_path / "deep.tiff")
    as_trained = read_images(frame_for(tiny_pipeline(), tmp_path / "deep.tiff", (8, 8)), 3)
    assert as_trained.std() > 0.05
    torch.testing.assert_close(read_images(picture, 3), as_trained, atol=1 / 255, rtol=0)


def test_editing_without_a_prompt_uses_the_empty_one(t5, folder, tmp_path):
    pipe = tiny_pipeline(text=load_text_encoder(str(t5)), text_dim=16)
    pipe.register_to_config(training={"prompt": "bright left", "example_prompt": "bright left"})
    pipe.save_pretrained(tmp_path / "text")

    def sampled(**flags):
        mmdit("sample", tmp_path / "text", num_images=1, output=tmp_path / "out.png", **flags)
        return (tmp_path / "out.png").read_bytes()

    photo = folder / "photo.png"
    assert sampled(image=photo) == sampled(image=photo, prompt="") != sampled(image=photo, prompt="bright left")
    assert sampled() == sampled(prompt="bright left")


@pytest.mark.parametrize(
    "flags",
    [
        {"image": "in.gif", "animation": "in.gif"},
        {"image": "in.gif", "output": "./in.gif"},
        {"image": "in.gif", "output": "link.gif"},
        {"image": "other.gif", "mask_image": "in.gif", "animation": "in.gif"},
        {"output": "in.gif", "animation": "in.gif"},
    ],
)
def test_no_input_is_overwritten(flags, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in.gif", "other.gif"):
        MASKS["white on black"].save(name)
    (tmp_path / "link.gif").hardlink_to("in.gif")
    before = (tmp_path / "in.gif").read_bytes()
    with pytest.raises(SystemExit, match=r"would overwrite|name two files"):
        mmdit("sample", folder / "pipeline", **flags)
    assert (tmp_path / "in.gif").read_bytes() == before


def test_an_edited_photo_does_not_become_the_cards_picture(folder, monkeypatch):
    monkeypatch.chdir(folder / "pipeline")
    with pytest.raises(SystemExit, match="model card's picture"):
        mmdit("sample", ".", image=folder / "photo.png")


def test_an_impossible_size_is_refused_before_the_picture_is_read(folder, tmp_path):
    with pytest.raises(SystemExit, match="`height` 100000 is not possible"):
        mmdit("sample", folder / "pipeline", height=100_000, width=100_000, image=tmp_path / "never opened.png")
