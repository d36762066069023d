import sys

import torch
from diffusers.utils import logging

from ..config.training import TrainFlags
from ..errors import UserError
from ..training.run import train
from ..training.team import Team


def run(flags: TrainFlags) -> None:
    logging.disable_progress_bar()
    team = Team(flags)
    try:
        signal = train(flags, team)
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(
            words in str(error) for words in ("out of memory", "can't allocate memory", "bad_alloc")
        ):
            raise
        raise UserError(
            "Out of memory. Checkpoints that were saved are intact. Run again with a higher"
            " --gradient_accumulation_steps (and --train_batch_size lower to match), or with --gradient_checkpointing."
        ) from error
    team.accelerator.end_training()
    if signal:
        sys.exit(128 + signal)
