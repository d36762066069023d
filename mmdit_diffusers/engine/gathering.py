"""Ordinary, whole models for the first process to draw with, measure and export, even when the run is sharded."""

import functools
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..hardware import free_memory
from ..storage import PARTIAL
from ..tasks.trained import Trained
from ..tasks.weights import with_weights
from .run_folder import RunFolder
from .runtime import Runtime
from .shards import whole
from .state import TrainState

T = TypeVar("T")

FILE_BYTES = 2**27  # no more is held in memory at once, beyond one weight
DEVICE_SHARE = 0.5  # of the free memory; the rest is for drawing


@dataclass(frozen=True)
class Gatherer:
    """Sharded weights are gathered into files, and mapped from there, so they take none of a process's own memory."""

    state: TrainState
    runtime: Runtime
    folder: RunFolder

    def on_main(self, action: Callable[[Trained], T]) -> T:
        """All processes call this, and get the result."""
        trained = self.state.trained
        if self.state.sharding is None:
            return self.runtime.on_main(lambda: action(trained()))
        self.state.optimizer.drop_gradients()  # which makes room
        scratch = self.folder.path / f"{PARTIAL}gathered"
        try:
            shards = trained()
            model = self.gather(shards.model, scratch / "model")
            guide = self.gather(shards.guide, scratch / "guide") if shards.guide else None
            return self.runtime.on_main(lambda: action(self.placed(Trained(model, guide))))
        finally:
            if self.runtime.is_main:
                shutil.rmtree(scratch, ignore_errors=True)

    def gather(self, model: nn.Module, folder: Path) -> nn.Module:
        """The other processes get it back as it was."""
        weights = dict(model.named_parameters())
        mapped: dict[str, Tensor] = {}

        def store(values: dict[str, Tensor], path: Path) -> None:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                save_file({name: value.cpu() for name, value in values.items()}, path)
            except (OSError, SafetensorError) as error:
                raise self.folder.not_saved(self.state.progress.step, error) from error
            mapped.update(load_file(path))

        for index, names in enumerate(in_files(weights)):
            values = {name: whole(weights[name]) for name in names}
            self.runtime.on_main(functools.partial(store, values, folder / f"{index}.safetensors"))
            values.clear()
        return with_weights(model, mapped)

    def placed(self, trained: Trained) -> Trained:
        """On the device, or with the blocks left on the host if there is no room."""
        assert self.state.sharding is not None
        device = self.runtime.device
        models = [model for model in (trained.model, trained.guide) if model]
        visiting = [] if has_room(models, device) else self.state.sharding.block_names
        for model in models:
            blocks = [model.get_submodule(name) for name in visiting]
            staying = {weight for block in blocks for weight in block.parameters()}
            for tensor in [*model.parameters(), *model.buffers()]:
                if tensor not in staying:
                    tensor.data = tensor.data.to(device)
            for block in blocks:
                visit_for_each_call(block, device)
        return trained


def in_files(weights: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, weight in weights.items():
        if names and size + weight.nbytes > FILE_BYTES:
            yield names
            names = []
            size = 0
        names.append(name)
        size += weight.nbytes
    yield names


def has_room(models: list[nn.Module], device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()  # which holds the last step's activations
    size = sum(weight.nbytes for model in models for weight in model.parameters())
    return size <= DEVICE_SHARE * free_memory(device)


def visit_for_each_call(block: nn.Module, device: torch.device) -> None:
    """The libraries' own offloading leaves placeholders in the layers, which could not be exported."""
    on_host = [weight.data for weight in block.parameters()]

    def arrive(block: nn.Module, *_: object) -> None:
        block.to(device)

    def leave(block: nn.Module, *_: object) -> None:
        for weight, values in zip(block.parameters(), on_host, strict=True):
            weight.data = values

    block.register_forward_pre_hook(arrive)
    block.register_forward_hook(leave, always_call=True)
