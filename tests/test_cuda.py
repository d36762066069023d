"""The CUDA path. Without a GPU it runs on the CPU, with stand-ins for graphs and the compiler's last stage."""

import json
import shutil

import pytest
import torch
from clusters import stored_state
from helpers import draw, left_minus_right, tiny_pipeline, train
from torch._dynamo.utils import counters

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.data.source import Samples
from mmdit_diffusers.engine import gathering
from mmdit_diffusers.graphs import Graph
from mmdit_diffusers.recipe import defaults
from mmdit_diffusers.recipe.schema import Whitening
from mmdit_diffusers.replay import RECORDINGS

pytestmark = pytest.mark.usefixtures("gpu")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
STEPS = 12


@pytest.fixture
def replays(monkeypatch):
    """One entry for each replay of any graph."""
    calls, replay = [], Graph.__call__
    monkeypatch.setattr(Graph, "__call__", lambda graph, **inputs: calls.append(1) or replay(graph, **inputs))
    return calls


@pytest.fixture
def early_whitening(monkeypatch):
    """By default it would do nothing yet in so few steps."""
    monkeypatch.setattr(defaults, "WHITENING", Whitening(0.9, 0.3, 1, 1024, 3, 3, 600))


def assert_close_runs(first, second, tolerance=0.05):
    """Each kind of state is held to its own size, since Adam's variance is a millionth of the weights'."""
    first, second = stored_state(first), stored_state(second)
    assert first["taken"] == second["taken"] > 0
    for kind in {name.partition("/")[0] for name in first if "/" in name}:
        a, b = (
            torch.cat([state[name].flatten() for name in first if name.startswith(kind)]) for state in (first, second)
        )
        limit = tolerance / 10 if kind in ("weights", "average") else tolerance  # which mostly are as they began
        assert 0 <= (a - b).norm() <= limit * a.norm(), kind


def progress(checkpoint):
    return json.loads((checkpoint / "state.json").read_text())["progress"]


@pytest.mark.parametrize("precision", DTYPES)
def test_training_and_sampling_in_half_precision(precision, gpu, shapes, tmp_path, replays, capsys):
    train(tmp_path, shapes, 60, mixed_precision=precision, train_batch_size=8, patch_size=4, previews=gpu == "cuda")
    assert len(replays) >= 2 * 60 and "without" not in capsys.readouterr().out
    assert progress(tmp_path / "checkpoint-60")["skipped_steps"] < 10
    pipe = MMDiTPipeline.from_pretrained(tmp_path, dtype=DTYPES[precision]).to(gpu)
    left, right = left_minus_right(draw(pipe, num_images_per_prompt=4)).chunk(2)
    assert left.min() > 0.4 and right.max() < -0.4


@pytest.mark.parametrize("precision", ["no", "fp16"])
def test_resuming(precision, shapes, tmp_path, capsys):
    flags = {"mixed_precision": precision, "checkpointing_steps": 8}
    whole = train(tmp_path / "whole", shapes, STEPS, **flags)
    resumed = shutil.copytree(whole, tmp_path / "resumed")
    shutil.rmtree(resumed / f"checkpoint-{STEPS}")
    train(resumed, shapes, STEPS, **flags)
    assert "at step 8" in capsys.readouterr().out
    assert_close_runs(whole, resumed)
    scaler = progress(resumed / f"checkpoint-{STEPS}")["scaler"]
    assert scaler == progress(whole / f"checkpoint-{STEPS}")["scaler"] and bool(scaler) == (precision == "fp16")


def test_graphs_take_the_same_steps(kind, shapes, tmp_path, replays, early_whitening):
    plain = train(tmp_path / "plain", shapes, STEPS, **kind, cuda_graph=False)
    assert not replays
    graphed = train(tmp_path / "graphed", shapes, STEPS, **kind, cuda_graph=True)
    assert len(replays) >= 2 * STEPS
    assert_close_runs(plain, graphed)


def test_graphs_with_accumulation_and_recomputation(shapes, tmp_path):
    plain = train(tmp_path / "plain", shapes, STEPS, cuda_graph=False)
    flags = {"train_batch_size": 2, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    assert_close_runs(plain, train(tmp_path / "graphed", shapes, STEPS, cuda_graph=True, **flags))


def test_compiling_takes_the_same_steps(gpu, shapes, tmp_path):
    torch.compiler.reset()
    counters.clear()
    plain = train(tmp_path / "plain", shapes, STEPS, cuda_graph=False, compile=False)
    assert not counters["stats"]["unique_graphs"]
    compiled = train(tmp_path / "compiled", shapes, STEPS, cuda_graph=gpu == "cuda", compile=True)
    assert counters["stats"]["unique_graphs"] == 2 and not counters["graph_break"]  # the last block differs
    assert_close_runs(plain, compiled)


def test_sharding_takes_the_same_steps_and_resumes_whole(gpu, shapes, tmp_path, early_whitening, monkeypatch):
    """One device runs all of it but the messages: FSDP's streams and casts, the trials, the files and the previews."""
    flags = {"mixed_precision": "bf16", "patch_size": 4, "checkpointing_steps": 3, "gradient_checkpointing": True}
    plain = train(tmp_path / "plain", shapes, 4, **flags, cuda_graph=False)
    monkeypatch.setattr(gathering, "has_room", lambda *_: False)
    sharded = train(tmp_path / "sharded", shapes, 4, **flags, shard=True, compile=gpu == "cuda", previews=gpu == "cuda")
    assert_close_runs(plain, sharded)
    assert json.loads((sharded / "model_index.json").read_text())["training"]["copies"]["samples"] > 0
    shutil.rmtree(sharded / "checkpoint-4")
    assert_close_runs(plain, train(sharded, shapes, 4, **flags, cuda_graph=False))


def test_data_that_stays_on_disk_gives_the_same_steps(captioned, t5, tmp_path, monkeypatch):
    flags = {"text_encoder": t5, "random_flip": True, "condition_dropout": 0.3}
    resident = train(tmp_path / "resident", captioned, STEPS, **flags)
    monkeypatch.setattr(Samples, "fits", lambda *_: False)
    assert_close_runs(resident, train(tmp_path / "streamed", captioned, STEPS, **flags))


@pytest.mark.parametrize("autocast", [False, True])
def test_replayed_sampling_follows_new_labels_and_changed_weights(autocast, gpu, replays):
    pipe = tiny_pipeline(
        conv_channels=4, mlp_kernel_size=3, data_std=0.5, gaussian_head=True, pixel_range=True, num_layouts=4
    ).to(gpu)

    def assert_agrees(label):
        replays.clear()
        images = []
        for pipe.cuda_graphs in (False, True):
            with torch.autocast(gpu, enabled=autocast):
                images.append(draw(pipe, class_labels=label, num_inference_steps=20, guidance_scale=2))
        assert len(replays) > 5 and RECORDINGS[pipe.transformer].failure is None
        torch.testing.assert_close(*images, atol=5e-3, rtol=0)

    assert_agrees(0)
    assert_agrees(1)
    pipe.transformer.output.weight.data.mul_(2)
    assert_agrees(0)
    pipe.to(dtype=torch.bfloat16)
    assert_agrees(0)
