"""Other people's weights as our model: the article's script, and diffusers' SD3."""

import math
import pickle
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor

from .errors import UserError
from .modeling_mmdit import MMDiTTransformer2DModel, sinusoids
from .pipeline import MMDiTPipeline
from .pretrained import find_config, hub_id, load_vae, load_whole

State = dict[str, Tensor]

TUTORIAL_CONFIG: dict[str, Any] = {
    "num_layers": 8,
    "num_attention_heads": 4,
    "attention_head_dim": 64,
    "num_query_tokens": 8,
    "shared_attention": True,
    "output_modulation": False,
    "norm_eps": 1e-5,
    "gelu_approximation": "tanh",
    "timestep_scale": 0.001,
    "time_embed_dims": [256, 1024],
}


class Copier:
    """Builds our state dict from theirs, a layer (weight and bias) at a time."""

    def __init__(self, theirs: State, width: int) -> None:
        self.theirs, self.width = theirs, width
        self.ours: State = {}

    def layer(self, ours: str, *theirs: str, terms: list[int] | None = None) -> None:
        """Several of theirs are stacked. `terms` picks and orders the blocks of `width` rows."""
        for kind in ("weight", "bias"):
            value = torch.cat([self.theirs[f"{name}.{kind}"] for name in theirs])
            self.ours[f"{ours}.{kind}"] = value.unflatten(0, (-1, self.width))[terms].flatten(0, 1) if terms else value

    def perceptron(self, ours: str, first: str, second: str) -> None:
        self.layer(f"{ours}.0", first)
        self.layer(f"{ours}.2", second)

    def model(self, **config: Any) -> MMDiTTransformer2DModel:
        with torch.device("meta"):
            model = MMDiTTransformer2DModel(**config)
        model.load_state_dict({name: value.contiguous() for name, value in self.ours.items()}, assign=True)
        return model.eval()


def from_tutorial(state: State, heads: int = 4) -> MMDiTTransformer2DModel:
    """The script's time runs from noise at 0 to data at 1, and its velocity points the other way."""
    state = {name.removeprefix("module.").removeprefix("_orig_mod."): value.float() for name, value in state.items()}
    width, channels, patch, _ = state["patch_embed.weight"].shape
    if width % heads:
        raise UserError(f"--num_heads {heads} does not divide the model's width, {width}.")
    side = math.isqrt(state["pos_embed_img"].shape[1])
    layers = 1 + max(int(name.split(".")[1]) for name in state if name.startswith("blocks."))
    copy = Copier({name.replace("in_proj_", "in_proj."): value for name, value in state.items()}, width)
    copy.layer("patch_embedding", "patch_embed")
    copy.perceptron("time_embedding", "time_embed.0", "time_embed.2")
    for index in range(layers):
        block, last = f"blocks.{index}", index == layers - 1
        copy.layer(f"{block}.image.attention.qkv", f"{block}.attn.in_proj")
        copy.layer(f"{block}.image.attention.out", f"{block}.attn.out_proj")
        copy.perceptron(f"{block}.image.mlp", f"{block}.mlp_img.0", f"{block}.mlp_img.2")
        # It orders the terms scale, shift, gate.
        copy.layer(f"{block}.image.modulation", f"{block}.adaLN_modulation.1", terms=[1, 0, 2, 4, 3, 5])
        copy.layer(
            f"{block}.text.modulation", f"{block}.adaLN_modulation.1", terms=[7, 6, 8, 10, 9, 11][: 2 if last else 6]
        )
        if not last:
            copy.perceptron(f"{block}.text.mlp", f"{block}.mlp_txt.0", f"{block}.mlp_txt.2")

    # cos f(1 - s) and sin f(1 - s) are linear in cos fs and sin fs, so the first layer can turn time round.
    cos, sin = sinusoids(torch.ones(()), width).chunk(2)
    of_cos, of_sin = state["time_embed.0.weight"].chunk(2, dim=1)
    labels = state["label_embed.weight"]
    copy.ours |= {
        "time_embedding.0.weight": torch.cat([of_cos * cos + of_sin * sin, of_cos * sin - of_sin * cos], dim=1),
        "output.weight": -state["final_linear.weight"],
        "output.bias": -state["final_linear.bias"],
        "positions": state["pos_embed_img"].view(side, side, width),
        "query_tokens": (state["text_query_tokens"] + state["pos_embed_txt"])[0],
        # The script trains no null label; the mean class stands in for it.
        "label_embedding.weight": torch.cat([labels, labels.mean(0, keepdim=True)]),
    }
    shape = {
        "sample_size": [side * patch] * 2,
        "in_channels": channels,
        "patch_size": patch,
        "num_layers": layers,
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "mlp_ratio": len(state["blocks.0.mlp_img.0.weight"]) / width,
        "num_query_tokens": state["text_query_tokens"].shape[1],
        "class_names": [str(index) for index in range(len(labels))],
        "position_table_size": [side, side],
        "time_embed_dims": [width, len(state["time_embed.0.weight"])],
    }
    return copy.model(**TUTORIAL_CONFIG | shape)


