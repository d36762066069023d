"""Fine-tuning SD3, and what diffusers makes of the result."""

import json
import math
import re
import shutil

import diffusers
import pytest
import torch
from helpers import assert_same_state, draw, final_state, mmdit, train
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from sd3_parts import SD3_5, assert_same_pictures, put_on_hub, stock_pipeline, write_sd3

from mmdit_diffusers import MMDiTPipeline, api
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.pipeline_mmdit import ADAPTER, folder_copies
from mmdit_diffusers.sd3 import loading

# The layers that ComfyUI's loader finds in a LoRA, as `transformer.NAME.lora_A.weight`, and that we train.
COMFY_KEY = (
    r"transformer\.transformer_blocks\.\d+\.attn2?\.(to_[qkv]|to_out\.0|add_[qkv]_proj|to_add_out)\.lora_[AB]\.weight"
)


@pytest.fixture(scope="module", autouse=True)
def quick_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(loading.DEFAULTS, "num_inference_steps", 1)
        yield


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_sd3(tmp_path_factory.mktemp("sd3"), **SD3_5)


def tune(output, base, data, steps=3, **flags):
    return train(output, data, steps, **{"pretrained_model_name_or_path": base, "learning_rate": 0.05} | flags)


@pytest.fixture(scope="module")
def adapter(base, captioned, tmp_path_factory):
    return tune(tmp_path_factory.mktemp("adapter"), base, captioned, 4, rank=2, checkpointing_steps=2, previews=True)


@pytest.mark.parametrize("rank", [2, None], ids=["lora", "full"])
@pytest.mark.parametrize("options", [{"with_t5": False}, SD3_5], ids=["sd3-no-t5", "sd3.5-t5"])
def test_what_is_exported_draws_the_same_in_diffusers(options, rank, captioned, tmp_path):
    base = write_sd3(tmp_path / "sd3", **options)
    run = tune(tmp_path / "run", base, captioned, rank=rank, lora_alpha=rank and 5)
    mmdit("export", run, output_dir=tmp_path / "out")
    theirs = stock_pipeline(**options)
    before = assert_same_pictures(MMDiTPipeline.from_pretrained(base), theirs)
    if rank:
        theirs.load_lora_weights(tmp_path / "out")
        assert all(re.fullmatch(COMFY_KEY, key) for key in load_file(tmp_path / "out" / ADAPTER))
    else:
        table = theirs.transformer.pos_embed.pos_embed
        theirs.transformer = diffusers.SD3Transformer2DModel.from_pretrained(tmp_path / "out")
        assert torch.equal(theirs.transformer.pos_embed.pos_embed, table)
    assert (assert_same_pictures(MMDiTPipeline.from_pretrained(run), theirs) - before).abs().max() > 0.02


def test_the_adapter_is_the_model_that_was_trained(base, captioned, tmp_path, monkeypatch):
    tasks = []
    build_task = api.build_task
    monkeypatch.setattr(api, "build_task", lambda job: tasks.append(build_task(job)) or tasks[0])
    run = tune(tmp_path, base, captioned, rank=2, lora_alpha=5, ema_decay=0)
    [task] = tasks
    assert task.model is task.inputs.base.transformer
    text = task.inputs.base.embed_prompts(["bright left"])
    call = {"hidden_states": torch.ones(1, 4, 4, 4), "timestep": 500.0, **text}
    saved = MMDiTPipeline.from_pretrained(run).transformer
    torch.testing.assert_close(saved(**call).sample, task.model(**call).sample, atol=1e-5, rtol=0)

    cached = task.samples.null(torch.device("cpu"))
    empty = task.inputs.base.embed_prompts([""])
    assert cached.keys() == {"encoder_hidden_states", "pooled_projections"}
    for name, value in cached.items():
        torch.testing.assert_close(value.float(), empty[name], atol=5e-3, rtol=0)


def test_frozen_weights_are_in_half_precision_once(base, captioned, tmp_path, monkeypatch):
    states = []
    build_state = api.build_state
    monkeypatch.setattr(api, "build_state", lambda *given: states.append(build_state(*given)) or states[0])
    run = tune(tmp_path, base, captioned, 1, rank=2, mixed_precision="bf16")
    [state] = states
    for weight, average in zip(state.model.parameters(), state.ema.model.parameters(), strict=True):
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.bfloat16)
        assert (weight.data_ptr() == average.data_ptr()) != weight.requires_grad
    assert MMDiTPipeline.from_pretrained(run, dtype=torch.float16).get_active_adapters() == ["default"]


