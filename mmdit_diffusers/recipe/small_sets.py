"""What a run does about having few pictures. It all follows from the number of passes that the budget pays for."""

import math
from dataclasses import replace

import numpy as np

from ..data.cache import Dataset
from . import schema
from .sizing import MOST_PASSES, Plan, Planner

AUGMENTATION = schema.Augmentation(
    probability=0, zoom_std=0.2, most_degrees=30, shift_std=0.125, colour_std=0.12, text_noise=0
)
PLAIN_PASSES = 25  # over the data, up to which a run is not augmented
CRAMPED_PLAIN_PASSES = 150  # a cramped model memorises late, and has no capacity to spare for changed pictures
FULL_AUGMENTATION = 0.7  # at the most passes
MOST_AUGMENTATION = 0.9
UNWATCHED_PASSES = 50
MOST_TEXT_NOISE = 2.0
FULL_TEXT_NOISE_FROM = 0.2  # the probability of augmentation
RARE_SHARE = 0.25  # of the mean size of a class
MOST_REPEATS = 5


def against_memorising(recipe: schema.Recipe, planner: Planner, plan: Plan) -> schema.Recipe:
    """The more often each image is seen, the more it takes to keep the model from learning it by heart."""
    data = planner.inputs.data
    steps_a_pass = data.total / plan.batch_size
    passes = plan.steps / steps_a_pass
    overfitting = schema.Overfitting(
        most_steps=planner.most_steps(plan.batch_size),
        first_check=None if data.is_paired else max(30, math.ceil(UNWATCHED_PASSES * steps_a_pass)),
        check_growth=1.3,
        samples=48,
        confirming_samples=192,
    )
    repeats = rare_class_repeats(data, passes)
    recipe = replace(recipe, overfitting=overfitting, batching=replace(recipe.batching, class_repeats=repeats))
    most_seen = passes * math.sqrt(max(repeats.values(), default=1))  # between the rare pictures' need and the rest's
    plain_passes = CRAMPED_PLAIN_PASSES if planner.is_cramped(plan.size) else PLAIN_PASSES
    risk = math.log(max(1, most_seen / plain_passes)) / math.log(MOST_PASSES / plain_passes)
    return with_augmentation(recipe, data, round(min(MOST_AUGMENTATION, FULL_AUGMENTATION * risk**2), 2))


def rare_class_repeats(data: Dataset, passes: float) -> dict[str, int]:
    """A rare class is learnt last. In a short run it is shown more often, though not so often that it is copied."""
    if not data.class_names or data.stream:
        return {}
    counts = np.bincount(data.conditions, minlength=len(data.class_names))
    most = min(MOST_REPEATS, int(MOST_PASSES / 2 / passes))
    if most < 2:
        return {}
    usual = counts.mean()
    return {
        name: min(most, round(math.sqrt(usual / count)))
        for name, count in zip(data.class_names, counts.tolist(), strict=True)
        if 0 < count < RARE_SHARE * usual
    }


def with_augmentation(recipe: schema.Recipe, data: Dataset, probability: float) -> schema.Recipe:
    if probability <= 0:
        return replace(recipe, augmentation=None)
    strength = min(1, probability / FULL_TEXT_NOISE_FROM) * share_with_own_caption(data)
    text_noise = round(MOST_TEXT_NOISE * strength, 2)
    return replace(recipe, augmentation=replace(AUGMENTATION, probability=probability, text_noise=text_noise))


def share_with_own_caption(data: Dataset) -> float:
    """A caption that has only one picture is a key to it."""
    if not data.captions:
        return 0.0
    return float((np.bincount(data.conditions)[data.conditions] == 1).mean())
