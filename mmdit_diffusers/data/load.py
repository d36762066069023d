"""From the data flags to a cached data set."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union

import numpy as np
from filelock import FileLock

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import digest_values, discard
from .build import build_cache
from .cache import Dataset
from .formats import OWN_FORMATS, Formats
from .images import check_background
from .layouts import add_sibling, list_data, recognise
from .readers import named
from .readers.memory import open_memory
from .records import Reader

if TYPE_CHECKING:
    import datasets
    import torch

BUNDLED_DIGITS = Path(__file__).with_name("digits.npz")
CACHE_VERSION = 3  # raise it whenever the same files would give other samples
ALWAYS_SKIPPABLE = 5
MEMORY = "memory"
MEMORY_CACHES = 6
BUILD_ATTEMPTS = 3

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
        listing, table = list_data(path)
        if flags.conditioning_image_column:
            add_sibling(listing, flags.conditioning_image_column)
        return Located(str(path.resolve()), listing.stamp, lambda: recognise(listing, table, flags, held_out))
    source = open_memory(data, flags, held_out)
    if source is None:
        return Located(None, "", lambda: None)
    return Located(None, source.stamp, source.reader)


def prune(current: Path, family: str, keep: int) -> None:
    """Delete all but the `keep` most recently used caches whose names begin with `family`."""
    others = [folder for folder in current.parent.glob(f"*{family}-*") if folder != current]
    others.sort(key=lambda folder: folder.stat().st_mtime_ns, reverse=True)
    for folder in others[keep - 1 :]:
        discard(folder)


def open_or_build(folder: Path, family: str, build: Callable[[], bool]) -> Dataset | None:
    """`build` returns False where there is nothing to build from."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_name(f"{family}.lock")):  # other processes wait here, outside any collective
        if folder.exists():
            with contextlib.suppress(OSError):  # someone else's cache can still be read
                os.utime(folder)
            with contextlib.suppress(OSError, ValueError):
                return Dataset.open(folder)
            discard(folder)  # damaged
        if not build():
            return None
        prune(folder, family, keep=MEMORY_CACHES if family == MEMORY else 1)
        return Dataset.open(folder)


def with_formats(flags: DataConfig, formats: Formats) -> DataConfig:
    attributes = flags.attributes or dict.fromkeys(formats.attribute_kinds)
    kinds = {name: kind or formats.attribute_kinds.get(name) for name, kind in attributes.items()}
    columns = [f"{name}:{kind}" if kind else name for name, kind in kinds.items()]
    return replace(flags, channels=formats.image.channels or flags.channels, attribute_columns=columns)


def load_split(
    path: DataSource | None,
    flags: DataConfig,
    held_out: bool,
    limit: int = 64,
    multiple: int = 1,
    formats: Formats = OWN_FORMATS,
) -> Dataset | None:
    """Open the cache, building it first if the data or the preprocessing have changed.

    Without --resolution, the size is at most about `limit` squared, and its sides are multiples of `multiple`.
    `formats` are those of the model or the training split that the data must suit.
    """
    flags = with_formats(flags, formats)
    root = cache_root(flags) / "images"
    refuse_inside(path, root, "--cache_dir")
    check_background(flags.background)
    located = locate(path, flags, held_out)
    columns = flags.image_column, flags.caption_column, flags.label_column
    extras = flags.attribute_columns, flags.conditioning_image_column, flags.instance_prompt
    size = flags.resolution or (limit, multiple)
    framing = size, flags.channels, flags.center_crop, flags.background, flags.image_interpolation_mode
    key = digest_values(CACHE_VERSION, located.origin, held_out, columns, extras, framing, asdict(formats))
    if located.origin is None:  # nothing says which earlier data this replaces, so the latest few are kept
        family = MEMORY
        folder = root / f"{family}-{digest_values(key, located.stamp)}"
    else:
        family = key
        folder = root / f"{family}-{located.stamp}"

    def build() -> bool:
        reader = located.read()
        if reader is None:
            return False

        def training() -> Reader:
            if not held_out:
                return reader
            return locate(path, flags, held_out=False).read() or reader

        build_cache(folder, reader, training, flags, formats, limit, multiple)
        return True

    for _ in range(BUILD_ATTEMPTS):
        try:
            return open_or_build(folder, family, build)
        except FileNotFoundError as error:
            if not Path(error.filename or "").absolute().is_relative_to(root.absolute()):
                raise
    raise UserError(f"Something keeps deleting the cache in {root} while it is built; choose another --cache_dir.")


def reading_report(data: Dataset) -> list[str]:
    """All that a user must be told about how the data was read."""
    if data.skipped:
        return [*data.notes(), skip_report(data)]
    return data.notes()


def skip_report(data: Dataset, most: int | None = 20) -> str:
    shown = data.skipped[:most]
    lines = [f"Skipped {len(data.skipped):,} of {len(data) + len(data.skipped):,} samples:"]
    lines += [f"  {source!r} {reason}" for source, reason in shown]
    if len(shown) < len(data.skipped):
        lines.append(f"  and {len(data.skipped) - len(shown):,} more, which `mmdit inspect` lists")
    return "\n".join(lines)


def check_usable(data: Dataset, flags: DataConfig) -> None:
    if not len(data):
        raise UserError(f"{skip_report(data)}\nNo sample is usable.")
    for name in data.attribute_kinds:
        if not any(name in row for row in data.attributes):
            raise UserError(f"The attribute {name!r} is empty for every image; leave it out of --attribute_columns.")
    total = len(data) + len(data.skipped)
    allowed = flags.max_skipped * total
    if flags.max_skipped:
        allowed = max(allowed, min(ALWAYS_SKIPPABLE, total // 3))
    if len(data.skipped) > allowed:
        remedy = "Mend them, or raise --max_skipped to train on the rest."
        raise UserError(f"{skip_report(data)}\nThat is too many. {remedy}")


def load(
    path: DataSource | None, flags: DataConfig, limit: int = 64, multiple: int = 1, formats: Formats = OWN_FORMATS
) -> Dataset:
    """The training split, with few enough faults to use."""
    data = load_split(path, flags, held_out=False, limit=limit, multiple=multiple, formats=formats)
    assert data is not None
    check_usable(data, flags)
    return data
