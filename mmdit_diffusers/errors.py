"""Errors that a user can mend. The command line prints them without a traceback."""

from importlib import import_module
from types import ModuleType


class UserError(ValueError):
    """Its message names the flag or file at fault, and the remedy."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UserError(
            f'This needs {module}, from the "{extra}" extra. In a clone of the project, run: pip install ".[{extra}]"'
        ) from error
