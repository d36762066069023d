"""Whether samples show the class that they were asked for, and how each class fares."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .distances import energy_distance, mean_spacing

RIDGE = 0.03
SCORES_AT_ONCE = 2**22


@dataclass
class ClassReport:
    """A figure that the class has too few images for is None."""

    name: str
    images: int  # its rows in the data
    samples: int
    copies: float | None
    accuracy: float | None = None
    distance: float | None = None


@dataclass
class Labelled:
    features: Tensor  # (N, D)
    labels: np.ndarray  # (N,) class ids


class RidgeClassifier:
    """Least squares on one-hot targets, which are never built: there may be as many classes as images."""

    def __init__(self, real: Labelled) -> None:
        self.mean = real.features.mean(dim=0)
        self.spread = real.features.std(dim=0).mean().clamp(min=1e-12)
        self.classes, targets = np.unique(real.labels, return_inverse=True)
        self.targets = torch.from_numpy(targets)  # (N,) places in `classes`
        self.inputs = self.standardised(real.features)  # (N, D + 1)

        inputs = self.inputs.double()
        penalty = RIDGE * len(inputs) * torch.eye(inputs.shape[1])
        solved = torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T).T  # (N, D + 1)
        self.leverage = (inputs * solved).sum(dim=1).float()  # (N,) each image's say in its own score
        weights = solved.new_zeros(len(self.classes), inputs.shape[1])
        self.weights = weights.index_add_(0, self.targets, solved).float()  # (classes, D + 1)
        self.batch_size = max(1, SCORES_AT_ONCE // len(self.classes))

    def standardised(self, features: Tensor) -> Tensor:
        """With a constant 1 appended, for the bias."""
        return F.pad((features - self.mean) / self.spread, (0, 1), value=1).float()

    def predict(self, features: Tensor) -> np.ndarray:
        inputs = self.standardised(features)
        places = torch.empty(len(inputs), dtype=torch.long)
        for rows in torch.arange(len(inputs)).split(self.batch_size):
            places[rows] = (inputs[rows] @ self.weights.T).argmax(dim=1)
        return self.classes[places.numpy()]

    def leave_one_out_accuracy(self) -> float:
        """On the real images, each judged as if it had been left out of the fit."""
        correct = 0
        for rows in torch.arange(len(self.inputs)).split(self.batch_size):
            scores = self.inputs[rows] @ self.weights.T  # (B, classes)
            # These are the scores without the image, up to a positive factor for each row.
            scores[torch.arange(len(rows)), self.targets[rows]] -= self.leverage[rows]
            correct += int((scores.argmax(dim=1) == self.targets[rows]).sum())
        return correct / len(self.inputs)


def members(labels: np.ndarray) -> dict[int, np.ndarray]:
    """The places of each label that occurs."""
    order = labels.argsort(kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))


def class_means(values: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    return {label: float(values[places].mean()) for label, places in members(labels).items()}


def class_distances(generated: Labelled, real: Labelled) -> dict[int, float]:
    """For classes with two samples and two real images, in units of the mean distance between real images."""
    unit = max(mean_spacing(real.features), 1e-12)
    real_members = members(real.labels)
    found = {}
    for label, places in members(generated.labels).items():
        real_places = real_members.get(label, places[:0])
        if min(len(places), len(real_places)) >= 2:
            found[label] = energy_distance(generated.features[places], real.features[real_places]) / unit
    return found
