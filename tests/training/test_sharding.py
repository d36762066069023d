"""Sharded runs, in real processes over gloo."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from clusters import QUICK, assert_same_stored, stored_state, train_together
from helpers import draw, tiny_model
from safetensors.torch import load_file

import mmdit_diffusers
from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.source import BatchSource
from mmdit_diffusers.engine import gathering, muon, state_files
from mmdit_diffusers.engine.runtime import processes_of_machine
from mmdit_diffusers.engine.sharding import state_bytes, wants_sharding
from mmdit_diffusers.engine.watch import Verdict, Watch
from mmdit_diffusers.recipe import defaults
from mmdit_diffusers.recipe.schema import Whitening

WEIGHTS = "diffusion_pytorch_model.safetensors"


def train(**flags):
    return mmdit_diffusers.train(**QUICK | flags).output_dir


def like_a_large_model(patch=None):
    """Many files and rounds, work that is worth sharing, whitening that has set in, and data that has a state."""
    patch = patch or pytest.MonkeyPatch()
    patch.setattr(muon, "WORTH_SHARING", {"cpu": 0})
    patch.setattr(muon, "ROUND_VALUES", 1)
    patch.setattr(gathering, "FILE_BYTES", 500_000)
    patch.setattr(gathering, "has_room", lambda *_: False)
    patch.setattr(state_files, "FILE_BYTES", 1_000_000)
    patch.setattr(defaults, "WHITENING", Whitening(0.9, 0.3, 1, 1024, 3, 3, 600))
    patch.setattr(BatchSource, "state_dict", lambda source: {"first": source.share.start})
    patch.setattr(BatchSource, "load_state_dict", lambda _, states: print(f"At {[at['first'] for at in states]}"))


def test_two_sharded_ranks_match_one_process(shapes, captioned, t5, trained, with_layouts, tmp_path, monkeypatch):
    new_class = shutil.copytree(shapes, tmp_path / "data")
    (new_class / "right").rename(new_class / "other")
    kinds = {
        "classes": {"train_data_dir": shapes, "augment": 0.5, "validation_steps": 6, "previews": True},
        "text": {"train_data_dir": captioned, "text_encoder": t5, "model_config": with_layouts},
        "lora": {"train_data_dir": new_class, "pretrained_model_name_or_path": trained, "rank": 1},
    }
    runs = [
        flags | {"output_dir": tmp_path / name, "train_batch_size": 4, "shard": True} for name, flags in kinds.items()
    ]
    said = train_together(runs, 2, tmp_path / "log", prepare=like_a_large_model)
    assert said.count("sharded over 2") == 3 and "Warning" not in said and said.count("held_out_loss") == 1

    like_a_large_model(monkeypatch)
    for name, flags in kinds.items():
        two, one = tmp_path / name, train(**flags, output_dir=tmp_path / f"{name}-alone", train_batch_size=8)
        assert_same_stored(one, two, 1e-4)
        pipes = [MMDiTPipeline.from_pretrained(folder) for folder in (one, two)]
        prompt = ["bright left"] if name == "text" else []
        torch.testing.assert_close(*(draw(pipe, *prompt, num_inference_steps=2) for pipe in pipes), atol=1e-2, rtol=0)
        assert sorted(path.name for path in one.iterdir()) == sorted(path.name for path in two.iterdir())
        assert {path.suffix for path in two.glob("checkpoint-6/training_state/*")} == {".safetensors"}


def test_a_run_moves_between_one_two_and_four_ranks(shapes, tmp_path, monkeypatch):
    """At a constant rate, so that a longer budget only carries on."""
    like_a_large_model(monkeypatch)
    same = {"train_data_dir": shapes, "lr_scheduler": "constant", "learning_rate": 0.003, "condition_dropout": 0}
    moved = same | {"output_dir": tmp_path / "moved", "train_batch_size": None}
    train(**moved | {"max_train_steps": 2, "train_batch_size": 8})
    two_machines = [
        moved | {"max_train_steps": 4, "shard": True, "gradient_accumulation_steps": 2},
        moved | {"max_train_steps": 5, "shard": False},
    ]
    assert "4 x 1 CPU threads, sharded over 2" in train_together(
        two_machines, 4, tmp_path / "log", 2, like_a_large_model
    )
    train_together([moved | {"max_train_steps": 6, "shard": True}], 4, tmp_path / "log", 1, like_a_large_model)
    said = train_together([moved | {"max_train_steps": 7, "shard": True}], 2, tmp_path / "log", 1, like_a_large_model)
    assert (said.count("At [0]"), said.count("At [0, 2, 4, 6]")) == (4, 4 + 4 + 2)
    train(**moved | {"max_train_steps": 8})
    unbroken = train(**same, output_dir=tmp_path / "unbroken", max_train_steps=8, train_batch_size=8)
    assert_same_stored(unbroken, moved["output_dir"], 1e-4)


def test_a_sharded_run_that_begins_to_copy_keeps_the_model_from_before(shapes, tmp_path, monkeypatch):
    verdicts = [Verdict.PASSES, Verdict.COPIES]
    monkeypatch.setattr("mmdit_diffusers.engine.loop.is_due", lambda recipe, step, is_last: step in (2, 4))
    monkeypatch.setattr(Watch, "judge", lambda watch, trained: verdicts.pop(0))
    flags = {"train_data_dir": shapes, "output_dir": tmp_path, "train_batch_size": 4, "shard": True}
    train(**flags, checkpointing_steps=2)
    shutil.rmtree(tmp_path / "checkpoint-4")
    verdicts.append(Verdict.COPIES)
    state = stored_state(train(**flags))
    assert json.loads((tmp_path / "run.json").read_text())["published_step"] == 4
    for component in ("transformer", "guide"):
        earlier, published = (
            load_file(tmp_path / folder / component / WEIGHTS) for folder in ("checkpoint-2", "checkpoint-4")
        )
        torch.testing.assert_close(published, earlier, atol=0, rtol=0)
    assert not torch.equal(state["average/output.weight"], state["kept/average/output.weight"])


def test_it_turns_itself_on_when_the_state_would_not_fit(monkeypatch):
    model, recipe = tiny_model(), SimpleNamespace(optimization=SimpleNamespace(muon=True), guide=True)
    size = state_bytes(model, recipe)
    assert size == 20 * model.num_parameters()

    def decision(asked, memory, processes_here=8):
        runtime = SimpleNamespace(device=torch.device("cuda"), processes_here=processes_here, any=bool)
        runtime.machine = lambda: SimpleNamespace(memory=memory)
        return wants_sharding(asked, model, recipe, runtime)

    assert decision(None, size) and decision(True, 3 * size)
    assert not (decision(None, 3 * size) or decision(False, size) or decision(None, size, processes_here=1))
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert decision(None, 3 * size) and not decision(False, 3 * size)


def test_machines_are_told_apart_by_their_local_ranks():
    assert [processes_of_machine([0, 1, 2, 0, 0, 1], rank) for rank in range(6)] == [3, 3, 3, 1, 2, 2]


@pytest.mark.parametrize("kind", ["vae", "distilled"], indirect=True)
def test_models_that_are_called_in_other_ways_can_be_sharded_and_pushed(kind, shapes, tmp_path, hub):
    """An autoencoder has no blocks, and a student is called twice in a pass."""
    flags = kind | {"train_data_dir": shapes, "max_train_steps": 2, "train_batch_size": 2}
    repo = f"me/{tmp_path.name}"
    sharded = train(**flags, output_dir=tmp_path / "sharded", shard=True, push_to_hub=True, hub_model_id=repo)
    assert_same_stored(train(**flags, output_dir=tmp_path / "plain"), sharded, 1e-4)
    pushed = hub.repos[repo].files
    assert any(name.endswith(WEIGHTS) for name in pushed) and not any("training_state" in name for name in pushed)
