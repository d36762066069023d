import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from mmdit_diffusers.config.data import DataConfig
from mmdit_diffusers.data.load import load
from mmdit_diffusers.evaluation import search
from mmdit_diffusers.evaluation.copies import CopyDetector
from mmdit_diffusers.pipeline_mmdit import MOST_COPIES


def to_bytes(pixels):
    return pixels.round().clip(0, 255).astype(np.uint8)


def photos(count, shape=(32, 32, 3), seed=0):
    """Unrelated pictures with coarse and fine structure."""
    noise = np.random.default_rng(seed).normal(size=(count, *shape))
    layers = [gaussian_filter(noise, (0, shape[0] / scale, shape[1] / scale, 0)) for scale in (8, 32)]
    return to_bytes(128 + 40 * layers[0] / layers[0].std() + 20 * layers[1] / layers[1].std())


def noisy(pixels, level, seed=0):
    return to_bytes(pixels + np.random.default_rng(seed).normal(0, level, pixels.shape))


def blurred(pixels, sigma):
    return to_bytes(gaussian_filter(pixels.astype(float), (0, sigma, sigma, 0)))


def shifted(pixels, down, across):
    padded = np.pad(pixels, [(0, 0), (down, 0), (across, 0), (0, 0)], "reflect")
    return padded[:, : pixels.shape[1], : pixels.shape[2]]


@pytest.mark.parametrize(
    "change",
    [
        lambda pixels: pixels,
        lambda pixels: pixels[:, :, ::-1],
        lambda pixels: shifted(pixels, 1, 3),
        lambda pixels: shifted(pixels, 4, 2)[:, :, ::-1],
        lambda pixels: noisy(blurred(pixels, 0.7), 8),
        lambda pixels: to_bytes(0.7 * pixels + [50, 30, 10]),
    ],
    ids=["exact", "mirrored", "shifted", "both", "reconstructed", "faded"],
)
def test_changed_copies_are_traced_to_their_rows(change, monkeypatch):
    monkeypatch.setattr(search, "SEARCH_ROWS", 128)
    training = photos(300)
    copies = CopyDetector(training).find(change(training[::10]))
    assert copies.nearest_rows.tolist() == list(range(0, 300, 10))
    assert copies.share == 1


@pytest.mark.parametrize("count", [1, 2, 7, 40])
@pytest.mark.parametrize("shape", [(8, 8, 1), (24, 80, 3), (65, 47, 4), (16, 16, 13)])
def test_any_number_of_pictures_of_any_shape(count, shape):
    training = photos(count, shape)
    samples = np.concatenate([noisy(training[-1:], 3), photos(3, shape, seed=1)])
    copies = CopyDetector(training).find(samples)
    assert copies.is_copy.tolist() == [True, False, False, False]
    assert copies.nearest_rows[0] == count - 1
    assert copies.share == 0.25


@pytest.mark.parametrize(("count", "repeats", "noise"), [(30, 10, 0), (1, 10, 0), (30, 10, 4), (8, 100, 4), (1, 50, 4)])
def test_repeated_rows_and_near_duplicates_hide_no_copy(count, repeats, noise):
    originals = photos(count)
    detector = CopyDetector(noisy(originals.repeat(repeats, axis=0), noise))
    copies = detector.find(noisy(blurred(originals, 0.6), 8, seed=1))
    assert copies.share == 1
    assert (copies.nearest_rows // repeats).tolist() == list(range(count))
    assert detector.find(photos(20, seed=1)).share == 0


def test_new_digits_pass_even_when_smooth_and_copied_ones_do_not():
    digits = load(None, DataConfig()).images
    is_new = np.arange(len(digits)) % 16 == 0
    detector = CopyDetector(digits[~is_new])
    assert detector.find(digits[is_new]).share < MOST_COPIES / 2
    assert detector.find(blurred(digits[is_new], 0.6)).share < MOST_COPIES / 2
    assert detector.find(noisy(digits[~is_new][::50], 8)).share > 0.95


def test_icons_on_one_template_are_copies_only_if_their_own_part_is():
    icons = photos(1).repeat(160, axis=0)
    icons[:, 11:21, 11:21] = photos(160, (10, 10, 3), seed=1) // 2 + 64
    detector = CopyDetector(icons[:100])
    assert detector.find(icons[100:]).share == 0
    assert detector.find(noisy(icons[:60], 3)).share == 1


@pytest.mark.parametrize("count", [30, 100])
def test_new_digits_pass_beside_only_a_few_others(count):
    digits = load(None, DataConfig()).images
    digits = digits[np.random.default_rng(0).permutation(len(digits))]
    assert CopyDetector(digits[:count]).find(digits[-300:]).share < MOST_COPIES


def test_a_new_member_of_a_small_family_of_icons_is_no_copy():
    icons = photos(20).repeat(4, axis=0)
    icons[:, 12:20, 12:20] = photos(80, (8, 8, 3), seed=1)
    is_new = np.arange(80) % 4 == 0
    detector = CopyDetector(icons[~is_new])
    assert detector.find(icons[is_new]).share == 0
    assert detector.find(noisy(icons[~is_new], 3)).share == 1


def test_flat_pictures_and_blurry_averages_are_no_copies():
    flat = np.broadcast_to(np.arange(0, 256, 51, dtype=np.uint8)[:, None, None, None], (6, 32, 32, 3))
    training = np.concatenate([photos(30), flat])
    averages = to_bytes(training[:30].reshape(5, 6, 32, 32, 3).mean(axis=1))
    samples = np.concatenate([flat, noisy(flat, 2), averages, blurred(training[:30], 4)])
    assert CopyDetector(training).find(samples).share == 0
    assert CopyDetector(flat).find(samples).share == 0


def test_verdicts_repeat_and_leave_the_random_state_alone(tmp_path):
    np.save(tmp_path / "training.npy", photos(200))
    training = np.load(tmp_path / "training.npy", mmap_mode="r")
    samples = np.concatenate([noisy(training[:70], 10), photos(70, seed=1)])
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()[1].copy()

    first = CopyDetector(training).find(samples)
    with torch.autocast("cpu", torch.bfloat16):
        second = CopyDetector(training).find(samples)
    alone = CopyDetector(training).find(samples[-1:])

    assert np.array_equal(first.distance_ratios, second.distance_ratios)
    assert alone.distance_ratios[0] == pytest.approx(first.distance_ratios[-1], abs=1e-4)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)


def test_samples_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="must be"):
        CopyDetector(photos(2)).find(photos(2, (16, 16, 3)))
