"""Working under `accelerate launch`."""

import os
import signal
import threading
import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from ..errors import UserError

PROCESS_COUNT_VARIABLES = {"WORLD_SIZE", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"}


def find_launcher() -> psutil.Process | None:
    """The `accelerate launch` that started this process."""
    if "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return None
    parent = psutil.Process().parent()
    with suppress(psutil.Error):
        if parent and any(word.endswith("launch") for word in parent.cmdline()):
            return parent
    return None


def started_at(launcher: psutil.Process | None) -> float:
    """When the command began. A shell that `exec`s it hands over its own age, so the CPU time so far sets a bound."""
    processes = [launcher, psutil.Process()] if launcher else [psutil.Process()]
    busy = sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))
    return max(processes[0].create_time(), time.time() - 2 * busy)  # twice, for waiting on the disk


def refuse_silent_single_process(user_environment: Mapping[str, str]) -> None:
    asked_for_several = "MASTER_ADDR" in os.environ and "MASTER_ADDR" not in user_environment
    if asked_for_several and not PROCESS_COUNT_VARIABLES & os.environ.keys():
        raise UserError("Several processes were asked for, but accelerate started one. Add --multi_gpu, on CPUs too.")


def stop_with(launcher: psutil.Process) -> None:
    """A launcher that was killed outright can pass no signal on, so this process sends itself one."""

    def watch() -> None:
        while os.getppid() == launcher.pid:
            time.sleep(1)  # seldom, as each waking interrupts a core that is training
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
