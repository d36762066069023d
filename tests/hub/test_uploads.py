"""A run's pushes. Checkpoints are saved pipelines here, so that a long run takes no time."""

import json
import shutil
import threading
import uuid

import pytest
from helpers import mmdit, train
from hub_server import FULL, Repository
from huggingface_hub import ModelCard
from saved import WEIGHTS, change_record, measured, save

from mmdit_diffusers.config.hub import HubConfig
from mmdit_diffusers.hub import uploads


class Run:
    def __init__(self, folder, repo, run_id, **flags):
        self.folder, self.said = folder, []
        self.record = {"run": run_id} if run_id else {}
        config = HubConfig(push_to_hub=True, hub_model_id=repo, **flags)
        self.uploads = uploads.Uploads(config, folder, self.said.append)
        self.uploads.prepare(run_id)

    def checkpoint(self, step, **training):
        self.uploads.offer(save(self.folder / f"checkpoint-{step}", step, step, **self.record | training))
        if self.uploads.under_way:
            self.uploads.under_way.result(60)

    def finish(self, step, **training):
        save(self.folder, step, step, **self.record | training)
        self.uploads.finish()


def steps_in_history(repository):
    indexes = [json.loads(files["model_index.json"]) for files in repository.commits.values() if files]
    return [dict(index["training"]["facts"])["Steps"] for index in indexes]


def test_pushes_thin_out_also_across_a_restart(tmp_path, hub, repo, monkeypatch):
    run = Run(tmp_path, repo, "a")
    for step in range(100, 900, 100):
        run.checkpoint(step)
    run = Run(tmp_path, repo, "a")
    run.checkpoint(900)
    monkeypatch.setattr(uploads, "LONGEST_GAP_SECONDS", 0)
    run.checkpoint(1000)
    run.finish(1100)
    assert steps_in_history(hub.repos[repo]) == ["100", "200", "300", "500", "800", "1,000", "1,100"]
    assert run.said == [f"Pushed: {hub.url}/{repo}/commit/{hub.repos[repo].head}"]


@pytest.mark.parametrize("stalled", ["/blobs/", "/commit/"])
def test_the_last_push_has_a_time_limit(stalled, tmp_path, hub, repo, monkeypatch):
    monkeypatch.setattr(uploads, "LAST_PUSH_SECONDS", 0.2)
    run, over = Run(tmp_path, repo, "a"), threading.Event()
    before = set(threading.enumerate())
    hub.faults[stalled] = [over.is_set]
    try:
        with pytest.raises(ValueError, match=r"did not end within.*\n.*To finish the push, run: mmdit push"):
            run.finish(5)
        assert all(thread.daemon for thread in set(threading.enumerate()) - before)
    finally:
        over.set()


def test_checkpoints_that_copy_stay_out_of_a_public_repo_and_its_history(tmp_path, hub, repo):
    run = Run(tmp_path, repo, "a", hub_public=True)
    for step, share in ((1, 0.0), (2, 0.5), (4, None), (8, 0.9)):
        run.checkpoint(step, copies=measured(share))
    with pytest.raises(ValueError, match=r"90\.0%.*--allow_copies.*\nThe model is saved"):
        run.finish(9, copies=measured(0.9))
    assert steps_in_history(hub.repos[repo]) == ["1"]
    [note] = run.said
    assert note.startswith("checkpoint-2 was not pushed")
    Run(tmp_path, repo, "a", hub_public=True, allow_copies=True).uploads.finish()
    assert steps_in_history(hub.repos[repo]) == ["1", "9"]


def test_the_same_command_on_a_new_disk_stops_before_its_first_step(shapes, tmp_path, hub, repo):
    train(tmp_path / "run", shapes, 3, push_to_hub=True, hub_model_id=repo)
    train(tmp_path / "run", shapes, 5, push_to_hub=True, hub_model_id=repo)
    head = hub.repos[repo].head
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(SystemExit, match=r"not this run's.*--hub_model_id.*mmdit push"):
        train(tmp_path / "run", shapes, 5, push_to_hub=True, hub_model_id=repo)
    assert hub.repos[repo].head == head and not any(tmp_path.glob("run/checkpoint-*"))


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "model_index.json"])
def test_a_model_of_another_library_is_not_replaced(file, tmp_path, hub, repo):
    hub.repos[repo] = Repository(private=True)
    hub.repos[repo].commit({file: b"{}"})
    with pytest.raises(ValueError, match="not this run's"):
        Run(tmp_path, repo, "a")


