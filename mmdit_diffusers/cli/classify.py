"""`mmdit classify`: name the class of image files, or measure the accuracy on labelled data."""

import numpy as np
from torch import Tensor

from ..data.encoded import to_unit
from ..data.formats import Formats
from ..data.load import check_usable, load, load_split, reading_report
from ..data.single import frame_for
from ..evaluation.classification import best_classes
from ..evaluation.generation import default_batch_size
from ..pipeline import MMDiTPipeline
from ..pipeline_mmdit import read_images
from .flags import ClassifyFlags
from .loading import framed_for, known_classes, mixed_precision, open_pipeline


def class_names_of(images: Tensor, pipe: MMDiTPipeline, flags: ClassifyFlags) -> list[str]:
    batch_size = flags.batch_size or default_batch_size(pipe)
    with mixed_precision(pipe, flags):
        found = best_classes(pipe, images, flags.trials, batch_size, flags.seed)
    names = pipe.class_names
    return [names[index] for index in found]


def classify_files(pipe: MMDiTPipeline, flags: ClassifyFlags) -> None:
    channels, height, width = pipe.image_shape
    images = read_images([frame_for(pipe, path, (height, width), flags=flags) for path in flags.images], channels)
    for path, name in zip(flags.images, class_names_of(images, pipe, flags), strict=True):
        print(f"{path}\t{name}")


def measure_accuracy(pipe: MMDiTPipeline, flags: ClassifyFlags) -> None:
    formats = Formats(Formats.of_pipeline(pipe).image)  # any attributes are left to the model, as for a lone file
    held_out = load_split(flags.data, flags, held_out=True, formats=formats)
    data = held_out or load(flags.data, flags, formats=formats)
    check_usable(data, flags)
    names = known_classes(pipe, data)
    for line in reading_report(data):
        print(line)
    rows = np.sort(np.random.default_rng(0).permutation(len(data))[: flags.num_samples])
    found = class_names_of(to_unit(data.images[rows]), pipe, flags)
    right = sum(name == names[index] for name, index in zip(found, data.conditions[rows], strict=True))
    split = "the held-out split" if held_out else "the data, which has no held-out split"
    print(f"Accuracy: {right / len(rows):.3f} ({right:,} of {len(rows):,} images from {split})")


def run(flags: ClassifyFlags) -> None:
    pipe = open_pipeline(flags.pipeline, flags.device, flags.mixed_precision)
    flags = framed_for(pipe, flags)
    if flags.images:
        classify_files(pipe, flags)
    else:
        measure_accuracy(pipe, flags)