def test_the_defaults_are_not_those_of_small_models(adapter):
    recipe = json.loads((adapter / "run.json").read_text())["recipe"]
    assert recipe["optimization"]["muon"] is recipe["guide"] is recipe["augmentation"] is None
    assert recipe["overfitting"]["first_check"] is None
    assert recipe["denoising"]["logit_mean"] == pytest.approx(math.log(3))
    assert folder_copies(adapter / "checkpoint-2")["share"] is None and folder_copies(adapter)["samples"] == 16
    assert not list(adapter.rglob("*model.safetensors"))


def test_a_run_resumes_exactly(base, adapter, captioned, tmp_path):
    flags = {"rank": 2, "checkpointing_steps": 2, "resume_from_checkpoint": adapter / "checkpoint-2"}
    assert_same_state(tune(tmp_path, base, captioned, 4, **flags), adapter)


def test_an_adapter_can_be_trained_on(base, adapter, captioned, tmp_path):
    run = tune(tmp_path / "more", adapter, captioned, 1, rank=2, learning_rate=1e-12)
    torch.testing.assert_close(load_file(run / ADAPTER), load_file(adapter / ADAPTER))
    assert json.loads((run / "base.json").read_text()) == {"source": str(base)}
    assert any("lora_B" in name for name in final_state(run))
    with pytest.raises(SystemExit, match="train it on with --rank 2"):
        tune(tmp_path / "other", adapter, captioned, rank=3)


def test_an_adapter_can_be_fused_for_a_full_run_or_for_distilling(adapter, captioned, tmp_path):
    run = tune(tmp_path / "full", adapter, captioned, 1, learning_rate=1e-12, validation_steps=1, random_flip=True)
    expected = draw(MMDiTPipeline.from_pretrained(adapter), "bright left")
    torch.testing.assert_close(draw(MMDiTPipeline.from_pretrained(run), "bright left"), expected, atol=1e-4, rtol=0)
    student = train(tmp_path / "student", captioned, 1, distill_from=adapter, train_batch_size=1)
    with pytest.raises(SystemExit, match="was distilled"):
        mmdit("export", student, output_dir=tmp_path / "out")


def test_the_adapter_alone_is_pushed_with_its_base_and_licence(base, shapes, hub, tmp_path):
    flags = {"rank": 2, "push_to_hub": True, "hub_model_id": "me/subject", "previews": True}
    run = tune(tmp_path, put_on_hub(hub, "maker/sd3", base), shapes, instance_prompt="a bright side", **flags)
    files = hub.repos["me/subject"].files
    assert files.keys() == {ADAPTER, "adapter.json", "README.md", "samples.png", "loss.png"}
    card = ModelCard(files["README.md"].decode())
    assert card.data.base_model == "maker/sd3" and card.text.count("maker/sd3, licence: stabilityai-ai-community") == 1
    assert card.data.instance_prompt == "a bright side" and "pipe('a bright side')" in card.text
    snippet = re.search(r"```python\n(.*?)\nimages", card.text, re.S)[1]
    exec(snippet, scope := {})
    mmdit("export", "me/subject", output_dir=tmp_path / "out")
    assert (tmp_path / "out" / ADAPTER).read_bytes() == files[ADAPTER]
    for source in ("me/subject", run):
        assert_same_pictures(MMDiTPipeline.from_pretrained(source), scope["pipe"])


def test_a_missing_or_other_base_is_named(base, adapter, tmp_path):
    moved = shutil.copytree(adapter, tmp_path / "moved")
    (moved / "base.json").write_text(json.dumps({"source": str(tmp_path / "gone")}))
    with pytest.raises(UserError, match=r"gone, is not on this machine.*--lora"):
        MMDiTPipeline.from_pretrained(moved)
    other = MMDiTPipeline.from_pretrained(base)
    other.transformer.output.bias.data += 1
    with pytest.raises(ValueError, match="trained on other weights"):
        other.load_lora_weights(moved)
    assert str(base) not in "".join((adapter / name).read_text() for name in ("README.md", "adapter.json"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"augment": 0.5}, "--augment needs"),
        ({"resolution": 24}, "reach 20 pixels"),
        ({"resolution": 6}, "multiple of 4"),
    ],
)
def test_what_sd3_cannot_take_is_refused(flags, message, base, captioned, tmp_path):
    with pytest.raises(SystemExit, match=message):
        tune(tmp_path, base, captioned, rank=2, **flags)
