"""The sampler that the page draws with: that of a pipeline, or of a run's newest checkpoint."""

import threading
from collections.abc import Callable
from pathlib import Path

from ..drawing.sampler import Sampler
from ..errors import UserError
from .runs import WatchedRun


class Models:
    def __init__(self, source: str, open_sampler: Callable[[str], Sampler]) -> None:
        self.source = source
        self.run = WatchedRun.at(source)
        self.open_sampler = open_sampler
        self.lock = threading.Lock()
        self.loaded: Sampler | None = None
        self.version: tuple[int, Path] | None = None

    def is_ready(self) -> bool:
        return self.run is None or self.run.newest_pipeline() is not None

    def newest(self) -> Sampler:
        """A checkpoint is loaded only when somebody draws."""
        with self.lock:
            version = self.run.newest_pipeline() if self.run else None
            if self.run and version is None:
                raise UserError("The run has no checkpoint yet. Drawing starts with its first.")
            if self.loaded is None or version != self.version:
                self.loaded = None  # so that two are never in memory
                self.loaded = self.open_sampler(str(version[1]) if version else self.source)
                self.version = version
            if "prompt_embeds" in self.loaded.pipe.inputs:
                raise UserError("This pipeline has no text encoder, so it can only be called in Python.")
            return self.loaded
