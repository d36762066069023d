"""From the data flags to a cached data set."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Union

import numpy as np
from filelock import FileLock

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import digest_values, discard
from .build import Request, decode_parts
from .cache import Dataset
from .formats import OWN_FORMATS, Formats
from .images import check_background
from .layouts import add_sibling, list_data, recognise
from .readers import named
from .readers.memory import open_memory
from .readers.remote import read_remote
from .records import Reader
from .rereading import Rereader
from .stream import open_stream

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
    if name is not None and flags.streaming:
        return Located(name, "", lambda: read_remote(name, flags, held_out))
    if name is not None and "://" in name:
        raise UserError("A URL can only be streamed; add --streaming, or download it and use --train_data_dir.")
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


class Family:
    """The caches of one source of data and one way to read it, as that data changes."""

    def __init__(self, root: Path, key: str, located: Located) -> None:
        in_memory = located.origin is None  # nothing says which earlier data this replaces, so the latest few are kept
        own = digest_values(key, located.stamp) if in_memory else key
        self.name = MEMORY if in_memory else key
        self.keep = MEMORY_CACHES if in_memory else 1
        self.folder = root / f"{self.name}-{own if in_memory else located.stamp}"
        self.workshop = root / f"{own}.parts"
        self.lasting_folder = None if in_memory else root / f"{key}.encoded"
        self.lock = FileLock(root / f"{self.name}.lock")  # other processes wait here, outside any collective

    def others(self) -> list[Path]:
        """The most recently used first."""
        others = [folder for folder in self.folder.parent.glob(f"*{self.name}-*") if folder != self.folder]
        return sorted(others, key=lambda folder: folder.stat().st_mtime_ns, reverse=True)

    def open(self) -> Dataset | None:
        if not self.folder.exists():
            return None
        with contextlib.suppress(OSError):  # someone else's cache can still be read
            os.utime(self.folder)
        with contextlib.suppress(OSError, ValueError):
            return Dataset.open(self.folder)
        discard(self.folder)  # damaged
        return None

    def open_or_build(
        self, read: Callable[[], Reader | None], training: Callable[[], Reader], request: Request
    ) -> Dataset | None:
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.lock:
            if (data := self.open()) is not None:
                return data
            reader = read()
            earlier = self.others()
        if reader is None:
            return None
        build = decode_parts(reader, training, request, self.folder, self.workshop, earlier)
        with self.lock:
            if not self.folder.exists():
                build.join(self.folder)
                for folder in self.others()[self.keep - 1 :]:
                    discard(folder)
            shutil.rmtree(self.workshop, ignore_errors=True)  # a slower process may still be looking for work in it
            return Dataset.open(self.folder)


def stamped(located: Located) -> Reader | None:
    """The reader, with a stamp for each of its parts."""
    reader = located.read()
    if reader:
        reader.parts = [part._replace(stamp=part.stamp or f"{located.stamp} {part.name}") for part in reader.parts]
    return reader


def with_formats(flags: DataConfig, formats: Formats) -> DataConfig:
    attributes = flags.attributes or dict.fromkeys(formats.attribute_kinds)
    kinds = {name: kind or formats.attribute_kinds.get(name) for name, kind in attributes.items()}
    columns = [f"{name}:{kind}" if kind else name for name, kind in kinds.items()]
    return replace(flags, channels=formats.image.channels or flags.channels, attribute_columns=columns)


def cache_key(located: Located, held_out: bool, request: Request) -> str:
    flags = request.flags
    columns = flags.image_column, flags.caption_column, flags.label_column
    extras = flags.attribute_columns, flags.conditioning_image_column, flags.instance_prompt
    size = flags.resolution or (request.limit, request.multiple), flags.aspect_buckets and request.multiple
    framing = flags.channels, flags.center_crop, flags.background, flags.image_interpolation_mode
    return digest_values(
        CACHE_VERSION, located.origin, held_out, columns, extras, size, framing, asdict(request.formats)
    )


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
    check_background(flags.background)
    request = Request(flags, formats, limit, multiple)
    located = locate(path, flags, held_out)
    read = functools.cache(lambda: stamped(located))

    def reader() -> Reader:
        found = read()
        assert found is not None
        return found

    def training() -> Reader:
        return (held_out and locate(path, flags, held_out=False).read()) or reader()

    if flags.streaming:
        return open_stream(reader(), request) if read() else None
    root = cache_root(flags) / "images"
    refuse_inside(path, root, "--cache_dir")
    family = Family(root, cache_key(located, held_out, request), located)
    for _ in range(BUILD_ATTEMPTS):
        try:
            data = family.open_or_build(read, training, request)
            break
        except FileNotFoundError as error:
            if not Path(error.filename or "").absolute().is_relative_to(root.absolute()):
                raise
    else:
        raise UserError(f"Something keeps deleting the cache in {root} while it is built; choose another --cache_dir.")
    read.cache_clear()  # a reader may hold a whole table, or all the arrays
    if data:
        data.lasting_folder = family.lasting_folder
        data.rereader = None if data.has_pixels else Rereader(data, reader, flags)
    return data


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
