"""Files that are joined from keyed pieces, so that a later version can copy what an earlier one holds.

Processes that see the same folder share the making of the pieces by locks, and need no other word with each other.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from ..storage import read_json, write_json

BLOCK_BYTES = 3 << 20  # whole RGB pixels


class Span(NamedTuple):
    path: Path
    start: int
    size: int

    @classmethod
    def whole(cls, path: Path) -> "Span":
        return cls(path, 0, path.stat().st_size)

    def blocks(self) -> Iterator[bytes]:
        with self.path.open("rb") as file:
            file.seek(self.start)
            for done in range(0, self.size, BLOCK_BYTES):
                yield file.read(min(BLOCK_BYTES, self.size - done))


def laid_out(path: Path, keys: Sequence[str], sizes: Sequence[int]) -> dict[str, Span]:
    starts = itertools.accumulate(sizes, initial=0)
    return {key: Span(path, start, size) for key, start, size in zip(keys, starts, sizes, strict=False)}


def manifest_of(path: Path) -> Path:
    return path.with_suffix(".pieces")


def write_manifest(path: Path, keys: Sequence[str], sizes: Sequence[int]) -> None:
    write_json(manifest_of(path), {"keys": keys, "sizes": sizes})


def pieces_in(path: Path) -> dict[str, Span]:
    """None of a file that is missing or damaged."""
    try:
        manifest = read_json(manifest_of(path))
        is_whole = path.stat().st_size == sum(manifest["sizes"])
    except (OSError, ValueError):
        return {}
    return laid_out(path, manifest["keys"], manifest["sizes"]) if is_whole else {}


def merged(spans: Iterable[Span]) -> list[Span]:
    """With neighbours in a file as one."""
    runs: list[Span] = []
    for span in spans:
        if runs and runs[-1].path == span.path and runs[-1].start + runs[-1].size == span.start:
            runs[-1] = runs[-1]._replace(size=runs[-1].size + span.size)
        else:
            runs.append(span)
    return runs


def claim(
    folder: Path, keys: Sequence[str], is_done: Callable[[str], bool], wait: bool
) -> Iterator[tuple[str, BaseFileLock]]:
    """The pieces that this process is to make, each with a lock to release afterwards.

    Go through them first without waiting, which passes over what others are making, and then with it. Those who wait
    do so in one order, so none can wait for another in a circle.
    """
    first = 0 if wait or not keys else os.getpid() * 7919 % len(keys)  # apart, since neighbours share a shard
    for key in [*keys[first:], *keys[:first]]:
        if is_done(key):
            continue
        lock = FileLock(folder / f"{key}.lock")
        try:
            lock.acquire(timeout=-1 if wait else 0)
        except Timeout:
            continue
        except FileNotFoundError:  # another process may just have finished, and cleared the folder away
            if is_done(key):
                continue
            raise
        if is_done(key):
            lock.release()
        else:
            yield key, lock
