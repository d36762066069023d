"""WebDataset's tar shards."""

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
    end: int  # in the tar
    problem: str | None = None


def sample_key(member: tarfile.TarInfo) -> str:
    folder, name = posixpath.split(member.name)
    return posixpath.join(folder, name.split(".")[0])


def files_in(tar: tarfile.TarFile, where: str) -> Iterator[tarfile.TarInfo]:
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or they would pile up
        if member.isfile() and posixpath.basename(member.name)[0] != ".":
            yield member
    # tarfile takes a cut between two members, or inside a header, for the end.
    if tar.fileobj.tell() < tar.offset + tarfile.BLOCKSIZE:
        raise UserError(f"{where} ends early, and is probably incomplete.")


def group_members(listing: Listing, shard: str) -> Iterator[tuple[str, dict[str, bytes], int]]:
    """WebDataset's convention: neighbours whose names agree up to the first dot are one sample. With where it ends."""
    where = listing.describe(shard)
    with reading(where), listing.open_stream(shard) as stream, tarfile.open(fileobj=stream, mode="r|*") as tar:
        for key, group in itertools.groupby(files_in(tar, where), sample_key):
            parts = {}
            for member in group:
                if file := tar.extractfile(member):
                    parts[member.name[len(key) + 1 :].lower()] = file.read()
            yield key, parts, member.offset_data + member.size


def sample_fields(parts: dict[str, bytes]) -> dict[str, object]:
    fields = json.loads(parts.get("json", "{}"))
    if not isinstance(fields, dict):
        fields = {}
    return fields | {part: as_text(parts[part], part) for part in TEXT_PARTS if part in parts}


def image_parts(parts: Collection[str], flags: DataConfig) -> tuple[str, str]:
    """Those of the image and of its conditioning image. mask.png may be asked for as "mask"."""

    def called(name: str | None) -> str:
        return next((part for part in parts if name and name.lower() in (part, without_suffix(part))), "")

    control = called(flags.conditioning_image_column)
    if flags.image_column:
        return called(flags.image_column), control
    images = [part for part in parts if part != control and suffix_of(f".{part}") in (*IMAGE_SUFFIXES, ".npy")]
    return min(images, key=lambda part: part.endswith("npy"), default=""), control


def as_sample(shard: str, key: str, parts: dict[str, bytes], end: int, flags: DataConfig) -> Sample:
    image, control = image_parts(parts, flags)
    try:
        return Sample(shard, key, parts.get(image), parts.get(control), sample_fields(parts), end)
    except (ValueError, RecursionError) as error:
        return Sample(shard, key, None, None, {}, end, f"has text or JSON that cannot be read: {error}")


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
            return [Record(source, problem=sample.problem or "has no image next to it")]
        records = self.condition.records(source, sample.image, sample.fields.get(self.condition.column or ""))
        return self.extras.add_to(records, sample.fields, sample.control)


def read_samples(listing: Listing, shards: Sequence[str], flags: DataConfig) -> Iterator[Sample]:
    for shard in shards:
        for key, parts, end in group_members(listing, shard):
            yield as_sample(shard, key, parts, end, flags)


def first_samples(listing: Listing, shards: Sequence[str], flags: DataConfig) -> list[Sample]:
    samples: list[Sample] = []
    try:
        samples.extend(itertools.islice(read_samples(listing, shards, flags), SAMPLES_FOR_COLUMNS))
    except UserError:
        if not samples:  # otherwise it is reported when its shard is read
            raise
    return samples


def read_tars(listing: Listing, shards: Sequence[str], flags: DataConfig) -> Reader:
    first = first_samples(listing, shards, flags)
    columns = TarColumns(first, flags, shards[0])
    could_lose_labels = columns.condition.column is None and flags.guesses_a_condition

    def records(shard: str) -> Iterator[Record]:
        first_folder = None
        for sample in read_samples(listing, [shard], flags):
            folder, name = posixpath.split(sample.key)
            first_folder = folder if first_folder is None else first_folder
            if could_lose_labels and (folder != first_folder or name == "metadata"):
                where = listing.describe(shard)
                raise UserError(f"{where} is an archive of a folder, not a WebDataset shard; unpack it first.")
            yield from columns.records(sample)

    parts = [listing.part(shard, records, (columns.condition, columns.extras)) for shard in shards]
    ends = [sample.end for sample in first if sample.shard == shards[0]]
    estimate = len(shards) * listing.size(shards[0]) * len(ends) // max([1, *ends])
    return Reader("WebDataset", parts, label_column=columns.condition.label, estimate=estimate)
