"""Loading other people's models: autoencoders and text encoders."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import diffusers
import torch
from diffusers import ModelMixin
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open

from . import modeling_mmdit
from .errors import UserError, require
from .pipeline_mmdit import weight_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Precision = torch.dtype | dict[str, torch.dtype] | Literal["auto"] | None  # a pipeline's `dtype`

DOWNLOAD_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")
AUTOENCODERS = ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC", "AutoencoderKLFlux2", "AutoencoderKLQwenImage")
# From a config's `model_type` to the class that loads only the part that encodes text.
LANGUAGE_MODELS = {
    "llama": "LlamaModel",
    "mistral": "MistralModel",
    "qwen2": "Qwen2Model",
    "qwen3": "Qwen3Model",
    "gemma": "GemmaModel",
    "gemma2": "Gemma2Model",
    "gemma3_text": "Gemma3TextModel",
}
TEXT_ENCODERS = LANGUAGE_MODELS | {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModel",
    "clip_text_model": "CLIPTextModel",
    "siglip": "SiglipTextModel",
    "siglip_text_model": "SiglipTextModel",
}
MOST_FLOAT32_PARAMETERS = 1e9  # a larger language model keeps the precision of its files


def located(source: str | Path) -> str:
    """A folder or a Hub id as the libraries take it. They do not expand `~`."""
    return os.path.expanduser(source)  # noqa: PTH111 - on Windows, a Path would turn an id's slash round


def load_whole(kind: Any, source: str | Path, **options: Any) -> Any:
    """Load a diffusers or transformers model, which would otherwise only warn about weights that its file lacks."""
    try:
        model, report = kind.from_pretrained(located(source), use_safetensors=True, output_loading_info=True, **options)
    except (RuntimeError, ValueError, SafetensorError) as error:  # each library has its own way to say so
        raise UserError(f"The weights in {source} are damaged, or do not match their config: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source} lacks {len(missing)} weights, such as {missing[0]}.")
    return model.eval().requires_grad_(False)


def hub_id(source: str | None) -> str | None:
    """How a pretrained part may be named in public: by its Hub id, never by a local path or a URL."""
    if not source or "://" in source or Path(source).expanduser().exists():
        return None
    return source


def refuse_if_gated(source: str, error: BaseException | None) -> None:
    """The libraries wrap the Hub's refusal in errors of their own."""
    while error is not None:
        if isinstance(error, GatedRepoError):
            raise UserError(
                f"{source} is gated. Accept its licence at https://huggingface.co/{source}, then log in to the same"
                " account with `hf auth login` (or set HF_TOKEN) and run this again."
            ) from error
        error = error.__cause__ or error.__context__


def download(repo: str, patterns: Sequence[str], **options: Any) -> Path:
    """The folder with those of a repo's files that match."""
    known = {name: options[name] for name in DOWNLOAD_OPTIONS if name in options}
    try:
        return Path(snapshot_download(repo, allow_patterns=list(patterns), **known))
    except (HFValidationError, RepositoryNotFoundError, LocalEntryNotFoundError) as error:
        refuse_if_gated(repo, error)
        problem = "is neither a folder nor a repo on the Hub that can be reached with your login"
        raise UserError(f"{repo!r} {problem}: {error}") from error


def stored_dtype(weights: Path) -> torch.dtype:
    """That of most weights in a file, or in a model's folder. Those in 8 bits need a wider one to compute in."""
    kinds: Counter[str] = Counter()
    for path in [weights] if weights.is_file() else weight_files(weights):
        with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:  # loading will say what is wrong
            kinds.update(file.get_slice(name).get_dtype() for name in file.offset_keys())
    usual = max(kinds, key=kinds.__getitem__, default="F32")
    return {"F32": torch.float32, "F16": torch.float16}.get(usual, torch.bfloat16)


def resolved_dtype(asked: Precision, component: str, weights: Path) -> torch.dtype:
    """With "auto", a model keeps the precision of its files. A VAE does not: it is small, and rounding shows."""
    if isinstance(asked, dict):
        asked = asked.get(component, asked.get("default"))
    if asked == "auto" and component != "vae":
        return stored_dtype(weights)
    return asked if isinstance(asked, torch.dtype) else torch.float32


def find_config(source: str, part: str, named: str) -> tuple[dict[str, Any], str | None]:
    """A diffusers model's config and subfolder, whether it stands alone or is the `part` of a pipeline."""
    read = modeling_mmdit.MMDiTTransformer2DModel.load_config  # any model's reads any config.json
    with contextlib.suppress(OSError, HFValidationError):
        return read(located(source)), None
    try:
        return read(located(source), subfolder=part), part
    except (OSError, HFValidationError) as error:
        refuse_if_gated(source, error)
        raise UserError(f"{named} is no folder or Hub repo with a {part}: {error}") from error


def load_vae(source: str) -> ModelMixin:
    """A diffusers autoencoder, on its own or inside a pipeline."""
    config, subfolder = find_config(source, "vae", f"--vae {source}")
    kind = config.get("_class_name")
    if kind not in AUTOENCODERS:
        raise UserError(f"--vae {source} is a {kind}; use one of: {', '.join(AUTOENCODERS)}.")
    return load_whole(getattr(diffusers, kind), source, subfolder=subfolder)


def quiet_transformers(extra: str) -> ModuleType:
    transformers = require("transformers", extra)
    transformers.logging.set_verbosity_error()  # it would list every weight of the parts that are not loaded
    transformers.logging.disable_progress_bar()
    return transformers


def model_type(source: str, flag: str, extra: str) -> str:
    """The family of a transformers model."""
    try:
        return quiet_transformers(extra).AutoConfig.from_pretrained(located(source), trust_remote_code=False).model_type
    except (OSError, ValueError) as error:
        refuse_if_gated(source, error)
        raise UserError(f"{flag} {source} is no folder or Hub repo that can be reached: {error}") from error


def load_tokenizer(source: str | Path, named: str) -> "PreTrainedTokenizerBase":
    try:
        tokenizer = quiet_transformers("text").AutoTokenizer.from_pretrained(
            located(source), trust_remote_code=False, padding_side="right"
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"The tokenizer of {named} cannot be loaded: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:  # transformers makes an empty one when files are missing
        raise UserError(f"{named} has no tokenizer files.")
    return tokenizer


def load_text_encoder(source: str) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """The part of a model that encodes text, and its tokenizer."""
    family = model_type(source, "--text_encoder", "text")
    if family not in TEXT_ENCODERS:
        raise UserError(f"--text_encoder {source} is a {family} model; use one of: {', '.join(TEXT_ENCODERS)}.")
    kind = getattr(quiet_transformers("text"), TEXT_ENCODERS[family])
    tokenizer = load_tokenizer(source, f"--text_encoder {source}")
    if family not in LANGUAGE_MODELS:
        return load_whole(kind, source, dtype="float32"), tokenizer
    encoder = load_whole(kind, source, dtype="auto", use_cache=False)
    if encoder.num_parameters() <= MOST_FLOAT32_PARAMETERS:
        encoder.float()
    tokenizer.chat_template = None  # prompts go in as they are
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return encoder, tokenizer
