"""Reading `--config`. A value is text until its flag's type converts it, as on the command line."""

from pathlib import Path
from typing import get_origin, get_type_hints

import yaml

from ..errors import UserError
from .conversion import convert
from .training import TrainConfig

NULL_TAG = "tag:yaml.org,2002:null"


def flag_types() -> dict[str, object]:
    sections = TrainConfig.sections().values()
    return {name: kind for section in sections for name, kind in get_type_hints(section).items()}


def text_of(node: yaml.Node, key: str) -> str:
    """The text as it was typed, so that "no" and "1e-3" are not YAML's to interpret."""
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(f"`{key}` holds a list or `name: value` where text belongs. Put text with a colon in quotes.")
    if node.tag == NULL_TAG and not node.value:
        raise UserError(
            f"`{key}` has no value. Put a value that begins with # in quotes; for the default, leave the line out."
        )
    return node.value


def read_value(node: yaml.Node, name: str, kind: object) -> object:
    """None stands for the flag's default."""
    if node.tag == NULL_TAG and node.value:
        return None
    if not isinstance(node, yaml.SequenceNode):
        return convert(name, text_of(node, name), kind)
    if get_origin(kind) is not list:
        raise UserError(f"`{name}` takes one value, not a list.")
    return convert(name, [text_of(item, name) for item in node.value], kind)


def read_config(path: Path) -> dict[str, object]:
    """The flags that the file sets, by name."""
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form `flag: value`.")
    kinds = flag_types()
    flags: dict[str, object] = {}
    for key, node in document.value:
        name = str(key.value).lstrip("-").replace("-", "_")
        try:
            if name not in kinds:
                raise UserError(f"`{key.value}` is not a flag; see `mmdit train --help`.")
            if name in flags:
                raise UserError(f"`{key.value}` is given twice.")
            flags[name] = read_value(node, name, kinds[name])
        except UserError as error:
            raise UserError(f"{path}, line {key.start_mark.line + 1}: {error}") from None
    return {name: value for name, value in flags.items() if value is not None}
