"""The trainer's own check for copies, on a model that really has memorised its data."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_state, draw, final_state, mmdit, train
from PIL import Image
from safetensors.torch import load_file

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.engine import loop
from mmdit_diffusers.engine.copy_check import CopyCheck
from mmdit_diffusers.engine.signals import StopRequest
from mmdit_diffusers.engine.watch import Watch
from mmdit_diffusers.pipeline_mmdit import copies_too_much
from mmdit_diffusers.recipe import sizing
from mmdit_diffusers.tasks.generation import GenerationTask

QUICK = {"train_batch_size": 16, "patch_size": 4, "previews": True, "augment": 0}


def record(folder):
    return json.loads((folder / "model_index.json").read_text())["training"]


def tiles(path):
    """(N, 8, 8, 3), from a grid that enlarged them seven times."""
    sheet = np.asarray(Image.open(path), float)
    corners = [(top, left) for top in range(2, len(sheet), 58) for left in range(2, sheet.shape[1], 58)]
    return np.stack([sheet[top : top + 56 : 7, left : left + 56 : 7] for top, left in corners])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(3):
        blobs = Image.fromarray(rng.integers(0, 256, (4, 4, 3), dtype=np.uint8))
        blobs.resize((8, 8), Image.Resampling.BICUBIC).save(folder / f"{index}.png")
    return folder


@pytest.fixture(scope="module")
def memorised(photos, tmp_path_factory):
    return train(tmp_path_factory.mktemp("memorised"), photos, 120, **QUICK, allow_copies=True)


def test_the_share_is_stored_and_stated(memorised, photos, capsys):
    share = record(memorised)["copies"]["share"]
    assert share > 0.5 and record(memorised / "checkpoint-120")["copies"]["share"] == share
    assert f"Copies of training images: {share:.1%} of 64 samples" in (memorised / "README.md").read_text()
    train(memorised, photos, 120, **QUICK)
    assert f"Copies of training images: {share:.1%} of 64 samples.\nThat is over 2%" in capsys.readouterr().out


def test_a_sound_model_passes(trained):
    assert record(trained)["copies"]["share"] == 0


def test_copies_stay_out_of_the_cards_picture_but_not_of_the_users_own_preview(memorised, photos):
    originals = np.stack([np.asarray(Image.open(path), float) for path in photos.iterdir()])

    def errors(path):
        return np.abs(tiles(path)[:, None] - originals).mean((2, 3, 4)).min(1)

    assert np.median(errors(memorised / "previews" / "step-120.png")) < 15
    assert errors(memorised / "samples.png").min() > 25


def test_training_does_not_publish_it_and_keeps_it(memorised, photos, tmp_path, hub):
    run = shutil.copytree(memorised, tmp_path / "run")
    flags = QUICK | {"push_to_hub": True, "hub_model_id": "me/memorised", "hub_public": True, "checkpointing_steps": 2}
    with pytest.raises(SystemExit, match=r"copies of its training images(.|\n)*The model is saved"):
        train(run, photos, 120, **flags)
    with pytest.raises(SystemExit, match="copies of its training images"):
        train(run, photos, 124, **flags)  # nor the checkpoint on the way
    assert not any(hub.repos["me/memorised"].commits.values())
    assert draw(MMDiTPipeline.from_pretrained(run)).isfinite().all()
    train(run, photos, 124, allow_copies=True, **flags)
    assert "model_index.json" in hub.repos["me/memorised"].files


def test_fine_tuning_on_other_data_does_not_clear_it(memorised, shapes, tmp_path):
    train(tmp_path, shapes, 2, pretrained_model_name_or_path=memorised, rank=2)
    assert record(tmp_path)["copies"] == record(memorised)["copies"]


def test_a_model_saved_in_a_hurry_counts_as_unchecked(shapes, tmp_path, hub, monkeypatch):
    run_loop = loop.run_loop
    monkeypatch.setattr("mmdit_diffusers.api.run_loop", lambda *args: run_loop(*args[:-1], StopRequest(15)))
    with pytest.raises(SystemExit):
        train(tmp_path, shapes)
    with pytest.raises(SystemExit, match="without a check for copies"):
        mmdit("push", tmp_path, "me/hurried", hub_public=True)


def test_a_model_that_cannot_draw_is_still_saved_as_unchecked(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(GenerationTask, "images_like", lambda *_, **__: torch.empty(2**58, dtype=torch.uint8))
    assert record(train(tmp_path, shapes, previews=True))["copies"]["share"] is None


@pytest.mark.parametrize("prompts", [None, ["the top"]])
def test_no_training_caption_is_saved(prompts, captioned, t5, tmp_path):
    train(tmp_path, captioned, 2, text_encoder=t5, previews=True, validation_prompts=prompts)
    texts = [path.read_text() for path in tmp_path.rglob("*") if path.suffix in (".json", ".md")]
    assert not any("bright left" in text or "bright right" in text for text in texts)
    assert ("the top" in (tmp_path / "README.md").read_text()) == bool(prompts)


WATCHED = QUICK | {"previews": False, "learning_rate": 0.003, "checkpointing_steps": 30, "checkpoints_total_limit": 9}


def progress(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())["progress"]


@pytest.fixture(scope="module")
def stopped(photos, tmp_path_factory):
    """A run that ended itself, and its last step."""
    run = train(tmp_path_factory.mktemp("stopped"), photos, 300, **WATCHED)
    return run, json.loads((run / "run.json").read_text())["published_step"]


def test_a_run_stops_when_it_begins_to_copy_and_keeps_the_model_from_before(stopped):
    run, last = stopped
    assert 30 <= progress(run / f"checkpoint-{last}")["kept_step"] < last < 300
    assert not copies_too_much(record(run)["copies"]["share"]) and "before it began" in (run / "README.md").read_text()
    state = final_state(run)
    for component, kind in [("transformer", "average"), ("guide", "guide")]:
        weights = load_file(run / component / "diffusion_pytorch_model.safetensors")
        assert all(torch.equal(value, state[f"kept/{kind}/{name}"]) for name, value in weights.items())
    assert not torch.equal(state["kept/average/output.weight"], state["average/output.weight"])


def test_it_resumes_to_the_same_end_and_stays_there_until_copies_are_allowed(stopped, photos, tmp_path, capsys):
    whole, last = stopped
    run = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(run / f"checkpoint-{last}")
    assert_same_state(whole, train(run, photos, 300, **WATCHED))
    assert "It began to copy" in capsys.readouterr().out
    train(run, photos, 600, **WATCHED)
    assert f"already finished, at step {last}. It began to copy" in capsys.readouterr().out
    train(run, photos, last + 2, **WATCHED, allow_copies=True)
    published = load_file(run / "transformer" / "diffusion_pytorch_model.safetensors")
    assert torch.equal(published["output.weight"], final_state(run)["average/output.weight"])


def test_a_model_that_is_not_finite_is_not_kept_as_one_that_passed(photos, tmp_path, monkeypatch, capsys):
    def overflow(*_, **__):
        raise FloatingPointError("The images are not finite.")

    monkeypatch.setattr(GenerationTask, "images_like", overflow)
    train(tmp_path, photos, 30, **WATCHED)
    assert "No check for copies at step 30" in capsys.readouterr().err
    assert not progress(tmp_path / "checkpoint-30")["kept_step"]
    assert not any(name.startswith("kept/") for name in final_state(tmp_path))


def test_a_budget_past_the_most_passes_gives_the_same_model(shapes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sizing, "MOST_PASSES", 1)
    monkeypatch.setattr(sizing, "LEAST_STEPS", 1)
    assert_same_state(train(tmp_path / "enough", shapes, 10), train(tmp_path / "more", shapes, 10**6))
    assert "would only teach it to copy" in capsys.readouterr().out
    assert final_state(train(tmp_path / "more", shapes, 12, allow_copies=True))["taken"] == 12


@pytest.mark.parametrize(("twins", "share"), [(False, 0), (True, 1)])
def test_pictures_with_twins_excuse_copies_and_repeated_rows_do_not(twins, share):
    pictures = np.random.default_rng(0).integers(0, 250, (20, 16, 16, 3), dtype=np.uint8)
    images = np.concatenate([pictures + (step if twins else 0) for step in range(4)])
    check = CopyCheck(None, SimpleNamespace(thumbnails=images, has_alpha=False), torch.device("cpu"))
    assert Watch(None, check).natural_share == share
