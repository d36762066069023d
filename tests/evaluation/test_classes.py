import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmdit_diffusers.evaluation import classes
from mmdit_diffusers.evaluation.classes import Labelled, RidgeClassifier, class_distances


def random_features(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_class_accuracy_is_not_flattered_by_fitting():
    labels = np.arange(200) % 4
    real, generated = random_features(2, 200, 150)
    classifier = RidgeClassifier(Labelled(real, labels))
    assert classifier.leave_one_out_accuracy() < 0.35
    assert (classifier.predict(generated) == labels).mean() < 0.35

    signal = torch.zeros(200, 150)
    signal[:, :80] = 2 * torch.eye(4).repeat_interleave(20, dim=1)[labels]
    classifier = RidgeClassifier(Labelled(real + signal, labels))
    assert classifier.leave_one_out_accuracy() > 0.95
    assert (classifier.predict(generated + signal) == labels).mean() > 0.95


def test_leave_one_out_accuracy_is_that_of_fitting_again(monkeypatch):
    monkeypatch.setattr(classes, "SCORES_AT_ONCE", 21)
    labels = np.array([2, 5, 9])[np.arange(60) % 3]
    classifier = RidgeClassifier(Labelled(random_features(60, 10) + torch.eye(10)[labels], labels))
    inputs = classifier.inputs.double().numpy()
    targets = np.eye(10)[labels]
    correct = 0
    for row in range(60):
        others = np.delete(inputs, row, axis=0)
        gram = others.T @ others + classes.RIDGE * 60 * np.eye(11)
        weights = np.linalg.solve(gram, others.T @ np.delete(targets, row, axis=0))
        correct += (inputs[row] @ weights).argmax() == labels[row]
    assert 20 < correct < 55
    assert classifier.leave_one_out_accuracy() == correct / 60


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_memory_does_not_grow_with_classes_times_samples():
    count = 8000
    real = Labelled(random_features(count, 4), np.arange(count))
    with LargestTensor() as largest:
        classifier = RidgeClassifier(real)
        classifier.predict(real.features)
        classifier.leave_one_out_accuracy()
        class_distances(real, real)
    assert count < largest.values < count * count / 10


def test_the_distance_of_a_class_does_not_depend_on_its_size():
    sizes = [3] * 200 + [100] * 6
    labels = np.arange(len(sizes)).repeat(sizes)
    real, generated = random_features(2, len(labels), 16)

    def small_and_large(features):
        found = list(class_distances(Labelled(features, labels), Labelled(real, labels)).values())
        return np.mean(found[:200]), np.mean(found[200:])

    assert small_and_large(generated) == pytest.approx((0, 0), abs=0.02)
    small, large = small_and_large(generated + 1)
    assert large > 0.3
    assert small == pytest.approx(large, rel=0.1)


def test_a_class_with_one_image_has_no_distance():
    generated = Labelled(random_features(6, 4), np.array([0, 0, 1, 1, 2, 2]))
    real = Labelled(random_features(3, 4, seed=1), np.array([0, 1, 1]))
    assert list(class_distances(generated, real)) == [1]
