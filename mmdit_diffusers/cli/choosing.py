"""From the flags of `mmdit sample` to the plans of its pictures."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..data.decoding import IMAGE_SUFFIXES
from ..data.listing import is_system_litter
from ..drawing.attributes import Value, parse_attributes
from ..drawing.noise import Noise
from ..drawing.plans import Plan, Subject, morph, series, variations
from ..drawing.sampler import example_prompt, follows, usual_count
from ..errors import UserError
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import some_of
from .flags import SampleFlags

GRID_IMAGES = 160  # about the most that a default grid holds
UNCONDITIONAL_IMAGES = 64
LONGEST_ROW = 32
MOST_SUBJECTS = 10**6


@dataclass
class Choice:
    plans: Iterable[Plan]
    count: int
    columns: int  # of a grid
    keys: Sequence[Plan] = ()  # of a morph


def chosen_conditions(pipe: MMDiTPipeline, flags: SampleFlags) -> list[str]:
    """The prompts or class names. An unconditional model has one, which is empty."""
    takes_text = bool(pipe.transformer.config.text_dim)
    names = pipe.class_names
    if flags.prompt and not takes_text:
        remedy = "; use --class_labels" if names else ""
        raise UserError(f"This model was not trained on text, so it takes no prompt{remedy}.")
    if flags.class_labels and not names:
        raise UserError("This model has no classes, so it takes no --class_labels.")
    if takes_text:
        # A picture that is given must not be steered towards a subject that nobody asked for.
        return flags.prompt or ["" if flags.image or flags.control_image else example_prompt(pipe)]
    if not flags.class_labels:
        return names or [""]
    words = [word if word in names else word.strip() for word in flags.class_labels]
    labels = [int(word) if word not in names and word.isdecimal() else word for word in words]
    return [names[index] for index in pipe.class_ids(labels)]


def pictures_in(folder: Path) -> list[Path]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    files = [path for path in files if not any(map(is_system_litter, path.relative_to(folder).parts))]
    pictures = [path for path in files if path.suffix.lower() in {*IMAGE_SUFFIXES, ".npy"}]
    if not pictures:
        raise UserError(f"--control_image {folder} holds no pictures.")
    if others := sorted(set(files) - set(pictures)):
        print(f"Left out {len(others):,} files that are no pictures: {some_of([path.name for path in others])}")
    return pictures


def chosen_controls(pipe: MMDiTPipeline, flags: SampleFlags) -> Sequence[Path | None]:
    if "control_image" not in pipe.inputs:
        if flags.control_image:
            raise UserError("This model was not trained on pairs, so it takes no --control_image; see --image.")
        return [None]
    if not flags.control_image:
        raise UserError("This model follows a picture: give one, or a folder of them, as --control_image.")
    controls = []
    for path in map(Path.expanduser, flags.control_image):
        if not path.exists():
            raise UserError(f"--control_image {path} does not exist.")
        controls += pictures_in(path) if path.is_dir() else [path]
    return controls


class Options:
    """The values that the flags give for each part of a subject."""

    def __init__(self, pipe: MMDiTPipeline, flags: SampleFlags) -> None:
        self.conditions = chosen_conditions(pipe, flags)
        self.attributes = parse_attributes(flags.attributes, pipe.attributes)
        self.controls = chosen_controls(pipe, flags)
        self.noises = [Noise.parse(name) for name in flags.noise]
        self.lengths = [len(self.conditions), *map(len, self.attributes.values()), len(self.controls)]

    def subject(self, condition: str, values: Sequence[Value], control: Path | None) -> Subject:
        attributes = {name: value for name, value in zip(self.attributes, values, strict=True) if value is not None}
        return Subject(condition, attributes, control)

    def every_combination(self) -> list[Subject]:
        if (count := math.prod(self.lengths)) > MOST_SUBJECTS:
            raise UserError(f"The flags have {count:,} combinations, and the limit is {MOST_SUBJECTS:,}; give fewer.")
        values = itertools.product(*self.attributes.values())
        return list(itertools.starmap(self.subject, itertools.product(self.conditions, values, self.controls)))

    def side_by_side(self) -> list[Subject]:
        """The first value of each list, then the second of each, and so on. A lone value stands for all."""
        lengths = sorted({*self.lengths, len(self.noises)} - {0, 1})
        if len(lengths) > 1:
            raise UserError(f"With --morph, give each flag one value, or one for each key; they have {lengths}.")
        return [
            self.subject(
                self.conditions[key % len(self.conditions)],
                [values[key % len(values)] for values in self.attributes.values()],
                self.controls[key % len(self.controls)],
            )
            for key in range(max(lengths, default=1))
        ]


def choose_morph(options: Options, flags: SampleFlags, frames: int, first: int) -> Choice:
    subjects = options.side_by_side()
    if options.noises:
        keys = [Plan(subject, noise) for subject, noise in zip(subjects, itertools.cycle(options.noises))]
    else:
        repeats = flags.num_images_per_prompt or (2 if len(subjects) == 1 else 1)
        keys = list(series(subjects, repeats, flags.seed, first))
    if len(keys) < 2:
        raise UserError("--morph needs two pictures to go between: give two classes, prompts or values of --noise.")
    count = 1 + (len(keys) - 1) * (frames - 1)
    row = frames if len(keys) == 2 else frames - 1
    return Choice(morph(keys, frames), count, min(row, LONGEST_ROW), keys)


def in_rows(plans: Iterable[Plan], rows: int, repeats: int, rows_differ: bool) -> Choice:
    count = rows * repeats
    has_row_for_each = rows_differ and 2 < repeats <= LONGEST_ROW
    return Choice(plans, count, repeats if has_row_for_each else math.ceil(math.sqrt(count)))


def default_repeats(pipe: MMDiTPipeline, rows: int) -> int:
    return max(1, min(usual_count(pipe), GRID_IMAGES // rows))


def choose(pipe: MMDiTPipeline, flags: SampleFlags, first: int) -> Choice:
    """`first` is the number of the first picture, which decides its noise."""
    options = Options(pipe, flags)
    if flags.morph:
        return choose_morph(options, flags, flags.morph, first)
    subjects = options.every_combination()
    if flags.variation:
        noises = options.noises or [Noise.of(flags.seed, 0)]
        originals = [Plan(subject, noise) for subject in subjects for noise in noises]
        repeats = flags.num_images_per_prompt or default_repeats(pipe, len(originals))
        plans = variations(originals, repeats, flags.variation, flags.seed, first)
        return in_rows(plans, len(originals), repeats, rows_differ=True)
    if options.noises:
        plans = (Plan(subject, noise) for subject in subjects for noise in options.noises)
        return in_rows(plans, len(subjects), len(options.noises), rows_differ=True)
    rows_differ = bool(follows(pipe)) or len(subjects) > 1
    repeats = flags.num_images_per_prompt or (
        default_repeats(pipe, len(subjects)) if rows_differ else UNCONDITIONAL_IMAGES
    )
    return in_rows(series(subjects, repeats, flags.seed, first), len(subjects), repeats, rows_differ)
