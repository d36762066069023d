"""From data to the arguments of a pipeline's call, and generating many images in batches."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..data.attributes import known_values
from ..data.buckets import stretched
from ..data.cache import Dataset
from ..data.encoded import to_signed, to_stored, to_unit
from ..errors import UserError
from ..hardware import efficient_batch
from ..pipeline_mmdit import Attributes, AttributeValues, MMDiTPipeline, shrink

CallArguments = dict[str, Any]  # keywords of `MMDiTPipeline.__call__`


def default_batch_size(pipe: MMDiTPipeline) -> int:
    return efficient_batch(pipe.transformer, pipe.transformer.trained_size, pipe.device)


def generators(seed: int, places: Sequence[int] | np.ndarray) -> list[torch.Generator]:
    """One for each image, so that a picture does not depend on the batch or the process that draws it."""
    seeds = (np.random.SeedSequence([seed, int(place)]).generate_state(1)[0] for place in places)
    return [torch.Generator().manual_seed(int(value)) for value in seeds]


def call_arguments(
    pipe: MMDiTPipeline,
    conditions: Sequence[str],
    control: Tensor | None = None,
    attributes: Sequence[AttributeValues] | None = None,
) -> CallArguments:
    """Ask for one image for each of `conditions`: class names or prompts, whichever the pipeline follows, if any.

    `control`, (B, C, H, W) in [0, 1], and `attributes` have an entry for each too.
    """
    if "prompt_embeds" in pipe.inputs:
        raise UserError("This pipeline has no text encoder, so it can only be called in Python, with `prompt_embeds`.")
    offered = {
        "prompt": list(conditions),
        "class_labels": list(conditions),
        "attributes": attributes,
        "control_image": control,
    }
    arguments = {name: offered[name] for name in pipe.inputs if offered[name] is not None}
    return arguments or {"num_images_per_prompt": len(conditions)}


def row_arguments(pipe: MMDiTPipeline, data: Dataset, rows: Sequence[int] | np.ndarray) -> CallArguments:
    """Ask for one image for each of `rows`, with the same conditions. They must be of one bucket."""
    config = pipe.transformer.config
    values = data.captions or data.class_names or [""]
    conditions = [values[index] for index in data.conditions[rows]]
    if "class_labels" in pipe.inputs:  # a held-out split may have a class that training lacks
        names = pipe.class_names
        known = set(names)
        conditions = [name if name in known else names[0] for name in conditions]
    control = None
    if config.upsample_from:
        pixel_format = pipe.pixel_format
        control = pixel_format.from_signed(shrink(to_signed(data, np.asarray(rows)), config.upsample_from))
    elif data.control:
        control = to_unit(np.stack(data.control.framed(np.asarray(rows))))
    attributes = None
    if config.attributes and data.attribute_kinds:
        encoder = Attributes(config.attributes)
        attributes = [known_values(data.attributes[row], encoder) for row in rows]
    arguments = call_arguments(pipe, conditions, control, attributes)
    if data.bucket_sizes:
        arguments["height"], arguments["width"] = data.sizes[data.buckets[rows[0]]]
    return arguments


def generate_like(
    pipe: MMDiTPipeline,
    data: Dataset,
    rows: np.ndarray,
    seed: int,
    first: int = 0,
    batch_size: int | None = None,
    **call: Any,
) -> np.ndarray:
    """An image like each of `rows`, as the data is stored. Its place, counted from `first`, decides its noise."""
    batch_size = batch_size or default_batch_size(pipe)
    buckets = data.buckets[rows]
    by_bucket = [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]
    batches = [
        places[start : start + batch_size] for places in by_bucket for start in range(0, len(places), batch_size)
    ]
    stored = np.empty((len(rows), *data.shape[1:]), data.dtype)
    for places in tqdm(batches, "Generating", leave=False, delay=2, disable=len(batches) == 1):
        noise = generators(seed, first + places)
        images = pipe(**row_arguments(pipe, data, rows[places]), **call, generator=noise, output_type="pt").images
        stored[places] = [stretched(image, data.shape[1:3]) for image in to_stored(images, data.dtype)]
    return stored


def generate_classes(
    pipe: MMDiTPipeline, class_ids: np.ndarray | None, places: slice, seed: int, **call: Any
) -> np.ndarray:
    """One batch without data: the images in those places, of the classes that `class_ids` has there, if any."""
    noise = generators(seed, range(places.start, places.stop))
    asked = {"num_images_per_prompt": len(noise)} if class_ids is None else {"class_labels": class_ids[places]}
    images = pipe(**asked, **call, generator=noise, output_type="pt").images
    return to_stored(images, "int16" if pipe.pixel_format.dtype else "uint8")
