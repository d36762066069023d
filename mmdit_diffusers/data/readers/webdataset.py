"""WebDataset's tar shards."""

import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...config.data import DataConfig
from ...errors import UserError
from ..images import IMAGE_SUFFIXES
from ..records import Condition, Reader, Record
from .damage import reading
from .folders import as_text


def tar_samples(path: Path) -> Iterator[tuple[str, dict[str, bytes]]]:
    """WebDataset's convention: neighbours whose names agree up to the first dot are one sample."""

    def key(member: tarfile.TarInfo) -> str:
        folder, name = posixpath.split(member.name)
        return posixpath.join(folder, name.split(".")[0])

    with reading(path), tarfile.open(path, "r|*") as tar:
        members = (member for member in tar if member.isfile() and posixpath.basename(member.name)[0] != ".")
        for name, group in itertools.groupby(members, key):
            parts = {
                member.name[len(name) + 1 :].lower(): file.read()
                for member in group
                if (file := tar.extractfile(member))
            }
            yield name, parts
    # tarfile takes a cut between two members, or inside a header, for the end.
    if path.suffix.lower() == ".tar" and path.stat().st_size < tar.offset + tarfile.BLOCKSIZE:
        raise UserError(f"{path} ends early, and is probably incomplete.")


def tar_fields(source: str, parts: dict[str, bytes]) -> dict[str, Any]:
    try:
        fields = json.loads(parts.get("json", "{}"))
    except ValueError as error:
        raise UserError(f"{source}.json is not JSON: {error}") from error
    texts = {part: as_text(parts[part], source) for part in ("txt", "caption", "cls") if part in parts}
    return {**(fields if isinstance(fields, dict) else {}), **texts}


def read_tars(root: Path, names: Sequence[str], flags: DataConfig) -> Reader:
    def samples() -> Iterator[tuple[str, bytes | None, dict[str, Any]]]:
        for name in names:
            for key, parts in tar_samples(root / name):
                images = [part for part in parts if "." + part.rpartition(".")[2] in IMAGE_SUFFIXES]
                chosen = flags.image_column or next(iter(images), "")
                yield f"{name}#{key}", parts.get(chosen), tar_fields(f"{name}#{key}", parts)

    first = list(itertools.islice(samples(), 100))
    condition = Condition.among(list(dict.fromkeys(key for *_, row in first for key in row)), flags, names[0])

    def records() -> Iterator[Record]:
        folders: dict[str, str] = {}
        for source, image, row in samples():
            shard, _, key = source.rpartition("#")
            nested = folders.setdefault(shard, posixpath.dirname(key)) != posixpath.dirname(key)
            if not (any(condition) or flags.unconditional) and (
                nested or posixpath.basename(key) == "metadata"
            ):  # labels would be lost
                raise UserError(f"{root / shard} is an archive of a folder, not a WebDataset shard; unpack it first.")
            yield (
                Record(source, problem="has no image next to it")
                if image is None
                else condition.record(source, image, row)
            )

    return Reader("WebDataset", records)
