"""`progress.json`, by which other programs follow a live run. Reading it imports no torch."""

import contextlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, Self

from ..storage import PARTIAL, read_json

STATUS = "progress.json"

RunState = Literal["running", "stopped", "finished"]


@dataclass(frozen=True)
class Status:
    state: RunState  # a run that was killed outright stays "running", and only `written_at` tells
    step: int
    share: float  # of the budget
    seconds: float  # over all starts of the command
    seconds_left: float | None  # unknown until a step has been timed
    images_per_second: float
    losses: list[list[float]]  # step, loss
    copies: float | None  # the share of copies among the latest samples that were checked
    written_at: float  # as `time.time` gives it

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the run has not begun to train, or the file is not of ours."""
        try:
            return cls(**read_json(folder / STATUS))
        except (OSError, ValueError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        """It is only news. So unlike a checkpoint it never waits for the disk or for a reader, and never fails."""
        partial = folder / f"{PARTIAL}{STATUS}"
        with contextlib.suppress(OSError):
            try:
                partial.write_text(json.dumps(asdict(self)))
                partial.replace(folder / STATUS)
            finally:
                partial.unlink(missing_ok=True)
