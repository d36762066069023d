"""Other people's weights as our model: the article's script, and diffusers' SD3."""

import math
import pickle
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, ModelMixin
from torch import Tensor

from .errors import UserError
from .modeling_mmdit import MMDiTTransformer2DModel, sinusoids
from .pipeline import MMDiTPipeline
from .pretrained import find_config, hub_id, load_vae, load_whole, located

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
# Where our modulation terms (shift, scale and gate, for attention and then the MLP) lie in the script's one layer.
TUTORIAL_IMAGE_TERMS = [1, 0, 2, 4, 3, 5]
TUTORIAL_TEXT_TERMS = [7, 6, 8, 10, 9, 11]
SCALE_FIRST = [1, 0]  # SD3's order where there is no gate
SD3_SHARED_CONFIG = (
    "sample_size",
    "in_channels",
    "patch_size",
    "num_layers",
    "num_attention_heads",
    "attention_head_dim",
)
# SD3's files hold no defaults. These are those of diffusers' StableDiffusion3Pipeline.
SD3_STEPS = 28
SD3_GUIDANCE = 7.0


class Copier:
    """Builds our state dict from theirs, a layer (weight and bias) at a time."""

    def __init__(self, theirs: State, width: int) -> None:
        self.theirs = theirs
        self.width = width
        self.ours: State = {}

    def layer(self, ours: str, *theirs: str, terms: list[int] | None = None) -> None:
        """Several of theirs are stacked. `terms` picks and orders the blocks of `width` rows."""
        for kind in ("weight", "bias"):
            value = torch.cat([self.theirs[f"{name}.{kind}"] for name in theirs])
            if terms:
                value = value.unflatten(0, (-1, self.width))[terms].flatten(0, 1)
            self.ours[f"{ours}.{kind}"] = value

    def weight_if_present(self, ours: str, theirs: str) -> None:
        if f"{theirs}.weight" in self.theirs:
            self.ours[f"{ours}.weight"] = self.theirs[f"{theirs}.weight"]

    def perceptron(self, ours: str, first: str, second: str) -> None:
        self.layer(f"{ours}.0", first)
        self.layer(f"{ours}.2", second)

    def model(self, **config: Any) -> MMDiTTransformer2DModel:
        with torch.device("meta"):
            model = MMDiTTransformer2DModel(**config)
        model.load_state_dict({name: value.contiguous() for name, value in self.ours.items()}, assign=True)
        return model.eval()


def tutorial_config(state: State, heads: int) -> dict[str, Any]:
    """The shape of the model, read from its weights."""
    width, channels, patch, _ = state["patch_embed.weight"].shape
    if width % heads:
        raise UserError(f"--num_heads {heads} does not divide the model's width, {width}.")
    side = math.isqrt(state["pos_embed_img"].shape[1])
    return TUTORIAL_CONFIG | {
        "sample_size": [side * patch, side * patch],
        "in_channels": channels,
        "patch_size": patch,
        "num_layers": len({name.split(".")[1] for name in state if name.startswith("blocks.")}),
        "num_attention_heads": heads,
        "attention_head_dim": width // heads,
        "mlp_ratio": len(state["blocks.0.mlp_img.0.weight"]) / width,
        "num_query_tokens": state["text_query_tokens"].shape[1],
        "class_names": [str(index) for index in range(len(state["label_embed.weight"]))],
        "position_table_size": [side, side],
        "time_embed_dims": [width, len(state["time_embed.0.weight"])],
    }


def copy_tutorial_block(copy: Copier, block: str, is_last: bool) -> None:
    modulation = f"{block}.adaLN_modulation.1"
    copy.layer(f"{block}.image.modulation", modulation, terms=TUTORIAL_IMAGE_TERMS)
    copy.layer(f"{block}.image.attention.qkv", f"{block}.attn.in_proj")
    copy.layer(f"{block}.image.attention.out", f"{block}.attn.out_proj")
    copy.perceptron(f"{block}.image.mlp", f"{block}.mlp_img.0", f"{block}.mlp_img.2")
    if is_last:  # its text is only read
        copy.layer(f"{block}.text.modulation", modulation, terms=TUTORIAL_TEXT_TERMS[:2])
    else:
        copy.layer(f"{block}.text.modulation", modulation, terms=TUTORIAL_TEXT_TERMS)
        copy.perceptron(f"{block}.text.mlp", f"{block}.mlp_txt.0", f"{block}.mlp_txt.2")


def reversed_in_time(weight: Tensor) -> Tensor:
    """cos f(1 - s) and sin f(1 - s) are linear in cos fs and sin fs, so the first layer can turn time round."""
    cos, sin = sinusoids(torch.ones(()), weight.shape[1]).chunk(2)
    of_cos, of_sin = weight.chunk(2, dim=1)
    return torch.cat([of_cos * cos + of_sin * sin, of_cos * sin - of_sin * cos], dim=1)


