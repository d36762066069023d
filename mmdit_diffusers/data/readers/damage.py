"""Turn a library's complaint about a file into a message that names it."""

import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...errors import UserError

DAMAGE = (ValueError, OSError, EOFError, AssertionError, KeyError, tarfile.TarError, zipfile.BadZipFile, zlib.error)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file when a library finds it damaged."""
    try:
        yield
    except UserError:
        raise
    except DAMAGE as error:
        raise UserError(f"{path} cannot be read, and may be damaged or incomplete: {error}") from error
