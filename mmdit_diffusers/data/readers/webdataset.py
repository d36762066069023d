"""WebDataset's tar shards."""

import io
import itertools
import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...config.data import DataConfig
from ...errors import UserError
from ..conditions import Condition
from ..damage import as_text, reading
from ..decoding import IMAGE_SUFFIXES
from ..listing import Listing, suffix_of
from ..records import Reader, Record

TEXT_PARTS = ("txt", "caption", "cls")
SAMPLES_FOR_COLUMNS = 100


class Sample(NamedTuple):
    shard: str
    key: str
    image: bytes | None
    fields: dict[str, object]


def sample_key(member: tarfile.TarInfo) -> str:
    folder, name = posixpath.split(member.name)
    return posixpath.join(folder, name.split(".")[0])


def group_members(listing: Listing, shard: str) -> Iterator[tuple[str, dict[str, bytes]]]:
    """WebDataset's convention: neighbours whose names agree up to the first dot are one sample."""
    with reading(listing.describe(shard)), listing.open(shard) as stream:
        with tarfile.open(fileobj=stream, mode="r|*") as tar:
            members = (member for member in tar if member.isfile() and posixpath.basename(member.name)[0] != ".")
            for key, group in itertools.groupby(members, sample_key):
                parts = {}
                for member in group:
                    if file := tar.extractfile(member):
                        parts[member.name[len(key) + 1 :].lower()] = file.read()
                yield key, parts
        # tarfile takes a cut between two members, or inside a header, for the end.
        if suffix_of(shard) == ".tar" and stream.seek(0, io.SEEK_END) < tar.offset + tarfile.BLOCKSIZE:
            raise UserError(f"{listing.describe(shard)} ends early, and is probably incomplete.")


def sample_fields(source: str, parts: dict[str, bytes]) -> dict[str, object]:
    try:
        fields = json.loads(parts.get("json", "{}"))
    except ValueError as error:
        raise UserError(f"{source}.json is not JSON: {error}") from error
    if not isinstance(fields, dict):
        fields = {}
    return fields | {part: as_text(parts[part], source) for part in TEXT_PARTS if part in parts}


def read_samples(listing: Listing, shards: Sequence[str], image_part: str | None) -> Iterator[Sample]:
    for shard in shards:
        for key, parts in group_members(listing, shard):
            images = (part for part in parts if "." + part.rpartition(".")[2] in IMAGE_SUFFIXES)
            image = parts.get(image_part or next(images, ""))
            yield Sample(shard, key, image, sample_fields(f"{shard}#{key}", parts))


def read_tars(listing: Listing, shards: Sequence[str], flags: DataConfig) -> Reader:
    first = itertools.islice(read_samples(listing, shards, flags.image_column), SAMPLES_FOR_COLUMNS)
    columns = list(dict.fromkeys(column for sample in first for column in sample.fields))
    condition = Condition.among(columns, flags, shards[0])
    could_lose_labels = condition.column is None and not flags.unconditional

    def records() -> Iterator[Record]:
        first_folders: dict[str, str] = {}
        for shard, key, image, fields in read_samples(listing, shards, flags.image_column):
            folder, name = posixpath.split(key)
            has_folders = first_folders.setdefault(shard, folder) != folder
            if could_lose_labels and (has_folders or name == "metadata"):
                where = listing.describe(shard)
                raise UserError(f"{where} is an archive of a folder, not a WebDataset shard; unpack it first.")
            if image is None:
                yield Record(f"{shard}#{key}", problem="has no image next to it")
            else:
                yield from condition.records(f"{shard}#{key}", image, fields.get(condition.column or ""))

    return Reader("WebDataset", records, label_column=condition.label)
