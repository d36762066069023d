"""A checkpoint's training state on disk."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from torch import Tensor

from ..errors import UserError
from ..hub import card
from ..hub.adapter import BASE_LOCATION
from ..hub.files import STATE
from ..hub.owner import RANDOM_RUN_ID
from ..recipe.migration import current_settings, recipe_from_plan
from ..recipe.schema import Recipe
from ..storage import Json, digest_file, digest_values, read_json, write_json
from . import state_files
from .budget import Progress
from .frozen import is_frozen

FORMAT_VERSION = 3
OPTIONAL = (*card.COMPANIONS, BASE_LOCATION)  # a checkpoint is whole without these


class DamagedError(Exception):
    """A file is missing, or is not as it was written."""


@dataclass(frozen=True)
class Run:
    """What stays the same from a run's first step to its last."""

    id: str
    settings: dict[str, Json]  # what it was asked, which a command must repeat to carry it on
    recipe: Recipe

    @property
    def began_in_0_2(self) -> bool:
        """Or earlier. Such a run had no id, and was given a shorter one when it was first resumed."""
        return not RANDOM_RUN_ID.fullmatch(self.id)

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


def digests(folder: Path, names: list[str]) -> dict[str, str]:
    """Several at a time, since a sharded state is many large files."""
    with ThreadPoolExecutor(8) as pool:
        return dict(zip(names, pool.map(digest_file, [folder / name for name in names]), strict=True))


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
            for name, digest in digests(folder, list(state["files"])).items():
                if digest != state["files"][name]:
                    raise DamagedError(f"{name} is not as it was written")
            return cls(folder, Run.from_dict(state["run"], version), Progress(**state["progress"]))
        except UserError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedError(f"{type(error).__name__}: {error}") from error

    def seal(self) -> None:
        """Add the progress to a folder that holds the exported model and the tensors, with checksums of both.

        Frozen weights have none. Checkpoints share those, so damage there would condemn all, for no need.
        """
        files = [path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file()]
        names = [file.as_posix() for file in files if file.name not in OPTIONAL and not is_frozen(file)]
        state = {
            "format_version": FORMAT_VERSION,
            "run": asdict(self.run),
            "progress": asdict(self.progress),
            "files": digests(self.folder, names),
        }
        write_json(self.folder / STATE, state)

    def load_into(self, tensors: Mapping[str, Tensor]) -> None:
        state_files.read_into(tensors, self.folder)
