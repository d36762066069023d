"""The parts of an SD3 pipeline, from a folder, the Hub or a single file. The classes are fixed, so no code is run."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from huggingface_hub import metadata_load
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from yaml import YAMLError

from ..errors import UserError
from ..modeling_mmdit import MMDiTTransformer2DModel
from ..pipeline_mmdit import CARD, INDEX, TEXT_ENCODERS, TOKENIZERS, read_record, variant_of, weight_files
from ..pretrained import Precision, download, load_tokenizer, load_whole, quiet_transformers, resolved_dtype
from ..storage import Json
from .layout import STACKED, State, from_sd3

Parts = dict[str, Any]  # arguments of the pipeline

# SD3's files hold no defaults. These are those of diffusers' StableDiffusion3Pipeline.
DEFAULTS: Parts = {"num_inference_steps": 28, "guidance_scale": 7.0, "max_sequence_length": 256}
ENCODER_CLASSES = dict(zip(TEXT_ENCODERS, 2 * ["CLIPTextModelWithProjection"] + ["T5EncoderModel"], strict=True))
# What the names of each model's weights start with in a single file.
FILE_PREFIXES = {
    "vae": "first_stage_model.",
    "text_encoder": "text_encoders.clip_l.",
    "text_encoder_2": "text_encoders.clip_g.",
    "text_encoder_3": "text_encoders.t5xxl.",
}
MODELS = ("transformer", *FILE_PREFIXES)
WITHOUT_T5 = {"text_encoder_3": None, "tokenizer_3": None}


def is_sd3_index(index: Json) -> bool:
    return isinstance(index, dict) and index.get("_class_name") == "StableDiffusion3Pipeline"


def download_patterns(without: Collection[str]) -> list[str]:
    """One set of weights: the official repos also hold fp16 variants, and everything again as single files."""
    patterns = [INDEX, CARD, "scheduler/scheduler_config.json", *(f"{name}/config.json" for name in MODELS)]
    patterns += [f"{name}/*.{suffix}" for name in TOKENIZERS for suffix in ("json", "txt", "model")]
    weights = ("*model.safetensors", "*model-*-of-*.safetensors", "*model.safetensors.index.json")
    return patterns + [f"{name}/{file}" for name in MODELS if name not in without for file in weights]


def stored_variant(folder: Path) -> str | None:
    files = weight_files(folder)
    if not files:
        raise UserError(f"{folder} has no weights in safetensors files.")
    return variant_of(files[0].name) or None


def mapped_weights(folder: Path) -> State:
    return {name: value for path in weight_files(folder) for name, value in load_file(path).items()}


def load_transformer(folder: Path, dtype: Precision) -> MMDiTTransformer2DModel:
    """Straight from the files: building diffusers' model would take gigabytes for its table of positions alone."""
    config = read_record(folder / "config.json") if (folder / "config.json").is_file() else {}
    if config.get("_class_name") != "SD3Transformer2DModel":
        raise UserError(f"{folder} holds {config.get('_class_name', 'no model')}, not an SD3Transformer2DModel.")
    try:
        # What gets stacked is copied. It has a mapping of its own, so that those pages are released afterwards.
        stacked = {name: value for name, value in mapped_weights(folder).items() if STACKED.search(name)}
        state = mapped_weights(folder) | stacked
        return from_sd3(config, state, resolved_dtype(dtype, "transformer", folder))
    except (KeyError, RuntimeError, TypeError, SafetensorError) as error:
        raise UserError(f"The weights in {folder} are damaged, or do not match their config: {error!r}") from error


def load_model(name: str, folder: Path, dtype: Precision) -> torch.nn.Module:
    if name == "transformer":
        return load_transformer(folder, dtype)
    kind = diffusers.AutoencoderKL if name == "vae" else getattr(quiet_transformers("text"), ENCODER_CLASSES[name])
    return load_whole(kind, folder, variant=stored_variant(folder), dtype=resolved_dtype(dtype, name, folder))


def load_scheduler(folder: Path) -> FlowMatchEulerDiscreteScheduler:
    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(folder / "scheduler")
    if scheduler.config.use_dynamic_shifting:
        raise UserError(f"The scheduler in {folder} uses dynamic shifting; only a fixed `shift` is supported.")
    return scheduler


