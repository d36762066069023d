"""Every measure of a set of samples against the real images that they were asked to be like."""

import hashlib
import math
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..data.cache import Dataset
from ..data.encoded import to_signed, to_unit
from ..errors import UserError
from ..pictures import to_rgb
from ..pipeline_mmdit import COPIES_METRIC, PixelFormat
from .classes import ClassReport, Labelled, RidgeClassifier, class_distances, class_means, members
from .clip import ClipScorer
from .copies import Copies, CopyDetector
from .distances import distances, frechet_name, inception_score
from .features import Extractor, public_name
from .samples import IMAGES_AT_ONCE, Samples
from .search import distinct_rows
from .statistics import Statistics

FEWEST_FOR_FEATURES = 16
STANDARD_NEIGHBOURS = 10_000  # the real images for precision and recall, as in Dhariwal and Nichol 2021
PSNR_METRIC = "PSNR against the real partners (dB)"
BEST_PSNR = 100  # for an error of zero


@dataclass
class Evaluation:
    copies: Copies | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    classes: list[ClassReport] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what was not measured, and why


def without_repeats(data: Dataset, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` whose picture no earlier one has. The pictures are never all in memory."""
    first_rows: dict[bytes, int] = {}
    for row in rows:
        first_rows.setdefault(hashlib.sha256(data.images[row].tobytes()).digest(), row)
    return np.array(list(first_rows.values()))


def against_statistics(features: Tensor, reference: Statistics, extractor: Extractor) -> Evaluation:
    """All that can be measured without real images."""
    metrics = {frechet_name(extractor.name): Statistics.of(features).frechet_distance(reference)}
    note = "The other measures, and the check for copies, need the real images as --data."
    return Evaluation(metrics=metrics | inception_score(features, extractor), left_out=[note])


class Evaluator:
    """Chooses the real images. The caller draws one sample like each of `rows`, and hands them to `measure`.

    With `whole_set`, the Frechet distance is to all real images, and not only to as many as there are samples.
    """

    def __init__(self, data: Dataset, num_samples: int, device: torch.device, whole_set: bool = False) -> None:
        self.data = data
        self.device = device
        # The same for every seed, so that their features stay cached. A small set is gone through several times.
        shuffled = np.random.default_rng(0).permutation(len(data))
        self.rows = np.resize(shuffled, num_samples)
        # A repeated picture would be its own nearest neighbour, and vouch for itself when it is left out.
        chosen = shuffled[: min(num_samples, STANDARD_NEIGHBOURS) if whole_set else num_samples]
        self.real_rows = without_repeats(data, chosen)
        self.frechet_rows = self.real_rows
        if whole_set:  # a picture has a row for each of its captions
            self.frechet_rows = distinct_rows(data.images) if data.captions else np.arange(len(data))

    @property
    def has_enough_for_features(self) -> bool:
        return len(self.real_rows) >= FEWEST_FOR_FEATURES

    def real_statistics(self, extractor: Extractor) -> Statistics:
        if self.frechet_rows is self.real_rows:
            return Statistics.of(extractor.cached_features(self.data, self.real_rows))
        return extractor.cached_statistics(self.data, self.frechet_rows)

    def uncached_images(self, extractor: Extractor) -> int:
        """How many real images have yet to go through the extractor."""
        needed = {extractor.features_path(self.data, self.real_rows): len(self.real_rows)}
        if self.frechet_rows is not self.real_rows:
            needed[extractor.statistics_path(self.data, self.frechet_rows)] = len(self.frechet_rows)
        return sum(count for path, count in needed.items() if not path.exists())

    def measure(
        self,
        samples: Samples,
        extractor: Extractor | None,
        reference: Statistics | None = None,
        *,
        by_class: bool = False,
        is_paired: bool = False,
        clip_model: str | None = None,
    ) -> Evaluation:
        """`reference` stands in for the real images in the Frechet distance."""
        evaluation = Evaluation()
        if is_paired:
            evaluation.left_out.append("Copies were not counted: this model is meant to give the real partners back.")
        else:
            evaluation.copies = CopyDetector(self.data.images, self.device, self.data.has_alpha).find(samples.pixels)
        if by_class:
            evaluation.classes = self.class_reports(evaluation.copies)
        if extractor and samples.features is not None:
            self.compare_features(evaluation, samples.features, extractor, reference)
        else:
            evaluation.left_out.append(
                f"Distances, precision, recall and class accuracy need {FEWEST_FOR_FEATURES} distinct real images,"
                f" and were not measured on {len(self.real_rows)}."
            )
        if clip_model:
            self.score_captions(evaluation, samples.pixels, clip_model)
        if evaluation.copies:
            evaluation.metrics[COPIES_METRIC] = evaluation.copies.share
        else:
            evaluation.metrics[PSNR_METRIC] = self.psnr(samples.pixels)
        return evaluation

    def parts(self) -> list[slice]:
        return [slice(start, start + IMAGES_AT_ONCE) for start in range(0, len(self.rows), IMAGES_AT_ONCE)]

    def psnr(self, pixels: np.ndarray) -> float:
        """Of the mean squared error over all samples. A colour that cannot be seen does not count."""
        pixel_format = PixelFormat(**self.data.pixel_format)
        total = 0.0
        for part in self.parts():
            error = (pixel_format.to_signed(to_unit(pixels[part])) - to_signed(self.data, self.rows[part])) / 2
            total += error.square().sum().item()
        return min(BEST_PSNR, -10 * math.log10(total / pixels.size)) if total else BEST_PSNR

    def class_reports(self, copies: Copies | None) -> list[ClassReport]:
        """Of each class that was sampled, with the figures that need no features."""
        assert self.data.class_names is not None
        rows_in_class = np.bincount(self.data.conditions)
        labels = self.data.conditions[self.rows]
        shares = class_means(copies.is_copy, labels) if copies else {}
        return [
            ClassReport(self.data.class_names[label], int(rows_in_class[label]), len(places), shares.get(label))
            for label, places in members(labels).items()
        ]

    def compare_features(
        self, evaluation: Evaluation, features: Tensor, extractor: Extractor, reference: Statistics | None
    ) -> None:
        labels = self.data.conditions
        generated = Labelled(features, labels[self.rows])
        real = Labelled(extractor.cached_features(self.data, self.real_rows), labels[self.real_rows])
        reference = reference or self.real_statistics(extractor)
        evaluation.metrics |= distances(generated.features, real.features, extractor.name, reference)
        evaluation.metrics |= inception_score(features, extractor)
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

    def score_captions(self, evaluation: Evaluation, pixels: np.ndarray, clip_model: str) -> None:
        assert self.data.captions is not None
        try:
            scorer = ClipScorer(clip_model, self.device)
        except UserError as error:
            evaluation.left_out.append(f"The CLIP score was not measured. {error}")
            return
        total = 0.0
        for part in self.parts():
            captions = [self.data.captions[index] for index in self.data.conditions[self.rows[part]]]
            total += len(captions) * scorer.score(to_rgb(pixels[part], self.data.has_alpha), captions)
        evaluation.metrics[f"CLIP score ({public_name(clip_model)})"] = total / len(pixels)
