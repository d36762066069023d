"""WebDataset's tar shards."""

import io
import itertools
import json
import posixpath
import tarfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...config.data import DataConfig
from ...errors import UserError
from ..conditions import Condition, Extras, free_columns
from ..damage import as_text, reading
from ..decoding import IMAGE_SUFFIXES
from ..listing import Listing, suffix_of, without_suffix
from ..records import Reader, Record

TEXT_PARTS = ("txt", "caption", "cls")
SAMPLES_FOR_COLUMNS = 100


class Sample(NamedTuple):
    shard: str
    key: str
    image: bytes | None
    control: bytes | None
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


def image_parts(parts: Collection[str], flags: DataConfig) -> tuple[str, str]:
    """Those of the image and of its conditioning image. mask.png may be asked for as "mask"."""

    def called(name: str | None) -> str:
        return next((part for part in parts if name and name.lower() in (part, without_suffix(part))), "")

    control = called(flags.conditioning_image_column)
    if flags.image_column:
        return called(flags.image_column), control
    images = [part for part in parts if part != control and suffix_of(f".{part}") in (*IMAGE_SUFFIXES, ".npy")]
    return min(images, key=lambda part: part.endswith("npy"), default=""), control


def as_sample(shard: str, key: str, parts: dict[str, bytes], flags: DataConfig) -> Sample:
    image, control = image_parts(parts, flags)
    return Sample(shard, key, parts.get(image), parts.get(control), sample_fields(f"{shard}#{key}", parts))


class TarColumns:
    """The condition columns of a WebDataset, found from its first samples."""

    def __init__(self, first: Sequence[Sample], flags: DataConfig, where: str) -> None:
        columns = list(dict.fromkeys(column for sample in first for column in sample.fields))
        self.condition = Condition.among(columns, flags, where)
        if flags.conditioning_image_column and any(sample.control for sample in first):
            columns = [*free_columns(columns, replace(flags, attribute_columns=[])), flags.conditioning_image_column]
        self.extras = Extras.among(columns, flags, where)

    def records(self, sample: Sample) -> list[Record]:
        source = f"{sample.shard}#{sample.key}"
        if sample.image is None:
            return [Record(source, problem="has no image next to it")]
        records = self.condition.records(source, sample.image, sample.fields.get(self.condition.column or ""))
        return self.extras.add_to(records, sample.fields, sample.control)


def read_samples(listing: Listing, shards: Sequence[str], flags: DataConfig) -> Iterator[Sample]:
    for shard in shards:
        for key, parts in group_members(listing, shard):
            yield as_sample(shard, key, parts, flags)


def read_tars(listing: Listing, shards: Sequence[str], flags: DataConfig) -> Reader:
    first = list(itertools.islice(read_samples(listing, shards, flags), SAMPLES_FOR_COLUMNS))
    columns = TarColumns(first, flags, shards[0])
    could_lose_labels = columns.condition.column is None and flags.guesses_a_condition

    def records() -> Iterator[Record]:
        first_folders: dict[str, str] = {}
        for sample in read_samples(listing, shards, flags):
            folder, name = posixpath.split(sample.key)
            has_folders = first_folders.setdefault(sample.shard, folder) != folder
            if could_lose_labels and (has_folders or name == "metadata"):
                where = listing.describe(sample.shard)
                raise UserError(f"{where} is an archive of a folder, not a WebDataset shard; unpack it first.")
            yield from columns.records(sample)

    return Reader("WebDataset", records, label_column=columns.condition.label)
