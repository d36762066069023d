"""What users stored with a released version opens whole, with the same output.

Each archive in `stored` was written by the version that introduced its format. Never make one again.
"""

import shutil

import pytest
import torch
from diffusers import DiffusionPipeline
from helpers import draw, final_state, train
from safetensors.torch import load_file

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.recipe import defaults

BASES = {1: "base", 2: "run/checkpoint-305", 3: "run/checkpoint-25"}
ADAPTERS = {1: "run/checkpoint-4", 2: "adapter/checkpoint-4", 3: "adapter/checkpoint-4"}


@pytest.fixture(autouse=True)
def no_defaults(monkeypatch):
    """A run that has begun must not depend on any of today's choices."""
    for name in [name for name in vars(defaults) if name.isupper()]:
        monkeypatch.delattr(defaults, name)


def assert_draws(pipe, folder, name):
    expected = load_file(folder / "expected.safetensors")
    images = draw(pipe, latents=expected["noise"][: len(expected[name])])
    torch.testing.assert_close(images, expected[name], atol=1e-4, rtol=0)


def assert_resumed(run, steps, weight, folder, name):
    state = final_state(run)
    assert state["taken"] == steps and not any(run.glob("set-aside*"))
    expected = load_file(folder / "expected.safetensors")[name]
    torch.testing.assert_close(state[f"weights/{weight}"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [MMDiTPipeline, DiffusionPipeline])
@pytest.mark.parametrize("version", BASES)
def test_a_pipeline(version, kind, stored):
    pipe = kind.from_pretrained(str(stored[version] / BASES[version]), trust_remote_code=True)
    assert_draws(pipe, stored[version], "drawn")


@pytest.mark.parametrize("version", BASES)
def test_a_pipeline_that_is_saved_again(version, stored, tmp_path):
    MMDiTPipeline.from_pretrained(stored[version] / BASES[version]).save_pretrained(tmp_path)
    assert_draws(DiffusionPipeline.from_pretrained(str(tmp_path), trust_remote_code=True), stored[version], "drawn")


@pytest.mark.parametrize("version", BASES)
def test_an_adapter(version, stored):
    pipe = MMDiTPipeline.from_pretrained(stored[version] / BASES[version])
    pipe.load_lora_weights(stored[version] / ADAPTERS[version])
    assert_draws(pipe, stored[version], "adapted")


def test_a_format_1_adapters_run_resumes(stored, tmp_path):
    run = shutil.copytree(stored[1] / "run", tmp_path / "run")
    train(run, stored[1] / "data.npz", 6, pretrained_model_name_or_path=stored[1] / "base", rank=2, lora_alpha=4)
    assert_resumed(run, 6, "label_embedding.weight", stored[1], "resumed_labels")


def test_a_format_2_run_resumes_and_does_so_again_from_its_new_format(stored, tmp_path):
    run = shutil.copytree(stored[2] / "run", tmp_path / "run")
    train(run, stored[2] / "data.npz", 308, checkpointing_steps=2)
    shutil.rmtree(run / "checkpoint-308")
    assert_resumed(train(run, stored[2] / "data.npz", 308), 308, "head.out.weight", stored[2], "resumed_head")


def test_a_format_3_run_resumes(stored, tmp_path):
    run = shutil.copytree(stored[3] / "run", tmp_path / "run")
    train(run, stored[3] / "data.npz", 28, preset="micro", model_config=stored[3] / "model.yaml", augment=0.5)
    assert_resumed(run, 28, "layouts.patches", stored[3], "resumed_layouts")


@pytest.mark.parametrize("version", [2, 3])
def test_a_later_adapters_run_resumes(version, stored, tmp_path):
    run = shutil.copytree(stored[version] / "adapter", tmp_path / "run")
    train(run, stored[version] / "data.npz", 6, pretrained_model_name_or_path=stored[version] / BASES[version], rank=2)
    assert_resumed(run, 6, "head.out.lora_B.default.weight", stored[version], "resumed_adapter")
