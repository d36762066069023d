"""The device, the precision and the processes of one run, and the few things that those must agree on."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import TypeVar, cast

import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import hardware
from ..errors import UserError

T = TypeVar("T")

UNSUPPORTED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "PARALLELISM_CONFIG": "a parallelism config"}
HOST_TIMEOUT = timedelta(days=7)  # a process may fill a cache for days


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def refuse_unsupported_launch() -> None:
    for variable, name in UNSUPPORTED.items():
        if is_set(f"ACCELERATE_USE_{variable}"):
            raise UserError(f"accelerate is set up for {name}, which is not supported. Use --multi_gpu or --use_fsdp.")
    if is_set("ACCELERATE_USE_FSDP") and is_set("FSDP_OFFLOAD_PARAMS"):
        raise UserError("accelerate's fsdp_offload_params is not supported; set it to false.")
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") not in hardware.DTYPES:
        raise UserError("accelerate's mixed precision must be no, bf16 or fp16.")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise UserError("Give --gradient_accumulation_steps after the script's name, not to `accelerate launch`.")


def launched_precision() -> str | None:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION")
    return None if precision == "no" else precision  # which is also what it passes when it is told nothing


def current_device() -> torch.device:
    """accelerate has made each process's own device the current one."""
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    return torch.device(accelerator.type, torch.accelerator.current_device_index())


def processes_of_machine(local_ranks: list[int], rank: int) -> int:
    """Launchers number the processes machine by machine, and those of each machine again from 0."""
    first = rank - local_ranks[rank]
    later_firsts = (other for other in range(rank + 1, len(local_ranks)) if local_ranks[other] == 0)
    return next(later_firsts, len(local_ranks)) - first


class Runtime:
    """accelerate sets the processes up. Its `Accelerator` is not used, as that fixes one precision for a process."""

    def __init__(self, mixed_precision: str | None = None) -> None:
        refuse_unsupported_launch()
        on_cpu = not torch.accelerator.is_available() or is_set("ACCELERATE_USE_CPU")
        state = PartialState(cpu=on_cpu)
        if state.distributed_type == DistributedType.XLA:
            raise UserError("TPUs are not supported.")
        self.device = torch.device("cpu") if on_cpu else current_device()
        self.precision = hardware.choose_precision(self.device, mixed_precision or launched_precision())
        self.processes: int = state.num_processes
        self.rank: int = state.process_index
        self.host_group = None
        if self.processes > 1:  # agreeing then never waits for a GPU
            self.host_group = self.host_subgroup(range(self.processes))
        self.processes_here = processes_of_machine(self.gather(state.local_process_index), self.rank)

    def host_subgroup(self, ranks: range) -> dist.ProcessGroup | None:
        """All processes must call this. Those that are not among `ranks` get None."""
        group = dist.new_group(list(ranks), HOST_TIMEOUT, backend="gloo")
        return cast(dist.ProcessGroup, group) if self.rank in ranks else None

    @property
    def everyone(self) -> dist.ProcessGroup | None:
        """For tensors on the device; None in a single process."""
        return dist.group.WORLD if self.processes > 1 else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def machine(self) -> hardware.Machine:
        return hardware.Machine.of(self.device, self.processes, self.precision)

    def describe(self) -> str:
        return f"{self.processes} x {hardware.describe(self.device)}"

    def autocast(self) -> AbstractContextManager[object]:
        # Cached weight casts break CUDA graphs, and lose gradients after a pass without them.
        return hardware.autocast(self.device, self.precision, cache_weights=False)

    def wrap(self, model: nn.Module) -> nn.Module:
        """The model, averaging its gradients over the processes while it computes them."""
        if self.processes == 1:
            return model
        return DistributedDataParallel(model, gradient_as_bucket_view=True)

    def say(self, message: str) -> None:
        if self.is_main:
            print(message, flush=True)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run on the first process only; all get its result, or its error."""
        if self.processes == 1:
            return action()
        outcome: list[T | Exception | None] = [None]
        if self.is_main:
            try:
                outcome = [action()]
            except (ValueError, OSError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.host_group, torch.device("cpu"))
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return cast(T, outcome[0])

    def on_each(self, action: Callable[[], T]) -> T:
        """Run on all processes; each gets its own result, or the first error of any."""
        failure = None
        try:
            result = action()
        except (ValueError, OSError) as error:
            failure = error
        for failure_of_any in self.gather(failure):
            if failure_of_any:
                raise failure_of_any
        return result

    def gather(self, value: T) -> list[T]:
        """That of each process, in their order."""
        if self.processes == 1:
            return [value]
        values = [value] * self.processes
        dist.all_gather_object(values, value, self.host_group)
        return values

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, over the processes, in one message."""
        if self.processes == 1:
            return
        joined = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.processes)
        dist.all_reduce(joined)
        pieces = joined.split([tensor.numel() for tensor in tensors])
        averages = [piece.view_as(tensor) for piece, tensor in zip(pieces, tensors, strict=True)]
        torch._foreach_copy_(list(tensors), averages)

    def largest(self, *values: float) -> list[float]:
        """Of each value, over the processes."""
        if self.processes == 1:
            return list(values)
        together = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(together, dist.ReduceOp.MAX, self.host_group)
        return together.tolist()

    def any(self, condition: bool) -> bool:
        return bool(self.largest(condition)[0])

    def wait_for_all(self) -> None:
        """Unlike the devices' own collectives, this does not time out."""
        self.largest(0)
