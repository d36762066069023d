"""Storing the weights that a run does not change, such as a text encoder's, only once.

Every checkpoint has them under its own name, as a hard link, so it loads by itself and can be copied like any folder.
"""

from pathlib import Path

from ..storage import PARTIAL, hard_link, rename, same_contents
from .state_files import SHARDS


def is_frozen(name: Path) -> bool:
    """Whether this file of a checkpoint may be the same as in the one before. Resuming reads none of these."""
    component, *rest = name.parts
    return bool(rest) and name.suffix == ".safetensors" and component not in ("transformer", SHARDS)


def link_unchanged(checkpoint: Path, published: Path) -> None:
    """Replace each file that equals its namesake in `published` by a link to that, before it is flushed to disk."""
    for path in list(checkpoint.glob("*/*")):
        name = path.relative_to(checkpoint)
        link = path.with_name(PARTIAL + path.name)
        if is_frozen(name) and hard_link(published / name, link):
            if same_contents(path, link):
                rename(link, path)
            else:
                link.unlink()
