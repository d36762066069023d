"""`mmdit train`: the trainer, in a process that is all its own and so can be tuned for it."""

import os
import signal
import sys

import torch
from diffusers.utils import logging

from .. import hardware
from ..api import run_training
from ..config.training import TrainConfig
from ..cores import physical_cores
from ..engine.runtime import Runtime
from ..engine.sharding import sharding_asked
from .launcher import find_launcher, refuse_silent_single_process, started_at, stop_with


def exit_on_signal(number: int, frame: object) -> None:
    sys.exit(128 + number)


def run(config: TrainConfig) -> None:
    launcher = find_launcher()
    start = started_at(launcher)
    user_environment = launcher.environ() if launcher else os.environ
    refuse_silent_single_process(user_environment)
    signal.signal(signal.SIGINT, exit_on_signal)
    signal.signal(signal.SIGTERM, exit_on_signal)
    if launcher:
        stop_with(launcher)

    logging.disable_progress_bar()
    runtime = Runtime(config.device.mixed_precision)
    if runtime.device.type == "cpu" and sharding_asked(config.device.shard):
        hardware.return_freed_memory()
    else:
        hardware.keep_freed_memory()
    if "OMP_NUM_THREADS" not in user_environment:  # the launcher's one thread would leave a laptop's other cores idle
        torch.set_num_threads(max(1, physical_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    try:
        run_training(config, runtime, start)
    finally:
        if runtime.processes > 1:
            torch.distributed.destroy_process_group()
