"""Writes that a kill, a power cut or a full disk cannot leave half done."""

import filecmp
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"
RETRY_SECONDS = (0.05, 0.2, 0.5, 1, 2, 4)

Json = Any  # what the json module reads and writes


def flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> Path:
    """Windows refuses while a viewer or a virus scanner has either open, which seldom lasts."""
    for pause in RETRY_SECONDS:
        try:
            return source.replace(target)
        except PermissionError:
            time.sleep(pause)
    return source.replace(target)


def remove(path: Path) -> None:
    """A link is removed itself, never what it points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def hard_link(source: Path, target: Path) -> bool:
    """Whether it worked. Many file systems have none, such as exFAT and Google Drive."""
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        return False
    return True


def same_contents(first: Path, second: Path) -> bool:
    """Links to one file need no reading. Some file systems number all files alike, but those count no links."""
    return (first.stat().st_nlink > 1 and first.samefile(second)) or filecmp.cmp(first, second, shallow=False)


def link_or_copy(source: Path, target: Path) -> None:
    if not hard_link(source, target):
        shutil.copyfile(source, target)


def discard(path: Path) -> None:
    """Delete a folder so that it is never seen partly deleted under its own name."""
    aside = path.with_name(PARTIAL + path.name)
    remove(aside)
    remove(rename(path, aside))


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a place for a file or a new folder, which takes the name `path` once it is whole and on disk."""
    partial = path.with_name(PARTIAL + path.name)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        for part in [*partial.rglob("*"), partial]:
            flush(part)
        rename(partial, path)
        flush(path.parent)
    finally:
        remove(partial)


def read_json(path: Path) -> Json:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Json) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(value, indent=1) + "\n")


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_values(*values: Json) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]
