"""Stable Diffusion 3 goes in and comes out as diffusers has it."""

import json
import re
import shutil

import diffusers
import peft
import pytest
import torch
from helpers import mmdit, tiny_pipeline
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file
from sd3_parts import PROMPTS, SD3_5, assert_same_pictures, put_on_hub, stock_pipeline, write_sd3

from mmdit_diffusers import MMDiTPipeline, visits
from mmdit_diffusers.errors import UserError
from mmdit_diffusers.pretrained import load_text_encoder, load_vae


@pytest.fixture(scope="module")
def sd3(tmp_path_factory):
    return write_sd3(tmp_path_factory.mktemp("sd3"), **SD3_5)


@pytest.mark.parametrize("with_t5", [True, False], ids=["t5", "no-t5"])
@pytest.mark.parametrize("options", [{}, SD3_5], ids=["sd3", "sd3.5"])
def test_prompts_give_diffusers_pictures(options, with_t5, tmp_path):
    theirs = stock_pipeline(with_t5, **options)
    theirs.save_pretrained(tmp_path / "sd3")
    ours = MMDiTPipeline.from_pretrained(tmp_path / "sd3")
    assert_same_pictures(ours, theirs)
    embeds, _, pooled = ours.encode_prompt(PROMPTS)
    torch.testing.assert_close((embeds, pooled), theirs.encode_prompt(PROMPTS, None, None)[::2])
    mmdit("convert", tmp_path / "sd3", output_dir=tmp_path / "out")
    assert_same_pictures(MMDiTPipeline.from_pretrained(tmp_path / "out"), theirs)


def test_a_converted_folder_keeps_its_precision_and_loads_with_diffusers_alone(tmp_path):
    write_sd3(tmp_path / "sd3", torch.bfloat16)
    mmdit("convert", tmp_path / "sd3", output_dir=tmp_path / "out", t5=False)
    pipe = MMDiTPipeline.from_pretrained(tmp_path / "out", dtype="auto")
    assert [model.dtype for model in (pipe.transformer, *pipe.text_encoders)] == [torch.bfloat16] * 3
    assert "stabilityai-ai-community" in (tmp_path / "out" / "README.md").read_text()
    alone = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", trust_remote_code=True, dtype=torch.float32)
    theirs = diffusers.StableDiffusion3Pipeline.from_pretrained(
        tmp_path / "sd3", text_encoder_3=None, tokenizer_3=None, dtype=torch.float32
    )
    assert_same_pictures(alone, theirs)


def test_only_one_set_of_weights_is_downloaded(sd3, hub, tmp_path):
    shutil.copytree(sd3, tmp_path, dirs_exist_ok=True)
    unwanted = ["sd3_medium.safetensors", "text_encoder/model.fp16.safetensors", "pipeline.py"]
    for name in unwanted:
        (tmp_path / name).write_text(name)
    pipe = MMDiTPipeline.from_pretrained(put_on_hub(hub, "maker/lean", tmp_path), text_encoder_3=None)
    assert_same_pictures(pipe, stock_pipeline(with_t5=False, **SD3_5))
    assert not [line for line in hub.requests if line.endswith((*unwanted, "text_encoder_3/model.safetensors"))]


@pytest.mark.parametrize("load", [MMDiTPipeline.from_pretrained, load_vae, load_text_encoder])
def test_a_gated_repo_says_what_to_do(load, sd3, hub, monkeypatch):
    handler = hub.RequestHandlerClass
    serve = handler.serve

    def refuse_files(self):
        if "/resolve/" not in self.path:
            return serve(self)
        return self.reply({"error": "Access is restricted."}, 403, X_Error_Code="GatedRepo")

    monkeypatch.setattr(handler, "do_HEAD", refuse_files)
    monkeypatch.setattr(handler, "do_GET", refuse_files)
    with pytest.raises(
        UserError, match=r"Accept its licence at https://huggingface.co/maker/gated.*hf auth login"
    ) as e:
        load(put_on_hub(hub, "maker/gated", sd3))
    assert isinstance(e.value.__cause__, GatedRepoError)


