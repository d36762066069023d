from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import draw, seeded, train
from test_plan import recipe

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.draws import Draws
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.recipe.small_sets import AUGMENTATION, rare_class_repeats, with_augmentation
from mmdit_diffusers.tasks.augmentation import Augmenter


def test_the_description_says_what_was_done():
    images = torch.rand(200, 3, 6, 10, generator=seeded()) - 0.5
    augment = Augmenter(replace(AUGMENTATION, probability=0.3), colour_channels=3)
    batch = augment({"data": images}, Draws(0, 0, 200, range(200), torch.device("cpu")))
    description = batch["augmentation"]
    assert (description != 0).float().mean(0).tolist() == pytest.approx([0.3] * 7, abs=0.1)
    unwarped = ~description[:, :4].any(1)
    expected = images + 0.12 * description[:, 4:, None, None] * (1 - images**2)
    torch.testing.assert_close(batch["data"][unwarped], expected[unwarped].clamp(-1, 1), atol=1e-4, rtol=0)
    assert (batch["data"] - expected)[~unwarped].abs().amax((1, 2, 3)).min() > 1e-3


def test_a_blank_background_is_never_tinted():
    blank = torch.tensor([-1.0, 1.0]).view(2, 1, 1, 1).expand(2, 3, 4, 4)
    assert torch.equal(Augmenter(AUGMENTATION, 3).tint(blank, torch.randn(2, 3, 1, 1, generator=seeded())), blank)


def test_a_turn_keeps_a_circle_round_in_a_wide_picture():
    down, across = torch.meshgrid(torch.arange(32) - 15.5, torch.arange(64) - 31.5, indexing="ij")
    circle = torch.exp(-(down**2 + across**2) / 50)[None, None]
    turned = Augmenter(AUGMENTATION, 0).warp(circle, torch.tensor([[0.0, 1, 0, 0]]))
    torch.testing.assert_close(turned[..., 8:24, 24:40], circle[..., 8:24, 24:40], atol=0.02, rtol=0)


def flaws(images):
    """How far, on average, the horizon is tilted and the grey is tinted."""
    left, right = images.chunk(2, dim=3)
    return torch.stack([(left - right).mean((1, 2, 3)).abs().mean(), images.mean((2, 3)).std(1).mean()])


def test_horizons_stay_level_and_grey_stays_grey(tmp_path):
    horizons = np.full((40, 8, 8, 3), 60, np.uint8)
    horizons[:, :4] = np.arange(160, 200)[:, None, None, None]
    np.save(tmp_path / "horizons.npy", horizons)
    flags = {"augment": 0.6, "train_batch_size": 16, "channels": 3, "allow_copies": True}
    pipe = MMDiTPipeline.from_pretrained(train(tmp_path / "run", tmp_path / "horizons.npy", 200, **flags))
    augment = Augmenter(replace(AUGMENTATION, probability=0.6), colour_channels=3)
    seen = augment({"data": to_unit(horizons) * 2 - 1}, Draws(0, 0, 40, range(40), torch.device("cpu")))["data"]
    ratios = flaws(draw(pipe, num_images_per_prompt=32)) / flaws(seen / 2 + 0.5)
    assert ratios.max() < 0.25 and pipe.transformer.augmentation_projection is None


def test_its_strength_follows_the_passes_unless_it_is_given():
    def probability(count, **flags):
        augmentation = recipe("CPU", (count, 32, 32, 3), max_train_steps=2000, **flags).augmentation
        return augmentation.probability if augmentation else 0

    assert 0.9 >= probability(30) > probability(300) > probability(3000) == 0
    assert probability(3000, preset="mini") > probability(50_000, preset="mini") == 0, "a larger model memorises sooner"
    assert probability(30, augment=0) == 0 and probability(50_000, augment=0.25) == 0.25
    assert probability(30, upsample_from=8) == probability(30, objective="vae") == 0


def test_only_captions_with_one_picture_get_noise():
    def text_noise(conditions):
        data = SimpleNamespace(captions=["a caption"], conditions=np.array(conditions))
        return with_augmentation(recipe(), data, 0.5).augmentation.text_noise

    assert [text_noise(each) for each in ([0, 1, 2, 3], [0, 0, 1, 2], [0, 0, 1, 1])] == [2, 1, 0]


def test_noise_on_a_caption_does_not_depend_on_its_padding():
    tokens = 3 * torch.randn(300, 9, 64, generator=seeded())
    augment = Augmenter(replace(AUGMENTATION, text_noise=2), 0)
    long, short = (
        augment.blur_text(text, Draws(0, 0, 300, range(300), torch.device("cpu"))) for text in (tokens, tokens[:, :4])
    )
    torch.testing.assert_close(long[:, :4], short)
    assert (long - tokens).std() == pytest.approx(3 * 2 / 3**0.5, rel=0.1)


@pytest.mark.parametrize(
    ("counts", "passes", "repeats"),
    [([300, 300, 12], 40, {"2": 4}), ([300, 300, 12], 200, {"2": 2}), ([300, 300, 12], 400, {}), ([300, 90], 9, {})],
)
def test_rare_classes_are_repeated_while_that_is_safe(counts, passes, repeats):
    labels = np.arange(len(counts))
    data = SimpleNamespace(class_names=list(map(str, labels)), conditions=labels.repeat(counts), stream=None)
    assert rare_class_repeats(data, passes) == repeats
