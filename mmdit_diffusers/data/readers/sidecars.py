"""Files that describe the one image that they are named after."""

import itertools
import json
import posixpath
from collections.abc import Iterable, Sequence

from ...errors import UserError
from ..conditions import MAX_CAPTION_CHARACTERS, NUMBER
from ..damage import as_text
from ..listing import Listing, without_suffix
from ..records import normal
from .table_files import Row, parse_json

CAPTION_SUFFIXES = (".caption", ".txt")
CAPTION_FOLDERS = ("captions", "caption", "texts", "text", "prompts")
MAX_CAPTION_BYTES = 4 * (MAX_CAPTION_CHARACTERS + 1)  # past this it is over the limit in any encoding
BOX_NUMBERS = 5  # a class and four coordinates
SAMPLED_FILES = 50


def find_sidecars(files: Sequence[str], images: Sequence[str], suffixes: tuple[str, ...]) -> dict[str, str]:
    """Each image's a.txt or a.jpg.txt: beside it, or in a folder of captions beside its own."""
    exact = {name for name in files if name.lower().endswith(suffixes)}
    if not exact:
        return {}
    caseless = {normal(name).casefold(): name for name in sorted(exact)}
    apart = [folder for folder in CAPTION_FOLDERS if any(f"/{folder}/" in f"/{name}" for name in caseless)]
    found = {}
    for name in images:
        stems = [name, without_suffix(name)]
        parent = posixpath.dirname(posixpath.dirname(name))
        stems += [posixpath.join(parent, folder, posixpath.basename(stems[1])) for folder in apart]
        for suffix, stem in itertools.product(suffixes, stems):
            option = stem + suffix
            match = option if option in exact else caseless.get(normal(option).casefold())
            if match:
                found[name] = match
                break
    return found


def read_caption(listing: Listing, name: str) -> str:
    raw = listing.read(name, MAX_CAPTION_BYTES + 1)
    if len(raw) > MAX_CAPTION_BYTES:
        return "?" * (MAX_CAPTION_CHARACTERS + 1)
    return as_text(raw, listing.describe(name))


def are_boxes(listing: Listing, sidecars: Iterable[str]) -> bool:
    """Detection sets keep lines of numbers where others keep captions."""
    lines: list[list[str]] = []
    for name in itertools.islice(sidecars, SAMPLED_FILES):
        text = listing.read(name, MAX_CAPTION_BYTES).decode("ascii", "replace")
        lines += [line.split() for line in text.splitlines()[:10] if line.strip()]
    return bool(lines) and all(len(words) >= BOX_NUMBERS and all(map(NUMBER.fullmatch, words)) for words in lines)


def read_fields(listing: Listing, name: str) -> Row:
    where = listing.describe(name)
    try:
        fields = parse_json(as_text(listing.read(name), where))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"{where} is not JSON: {error}.") from error
    return fields if isinstance(fields, dict) else {}
