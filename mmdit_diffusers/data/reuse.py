"""What an encoder gives for each image or caption: computed once, and copied when the set around it changes."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from tqdm import tqdm

from ..storage import atomically, digest_values, remove
from .pieces import claim, laid_out, manifest_of, merged, pieces_in, write_manifest

SUFFIX = ".f16"
WORKSHOP = "workshop"


class Gathered(NamedTuple):
    path: Path
    reused: int = 0  # of the different items, from the file of an earlier set
    encoded: int = 0
    dropped: int = 0  # which that file held, and this set lacks

    def report(self, what: str) -> list[str]:
        if not (self.reused or self.dropped):
            return []
        return [
            f"The data has changed: kept {self.reused:,} {what}, encoded {self.encoded:,}, and deleted "
            f"{self.dropped:,} that it no longer needs."
        ]


def gather(
    folder: Path, keys: Sequence[str], sizes: Sequence[int], group: int, encode: Callable[[list[int]], bytes], what: str
) -> Gathered:
    """A file with each item's bytes, end to end. `encode` gives those of up to `group` items, by their indices.

    `folder` is for one encoder. Processes that see it share the work, and an interrupted one loses only its group.
    """
    path = folder / (digest_values(keys) + SUFFIX)
    workshop = folder / WORKSHOP
    total = sum(sizes)

    def is_finished() -> bool:
        return path.exists() and path.stat().st_size == total

    if is_finished():
        return Gathered(path)
    with FileLock(folder / "lock"):
        earlier = list(folder.glob(f"[!.]*{SUFFIX}"))
        held = {key: span for file in earlier for key, span in pieces_in(file).items()}
    first_places: dict[str, int] = {}
    for index, key in enumerate(keys):
        first_places.setdefault(key, index)
    missing = [index for key, index in first_places.items() if key not in held]
    groups = [missing[start : start + group] for start in range(0, len(missing), group)]
    by_name = {digest_values([keys[index] for index in items]): items for items in groups}

    def is_done(name: str) -> bool:
        return (workshop / name).exists() or is_finished()

    with tqdm(desc=f"Encoding {what}", total=len(missing), leave=False, delay=1) as progress:
        for wait in (False, True):
            for name, lock in claim(workshop, list(by_name), is_done, wait):
                with contextlib.ExitStack() as stack:
                    stack.callback(lock.release)
                    values = encode(by_name[name])
                    stack.enter_context(atomically(workshop / name)).write_bytes(values)
                progress.update(len(by_name[name]))

    reused = len(first_places) - len(missing)
    gathered = Gathered(path, reused, len(missing), len(held) - reused)
    with FileLock(folder / "lock"):
        if not is_finished():
            for name, items in by_name.items():
                held |= laid_out(workshop / name, [keys[index] for index in items], [sizes[index] for index in items])
            write_manifest(path, keys, sizes)
            with atomically(path) as partial, partial.open("wb") as file:
                for span in merged(held[key] for key in keys):
                    file.writelines(span.blocks())
            for old in set(earlier) - {path}:
                remove(old)
                remove(manifest_of(old))
            shutil.rmtree(workshop, ignore_errors=True)  # a slower process may still be looking for work in it
    return gathered