def original_names(stock):
    """The transformer of SD3 Medium as Stability's single files have it."""
    theirs = stock.transformer.state_dict()
    layers = {
        "x_embedder.proj": ["pos_embed.proj"],
        "context_embedder": ["context_embedder"],
        "final_layer.linear": ["proj_out"],
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    }
    for short, long in (("t", "timestep"), ("y", "text")):
        layers |= {f"{short}_embedder.mlp.{2 * i}": [f"time_text_embed.{long}_embedder.linear_{i + 1}"] for i in (0, 1)}
    streams = {
        "x": ("attn.to_{}", "attn.to_out.0", "norm1", "ff"),
        "context": ("attn.add_{}_proj", "attn.to_add_out", "norm1_context", "ff_context"),
    }
    for index in (0, 1):
        for stream, (projection, out, norm, mlp) in streams.items():
            own = {"attn.qkv": map(projection.format, "qkv"), "attn.proj": [out]}
            own |= {"adaLN_modulation.1": [f"{norm}.linear"], "mlp.fc1": [f"{mlp}.net.0.proj"]}
            for name, parts in (own | {"mlp.fc2": [f"{mlp}.net.2"]}).items():
                layers[f"joint_blocks.{index}.{stream}_block.{name}"] = [
                    f"transformer_blocks.{index}.{p}" for p in parts
                ]
    state = {"pos_embed": theirs["pos_embed.pos_embed"]}
    for name, parts in layers.items():
        for kind in ("weight", "bias") if f"{parts[0]}.weight" in theirs else ():
            value = torch.cat([theirs[f"{part}.{kind}"] for part in parts])
            is_swapped = name.startswith(("final_layer.ada", "joint_blocks.1.context_block.ada"))
            state[f"{name}.{kind}"] = value.roll(len(value) // 2, 0) if is_swapped else value
    return {f"model.diffusion_model.{name}": value.contiguous() for name, value in state.items()}


@pytest.mark.parametrize("with_clips", [False, True])
def test_a_single_file_is_completed_from_the_official_repo(with_clips, hub, tmp_path):
    put_on_hub(hub, "stabilityai/stable-diffusion-3-medium-diffusers", write_sd3(tmp_path / "official"))
    theirs = stock_pipeline(with_t5=not with_clips)
    theirs.transformer.proj_out.bias.data += 1
    state = original_names(theirs)
    if with_clips:
        theirs.text_encoder.text_projection.weight.data = torch.eye(4)  # which diffusers puts in its place
        for name, encoder in (("l", theirs.text_encoder), ("g", theirs.text_encoder_2)):
            state |= {f"text_encoders.clip_{name}.transformer.{k}": v for k, v in encoder.state_dict().items()}
    save_file(state, tmp_path / "tuned.safetensors")
    mmdit("convert", tmp_path / "tuned.safetensors", output_dir=tmp_path / "out")
    assert_same_pictures(MMDiTPipeline.from_pretrained(tmp_path / "out"), theirs)


def test_other_and_damaged_files_are_refused(sd3, tmp_path):
    shutil.copytree(sd3, tmp_path / "sd3")
    weights = tmp_path / "sd3" / "transformer" / "diffusion_pytorch_model.safetensors"
    with pytest.raises(UserError, match="is no checkpoint of SD3"):
        MMDiTPipeline.from_pretrained(weights)
    save_file({name: value for name, value in load_file(weights).items() if name != "proj_out.bias"}, tmp_path / "less")
    (tmp_path / "less").replace(weights)
    with pytest.raises(UserError, match=r"damaged.*proj_out.bias"):
        MMDiTPipeline.from_pretrained(tmp_path / "sd3")
    tiny_pipeline().save_pretrained(tmp_path / "own")
    with pytest.raises(SystemExit, match="was not fine-tuned from SD3"):
        mmdit("export", tmp_path / "own", output_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r".*\.(proj|linear|linear_\d|to_[qkv]|to_out.0|add_._proj|to_add_out|net.2)|proj_out"},
        {"target_modules": ["to_v", "add_q_proj"], "rank_pattern": {"to_v": 3}, "alpha_pattern": {"attn2.to_v": 1}},
        {"target_modules": ["to_k", "net.2"], "use_rslora": True},
    ],
    ids=["every-layer", "some-with-own-ranks", "rslora"],
)
def test_a_lora_of_diffusers_has_the_same_effect_here(settings, sd3, tmp_path):
    ours, theirs = MMDiTPipeline.from_pretrained(sd3), stock_pipeline(**SD3_5)
    before = assert_same_pictures(ours, theirs)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=0.5, init_lora_weights=False, **settings)
    theirs.transformer.add_adapter(config)
    layers = peft.get_peft_model_state_dict(theirs.transformer)
    theirs.save_lora_weights(
        tmp_path, layers, transformer_lora_adapter_metadata=json.loads(json.dumps(config.to_dict(), default=list))
    )
    ours.load_lora_weights(tmp_path)
    assert (assert_same_pictures(ours, theirs) - before).abs().max() > 2e-3


