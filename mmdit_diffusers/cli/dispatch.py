"""The `mmdit` command. Nothing heavy is imported until the flags have been read."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from simple_parsing import ArgumentParser

from ..config.file import read_config
from ..config.training import TrainConfig
from ..errors import UserError
from . import flags

# Each name is also a module of this package, whose `run` takes these flags.
COMMANDS: dict[str, type] = {
    "train": TrainConfig,
    "sample": flags.SampleFlags,
    "demo": flags.DemoFlags,
    "inspect": flags.InspectFlags,
    "evaluate": flags.EvaluateFlags,
    "classify": flags.ClassifyFlags,
    "convert": flags.ConvertFlags,
    "export": flags.ExportFlags,
    "push": flags.PushFlags,
}
# The two files that go into every saved pipeline cannot import UserError, so each has its own.
SHIPPED_ERRORS = {"modeling_mmdit": "ModelError", "pipeline_mmdit": "PipelineError"}


def expand_home(flags: object) -> None:
    """A shell leaves the `~` in `--flag=~/path` as it is, and that would make a folder named so."""
    for name, value in vars(flags).items():
        if is_dataclass(value):
            expand_home(value)
        elif isinstance(value, Path) and value.parts[:1] == ("~",):
            setattr(flags, name, value.expanduser())


def find_config_file(words: Sequence[str]) -> Path | None:
    finder = ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--config", type=Path)
    found, _ = finder.parse_known_args(words)
    expand_home(found)
    return found.config


def config_arguments(path: Path) -> list[str]:
    """The file as command-line words, so that later words win over it."""
    words = []
    for name, value in read_config(path).items():
        if not isinstance(value, list):
            words.append(f"--{name}={value}")
        elif value:
            words += [f"--{name}", *map(str, value)]
    return words


def parse(command: str, words: Sequence[str]) -> Any:
    """The command's flags, as its class in `COMMANDS`."""
    if command == "train" and (path := find_config_file(words)):
        words = [*config_arguments(path), *words]
    parser = ArgumentParser(prog=f"mmdit {command}", allow_abbrev=False)
    parser.add_arguments(COMMANDS[command], dest="flags")
    given = parser.parse_args(words).flags
    expand_home(given)
    return given


def silence_shutdown() -> None:
    """Frozen objects are never freed, which Triton would report at exit as pages of leaks."""
    if "triton" in sys.modules and sys.__stderr__ and not sys.flags.dev_mode:
        sys.__stderr__.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stderr__.fileno())


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Importing torch and diffusers makes millions of lasting objects; collecting them costs seconds, at exit too."""
    atexit.register(silence_shutdown)  # before the libraries' own handlers, so that it runs after them
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def import_command(command: str) -> ModuleType:
    name = f"{__package__}.{command}"
    if name not in sys.modules:
        with lasting_imports():
            import_module(name)
    return sys.modules[name]


def expected_errors() -> tuple[type[Exception], ...]:
    """Those whose message says all that a user needs. Any other is a bug, and keeps its traceback."""
    errors: list[type[Exception]] = [UserError, OSError]
    for module, name in SHIPPED_ERRORS.items():
        if loaded := sys.modules.get(f"mmdit_diffusers.{module}"):  # what was never imported has raised nothing
            errors.append(getattr(loaded, name))
    return tuple(errors)


def usage() -> str:
    rows = "\n".join(f"  {name:10}{kind.__doc__}" for name, kind in COMMANDS.items())
    return f"usage: mmdit COMMAND [--help] ...\n\n{rows}"


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a class name must not end a run on a console that cannot show it
        sys.stdout.reconfigure(errors="backslashreplace")
    if argv is None:
        argv = sys.argv[1:]
    command, *words = argv or ["--help"]
    if command in ("-h", "--help"):
        print(usage())
        sys.exit(0)
    if command not in COMMANDS:
        sys.exit(f"{usage()}\n\nerror: there is no command {command!r}.")
    try:
        given = parse(command, words)
        import_command(command).run(given)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if sys.flags.dev_mode or not isinstance(error, expected_errors()):
            raise
        sys.exit(f"error: {error}")
