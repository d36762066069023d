"""Replaying a model's calls as CUDA graphs. In small batches, launching its kernels takes longer than running them."""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import modeling_mmdit

RECORD_AFTER = 12  # calls with one shape; a single picture would not win back the recording
MOST_RECORDINGS = 4
MOST_FLOPS = 1e12  # beyond this the GPU is busy anyway, and a graph would only hold memory


@dataclass
class Recording:
    calls: int = 0
    graph: torch.cuda.CUDAGraph | None = None
    inputs: dict[str, Tensor] = field(default_factory=dict)
    output: Any = None

    def record(self, call: Callable[..., Tensor], inputs: dict[str, Tensor]) -> torch.cuda.CUDAGraph:
        self.inputs = {name: value.clone() for name, value in inputs.items()}
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Autocast's cached weights would be freed while the graph still reads them.
        with torch.autocast("cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), False):
            with torch.cuda.stream(stream):  # the libraries' first allocations on a stream must not be recorded
                call(**self.inputs)
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.output = call(**self.inputs)
        return graph


RECORDINGS: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Recording]] = weakref.WeakKeyDictionary()


def is_plain(model: nn.Module) -> bool:
    """A replay runs no Python, so it would miss adapters' scales, offloading, hooks and other people's layers."""

    def plain(layer: nn.Module) -> bool:
        kinds = (type(layer), type(getattr(layer, "processor", layer)))
        known = all(kind.__module__.startswith((modeling_mmdit.__name__, "torch.nn.modules.")) for kind in kinds)
        hooked = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
        return known and not hooked and layer._compiled_call_impl is None

    return all(map(plain, model.modules()))


def replaying(call: Callable[..., Tensor], model: Any) -> Callable[..., Tensor]:
    """`call` of `model`, for one run of the sampling loop. A graph reads the weights in place, so it sees edits."""
    recordings, weights = RECORDINGS.setdefault(model, {}), list(model.parameters())
    flops_per_pixel = 2 * sum(weight.numel() for weight in weights) / model.config.patch_size**2
    setting = (
        tuple((weight.data_ptr(), weight.dtype, weight.shape) for weight in weights),
        tuple(block.processor._attention_backend for block in model.blocks),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_inference_mode_enabled(),
    )

    def replay(**inputs: Tensor) -> Tensor:
        latents = inputs["hidden_states"]
        if flops_per_pixel * latents.numel() / latents.shape[1] > MOST_FLOPS:
            return call(**inputs)
        key = (setting, *((name, value.shape, value.dtype) for name, value in inputs.items()))
        recording = recordings[key] = recordings.pop(key, Recording())
        if len(recordings) > MOST_RECORDINGS:
            del recordings[next(iter(recordings))]
        recording.calls += 1
        if recording.calls <= RECORD_AFTER:
            return call(**inputs)
        with torch.cuda.device(latents.device):
            recording.graph = recording.graph or recording.record(call, inputs)
            for name, value in inputs.items():
                recording.inputs[name].copy_(value)
            recording.graph.replay()
        return recording.output.clone()  # a multistep scheduler keeps it past the next replay

    return replay
