"""List the files of a folder, with those inside its zip archives where asked, and open them."""

import functools
import hashlib
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from ..errors import UserError
from .damage import DAMAGE, reading
from .records import ImageSource, Part, Record, ZipMember, ZippedFile, natural_order, normal

SYSTEM_LITTER = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"),
    *("thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"),
}
MAX_ZIPPED_IMAGE_BYTES = 1 << 30
LARGE_MEMBER_BYTES = 1 << 19


@dataclass
class Listing:
    root: Path
    files: list[str]  # relative, with forward slashes, in natural order
    stamp: str  # changes whenever any file does
    versions: dict[str, str] = field(default_factory=dict)  # each changes whenever its file does
    members: dict[str, ZipMember] = field(default_factory=dict)  # those of the files that lie in an archive
    sibling: "Listing | None" = None  # the folder of conditioning images, where it lies beside this one

    def open(self, name: str) -> IO[bytes]:
        if member := self.members.get(name):
            return member.archive.open(member.info)
        return (self.root / name).open("rb")

    def open_stream(self, name: str) -> IO[bytes]:
        """For reading from start to end."""
        return self.open(name)

    def size(self, name: str) -> int:
        if member := self.members.get(name):
            return member.info.file_size
        return (self.root / name).stat().st_size

    def version(self, image: ImageSource | None) -> str | None:
        """Of what `image` gave."""
        if isinstance(image, ZipMember):
            return f"{image.info.file_size} {image.info.CRC}"
        if not isinstance(image, str):
            return None
        return (
            self.versions.get(image.removeprefix(f"{self.root}/"))
            or (self.sibling and self.sibling.version(image))
            or None
        )

    def part(self, name: str, records: Callable[[str], Iterator[Record]], columns: object = None) -> Part:
        """One file as a part. `columns` is whatever decides how it is read, but was found in another."""
        return Part(name, repr((name, self.version(self.image(name)), columns)), functools.partial(records, name))

    def exists(self, name: str) -> bool:
        """False for a broken link."""
        return name in self.members or (self.root / name).exists()

    def read(self, name: str, most: int = -1) -> bytes:
        with reading(self.describe(name)), self.open(name) as file:
            return file.read(most)

    def image(self, name: str) -> str | ZipMember:
        return self.members.get(name) or f"{self.root}/{name}"

    def describe(self, name: str) -> str:
        """Where a user finds the file."""
        if member := self.members.get(name):
            return f"{member.archive.filename}/{member.info.filename}"
        return f"{self.root}/{name}"


def suffix_of(name: str) -> str:
    return name[len(without_suffix(name)) :].lower()


def without_suffix(name: str) -> str:
    """Faster than `splitext`, which counts for a million names."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and "/" not in suffix else name


def is_system_litter(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_LITTER


def version(status: os.stat_result) -> str:
    # ctime notices a replacement that kept the size and the modification time.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, str]]:
    """Each file's name and version."""
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that contains it
        return
    with os.scandir(folder) as scan:
        entries = sorted(scan, key=lambda entry: natural_order(normal(entry.name)))
    for entry in entries:
        if is_system_litter(entry.name):
            continue
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif entry.is_file():
            yield prefix + entry.name, version(entry.stat())
        elif entry.is_symlink() and not Path(entry.path).exists():
            yield prefix + entry.name, "broken link"  # to be reported, if it is named like an image


def list_files(path: Path) -> Listing:
    """The files under a folder, or the one file that was named."""
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    path = path.absolute()
    if path.is_dir():
        root = path
        found = walk(str(path), "", frozenset())
    else:
        root = path.parent
        found = iter([(path.name, version(path.stat()))])
    versions = dict(found)
    stamp = hashlib.sha256()
    for name, state in versions.items():
        stamp.update(os.fsencode(f"{name}\0{state}\0"))
    return Listing(root, list(versions), stamp.hexdigest()[:20], versions)


def zip_members(path: Path) -> dict[str, ZipMember]:
    """An archive's files by name. A folder that was zipped whole is the archive itself."""
    try:
        with reading(path):
            archive = zipfile.ZipFile(path, metadata_encoding="utf-8")
    except UserError as error:
        if isinstance(error.__cause__, UnicodeDecodeError):
            raise UserError(f"{path} holds names that are not UTF-8; unpack it, and give the folder.") from error
        raise
    members = {}
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if name.endswith("/") or not parts or any(map(is_system_litter, parts)):
            continue
        if info.flag_bits & 1:
            raise UserError(f"{path} is locked with a password; unpack it, and give the folder.")
        members["/".join(parts)] = ZipMember(archive, info)
    tops = {name.partition("/")[0] for name in members}
    if len(tops) == 1 and not tops & members.keys():
        return {name.partition("/")[2]: member for name, member in members.items()}
    return members


def with_zips_opened(listing: Listing, zips: Sequence[str]) -> Listing:
    """The listing as it would be with each archive unpacked into a folder of its name."""
    members: dict[str, ZipMember] = {}
    for name in zips:
        prefix = "" if listing.files == [name] else without_suffix(name) + "/"
        members |= {prefix + inner: member for inner, member in zip_members(listing.root / name).items()}
    files = {*listing.files, *members} - set(zips)
    ordered = sorted(files, key=lambda name: [natural_order(part) for part in normal(name).split("/")])
    return Listing(listing.root, ordered, listing.stamp, listing.versions, members, listing.sibling)


def unzipped(image: ImageSource | None) -> ImageSource | None:
    """Small files are unpacked here, which spares every worker the index of an archive that holds millions of them."""
    if not isinstance(image, ZipMember):
        return image
    if image.info.file_size > MAX_ZIPPED_IMAGE_BYTES:
        raise UserError(f"unpacks to over the limit of {MAX_ZIPPED_IMAGE_BYTES:,} bytes")
    if image.info.file_size > LARGE_MEMBER_BYTES:
        return ZippedFile(str(image.archive.filename), image.info.filename)
    return image.archive.read(image.info)


def unzip(record: Record) -> Record:
    """A record that can be sent to a worker."""
    if not (isinstance(record.image, ZipMember) or isinstance(record.control, ZipMember)):
        return record
    try:
        return record._replace(image=unzipped(record.image), control=unzipped(record.control))
    except UserError as error:
        return Record(record.source, problem=str(error))
    except DAMAGE as error:
        return Record(record.source, problem=f"cannot be unpacked: {error}")
