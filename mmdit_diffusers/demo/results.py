"""What the page has drawn, as files in its own folder."""

import math
import shutil
import tempfile
import threading
import zipfile
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from ..drawing.commands import command
from ..drawing.export import Describer, SampleFolder
from ..drawing.files import suffix_for
from ..drawing.plans import Plan, Settings
from ..drawing.sampler import Sampler
from ..errors import UserError
from ..pictures import on_chequerboard
from ..pipeline_mmdit import PixelFormat, to_pil
from . import limits

THUMBNAIL_SIDE = 160


def file_name(path: Path) -> str:
    """A command names a file as the browser saves it, since the page's own folder is of no use to anyone."""
    return path.name


def view(image: Tensor, pixel_format: PixelFormat, band: int | None = None, side: int = THUMBNAIL_SIDE) -> Image.Image:
    """`image` (C, H, W) to look at: enlarged by a whole factor to at least `side`, and on a chequerboard if clear."""
    [picture] = to_pil(image[None], pixel_format) if band is None else to_pil(image[None, band : band + 1])
    zoom = math.ceil(side / max(picture.size))
    return on_chequerboard(picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.NEAREST))


@dataclass(frozen=True)
class Result:
    plan: Plan
    settings: Settings
    image: Tensor  # (C, H, W) in [0, 1]
    file: Path  # at its true size and depth
    command: str

    @property
    def downloads(self) -> list[str]:
        """With the pictures that its command names."""
        paths = [self.file, self.settings.image, self.settings.mask_image, self.plan.subject.control]
        return [str(path) for path in paths if path]


@dataclass(frozen=True)
class Results:
    pictures: list[Result]
    pixel_format: PixelFormat
    archive: Path  # all of them, as a labelled data set

    def views(self, band: int | None, side: int = THUMBNAIL_SIDE) -> list[Image.Image]:
        return [view(picture.image, self.pixel_format, band, side) for picture in self.pictures]


def check_amount(count: int, size: Sequence[int]) -> None:
    most = max(1, min(limits.MOST_PICTURES, limits.MOST_PIXELS // math.prod(size)))
    if count > most:
        raise UserError(f"That is {count:,} pictures, and the page draws up to {most} of this size at once.")


def write_archive(folder: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder))


class Workspace:
    """The one folder that is served. Each batch gets a part of it with a name that nobody else can guess."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.folders: deque[Path] = deque()
        self.lock = threading.Lock()

    def new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.root))
        with self.lock:
            self.folders.append(folder)
            if len(self.folders) > limits.KEPT_BATCHES:
                shutil.rmtree(self.folders.popleft(), ignore_errors=True)  # a download may hold one of its files
        return folder

    def draw(
        self, sampler: Sampler, plans: Iterable[Plan], count: int, settings: Settings, morph_command: str | None = None
    ) -> Results:
        settings = sampler.complete(settings)
        check_amount(count, sampler.final_size(settings))
        folder = self.new_folder()
        samples = SampleFolder(folder / "samples", Describer(sampler, settings, file_name, morph_command))
        output = f"again{suffix_for(sampler.pipe.pixel_format)}"
        pictures = []
        for batch in sampler.draw(plans, settings):
            for plan, image, file in zip(batch.plans, torch.unbind(batch.images), samples.add(batch), strict=True):
                again = morph_command or command(sampler, settings, [plan], file_name, output=output)
                pictures.append(Result(plan, settings, image, file, again))
        write_archive(samples.folder, folder / "samples.zip")
        return Results(pictures, sampler.pipe.pixel_format, folder / "samples.zip")
