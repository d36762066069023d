"""A run among other people's files and programs."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import snapshot, train

from mmdit_diffusers import storage


def checkpoints(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def test_a_checkpoint_that_was_moved_and_linked_back_is_pruned_and_left_whole(shapes, tmp_path):
    run = train(tmp_path / "run", shapes, 4, checkpointing_steps=2)
    (run / "checkpoint-2").rename(tmp_path / "kept")
    (run / "checkpoint-2").symlink_to(tmp_path / "kept")
    kept = snapshot(tmp_path / "kept")
    assert checkpoints(train(run, shapes, 8, checkpointing_steps=2)) == ["checkpoint-6", "checkpoint-8"]
    assert snapshot(tmp_path / "kept") == kept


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
