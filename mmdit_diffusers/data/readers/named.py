"""Data sets that are fetched by name, through torchvision or `datasets`."""

from pathlib import Path

import numpy as np

from ...config.data import DataConfig
from ...errors import UserError, require
from ..records import Reader
from ..splits import pick_split, split_named
from .arrays import Stack, stack_reader
from .arrow import datasets_reader

TORCHVISION = {"mnist": "MNIST", "fashion_mnist": "FashionMNIST", "cifar10": "CIFAR10"}


def unreachable(name: str, error: Exception) -> UserError:
    return UserError(
        f"Could not fetch the data set {name!r}: there is no network, or no such data set ({str(error).strip()[:300]})."
        " To train on local files, use --train_data_dir."
    )


def read_torchvision(name: str, flags: DataConfig, downloads: Path, held_out: bool) -> Reader:
    import torchvision

    try:
        data = getattr(torchvision.datasets, TORCHVISION[name])(downloads, train=not held_out, download=True)
    except (RuntimeError, OSError) as error:
        raise unreachable(name, error) from error
    names = [title.split(" - ")[0] for title in data.classes]  # MNIST's are "0 - zero"
    labels = np.array(names)[np.asarray(data.targets)]
    return stack_reader(name, [Stack.of(name, np.asarray(data.data), {"label": labels}, flags)], names)


def read_hub(name: str, flags: DataConfig, held_out: bool) -> tuple[Reader | None, str]:
    """Also returns the fingerprint of the revision that was read."""
    datasets = require("datasets", "data")
    try:
        splits = datasets.load_dataset(name)
    except (OSError, RuntimeError) as error:
        raise unreachable(name, error) from error
    chosen = pick_split({split: split_named(split) for split in splits}, held_out)
    if not chosen:
        return None, ""
    split = min(chosen, key=lambda split: split not in ("train", "test", "validation"))
    reader = datasets_reader("Hub data set", {name: splits[split]}, flags)
    return reader, splits[split]._fingerprint
