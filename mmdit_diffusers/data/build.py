"""Decode a reader's parts, in parallel, and join them into a cache."""

import contextlib
import errno
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..config.data import DataConfig
from ..storage import Json, atomically, digest_values, remove, write_json
from .cache import ATTRIBUTES, BUCKETS, CONDITIONS, CONTROL, HASHES, IMAGES, INDEX, PLACES, SOURCES, THUMBNAILS
from .cells import read_attributes
from .decoder import FILES, Role, reduced_to_grey
from .formats import Formats
from .images import NeedsSurvey
from .parts import CONTENTS, Contents, DecodedParts
from .pieces import Span, write_manifest
from .planning import Plan, choose_size, chunk_length
from .records import Reader
from .workers import Workers


@dataclass(frozen=True)
class Request:
    """Without --resolution, the size is at most about `limit` squared. Its sides are multiples of `multiple`."""

    flags: DataConfig
    formats: Formats
    limit: int
    multiple: int


def converted(span: Span, size: int) -> Iterator[bytes]:
    """A part as `size` bytes: it may be RGB in a grey set, or come from a set that was grey."""
    if size == span.size:
        return span.blocks()
    if 3 * size == span.size:
        return map(reduced_to_grey, span.blocks())
    if size == 3 * span.size:
        return (np.frombuffer(block, np.uint8).repeat(3).tobytes() for block in span.blocks())
    remove(span.path.parent)
    raise FileNotFoundError(errno.ENOENT, "A power cut has left it short", str(span.path))


@dataclass
class Build:
    """Decoded parts, ready to be joined."""

    reader: Reader
    plan: Plan
    parts: DecodedParts

    def join_file(self, folder: Path, file: str, sizes: Sequence[int], salt: bytes = b"") -> str:
        """Returns its digest."""
        digest = hashlib.sha256(salt)
        with (folder / file).open("wb") as stream:
            for key, size in zip(self.parts.keys, sizes, strict=True):
                for block in converted(self.parts.span(key, file), size):
                    stream.write(block)
                    digest.update(block)
        write_manifest(folder / file, self.parts.keys, sizes)
        return digest.hexdigest()

    def write_images(
        self, folder: Path, role: Role, parts: Sequence[Contents], conditions: np.ndarray
    ) -> dict[str, Json]:
        """Returns the entries of the index that describe them."""
        decoder = self.parts.decoder
        scale = self.plan.scales[role]
        own = [FILES[role]] if role == "control" else [IMAGES, HASHES, THUMBNAILS]
        files = [file for file in own if file in decoder.sample_bytes]
        pixel_files = set(files) - {HASHES}
        asked = self.plan.asked[role].channels
        looks_grey = not any(pixel_files.intersection(part.coloured) for part in parts)
        is_grey = not scale.pixel_format and (asked == 1 or (asked is None and looks_grey))
        own_folder = (folder / FILES[role]).parent
        own_folder.mkdir(exist_ok=True)
        digests = []
        for file in files:
            each = decoder.sample_bytes[file] // (3 if is_grey and file in pixel_files else 1)
            digests.append(
                self.join_file(folder, file, [each * len(part.sources) for part in parts], conditions.tobytes())
            )
        np.save(own_folder / CONDITIONS, conditions)
        if decoder.bucket_sizes:
            np.save(own_folder / BUCKETS, np.array([bucket for part in parts for bucket in part.buckets], np.int64))
        return {
            "shape": [len(conditions), *self.plan.size, 1 if is_grey else scale.channels],
            "digest": digests[0],
            "levels": scale.levels,
            "dtype": scale.dtype,
            "pixel_format": scale.pixel_format,
            "bucket_sizes": decoder.bucket_sizes,
            "has_pixels": FILES[role] in files,
            "has_thumbnails": THUMBNAILS in files,
        }

    def write(self, folder: Path) -> None:
        reader = self.reader
        flags = self.plan.flags
        spans = [self.parts.span(key, CONTENTS) for key in self.parts.keys]
        parts = list(map(Contents.read, spans))
        contents = Contents.joined(parts)
        contents.check(reader.label_column)
        names = contents.names(reader.class_names or [])
        ids = {name: place for place, name in enumerate(names)}
        conditions = np.array([ids[value] for value in contents.values], np.int64)

        folder.mkdir()
        index = self.write_images(folder, "image", parts, conditions)
        further = [index[key] for key in ("pixel_format", "bucket_sizes") if index[key]]  # 0.2.0 had none of these
        if flags.aspect_buckets:
            further.append(contents.buckets)
        if flags.conditioning_image_column:
            control = self.write_images(folder, "control", parts, conditions)
            bare: dict[str, Json] = {"layout": reader.layout, "class_names": None, "captions": None, "skipped": []}
            write_json(folder / CONTROL / INDEX, bare | control)
            further += [control["digest"], control["pixel_format"]]
        kinds: dict[str, str] = {}
        if flags.attributes:
            kinds, attributes = read_attributes(flags.attributes, contents.cells, contents.sources)
            write_json(folder / ATTRIBUTES, attributes)
            further += [list(kinds.items()), attributes]
        if not index["has_pixels"]:
            owners = np.repeat(np.arange(len(parts)), [len(part.sources) for part in parts])
            np.save(folder / PLACES, np.stack([owners, np.array(contents.places, np.int64)], axis=1))
        self.join_file(folder, CONTENTS, [span.size for span in spans])
        write_json(folder / SOURCES, contents.sources)
        index |= {
            "layout": reader.layout,
            "class_names": names if "classes" in contents.kinds else None,
            "captions": names if "captions" in contents.kinds else None,
            "skipped": contents.skipped,
            "digest": digest_values(index["digest"], index["shape"], names, contents.kinds, *further),
            "unused": reader.unused,
            "attribute_kinds": kinds,
            "is_paired": bool(flags.conditioning_image_column),
            "remarks": Counter(contents.remarks),
        }
        write_json(folder / INDEX, index)

    def join(self, folder: Path) -> None:
        with atomically(folder) as partial:
            self.write(partial)


def decode_parts(
    reader: Reader,
    training: Callable[[], Reader],
    request: Request,
    folder: Path,
    workshop: Path,
    earlier: Sequence[Path] = (),
) -> Build:
    """Any number of processes may do this at once, for the cache that one of them will join in `folder`."""
    flags = request.flags
    with contextlib.closing(Workers(reader.in_memory)) as workers:
        if flags.resolution:
            size = flags.resolution[0], flags.resolution[-1]
        else:
            size = choose_size(reader, workers, request.limit, request.multiple)
        plan = Plan(size, request.multiple, flags, request.formats, training, workers)
        while True:
            decoder = plan.decoder()
            parts = DecodedParts(reader.parts, decoder, workshop, earlier)
            length = min(chunk_length(reader, workers), decoder.most_records)
            try:
                parts.decode(workers, length, reader.count, is_needless=folder.exists)
                return Build(reader, plan, parts)
            except NeedsSurvey as need:
                [role] = need.args
            plan.measure(role)
