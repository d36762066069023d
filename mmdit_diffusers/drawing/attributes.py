"""Attributes as the words NAME=VALUE of a command line."""

import json
import math
from collections.abc import Sequence

from ..errors import UserError
from ..pipeline_mmdit import Attribute, some_of

Value = float | str | list[str] | None


def parse_number(name: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"The attribute {name!r} takes a number, not {text!r}.")
    return number


def parse_tags(name: str, text: str) -> list[str]:
    """Separated by commas, or as a JSON list, which may be empty or have commas in its tags."""
    if not text.startswith("["):
        return [tag.strip() for tag in text.split(",")]
    try:
        return [str(tag) for tag in json.loads(text)]
    except ValueError as error:
        raise UserError(f'The attribute {name!r} takes tags, as a,b or ["a", "b"], not {text!r}.') from error


def parse_value(attribute: Attribute, text: str) -> Value:
    """No text leaves the attribute to the model."""
    if not text:
        return None
    if attribute.kind == "number":
        return parse_number(attribute.name, text)
    value = parse_tags(attribute.name, text) if attribute.kind == "tags" else text
    attribute.features(value)  # refuses what training never saw
    return value


def parse_attributes(words: Sequence[str], attributes: Sequence[Attribute]) -> dict[str, list[Value]]:
    """The values that are given for each name, in order."""
    if words and not attributes:
        raise UserError("This model was not trained with attributes, so it takes no --attributes.")
    given: dict[str, list[Value]] = {}
    for word in words:
        named = [attribute for attribute in attributes if word.lstrip().startswith(f"{attribute.name}=")]
        if not named:
            names = some_of([attribute.name for attribute in attributes])
            raise UserError(f"--attributes takes NAME=VALUE with a name among {names}, not {word!r}.")
        attribute = max(named, key=lambda attribute: len(attribute.name))  # a name may itself hold a =
        text = word.lstrip().removeprefix(f"{attribute.name}=")
        given.setdefault(attribute.name, []).append(parse_value(attribute, text))
    return given


def spell_attribute(name: str, value: Value) -> str:
    if value is None:
        return f"{name}="
    if not isinstance(value, list):
        return f"{name}={value}"
    joined = ",".join(value)
    if joined.startswith("[") or [tag.strip() for tag in joined.split(",")] != value:
        joined = json.dumps(value, ensure_ascii=False)
    return f"{name}={joined}"
