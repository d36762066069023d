"""Every measure of a set of samples against the real images that they were asked to be like."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ..data.cache import Dataset
from ..errors import UserError
from ..pipeline_mmdit import COPIES_METRIC
from .classes import ClassReport, Labelled, RidgeClassifier, class_distances, class_means, members
from .clip import ClipScorer
from .copies import Copies, CopyDetector
from .distances import distances
from .features import Extractor, load_extractor, public_name
from .search import distinct_rows

FEWEST_FOR_FEATURES = 16


@dataclass
class Evaluation:
    copies: Copies
    metrics: dict[str, float] = field(default_factory=dict)
    classes: list[ClassReport] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what was not measured, and why


class Evaluator:
    """Chooses the real images. The caller draws one sample like each of `rows`, and hands them to `measure`."""

    def __init__(self, data: Dataset, num_samples: int, device: torch.device) -> None:
        self.data = data
        self.device = device
        # The same for every seed, so that their features stay cached. A small set is gone through several times.
        shuffled = np.random.default_rng(0).permutation(len(data))
        self.rows = np.resize(shuffled, num_samples)
        # A repeated picture would be its own nearest neighbour, and vouch for itself when it is left out.
        chosen = shuffled[:num_samples]
        self.real_rows = chosen[distinct_rows(data.images[chosen])]
        self.extractor: Extractor | None = None

    def use_features(self, name: str, size: int | None = None, weights: Path | None = None) -> None:
        """Load the extractor, unless there are too few real images for any measure that needs it."""
        if len(self.real_rows) >= FEWEST_FOR_FEATURES:
            self.extractor = load_extractor(name, self.device, size, weights)

    def measure(self, samples: np.ndarray, by_class: bool = False, clip_model: str | None = None) -> Evaluation:
        """Of uint8 samples (len(rows), H, W, C)."""
        evaluation = Evaluation(CopyDetector(self.data.images, self.device, self.data.has_alpha).find(samples))
        if by_class:
            evaluation.classes = self.class_reports(evaluation.copies)
        if self.extractor is None:
            evaluation.left_out.append(
                f"Distances, precision, recall and class accuracy need {FEWEST_FOR_FEATURES} distinct real images,"
                f" and were not measured on {len(self.real_rows)}."
            )
        else:
            self.compare_features(evaluation, samples, self.extractor)
        if clip_model:
            self.score_captions(evaluation, samples, clip_model)
        evaluation.metrics[COPIES_METRIC] = evaluation.copies.share
        return evaluation

    def class_reports(self, copies: Copies) -> list[ClassReport]:
        """Of each class that was sampled, with the figures that need no features."""
        assert self.data.class_names is not None
        rows_in_class = np.bincount(self.data.conditions)
        is_copy = copies.is_copy
        return [
            ClassReport(
                name=self.data.class_names[label],
                images=int(rows_in_class[label]),
                samples=len(places),
                copies=float(is_copy[places].mean()),
            )
            for label, places in members(self.data.conditions[self.rows]).items()
        ]

    def compare_features(self, evaluation: Evaluation, samples: np.ndarray, extractor: Extractor) -> None:
        labels = self.data.conditions
        generated = Labelled(extractor.features(samples), labels[self.rows])
        real = Labelled(extractor.cached_features(self.data, self.real_rows), labels[self.real_rows])
        evaluation.metrics |= distances(generated.features, real.features, extractor.name)
        if not evaluation.classes:
            return

        classifier = RidgeClassifier(real)
        is_right = classifier.predict(generated.features) == generated.labels
        evaluation.metrics[f"Class accuracy ({extractor.name})"] = float(is_right.mean())
        evaluation.metrics[f"Class accuracy of real images ({extractor.name})"] = classifier.leave_one_out_accuracy()
        accuracies = class_means(is_right, generated.labels)
        distance_of = class_distances(generated, real)
        for report, label in zip(evaluation.classes, accuracies, strict=True):
            report.accuracy = accuracies[label]
            report.distance = distance_of.get(label)

    def score_captions(self, evaluation: Evaluation, samples: np.ndarray, clip_model: str) -> None:
        assert self.data.captions is not None
        try:
            scorer = ClipScorer(clip_model, self.device)
        except UserError as error:
            evaluation.left_out.append(f"The CLIP score was not measured. {error}")
            return
        captions = [self.data.captions[index] for index in self.data.conditions[self.rows]]
        evaluation.metrics[f"CLIP score ({public_name(clip_model)})"] = scorer.score(samples, captions)
