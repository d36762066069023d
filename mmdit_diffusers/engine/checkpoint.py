"""A checkpoint's training state on disk."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..hub import card
from ..recipe.migration import current_settings, recipe_from_plan
from ..recipe.schema import Recipe
from ..storage import Json, digest_file, digest_values, read_json, write_json
from .budget import Progress

FORMAT_VERSION = 3
STATE = "state.json"
TENSORS = "training_state.safetensors"


class DamagedError(Exception):
    """A file is missing, or is not as it was written."""


@dataclass(frozen=True)
class Run:
    """What stays the same from a run's first step to its last."""

    id: str
    settings: dict[str, Json]  # what it was asked, which a command must repeat to carry it on
    recipe: Recipe

    @classmethod
    def from_dict(cls, stored: Mapping[str, Json], format_version: int) -> Self:
        if format_version < 3:
            recipe = recipe_from_plan(stored["plan"], stored["settings"])
            return cls(digest_values(stored["settings"], stored["plan"]), current_settings(stored["settings"]), recipe)
        return cls(stored["id"], stored["settings"], Recipe.from_dict(stored["recipe"]))


def known_format(stored: Mapping[str, Json], where: Path) -> int:
    version = stored["format_version"]
    if version > FORMAT_VERSION:
        raise UserError(f"{where} has format {version}, which needs a newer mmdit_diffusers.")
    return version


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    run: Run
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            state = read_json(folder / STATE)
            version = known_format(state, folder)
            for name, digest in state["files"].items():
                if digest_file(folder / name) != digest:
                    raise DamagedError(f"{name} is not as it was written")
            return cls(folder, Run.from_dict(state["run"], version), Progress(**state["progress"]))
        except UserError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{type(error).__name__}: {error}") from error

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Add the training state to a folder that holds the exported model, with checksums of both."""
        save_file({name: tensor.cpu() for name, tensor in tensors.items()}, self.folder / TENSORS)
        files = [path for path in self.folder.rglob("*") if path.is_file() and path.name not in card.COMPANIONS]
        state = {
            "format_version": FORMAT_VERSION,
            "run": asdict(self.run),
            "progress": asdict(self.progress),
            "files": {path.relative_to(self.folder).as_posix(): digest_file(path) for path in files},
        }
        write_json(self.folder / STATE, state)

    def load_into(self, tensors: Mapping[str, Tensor]) -> None:
        with safe_open(self.folder / TENSORS, "pt") as file:
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))
