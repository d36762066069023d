import shutil

import pytest
import torch
from helpers import assert_same_state, draw, left_minus_right, tiny_pipeline, train

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.replay import RECORDINGS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(autouse=True)
def on_the_gpu(monkeypatch):
    monkeypatch.delenv("ACCELERATE_USE_CPU")


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_training_resuming_and_sampling_in_half_precision(precision, dtype, shapes, tmp_path):
    flags = {"mixed_precision": precision, "train_batch_size": 16, "checkpointing_steps": 60, "previews": True}
    shutil.rmtree(train(tmp_path, shapes, 120, **flags) / "checkpoint-120")
    pipe = MMDiTPipeline.from_pretrained(train(tmp_path, shapes, 120, **flags), dtype=dtype).to("cuda")
    left, right = left_minus_right(draw(pipe, num_images_per_prompt=8)).chunk(2)
    assert left.min() > 0.5 and right.max() < -0.5


def test_a_cuda_graph_takes_the_same_steps(kind, shapes, tmp_path):
    eager, graph = (train(tmp_path / str(on), shapes, 8, **kind, cuda_graph=on) for on in (False, True))
    assert_same_state(eager, graph, 5e-3)


def test_compiling_inside_a_graph_takes_the_same_steps(shapes, tmp_path):
    eager, fast = (train(tmp_path / str(on), shapes, 8, cuda_graph=on, compile=on) for on in (False, True))
    assert_same_state(eager, fast, 5e-3)


@pytest.mark.parametrize("autocast", [False, True])
def test_replayed_sampling_follows_new_labels_and_changed_weights(autocast):
    pipe = tiny_pipeline(conv_channels=4, mlp_kernel_size=3, data_std=0.5, gaussian_head=True, pixel_range=True).to(
        "cuda"
    )

    def agrees(label):
        images = []
        for pipe.cuda_graphs in (False, True):
            with torch.autocast("cuda", enabled=autocast):
                images.append(draw(pipe, class_labels=label, num_inference_steps=20, guidance_scale=2))
        return torch.allclose(*images, atol=5e-3)

    assert agrees(0) and agrees(1)
    assert any(recording.graph for recording in RECORDINGS[pipe.transformer].values())
    pipe.transformer.output.weight.data.mul_(2)
    assert agrees(0)
    pipe.to(dtype=torch.float16)
    assert agrees(0)
