"""One optimizer step, which never waits for the device."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from ..data.fields import Batch
from ..objectives import Objective
from .runtime import Runtime
from .state import TrainState


@dataclass(frozen=True)
class StepReport:
    """Of the steps since the report before."""

    losses: dict[str, float]  # their means; empty if all were skipped
    skipped_steps: int
    failures_in_a_row: int
    learning_rate: float


def split_batch(batch: Batch, passes: int) -> list[Batch]:
    return [{name: value.chunk(passes)[index] for name, value in batch.items()} for index in range(passes)]


@contextlib.contextmanager
def postponing_exchange(model: nn.Module) -> Iterator[None]:
    """Gradients add up here until the last pass. Sharded ones still leave for their process, but not the machine."""
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    elif isinstance(model, FSDPModule):
        model.set_requires_all_reduce(False)
        yield
        model.set_requires_all_reduce(True)
    else:
        yield


class Step:
    """A process's share of the batch goes through `model` in some equal passes, whose gradients add up.

    `model` is the state's, or a wrapper of it that shares gradients among processes.
    """

    def __init__(
        self, state: TrainState, model: nn.Module, objective: Objective, runtime: Runtime, passes: int
    ) -> None:
        self.state = state
        self.model = model
        self.objective = objective
        self.runtime = runtime
        self.passes = passes
        self.loss_names: list[str] = []
        self.unreported: list[Tensor] = []  # for each step: its losses, then whether it was finite

    def backward(self, **batch: Tensor) -> Tensor:
        """One pass. Returns its part of each loss."""
        with self.runtime.autocast():
            named_losses = self.objective.losses(self.model, batch)
        self.loss_names = list(named_losses)
        losses = torch.stack(list(named_losses.values())) / self.passes
        (losses.sum() * self.state.scaler.scale).backward()
        return losses.detach()

    def compute_gradients(self, batch: Batch) -> Tensor:
        self.state.optimizer.drop_gradients()
        *earlier, last = split_batch(batch, self.passes)
        with postponing_exchange(self.model) if earlier else contextlib.nullcontext():
            losses = [self.backward(**part) for part in earlier]
        return sum(losses, self.backward(**last))

    def share_gradients(self) -> None:
        """DDP or FSDP has done so already, while the last pass ran."""

    def apply_gradients(self) -> Tensor:
        return self.state.apply_gradients()

    def __call__(self, batch: Batch, learning_rate: float) -> None:
        progress = self.state.progress
        self.state.optimizer.prepare(progress.step, learning_rate)
        losses = self.compute_gradients(batch)
        self.share_gradients()
        is_finite = self.apply_gradients()
        self.unreported.append(torch.cat([losses.nan_to_num(0, 0, 0) * is_finite, is_finite[None]]))
        progress.step += 1

    def report(self) -> StepReport:
        """This does wait for the device, and for the other processes."""
        totals = torch.stack(self.unreported).sum(0)
        self.runtime.average([totals])
        *losses, finite_steps = totals.tolist()
        skipped_steps = len(self.unreported) - round(finite_steps)
        self.state.progress.skipped_steps += skipped_steps
        self.unreported = []
        means = {}
        if finite_steps:
            means = {name: loss / finite_steps for name, loss in zip(self.loss_names, losses, strict=True)}
        optimizer = self.state.optimizer
        return StepReport(means, skipped_steps, int(optimizer.failures_in_a_row), float(optimizer.learning_rate))
