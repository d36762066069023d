"""Replaying the model calls of sampling as CUDA graphs."""

import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from . import modeling_mmdit
from .errors import UserError
from .graphs import Graph
from .pipeline_mmdit import ModelCall, logger
from .trials import check_agreement, reason_of

RECORD_AFTER = 12  # calls with one shape; a single picture would not win back the recording
MOST_RECORDINGS = 4
MOST_FLOPS = 1e12  # beyond this the GPU is busy anyway, and a graph would only hold memory


@dataclass
class Recording:
    """Of calls with one shape of inputs."""

    calls: int = 0
    graph: Graph | None = None
    is_proven: bool = False


@dataclass
class Recordings:
    """Of one model, the latest used last."""

    by_shape: dict[Hashable, Recording] = field(default_factory=dict)
    failure: str | None = None  # why graphs were given up

    def find(self, shape: Hashable) -> Recording:
        recording = self.by_shape.pop(shape, Recording())
        self.by_shape[shape] = recording
        if len(self.by_shape) > MOST_RECORDINGS:
            del self.by_shape[next(iter(self.by_shape))]
        return recording


RECORDINGS: weakref.WeakKeyDictionary[nn.Module, Recordings] = weakref.WeakKeyDictionary()


def is_plain(model: nn.Module) -> bool:
    """A replay runs no Python, so it would miss adapters' scales, offloading, hooks and other people's layers."""

    def plain(layer: nn.Module) -> bool:
        kinds = (type(layer), type(getattr(layer, "processor", layer)))
        known = all(kind.__module__.startswith((modeling_mmdit.__name__, "torch.nn.modules.")) for kind in kinds)
        hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
        return known and not hooked and layer._compiled_call_impl is None

    return all(map(plain, model.modules()))


class Replayer:
    """`call` of `model`, for one run of the sampling loop. If `required`, a graph that fails is an error."""

    def __init__(self, call: ModelCall, model: ModelMixin, required: bool = False) -> None:
        self.call = call
        self.required = required
        self.device = model.device
        self.recordings = RECORDINGS.setdefault(model, Recordings())
        weights = list(model.parameters())
        self.flops_a_pixel = 2 * sum(weight.numel() for weight in weights) / model.config.patch_size**2
        autocasts = torch.is_autocast_enabled(self.device.type)
        self.half_precision = autocasts or model.dtype != torch.float32
        self.setting = (  # all that a graph has fixed, but for its inputs
            tuple((weight.data_ptr(), weight.dtype, weight.shape) for weight in weights),
            tuple(block.processor._attention_backend for block in model.blocks),
            torch.get_autocast_dtype(self.device.type) if autocasts else None,
            torch.is_inference_mode_enabled(),
        )

    def __call__(self, **inputs: Tensor) -> Tensor:
        if self.recordings.failure and self.required:
            raise UserError(f"`cuda_graphs` is True, but a graph cannot be used: {self.recordings.failure}.")
        latents = inputs["hidden_states"]
        if self.recordings.failure or self.flops_a_pixel * latents[:, 0].numel() > MOST_FLOPS:
            return self.call(**inputs)
        shapes = [(name, value.shape, value.dtype) for name, value in inputs.items()]
        recording = self.recordings.find((self.setting, *shapes))
        if recording.graph and recording.is_proven:
            return recording.graph(**inputs)

        output = self.call(**inputs)
        recording.calls += 1
        if recording.calls > RECORD_AFTER:
            try:
                self.try_graph(recording, inputs, output)
            except Exception as error:  # drivers and libraries fail in many ways
                self.give_up(reason_of(error))
        return output

    def try_graph(self, recording: Recording, inputs: Mapping[str, Tensor], expected: Tensor) -> None:
        """Record at one call, and compare at the next: a graph that ignored its inputs would pass on the same ones."""
        if recording.graph is None:
            recording.graph = Graph(self.call, inputs, self.device)
            return
        check_agreement([recording.graph(**inputs)], [expected], self.half_precision)
        recording.is_proven = True

    def give_up(self, reason: str) -> None:
        self.recordings.failure = reason
        self.recordings.by_shape.clear()
        if self.required:
            raise UserError(f"`cuda_graphs` is True, but a graph cannot be used: {reason}.")
        logger.warning(f"Sampling goes on without CUDA graphs: {reason}.")
