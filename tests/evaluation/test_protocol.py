"""The standard protocol, and every kind of picture and condition, in `mmdit evaluate`."""

import json
import math

import numpy as np
import pytest
import tifffile
import torch
from helpers import mmdit, tiny_pipeline
from PIL import Image

from mmdit_diffusers import generators
from mmdit_diffusers.cli import evaluate
from mmdit_diffusers.evaluation import reporting
from mmdit_diffusers.evaluation.features import Extractor, load_extractor
from mmdit_diffusers.evaluation.measuring import PSNR_METRIC
from mmdit_diffusers.evaluation.statistics import Statistics

CPU = torch.device("cpu")
QUICK = {"features": "pixels", "feature_size": 2, "num_samples": 20, "batch_size": 8, "mixed_precision": "no"}
FRECHET = "Frechet distance (pixels-2)"
COPIES = "Copies of training images"
BANDS = {"dtype": "uint16", "black": [0] * 5, "white": [4095] * 5}


def results(folder):
    return json.loads((folder / "evaluation.json").read_text())


def saved(folder, pixels=None, **config):
    pipe = tiny_pipeline(**{"class_names": ["right", "left"]} | config)
    pipe.register_to_config(pixels=pixels)
    pipe.save_pretrained(folder)
    return folder


def random_pixels(channels, white=255, count=20):
    return np.random.default_rng(channels).integers(0, white + 1, (count, 8, 8, channels), np.min_scalar_type(white))


def test_statistics_in_batches_are_those_of_the_whole():
    features = torch.randn(100, 5, generator=torch.Generator().manual_seed(0)) + 100
    statistics = Statistics.of_batches(features.split(7))
    assert np.allclose(statistics.mean, features.double().mean(0))
    assert np.allclose(statistics.covariance, np.cov(features.double().T), atol=1e-9)


def test_the_whole_set_and_its_saved_statistics_give_the_same_distance(shapes, tmp_path, monkeypatch, capsys):
    run = saved(tmp_path / "run")
    files = {"save_samples": tmp_path / "samples.npz", "save_reference": tmp_path / "real.npz"}
    monkeypatch.setattr(reporting, "SHORTEST_FORECAST", 0)
    mmdit("evaluate", run, "--standard", data=shapes, **files, **QUICK)
    assert capsys.readouterr().out.count("This will take about") == 1
    [whole] = results(run)
    assert (whole["num_samples"], whole["num_real"]) == (20, 40)

    # Another evaluator gets the same figure from the two files, and the labels are the model's ids.
    extractor = load_extractor("pixels", CPU, 2)
    real = extractor.features(np.stack([Image.open(path) for path in shapes.glob("*/*.png")]))
    reference = np.load(tmp_path / "real.npz")
    assert np.allclose(reference["mu"], real.mean(0)) and np.allclose(reference["sigma"], np.cov(real.T))
    batch = np.load(tmp_path / "samples.npz")
    distance = Statistics.of(extractor.features(batch["arr_0"])).frechet_distance(Statistics.of(real))
    assert distance == pytest.approx(whole["metrics"][FRECHET], rel=1e-3)
    drawn = tiny_pipeline(class_names=["right", "left"])(
        class_labels=batch["arr_1"], generator=generators(0, range(20))
    )
    assert np.abs(np.stack(drawn.images).astype(int) - batch["arr_0"]).max() <= 1

    mmdit("evaluate", run, data=shapes, reference=tmp_path / "real.npz", **QUICK)
    mmdit("evaluate", run, reference=tmp_path / "real.npz", save_samples=tmp_path / "alone.npz", **QUICK)
    _, both, alone = results(run)
    assert both["metrics"] == whole["metrics"]
    assert list(alone["metrics"]) == [FRECHET] and alone["num_real"] is None
    assert np.load(tmp_path / "alone.npz")["arr_1"].tolist() == [0, 1] * 10
    assert "statistics" in (run / "README.md").read_text()


