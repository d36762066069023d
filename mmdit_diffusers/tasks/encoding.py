"""From the data to the fields that a generator trains on, and from those to its batches."""

from collections.abc import Callable, Sequence

import torch

from .. import hardware
from ..data.attributes import AttributeFeatures
from ..data.cache import Dataset
from ..data.captions import encode_captions
from ..data.encoded import as_tensor, cached_latents
from ..data.fields import Field, Labels, Latents, Pixels
from ..data.source import BatchSource, Samples
from ..pipeline_mmdit import Attributes, MMDiTPipeline
from ..recipe.schema import Batching


def encode_samples(
    data: Dataset, pipe: MMDiTPipeline, batching: Batching, precision: str, say: Callable[[str], None]
) -> Samples:
    """`pipe` has the encoders, and says which conditions the model takes."""
    config = pipe.transformer.config
    fields = {"image": encode_images(data, pipe, batching.random_flip, precision)}
    if "prompt" in pipe.inputs:
        fields["caption"] = encode_captions(data, pipe, say)
    if "class_labels" in pipe.inputs:
        fields["label"] = encode_labels(data, pipe.class_names)
    if "attributes" in pipe.inputs:
        fields["attributes"] = AttributeFeatures.of(data, Attributes(config.attributes), batching.condition_dropout)
    if config.control:
        assert data.control is not None
        fields["control"] = Pixels.of(data.control, "control")
    return Samples(fields, torch.arange(len(data)))


def encode_images(data: Dataset, pipe: MMDiTPipeline, mirrored: bool, precision: str) -> Field:
    if pipe.vae is None:
        return Pixels.of(data)
    with hardware.autocast(pipe.device, precision):
        return Latents(as_tensor(cached_latents(data, pipe.vae, mirrored, precision)))


def encode_labels(data: Dataset, class_names: Sequence[str]) -> Labels:
    """A held-out class that training lacks gets the null label."""
    ids = {name: index for index, name in enumerate(class_names)}
    null_id = len(ids)
    translation = torch.tensor([ids.get(name, null_id) for name in data.class_names or [""]])
    return Labels(translation[data.conditions], null_id)


def build_source(samples: Samples, batching: Batching, device: torch.device, rank: int, processes: int) -> BatchSource:
    each = batching.batch_size // processes
    return BatchSource(
        samples,
        device,
        batching.batch_size,
        share=range(rank * each, (rank + 1) * each),
        seed=batching.seed,
        random_flip=batching.random_flip,
        condition_dropout=batching.condition_dropout,
        noise_block=batching.noise_block,
    )
