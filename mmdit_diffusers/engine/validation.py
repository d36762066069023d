"""Measurements on held-out images during training."""

import itertools

import torch
from torch import nn

from ..data.cache import Dataset
from ..data.source import BatchSource, Samples
from ..errors import UserError
from ..evaluation.distances import frechet
from ..evaluation.features import load_extractor
from ..inputs import Inputs
from ..recipe.schema import HeldOut
from ..tasks import Task
from ..tasks.trained import Trained
from .runtime import Runtime


def split_held_out(task: Task, inputs: Inputs, held_out: HeldOut) -> tuple[Samples, Samples]:
    """The samples to train on, and those to validate on: of the data's own split, or else taken out of training."""
    if inputs.held_out:
        _, chosen = task.encode(inputs.held_out).split(held_out.most)
        return task.samples, chosen
    if len(task.samples) < 4:
        raise UserError("--validation_steps needs at least 4 images.")
    count = max(2, int(held_out.share * len(task.samples)))
    return task.samples.split(min(held_out.most, count))


class Validation:
    """`samples` are rows of `data`. The same noise is used every time, so that changes are the model's."""

    def __init__(
        self, task: Task, data: Dataset, samples: Samples, features: str, runtime: Runtime, batch_size: int
    ) -> None:
        self.task = task
        self.data = data
        self.runtime = runtime
        self.rows = samples.rows.numpy()
        batch_size = min(len(samples), batch_size)
        self.source = BatchSource(samples, runtime.device, batch_size, range(batch_size))
        self.extractor = load_extractor(features, runtime.device, channels=data.shape[3], alpha=data.has_alpha)
        self.real_features = self.extractor.features(data.images[self.rows])

    @torch.no_grad()
    def loss(self, model: nn.Module) -> float:
        objective = self.task.objective
        count = len(self.rows) // self.source.batch_size
        total = torch.zeros((), device=self.runtime.device)
        for batch, draws in itertools.islice(self.source.batches(0), count):
            drawn = objective.draw(batch, draws)
            with self.runtime.autocast():
                total += sum(objective.losses(model, drawn).values())
        return total.item() / count

    def measure(self, trained: Trained) -> dict[str, float]:
        features = self.extractor.features(self.task.images_like(trained, self.data, self.rows))
        return {
            "held_out_loss": self.loss(trained.model),
            f"frechet_{self.extractor.name}_{len(self.rows)}_samples": frechet(features, self.real_features),
        }
