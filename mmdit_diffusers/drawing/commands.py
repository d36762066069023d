"""The `mmdit sample` command that draws a picture again."""

import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from .attributes import spell_attribute
from .plans import Plan, Settings
from .sampler import Sampler, follows

FileNamer = Callable[[Path], str]


def flag_words(name: str, values: Sequence[object]) -> list[str]:
    """A word that begins with a dash would be taken for a flag."""
    words = [str(value) for value in values]
    if len(words) == 1 and words[0].startswith("-"):
        return [f"--{name}={words[0]}"]
    return [f"--{name}", *(f" {word}" if word.startswith("-") else word for word in words)]


def without_repeats(values: Sequence[object]) -> Sequence[object]:
    """One value stands for all."""
    return values[:1] if all(value == values[0] for value in values) else values


def plan_words(sampler: Sampler, plans: Sequence[Plan], name_file: FileNamer) -> list[str]:
    subjects = [plan.subject for plan in plans]
    words = []
    if flag := follows(sampler.pipe):
        words += flag_words(flag, without_repeats([subject.condition for subject in subjects]))
    attributes: list[object] = []
    for name in dict.fromkeys(name for subject in subjects for name in subject.attributes):
        attributes += without_repeats([spell_attribute(name, subject.attributes.get(name)) for subject in subjects])
    if attributes:
        words += flag_words("attributes", attributes)
    if controls := [name_file(subject.control) for subject in subjects if subject.control]:
        words += flag_words("control_image", without_repeats(controls))
    return words + flag_words("noise", [plan.noise for plan in plans])


def chosen_settings(sampler: Sampler, settings: Settings, name_file: FileNamer = str) -> dict[str, object]:
    """By flag, all that a picture depends on besides its plan."""
    chosen = vars(sampler.source) | vars(settings)
    if sampler.first_size(settings) == sampler.pipe.image_shape[1:]:
        chosen |= {"height": None, "width": None}
    return {
        name: name_file(value) if isinstance(value, Path) else value
        for name, value in chosen.items()
        if value is not None and value is not False
    }


def command(
    sampler: Sampler, settings: Settings, plans: Sequence[Plan], name_file: FileNamer = str, **more_flags: object
) -> str:
    """For one plan; or with `morph`, for the morph through several. It is quoted for a POSIX shell."""
    flags = chosen_settings(sampler, settings, name_file) | more_flags
    words = ["mmdit", "sample", str(flags.pop("pipeline")), *plan_words(sampler, plans, name_file)]
    short_names = {"num_inference_steps": "steps", "guidance_scale": "guidance"}
    for name, value in flags.items():
        words += [f"--{name}"] if value is True else flag_words(short_names.get(name, name), [value])
    return shlex.join(words)
