"""Image files in folders: by class, flat, with sidecar captions, or named by a table."""

import contextlib
import os
import posixpath
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from ...errors import UserError
from ...storage import digest_values
from .. import litter
from ..conditions import Condition, MissingColumn, plain, refuse_measurements
from ..listing import Listing, suffix_of
from ..records import Part, Reader, Record
from ..splits import BESIDE_SPLITS, HELD_OUT, TRAIN, parse_split
from .folder_extras import with_extras
from .inventory import NOT_LISTED, Inventory
from .sidecars import CAPTION_SUFFIXES, are_boxes, read_caption, read_fields
from .table_records import Reading, choose_readings, meaningful_columns, table_records
from .tables import Table

GROUP_FILES = 1024  # on average
BOXES = "boxes, not captions"
SHARD_NAME = re.compile(r"(.*[-_ ])?(part|shard|batch|chunk|images)[-_ ]?\d+", re.IGNORECASE)


def class_folders(paths: Mapping[str, str]) -> dict[str, str]:
    """Each image's class: the folder in its path at the first level where folders differ."""
    folders = set(map(posixpath.dirname, paths.values()))
    shared = posixpath.commonpath(list(folders))
    if len(folders) == 1:
        return dict.fromkeys(paths, posixpath.basename(shared)) if shared else {}
    start = len(shared) + 1 if shared else 0
    return {name: path[start:].partition("/")[0] for name, path in paths.items() if "/" in path[start:]}


def groups_of(listing: Listing, records: Sequence[Record]) -> Iterator[Part]:
    """A group ends at a file whose name says so, and so a new or a missing file changes only its own group."""
    start = 0
    for end, record in enumerate(records, 1):
        is_boundary = zlib.crc32(os.fsencode(record.source)) % GROUP_FILES == 0
        if is_boundary or end - start == 8 * GROUP_FILES or end == len(records):
            group = records[start:end]
            described = [
                (
                    one.source,
                    one.label,
                    one.caption,
                    one.problem,
                    one.cells,
                    *map(listing.version, (one.image, one.control)),
                )
                for one in group
            ]
            yield Part(group[0].source, digest_values(described), group.__iter__)
            start = end


def loose_reader(folder: Inventory, layout: str, records: list[Record], label_column: str | None = None) -> Reader:
    records = with_extras(folder, records)
    if label_column:  # known already, so there is no need to decode everything first
        labels = [record.label for record in records if record.label]
        refuse_measurements(set(labels), len(labels), label_column)
    return Reader(layout, list(groups_of(folder.listing, records)), len(records), seekable=True)


def folder_classes(folder: Inventory, images: Sequence[str]) -> dict[str, str]:
    if folder.flags.instance_prompt:
        return {}
    if folder.held_out and folder.places[images[0]].path == images[0]:  # they lie among the training images
        among_all = class_folders({name: name for name, place in folder.places.items() if place.path == name})
        if len(set(among_all.values())) > 1:
            return among_all
    classes = class_folders({name: folder.places[name].path for name in images})
    names = set(classes.values())
    if not names or folder.folders_are_classes:
        return classes
    if len(names) == 1 and len(classes) == len(images):
        first = folder.places[images[0]]
        was_in_split_folder = first.path != images[0]
        has_siblings = folder.has_masks or len(images) < len(folder.places)
        if (folder.flags.has_extras or folder.listed_partners) and not folder.held_out:
            return {}  # images/ beside its table or its conditioning images
        if not was_in_split_folder and (has_siblings or parse_split(classes[images[0]]).is_plain):
            return {}  # a lone split, or images/ beside masks/ or test/
    counted = set(map(posixpath.basename, litter.counted_shards(folder.listing.files)))
    is_stylegan = "dataset.json" in folder.listing.files and all(re.fullmatch(r"\d{5}", name) for name in names)
    if is_stylegan:
        folder.use(["dataset.json"])
    return {} if is_stylegan or names <= counted else classes


def concerns(folder: Inventory, table: Table, images: Collection[str]) -> bool:
    if any(entry.images and entry.images[0] in images for entry in table.entries):
        return True
    prefix = posixpath.join(posixpath.dirname(table.file), "")
    return table.is_certain and not folder.held_out and any(name.startswith(prefix) for name in images)


def table_readings(
    folder: Inventory, images: Sequence[str], classes: Mapping[str, str], has_captions: bool
) -> list[Reading]:
    chosen = set(images)
    tables = []
    for table in folder.tables:
        if not concerns(folder, table, chosen):
            folder.unused[table.file] = HELD_OUT
        elif table.is_certain or meaningful_columns(table) or folder.flags.names_a_condition:
            tables.append(table)
        elif any(entry.split for entry in table.entries):  # a list of one split's names
            folder.use([table.file])
    wants_sidecars = not folder.flags.label_column and plain(folder.flags.caption_column or "text") == "text"
    if has_captions and wants_sidecars:
        tables = [table for table in tables if table.is_certain]
    names = set(classes.values())
    if not any(table.is_certain for table in tables) and all(map(SHARD_NAME.fullmatch, names)):
        names = set()
    return choose_readings(tables, chosen, names, folder.flags, folder.held_out)


