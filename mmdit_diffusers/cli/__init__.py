"""The `mmdit` command: one module for each subcommand, with a `run` that takes its flags."""

from .dispatch import main

__all__ = ["main"]
