"""Reading `--model_config`: some of the transformer's config keys, as JSON or YAML."""

import difflib
import inspect
import json
from pathlib import Path
from typing import get_type_hints

import yaml

from .config.conversion import convert
from .errors import UserError
from .modeling_mmdit import MMDiTTransformer2DModel
from .storage import Json

SIZE_KEYS = ("patch_size", "num_layers", "num_attention_heads", "attention_head_dim", "mlp_ratio", "num_query_tokens")
MOST_SIZE = 2**14


def read_architecture(path: Path) -> dict[str, Json]:
    """A saved model's config.json will do, without the keys that describe its data."""
    try:
        parse = json.loads if path.suffix.lower() == ".json" else yaml.safe_load
        given = parse(path.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"--model_config {path} cannot be read: {error}") from error
    if not isinstance(given, dict) or not given:
        raise UserError(f"--model_config {path} must hold lines of the form `key: value`.")
    given = {str(key): value for key, value in given.items() if not str(key).startswith("_")}
    given.pop("format_version", None)
    try:
        return {key: checked(key, value) for key, value in given.items()}
    except UserError as error:
        raise UserError(f"--model_config {path}: {str(error).removeprefix('--')}") from None


def checked(key: str, value: Json) -> Json:
    kinds = get_type_hints(inspect.unwrap(MMDiTTransformer2DModel.__init__))
    del kinds["return"]
    if key not in kinds:
        similar = difflib.get_close_matches(key, kinds, 1)
        remedy = f"did you mean `{similar[0]}`?" if similar else f"the keys are {', '.join(kinds)}."
        raise UserError(f"the model has no key `{key}`; {remedy}")
    if kinds[key] in (int, float, bool, str, float | None):
        value = convert(key, value, kinds[key])  # YAML takes 1e-6 for text
    if key in SIZE_KEYS and not 0 < value <= MOST_SIZE:
        raise UserError(f"{key} must be above 0 and at most {MOST_SIZE}, not {value}.")
    return value
