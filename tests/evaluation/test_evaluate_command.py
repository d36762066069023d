"""What `mmdit evaluate` reports, for samples that each test chooses."""

import json
import shutil

import numpy as np
import pytest
from helpers import mmdit, randomized, tiny_model, tiny_pipeline
from PIL import Image

from mmdit_diffusers.cli import evaluate
from mmdit_diffusers.hub import card

COPIES = "Copies of training images"


def pictures(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, 8, 8, 3), dtype=np.uint8)


def write_classes(folder, images, names):
    for index, (image, name) in enumerate(zip(images, names, strict=True)):
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / name / f"{index}.png")
    return folder


def saved_pipeline(folder, class_names=("cat", "dog")):
    tiny_pipeline(in_channels=3, class_names=list(class_names)).save_pretrained(folder)
    return folder


def result_in(folder):
    [result] = json.loads((folder / "evaluation.json").read_text())
    return result


def nearly_the_same(pipe, data, rows, *_, **__):
    return data.images[rows] ^ pictures(len(rows), seed=9) % 8


def test_a_photo_with_ten_caption_rows_counts_once(tmp_path, monkeypatch):
    data = tmp_path / "data"
    data.mkdir()
    table = ["file_name,text"]
    for index, image in enumerate(pictures(20)):
        Image.fromarray(image).save(data / f"{index}.png")
        table += [f"{index}.png,caption {caption} of {index}" for caption in range(10)]
    (data / "metadata.csv").write_text("\n".join(table))
    run = saved_pipeline(tmp_path / "run", class_names=[])
    monkeypatch.setattr(evaluate, "generate_like", nearly_the_same)
    mmdit("evaluate", run, data=data, features="pixels", num_samples=200)
    result = result_in(run)
    assert result["metrics"][COPIES] == 1
    assert result["num_real"] == 20
    assert result["metrics"]["Precision (pixels-16)"] == 1


@pytest.mark.parametrize("count", [1, 15])
def test_a_small_set_gets_its_copies_counted_and_needs_no_extractor(count, tmp_path, monkeypatch, capsys):
    data = write_classes(tmp_path / "data", pictures(count), ["cat"] * count)
    run = saved_pipeline(tmp_path / "run")
    mmdit("evaluate", run, data=data, label_column="label", num_samples=16)
    assert result_in(run)["metrics"] == {COPIES: 0}
    assert f"need 16 distinct real images, and were not measured on {count}" in capsys.readouterr().out

    monkeypatch.setattr(evaluate, "generate_like", nearly_the_same)
    mmdit("evaluate", run, data=data, label_column="label", num_samples=16)
    assert result_in(run)["metrics"] == {COPIES: 1}
    assert "Warning: 100.0% of the samples are copies" in capsys.readouterr().out


@pytest.mark.parametrize(("stage", "is_current"), [("generate_like", False), ("open_pipeline", True)])
def test_figures_belong_to_the_weights_that_were_scored(stage, is_current, shapes, tmp_path, monkeypatch):
    """A run publishes new weights just after they are loaded, or after the samples are drawn."""
    names = ["left", "right"]
    run = saved_pipeline(tmp_path / "run", names)
    randomized(tiny_model(in_channels=3, class_names=names), seed=1).save_pretrained(tmp_path / "later")
    later_weights = next((tmp_path / "later").glob("*.safetensors"))
    scored = shutil.copytree(run, tmp_path / "scored")
    if is_current:
        shutil.copy(later_weights, scored / "transformer")
    flags = {"data": shapes, "features": "pixels", "num_samples": 16}
    mmdit("evaluate", scored, **flags)
    original = getattr(evaluate, stage)

    def and_publish(*args, **kwargs):
        value = original(*args, **kwargs)
        if later_weights.exists():
            later_weights.replace(run / "transformer" / later_weights.name)
        return value

    monkeypatch.setattr(evaluate, stage, and_publish)
    mmdit("evaluate", run, **flags)
    assert result_in(run) == result_in(scored)
    assert bool(card.current_results(run)) == is_current
    assert ("Frechet" in (run / "README.md").read_text()) == is_current


def test_each_class_is_reported(tmp_path, monkeypatch, capsys):
    def in_colour(labels, seed):
        return pictures(len(labels), seed) // 2 + (127 * np.eye(3, dtype=np.uint8))[labels][:, None, None]

    def draw(pipe, data, rows, *_, **__):
        labels = data.conditions[rows]
        samples = in_colour(np.array([0, 1, 1])[labels], seed=1)  # the rare class comes out as another
        samples[labels == 0] = data.images[rows[labels == 0]]
        return samples

    names = np.array(["copied", "good", "rare"])
    labels = np.arange(3).repeat([30, 30, 4])
    data = write_classes(tmp_path / "data", in_colour(labels, seed=0), names[labels])
    run = saved_pipeline(tmp_path / "run", names.tolist())
    monkeypatch.setattr(evaluate, "generate_like", draw)
    mmdit("evaluate", run, data=data, features="pixels", num_samples=128)

    reports = result_in(run)["classes"]
    distances = [report.pop("distance") for report in reports]
    assert reports == [
        {"name": "copied", "images": 30, "samples": 60, "copies": 1, "accuracy": 1},
        {"name": "good", "images": 30, "samples": 60, "copies": 0, "accuracy": 1},
        {"name": "rare", "images": 4, "samples": 8, "copies": 0, "accuracy": 0},
    ]
    assert max(map(abs, distances[:2])) < 0.1 < 1 < distances[2]
    printed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["rare", "4", "8", "0.000", f"{distances[2]:.3f}", "0.000"] in printed


def test_thousands_of_classes_are_kept_short(tmp_path, monkeypatch, capsys):
    count = 1100
    np.savez(tmp_path / "data.npz", images=pictures(count), labels=np.arange(count))
    run = saved_pipeline(tmp_path / "run", map(str, range(count)))
    monkeypatch.setattr(evaluate, "generate_like", lambda pipe, data, rows, *_, **__: pictures(len(rows), seed=rows[0]))
    mmdit("evaluate", run, data=tmp_path / "data.npz", features="pixels", feature_size=2, num_samples=count)
    printed = capsys.readouterr().out
    assert "20 of 1,100 classes" in printed
    assert len(printed.splitlines()) < 40
    assert len(result_in(run)["classes"]) == 1000
