"""Loading other people's models: autoencoders and text encoders."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import diffusers
from diffusers import ModelMixin
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError

from . import modeling_mmdit
from .errors import UserError, require

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

AUTOENCODERS = ("AutoencoderKL", "AutoencoderTiny", "AutoencoderDC")
# From a config's `model_type` to the class that loads only the half that encodes text.
TEXT_ENCODERS = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModel",
    "clip_text_model": "CLIPTextModel",
}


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
    """How a pretrained part may be named in public: by its Hub id, never by a local path."""
    if not source or Path(source).expanduser().exists():
        return None
    return source


def find_config(source: str, part: str, named: str) -> tuple[dict[str, Any], str | None]:
    """A diffusers model's config and subfolder, whether it stands alone or is the `part` of a pipeline."""
    read = modeling_mmdit.MMDiTTransformer2DModel.load_config  # any model's reads any config.json
    with contextlib.suppress(OSError, HFValidationError):
        return read(located(source)), None
    try:
        return read(located(source), subfolder=part), part
    except (OSError, HFValidationError) as error:
        raise UserError(f"{named} is no folder or Hub repo with a {part}: {error}") from error


def load_vae(source: str) -> ModelMixin:
    """A diffusers autoencoder, on its own or inside a pipeline."""
    config, subfolder = find_config(source, "vae", f"--vae {source}")
    kind = config.get("_class_name")
    if kind not in AUTOENCODERS:
        raise UserError(f"--vae {source} is a {kind}, not an AutoencoderKL, AutoencoderTiny or AutoencoderDC.")
    return load_whole(getattr(diffusers, kind), source, subfolder=subfolder)


def load_text_encoder(source: str) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """The text half of a T5 or CLIP model, and its tokenizer."""
    transformers = require("transformers", "text")
    transformers.logging.set_verbosity_error()  # it would list every weight of the other half
    transformers.logging.disable_progress_bar()
    try:
        family = transformers.AutoConfig.from_pretrained(located(source), trust_remote_code=False).model_type
    except (OSError, ValueError) as error:
        raise UserError(f"--text_encoder {source} is no folder or Hub repo that can be reached: {error}") from error
    if family not in TEXT_ENCODERS:
        raise UserError(f"--text_encoder {source} is a {family} model; use a T5 or CLIP one.")
    encoder = load_whole(getattr(transformers, TEXT_ENCODERS[family]), source, dtype="float32")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            located(source), trust_remote_code=False, padding_side="right"
        )
    except (OSError, ValueError) as error:
        raise UserError(f"The tokenizer of --text_encoder {source} cannot be loaded: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 2:  # transformers makes an empty one when files are missing
        raise UserError(f"--text_encoder {source} has no tokenizer files.")
    return encoder, tokenizer
