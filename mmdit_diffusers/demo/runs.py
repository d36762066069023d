"""A run's folder, seen from outside. Nothing here writes to it or takes its lock."""

import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ..engine.status import Status
from ..errors import UserError
from ..storage import read_json

RECORD = "run.json"
LOCK = ".lock"  # all that there is while the data is read
DEAD_SECONDS = 600  # without news, after which a run that never said so counts as stopped


def numbered(folder: Path, pattern: str) -> dict[int, Path]:
    """The entries whose names have a step in the place of the pattern's group, oldest first."""
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


@dataclass(frozen=True)
class WatchedRun:
    folder: Path

    @classmethod
    def at(cls, source: str) -> Self | None:
        folder = Path(source).expanduser()
        return cls(folder) if (folder / RECORD).is_file() or (folder / LOCK).is_file() else None

    def status(self) -> Status | None:
        return Status.read(self.folder)

    def published_step(self) -> int:
        """The step of the pipeline that the folder itself is, or 0."""
        if not (self.folder / RECORD).is_file():
            return 0
        try:
            return int(read_json(self.folder / RECORD)["published_step"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{self.folder / RECORD} is damaged, or not of a run of ours.") from error

    def is_live(self) -> bool:
        status = self.status()
        if status is None:
            return not self.published_step()
        return status.state == "running" and time.time() - status.written_at < DEAD_SECONDS

    def previews(self) -> dict[int, Path]:
        return numbered(self.folder / "previews", r"step-([0-9]+)\.png")

    def newest_pipeline(self) -> tuple[int, Path] | None:
        """With its step. A live run replaces the folder's own files one by one, but a checkpoint appears whole."""
        checkpoints = numbered(self.folder, r"checkpoint-([0-9]+)")
        published = self.published_step()
        if checkpoints and (self.is_live() or not published):
            return max(checkpoints.items())
        return (published, self.folder) if published else None
