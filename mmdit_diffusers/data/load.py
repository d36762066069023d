"""From the data flags to a cached data set."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import atomically, digest_values, discard
from . import cache, named
from .cache import Dataset
from .images import Framing, default_size, upright_size
from .layouts import list_files, recognise
from .records import Reader

BUNDLED_DIGITS = Path(__file__).with_name("digits.npz")
CACHE_VERSION = 1  # raise it whenever the same files would give other samples
SIZE_SAMPLE = 200
ALWAYS_SKIPPABLE = 5


def cache_root(flags: DataConfig) -> Path:
    return (flags.cache_dir or Path(os.environ.get("MMDIT_CACHE") or "~/.cache/mmdit_diffusers")).expanduser()


def refuse_inside(data: Path | None, target: Path | None, flag: str) -> None:
    if not (data and target and target.resolve().is_relative_to(data.resolve())):
        return
    raise UserError(f"{flag} {target} lies inside the data folder {data}, which is never written to; move it outside.")


def choose_size(reader: Reader, limit: int, multiple: int) -> tuple[int, int]:
    stride = max(1, (reader.count or 0) // SIZE_SAMPLE) if reader.seekable else 1
    usable = (record.image for record in reader.records() if record.image is not None)
    sizes = []
    for image in itertools.islice(usable, 0, stride * SIZE_SAMPLE, stride):
        with contextlib.suppress(Exception):  # reported when it is decoded
            sizes.append(upright_size(image))
    return default_size(sizes or [(limit, limit)], limit, multiple)


def locate(path: Path | None, flags: DataConfig, held_out: bool) -> tuple[str, str, Callable[[], Reader | None]]:
    """Where the data is from, a stamp of its present state, and a way to read it."""
    if (name := flags.dataset_name) is None:
        listing = list_files(path or BUNDLED_DIGITS)
        return str((path or BUNDLED_DIGITS).resolve()), listing.stamp, lambda: recognise(listing, flags, held_out)
    if path:
        raise UserError("Give either a data folder or --dataset_name, not both.")
    if name in named.TORCHVISION:
        return name, "fixed", lambda: named.read_torchvision(name, flags, cache_root(flags) / "downloads", held_out)
    reader, fingerprint = named.read_hub(name, flags, held_out)
    return name, digest_values(fingerprint), lambda: reader


def load_split(
    path: Path | None, flags: DataConfig, held_out: bool, limit: int = 64, multiple: int = 1
) -> Dataset | None:
    """Open the cache, building it first if the files or the preprocessing have changed.

    Without --resolution, the size is at most about `limit` squared, and its sides are multiples of `multiple`.
    """
    root = cache_root(flags) / "images"
    refuse_inside(path, root, "--cache_dir")
    origin, stamp, read = locate(path, flags, held_out)
    columns = flags.image_column, flags.caption_column, flags.label_column
    framing = flags.resolution or (limit, multiple), flags.channels, flags.center_crop, flags.background
    key = digest_values(CACHE_VERSION, origin, held_out, columns, framing)
    folder = root / f"{key}-{stamp}"
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / f"{key}.lock"):  # other processes wait here, outside any collective
        if folder.exists():
            with contextlib.suppress(OSError, ValueError):
                return Dataset.open(folder)
            discard(folder)  # damaged
        if (reader := read()) is None:
            return None
        size = (flags.resolution[0], flags.resolution[-1]) if flags.resolution else choose_size(reader, limit, multiple)
        workers = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        with atomically(folder) as partial:
            cache.build(
                partial, reader, Framing(size, flags.center_crop, flags.background), flags.channels, min(workers, 32)
            )
        for outdated in root.glob(f"*{key}-*"):
            if outdated != folder:
                discard(outdated)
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


def load(path: Path | None, flags: DataConfig, limit: int = 64, multiple: int = 1) -> Dataset:
    """The training split, with few enough faults to use."""
    data = load_split(path, flags, False, limit, multiple)
    assert data is not None
    check_usable(data, flags)
    return data
