"""The `mmdit` command. Nothing heavy is imported until the flags have been read."""

import gc
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from simple_parsing import ArgumentParser

from ..config.training import TrainConfig
from ..errors import UserError
from . import flags

# Each name is also a module of this package, whose `run` takes these flags.
COMMANDS: dict[str, type] = {
    "train": TrainConfig,
    "sample": flags.SampleFlags,
    "inspect": flags.InspectFlags,
    "evaluate": flags.EvaluateFlags,
    "classify": flags.ClassifyFlags,
    "convert": flags.ConvertFlags,
    "push": flags.PushFlags,
}


def config_arguments(path: Path) -> list[str]:
    """Spell a YAML file as command-line words, so that both get the same conversions and checks."""
    try:
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}  # all text: "no" and "1e-3" stay as typed
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(settings, dict):
        raise UserError(f"{path} must hold lines of the form `flag: value`.")
    known = TrainConfig.flag_names()
    words = []
    for key, value in settings.items():
        name = key.lstrip("-").replace("-", "_")
        if name not in known or isinstance(value, dict):
            raise UserError(f"{path}: `{key}` is not a flag with a value; see `mmdit train --help`.")
        if value not in ("", "null", "~", []):
            words += [f"--{name}", *map(str, value)] if isinstance(value, list) else [f"--{name}={value}"]
    return words


def parse(command: str, words: Sequence[str]) -> Any:
    def read(words: Sequence[str]) -> Any:
        parser = ArgumentParser(prog=f"mmdit {command}", allow_abbrev=False)
        parser.add_arguments(COMMANDS[command], dest="flags")
        return parser.parse_args(words).flags

    if command == "train":
        finder = ArgumentParser(add_help=False, allow_abbrev=False)
        finder.add_argument("--config", type=Path)
        if path := finder.parse_known_args(words)[0].config:
            return read([*config_arguments(path), *words])
    return read(words)


def import_command(command: str) -> Any:
    """Importing torch and diffusers makes millions of lasting objects; collecting them costs seconds, at exit too."""
    name = f"{__package__}.{command}"
    if name not in sys.modules:
        gc.disable()
        try:
            import_module(name)
        finally:
            gc.freeze()
            gc.enable()
    return sys.modules[name]


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not end a run on a console that cannot show it
        sys.stdout.reconfigure(errors="backslashreplace")
    command, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if command not in COMMANDS:
        rows = "\n".join(f"  {name:10}{kind.__doc__}" for name, kind in COMMANDS.items())
        print(f"usage: mmdit COMMAND [--help] ...\n\n{rows}")
        sys.exit(0 if command in ("-h", "--help") else f"\nerror: there is no command {command!r}.")
    try:
        given = parse(command, words)
        import_command(command).run(given)
    except (ValueError, OSError) as error:  # the two shipped files cannot import UserError, and raise these
        if sys.flags.dev_mode:
            raise
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
