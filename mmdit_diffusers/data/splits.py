"""Tell training data from held-out data by the names of folders and files."""

import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import UserError
from .listing import without_suffix

TRAIN = "train"
SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing", "t10k", "holdout"), "test"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation"), "val"),
}
FILLERS = ("set", "sets", "data", "dataset", "split", "images", "image", "imgs", "img", "files", "part", "of")
NO_CLASS = ("extra", "unlabeled", "unlabelled", "unsupervised", "dev")
WORD = re.compile(r"[tT]10[kK]|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")
RUN_TOGETHER = re.compile(f"({'|'.join(SPLITS)})({'|'.join(FILLERS)})")

HELD_OUT = "held out"
BESIDE_SPLITS = "beside the training split, and not in it"


class SplitName(NamedTuple):
    split: str | None
    rest: str  # the other words that mean something: "cats" of train_cats, nothing of train_set2

    @property
    def is_plain(self) -> bool:
        """As train2017, test1 and trainA are, and test_tube is not."""
        return self.split is not None and len(self.rest) <= 1


class Place(NamedTuple):
    """Where an image lies."""

    split: str | None  # None where nothing says
    path: str  # without the split's folder, so that what is left shows the class


def parse_split(name: str) -> SplitName:
    split = None
    rest = []
    for word in WORD.findall(name):
        word = word.lower()
        if joined := RUN_TOGETHER.fullmatch(word):
            word = joined[1]
        if word in SPLITS:
            split = SPLITS[word]
        elif word not in FILLERS:
            rest.append(word)
    return SplitName(split, "_".join(rest))


@functools.lru_cache(4096)
def split_named(name: str) -> str | None:
    """By the last split word in a name or a path."""
    return parse_split(name).split


def choose_split(present: Collection[str | None], held_out: bool) -> str | None:
    """The split to read, of those that are present."""
    if not held_out:
        return TRAIN
    return next((split for split in ("test", "val") if split in present), None)


def pick_split(splits: Mapping[str, str | None], held_out: bool) -> list[str]:
    """The names that make up the training or the held-out split. Where none is for training, the unmarked ones are."""
    present = set(splits.values())
    if TRAIN not in present and None not in present:
        return [] if held_out else list(splits)
    if TRAIN not in present and not held_out:
        return [name for name, split in splits.items() if split is None]
    wanted = choose_split(present, held_out)
    return [name for name, split in splits.items() if wanted and split == wanted]


def file_splits(names: Sequence[str]) -> dict[str, str | None]:
    """The split of each packed file, such as a parquet shard."""
    stems = {name: re.sub(r"(\.\w+)(\.gz)?$", "", name) for name in names}
    parsed = {name: parse_split(stem) for name, stem in stems.items()}
    marked = {name: word.split for name, word in parsed.items()}
    if None not in marked.values():
        return marked
    if set(marked.values()) == {TRAIN, None}:
        are_bare = all(posixpath.basename(stems[name]).lower() == TRAIN for name in names if marked[name])
        others_are_classes = not any(parsed[name].rest.endswith(NO_CLASS) for name in names)
        if are_bare and others_are_classes:  # train.npz beside bus.npz
            return dict.fromkeys(names)
    if TRAIN not in marked.values():
        unmarked = {word.rest for word in parsed.values() if word.split is None}
        for name, word in parsed.items():
            own = parse_split(posixpath.basename(stems[name]))
            if own.split and not own.is_plain and word.rest not in unmarked:  # test_tube.npz beside bus.npz
                marked[name] = None
    return marked


def split_folders(folders: Collection[str], has_images: bool, is_trunk: bool, where: str) -> dict[str, SplitName]:
    """Those of one folder's subfolders that are splits. The trunk is the part of the path that all images share."""
    parsed = {folder: parse_split(folder) for folder in sorted(folders)}
    training = {folder: word for folder, word in parsed.items() if word.split == TRAIN}
    held = {folder: word for folder, word in parsed.items() if word.split not in (TRAIN, None)}
    paired = {word.rest for word in training.values()} & {word.rest for word in held.values()}
    splits = {folder: word for folder, word in (training | held).items() if word.is_plain or word.rest in paired}
    if training and held and len(training | held) == len(parsed):
        splits = training | held
    others = [folder for folder in parsed if folder not in splits]
    has_training = bool(splits.keys() & training.keys())
    has_held = bool(splits.keys() & held.keys())

    if not splits or (is_trunk and len(parsed) == 1 and not has_images):
        return {}
    if not has_held:  # beside other classes, a folder called train holds pictures of trains
        is_split = is_trunk and not others and not any(word.rest for word in splits.values())
        return splits if is_split else {}
    if not others:
        if not (has_training or has_images or not is_trunk):
            raise UserError(f"{where} holds only held-out splits; give the one to train on, as {where}/{min(splits)}.")
        return splits
    if not has_training:
        if all(not parsed[folder].rest and parsed[folder].split is None and not folder.isdigit() for folder in others):
            return splits  # images/ beside test/
        if [folder.lower() for folder in splits] == ["valid"]:  # as beside invalid/
            return {}
    if has_training:
        remedy = f"give {where}/{min(splits.keys() & training.keys())} as the data"
    else:
        remedy = f"move {', '.join(others[:5])} into a folder called train"
    raise UserError(
        f"{where} holds splits ({', '.join(list(splits)[:5])}) and also {', '.join(others[:5])}. To train without the "
        f"held-out images, {remedy}; if every folder is a class, add --label_column folder."
    )


def split_files(names: Iterable[str]) -> dict[str, str]:
    """The splits of one folder's images, if they are named like train_1.jpg and test_1.jpg."""
    splits = {}
    for name in names:
        word = parse_split(without_suffix(name))
        if word.split is None or not word.is_plain:
            return {}
        splits[name] = word.split
    present = set(splits.values())
    return splits if TRAIN in present and len(present) > 1 else {}


def place_below(folder: str, names: Sequence[str], is_trunk: bool, root: str) -> dict[str, Place]:
    """`names` are relative to `folder`, as the keys and paths of the result are."""
    loose = []
    below = defaultdict(list)
    for name in names:
        top, _, rest = name.partition("/")
        if rest:
            below[top].append(rest)
        else:
            loose.append(name)
    splits = split_folders(below, bool(loose), is_trunk, posixpath.join(root, folder).rstrip("/"))
    are_classes_too = len({word.rest for word in splits.values() if word.split == TRAIN}) > 1  # trainA and trainB

    places: dict[str, Place] = {}
    for top, inner in below.items():
        if word := splits.get(top):
            group = f"{word.rest}/" if are_classes_too else ""
            places |= {f"{top}/{name}": Place(word.split, group + name) for name in inner}
            continue
        found = place_below(f"{folder}{top}/", inner, is_trunk and len(below) == 1 and not loose, root)
        leads_to_splits = len(below) == 1 and any(place.split for place in found.values())  # as data/ to data/train
        group = "" if leads_to_splits else f"{top}/"
        places |= {f"{top}/{name}": Place(place.split, group + place.path) for name, place in found.items()}
    if loose and any(place.split == TRAIN for place in places.values()):
        return places | {name: Place(BESIDE_SPLITS, name) for name in loose}
    by_name = split_files(loose)
    return places | {name: Place(by_name.get(name), name) for name in loose}


def place_images(images: Sequence[str], root: str) -> dict[str, Place]:
    """Each image's split, wherever in its path that is named: train/cat/1.jpg and cat/train/1.jpg are alike."""
    return place_below("", images, True, root)
