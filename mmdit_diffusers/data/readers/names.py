"""Find the image that a table's cell means: by its path, or else by a unique name or stem."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

from ..decoding import IMAGE_SUFFIXES
from ..listing import suffix_of, without_suffix
from ..records import normal
from ..splits import TRAIN, split_named

MAX_NAME_CHARACTERS = 1000


def endings(path: str) -> Iterator[str]:
    """a/b/c, b/c and c."""
    while path:
        yield path
        path = path.partition("/")[2]


class ImageIndex:
    def __init__(self, root: str, images: Sequence[str], masks: Collection[str]) -> None:
        self.root = root
        self.images = images
        self.masks = masks
        self.remembered: dict[tuple[str, str, str | None], list[str]] = {}

    @cached_property
    def by_path(self) -> dict[str, str]:
        return {normal(name): name for name in self.images}

    @cached_property
    def by_caseless_path(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path, name in self.by_path.items():
            index[path.casefold()].append(name)
        return index

    @cached_property
    def by_ending(self) -> dict[str, list[str]]:
        """By every ending of the path, with and without the suffix."""
        index = defaultdict(list)
        for path, name in self.by_path.items():
            stem = without_suffix(path.casefold())
            for key in {*endings(path.casefold()), *endings(stem)}:
                index[key].append(name)
        return index

    @cached_property
    def by_number(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for name in self.images:
            stem = without_suffix(posixpath.basename(name))
            if stem.isdigit():
                index[stem.lstrip("0")].append(name)
        return index

    @cached_property
    def folders(self) -> set[str]:
        return {part for path in self.by_caseless_path for part in path.split("/")[:-1]}

    def tidy(self, typed: str) -> str:
        return normal(typed.strip().replace("\\", "/").removeprefix(f"{self.root}/"))

    def at_path(self, typed: str, folder: str) -> str | None:
        """The image whose path from the table's folder this is."""
        path = posixpath.normpath(posixpath.join(normal(folder), self.tidy(typed)))
        if path in self.by_path:
            return self.by_path[path]
        matches = self.by_caseless_path.get(path.casefold(), [])
        return matches[0] if len(matches) == 1 else None

    def like(self, typed: str) -> list[str]:
        """The images whose paths end as this one does."""
        if len(typed) > MAX_NAME_CHARACTERS:
            return []
        path = posixpath.normpath(self.tidy(typed)).casefold().lstrip("/")
        path = re.sub(r"(?<=[a-z])#\d+$", "", path)  # Flickr numbers an image's captions
        for ending in endings(path):
            matches = self.by_ending.get(ending)
            if not matches and suffix_of(ending) in IMAGE_SUFFIXES:  # converted since the table was written
                matches = self.by_ending.get(without_suffix(ending))
            if matches:
                folder = posixpath.basename(path.removesuffix(ending).rstrip("/"))
                if folder in self.folders or split_named(folder):  # a namesake in another class or split
                    return [name for name in matches if normal(name).casefold().count("/") == ending.count("/")]
                return matches
        if path.isdigit():  # a spreadsheet turns the id 007 into 7
            return self.by_number.get(path.lstrip("0"), [])
        return []

    def has(self, typed: str) -> bool:
        return bool(self.like(typed))

    def nearest(self, typed: str, folder: str, split: str | None) -> list[str]:
        """Of several images that are `like` a name, those under the table's folder and in the table's split."""
        key = typed, folder, split
        if key not in self.remembered:
            matches = self.like(typed)
            if len(matches) > 1:
                matches = [name for name in matches if name not in self.masks] or matches
                matches = [name for name in matches if name.startswith(f"{folder}/")] or matches
                in_split = [name for name in matches if split_named(posixpath.dirname(name)) == (split or TRAIN)]
                matches = in_split or matches
            self.remembered[key] = matches
        return self.remembered[key]

    def find(self, typed: str, folder: str, split: str | None, other_cells: Iterable[object]) -> list[str]:
        """The images that a name may mean. Another cell of its row may name the folder, as a label does."""
        if len(self.like(typed)) > 1:
            for cell in other_cells:
                matches = self.by_ending.get(self.tidy(f"{cell}/{typed}").casefold(), [])
                if matches:
                    return self.nearest(f"{cell}/{typed}", folder, split)
        return self.nearest(typed, folder, split)
