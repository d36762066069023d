"""What a run makes: the model to train, what it is fed, and how it is shown and saved."""

from pathlib import Path
from typing import Protocol

import numpy as np
from torch import nn

from ..data.cache import Dataset
from ..data.draws import Draws
from ..data.fields import Batch
from ..data.source import Samples
from ..objectives import Objective
from ..storage import Json
from .preview import Preview
from .trained import Trained


class Task(Protocol):
    @property
    def model(self) -> nn.Module: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def samples(self) -> Samples:
        """The training data, encoded."""

    @property
    def draws_new_pictures(self) -> bool:
        """Unlike an autoencoder or a paired model, which are meant to give a training picture back for its input."""

    @property
    def draws_slowly(self) -> bool:
        """Whether samples cost so much that only the last checkpoint can afford a check for copies."""

    def encode(self, data: Dataset) -> Samples: ...

    def draw(self, batch: Batch, draws: Draws) -> Batch:
        """A training batch as the objective's `losses` takes it."""

    def repeated_parts(self) -> list[nn.Module]:
        """What `torch.compile` is given. Equal blocks are compiled only once."""

    def enable_gradient_checkpointing(self) -> None: ...

    def images_like(self, trained: Trained, data: Dataset, rows: np.ndarray, seed: int = 0) -> np.ndarray:
        """The model's counterpart of each of these rows, as the data is stored."""

    def preview(self, trained: Trained) -> Preview: ...

    def export(self, trained: Trained, folder: Path, record: dict[str, Json]) -> None:
        """Save what users load. `record` holds the facts for the card."""
