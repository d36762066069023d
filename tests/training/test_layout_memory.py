"""Which data gets a memory of layouts, and what becomes of it."""

import numpy as np
import pytest
import torch
from helpers import draw, train

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load
from mmdit_diffusers.recipe.layouts import count_layouts


def sprites(count, poses):
    """Blocky shapes, each in a colour of its own."""
    random = np.random.default_rng(0)
    shapes = (random.random((poses, 8, 8, 1)) < 0.5).repeat(4, 1).repeat(4, 2)
    return shapes[np.arange(count) % poses] * random.integers(100, 256, (count, 1, 1, 3), np.uint8)


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        pytest.param(sprites(300, poses=20), 12, id="shared poses"),
        pytest.param(sprites(300, poses=300), 0, id="all different"),
        pytest.param(sprites(300, poses=100), 0, id="three versions of each"),
        pytest.param(sprites(30, poses=30).repeat(10, 0), 0, id="repeated files"),
        pytest.param(sprites(100, poses=5), 0, id="too few"),
    ],
)
def test_only_outlines_that_many_pictures_share_get_layouts(images, expected, tmp_path):
    np.save(tmp_path / "images.npy", images)
    assert count_layouts(load(tmp_path / "images.npy", DataConfig())) == expected


def test_they_are_learnt_and_kept_from_the_guide_through_fine_tuning_and_adapters(tmp_path):
    data = tmp_path / "sprites.npy"
    np.save(data, sprites(200, poses=8))
    base = train(tmp_path / "base", data, 3)
    tuned = train(tmp_path / "tuned", data, 2, pretrained_model_name_or_path=base, resolution=48)
    adapted = train(tmp_path / "adapted", data, 2, pretrained_model_name_or_path=base, rank=2)
    for folder in (base, tuned, adapted):
        pipe = MMDiTPipeline.from_pretrained(folder)
        assert pipe.transformer.config.num_layouts == 8 and pipe.transformer.layouts.patches.any()
        assert pipe.guide.layouts is None

    loaded = MMDiTPipeline.from_pretrained(base)
    loaded.load_lora_weights(adapted)
    torch.testing.assert_close(draw(loaded), draw(pipe), atol=1e-3, rtol=0)
