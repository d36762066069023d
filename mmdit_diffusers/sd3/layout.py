"""Which of diffusers' layers is which of ours. Models and adapters cross over by this one table, in both directions."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import diffusers
import torch
from diffusers import ModelMixin
from torch import Tensor

from ..errors import UserError
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..storage import Json

State = dict[str, Tensor]
Config = Mapping[str, Json]

SHARED_CONFIG = ("in_channels", "patch_size", "num_layers", "num_attention_heads", "attention_head_dim")
STACKED = re.compile(r"\.(to_[qkv]|add_[qkv]_proj)\.")
POSITIONS = "pos_embed.pos_embed"


class Layer(NamedTuple):
    ours: str
    theirs: tuple[str, ...]  # their rows are stacked in ours
    scale_first: bool = False  # as SD3 has it in a modulation with no gate; ours has the shift first

    def reordered(self, rows: Tensor) -> Tensor:
        """From their order to ours, or back."""
        return rows.roll(len(rows) // 2, 0) if self.scale_first else rows

    def joined(self, parts: list[Tensor]) -> Tensor:
        """A single part is not copied, and so stays mapped from its file."""
        return self.reordered(torch.cat(parts) if parts[1:] else parts[0])

    def split(self, rows: Tensor) -> dict[str, Tensor]:
        """By their names. Several parts are copies, since a file cannot hold views of one tensor."""
        parts = self.reordered(rows).chunk(len(self.theirs))
        return {name: part.clone() if parts[1:] else part for name, part in zip(self.theirs, parts, strict=True)}


def perceptron(ours: str, first: str, second: str) -> Iterator[Layer]:
    yield Layer(f"{ours}.0", (first,))
    yield Layer(f"{ours}.2", (second,))


def image_attention(ours: str, theirs: str) -> Iterator[Layer]:
    yield Layer(f"{ours}.qkv", (f"{theirs}.to_q", f"{theirs}.to_k", f"{theirs}.to_v"))
    yield Layer(f"{ours}.out", (f"{theirs}.to_out.0",))
    yield Layer(f"{ours}.query_norm", (f"{theirs}.norm_q",))
    yield Layer(f"{ours}.key_norm", (f"{theirs}.norm_k",))


def text_stream(ours: str, block: str, is_last: bool) -> Iterator[Layer]:
    query, key, value = (f"{block}.attn.add_{part}_proj" for part in "qkv")
    yield Layer(f"{ours}.modulation", (f"{block}.norm1_context.linear",), scale_first=is_last)
    yield Layer(f"{ours}.attention.key_norm", (f"{block}.attn.norm_added_k",))
    if is_last:  # its text is only read
        yield Layer(f"{ours}.attention.qkv", (key, value))
        return
    yield Layer(f"{ours}.attention.qkv", (query, key, value))
    yield Layer(f"{ours}.attention.out", (f"{block}.attn.to_add_out",))
    yield Layer(f"{ours}.attention.query_norm", (f"{block}.attn.norm_added_q",))
    yield from perceptron(f"{ours}.mlp", f"{block}.ff_context.net.0.proj", f"{block}.ff_context.net.2")


def layers(config: Config) -> Iterator[Layer]:
    """Of a model with our `config`. The norms are among them even if it has none."""
    yield Layer("patch_embedding", ("pos_embed.proj",))
    yield Layer("text_embedding", ("context_embedder",))
    for ours, theirs in (("time_embedding", "timestep_embedder"), ("pooled_embedding", "text_embedder")):
        yield from perceptron(ours, f"time_text_embed.{theirs}.linear_1", f"time_text_embed.{theirs}.linear_2")
    for index in range(config["num_layers"]):
        ours = f"blocks.{index}"
        theirs = f"transformer_blocks.{index}"
        yield Layer(f"{ours}.image.modulation", (f"{theirs}.norm1.linear",))
        yield from image_attention(f"{ours}.image.attention", f"{theirs}.attn")
        if index in config["dual_attention_layers"]:
            yield from image_attention(f"{ours}.second_attention", f"{theirs}.attn2")
        yield from perceptron(f"{ours}.image.mlp", f"{theirs}.ff.net.0.proj", f"{theirs}.ff.net.2")
        yield from text_stream(f"{ours}.text", theirs, is_last=index == config["num_layers"] - 1)
    yield Layer("final_modulation", ("norm_out.linear",), scale_first=True)
    yield Layer("output", ("proj_out",))


def idle_layers(config: Config) -> tuple[str, str]:
    """The last block's text queries and their norm. diffusers computes them, and throws the result away."""
    attention = f"transformer_blocks.{config['num_layers'] - 1}.attn"
    return f"{attention}.add_q_proj", f"{attention}.norm_added_q"


