"""One optimizer step, which never waits for the device."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor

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


class Step:
    def __init__(self, state: TrainState, objective: Objective, runtime: Runtime, passes: int) -> None:
        self.state = state
        self.objective = objective
        self.runtime = runtime
        self.passes = passes
        self.model = runtime.wrap(state.model)
        self.totals: Tensor | int = 0
        self.reported_step = state.progress.step

    def __call__(self, batch: Batch, learning_rate: float) -> None:
        state = self.state
        state.optimizer.rate.fill_(learning_rate)
        state.optimizer.refresh(state.progress.step)
        total = torch.zeros_like(state.optimizer.rate)
        for index in range(self.passes):
            part = {key: value.chunk(self.passes)[index] for key, value in batch.items()}
            no_sync = getattr(self.model, "no_sync", contextlib.nullcontext)
            with contextlib.nullcontext() if index + 1 == self.passes else no_sync():
                with self.runtime.autocast():
                    loss = torch.stack(list(self.objective.losses(self.model, part).values())).sum() / self.passes
                state.scaler.scale(loss).backward()
            total += loss.detach()
        state.scaler.unscale_(state.optimizer)
        good = state.optimizer.step()
        state.scaler.update()
        self.totals = self.totals + torch.stack([total.nan_to_num(0, 0, 0) * good, good])
        state.progress.step += 1

    def report(self) -> StepReport:
        assert isinstance(self.totals, Tensor)
        self.runtime.average([self.totals])
        loss, good = self.totals.tolist()
        skipped = self.state.progress.step - self.reported_step - round(good)
        self.state.progress.skipped_steps += skipped
        self.totals = 0
        self.reported_step = self.state.progress.step
        optimizer = self.state.optimizer
        losses = {"loss": loss / good} if good else {}
        return StepReport(losses, skipped, int(optimizer.failed_in_a_row.item()), optimizer.rate.item())
