"""A run that lives on the Hub."""

import json
import shutil
import signal

import pytest
from helpers import assert_same_state, exit_codes, snapshot, start, train, train_words, wait_for
from hub_server import Repository

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.config.hub import HubConfig
from mmdit_diffusers.engine.monitor import Monitor
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.hub import backups


def stored_names(repository):
    return {name.partition("/")[0] for name in repository.files}


def die_once_step_4_is_on_the_hub():
    offer = backups.Backups.offer

    def offer_and_die(self, checkpoint):
        offer(self, checkpoint)
        self.under_way.result(60)
        if checkpoint.name == "checkpoint-8":
            signal.raise_signal(signal.SIGKILL)

    backups.Backups.offer = offer_and_die


def test_a_run_killed_with_its_folder_deleted_ends_bit_for_bit(shapes, tmp_path, hub, repo, capsys):
    run, log = tmp_path / "run", tmp_path / "log"
    flags = {"steps": 10, "hub_checkpoints": True, "hub_model_id": repo, "push_to_hub": True, "hub_public": True}
    words = train_words(run, shapes, **flags, checkpointing_steps=4)
    assert exit_codes(start(["train", *words], log, die_once_step_4_is_on_the_hub)) == [-signal.SIGKILL], (
        log.read_text()
    )
    shutil.rmtree(run)
    train(run, shapes, **flags)
    assert "at step 4" in capsys.readouterr().out
    assert_same_state(run, train(tmp_path / "unbroken", shapes, 10))
    kept = hub.repos[f"{repo}-checkpoints"]
    assert kept.private and not hub.repos[repo].private and stored_names(kept) == {"checkpoint-10"}
    assert not any("state" in name for name in hub.repos[repo].files)

    shutil.rmtree(run)
    MMDiTPipeline.from_pretrained(train(run, shapes, **flags))
    assert "already finished, at step 10" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"(?s)--seed: 0 then, 1 now.*another --hub_model_id"):
        train(tmp_path / "other", shapes, **flags, seed=1)
    with pytest.raises(SystemExit, match="holds another run than"):
        train(tmp_path / "unbroken", shapes, **flags)
    kept.files["checkpoint-10/training_state.safetensors"] += b"damage"
    with pytest.raises(SystemExit, match="on the Hub is damaged"):
        train(tmp_path / "other", shapes, **flags)
    assert not any((tmp_path / "other").glob("*checkpoint*"))


def test_a_stopped_run_is_kept_and_overtakes_an_older_folder(shapes, tmp_path, hub, repo, monkeypatch, capsys):
    flags = {"hub_checkpoints": True, "hub_model_id": repo}
    older = shutil.copytree(train(tmp_path / "run", shapes, 1, **flags), tmp_path / "older")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(Monitor, "advance", lambda monitor: signal.raise_signal(signal.SIGTERM))
        train(tmp_path / "run", shapes, 100, **flags)
    train(older, shapes, 3, **flags)
    assert "already finished, at step 3" in capsys.readouterr().out and repo not in hub.repos


def fake_checkpoint(folder, step, run="a"):
    checkpoint = folder / f"checkpoint-{step}"
    (checkpoint / "vae").mkdir(parents=True)
    (checkpoint / "state.json").write_text(json.dumps({"run": {"id": run}, "progress": {"step": step}}))
    (checkpoint / "training_state.safetensors").write_bytes(bytes([step]) * 1000)
    (checkpoint / "vae" / "model.safetensors").write_bytes(b"frozen" * 100)
    return checkpoint


@pytest.fixture
def said():
    return []


@pytest.fixture
def keeper(tmp_path, repo, said):
    return backups.Backups(HubConfig(hub_checkpoints=True, hub_model_id=repo), tmp_path, said.append)


def test_storage_stays_bounded_and_a_failed_upload_loses_nothing(keeper, said, tmp_path, hub, repo, monkeypatch):
    monkeypatch.setattr(backups, "LEAST_GAP_SECONDS", 0)
    keeper.prepare()
    kept = hub.repos[f"{repo}-checkpoints"]
    kept.quota = 2 * 1600
    for step in range(1, 7):
        hub.faults["/commit/"] = [500] * 4 if step == 3 else []
        hub.faults["super-squash"] = [500] * 4 if step == 5 else []
        keeper.offer(fake_checkpoint(tmp_path, step))
        wait_for(keeper.under_way.done)
        assert stored_names(kept) == {f"checkpoint-{2 if step == 3 else step}"}
        kept.quota += 1000 * (step == 5)
    assert len(said) == 2 and all("training goes on" in line for line in said)
    assert len(kept.commits) == 1 and kept.used == 1600
    assert {tmp_path / name: data for name, data in kept.files.items()} == snapshot(tmp_path / "checkpoint-6")
    with pytest.raises(UserError, match="now holds another run"):
        keeper.finish(fake_checkpoint(tmp_path, 7, run="b"))
    kept.private = False
    with pytest.raises(UserError, match="only ever kept in private"):
        keeper.finish(fake_checkpoint(tmp_path, 8))
    assert stored_names(kept) == {"checkpoint-6"}


@pytest.mark.parametrize(
    ("private", "name", "message"),
    [
        (False, "README.md", "is public"),
        (True, "model.safetensors", "other things"),
        (True, "checkpoint-500/optimizer.pt", "other things"),
        (True, "checkpoint-500/state.json", "other things"),
    ],
)
def test_a_repo_that_is_public_or_in_other_use_is_refused(private, name, message, keeper, hub, repo):
    hub.repos[f"{repo}-checkpoints"] = theirs = Repository(private)
    theirs.commit({name: b"[]"})
    with pytest.raises(UserError, match=message):
        keeper.prepare()
    assert len(theirs.commits) == 2
