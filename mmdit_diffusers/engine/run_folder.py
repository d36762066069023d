"""A run's folder: who may use it, and how checkpoints are found, added, pruned and published."""

import itertools
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from ..errors import UserError
from ..hub import card
from ..hub.files import STATE
from ..storage import (
    PARTIAL,
    Json,
    atomically,
    discard,
    link_or_copy,
    read_json,
    remove,
    rename,
    same_contents,
    write_json,
)
from .budget import Progress
from .checkpoint import FORMAT_VERSION, Checkpoint, DamagedError, Run, known_format
from .frozen import is_frozen, link_unchanged
from .settings import check_same
from .state_files import SHARDS, WHOLE

RUN = "run.json"
HARMLESS = re.compile(r"\..*|.*\.(log|out|err|ya?ml)|lost\+found")  # what a shell or scheduler puts there first
WRITTEN_LAST = ("model_index.json", "adapter.json", "config.json")  # without them, a folder looks like no model


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


class RunFolder:
    """Only the first process uses it."""

    run: Run

    def __init__(self, path: Path, keep: int, say: Callable[[str], None]) -> None:
        self.path = path
        self.keep = keep
        self.say = say
        self.lock = FileLock(path / ".lock")
        self.published_step = 0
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

    def close(self) -> None:
        self.lock.release()

    def read_record(self) -> Run | None:
        if not (self.path / RUN).exists():
            return None
        try:
            record = read_json(self.path / RUN)
            self.published_step = int(record["published_step"])
            return Run.from_dict(record, known_format(record, self.path))
        except UserError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            problem = f"{self.path / RUN} is damaged, or not of a run of ours"
            raise UserError(f"{problem}; use a new --output_dir.") from error

    def write_record(self) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(self.run), "published_step": self.published_step}
        write_json(self.path / RUN, record)

    def checkpoints(self) -> list[Path]:
        """Newest first."""
        found = [path for path in self.path.iterdir() if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
        return sorted(found, key=step_of, reverse=True)

    def has_saved(self) -> bool:
        """A run that never did has nothing to lose. Call `read_record` first."""
        return bool(self.checkpoints() or self.published_step)

    def began_in_0_2(self, asked: str) -> bool:
        """Whether the run that will be carried on did, and so must read its data as that version did."""
        if asked != "latest":
            return self.named_checkpoint(asked).run.began_in_0_2
        recorded = self.read_record()
        return recorded is not None and self.has_saved() and recorded.began_in_0_2

    def find_start(self, asked: str, settings: Mapping[str, Json]) -> Checkpoint | None:
        """The checkpoint to carry on from. Changes nothing on disk."""
        recorded = self.read_record()
        has_saved = self.has_saved()
        if recorded and has_saved:
            check_same(recorded.settings, settings, self.path)
        start = self.newest_whole_checkpoint() if asked == "latest" else self.named_checkpoint(asked)
        if start:
            check_same(start.run.settings, settings, start.folder)
        elif has_saved:
            raise UserError(
                f"{self.path} has no whole checkpoint to carry on from, and was left as it is. Use a new --output_dir,"
                " with --pretrained_model_name_or_path to start from these weights."
            )
        return start

    def newest_whole_checkpoint(self) -> Checkpoint | None:
        for folder in self.checkpoints():
            try:
                return Checkpoint.read(folder)
            except DamagedError as damage:
                self.say(f"{folder} is damaged ({damage}); falling back to the checkpoint before it.")
                self.passed_over.append(folder)
        return None

    def named_checkpoint(self, name: str) -> Checkpoint:
        folder = Path(name).expanduser()
        if not folder.exists():
            folder = self.path / name
        try:
            checkpoint = Checkpoint.read(folder)
        except DamagedError as damage:
            raise UserError(f"--resume_from_checkpoint {name} is no whole checkpoint ({damage}).") from None
        others = [path for path in self.checkpoints() if path.resolve() != folder.resolve()]
        self.passed_over = [path for path in others if step_of(path) >= checkpoint.progress.step]
        return checkpoint

    def begin(self, run: Run) -> None:
        self.run = run
        if self.passed_over:
            self.published_step = 0
        for leftover in list(self.path.glob(f"{PARTIAL}*")):
            self.prune(leftover, remove)
        self.write_record()
        for folder in self.passed_over:
            self.set_aside(folder)

    def set_aside(self, folder: Path) -> None:
        """Keep a checkpoint, under a name that is neither resumed nor pruned."""
        prefixes = itertools.chain(["set-aside"], (f"set-aside-{count}" for count in itertools.count(1)))
        targets = (folder.with_name(f"{prefix}-{folder.name}") for prefix in prefixes)
        target = next(target for target in targets if not target.exists())
        self.say(f"Moved {folder.name} to {rename(folder, target)}.")

    def prune(self, path: Path, delete: Callable[[Path], None]) -> None:
        """What cannot be deleted now costs only disk space, and is tried again."""
        try:
            delete(path)
        except OSError as error:
            self.say(f"Could not delete {path} ({error}); training goes on.")

    def save(self, progress: Progress, write: Callable[[Path], None]) -> Path:
        """`write` fills a new folder with the exported model and the training state."""
        folder = self.checkpoint_path(progress.step)
        try:
            with atomically(folder) as partial:
                write(partial)
                link_unchanged(partial, self.path)
                Checkpoint(partial, self.run, progress).seal()
            for old in self.checkpoints()[self.keep :]:
                self.prune(old, discard)
        except (OSError, SafetensorError) as error:
            raise self.not_saved(progress.step, error) from error
        return folder

    def publish(self, checkpoint: Path, step: int) -> None:
        """Make the run's folder itself the pipeline. Within a run only the weights change, so it is always whole."""
        if self.published_step == step:
            return
        try:
            files = [path for path in checkpoint.rglob("*") if path.is_file()]
            for path in sorted(files, key=lambda path: path.name in WRITTEN_LAST):
                name = path.relative_to(checkpoint)
                if name.parts[0] not in (STATE, WHOLE, SHARDS, card.CARD):
                    self.publish_file(path, name)
            card.write_card(self.path)
            self.published_step = step
            self.write_record()
        except OSError as error:
            raise self.not_saved(step, error) from error

    def publish_file(self, source: Path, name: Path) -> None:
        """The trained weights are a copy, so that nothing which is done to them can reach the checkpoint."""
        target = self.path / name
        if target.exists() and same_contents(source, target):
            return
        place = link_or_copy if is_frozen(name) else shutil.copyfile
        try:
            with atomically(target) as partial:
                place(source, partial)
        except PermissionError as error:
            if target.name not in (card.SAMPLES, card.LOSS_PLOT):  # a viewer may keep these open for hours
                raise
            self.say(f"Could not replace {target} ({error}); training goes on.")

    def checkpoint_path(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def preview_path(self, step: int) -> Path:
        return self.path / "previews" / f"step-{step}.png"

    def latest_picture(self) -> Path | None:
        candidates = [self.path / card.SAMPLES, self.preview_path(self.published_step)]
        return next((path for path in candidates if path.exists()), None)

    def not_saved(self, step: int, error: Exception) -> UserError:
        if isinstance(error, PermissionError):
            remedy = "close any program that has that file open, or make it writable,"
        else:
            remedy = "if the disk is full, free some space"
        return UserError(
            f"Could not save step {step} in {self.path}: {error}. What was saved before is intact; {remedy} and run"
            " the same command again."
        )
