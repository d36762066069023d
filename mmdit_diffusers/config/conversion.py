"""Turning what a Python caller or a YAML file gives for a flag into the flag's own type."""

import contextlib
import numbers
import os
from pathlib import Path
from types import NoneType, UnionType
from typing import Literal, Union, get_args, get_origin

from ..errors import UserError

BOOLEAN_WORDS = {
    **dict.fromkeys(["true", "yes", "t", "y", "1"], True),
    **dict.fromkeys(["false", "no", "f", "n", "0"], False),
}
TYPE_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    Path: "a path",
}


def convert(name: str, value: object, annotation: object) -> object:
    """`value` as the type that `annotation` asks for. Text is read as it would be on the command line."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, UnionType):
        [required] = [argument for argument in arguments if argument is not NoneType]
        return None if value is None else convert(name, value, required)
    if origin is list:
        if value is None:
            return []
        items = value if isinstance(value, list | tuple) else [value]
        return [convert(name, item, arguments[0]) for item in items]
    if origin is Literal:
        if value not in arguments:
            raise UserError(f"--{name} must be one of {', '.join(arguments)}, not {value!r}.")
        return value
    with contextlib.suppress(ValueError, KeyError, OverflowError):
        return convert_scalar(value, annotation)
    raise UserError(f"--{name} must be {TYPE_NAMES[annotation]}, not {value!r}.")


def convert_scalar(value: object, kind: object) -> object:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return read_text(value, kind)
    if isinstance(value, bool):
        if kind is bool:
            return value
    elif isinstance(value, numbers.Real):
        if kind is float:
            return float(value)
        if kind is int and float(value).is_integer():
            return int(value)  # type: ignore[call-overload]
    raise ValueError(value)


def read_text(text: str, kind: object) -> object:
    if kind is bool:
        return BOOLEAN_WORDS[text.lower()]
    if kind is int:
        return int(text)
    if kind is float:
        return float(text)
    if kind is Path:
        if not text:
            raise ValueError("An empty path would mean the current folder.")
        return Path(text).expanduser()
    return text