def licence_name(folder: Path) -> str:
    """Stability's licences are "other" to the Hub, and have a name of their own."""
    try:
        card = metadata_load(folder / CARD) or {}
    except (OSError, ValueError, YAMLError):
        card = {}
    return str(card.get("license_name") or card.get("license") or "that of the original")


def provenance(hub_name: str | None, licence: str) -> Json:
    credit = ["Stable Diffusion 3 weights", hub_name or "a local folder", licence]
    return {"base_model": hub_name, "license": "other", "parts": [credit]}


def load_folder(folder: Path, hub_name: str | None, dtype: Precision, given: Parts) -> Parts:
    """Parts that are `given`, if only as None, are not loaded."""
    index = read_record(folder / INDEX)
    parts = DEFAULTS | {"training": provenance(hub_name, licence_name(folder))} | given
    if "scheduler" not in parts:
        parts["scheduler"] = load_scheduler(folder)
    for name in MODELS:
        if name not in parts and index.get(name, [None])[0]:
            parts[name] = load_model(name, folder / name, dtype)
    for encoder, name in zip(TEXT_ENCODERS, TOKENIZERS, strict=True):
        if parts.get(encoder) is not None and name not in parts:
            parts[name] = load_tokenizer(folder / name, str(folder / name))
    if (parts.get("text_encoder") is None) != (parts.get("text_encoder_2") is None):
        raise UserError(f"{folder} has only one of SD3's two CLIP encoders, and prompts need both.")
    return parts


def official_repo(names: Collection[str]) -> str:
    """The one whose transformer has the shape of a single file's, which holds no configs or tokenizers."""
    if any(".attn2." in name for name in names):
        return "stabilityai/stable-diffusion-3.5-medium"
    if any("joint_blocks.37." in name for name in names):
        return "stabilityai/stable-diffusion-3.5-large"
    return "stabilityai/stable-diffusion-3-medium-diffusers"


def weight_names(path: Path) -> list[str]:
    try:
        with safe_open(path, "pt") as file:
            names = file.offset_keys()
    except SafetensorError as error:
        raise UserError(f"{path} is damaged, or no safetensors file: {error}") from error
    if not any(name.endswith("joint_blocks.0.x_block.attn.qkv.weight") for name in names):
        raise UserError(f"{path} is no checkpoint of SD3 or SD3.5. For a model in diffusers' format, name its folder.")
    return names


def load_single_file(path: Path, dtype: Precision, given: Parts, options: dict[str, Any]) -> Parts:
    """What the file lacks comes from the official repo. A file with CLIPs and no T5 is meant to do without it."""
    names = weight_names(path)
    in_file = {part for part, prefix in FILE_PREFIXES.items() if any(name.startswith(prefix) for name in names)}
    if "text_encoder" in in_file and "text_encoder_3" not in in_file:
        given = WITHOUT_T5 | given
    repo = official_repo(names)
    folder = download(repo, download_patterns(without={"transformer", *in_file, *given}), **options)
    rest = {name: load_model(name, folder / name, dtype) for name in FILE_PREFIXES.keys() - in_file - given.keys()}
    own_dtype = resolved_dtype(dtype, "transformer", path)
    try:
        stock = diffusers.StableDiffusion3Pipeline.from_single_file(
            str(path),
            config=str(folder),
            dtype=own_dtype,
            **rest,
            **{name: given[name] for name in given.keys() & MODELS},
        )
    except (KeyError, ValueError, RuntimeError) as error:
        raise UserError(f"{path} does not fit the configs of {repo}: {error!r}") from error
    models = {name: getattr(stock, name) for name in FILE_PREFIXES}
    for name in in_file - given.keys():
        if any(weight.is_meta for weight in models[name].parameters()):
            raise UserError(f"{path} lacks some of the weights of its {name}.")
        models[name].requires_grad_(False)
    if "vae" in in_file:
        models["vae"].to(resolved_dtype(dtype, "vae", path))
    models["transformer"] = from_sd3(stock.transformer.config, stock.transformer.state_dict(), own_dtype)
    return load_folder(folder, None, dtype, models | given)