def has_sd3_layout(config: Config) -> bool:
    """Only a model that came from SD3 has a pooled input. Distilling adds a layer that SD3 lacks."""
    return bool(config["pooled_dim"]) and not config["jump_embedding"]


def own_config(theirs: Config) -> dict[str, Json]:
    if theirs.get("qk_norm") not in (None, "rms_norm") or theirs["out_channels"] not in (None, theirs["in_channels"]):
        raise UserError("Only SD3 models with qk_norm of rms_norm or none, and as many channels out as in, convert.")
    return {name: theirs[name] for name in SHARED_CONFIG} | {
        "sample_size": theirs["sample_size"],
        "text_dim": theirs["joint_attention_dim"],
        "pooled_dim": theirs["pooled_projection_dim"],
        "qk_norm": bool(theirs.get("qk_norm")),
        "gelu_approximation": "tanh",
        "position_table_size": [theirs["pos_embed_max_size"]] * 2,
        "timestep_scale": 1.0,
        "time_embed_dims": [256, theirs["num_attention_heads"] * theirs["attention_head_dim"]],
        "dual_attention_layers": list(theirs.get("dual_attention_layers", [])),
    }


def from_sd3(config: Config, theirs: State, dtype: torch.dtype) -> MMDiTTransformer2DModel:
    """From the config and the weights of an `SD3Transformer2DModel`."""
    with torch.device("meta"):
        model = MMDiTTransformer2DModel(**own_config(config))
    wanted = model.state_dict()
    ours = {"positions": theirs[POSITIONS].view(wanted["positions"].shape).to(dtype)}
    for layer in layers(model.config):
        for kind in ("weight", "bias"):
            if f"{layer.ours}.{kind}" in wanted:
                parts = [theirs[f"{name}.{kind}"].to(dtype) for name in layer.theirs]
                ours[f"{layer.ours}.{kind}"] = layer.joined(parts)
    model.load_state_dict(ours, assign=True)
    return model.eval()


def to_sd3(model: MMDiTTransformer2DModel) -> ModelMixin:
    """An `SD3Transformer2DModel` that computes the same."""
    config = model.config
    ours = model.state_dict()
    with torch.device("meta"):
        stock = diffusers.SD3Transformer2DModel(
            **{name: config[name] for name in SHARED_CONFIG},
            sample_size=config.patch_size * math.ceil(max(model.trained_size) / config.patch_size),
            out_channels=config.in_channels,
            joint_attention_dim=config.text_dim,
            caption_projection_dim=model.output.in_features,
            pooled_projection_dim=config.pooled_dim,
            pos_embed_max_size=config.position_table_size[0],
            dual_attention_layers=tuple(config.dual_attention_layers),
            qk_norm="rms_norm" if config.qk_norm else None,
        )
    theirs = {POSITIONS: ours["positions"].flatten(0, 1)[None]}
    for name, placeholder in stock.state_dict().items():
        if name.rpartition(".")[0] in idle_layers(config):
            theirs[name] = torch.zeros(placeholder.shape, dtype=model.dtype)
    for layer in layers(config):
        for kind in ("weight", "bias"):
            if f"{layer.ours}.{kind}" in ours:
                theirs |= {f"{name}.{kind}": part for name, part in layer.split(ours[f"{layer.ours}.{kind}"]).items()}
    stock.load_state_dict(theirs, assign=True)
    return stock.eval()
