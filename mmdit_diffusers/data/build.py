"""Decode a reader's records, in parallel, into a cache."""

import contextlib
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..config.data import DataConfig
from ..errors import UserError
from ..storage import Json, atomically, digest_values, write_json
from .cache import ATTRIBUTES, CONDITIONS, CONTROL, IMAGES, INDEX, SOURCES
from .cells import read_attributes
from .conditions import refuse_measurements
from .decoding import Source
from .formats import Formats, ImageFormat
from .images import Frame, Framing, NeedsSurvey, Scale, default_size, upright_size
from .listing import unzip
from .records import Cell, ImageSource, Reader, Record, ZipMember, natural_order
from .survey import Survey, choose_scale, first_scale, survey_sources, survey_stacks
from .workers import Workers

CHUNK_BYTES = 4 << 20
CHUNK_RECORDS = 256
SIZE_SAMPLE = 200
ASPECT_TOLERANCE = 0.05

Role: TypeAlias = Literal["image", "control"]
Framings: TypeAlias = Mapping[Role, Framing]


class Decoded(NamedTuple):
    pixels: dict[Role, bytes]  # of the usable records only
    problems: list[str | None]  # for every record
    coloured: set[Role]
    remarks: Counter[str]


def source_of(record: Record, role: Role) -> Source:
    source = record.image if role == "image" else record.control
    assert source is not None and not isinstance(source, ZipMember)
    return source


def size_in_memory(image: ImageSource | None) -> int:
    if isinstance(image, bytes):
        return len(image)
    if isinstance(image, np.ndarray):
        return image.nbytes
    if isinstance(image, Image.Image):
        return 4 * image.width * image.height
    return 0


