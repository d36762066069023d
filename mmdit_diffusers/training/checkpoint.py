"""A run's folder: who may use it, and how checkpoints are written, found and published."""

import filecmp
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..errors import UserError
from ..hub import card
from ..storage import PARTIAL, atomically, digest_file, discard, read_json, remove, write_json
from .budget import Progress

FORMAT_VERSION = 2
RUN, STATE, TENSORS = "run.json", "state.json", "training_state.safetensors"
HARMLESS = re.compile(r"\..*|.*\.(log|out|err|ya?ml)|lost\+found")  # what a shell or scheduler puts there first


@dataclass
class Checkpoint:
    folder: Path
    run: dict[str, Any]  # its settings and plan
    progress: Progress

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint | str":
        """The checkpoint, or what is wrong with it."""
        try:
            state = read_json(folder / STATE)
            check_version(state, folder)
            for name, digest in state["files"].items():
                if digest_file(folder / name) != digest:
                    return f"{name} is not as it was written"
            return cls(folder, state["run"], Progress(**state["progress"]))
        except UserError:
            raise
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            return f"{type(error).__name__}: {error}"

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        with safe_open(self.folder / TENSORS, "pt") as file:
            for name, tensor in tensors.items():
                tensor.copy_(file.get_tensor(name))


def check_version(record: dict[str, Any], where: Path) -> None:
    if record["format_version"] > FORMAT_VERSION:
        raise UserError(f"{where} has format {record['format_version']}, which needs a newer mmdit_diffusers.")


def check_same(saved: dict[str, Any], given: dict[str, Any], where: Path) -> None:
    def shown(value: Any) -> str:
        return "not set" if value is None else str(value)

    changes = [
        f"  {key}: {shown(saved[key])} then, {shown(given.get(key))} now"
        for key in saved
        if saved[key] != given.get(key)
    ]
    if changes:
        remedy = "Nothing was changed. Use the same settings to carry it on, or another --output_dir."
        raise UserError("\n".join([f"{where} holds a run with other settings or data:", *changes, remedy]))


class RunFolder:
    """Only the first process uses it."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self.keep = path, keep
        self.lock = FileLock(path / ".lock")
        self.passed_over: list[Path] = []

    def claim(self) -> None:
        if self.path.exists() and not (self.path / RUN).exists():
            if not self.path.is_dir():
                raise UserError(f"--output_dir {self.path} is a file.")
            if others := sorted(path.name for path in self.path.iterdir() if not HARMLESS.fullmatch(path.name)):
                raise UserError(f"{self.path} holds other things ({', '.join(others[:3])}); use a new --output_dir.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(timeout=0)
        except Timeout:
            raise UserError(f"A live run is using {self.path}; wait for it, or use another --output_dir.") from None

    def record(self) -> dict[str, Any] | None:
        if not (self.path / RUN).exists():
            return None
        try:
            record = read_json(self.path / RUN)
            check_version(record, self.path)
        except UserError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.path / RUN} is damaged, or not of a run of ours; use a new --output_dir."
            ) from error
        return record

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = [path for path in self.path.iterdir() if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))

    def find_start(self, asked: str, settings: dict[str, Any], say: Callable[[str], None]) -> Checkpoint | None:
        """The checkpoint to carry on from. Changes nothing."""
        record, existing = self.record(), self.checkpoints()
        if record and (existing or record["published_step"]):  # a run that never saved has nothing to lose
            check_same(record["settings"], settings, self.path)
        if asked != "latest":
            folder = Path(asked) if Path(asked).exists() else self.path / asked
            if isinstance(found := Checkpoint.read(folder), str):
                raise UserError(f"--resume_from_checkpoint {asked} is no whole checkpoint ({found}).")
            check_same(found.run["settings"], settings, folder)
            others = (path for path in existing if not path.samefile(folder))
            self.passed_over = [path for path in others if int(path.name.partition("-")[2]) >= found.progress.step]
            return found
        for folder in existing:
            if not isinstance(found := Checkpoint.read(folder), str):
                check_same(found.run["settings"], settings, folder)
                return found
            say(f"{folder} is damaged ({found}); falling back to the checkpoint before it.")
            self.passed_over.append(folder)
        if existing or (record and record["published_step"]):
            raise UserError(
                f"{self.path} has no whole checkpoint to carry on from, and was left as it is. Use a new --output_dir,"
                " with --pretrained_model_name_or_path to start from these weights."
            )
        return None

    def begin(self, run: dict[str, Any], say: Callable[[str], None]) -> None:
        published = 0 if self.passed_over else (self.record() or {}).get("published_step", 0)
        for leftover in list(self.path.glob(f"{PARTIAL}*")):
            remove(leftover)
        self.run = {"format_version": FORMAT_VERSION, **run, "published_step": published}
        write_json(self.path / RUN, self.run)
        for folder in self.passed_over:  # kept, under names that are neither resumed nor pruned
            names = (folder.with_name(f"set-aside{f'-{count}' * bool(count)}-{folder.name}") for count in range(10**6))
            say(f"Moved {folder.name} to {folder.rename(next(name for name in names if not name.exists()))}.")

    def save(self, progress: Progress, tensors: dict[str, Tensor], export: Callable[[Path], None]) -> Path:
        folder = self.path / f"checkpoint-{progress.step}"
        try:
            with atomically(folder) as partial:
                export(partial)
                save_file({name: tensor.cpu() for name, tensor in tensors.items()}, partial / TENSORS)
                files = (path for path in partial.rglob("*") if path.is_file() and path.name not in card.COMPANIONS)
                digests = {path.relative_to(partial).as_posix(): digest_file(path) for path in files}
                run = {key: self.run[key] for key in ("settings", "plan")}
                state = {"format_version": FORMAT_VERSION, "run": run, "progress": asdict(progress), "files": digests}
                write_json(partial / STATE, state)
            for old in self.checkpoints()[self.keep :]:
                discard(old)
            self.publish(folder, progress.step)
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Could not save step {progress.step} in {self.path}: {error}. What was saved before is intact; if the"
                " disk is full, free some space and run the same command again."
            ) from error
        return folder

    def ensure_published(self, checkpoint: Checkpoint) -> None:
        """A kill may have come between the last checkpoint and its publication."""
        if self.run["published_step"] != checkpoint.progress.step:
            self.publish(checkpoint.folder, checkpoint.progress.step)

    def publish(self, checkpoint: Path, step: int) -> None:
        """Make the run's folder itself the pipeline. Within a run only the weights change, so it is always whole."""
        files = [
            path for path in checkpoint.rglob("*") if path.is_file() and path.name not in (STATE, TENSORS, card.CARD)
        ]
        for path in sorted(files, key=lambda path: path.name in ("model_index.json", "config.json")):
            target = self.path / path.relative_to(checkpoint)
            if not (target.exists() and filecmp.cmp(path, target, shallow=False)):
                with atomically(target) as partial:
                    shutil.copyfile(path, partial)
        card.write_card(self.path)
        self.run["published_step"] = step
        write_json(self.path / RUN, self.run)
