"""From the data to the fields that a generator trains on, and from those to its batches."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch

from .. import hardware
from ..data.attributes import AttributeFeatures
from ..data.cache import Dataset
from ..data.captions import encode_captions
from ..data.encoded import as_tensor, cached_latents
from ..data.fields import Field, Labels, Latents, Pixels
from ..data.live import LiveCaptions, LiveLatents
from ..data.source import BatchSource, Buckets, Further, Samples
from ..data.stream import Window
from ..data.stream_source import StreamSource
from ..pipeline_mmdit import Attributes, MMDiTPipeline, PixelFormat, vae_factor
from ..recipe.schema import Batching

Source: TypeAlias = BatchSource | StreamSource


def samples_of(data: Dataset, fields: Mapping[str, Field]) -> Samples:
    buckets = Buckets(data.bucket_sizes, data.buckets) if data.bucket_sizes else None
    return Samples(fields, torch.arange(len(data)), buckets)


def streamed_samples(data: Dataset, fields_of: Callable[[Window], Mapping[str, Field]]) -> Samples:
    assert data.stream is not None
    names = data.class_names or data.captions or [""]
    first = Window(
        data.images,
        data.control.images if data.control else None,
        [names[index] for index in data.conditions],
        data.attributes if data.attribute_kinds else [],
    )
    return Samples(fields_of(first), torch.arange(len(data)), further=Further(data.stream, fields_of))


def pixel_samples(data: Dataset) -> Samples:
    """With no conditions."""
    if data.stream:
        pixel_format = PixelFormat(**data.pixel_format)
        return streamed_samples(data, lambda window: {"image": Pixels(as_tensor(window.images), pixel_format)})
    return samples_of(data, {"image": Pixels.of(data)})


def encode_samples(
    data: Dataset, pipe: MMDiTPipeline, batching: Batching, precision: str, say: Callable[[str], None]
) -> Samples:
    """`pipe` has the encoders, and says which conditions the model takes."""
    if data.stream:
        return streamed_samples(data, functools.partial(live_fields, pipe, batching, precision))
    config = pipe.transformer.config
    fields = {"image": encode_images(data, pipe, batching.random_flip, precision, say)}
    if "prompt" in pipe.inputs:
        fields["caption"] = encode_captions(data, pipe, say)
    if "class_labels" in pipe.inputs:
        fields["label"] = encode_labels(data.class_names or [""], data.conditions, pipe.class_names)
    if "attributes" in pipe.inputs:
        encoder = Attributes(config.attributes)
        fields["attributes"] = AttributeFeatures.of(data.attributes, encoder, batching.condition_dropout)
    if config.control:
        assert data.control is not None
        fields["control"] = Pixels.of(data.control, "control")
    return replace(samples_of(data, fields), repeats=row_repeats(data, batching.class_repeats))


def live_fields(pipe: MMDiTPipeline, batching: Batching, precision: str, window: Window) -> dict[str, Field]:
    config = pipe.transformer.config
    images = as_tensor(window.images)
    fields: dict[str, Field] = {"image": Pixels(images, pipe.pixel_format)}
    if pipe.vae is not None:
        autocast = functools.partial(hardware.autocast, pipe.vae.device, precision)
        fields["image"] = LiveLatents(images, pipe.pixel_format, vae=pipe.vae, autocast=autocast)
    if "prompt" in pipe.inputs:
        fields["caption"] = LiveCaptions(window.values, pipe)
    if "class_labels" in pipe.inputs:
        fields["label"] = encode_labels(window.values, np.arange(len(images)), pipe.class_names)
    if "attributes" in pipe.inputs:
        encoder = Attributes(config.attributes)
        fields["attributes"] = AttributeFeatures.of(window.attributes, encoder, batching.condition_dropout)
    if config.control:
        assert window.control is not None
        fields["control"] = Pixels(as_tensor(window.control), pipe.control_format, "control")
    return fields


def encode_images(
    data: Dataset, pipe: MMDiTPipeline, mirrored: bool, precision: str, say: Callable[[str], None]
) -> Field:
    if pipe.vae is None:
        return Pixels.of(data)
    with hardware.autocast(pipe.vae.device, precision):
        return Latents(as_tensor(cached_latents(data, pipe.vae, mirrored, precision, say)), vae_factor(pipe.vae))


def encode_labels(names: Sequence[str], conditions: np.ndarray, class_names: Sequence[str]) -> Labels:
    """`conditions` are indices into `names`. A held-out class that training lacks gets the null label."""
    ids = {name: index for index, name in enumerate(class_names)}
    null_id = len(ids)
    translation = torch.tensor([ids.get(name, null_id) for name in names])
    return Labels(translation[conditions], null_id)


def row_repeats(data: Dataset, class_repeats: Mapping[str, int]) -> torch.Tensor | None:
    if not (class_repeats and data.class_names):
        return None
    return torch.tensor([class_repeats.get(name, 1) for name in data.class_names])[data.conditions]


def build_source(samples: Samples, batching: Batching, device: torch.device, rank: int, processes: int) -> Source:
    """For training."""
    each = batching.batch_size // processes

    def source_for(some: Samples) -> BatchSource:
        return BatchSource(
            some,
            device,
            batching.batch_size,
            share=range(rank * each, (rank + 1) * each),
            seed=batching.seed,
            random_flip=batching.random_flip,
            condition_dropout=batching.condition_dropout,
            noise_block=batching.noise_block,
        )

    if samples.further:
        return StreamSource(samples, source_for, rank, processes)
    return source_for(samples.repeated())