def test_a_model_that_arrives_during_the_run_is_not_replaced(tmp_path, hub, repo):
    run = Run(tmp_path / "run", repo, "a")
    run.checkpoint(1)
    mmdit("push", save(tmp_path / "other", 77, run="b"), repo)
    run.checkpoint(2)
    with pytest.raises(ValueError, match="not this run's"):
        run.finish(3)
    assert steps_in_history(hub.repos[repo]) == ["1", "77"] and "not this run's" in run.said[0]


def test_nor_one_that_arrives_during_an_upload(tmp_path, hub, repo):
    run = Run(tmp_path / "run", repo, "a")
    theirs = {"model_index.json": (save(tmp_path / "other", 77, run="b") / "model_index.json").read_bytes()}
    hub.faults["/commit/"] = [lambda: hub.repos[repo].commit(theirs)]
    with pytest.raises(ValueError, match="not this run's"):
        run.finish(3)
    assert steps_in_history(hub.repos[repo]) == ["77"]


@pytest.mark.parametrize("run_id", [None, "given on resuming"])
def test_a_run_of_an_earlier_version_carries_on_in_its_own_repo_only(run_id, tmp_path, hub, repo):
    mmdit("push", save(tmp_path / "run", 150), repo)
    for stranger in (save(tmp_path / "shorter", 20), save(tmp_path / "newer", 200, run=uuid.uuid4().hex)):
        with pytest.raises(ValueError, match="not this run's"):
            Run(stranger, repo, run_id)
    run = Run(save(tmp_path / "run", 160), repo, run_id)
    run.checkpoint(300)
    run.finish(400)
    assert steps_in_history(hub.repos[repo]) == ["150", "300", "400"]


def test_a_stored_run_pushes_on_after_it_has_been_resumed_without_pushing(stored, tmp_path, hub, repo):
    run = shutil.copytree(stored[2] / "run", tmp_path / "run")
    mmdit("push", run / "checkpoint-305", repo)
    train(run, stored[2] / "data.npz", 306)
    train(run, stored[2] / "data.npz", 307, push_to_hub=True, hub_model_id=repo)
    assert steps_in_history(hub.repos[repo]) == ["305", "307"]


@pytest.mark.parametrize(("wrong", "message"), [("Apache 2.0", "no Hub identifier"), ("apache2", "must be one of")])
def test_the_licence_is_checked_before_the_first_step(wrong, message, shapes, tmp_path, hub, repo):
    with pytest.raises(SystemExit, match=f"--license.*{message}"):
        train(tmp_path, shapes, push_to_hub=True, hub_model_id=repo, license=wrong)
    assert not any(tmp_path.glob("checkpoint-*")) and repo not in hub.repos


def test_the_licence_of_a_finished_run_can_be_corrected(shapes, tmp_path, hub, repo):
    def licences():
        cards = (hub.repos[repo].files["README.md"].decode(), (tmp_path / "README.md").read_text())
        return {ModelCard(card).data.license for card in cards}

    change_record(train(tmp_path, shapes, 2), license="Apache 2.0")
    with pytest.raises(SystemExit, match="must be one of"):
        mmdit("push", tmp_path, repo)
    train(tmp_path, shapes, 2, push_to_hub=True, hub_model_id=repo, license="apache-2.0")
    assert licences() == {"apache-2.0"}
    train(tmp_path, shapes, 2, push_to_hub=True, hub_model_id=repo)
    assert licences() == {"apache-2.0"}
    mmdit("push", tmp_path, repo, license="mit")
    assert licences() == {"mit"}


def test_a_full_quota_is_named(tmp_path, hub, repo):
    mmdit("push", save(tmp_path / "first"), repo)
    hub.repos[repo].quota = 1.5 * len(hub.repos[repo].files[WEIGHTS])
    with pytest.raises(SystemExit, match=FULL) as failure:
        mmdit("push", save(tmp_path / "second", shift=1), repo)
    assert "log in" not in str(failure.value).lower()
