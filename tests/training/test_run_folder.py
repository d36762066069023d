"""A run among other people's files and programs."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import draw, snapshot, train

from mmdit_diffusers import MMDiTPipeline, storage
from mmdit_diffusers.engine.run_folder import RunFolder


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_a_checkpoint_that_was_moved_and_linked_back_is_pruned_and_left_whole(shapes, tmp_path):
    run = train(tmp_path / "run", shapes, 4, checkpointing_steps=2)
    (run / "checkpoint-2").rename(tmp_path / "kept")
    (run / "checkpoint-2").symlink_to(tmp_path / "kept")
    kept = snapshot(tmp_path / "kept")
    assert checkpoints(train(run, shapes, 8, checkpointing_steps=2)) == ["checkpoint-6", "checkpoint-8"]
    assert snapshot(tmp_path / "kept") == kept


def test_a_run_knows_whether_an_older_version_began_it(stored, trained, tmp_path):
    def began_in_0_2(folder, asked="latest"):
        return RunFolder(folder, 2, print).began_in_0_2(str(asked))

    assert began_in_0_2(stored[1] / "run") and began_in_0_2(tmp_path, stored[2] / "run" / "checkpoint-305")
    assert not (began_in_0_2(trained) or began_in_0_2(tmp_path))


def no_links(*_):
    raise PermissionError(1, "Operation not permitted")


@pytest.mark.parametrize("has_links", [True, False])
def test_frozen_parts_are_stored_once_and_travel_with_a_checkpoint(
    has_links, captioned, t5, vae, tmp_path, monkeypatch
):
    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", no_links)
    flags = {"text_encoder": t5, "vae": vae, "checkpointing_steps": 1}
    run = train(tmp_path / "run", captioned, 2, **flags)
    for component, copies in [("text_encoder", 1), ("vae", 1), ("transformer", 3)]:
        files = list(run.glob(f"**/{component}/*.safetensors"))
        assert len(files) == 3 and len({file.stat().st_ino for file in files}) == (copies if has_links else 3)
    expected = draw(MMDiTPipeline.from_pretrained(run), "left", num_inference_steps=1)
    elsewhere = shutil.copytree(run / "checkpoint-2", tmp_path / "elsewhere")

    # Damage to the one copy loses no training, and the next checkpoint mends it.
    (run / "checkpoint-2" / "vae" / "diffusion_pytorch_model.safetensors").write_bytes(b"damaged")
    if has_links:
        MMDiTPipeline.from_pretrained(train(run, captioned, 3, **flags))
        assert checkpoints(run) == ["checkpoint-2", "checkpoint-3"]
    shutil.rmtree(run)
    assert torch.equal(draw(MMDiTPipeline.from_pretrained(elsewhere), "left", num_inference_steps=1), expected)


def hold(monkeypatch, is_held):
    """As Windows does while another program has a file open."""
    replace = Path.replace

    def refusing(source, target):
        if is_held(source, Path(target)):
            raise PermissionError(13, "The file is being used by another process", str(source))
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refusing)
    monkeypatch.setattr(storage, "RETRY_SECONDS", (0, 0))


def test_a_rename_that_is_refused_for_a_moment_is_tried_again(shapes, tmp_path, monkeypatch):
    tried = set()
    hold(monkeypatch, lambda source, target: target not in tried and not tried.add(target))
    assert checkpoints(train(tmp_path, shapes, 2)) == ["checkpoint-2"]
    assert tmp_path / "checkpoint-2" in tried and (tmp_path / "model_index.json").exists()


def test_pruning_never_ends_a_run(shapes, tmp_path, monkeypatch, capsys):
    hold(monkeypatch, lambda source, target: source.name == "checkpoint-2")
    train(tmp_path, shapes, 6, checkpointing_steps=2, checkpoints_total_limit=1)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-6"] and "Could not delete" in capsys.readouterr().out


def test_a_viewer_that_holds_the_samples_does_not_end_a_run(shapes, tmp_path, monkeypatch, capsys):
    hold(monkeypatch, lambda source, target: target == tmp_path / "samples.png")
    train(tmp_path, shapes, 4, checkpointing_steps=2, previews=True)
    assert checkpoints(tmp_path) == ["checkpoint-2", "checkpoint-4"] and "samples.png" in capsys.readouterr().out
    assert "| Steps | 4 |" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("record", [{"format_version": 1}, {"format_version": 1, "published_step": 3}, [], "text"])
def test_another_programs_run_json_is_a_message(record, shapes, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(SystemExit, match="not of a run of ours"):
        train(tmp_path, shapes)


def test_after_adding_photos_the_message_shows_the_way_on(shapes, trained, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    shutil.copy(data / "right" / "0.png", data / "right" / "new.png")
    with pytest.raises(SystemExit, match=f"--pretrained_model_name_or_path {trained}"):
        train(trained, data, 500, train_batch_size=16)
