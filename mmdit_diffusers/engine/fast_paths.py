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
from .optimizer import trainable_parameters
from .rehearsal import rehearsal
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
    recomputation_if_needed: bool  # a trial pass decides
    compilation: bool
    graphs: bool


def suits_compiling(device: torch.device) -> bool:
    """Triton does not support older cards, and on a CPU compiling gains little."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def survives_running_out(device: torch.device) -> bool:
    """Elsewhere the system swaps, or kills the process."""
    return device.type == "cuda"


def choose_wishes(
    asked: DeviceConfig, model: nn.Module, budget: Budget, device: torch.device, is_sharded: bool
) -> Wishes:
    if asked.cuda_graph and not graphs.has_graphs(device):
        raise UserError("--cuda_graph needs a CUDA device.")
    if asked.cuda_graph and is_sharded:
        raise UserError("--cuda_graph cannot be used in a sharded run; leave it out, or pass --shard false.")
    is_large = sum(weight.numel() for weight in model.parameters()) >= RECOMPUTE_PARAMETERS
    trains_little = sum(weight.numel() for weight in trainable_parameters(model).values()) < RECOMPUTE_PARAMETERS
    # A large model's adapter leaves far more room for activations than its whole training state would.
    may_have_room = is_large and trains_little and survives_running_out(device) and not is_sharded
    is_long = (budget.seconds or math.inf) >= COMPILE_SECONDS and (budget.steps or math.inf) >= COMPILE_STEPS

    def chosen(flag: bool | None, default: bool) -> bool:
        return default if flag is None else flag

    return Wishes(
        recomputation=chosen(asked.gradient_checkpointing, is_large and not may_have_room),
        recomputation_if_needed=asked.gradient_checkpointing is None and may_have_room,
        compilation=chosen(asked.compile, suits_compiling(device) and (is_long or is_large)),
        graphs=chosen(asked.cuda_graph, graphs.has_graphs(device) and not is_large and not is_sharded),
    )


def build_step(
    config: TrainConfig, wishes: Wishes, task: Task, state: TrainState, runtime: Runtime, batches: Sequence[Batch]
) -> Step:
    """`batches` are two different ones: a graph is recorded on the first, and all is compared on the second."""
    step = Step(state, task.model, task.objective, runtime, config.optimization.gradient_accumulation_steps)
    may_split = not config.optimization.train_batch_size
    tried = step
    if state.sharding and (may_split or wishes.compilation):
        tried = rehearsal(step)
        state.optimizer.zero_gradients()  # which take their room in the trials too

    if wishes.recomputation_if_needed and not passes_that_fit(tried, batches[0], may_split):
        runtime.say("Memory is short, so activations are recomputed.")
        task.enable_gradient_checkpointing()
    if may_split:
        step.passes = tried.passes = choose_passes(tried, batches[0])

    graphed = None
    if wishes.compilation or wishes.graphs:
        with trial_weights(tried.state):
            trial = Trial(tried, *batches)
            if wishes.compilation:
                compile_if_sound(trial, task, config.device.compile)
            if wishes.graphs:
                graphed = attempt("cuda_graph", config.device.cuda_graph, runtime, trial.record)
    if graphed:
        return graphed
    state.optimizer.drop_gradients()
    if not state.sharding:
        step.model = runtime.wrap(task.model)
    return step


def compile_if_sound(trial: "Trial", task: Task, required: bool | None) -> None:
    parts = task.repeated_parts()
    names = [name for name, layer in task.model.named_modules() if layer in parts]
    tried_parts = [trial.state.model.get_submodule(name) for name in names]
    if not attempt("compile", required, trial.plain.runtime, lambda: trial.compile(tried_parts)):
        uncompile(tried_parts)
    elif tried_parts != parts:  # those were a rehearsal's
        compile_parts(parts)


def choose_passes(step: Step, batch: Batch) -> int:
    passes = passes_that_fit(step, batch, may_split=True)
    if passes is None:
        raise UserError("Out of memory with one image at a time. Try --gradient_checkpointing, or a smaller model.")
    if passes != step.passes:
        images = len(batch["data"]) // passes
        step.runtime.say(f"Memory is short, so each step runs in {passes} passes of {images} images.")
    return passes


def passes_that_fit(step: Step, batch: Batch, may_split: bool) -> int | None:
    """The fewest, from those asked for, into which the batch divides and for which every process has the memory."""
    images = len(batch["data"])
    for passes in range(step.passes, (images if may_split else step.passes) + 1, step.passes):
        if not images % passes and not step.runtime.any(not fits(step, split_batch(batch, passes)[0])):
            return passes
    return None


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


def compile_parts(parts: Sequence[nn.Module]) -> None:
    for part in parts:
        part.forward = torch.compile(part.forward)  # unlike `Module.compile`, this can be undone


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
        compile_parts(parts)
        self.check_gradients(self.plain)
        return True

    def record(self) -> GraphedStep:
        with preserved(self.state.changed_by_update()):
            graphed = GraphedStep(self.plain, self.example)
        self.check_gradients(graphed)
        if graphed.update_graph:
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
