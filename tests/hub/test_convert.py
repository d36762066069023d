import inspect
import math
import re

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import draw, mmdit, randomized, seeded, tiny_vae

from mmdit_diffusers import MMDiTPipeline

WIDTH = 16


def article_state():
    """Random weights under the names and shapes of the article's script: 8 pixels, patch 4, two blocks."""
    layers = {"time_embed.0": (4, 1), "time_embed.2": (1, 4), "final_linear": (1, 1)}
    for block in ("blocks.0", "blocks.1"):
        layers |= {
            f"{block}.attn.in_proj": (3, 1),
            f"{block}.attn.out_proj": (1, 1),
            f"{block}.adaLN_modulation.1": (12, 1),
        }
        layers |= {f"{block}.mlp_{s}.{i}": shape for s in ("img", "txt") for i, shape in ((0, (4, 1)), (2, (1, 4)))}
    shapes = {"patch_embed.weight": (WIDTH, 1, 4, 4), "patch_embed.bias": (WIDTH,), "label_embed.weight": (10, WIDTH)}
    shapes |= {"pos_embed_img": (1, 4, WIDTH), "pos_embed_txt": (1, 3, WIDTH), "text_query_tokens": (1, 3, WIDTH)}
    for name, (rows, columns) in layers.items():
        joint = "_" if name.endswith("in_proj") else "."
        shapes |= {f"{name}{joint}weight": (rows * WIDTH, columns * WIDTH), f"{name}{joint}bias": (rows * WIDTH,)}
    generator = seeded()
    return {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def article_velocity(state, x, time, labels):
    """The article's equations, with its time that runs from noise at 0 to data at 1."""

    def dense(name, value, joint="."):
        return F.linear(value, state[f"{name}{joint}weight"], state[f"{name}{joint}bias"])

    def norm(value):
        return F.layer_norm(value, (WIDTH,))

    angles = time[:, None] * 10000 ** -(torch.arange(WIDTH // 2) / (WIDTH // 2))
    label = state["label_embed.weight"][labels]
    cond = dense("time_embed.2", F.silu(dense("time_embed.0", torch.cat([angles.cos(), angles.sin()], 1)))) + label
    patches = F.unfold(x, 4, stride=4).mT @ state["patch_embed.weight"].flatten(1).T + state["patch_embed.bias"]
    streams = [patches + state["pos_embed_img"], state["text_query_tokens"] + state["pos_embed_txt"] + label[:, None]]
    for block in ("blocks.0", "blocks.1"):
        terms = dense(f"{block}.adaLN_modulation.1", F.silu(cond)).view(-1, 2, 6, 1, WIDTH).permute(1, 2, 0, 3, 4)
        joined = torch.cat([norm(s) * (1 + t[0]) + t[1] for s, t in zip(streams, terms, strict=True)], 1)
        q, k, v = dense(f"{block}.attn.in_proj", joined, "_").view(len(x), 7, 3, 4, -1).permute(2, 0, 3, 1, 4)
        mixed = ((q @ k.mT / math.sqrt(WIDTH / 4)).softmax(-1) @ v).transpose(1, 2).flatten(2)
        for index, (name, part) in enumerate(
            zip(("img", "txt"), dense(f"{block}.attn.out_proj", mixed).split([4, 3], 1), strict=True)
        ):
            t, s = terms[index], streams[index] + terms[index][2] * part
            hidden = F.gelu(dense(f"{block}.mlp_{name}.0", norm(s) * (1 + t[3]) + t[4]), approximate="tanh")
            streams[index] = s + t[5] * dense(f"{block}.mlp_{name}.2", hidden)
    return F.fold(dense("final_linear", norm(streams[0])).mT, 8, 4, stride=4)


def test_the_articles_weights_compute_the_same_function(tmp_path):
    state = article_state()
    torch.save(state, tmp_path / "weights.pt")
    mmdit("convert", tmp_path / "weights.pt", output_dir=tmp_path / "out")
    pipe = MMDiTPipeline.from_pretrained(tmp_path / "out")
    x, time, labels = torch.randn(3, 1, 8, 8, generator=seeded()), torch.tensor([0, 0.3, 0.99]), torch.tensor([0, 4, 9])
    ours = pipe.transformer(x, 1000 * (1 - time), class_labels=labels).sample
    torch.testing.assert_close(-ours, article_velocity(state, x, time, labels), atol=1e-5, rtol=0)

    expected = x
    for step in range(100):
        expected = expected + article_velocity(state, expected, torch.full((3,), step / 100), labels) / 100
    torch.testing.assert_close(
        draw(pipe, class_labels=labels, latents=x, output_type="latent"), expected, atol=1e-4, rtol=0
    )


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_other_files_are_refused_and_never_unpickled(tmp_path):
    torch.save({"a": Trap(tmp_path / "sprung")}, tmp_path / "trap.pt")
    torch.save({"a": torch.zeros(1)}, tmp_path / "other.pt")
    (tmp_path / "text.pt").write_text("hello")
    for name in ("trap.pt", "other.pt", "text.pt", "absent.pt"):
        with pytest.raises(SystemExit, match=name):
            mmdit("convert", tmp_path / name, output_dir=tmp_path / "out")
    assert not (tmp_path / "sprung").exists() and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options", [{}, {"qk_norm": "rms_norm", "dual_attention_layers": (0, 2)}], ids=["sd3", "sd3.5"]
)
def test_sd3_weights_give_the_same_outputs_and_images(options, tmp_path, monkeypatch):
    sizes = {"num_layers": 3, "attention_head_dim": 8, "num_attention_heads": 2, "caption_projection_dim": 16}
    sizes |= {"joint_attention_dim": 12, "pooled_projection_dim": 6, "in_channels": 4, "out_channels": 4}
    stock = randomized(
        diffusers.SD3Transformer2DModel(sample_size=8, pos_embed_max_size=9, **sizes, **options), std=0.2
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    theirs = diffusers.StableDiffusion3Pipeline(stock, scheduler, tiny_vae(), *[None] * 6)
    for name in ("transformer", "scheduler", "vae"):
        getattr(theirs, name).save_pretrained(tmp_path / "sd3" / name)
    mmdit("convert", tmp_path / "sd3", output_dir=tmp_path / "out")
    ours = MMDiTPipeline.from_pretrained(tmp_path / "out")

    defaults = inspect.signature(theirs.__call__).parameters
    for name in ("guidance_scale", "num_inference_steps"):
        assert ours.config[name] == defaults[name].default
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text(), re.S)[1], scope := {})
    assert scope["images"][0].size == (16, 16)

    torch.manual_seed(0)
    x, text, pooled, timestep = (
        torch.randn(2, 4, 8, 12),
        torch.randn(2, 5, 12),
        torch.randn(2, 6),
        torch.tensor([30.0, 970.0]),
    )
    call = {"hidden_states": x, "timestep": timestep, "encoder_hidden_states": text, "pooled_projections": pooled}
    torch.testing.assert_close(ours.transformer(**call).sample, stock(**call).sample, atol=1e-5, rtol=0)

    call = {"prompt_embeds": text, "pooled_prompt_embeds": pooled, "latents": x, "height": 16, "width": 24}
    call |= {
        "negative_prompt_embeds": -text,
        "negative_pooled_prompt_embeds": -pooled,
        "guidance_scale": 4,
        "num_inference_steps": 5,
    }
    torch.testing.assert_close(
        draw(ours, **call), draw(theirs, **call, sigmas=np.linspace(1, 0.2, 5)), atol=1e-5, rtol=0
    )

    mmdit("convert", tmp_path / "sd3" / "transformer", output_dir=tmp_path / "bare")
    assert MMDiTPipeline.from_pretrained(tmp_path / "bare").vae is None
