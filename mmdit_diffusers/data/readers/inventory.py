"""Work out what each file in a folder of images is: an image of some split, a mask, a sidecar or a table."""

import posixpath
from collections.abc import Collection, Sequence

from ...config.data import DataConfig
from ...errors import UserError
from .. import litter
from ..conditions import MissingColumn, plain
from ..listing import Listing, suffix_of, without_suffix
from ..splits import TRAIN, Place, place_images, split_named
from .names import ImageIndex
from .sidecars import CAPTION_SUFFIXES, find_sidecars
from .table_files import TABLE_SUFFIXES, is_declared, is_meant_as_table
from .tables import Table, cell, read_tables

NOT_LISTED = "not listed in the table"
OTHER_TABLE = "a table that the model does not follow; give it as the data, or name a column of it"
NO_TABLE = "names none of the images, or too few"
CONTROLS = "conditioning images; follow them with --conditioning_image_column"
NO_PICTURE = "conditioning images of no picture that is trained on"
OTHER_SIDECARS = "about single images, but not what the model follows"


class Inventory:
    """`partners` are named as conditioning images. `unused` loses the files that are used, and gains reasons."""

    def __init__(
        self,
        listing: Listing,
        images: Sequence[str],
        partners: Sequence[str],
        given_table: str | None,
        flags: DataConfig,
        held_out: bool,
        unused: dict[str, str],
    ) -> None:
        self.listing = listing
        self.flags = flags
        self.held_out = held_out
        self.unused = unused
        self.partners = partners
        self.leave_out(partners, NO_PICTURE)
        self.captions = find_sidecars(listing.files, images, CAPTION_SUFFIXES)
        self.fields = find_sidecars(listing.files, images, (".json",))
        self.leave_out([*self.captions.values(), *self.fields.values()], OTHER_SIDECARS)

        masks = {*litter.masks_beside_images(images), *litter.masks_in_folders(images)}
        self.tables = self.find_tables(images, masks, given_table)
        has_such_column = any("folder" in map(plain, table.columns) for table in self.tables)
        self.folders_are_classes = flags.label_column == "folder" and not has_such_column
        if self.folders_are_classes:
            self.tables = []
            masks = set()
        self.listed_partners = self.find_listed_partners(images)
        if self.listed_partners:
            controls = {file for files in self.listed_partners.values() for file in files}
            controls -= {image for table in self.tables for image in table.images}
            self.leave_out(sorted(controls), NO_PICTURE if flags.conditioning_image_column else CONTROLS)
            images = [name for name in images if name not in controls]
        listed = {image for table in self.tables if table.is_certain for image in table.images}
        masks -= listed
        self.leave_out([name for name in images if name in masks], litter.MASKS)
        images = [name for name in images if name not in masks]
        if given_table and not is_declared(given_table):
            self.leave_out([name for name in images if name not in listed], NOT_LISTED)
            images = [name for name in images if name in listed]
        self.has_masks = bool(litter.MASK_FOLDER.search("/".join(set(map(posixpath.dirname, masks)))))
        self.places = self.place(images)

    def leave_out(self, names: Collection[str], reason: str) -> None:
        self.unused.update(dict.fromkeys(names, reason))

    def use(self, names: Collection[str]) -> None:
        for name in names:
            self.unused.pop(name, None)

    def table_candidates(self, images: Sequence[str], given_table: str | None) -> list[str]:
        if given_table:
            return [given_table]
        names = [name for name in self.listing.files if suffix_of(name) in TABLE_SUFFIXES and name in self.unused]
        names = [name for name in names if self.unused[name] not in (OTHER_SIDECARS, litter.CACHES)]
        if not names:
            return []
        declared = list(filter(is_declared, names))
        if len(set(map(posixpath.dirname, declared))) < len(declared):
            both = " and ".join(declared)
            raise UserError(f"{self.listing.root} holds {both}; keep one table in a folder, or give one as the data.")
        self.leave_out(list(filter(litter.is_submission, names)), "an example of a submission")
        stems = {without_suffix(posixpath.basename(name)) for name in images}
        about_one = {
            name
            for name in names
            if suffix_of(name) in (".txt", ".json") and without_suffix(posixpath.basename(name)) in stems
        }
        self.leave_out(about_one, OTHER_SIDECARS)
        return [name for name in names if name not in about_one and not litter.is_submission(name)]

    def is_needed(self, broken_table: str, index: ImageIndex) -> bool:
        if split_named(broken_table) not in (TRAIN, None) and not self.held_out and is_declared(broken_table):
            return False
        if is_declared(broken_table):
            return True
        if self.flags.label_column in ("none", "folder"):
            return False
        return is_meant_as_table(self.listing, broken_table, index.has)

    def find_tables(self, images: Sequence[str], masks: Collection[str], given_table: str | None) -> list[Table]:
        index = ImageIndex(self.listing.root.as_posix(), images, masks)
        tables = []
        for name in self.table_candidates(images, given_table):
            try:
                found = read_tables(self.listing, name, index, self.flags, is_given=bool(given_table))
            except UserError as error:
                if given_table or isinstance(error, MissingColumn) or self.is_needed(name, index):
                    raise
                self.unused[name] = str(error)
                continue
            self.unused[name] = OTHER_TABLE if found else NO_TABLE
            tables += found
        return tables

    def find_listed_partners(self, images: Sequence[str]) -> dict[str, list[str]] | None:
        """The conditioning images that each image's rows may mean; None if no table has such a column."""
        tables = [table for table in self.tables if table.control_column]
        if not tables:
            return None
        arrays = [name for name in self.listing.files if suffix_of(name) == ".npy"]
        index = ImageIndex(self.listing.root.as_posix(), list(dict.fromkeys([*images, *self.partners, *arrays])), ())
        partners: dict[str, list[str]] = {}
        for table in tables:
            folder = posixpath.dirname(table.file)
            for entry in table.entries:
                typed = cell(entry.row, table.control_column or "")
                if not typed or len(entry.images) != 1:
                    continue
                [image] = entry.images
                exact = index.at_path(typed, folder)
                files = [exact] if exact else index.find(typed, folder, entry.split, [table.control_column])
                others = [file for file in files if file != image] or files
                partners[image] = list(dict.fromkeys([*partners.get(image, []), *others]))
        return partners

    def place(self, images: Sequence[str]) -> dict[str, Place]:
        """Folders mark the splits, and tables may hold out more."""
        if self.folders_are_classes:
            return {name: Place(None, name) for name in images}
        places = place_images(images, str(self.listing.root))
        marks: dict[str, str] = {}
        for table in self.tables:
            for entry in table.entries:
                if entry.split and len(entry.images) == 1 and marks.get(entry.images[0], TRAIN) == TRAIN:
                    marks[entry.images[0]] = entry.split
        if not marks:
            return places
        unmarked = NOT_LISTED if TRAIN in marks.values() else None
        marked = {}
        for name, place in places.items():
            if place.split is None:
                place = place._replace(split=marks.get(name, unmarked))
            elif place.split == TRAIN:
                place = place._replace(split=marks.get(name, TRAIN))
            marked[name] = place
        leaves_training = any(place.split in (TRAIN, None) for place in marked.values())
        return marked if leaves_training else places
