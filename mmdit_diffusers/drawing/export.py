"""Drawn pictures as a data set that the trainer reads back: a folder with a metadata.jsonl, or an npz."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..evaluation.generation import generators
from ..storage import Json, atomically
from .commands import FileNamer, chosen_settings, command
from .files import in_units, suffix_for, write_picture
from .given import framed_control
from .plans import Plan, Settings
from .sampler import Batch, Sampler, follows

METADATA = "metadata.jsonl"
CONTROL_FOLDER = "conditioning_images"
CONDITION_COLUMNS = {"class_labels": "label", "prompt": "text"}


class Describer:
    """Gives each picture its row. A morph's frames are drawn again all together, by `morph_command`."""

    def __init__(
        self, sampler: Sampler, settings: Settings, name_file: FileNamer = str, morph_command: str | None = None
    ) -> None:
        self.sampler = sampler
        self.settings = settings
        self.name_file = name_file
        self.morph_command = morph_command
        self.condition_column = CONDITION_COLUMNS.get(follows(sampler.pipe) or "")
        self.attribute_names = [attribute.name for attribute in sampler.pipe.attributes]
        self.shared = chosen_settings(sampler, settings, name_file) | {"mixed_precision": sampler.precision}

    def row(self, plan: Plan) -> dict[str, Json]:
        row = {name: plan.subject.attributes.get(name) for name in self.attribute_names}
        if self.condition_column:
            row = {self.condition_column: plan.subject.condition} | row
        row.setdefault("seed", plan.noise.seed)  # an attribute may be called so
        settings = self.shared | {"noise": str(plan.noise)}
        if len(plan.noise.terms) == 1:
            seed, number, _ = plan.noise.terms[0]
            settings["generator_seed"] = generators(seed, [number])[0].initial_seed()
        settings["command"] = self.morph_command or command(self.sampler, self.settings, [plan], self.name_file)
        return row | {"settings": settings}


def drop_deleted_rows(folder: Path) -> None:
    """People delete the pictures that they dislike, and the numbers of those may come up again."""
    path = folder / METADATA
    if not path.exists():
        return
    lines = path.read_bytes().splitlines(keepends=True)
    kept = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            is_there = bool(row["settings"]["command"]) and (folder / row["file_name"]).exists()
        except (ValueError, KeyError, TypeError) as error:
            problem = f"Line {number} of {path} was not written by `mmdit sample`"
            raise UserError(f"{problem}, so this may be real data; give --output another folder.") from error
        if is_there:
            kept.append(line.rstrip() + b"\n")
    if kept != lines:
        with atomically(path) as partial:
            partial.write_bytes(b"".join(kept))


def next_number(folder: Path) -> int:
    pictures = [*folder.glob("*.png"), *folder.glob("*.tiff")]
    return max((int(path.stem) for path in pictures if path.stem.isdecimal()), default=-1) + 1


class SampleFolder:
    """Adds numbered pictures and their rows to a folder, from the number `first`."""

    def __init__(self, folder: Path, describer: Describer, first: int = 0) -> None:
        self.folder = folder
        self.describer = describer
        self.pipe = describer.sampler.pipe
        self.number = first
        self.controls: dict[Path, str] = {}  # the name of each one's copy
        drop_deleted_rows(folder)

    def add(self, batch: Batch) -> list[Path]:
        self.folder.mkdir(parents=True, exist_ok=True)
        paths = []
        with (self.folder / METADATA).open("ab", buffering=0) as metadata:
            for plan, image in zip(*batch, strict=True):
                path = self.folder / f"{self.number:05}{suffix_for(self.pipe.pixel_format)}"
                with path.open("xb") as file:  # another process may be writing here too
                    write_picture(file, image, self.pipe.pixel_format)
                row = self.describer.row(plan)
                if plan.subject.control:
                    row = {"conditioning_image": self.copy_control(plan.subject.control)} | row
                metadata.write(json.dumps({"file_name": path.name} | row).encode() + b"\n")
                paths.append(path)
                self.number += 1
        return paths

    def copy_control(self, source: Path) -> str:
        """As the model saw it, so that it lines up with the pictures."""
        if source not in self.controls:
            name = f"{CONTROL_FOLDER}/{self.number:05}{suffix_for(self.pipe.control_format)}"
            size = self.describer.sampler.first_size(self.describer.settings)
            (self.folder / CONTROL_FOLDER).mkdir(exist_ok=True)
            write_picture(self.folder / name, framed_control(self.pipe, source, size)[0], self.pipe.control_format)
            self.controls[source] = name
        return self.controls[source]


def write_arrays(path: Path, batches: Sequence[Batch], describer: Describer) -> None:
    """`images` (N, H, W, C) in the data's units, any `label` or `text`, and each picture's row as JSON."""
    pixel_format = describer.sampler.pipe.pixel_format
    rows = [describer.row(plan) for batch in batches for plan in batch.plans]
    arrays = {"images": np.concatenate([in_units(batch.images, pixel_format) for batch in batches])}
    if column := describer.condition_column:
        arrays[column] = np.array([row[column] for row in rows])
    arrays["settings"] = np.array([json.dumps(row).encode() for row in rows])
    with atomically(path) as partial, partial.open("wb") as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
