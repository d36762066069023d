"""Writes that a kill, a power cut or a full disk cannot leave half done."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial-"


def flush(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Delete a folder so that it is never seen partly deleted under its own name."""
    aside = path.with_name(PARTIAL + path.name)
    remove(aside)
    remove(path.rename(aside))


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
        partial.replace(path)
        flush(path.parent)
    finally:
        remove(partial)


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(value, indent=1) + "\n")


def digest_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_values(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]
