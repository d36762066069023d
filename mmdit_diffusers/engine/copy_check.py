"""Measuring how many of a model's samples are copies of its training images."""

import numpy as np
import torch

from ..data.cache import Dataset
from ..evaluation.copies import COPY_RATIO, CopyDetector
from ..pipeline_mmdit import Copies, copies_too_much
from ..recipe.small_sets import UNWATCHED_PASSES
from ..tasks import Task
from ..tasks.preview import Preview
from ..tasks.trained import Trained

LEAST_SAMPLES = 16
ROUTINE_SAMPLES = 32
FINAL_SAMPLES = 128
TRAINED_IMAGES_A_SAMPLE = 500  # which keeps a short run from spending its time here
MOST_PIXELS = 2**20  # of all samples, since large ones are slow to draw and decode
# A model that copies also draws garbled copies, which the usual ratio would let pass.
WARY_RATIO = 0.75


class CopyCheck:
    def __init__(self, task: Task, data: Dataset, device: torch.device) -> None:
        self.task = task
        self.data = data
        self.detector = CopyDetector(data.thumbnails, device, data.has_alpha)

    def is_blind(self, trained_images: int) -> bool:
        """Only a stream's first samples are at hand, which will not do once it has been seen often."""
        return self.data.total > len(self.data) and trained_images > UNWATCHED_PASSES * self.data.total

    def affordable(self, count: int) -> int:
        _, height, width, _ = self.data.shape
        return max(LEAST_SAMPLES, min(count, MOST_PIXELS // (height * width)))

    def sample_count(self, trained_images: int, is_final: bool) -> int:
        """For a checkpoint."""
        wanted = FINAL_SAMPLES if is_final else ROUTINE_SAMPLES
        return self.affordable(min(wanted, trained_images // TRAINED_IMAGES_A_SAMPLE))

    def measure(self, trained: Trained, count: int, preview: Preview | None = None) -> Copies:
        """On at least `count` samples for the data's own conditions. A preview's count among them if they are such."""
        samples = preview.images if preview and preview.follows_data else self.data.images[:0]
        if len(samples) < count:
            rows = np.random.default_rng(0).integers(len(self.data), size=count - len(samples))
            samples = np.concatenate([samples, self.task.images_like(trained, self.data, rows, seed=1)])
        return Copies(share=self.detector.find(self.data.as_thumbnails(samples)).share, samples=len(samples))

    def fit_to_publish(self, preview: Preview, copies: Copies) -> Preview:
        """With a blank in place of each copy."""
        least_ratio = WARY_RATIO if copies_too_much(copies["share"]) else COPY_RATIO
        found = self.detector.find(self.data.as_thumbnails(preview.images))
        return preview.without(found.distance_ratios < least_ratio)
