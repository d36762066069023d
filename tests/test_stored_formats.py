"""What users stored with a released version opens whole, with the same output. Never regenerate these files."""

import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from helpers import ROOT, draw, final_state, train
from safetensors.torch import load_file

from mmdit_diffusers import MMDiTPipeline

STORED = ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def expected():
    return load_file(STORED / "expected.safetensors")


@pytest.mark.parametrize("kind", [MMDiTPipeline, DiffusionPipeline])
def test_a_format_1_pipeline(kind, expected):
    pipe = kind.from_pretrained(str(STORED / "mnist"), trust_remote_code=True)
    torch.testing.assert_close(draw(pipe, latents=expected["noise"]), expected["digits"], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", [MMDiTPipeline, DiffusionPipeline])
def test_the_shipped_pipeline(kind, expected):
    folder = ROOT / "pretrained" / "mnist"
    pipe = kind.from_pretrained(str(folder), trust_remote_code=True)
    digits = load_file(STORED / "expected-2.safetensors")["digits"]
    torch.testing.assert_close(draw(pipe, latents=expected["noise"]), digits, atol=1e-3, rtol=0)
    assert sum(path.stat().st_size for path in folder.rglob("*")) < 6e6


def test_a_format_1_adapter(expected):
    pipe = MMDiTPipeline.from_pretrained(STORED / "base")
    pipe.load_lora_weights(STORED / "run" / "checkpoint-4")
    assert pipe.class_names == ["left", "right", "top"]
    torch.testing.assert_close(draw(pipe, latents=expected["small_noise"]), expected["adapted"], atol=1e-4, rtol=0)


def test_a_format_1_run_resumes(expected, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    train(run, STORED / "data.npz", 6, pretrained_model_name_or_path=STORED / "base", rank=2, lora_alpha=4)
    state = final_state(run)
    assert state["taken"] == 6 and not any(run.glob("set-aside*"))
    torch.testing.assert_close(state["weights/label_embedding.weight"], expected["resumed_labels"], atol=1e-4, rtol=0)


def test_a_format_2_checkpoint_draws_and_resumes(tmp_path):
    expected, run = load_file(STORED / "expected-2.safetensors"), shutil.copytree(STORED / "run-2", tmp_path / "run")
    pipe = MMDiTPipeline.from_pretrained(run / "checkpoint-305")
    torch.testing.assert_close(draw(pipe, latents=expected["noise"]), expected["drawn"], atol=1e-4, rtol=0)
    state = final_state(train(run, STORED / "data.npz", 308))
    assert state["taken"] == 308 and not any(run.glob("set-aside*"))
    torch.testing.assert_close(state["weights/head.out.weight"], expected["resumed_head"], atol=1e-4, rtol=0)
