"""Find the conditioning image of each picture, in a folder with the same file names."""

import functools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..conditions import plain
from ..listing import suffix_of, without_suffix
from ..litter import MASK_ENDING
from ..records import normal
from ..splits import parse_split, split_named


class Key(NamedTuple):
    """What a picture and its partner have in common."""

    split: str | None
    folders: tuple[str, ...]
    stem: str


def is_named(folder: str, name: str) -> bool:
    """train_masks and test_masks are both "masks"."""
    own = parse_split(folder)
    return plain(folder) == plain(name) or bool(own.split and own.rest and own.rest == parse_split(name).rest)


@functools.lru_cache(4096)
def folders_outside(folder: str, name: str) -> tuple[str, ...] | None:
    """The parts of a path besides the folder that is called `name`; None if it has no such folder."""
    parts = folder.split("/")
    wanted = posixpath.normpath(name).split("/")
    for start in range(len(parts) - len(wanted) + 1):
        if all(map(is_named, parts[start:], wanted)):
            return *parts[:start], *parts[start + len(wanted) :]
    return None


def ending(name: str) -> re.Pattern[str]:
    return re.compile(rf"[-_. ]{re.escape(name)}$", re.IGNORECASE)


def partner_files(files: Sequence[str], name: str) -> list[str]:
    """Those in a folder called `name`, and those such as a_NAME.png beside a.jpg."""
    stems = set(map(without_suffix, files))
    pattern = ending(name)

    def is_beside_picture(file: str) -> bool:
        stem, endings = pattern.subn("", without_suffix(file))
        return bool(endings) and stem in stems and suffix_of(file) != ".npy"

    return [
        file for file in files if folders_outside(posixpath.dirname(file), name) is not None or is_beside_picture(file)
    ]


def key_of(file: str, folders: Sequence[str], stem: str) -> Key:
    kept = tuple(normal(folder).casefold() for folder in folders if folder and not split_named(folder))
    return Key(split_named(posixpath.dirname(file)), kept, normal(stem).casefold())


def keys_of_picture(file: str) -> Iterator[Key]:
    """The closest first. One of its folders, such as images/, may stand where its partner's is."""
    *folders, base = file.split("/")
    key = key_of(file, folders, without_suffix(base))
    for split in dict.fromkeys([key.split, None]):
        yield key._replace(split=split)
        for place in range(len(key.folders)):
            yield Key(split, key.folders[:place] + key.folders[place + 1 :], key.stem)
        yield Key(split, (), key.stem)


def match_partners(pictures: Sequence[str], partners: Sequence[str], name: str) -> dict[str, list[str]]:
    """Each picture's possible partners. A file that several pictures could claim belongs to none of them."""
    pattern = ending(posixpath.basename(name))
    by_key = defaultdict(list)
    for file in partners:
        folder, base = posixpath.split(file)
        outside = folders_outside(folder, name)
        folders = folder.split("/") if outside is None else outside
        stem = without_suffix(base)
        for spelling in dict.fromkeys([stem, pattern.sub("", stem), MASK_ENDING.sub("", stem)]):
            by_key[key_of(file, folders, spelling)].append(file)
    found = {file: next((by_key[key] for key in keys_of_picture(file) if key in by_key), []) for file in pictures}
    claims = Counter(partner for files in found.values() for partner in files)
    return {file: [partner for partner in files if claims[partner] == 1] for file, files in found.items()}
