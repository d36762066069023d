"""One optimizer step, which never waits for the device and so can be replayed as a CUDA graph."""

import contextlib

import torch
from accelerate import Accelerator
from torch import nn

from ..data.batches import Batch
from ..objectives import Objective
from .optimizer import Optimizer

WARM_UP_STEPS = 3  # compilation and the libraries' first allocations must not be recorded


class Step:
    def __init__(
        self, accelerator: Accelerator, model: nn.Module, objective: Objective, optimizer: Optimizer, parts: int = 1
    ) -> None:
        self.accelerator, self.objective, self.optimizer, self.parts = accelerator, objective, optimizer, parts
        # Moving the model now, even to where it is, could part its parameters from the optimizer's buffers.
        self.model = accelerator.prepare_model(model, device_placement=False)
        self.scaler = accelerator.scaler or torch.amp.GradScaler(enabled=False)
        self.totals = torch.zeros(2, device=optimizer.weights.device)  # of losses and of steps, for good steps only

    def __call__(self, batch: Batch) -> None:
        total = torch.zeros_like(self.optimizer.rate)
        for index in range(self.parts):
            part = {key: value.chunk(self.parts)[index] for key, value in batch.items()}
            with contextlib.nullcontext() if index + 1 == self.parts else self.accelerator.no_sync(self.model):
                with self.accelerator.autocast():
                    loss = self.objective.loss(self.model, part) / self.parts
                self.scaler.scale(loss).backward()
            total += loss.detach()
        self.scaler.unscale_(self.optimizer)
        good = self.optimizer.step()  # skips by itself, where the scaler's `step` would wait to find out
        self.scaler.update()
        self.totals += torch.stack([total.nan_to_num(0, 0, 0) * good, good])


class GraphedStep(Step):
    """A small model's step is hundreds of short kernels, and launching them takes longer than running them."""

    graph: torch.cuda.CUDAGraph | None = None
    stream: torch.cuda.Stream | None = None
    calls = 0

    def __call__(self, batch: Batch) -> None:
        self.calls += 1
        self.stream = stream = self.stream or torch.cuda.Stream()
        if self.calls <= WARM_UP_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                super().__call__(batch)
            torch.cuda.current_stream().wait_stream(stream)
            return
        if self.graph is None:
            self.inputs = {key: value.clone() for key, value in batch.items()}
            self.graph = torch.cuda.CUDAGraph()
            # "thread_local" lets the prefetching threads go on meanwhile.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                super().__call__(self.inputs)
        for key, value in batch.items():
            self.inputs[key].copy_(value)
        self.graph.replay()
