"""From the data flags to a cached data set."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union

import numpy as np
from filelock import FileLock

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import atomically, digest_values, discard
from . import cache
from .cache import Dataset
from .images import Framing, default_size, upright_size
from .layouts import list_files, recognise
from .readers import named
from .readers.memory import open_memory
from .records import Reader, Record
from .workers import Workers

if TYPE_CHECKING:
    import datasets
    import torch

BUNDLED_DIGITS = Path(__file__).with_name("digits.npz")
CACHE_VERSION = 1  # raise it whenever the same files would give other samples
SIZE_SAMPLE = 200
ALWAYS_SKIPPABLE = 5
MEMORY_CACHES = 6

# A path, or data in memory. A pair is (images, labels or captions); a mapping holds columns, or splits.
DataSource: TypeAlias = Union[
    str,
    os.PathLike[str],
    np.ndarray,
    Sequence[object],
    Mapping[str, object],
    "torch.Tensor",
    "torch.utils.data.Dataset[object]",
    "datasets.Dataset",
]


class Located(NamedTuple):
    origin: str | None  # None for data in memory
    stamp: str  # changes whenever the data does
    read: Callable[[], Reader | None]


def cache_root(flags: DataConfig) -> Path:
    return (flags.cache_dir or Path(os.environ.get("MMDIT_CACHE") or "~/.cache/mmdit_diffusers")).expanduser()


def refuse_inside(data: DataSource | None, target: Path | None, flag: str) -> None:
    if not isinstance(data, str | os.PathLike) or target is None:
        return
    if target.resolve().is_relative_to(Path(data).expanduser().resolve()):
        raise UserError(
            f"{flag} {target} lies inside the data folder {data}, which is never written to; move it outside."
        )


def upright_sizes(records: list[Record]) -> list[tuple[int, int]]:
    sizes = []
    for record in records:
        with contextlib.suppress(Exception):  # reported when it is decoded
            assert record.image is not None
            sizes.append(upright_size(record.image))
    return sizes


def choose_size(reader: Reader, workers: Workers, limit: int, multiple: int) -> tuple[int, int]:
    stride = 1
    if reader.seekable:
        stride = max(1, (reader.count or 0) // SIZE_SAMPLE)
    usable = (record for record in reader.records() if record.image is not None)
    sample = itertools.islice(usable, 0, stride * SIZE_SAMPLE, stride)
    sizes = [size for _, part in workers.map(upright_sizes, cache.chunks(sample, SIZE_SAMPLE)) for size in part]
    return default_size(sizes or [(limit, limit)], limit, multiple)


def locate(data: DataSource | None, flags: DataConfig, held_out: bool) -> Located:
    name = flags.dataset_name
    if name is not None and data is not None:
        raise UserError("Give either your own data or --dataset_name, not both.")
    if name in named.TORCHVISION:
        downloads = cache_root(flags) / "downloads"
        return Located(name, "fixed", lambda: named.read_torchvision(name, flags, downloads, held_out))
    if name is not None:
        reader, fingerprint = named.read_hub(name, flags, held_out)
        return Located(name, digest_values(fingerprint), lambda: reader)
    if data is None:
        data = BUNDLED_DIGITS
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        listing = list_files(path)
        return Located(str(path.resolve()), listing.stamp, lambda: recognise(listing, flags, held_out))
    source = open_memory(data, flags, held_out)
    if source is None:
        return Located(None, "", lambda: None)
    return Located(None, source.stamp, source.reader)


def build_cache(folder: Path, reader: Reader, flags: DataConfig, limit: int, multiple: int) -> None:
    with contextlib.closing(Workers(reader.in_memory)) as workers, atomically(folder) as partial:
        if flags.resolution:
            size = flags.resolution[0], flags.resolution[-1]
        else:
            size = choose_size(reader, workers, limit, multiple)
        cache.build(partial, reader, Framing(size, flags.center_crop, flags.background), flags.channels, workers)


def prune(current: Path, family: str, keep: int) -> None:
    """Delete all but the `keep` most recently used caches whose names begin with `family`."""
    others = [folder for folder in current.parent.glob(f"*{family}-*") if folder != current]
    others.sort(key=lambda folder: folder.stat().st_mtime_ns, reverse=True)
    for folder in others[keep - 1 :]:
        discard(folder)


def load_split(
    path: DataSource | None, flags: DataConfig, held_out: bool, limit: int = 64, multiple: int = 1
) -> Dataset | None:
    """Open the cache, building it first if the data or the preprocessing have changed.

    Without --resolution, the size is at most about `limit` squared, and its sides are multiples of `multiple`.
    """
    root = cache_root(flags) / "images"
    refuse_inside(path, root, "--cache_dir")
    located = locate(path, flags, held_out)
    columns = flags.image_column, flags.caption_column, flags.label_column
    framing = flags.resolution or (limit, multiple), flags.channels, flags.center_crop, flags.background
    key = digest_values(CACHE_VERSION, located.origin, held_out, columns, framing)
    if located.origin is None:  # nothing says which earlier data this replaces, so the latest few are kept
        family = "memory"
        folder = root / f"{family}-{digest_values(key, located.stamp)}"
        keep = MEMORY_CACHES
    else:
        family = key
        folder = root / f"{family}-{located.stamp}"
        keep = 1
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{family}.lock"):  # other processes wait here, outside any collective
        if folder.exists():
            with contextlib.suppress(OSError):  # someone else's cache can still be read
                folder.touch()
            with contextlib.suppress(OSError, ValueError):
                return Dataset.open(folder)
            discard(folder)  # damaged
        reader = located.read()
        if reader is None:
            return None
        build_cache(folder, reader, flags, limit, multiple)
        prune(folder, family, keep)
        return Dataset.open(folder)


def skip_report(data: Dataset, most: int | None = 20) -> str:
    lines = [f"Skipped {len(data.skipped):,} of {len(data) + len(data.skipped):,} samples:"]
    lines += [f"  {source!r} {reason}" for source, reason in data.skipped[:most]]
    if len(lines) <= len(data.skipped):
        lines.append(f"  and {len(data.skipped) - len(lines) + 1:,} more, which `mmdit inspect` lists")
    return "\n".join(lines)


def check_usable(data: Dataset, flags: DataConfig) -> None:
    skipped, total = len(data.skipped), len(data) + len(data.skipped)
    few = min(ALWAYS_SKIPPABLE, total // 3) if flags.max_skipped else 0
    if not len(data) or skipped > max(few, flags.max_skipped * total):
        remedy = "Mend them, or raise --max_skipped to train on the rest." if len(data) else "No sample is usable."
        raise UserError(f"{skip_report(data)}\nThat is too many. {remedy}")


def load(path: DataSource | None, flags: DataConfig, limit: int = 64, multiple: int = 1) -> Dataset:
    """The training split, with few enough faults to use."""
    data = load_split(path, flags, False, limit, multiple)
    assert data is not None
    check_usable(data, flags)
    return data
