"""accelerate's experiment trackers, such as TensorBoard and Weights & Biases."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
from PIL import Image

from ..errors import UserError, require
from ..storage import Json

PROJECT = "logs"  # which is also their folder in the run's
LOCAL_TRACKERS = ("tensorboard", "aim")  # these write only to that folder


def choose_trackers(asked: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name for name in asked if name != "none"))
    if "tensorboard" in names:
        require("tensorboard", "tensorboard")
    available = [str(tracker) for tracker in get_available_trackers()]
    if "all" in names:
        return available
    for name in names:
        if name not in available:
            raise UserError(f"--report_to {name} names a tracker that is not installed.")
    return names


def start_tracker(name: str, folder: Path, settings: Mapping[str, Json]) -> GeneralTracker:
    kind = LOGGER_TYPE_TO_CLASS[name]
    tracker = kind(PROJECT, folder) if kind.requires_logging_directory else kind(PROJECT)
    tracker.start()
    tracker.store_init_configuration({key: str(value) for key, value in settings.items()})
    return tracker


def log_picture(tracker: GeneralTracker, picture: Image.Image, step: int) -> None:
    """Each tracker's `log_images` takes another form. accelerate has none for those that are not named here."""
    if tracker.name == "tensorboard":
        tracker.log_images({"samples": np.array(picture)[None]}, step=step, dataformats="NHWC")
    elif tracker.name in ("wandb", "swanlab"):
        tracker.log_images({"samples": [picture]}, step=step)
    elif tracker.name in ("aim", "clearml"):
        tracker.log_images({"samples": picture}, step=step)
