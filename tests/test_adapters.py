"""Loading adapters, which are random here. tests/training has trained ones."""

import logging

import accelerate
import diffusers
import peft
import pytest
import torch
from helpers import draw, mmdit, seeded, tiny_pipeline

from mmdit_diffusers import MMDiTPipeline
from mmdit_diffusers.hub.adapter import save_adapter

ADAPTER = "pytorch_lora_weights.safetensors"


def write_adapter(folder, seed, base=None, new_class=None, **record):
    """As the trainer does: the adapter's file, beside a pipeline that has it merged in."""
    pipe = MMDiTPipeline.from_pretrained(base) if base else tiny_pipeline()
    model, known, generator = pipe.transformer, pipe.class_names, seeded(seed)
    if new_class:
        model.set_classes({new_class: torch.randn(16, generator=generator)})
    model.add_adapter(peft.LoraConfig(r=2, lora_alpha=4, target_modules=["qkv", "output"]))
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = 0.1 * torch.randn(weight.shape, generator=generator)
    save_adapter(model, folder, known, "me/base", **record)
    model.fuse_lora()
    model.unload_lora()
    pipe.register_to_config(training=record)
    pipe.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("first"), 1, new_class="bird")


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("second"), 2, new_class="fish")


def assert_same_pictures(pipe, other):
    assert pipe.class_names == other.class_names
    torch.testing.assert_close(draw(pipe), draw(other), atol=1e-4, rtol=0)


def test_other_weights_are_named(first, tmp_path):
    ddpm = tiny_pipeline(diffusers.DDIMScheduler(), prediction_type="epsilon")
    ddpm.transformer.output.bias.data += 0.01
    on_first = write_adapter(tmp_path, 3, base=first)
    for pipe, adapter in [(ddpm, first), (MMDiTPipeline.from_pretrained(first), first), (tiny_pipeline(), on_first)]:
        before = draw(pipe)
        with pytest.raises(ValueError, match="trained on other weights: its base is me/base"):
            pipe.load_lora_weights(adapter)
        assert torch.equal(draw(pipe), before)
        pipe.load_lora_weights(adapter, allow_other_base=True)
        assert not torch.equal(draw(pipe, class_labels=[0, 1, 2]), before[:3])


def test_the_command_names_them_too(first, tmp_path):
    with pytest.raises(SystemExit, match="--allow_other_base"):
        mmdit("sample", first, lora=first, output=tmp_path / "a.png")
    mmdit("sample", first, lora=first, output=tmp_path / "a.png", allow_other_base=True)
    assert (tmp_path / "a.png").exists()


def test_an_older_adapter_is_refused_by_the_pipeline_that_it_is_merged_into(stored):
    folder = stored[1] / "run" / "checkpoint-4"
    with pytest.raises(ValueError, match="apply twice"):
        MMDiTPipeline.from_pretrained(folder).load_lora_weights(folder)


@pytest.mark.parametrize("change", ["float16", "bfloat16", "compiled", "offloaded"])
def test_the_base_is_known_in_any_form(change, first, monkeypatch):
    pipe = tiny_pipeline()
    if change == "compiled":
        pipe.transformer.compile_repeated_blocks(backend="eager")
    elif change == "offloaded":
        accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))
        monkeypatch.setattr(pipe, "enable_sequential_cpu_offload", lambda: None)  # offloading again needs a GPU
    else:
        pipe.to(getattr(torch, change))
    pipe.load_lora_weights(first)
    assert pipe.get_active_adapters() == ["default_0"] and "bird" in pipe.class_names


@pytest.mark.parametrize("between", ["nothing", "unload", "delete", "save"])
def test_load_fuse_load_fuse_keeps_both(between, first, second, tmp_path):
    both = tiny_pipeline()
    both.load_lora_weights(first, adapter_name="one")
    both.load_lora_weights(second, adapter_name="two")
    both.set_adapters(["one", "two"], [0.5, 1.0])

    pipe = tiny_pipeline()
    pipe.load_lora_weights(first)
    pipe.fuse_lora(lora_scale=0.5)
    if between == "delete":
        pipe.delete_adapters("default_0")
    if between in ("unload", "save"):
        pipe.unload_lora_weights()
    if between == "save":
        pipe.save_pretrained(tmp_path)
        pipe = MMDiTPipeline.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="apply twice"):
        pipe.load_lora_weights(first)
    pipe.load_lora_weights(second)
    assert_same_pictures(pipe, both)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert_same_pictures(pipe, both)


def test_unfusing_gives_the_base_back(first):
    pipe = tiny_pipeline()
    pipe.load_lora_weights(first)
    pipe.fuse_lora()
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    assert_same_pictures(pipe, tiny_pipeline())
    assert pipe.config.training is None


def test_a_second_adapter_brings_no_false_warning(first, second, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("diffusers"), "propagate", True)
    pipe = tiny_pipeline()
    pipe.load_lora_weights(first, adapter_name="a")
    pipe.load_lora_weights(second, adapter_name="b")
    assert pipe.get_active_adapters() == ["b"] and "missing keys" not in caplog.text


def test_files_that_are_no_adapter_are_named(first, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes((first / ADAPTER).read_bytes()[:-50])
    half = {"transformer.output.lora_A.weight": torch.zeros(2, 16)}
    for source, message in [
        (tmp_path, "holds no adapter"),
        (tmp_path / "cut.safetensors", "damaged"),
        (tmp_path / "absent", "no file, folder or Hub repo"),
        ("me/absent", "no file, folder or Hub repo"),
        (half, "incomplete"),
        (half | {"transformer.output.lora_B.weight": torch.zeros(5, 2)}, "another shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            tiny_pipeline().load_lora_weights(source)


@pytest.mark.parametrize("place", ["its run", "alone", "its base's folder"])
def test_an_adapter_that_copies_takes_its_figure_wherever_it_is_fused(place, tmp_path, hub):
    source = write_adapter(tmp_path / "adapter", 1, copies={"share": 0.75, "samples": 64})
    pipe = tiny_pipeline()
    pipe.register_to_config(training={"copies": {"share": 0.0, "samples": 64}, "run": "a"})
    if place == "its base's folder":
        pipe.save_pretrained(tmp_path)
    if place != "its run":
        source = (source / ADAPTER).rename(tmp_path / ADAPTER)
    pipe.load_lora_weights(source)
    pipe.unload_lora_weights()
    assert pipe.known_copies()["share"] == 0
    pipe.load_lora_weights(source)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    pipe.save_pretrained(tmp_path / "fused")
    assert "run" not in pipe.config.training
    with pytest.raises(SystemExit, match=r"75\.0%"):
        mmdit("push", tmp_path / "fused", "me/fused", hub_public=True)
