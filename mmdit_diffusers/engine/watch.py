"""Watching for the moment at which a model starts to copy its training images."""

import enum
import functools
import math

import numpy as np

from ..evaluation.copies import CopyDetector
from ..pipeline_mmdit import copies_too_much
from ..recipe.schema import Overfitting
from ..tasks.trained import Trained
from .copy_check import CopyCheck

MOST_PICTURES = 20_000  # that the data's own share of copies is measured on
PROBE_SHARE = 0.2
MOST_PROBES = 256


def is_due(recipe: Overfitting, step: int, is_last: bool) -> bool:
    """By the step and never the clock, so that a run which resumes makes the same decisions."""
    if recipe.first_check is None:
        return False
    due = recipe.first_check
    while due < step:
        due = math.ceil(due * recipe.check_growth)
    return step == due or (is_last and step > recipe.first_check)


class Verdict(enum.Enum):
    PASSES = enum.auto()
    COPIES = enum.auto()
    NOT_FINITE = enum.auto()  # so there is no telling


class Watch:
    def __init__(self, recipe: Overfitting, copy_check: CopyCheck) -> None:
        self.recipe = recipe
        self.copy_check = copy_check

    @functools.cached_property
    def natural_share(self) -> float:
        """How many of the real pictures would pass for copies of the others. Icons often differ in one stroke."""
        data = self.copy_check.data
        detector = self.copy_check.detector
        rows = detector.index.rows[:MOST_PICTURES]  # distinct, and shuffled
        probes = min(MOST_PROBES, int(PROBE_SHARE * len(rows)))
        if not probes:
            return 0.0
        others = CopyDetector(data.thumbnails[np.sort(rows[probes:])], detector.device, data.has_alpha)
        return others.find(data.thumbnails[rows[:probes]]).share

    def exceeds(self, trained: Trained, count: int) -> bool:
        share = self.copy_check.measure(trained, self.copy_check.affordable(count))["share"]
        assert share is not None
        return copies_too_much(share) and copies_too_much(share - self.natural_share)

    def judge(self, trained: Trained) -> Verdict:
        """A few samples raise the suspicion, and more must confirm it."""
        try:
            if self.exceeds(trained, self.recipe.samples) and self.exceeds(trained, self.recipe.confirming_samples):
                return Verdict.COPIES
        except FloatingPointError:
            return Verdict.NOT_FINITE
        return Verdict.PASSES