def from_sd3(source: Any) -> MMDiTTransformer2DModel:
    config, state = source.config, source.state_dict()
    if config.qk_norm not in (None, "rms_norm") or source.out_channels != config.in_channels:
        raise UserError("Only SD3 models with qk_norm of rms_norm or none, and as many channels out as in, convert.")
    copy, table = Copier(state, source.inner_dim), source.pos_embed.pos_embed[0]
    copy.ours["positions"] = table.view(math.isqrt(len(table)), -1, source.inner_dim).to(source.dtype)
    copy.layer("patch_embedding", "pos_embed.proj")
    copy.layer("text_embedding", "context_embedder")
    for ours, theirs in (("time_embedding", "timestep_embedder"), ("pooled_embedding", "text_embedder")):
        copy.perceptron(ours, f"time_text_embed.{theirs}.linear_1", f"time_text_embed.{theirs}.linear_2")
    copy.layer("final_modulation", "norm_out.linear", terms=[1, 0])  # scale comes first where there is no gate
    copy.layer("output", "proj_out")

    def attention(ours: str, theirs: str, inward: str, norm: str, out: str | None) -> None:
        copy.layer(f"{ours}.qkv", *(f"{theirs}.{inward.format(part)}" for part in ("qkv" if out else "kv")))
        if out:
            copy.layer(f"{ours}.out", f"{theirs}.{out}")
        for name in ["key", "query"][: 2 if out else 1] if config.qk_norm else []:
            copy.ours[f"{ours}.{name}_norm.weight"] = state[f"{theirs}.{norm}_{name[0]}.weight"]

    for index in range(config.num_layers):
        ours, theirs, last = f"blocks.{index}", f"transformer_blocks.{index}", index == config.num_layers - 1
        copy.layer(f"{ours}.image.modulation", f"{theirs}.norm1.linear")
        copy.layer(f"{ours}.text.modulation", f"{theirs}.norm1_context.linear", terms=[1, 0] if last else None)
        attention(f"{ours}.image.attention", f"{theirs}.attn", "to_{}", "norm", "to_out.0")
        attention(
            f"{ours}.text.attention", f"{theirs}.attn", "add_{}_proj", "norm_added", None if last else "to_add_out"
        )
        if index in config.dual_attention_layers:
            attention(f"{ours}.second_attention", f"{theirs}.attn2", "to_{}", "norm", "to_out.0")
        copy.perceptron(f"{ours}.image.mlp", f"{theirs}.ff.net.0.proj", f"{theirs}.ff.net.2")
        if not last:
            copy.perceptron(f"{ours}.text.mlp", f"{theirs}.ff_context.net.0.proj", f"{theirs}.ff_context.net.2")
    same = ("sample_size", "in_channels", "patch_size", "num_layers", "num_attention_heads", "attention_head_dim")
    return copy.model(
        **{name: config[name] for name in same},
        text_dim=config.joint_attention_dim,
        pooled_dim=config.pooled_projection_dim,
        qk_norm=bool(config.qk_norm),
        gelu_approximation="tanh",
        position_table_size=list(copy.ours["positions"].shape[:2]),
        timestep_scale=1.0,
        time_embed_dims=[256, source.inner_dim],
        dual_attention_layers=list(config.dual_attention_layers),
    )


def convert_tutorial_file(path: Path, heads: int) -> MMDiTPipeline:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError) as error:
        raise UserError(
            f"{path} is not a plain state dict; write one with torch.save(model.state_dict(), FILE)."
        ) from error
    try:
        model = from_tutorial(state, heads)
    except (KeyError, AttributeError, RuntimeError) as error:
        raise UserError(f"{path} is not a state dict of the article's MMDiT: {error!r}") from error
    return MMDiTPipeline(model, FlowMatchEulerDiscreteScheduler(), num_inference_steps=100)


def convert_sd3(source: str) -> MMDiTPipeline:
    """From a transformer, or from a whole pipeline, whose VAE and shift come along."""
    from diffusers import SD3Transformer2DModel

    config, subfolder = find_config(source, "transformer", source)
    if config.get("_class_name") != "SD3Transformer2DModel":
        raise UserError(f"{source} holds a {config.get('_class_name')}, not an SD3Transformer2DModel.")
    model = from_sd3(load_whole(SD3Transformer2DModel, source, subfolder=subfolder))
    kind = FlowMatchEulerDiscreteScheduler
    scheduler = kind.from_pretrained(source, subfolder="scheduler") if subfolder else kind(shift=3.0)
    credit = ["transformer", hub_id(source) or "a local folder", "that of the original"]
    training = {"base_model": hub_id(source), "license": "other", "parts": [credit]}
    return MMDiTPipeline(
        model, scheduler, load_vae(source) if subfolder else None, num_inference_steps=28, training=training
    )
