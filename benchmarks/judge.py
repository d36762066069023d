"""A judge for any labelled data: a small classifier trained on the spot, which takes no part in any other training."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmdit_diffusers.data.cache import Dataset
from mmdit_diffusers.data.encoded import to_unit
from mmdit_diffusers.evaluation.distances import frechet

STEPS, BATCH, REFERENCE = 600, 96, 10_000


class Judge:
    def __init__(self, data: Dataset) -> None:
        torch.manual_seed(0)
        order, labels = np.random.default_rng(1).permutation(len(data)), torch.from_numpy(data.conditions)
        self.body = nn.Sequential()
        for inputs, outputs in [(data.shape[3], 32), (32, 64), (64, 128)]:
            self.body.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.GELU()])
        self.body.extend([nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(16 * 128, 64)])
        self.head = nn.Sequential(nn.GELU(), nn.Linear(64, int(labels.max()) + 1))
        whole = nn.Sequential(self.body, self.head)
        optimizer = torch.optim.AdamW(whole.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, STEPS)
        for rows in np.resize(order, (STEPS, BATCH)):
            optimizer.zero_grad()
            F.cross_entropy(whole(to_unit(data.images[rows]) * 2 - 1), labels[rows]).backward()
            optimizer.step()
            schedule.step()
        whole.eval().requires_grad_(False)
        self.reference = self.features(to_unit(data.images[order[:REFERENCE]]))

    def features(self, images: Tensor) -> Tensor:
        return torch.cat([self.body(part * 2 - 1) for part in images.split(250)])

    def score(self, images: Tensor, labels: Tensor) -> dict[str, float]:
        features = self.features(images)
        accuracy = (self.head(features).argmax(1) == labels).float().mean().item()
        return {"fd": frechet(features, self.reference), "accuracy": accuracy}
