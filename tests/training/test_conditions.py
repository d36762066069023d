"""Transparency, measured bands, paired pictures and attributes, from the files to the samples."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from helpers import draw, left_minus_right, tiny_pipeline, train
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.draws import Draws
from mmdit_diffusers.pipeline_mmdit import PipelineError, PixelFormat, rank_among
from mmdit_diffusers.recipe.small_sets import AUGMENTATION
from mmdit_diffusers.tasks.augmentation import Augmenter

RNG = np.random.default_rng(0)
LEARNING = {"train_batch_size": 16, "previews": True}


def opened(folder):
    pipe = MMDiTPipeline.from_pretrained(folder)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def write_pairs(folder, count=64):
    """A red square wherever the mask, which holds only 0 and 1, has it."""
    for name in ("pictures", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        mask = square_mask(*RNG.integers(0, 5, 2))
        Image.fromarray(mask).save(folder / "masks" / f"{index}.png")
        Image.fromarray(mask[..., None] * np.uint8([220, 20, 20])).save(folder / "pictures" / f"{index}.png")
    return folder


def square_mask(top, left):
    mask = np.zeros((8, 8), np.uint8)
    mask[top : top + 4, left : left + 4] = 1
    return mask


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """Pictures with a brightness, a colour and tags; every seventh lacks its colour."""
    folder = tmp_path_factory.mktemp("described")
    rows = []
    for index in range(90):
        level = float(RNG.uniform(40, 160))
        colour = index % 2
        tags = ["left"] if index % 3 == 0 else []
        pixels = np.zeros((8, 8, 3), np.uint8)
        pixels[..., colour] = level
        pixels[:, :4, 2] = 250 * len(tags)
        Image.fromarray(pixels).save(folder / f"{index}.png")
        name = None if index % 7 == 0 else ["red", "<green>"][colour]
        rows.append({"file_name": f"{index}.png", "level": level, "colour": name, "tags": tags})
    (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture(scope="module")
def attributed(described, tmp_path_factory):
    columns = ["level", "colour", "tags"]
    return train(tmp_path_factory.mktemp("attributed"), described, 150, attribute_columns=columns, **LEARNING)


def test_numbers_categories_and_tags_are_followed(attributed):
    pipe = opened(attributed)
    assert pipe.inputs == ("attributes",)
    levels = np.linspace(50, 150, 12)
    red = draw(pipe, attributes=[{"level": level, "colour": "red", "tags": []} for level in levels])
    assert np.corrcoef(levels, red[:, 0].mean((1, 2)))[0, 1] > 0.9
    assert red[:, 1].mean() < 0.05 and red[:, 2].mean() < 0.1
    tagged = draw(pipe, attributes={"tags": ["left"]}, num_images_per_prompt=8)
    assert left_minus_right(tagged[:, 2:]).min() > 0.5
    assert draw(pipe, num_images_per_prompt=2).shape == (2, 3, 8, 8)


def test_the_card_names_the_attributes_as_text(attributed):
    card = (attributed / "README.md").read_text()
    assert "- level: a number; trained on" in card and "&#60;green&#62;" in card


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"lvl": 3}, "no attribute 'lvl'; it has 'level'"),
        ({"level": "high"}, "takes a number"),
        ({"level": float("inf")}, "takes a number"),
        ({"colour": "blue"}, "no value 'blue'; use '<green>', 'red'"),
        ({"colour": ["red"]}, "no value"),
        ({"tags": ["left", "up"]}, "no value 'up'"),
        ("red", "must be a dict"),
    ],
)
def test_bad_attributes_are_named(attributed, attributes, message):
    with pytest.raises(PipelineError, match=message):
        opened(attributed)(attributes=attributes)


def test_a_model_without_them_refuses_attributes_and_a_control():
    with pytest.raises(PipelineError, match="takes no `attributes`"):
        tiny_pipeline()(attributes={"level": 1})
    with pytest.raises(PipelineError, match="takes no `control_image`"):
        tiny_pipeline()(control_image=torch.zeros(3, 8, 8))


def test_a_base_must_have_the_datas_attributes(attributed, described, trained, tmp_path):
    with pytest.raises(SystemExit, match="has the attributes"):
        train(tmp_path / "a", described, pretrained_model_name_or_path=attributed, attribute_columns=["level"])
    columns = ["level", "colour", "tags"]
    student = train(tmp_path / "b", described, distill_from=attributed, attribute_columns=columns)
    assert draw(opened(student), attributes={"level": 100}).isfinite().all()


@given(st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=9, unique=True).map(sorted))
def test_a_numbers_feature_rises_through_its_knots_and_beyond(knots):
    ranks = [rank_among(value, knots) for value in [knots[0] - 1, *knots, knots[-1] + 1]]
    assert ranks[1:-1] == pytest.approx(np.linspace(-(3**0.5), 3**0.5, len(knots)))
    assert ranks[0] < ranks[1] and ranks[-1] > ranks[-2]


def test_a_paired_model_follows_a_mask_through_flips_and_augmentation(tmp_path):
    flags = {"conditioning_image_column": "masks", "random_flip": True, "augment": 0.3}
    folder = train(tmp_path / "run", write_pairs(tmp_path / "pairs"), 120, **flags, **LEARNING)
    pipe = opened(folder)
    masks = [square_mask(0, 0), square_mask(4, 1), square_mask(2, 4)]
    images = draw(pipe, control_image=[Image.fromarray(mask) for mask in masks])
    assert ((images[:, 0] > 0.4).numpy() == np.stack(masks)).mean() > 0.97
    assert not (folder / "samples.png").exists(), "it would show training pictures"
    assert pipe.known_copies()["samples"] > 0
    with pytest.raises(PipelineError, match="pass it as `control_image`"):
        pipe()


def test_a_paired_model_trains_in_latents_with_captions_and_resumes(t5, vae, tmp_path):
    pairs = write_pairs(tmp_path / "pairs", 8)
    flags = {"conditioning_image_column": "masks", "vae": vae, "text_encoder": t5, "instance_prompt": "a bright top"}
    train(tmp_path / "run", pairs, 2, **flags)
    pipe = opened(train(tmp_path / "run", pairs, 12, **flags))
    first, second = (draw(pipe, "a top", control_image=square_mask(top, 0)) for top in (0, 4))
    assert first.shape == (1, 3, 8, 8) and not torch.equal(first, second)


def test_augmentation_moves_a_pair_together_and_leaves_clear_pixels_clear():
    images = torch.rand(16, 4, 8, 8) * 2 - 1
    draws = Draws(0, 0, 16, range(16), torch.device("cpu"))
    always = replace(AUGMENTATION, probability=1)
    moved = Augmenter(always, 0)({"data": images, "control": images.clone()}, draws)
    assert torch.equal(moved["data"], moved["control"]) and not torch.equal(moved["data"], images)
    clear = PixelFormat(alpha=True).to_signed(torch.zeros(16, 4, 8, 8))
    torch.testing.assert_close(Augmenter(always, 3, alpha=True)({"data": clear}, draws)["data"], clear)


def test_transparency_is_learnt_and_hidden_colours_are_not(tmp_path):
    folder = tmp_path / "sprites"
    folder.mkdir()
    for index in range(40):
        pixels = RNG.integers(0, 256, (8, 8, 4), dtype=np.uint8)
        pixels[..., 3] = 0
        pixels[:, :4] = [*RNG.integers(200, 256, 1), 0, 0, 255]
        Image.fromarray(pixels).save(folder / f"{index}.png")
    pipe = opened(train(tmp_path / "run", folder, 100, channels=4, **LEARNING))
    [picture] = pipe(generator=torch.Generator().manual_seed(0)).images
    pixels = np.asarray(picture)
    assert picture.mode == "RGBA" and pixels[:, 4:, 3].mean() < 4 and pixels[:, :4, 3].mean() > 250
    assert pixels[:, :4, 0].min() > 170 and pixels[:, :4, 1:3].max() < 40
    mask = np.float32(square_mask(0, 0))
    kept = np.asarray(pipe(image=picture, mask_image=mask).images[0])
    assert np.array_equal(kept[mask == 0], pixels[mask == 0])


def test_each_band_comes_back_in_its_own_units(tmp_path):
    means = np.array([3000, 150, 800, 2000, 40])
    spreads = np.array([300, 10, 100, 50, 8])
    folder = tmp_path / "scans"
    folder.mkdir()
    for index in range(60):
        scan = (means + spreads * RNG.normal(size=(8, 8, 5))).clip(0, 4095).astype(np.uint16)
        tifffile.imwrite(folder / f"{index}.tif", scan, photometric="minisblack", planarconfig="contig")
    run = train(tmp_path / "run", folder, 100, **LEARNING)
    pipe = opened(run)
    scans = pipe.pixel_format.to_units(draw(pipe, num_images_per_prompt=32, output_type="np"))
    assert scans.dtype == np.uint16
    assert scans.mean((0, 1, 2)) == pytest.approx(means, rel=0.05)
    assert scans.std((0, 1, 2)) == pytest.approx(spreads, rel=0.2)
    assert pipe().images[0].mode == "RGB"
    kept = draw(pipe, image=scans[0], mask_image=np.float32(square_mask(0, 0)), output_type="np")
    assert np.array_equal(pipe.pixel_format.to_units(kept)[0, 4:], scans[0, 4:])