@pytest.mark.parametrize(
    ("arrays", "flags", "message"),
    [
        ({"mu": np.zeros(12), "sigma": np.eye(12)}, {}, "is of the features inception, not pixels-2"),
        ({"arr_0": np.zeros(3)}, {}, "no npz file with the arrays mu and sigma"),
        ({"mu": np.zeros(3), "sigma": np.eye(3), "features": "pixels-2"}, {}, "has 3 features, not 12"),
        ({"mu": np.zeros(12), "sigma": np.eye(3), "features": "pixels-2"}, {}, "sigma shaped"),
        ({}, {"save_samples": "real.npz"}, "must be a new file"),
    ],
)
def test_a_reference_that_does_not_fit_is_refused_at_once(arrays, flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("real.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        mmdit("evaluate", saved(tmp_path / "run"), reference="real.npz", **QUICK | flags | {"num_samples": 100_000})


@pytest.mark.parametrize("channels", [2, 4, 5, 40])
def test_a_network_sees_every_band(channels):
    extractor = Extractor("probe", CPU, lambda rgb: rgb.mean((2, 3)) * torch.ones(3), torch.nn.Identity())
    one_band_each = np.eye(channels, dtype=np.int16)[:, None, None] * np.int16(1000)
    assert extractor.features(one_band_each).any(dim=1).all()


@pytest.mark.parametrize("network", [None, torch.nn.Identity()])
def test_a_colour_that_cannot_be_seen_changes_no_feature(network):
    extractor = Extractor("probe", CPU, lambda images: images.flatten(1), network, alpha=True)
    pixels = np.array([[0, 0, 0, 0], [255, 9, 0, 0], [0, 0, 0, 255], [255, 255, 255, 255]], np.uint8)
    clear, also_clear, black, white = extractor.features(pixels[:, None, None])
    assert torch.equal(clear, also_clear) and not torch.equal(clear, black) and not torch.equal(clear, white)


@pytest.mark.parametrize("kind", ["transparent", "bands"])
def test_transparent_and_deep_models(kind, tmp_path, monkeypatch, capsys):
    images = random_pixels(4) if kind == "transparent" else random_pixels(5, 1000)
    for index, image in enumerate(images):
        path = tmp_path / "data" / ("left", "right")[index % 2] / str(index)
        path.parent.mkdir(parents=True, exist_ok=True)
        if kind == "transparent":
            Image.fromarray(image).save(path.with_suffix(".png"))
        else:
            tifffile.imwrite(path.with_suffix(".tiff"), image, photometric="minisblack", planarconfig="contig")
    run = saved(tmp_path / "run", {"alpha": True} if kind == "transparent" else BANDS, in_channels=images.shape[3])
    mmdit("evaluate", run, data=tmp_path / "data", save_reference=tmp_path / "real.npz", **QUICK)
    assert results(run)[0]["metrics"][COPIES] == 0
    if kind == "bands":  # in the pipeline's scale, which is not the one that this data would get by itself
        assert np.load(tmp_path / "real.npz")["mu"].mean() == pytest.approx(images.mean() / 4095, rel=0.05)
    mmdit("classify", run, next((tmp_path / "data" / "left").iterdir()), trials=2)
    mmdit("classify", run, data=tmp_path / "data", trials=2)
    assert "of 20 images" in capsys.readouterr().out

    monkeypatch.setattr(evaluate, "generate_like", lambda pipe, data, rows, *_, **__: data.images[rows])
    mmdit("evaluate", run, data=tmp_path / "data", **QUICK)
    metrics = results(run)[0]["metrics"]
    assert metrics[COPIES] == 1 and metrics[FRECHET] == pytest.approx(0, abs=1e-4)


def test_a_paired_model_is_scored_by_its_partners_and_not_for_copies(tmp_path, monkeypatch):
    data = tmp_path / "data"
    (data / "outlines").mkdir(parents=True)
    table = ["file_name,outline,dose"]
    for index, (image, outline) in enumerate(zip(random_pixels(3, 200), random_pixels(1), strict=True)):
        Image.fromarray(image).save(data / f"{index}.png")
        Image.fromarray(outline[..., 0]).save(data / "outlines" / f"of-{index}.png")
        table.append(f"{index}.png,outlines/of-{index}.png,{index / 3}")
    (data / "metadata.csv").write_text("\n".join(table))
    attributes = [{"name": "dose", "kind": "number", "features": 2, "knots": [0.0, 7.0]}]
    control = {"mean": [0.0], "std": [1.0], "factor": 1}
    run = saved(tmp_path / "run", class_names=None, attributes=attributes, control=control)
    with pytest.raises(SystemExit, match="--conditioning_image_column"):
        mmdit("evaluate", run, data=data, **QUICK)
    mmdit("evaluate", run, data=data, conditioning_image_column="outline", **QUICK)
    assert results(run)[0]["metrics"][PSNR_METRIC] < 15

    monkeypatch.setattr(evaluate, "generate_like", lambda pipe, data, rows, *_, **__: data.images[rows] + 2)
    mmdit("evaluate", run, data=data, conditioning_image_column="outline", **QUICK)
    metrics = results(run)[0]["metrics"]
    assert COPIES not in metrics and metrics[PSNR_METRIC] == pytest.approx(20 * math.log10(255 / 2), abs=0.01)
