"""Measurements on held-out images during training."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from ..data.batches import Batches, Samples
from ..errors import UserError
from ..evaluation.distances import frechet
from ..evaluation.features import load_extractor
from ..evaluation.generation import generate_like
from ..objectives import Objective
from .parts import Parts
from .products import PipelineProduct, Product
from .team import Team

MOST_SAMPLES = 512
HELD_OUT_SHARE = 0.05


class Validation:
    """Uses the data's own held-out split, or else takes a few rows out of `training`."""

    def __init__(self, parts: Parts, product: Product, training: Samples, team: Team, batch_size: int) -> None:
        self.product, self.team, own = product, team, parts.held_out()
        self.data = own or parts.data
        if len(self.data) < (2 if own else 4):
            raise UserError("--validation_steps needs at least 4 images.")
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(self.data)))
        count = min(MOST_SAMPLES, len(order) if own else max(2, int(HELD_OUT_SHARE * len(order))))
        self.rows = order[:count].sort().values
        if not own:
            training.rows = order[count:].sort().values
        samples = replace(product.samples(own) if own else training, rows=self.rows)
        self.batches = Batches(samples, team.device, min(count, batch_size), range(min(count, batch_size)))
        self.extractor = load_extractor(parts.flags.validation_features, team.device)
        self.real = self.extractor.features(self.data.images[self.rows.numpy()])

    @torch.no_grad()
    def measure(self, averaged: nn.Module, objective: Objective) -> dict[str, float]:
        """The same noise is used every time, so that changes are the model's."""
        batches = zip(range(len(self.rows) // self.batches.batch_size), self.batches.starting_at(0), strict=False)
        with self.team.accelerator.autocast():
            losses = [objective.loss(averaged, objective.draw(*batch)) for _, batch in batches]
        values = {"held_out_loss": torch.stack(losses).mean().item()}
        if isinstance(self.product, PipelineProduct):
            with self.team.accelerator.autocast():
                images = generate_like(self.product.using(averaged), self.data, self.rows.numpy(), seed=0)
            name = f"frechet_{self.extractor.name}_{len(self.rows)}_samples"
            values[name] = frechet(self.extractor.features(images), self.real)
        return values
