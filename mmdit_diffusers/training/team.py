"""The processes of one run: their set-up, and the few things they must agree on."""

import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType, PartialState
from accelerate.utils import AutocastKwargs
from torch import Tensor

from .. import hardware
from ..config.training import TrainFlags
from ..cores import physical_cores
from ..errors import UserError, require

T = TypeVar("T")
UNSUPPORTED = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "PARALLELISM_CONFIG": "sharding"}


def find_launcher() -> psutil.Process | None:
    """The `accelerate launch` that started this process."""
    parent = psutil.Process().parent() if "ACCELERATE_MIXED_PRECISION" in os.environ else None
    with suppress(psutil.Error):
        if parent and any(word.endswith("launch") for word in parent.cmdline()):
            return parent
    return None


def started_at(launcher: psutil.Process | None) -> float:
    """When the command began. A shell that `exec`s it hands over its own age, so the CPU time so far sets a bound."""
    processes = [launcher, psutil.Process()] if launcher else [psutil.Process()]
    busy = sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))
    return max(processes[0].create_time(), time.time() - 2 * busy)  # twice, for waiting on the disk


def refuse_unsupported(from_launcher: Callable[[str], bool]) -> None:
    for variable, name in UNSUPPORTED.items():
        if os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() in ("1", "true", "yes"):
            raise UserError(f"accelerate is set up for {name}, which is not supported. Use plain DDP (--multi_gpu).")
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") not in hardware.DTYPES:
        raise UserError("accelerate's mixed precision must be no, bf16 or fp16.")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") != "1":
        raise UserError("Give --gradient_accumulation_steps after the script's name, not to `accelerate launch`.")
    if from_launcher("MASTER_ADDR") and not {"WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys():
        raise UserError("Several processes were asked for, but accelerate started one. Add --multi_gpu, on CPUs too.")


class Team:
    def __init__(self, flags: TrainFlags) -> None:
        self.launcher = find_launcher()
        self.start_time = started_at(self.launcher)
        self.stop_signal = 0
        user_environment = self.launcher.environ() if self.launcher else os.environ

        def from_launcher(variable: str) -> bool:
            return variable in os.environ and variable not in user_environment

        refuse_unsupported(from_launcher)
        on_cpu = not torch.accelerator.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        self.device = torch.device("cpu") if on_cpu else PartialState().device  # not "cpu:0", to which `.to` copies
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION")
        launched = None if launched == "no" else launched  # which is also what it passes when it is told nothing
        self.precision = hardware.choose_precision(self.device, flags.mixed_precision or launched)
        trackers = [name for name in flags.report_to if name != "none"]
        if "tensorboard" in trackers:
            require("tensorboard", "tensorboard")
        self.accelerator = Accelerator(
            cpu=on_cpu,
            mixed_precision=self.precision,
            log_with=trackers or None,
            project_dir=flags.output_dir,
            # Cached weight casts break CUDA graphs, and lose gradients after a pass without them.
            kwargs_handlers=[AutocastKwargs(cache_enabled=False)],
        )
        if len(self.accelerator.log_with) < len(set(trackers)) and "all" not in trackers:
            raise UserError(f"--report_to {' '.join(trackers)} names a tracker that is not installed.")
        if self.accelerator.distributed_type == DistributedType.XLA:
            raise UserError("TPUs are not supported.")
        self.size, self.rank = self.accelerator.num_processes, self.accelerator.process_index
        # Its own group, on the CPU: agreeing never waits for a GPU, and a rank may fill a cache for days.
        self.group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7)) if self.size > 1 else None

        # The launcher sets one thread for each process, which would leave a laptop's other cores idle.
        if flags.num_threads or "OMP_NUM_THREADS" not in user_environment:
            shared = physical_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            torch.set_num_threads(flags.num_threads or max(1, shared))
        hardware.keep_freed_memory()

    def say(self, message: str) -> None:
        if self.rank == 0:
            print(message, flush=True)

    def lead(self, action: Callable[[], T]) -> T:
        """Run on the first process only; all get its result, or its error."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [action()]
            except (ValueError, OSError) as error:
                outcome = [error]
        if self.group:
            dist.broadcast_object_list(outcome, 0, self.group, torch.device("cpu"))
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite them with the first process's, so that machines need no common disk."""
        for tensor in tensors if self.group else []:
            dist.broadcast(tensor, 0)

    def largest(self, *values: float) -> list[float]:
        if not self.group:
            return list(values)
        together = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(together, dist.ReduceOp.MAX, self.group)
        return together.tolist()

    def stop_requested(self) -> int:
        """The signal that asks this process to stop, or 0. A launcher that was killed outright counts as one."""
        orphaned = self.launcher is not None and os.getppid() != self.launcher.pid
        return self.stop_signal or (signal.SIGTERM if orphaned else 0)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            self.stop_signal = self.stop_signal or number

        previous = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
