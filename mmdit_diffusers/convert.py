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
from .pipeline import MMDiTPipeline, holds_sd3
from .pipeline_mmdit import INDEX
from .pretrained import download, hub_id, load_vae
from .sd3 import loading as sd3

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


def convert_sd3(source: str, with_t5: bool = True) -> MMDiTPipeline:
    """From a whole pipeline or a single file, in its own precision; or from a transformer, with what lies beside it."""
    path = Path(source).expanduser()
    is_single_file = path.suffix == ".safetensors"
    if is_single_file or holds_sd3(path if path.is_dir() else download(source, [INDEX])):
        return MMDiTPipeline.from_pretrained(source, dtype="auto", **({} if with_t5 else sd3.WITHOUT_T5))
    if not path.is_dir():
        path = download(source, ["config.json", "diffusion_pytorch_model*safetensors*", *sd3.download_patterns(())])
    has_parts = (path / "transformer").is_dir()
    return MMDiTPipeline(
        sd3.load_transformer(path / "transformer" if has_parts else path, "auto"),
        sd3.load_scheduler(path) if has_parts else FlowMatchEulerDiscreteScheduler(shift=3.0),
        load_vae(str(path)) if has_parts else None,
        training=sd3.provenance(hub_id(source), sd3.licence_name(path)),
        **sd3.DEFAULTS,
    )
