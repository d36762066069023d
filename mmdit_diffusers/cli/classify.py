import numpy as np
import torch

from ..data.encoded import to_unit
from ..data.images import Framing
from ..data.load import check_usable, load, load_split, skip_report
from ..evaluation.classification import best_classes
from ..evaluation.generation import default_batch_size
from ..pipeline_mmdit import read_images
from .flags import ClassifyFlags
from .loading import framed_for, known_classes, mixed_precision, open_pipeline


def run(flags: ClassifyFlags) -> None:
    pipe = open_pipeline(flags.pipeline, flags.device)
    flags, (channels, height, width) = framed_for(pipe, flags), pipe.image_shape

    def classify(images: torch.Tensor) -> list[str]:
        with mixed_precision(pipe, flags):
            found = best_classes(pipe, images, flags.trials, flags.batch_size or default_batch_size(pipe), flags.seed)
        names = pipe.class_names
        return [names[index] for index in found]

    if flags.images:
        framing = Framing((height, width), flags.center_crop, flags.background)
        found = classify(read_images([framing.picture(path) for path in flags.images], channels))
        print("\n".join(f"{path}\t{name}" for path, name in zip(flags.images, found, strict=True)))
        return

    held_out = load_split(flags.data, flags, held_out=True)
    data = held_out or load(flags.data, flags)
    check_usable(data, flags)
    names = known_classes(pipe, data)
    if data.skipped:
        print(skip_report(data))
    rows = np.sort(np.random.default_rng(0).permutation(len(data))[: flags.num_samples])
    truth = [names[index] for index in data.conditions[rows]]
    right = sum(map(str.__eq__, classify(to_unit(data.images[rows])), truth))
    split = "the held-out split" if held_out else "the data, which has no held-out split"
    print(f"Accuracy: {right / len(rows):.3f} ({right:,} of {len(rows):,} images from {split})")
