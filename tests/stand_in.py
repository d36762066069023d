"""CUDA graphs for a CPU. Like the real ones, they replay recorded operations on the same memory, and run no Python."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from mmdit_diffusers import graphs, hardware
from mmdit_diffusers.data import captions
from mmdit_diffusers.data.captions import Captions


def aliases(values):
    """Of the same memory, with shapes that later operations cannot change."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


class CpuGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*args, **kwargs or {})
        if not operation.is_view and torch.Tag.inplace_view not in operation.tags:  # those run no kernel
            outputs = [value for value in tree_leaves(aliases(result)) if isinstance(value, torch.Tensor)]
            self.operations.append((operation, *aliases((args, kwargs or {})), outputs))
        return result

    def pool(self):
        return None

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, outputs in self.operations:
                result = operation(*args, **kwargs)
                values = result if isinstance(result, list | tuple) else [result]
                for output, value in zip(outputs, (value for value in values if value is not None), strict=False):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)


def padded_captions(ids, tokens, starts, padded_length):
    """As on a GPU."""
    return Captions(ids, tokens, starts, int(starts.diff().max()))


def install(monkeypatch):
    def stream(device=None):
        return SimpleNamespace(wait_stream=lambda other: None)

    replacements = {
        "CUDAGraph": CpuGraph,
        "graph": lambda graph, **options: graph,
        "Stream": stream,
        "current_stream": stream,
        "stream": contextlib.nullcontext,
        "device": contextlib.nullcontext,
    }
    ours = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**replacements)})
    monkeypatch.setattr(graphs, "torch", ours)
    monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(hardware, "choose_precision", lambda device, asked=None: asked or "no")  # allows fp16
    monkeypatch.setattr(captions, "Captions", padded_captions)


def install_quick_compiler(monkeypatch):
    """It traces both passes as the real one does, and skips the minute of generating C++."""
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