def test_a_lora_that_changes_the_clips_loads_fuses_and_unloads(sd3, tmp_path):
    ours, theirs = MMDiTPipeline.from_pretrained(sd3), stock_pipeline(**SD3_5)
    before = ours.encode_prompt(PROMPTS)
    layers = {}
    for name, target in (("transformer", "to_v"), ("text_encoder", "v_proj"), ("text_encoder_2", "out_proj")):
        model = getattr(theirs, name)
        model.add_adapter(peft.LoraConfig(r=2, lora_alpha=2, init_lora_weights=False, target_modules=[target]))
        layers[f"{name}_lora_layers"] = peft.get_peft_model_state_dict(model)
    theirs.save_lora_weights(tmp_path / "all", **layers)
    theirs.save_lora_weights(tmp_path / "transformer", layers["transformer_lora_layers"])

    ours.load_lora_weights(tmp_path / "all")
    assert_same_pictures(ours, theirs)
    adapted = ours.encode_prompt(PROMPTS)
    assert (adapted[0] - before[0]).abs().max() > 0.1
    ours.load_lora_weights(tmp_path / "transformer")
    torch.testing.assert_close(ours.encode_prompt(PROMPTS), before)
    ours.unload_lora_weights()

    ours.load_lora_weights(tmp_path / "all")
    ours.fuse_lora()
    ours.unload_lora_weights()
    ours.save_pretrained(tmp_path / "fused")
    assert_same_pictures(MMDiTPipeline.from_pretrained(tmp_path / "fused"), theirs)


def test_no_part_of_a_lora_is_passed_over(sd3):
    pipe = MMDiTPipeline.from_pretrained(sd3)
    layer = "transformer.transformer_blocks.0.attn.to_q"
    plain = {f"{layer}.lora_A.weight": torch.ones(1, 16), f"{layer}.lora_B.weight": torch.ones(16, 1)}
    for name in ("text_encoder_3.q.lora_A.weight", f"{layer}.lora_magnitude_vector", f"{layer}9.lora_A.weight"):
        with pytest.raises(UserError, match=re.escape(name)):
            pipe.load_lora_weights(plain | {name: torch.ones(1)})


def test_encoders_without_room_come_a_layer_at_a_time(sd3, monkeypatch):
    pipe = MMDiTPipeline.from_pretrained(sd3)
    expected = pipe.encode_prompt(PROMPTS)
    monkeypatch.setattr(visits, "free_memory", lambda device: -1)
    assert pipe.placed_on(torch.device("cpu")).text_encoders_visit
    torch.testing.assert_close(pipe.encode_prompt(PROMPTS), expected)
    assert not any("forward" in vars(layer) for layer in pipe.text_encoder_3.modules())
