"""Data sets that are fetched by name, through torchvision or `datasets`."""

from pathlib import Path

import numpy as np

from ...config.data import DataConfig
from ...errors import UserError, require
from ..layouts import SPLITS, pick_split
from ..records import Reader
from .arrays import array_reader
from .arrow import ArrowColumns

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
    table = {"image": np.asarray(data.data), "label": np.array(names)[np.asarray(data.targets)]}
    return array_reader(name, {name: table}, flags, names)


def read_hub(name: str, flags: DataConfig, held_out: bool) -> tuple[Reader | None, str]:
    """Also returns the fingerprint of the revision that was read."""
    datasets = require("datasets", "data")
    try:
        splits = datasets.load_dataset(name)
    except (OSError, RuntimeError) as error:
        raise unreachable(name, error) from error
    chosen = pick_split({split: SPLITS.get(split) for split in splits}, held_out)
    if not chosen:
        return None, ""
    data = splits[chosen[0]]
    columns = ArrowColumns(data.features.arrow_schema, flags, name)

    def embedded() -> object:  # a repo of loose files gives paths where parquet gives bytes
        return map(
            datasets.table.embed_table_storage, data.select_columns(columns.wanted).with_format("arrow").iter(64)
        )

    reader = Reader("Hub data set", lambda: columns.records(name, embedded()), len(data), columns.class_names)  # type: ignore[arg-type]
    return reader, data._fingerprint