def from_tables(
    folder: Inventory, readings: list[Reading], images: Sequence[str], classes: Mapping[str, str], split: str
) -> Reader:
    records = table_records(folder.listing, readings, {name: classes.get(name) for name in images}, split)
    folder.use([reading.table.file for reading in readings])
    first = readings[0]
    label_column = None if first.by_folder or first.columns else first.condition.label
    return loose_reader(folder, posixpath.basename(first.table.file).lower(), records, label_column)


def from_json_sidecars(folder: Inventory, images: Sequence[str]) -> Reader | None:
    described = [name for name in images if name in folder.fields]
    if 2 * len(described) < len(images):
        return None
    condition = Condition()
    with contextlib.suppress(UserError):  # other tools keep their own JSON beside images
        columns = list(read_fields(folder.listing, folder.fields[described[0]]))
        condition = Condition.among(columns, folder.flags, folder.fields[described[0]])
    if condition.column is None:
        return None
    records = []
    for name in images:
        if name in folder.fields:
            value = read_fields(folder.listing, folder.fields[name]).get(condition.column)
            records += condition.records(name, folder.listing.image(name), value)
        elif condition.default_caption:
            records += condition.records(name, folder.listing.image(name), None)
        else:
            records.append(Record(name, problem="has no .json file, though other images do"))
    folder.use([folder.fields[name] for name in described])
    return loose_reader(folder, "sidecar JSON", records, condition.label)


def from_sidecars(
    folder: Inventory, images: Sequence[str], captions: Mapping[str, str], condition: Condition
) -> Reader:
    records = []
    for name in images:
        if name in captions:
            caption = read_caption(folder.listing, captions[name])
            records.append(condition.record(name, folder.listing.image(name), caption))
        elif condition.default_caption:
            records += condition.records(name, folder.listing.image(name), None)
        else:
            records.append(Record(name, problem="has no .txt or .caption file, though other images do"))
    folder.use(captions.values())
    folders = set(map(posixpath.dirname, images))
    known = {*folder.captions.values(), *(table.file for table in folder.tables)}
    orphans = [
        name
        for name in folder.unused
        if suffix_of(name) in CAPTION_SUFFIXES and name not in known and posixpath.dirname(name) in folders
    ]
    records += [Record(name, problem="is a caption without an image of its own") for name in orphans]
    folder.use(orphans)
    return loose_reader(folder, "sidecar captions", records)


def from_classes(folder: Inventory, images: Sequence[str], classes: Mapping[str, str]) -> Reader:
    condition = Condition(label="label")
    records = []
    for name in images:
        if name in classes:
            records.append(condition.record(name, folder.listing.image(name), classes[name]))
        else:
            records.append(Record(name, problem="lies outside the class folders"))
    return loose_reader(folder, "class folders", records)


def read_split(folder: Inventory, images: Sequence[str], split: str) -> Reader:
    classes = folder_classes(folder, images)
    if folder.folders_are_classes and classes:
        return from_classes(folder, images, classes)
    captions = {name: folder.captions[name] for name in images if name in folder.captions}
    if not folder.flags.caption_column and are_boxes(folder.listing, captions.values()):
        folder.leave_out(captions.values(), BOXES)
        captions = {}
    if readings := table_readings(folder, images, classes, bool(captions)):
        return from_tables(folder, readings, images, classes, split)

    columns = [column for column, found in (("text", captions), ("label", classes)) if found]
    needs_more = not captions and len(set(classes.values())) < 2
    if asked := folder.flags.caption_column or folder.flags.label_column:
        needs_more = plain(asked) not in columns
    if needs_more and (reader := from_json_sidecars(folder, images)):
        return reader
    condition = Condition.among(columns, folder.flags, str(folder.listing.root))
    if condition.caption:
        return from_sidecars(folder, images, captions, condition)
    if condition.label:
        return from_classes(folder, images, classes)
    records = [Record(name, folder.listing.image(name), caption=condition.default_caption) for name in images]
    return loose_reader(folder, "flat folder", records)


def read_training(folder: Inventory) -> Reader:
    images = []
    for name, place in folder.places.items():
        if place.split in (TRAIN, None):
            images.append(name)
            continue
        reason = place.split if place.split in (BESIDE_SPLITS, NOT_LISTED) else HELD_OUT
        folder.leave_out([name, folder.captions.get(name, name), folder.fields.get(name, name)], reason)
    if not images:
        raise UserError(f"{folder.listing.root} holds only held-out images; give the folder to train on.")
    folder.use(images)
    return read_split(folder, images, TRAIN)


def read_held_out(folder: Inventory) -> Reader | None:
    for split in ("test", "val"):
        images = [name for name, place in folder.places.items() if place.split == split]
        with contextlib.suppress(MissingColumn):  # a competition's test images come without their labels
            if images:
                return read_split(folder, images, split)
    return None
