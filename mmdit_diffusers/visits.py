"""Frozen models that live on the host, mapped from their files, and visit the device only while they compute."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from .hardware import free_memory

WHOLE_SHARE = 0.5  # of the device's free memory; larger models come a layer at a time


@contextlib.contextmanager
def copied_to(tensors: Iterable[Tensor], device: torch.device) -> Iterator[None]:
    """Afterwards the originals are back, so nothing is copied home."""
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        for tensor, values in originals:
            tensor.data = values.to(device)
        yield
    finally:
        for tensor, values in originals:
            tensor.data = values


@contextlib.contextmanager
def layer_by_layer(models: nn.Module, device: torch.device) -> Iterator[None]:
    def call(layer: nn.Module, *arguments: object, **keywords: object) -> object:
        with copied_to(layer.parameters(recurse=False), device):
            return type(layer).forward(layer, *arguments, **keywords)

    layers = [layer for layer in models.modules() if list(layer.parameters(recurse=False))]
    try:
        for layer in layers:
            layer.forward = functools.partial(call, layer)
        with copied_to(models.buffers(), device):
            yield
    finally:
        for layer in layers:
            del layer.forward


def weights_of(models: Sequence[nn.Module]) -> list[Tensor]:
    return [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]


def have_room(models: Sequence[nn.Module], device: torch.device) -> bool:
    away = sum(tensor.nbytes for tensor in weights_of(models) if tensor.device.type != device.type)
    return away <= WHOLE_SHARE * free_memory(device)


def visiting(models: Sequence[nn.Module], device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Within it, the models compute on `device`."""
    if have_room(models, device):
        return copied_to(weights_of(models), device)
    return layer_by_layer(nn.ModuleList(models), device)
