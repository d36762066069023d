"""What decides a picture: its subject, its noise, and the settings that it shares with its batch."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..pipeline_mmdit import AttributeValues
from .noise import Noise


@dataclass(frozen=True)
class Subject:
    condition: str = ""  # a class's name or a prompt, whichever the pipeline follows
    attributes: AttributeValues = field(default_factory=dict)
    control: Path | None = None


@dataclass(frozen=True)
class Plan:
    subject: Subject
    noise: Noise
    other: Subject | None = None  # in a morph, the subject that also has a say,
    other_share: float = 0.0  # of at most a half


@dataclass(frozen=True)
class Settings:
    """Named as the flags of `mmdit sample` are. None leaves the choice to the pipeline."""

    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    negative_prompt: str | None = None
    height: int | None = None
    width: int | None = None
    image: Path | None = None
    mask_image: Path | None = None
    strength: float | None = None
    lora_scale: float | None = None


def series(subjects: Sequence[Subject], repeats: int, seed: int, first: int = 0) -> Iterator[Plan]:
    """`repeats` pictures of each subject, numbered from `first`."""
    for index in range(len(subjects) * repeats):
        yield Plan(subjects[index // repeats], Noise.of(seed, first + index))


def variations(originals: Sequence[Plan], repeats: int, distance: float, seed: int, first: int = 0) -> Iterator[Plan]:
    """`repeats` pictures like each original, numbered from `first`."""
    for index in range(len(originals) * repeats):
        original = originals[index // repeats]
        yield replace(original, noise=original.noise.varied(distance, seed, first + index))


def between(start: Plan, end: Plan, share: float) -> Plan:
    """Numbers that both subjects have take a value in between. If more than those differs, both have a say."""
    noise = start.noise.towards(end.noise, share)
    numbers = {
        name: value + share * (end.subject.attributes[name] - value)
        for name, value in start.subject.attributes.items()
        if isinstance(value, float) and name in end.subject.attributes
    }
    first = replace(start.subject, attributes={**start.subject.attributes, **numbers})
    last = replace(end.subject, attributes={**end.subject.attributes, **numbers})
    if first == last:
        return Plan(first, noise)
    if share <= 0.5:
        return Plan(first, noise, last, share)
    return Plan(last, noise, first, 1 - share)


def morph(keys: Sequence[Plan], frames: int) -> Iterator[Plan]:
    """From each key to the next in `frames` pictures, of which those two are the first and the last."""
    yield keys[0]
    for start, end in itertools.pairwise(keys):
        for frame in range(1, frames - 1):
            yield between(start, end, frame / (frames - 1))
        yield end