def chunks(records: Iterable[Record], length: int) -> Iterator[list[Record]]:
    """Parcels of work that can be sent to another process."""
    chunk: list[Record] = []
    size = 0
    for record in map(unzip, records):
        chunk.append(record)
        size += size_in_memory(record.image) + size_in_memory(record.control)
        if len(chunk) == length or size > CHUNK_BYTES:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def chunk_length(reader: Reader, workers: Workers) -> int:
    """Short enough that every worker gets several chunks."""
    return max(1, min(CHUNK_RECORDS, (reader.count or 4096) // (4 * workers.count)))


def usable(reader: Reader) -> Iterator[Record]:
    return (record for record in reader.records() if record.image is not None)


def chunk_sizes(records: list[Record]) -> list[tuple[int, int]]:
    sizes = []
    for record in records:
        with contextlib.suppress(Exception):  # reported when it is decoded
            sizes.append(upright_size(source_of(record, "image")))
    return sizes


def choose_size(reader: Reader, workers: Workers, limit: int, multiple: int) -> tuple[int, int]:
    stride = 1
    if reader.seekable:
        stride = max(1, (reader.count or 0) // SIZE_SAMPLE)
    sample = itertools.islice(usable(reader), 0, stride * SIZE_SAMPLE, stride)
    sizes = [size for _, part in workers.map(chunk_sizes, chunks(sample, SIZE_SAMPLE)) for size in part]
    return default_size(sizes or [(limit, limit)], limit, multiple)


def survey_chunk(role: Role, records: list[Record]) -> Survey:
    return survey_sources([source_of(record, role) for record in records])


def survey(reader: Reader, role: Role, workers: Workers) -> Survey:
    if reader.stacks and role == "image":
        return survey_stacks(reader.stacks)
    found = Survey()
    work = chunks(usable(reader), min(16, chunk_length(reader, workers)))
    with tqdm(desc="Measuring images", total=reader.count, unit="image", leave=False, delay=1) as progress:
        for chunk, part in workers.map(partial(survey_chunk, role), work):
            progress.update(len(chunk))
            found.add(part)
    return found


def frame_sample(framings: Framings, record: Record) -> dict[Role, Frame]:
    """The error is a phrase that follows the sample's name."""
    frames = {}
    for role, framing in framings.items():
        subject = "" if role == "image" else "has a conditioning image that "
        try:
            frames[role] = framing.frame(source_of(record, role))
        except NeedsSurvey:
            raise NeedsSurvey(role) from None
        except UserError as error:
            raise UserError(f"{subject}{error}") from error
        except Exception as error:  # decoders raise many kinds on damaged files
            raise UserError(f"{subject}cannot be decoded: {error}") from error
    if "control" in frames and abs(frames["control"].aspect / frames["image"].aspect - 1) > ASPECT_TOLERANCE:
        raise UserError("has a conditioning image of another shape, which would not line up with it")
    return frames


def decode_chunk(framings: Framings, records: list[Record]) -> Decoded:
    samples: list[dict[Role, Frame]] = []
    problems = []
    latest = None
    for record in records:
        problem = record.problem
        if record.image is not None and record.source == latest:  # another caption of the same image
            samples.append(samples[-1])
        elif record.image is not None:
            try:
                samples.append(frame_sample(framings, record))
                latest = record.source
            except UserError as error:
                problem = str(error)
        problems.append(problem)
    pixels = {role: b"".join(frames[role].pixels for frames in samples) for role in framings}
    coloured = {role for role, values in pixels.items() if not values[0::3] == values[1::3] == values[2::3]}
    remarks = Counter(remark for frames in samples if (remark := frames["image"].remark))
    return Decoded(pixels, problems, coloured, remarks)


@dataclass
class Contents:
    """All that is learnt about the samples while their pixels are written."""

    sources: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)  # each sample's label or caption
    kinds: set[str] = field(default_factory=set)
    skipped: list[list[str]] = field(default_factory=list)
    cells: list[tuple[Cell, ...]] = field(default_factory=list)
    coloured: set[Role] = field(default_factory=set)
    remarks: Counter[str] = field(default_factory=Counter)

    def add(self, record: Record) -> None:
        self.sources.append(record.source)
        self.cells.append(record.cells)
        self.values.append(record.label or record.caption or "")
        if record.label:
            self.kinds.add("classes")
        elif record.caption is not None:
            self.kinds.add("captions")
        else:
            self.kinds.add("nothing")

    def check(self, label_column: str | None) -> None:
        if len(self.kinds) > 1:
            kinds = " and others ".join(sorted(self.kinds))
            raise UserError(f"Some parts of the data have {kinds}; make their columns agree.")
        if self.kinds == {"captions"} and not any(self.values):
            raise UserError("Every caption is empty; fill them in, or ignore them with --label_column none.")
        if label_column:
            refuse_measurements(set(self.values), len(self.values), label_column)

    def names(self, fixed_order: Iterable[str]) -> list[str]:
        present = set(self.values)
        names = [name for name in dict.fromkeys(fixed_order) if name in present]
        order = natural_order if "classes" in self.kinds else None
        return names + sorted(present - set(names), key=order)


def write_pixels(paths: Mapping[Role, Path], reader: Reader, framings: Framings, workers: Workers) -> Contents:
    contents = Contents()
    sample_bytes = sum(math.prod(framing.size) * framing.scale.channels for framing in framings.values())
    length = min(chunk_length(reader, workers), max(1, CHUNK_BYTES // sample_bytes))
    progress = tqdm(desc="Caching images", total=reader.count, unit="image", leave=False, delay=1)
    with contextlib.ExitStack() as stack, progress:
        files = {role: stack.enter_context(path.open("wb")) for role, path in paths.items()}
        for records, decoded in workers.map(partial(decode_chunk, framings), chunks(reader.records(), length)):
            for role, file in files.items():
                file.write(decoded.pixels[role])
            contents.coloured |= decoded.coloured
            contents.remarks += decoded.remarks
            for record, problem in zip(records, decoded.problems, strict=True):
                if problem:
                    contents.skipped.append([record.source, problem])
                else:
                    contents.add(record)
            progress.update(len(records))
    return contents


def reduce_to_grey(path: Path) -> None:
    with path.open("rb") as source, path.open("r+b") as target:  # writing trails reading
        while block := source.read(3 << 20):
            target.write(Image.frombytes("RGB", (len(block) // 3, 1), block).convert("L").tobytes())
        target.truncate()


def finish_images(folder: Path, framing: Framing, is_grey: bool, conditions: np.ndarray) -> dict[str, Json]:
    """The entries of the index that describe the pixels. The digest is still that of the bytes alone."""
    scale = framing.scale
    channels = scale.channels
    if is_grey and not scale.pixel_format:
        reduce_to_grey(folder / IMAGES)
        channels = 1
    np.save(folder / CONDITIONS, conditions)
    with (folder / IMAGES).open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(conditions.tobytes())).hexdigest()
    shape = [len(conditions), *framing.size, channels]
    return {
        "shape": shape,
        "digest": digest,
        "levels": scale.levels,
        "dtype": scale.dtype,
        "pixel_format": scale.pixel_format,
    }


def write_cache(
    folder: Path,
    reader: Reader,
    framings: Framings,
    asked: Mapping[Role, ImageFormat],
    flags: DataConfig,
    workers: Workers,
) -> None:
    folders = {role: folder if role == "image" else folder / CONTROL for role in framings}
    for each in folders.values():
        each.mkdir()
    contents = write_pixels({role: each / IMAGES for role, each in folders.items()}, reader, framings, workers)
    contents.check(reader.label_column)
    names = contents.names(reader.class_names or [])
    places = {name: place for place, name in enumerate(names)}
    conditions = np.array([places[value] for value in contents.values], np.int64)
    entries = {}
    for role, framing in framings.items():
        is_grey = asked[role].channels == 1 or (asked[role].channels is None and role not in contents.coloured)
        entries[role] = finish_images(folders[role], framing, is_grey, conditions)

    index = entries["image"]
    further = [index["pixel_format"]] if index["pixel_format"] else []  # plain pictures keep 0.2.0's digest
    if control := entries.get("control"):
        bare: dict[str, Json] = {"layout": reader.layout, "class_names": None, "captions": None, "skipped": []}
        write_json(folders["control"] / INDEX, bare | control)
        further.append(control)
    kinds: dict[str, str] = {}
    if flags.attributes:
        kinds, attributes = read_attributes(flags.attributes, contents.cells, contents.sources)
        write_json(folder / ATTRIBUTES, attributes)
        further += [list(kinds.items()), attributes]
    write_json(folder / SOURCES, contents.sources)
    index |= {
        "layout": reader.layout,
        "class_names": names if "classes" in contents.kinds else None,
        "captions": names if "captions" in contents.kinds else None,
        "skipped": contents.skipped,
        "digest": digest_values(index["digest"], index["shape"], names, sorted(contents.kinds), *further),
        "unused": reader.unused,
        "attribute_kinds": kinds,
        "is_paired": "control" in framings,
        "remarks": contents.remarks,
    }
    write_json(folder / INDEX, index)


def build_cache(
    folder: Path,
    reader: Reader,
    training: Callable[[], Reader],
    flags: DataConfig,
    formats: Formats,
    limit: int,
    multiple: int,
) -> None:
    """`training` gives the training split, whose scale a held-out split must share."""
    asked: dict[Role, ImageFormat] = {"image": replace(formats.image, channels=flags.channels)}
    if flags.conditioning_image_column:
        asked["control"] = formats.control
    with contextlib.closing(Workers(reader.in_memory)) as workers:
        if flags.resolution:
            size = flags.resolution[0], flags.resolution[-1]
        else:
            size = choose_size(reader, workers, limit, multiple)

        def surveyed(role: Role) -> Scale:
            return choose_scale(survey(training(), role, workers), asked[role])

        scales = {role: first_scale(wanted) or surveyed(role) for role, wanted in asked.items()}
        while True:  # most sets have only 8 bits, so none is measured until another image turns up
            framings = {role: Framing.from_config(size, flags, scales[role], role == "control") for role in scales}
            try:
                with atomically(folder) as partial_folder:
                    write_cache(partial_folder, reader, framings, asked, flags, workers)
                return
            except NeedsSurvey as need:
                [role] = need.args
            scales[role] = surveyed(role)
