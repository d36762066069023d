"""Finding the fastest step that works on this machine, by trials that leave the run's state as it was."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from .. import graphs
from ..config.training import DeviceConfig, TrainConfig
from ..data.fields import Batch
from ..errors import UserError
from ..hardware import is_out_of_memory
from ..recipe.presets import RECOMPUTE_PARAMETERS
from ..tasks import Task
from ..trials import check_agreement, reason_of
from .budget import Budget
from .graphed_step import GraphedStep
from .runtime import Runtime
from .state import TrainState
from .step import Step, split_batch

T = TypeVar("T")

# Shorter runs would not win back about a minute of compiling.
COMPILE_SECONDS = 8 * 60
COMPILE_STEPS = 20_000
TRIAL_WEIGHT_STD = 0.02
TRIAL_LOSS_SCALE = 256.0  # fp16's own starts so high that it overflows
TRIAL_LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Wishes:
    recomputation: bool
    compilation: bool
    graphs: bool


def suits_compiling(device: torch.device) -> bool:
    """Triton does not support older cards, and on a CPU compiling gains little."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def choose_wishes(asked: DeviceConfig, model: nn.Module, budget: Budget, device: torch.device) -> Wishes:
    if asked.cuda_graph and not graphs.has_graphs(device):
        raise UserError("--cuda_graph needs a CUDA device.")
    is_large = sum(weight.numel() for weight in model.parameters()) >= RECOMPUTE_PARAMETERS
    is_long = (budget.seconds or math.inf) >= COMPILE_SECONDS and (budget.steps or math.inf) >= COMPILE_STEPS

    def chosen(flag: bool | None, default: bool) -> bool:
        return default if flag is None else flag

    return Wishes(
        recomputation=chosen(asked.gradient_checkpointing, is_large),
        compilation=chosen(asked.compile, suits_compiling(device) and (is_long or is_large)),
        graphs=chosen(asked.cuda_graph, graphs.has_graphs(device) and not is_large),
    )


def build_step(
    config: TrainConfig, task: Task, state: TrainState, runtime: Runtime, budget: Budget, batches: Sequence[Batch]
) -> Step:
    """`batches` are two different ones: a graph is recorded on the first, and all is compared on the second."""
    wishes = choose_wishes(config.device, task.model, budget, runtime.device)
    if wishes.recomputation:
        task.enable_gradient_checkpointing()
    step = Step(state, task.model, task.objective, runtime, config.optimization.gradient_accumulation_steps)
    if not config.optimization.train_batch_size:
        step.passes = passes_that_fit(step, batches[0])

    graphed = None
    if wishes.compilation or wishes.graphs:
        with trial_weights(state):
            trial = Trial(step, *batches)
            if wishes.compilation:
                parts = task.repeated_parts()
                if not attempt("compile", config.device.compile, runtime, lambda: trial.compile(parts)):
                    uncompile(parts)
            if wishes.graphs:
                graphed = attempt("cuda_graph", config.device.cuda_graph, runtime, trial.record)
    if graphed:
        return graphed
    state.optimizer.drop_gradients()
    step.model = runtime.wrap(task.model)
    return step


def passes_that_fit(step: Step, batch: Batch) -> int:
    """The fewest, from those asked for, into which the batch divides and for which every process has the memory."""
    images = len(batch["data"])
    for passes in range(step.passes, images + 1, step.passes):
        if images % passes or step.runtime.any(not fits(step, split_batch(batch, passes)[0])):
            continue
        if passes != step.passes:
            step.runtime.say(f"Memory is short, so each step runs in {passes} passes of {images // passes} images.")
        return passes
    raise UserError("Out of memory with one image at a time. Try --gradient_checkpointing, or a smaller model.")


def fits(step: Step, part: Batch) -> bool:
    try:
        step.state.optimizer.zero_gradients()  # which all passes but a step's first find there
        step.backward(**part)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def attempt(flag: str, required: bool | None, runtime: Runtime, action: Callable[[], T]) -> T | None:
    """The action's result if it works in every process, and otherwise None."""
    result = None
    reason = None
    try:
        result = action()
    except Exception as error:  # compilers, drivers and libraries fail in many ways
        reason = reason_of(error)
    if not runtime.any(reason is not None):
        return result
    reason = reason or "it failed in another process"
    if required:
        raise UserError(f"--{flag} cannot be used here: {reason}.")
    runtime.say(f"Training goes on without --{flag}: {reason}.")
    return None


def uncompile(parts: Sequence[nn.Module]) -> None:
    for part in parts:
        vars(part).pop("forward", None)


@contextlib.contextmanager
def preserved(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Put their values back afterwards. Yields those values, which are kept on the host."""
    before = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    try:
        yield before
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.detach().copy_(value)


@contextlib.contextmanager
def trial_weights(state: TrainState) -> Iterator[None]:
    """A new model's gates and output are zero, and so are most of its gradients. On those, any path would agree."""
    zeros = [weight for weight in state.optimizer.parameters if not weight.any()]
    generator = torch.Generator().manual_seed(0)
    with preserved([*zeros, state.scaler.scale]):
        for weight in zeros:
            weight.detach().copy_(TRIAL_WEIGHT_STD * torch.randn(weight.shape, generator=generator))
        state.scaler.scale.clamp_(max=TRIAL_LOSS_SCALE)
        yield


class Trial:
    """Holds what the plain step computes, and the fast paths to it. It never waits for another process."""

    def __init__(self, plain: Step, example: Batch, batch: Batch) -> None:
        self.plain = plain
        self.state = plain.state
        self.example = example
        self.batch = batch
        self.half_precision = plain.runtime.precision != "no"
        self.losses = plain.compute_gradients(batch)
        self.gradients = [gradient.to("cpu", copy=True) for gradient in self.state.optimizer.gradients()]

    def check_gradients(self, step: Step) -> None:
        losses = step.compute_gradients(self.batch)
        check_agreement([losses], [self.losses], self.half_precision)
        check_agreement(self.state.optimizer.gradients(), self.gradients, self.half_precision)

    def compile(self, parts: Sequence[nn.Module]) -> bool:
        for part in parts:
            part.forward = torch.compile(part.forward)  # unlike `Module.compile`, this can be undone
        self.check_gradients(self.plain)
        return True

    def record(self) -> GraphedStep:
        with preserved(self.state.changed_by_update()):
            graphed = GraphedStep(self.plain, self.example)
        self.check_gradients(graphed)
        check_agreement(self.changes(graphed), self.changes(self.plain), self.half_precision)
        return graphed

    def changes(self, step: Step) -> list[Tensor]:
        """What an update does to the state. Both paths get the same gradients, as Muon would magnify their rounding."""
        optimizer = self.state.optimizer
        for gradient, value in zip(optimizer.gradients(), self.gradients, strict=True):
            gradient.copy_(value)
        optimizer.learning_rate.fill_(TRIAL_LEARNING_RATE)
        tensors = self.state.changed_by_update()
        with preserved(tensors) as before:
            step.apply_gradients()
            return [tensor.cpu() - value for tensor, value in zip(tensors, before, strict=True)]