def from_tutorial(state: State, heads: int = 4) -> MMDiTTransformer2DModel:
    """The script's time runs from noise at 0 to data at 1, and its velocity points the other way."""
    state = {
        name.removeprefix("module.").removeprefix("_orig_mod.").replace("in_proj_", "in_proj."): value.float()
        for name, value in state.items()
    }
    config = tutorial_config(state, heads)
    copy = Copier(state, width=len(state["patch_embed.weight"]))
    copy.layer("patch_embedding", "patch_embed")
    copy.perceptron("time_embedding", "time_embed.0", "time_embed.2")
    for index in range(config["num_layers"]):
        copy_tutorial_block(copy, f"blocks.{index}", is_last=index == config["num_layers"] - 1)
    labels = state["label_embed.weight"]
    copy.ours |= {
        "time_embedding.0.weight": reversed_in_time(state["time_embed.0.weight"]),
        "output.weight": -state["final_linear.weight"],
        "output.bias": -state["final_linear.bias"],
        "positions": state["pos_embed_img"].view(*config["position_table_size"], copy.width),
        "query_tokens": (state["text_query_tokens"] + state["pos_embed_txt"])[0],
        # The script trains no null label; the mean class stands in for it.
        "label_embedding.weight": torch.cat([labels, labels.mean(0, keepdim=True)]),
    }
    return copy.model(**config)


def copy_sd3_image_attention(copy: Copier, ours: str, theirs: str) -> None:
    copy.layer(f"{ours}.qkv", f"{theirs}.to_q", f"{theirs}.to_k", f"{theirs}.to_v")
    copy.layer(f"{ours}.out", f"{theirs}.to_out.0")
    copy.weight_if_present(f"{ours}.query_norm", f"{theirs}.norm_q")
    copy.weight_if_present(f"{ours}.key_norm", f"{theirs}.norm_k")


def copy_sd3_text_stream(copy: Copier, ours: str, block: str, is_last: bool) -> None:
    query, key, value = (f"{block}.attn.add_{part}_proj" for part in "qkv")
    copy.weight_if_present(f"{ours}.attention.key_norm", f"{block}.attn.norm_added_k")
    if is_last:  # its text is only read
        copy.layer(f"{ours}.modulation", f"{block}.norm1_context.linear", terms=SCALE_FIRST)
        copy.layer(f"{ours}.attention.qkv", key, value)
        return
    copy.layer(f"{ours}.modulation", f"{block}.norm1_context.linear")
    copy.layer(f"{ours}.attention.qkv", query, key, value)
    copy.layer(f"{ours}.attention.out", f"{block}.attn.to_add_out")
    copy.weight_if_present(f"{ours}.attention.query_norm", f"{block}.attn.norm_added_q")
    copy.perceptron(f"{ours}.mlp", f"{block}.ff_context.net.0.proj", f"{block}.ff_context.net.2")


def from_sd3(source: ModelMixin) -> MMDiTTransformer2DModel:
    """From an `SD3Transformer2DModel`."""
    config = source.config
    if config.qk_norm not in (None, "rms_norm") or source.out_channels != config.in_channels:
        raise UserError("Only SD3 models with qk_norm of rms_norm or none, and as many channels out as in, convert.")
    copy = Copier(source.state_dict(), source.inner_dim)
    table = source.pos_embed.pos_embed[0]  # (side * side, width)
    side = math.isqrt(len(table))
    copy.ours["positions"] = table.view(side, side, source.inner_dim).to(source.dtype)
    copy.layer("patch_embedding", "pos_embed.proj")
    copy.layer("text_embedding", "context_embedder")
    for ours, theirs in (("time_embedding", "timestep_embedder"), ("pooled_embedding", "text_embedder")):
        copy.perceptron(ours, f"time_text_embed.{theirs}.linear_1", f"time_text_embed.{theirs}.linear_2")
    for index in range(config.num_layers):
        ours = f"blocks.{index}"
        theirs = f"transformer_blocks.{index}"
        copy.layer(f"{ours}.image.modulation", f"{theirs}.norm1.linear")
        copy_sd3_image_attention(copy, f"{ours}.image.attention", f"{theirs}.attn")
        if index in config.dual_attention_layers:
            copy_sd3_image_attention(copy, f"{ours}.second_attention", f"{theirs}.attn2")
        copy.perceptron(f"{ours}.image.mlp", f"{theirs}.ff.net.0.proj", f"{theirs}.ff.net.2")
        copy_sd3_text_stream(copy, f"{ours}.text", theirs, is_last=index == config.num_layers - 1)
    copy.layer("final_modulation", "norm_out.linear", terms=SCALE_FIRST)
    copy.layer("output", "proj_out")
    return copy.model(
        **{name: config[name] for name in SD3_SHARED_CONFIG},
        text_dim=config.joint_attention_dim,
        pooled_dim=config.pooled_projection_dim,
        qk_norm=bool(config.qk_norm),
        gelu_approximation="tanh",
        position_table_size=[side, side],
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
    config, subfolder = find_config(source, "transformer", source)
    if config.get("_class_name") != "SD3Transformer2DModel":
        raise UserError(f"{source} holds a {config.get('_class_name')}, not an SD3Transformer2DModel.")
    model = from_sd3(load_whole(diffusers.SD3Transformer2DModel, source, subfolder=subfolder))
    if subfolder:
        scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(located(source), subfolder="scheduler")
        vae = load_vae(source)
    else:
        scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
        vae = None
    credit = ["transformer", hub_id(source) or "a local folder", "that of the original"]
    training = {"base_model": hub_id(source), "license": "other", "parts": [credit]}
    return MMDiTPipeline(
        model, scheduler, vae, num_inference_steps=SD3_STEPS, guidance_scale=SD3_GUIDANCE, training=training
    )
