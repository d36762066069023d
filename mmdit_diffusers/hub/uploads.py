"""A training run's pushes: some checkpoints in the background, and the finished model within a time limit."""

import contextlib
import logging
import shlex
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import TypeVar

from ..config.hub import UNKNOWN_LICENSE, HubConfig
from ..errors import UserError
from ..pipeline_mmdit import PipelineError, folder_copies
from ..storage import PARTIAL, link_or_copy
from . import card
from .files import model_files, training_record
from .owner import Owner, step_of
from .push import CopiesError, Head, Repo

T = TypeVar("T")

logger = logging.getLogger(__name__)

# The Hub keeps every pushed version, and counts them all against a quota. So pushes get rarer as a run goes on.
STEP_GROWTH = 1.5  # a checkpoint is pushed once the run has this many times the steps of the last push,
LONGEST_GAP_SECONDS = 12 * 3600  # or after this long
# A stalled connection must not keep a rented machine running.
LAST_PUSH_SECONDS = 600  # and as long as the model takes at this rate:
SLOWEST_BYTES_PER_SECOND = 250_000


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a thread that, unlike an executor's, does not keep the process alive."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_time(upload: Callable[[], T], size: int) -> T:
    """`size` is in bytes."""
    limit = LAST_PUSH_SECONDS + size / SLOWEST_BYTES_PER_SECOND
    try:
        return in_background(upload).result(limit)
    except TimeoutError:
        raise UserError(f"The push did not end within {limit:.0f} seconds.") from None


@contextlib.contextmanager
def set_apart(checkpoint: Path, names: Iterable[str], scratch: Path) -> Iterator[Path]:
    """A folder with these of its files. An upload reads them late, when the checkpoint may have been pruned."""
    try:
        for name in names:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(checkpoint / name, scratch / name)
        if not checkpoint.exists():
            raise FileNotFoundError("it was pruned while it was being copied")
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Uploads:
    """Pushes nothing without --push_to_hub, or before `prepare`, which only the first process calls.

    `say` may be called from another thread.
    """

    def __init__(self, config: HubConfig, folder: Path, say: Callable[[str], None] = logger.warning) -> None:
        self.config = config
        self.folder = folder
        self.say = say
        self.owner: Owner | None = None
        self.under_way: Future[None] | None = None
        self.last_step = 0
        self.last_time = time.monotonic()
        self.has_held_back = False
        self.has_given_up = False

    def prepare(self, run_id: str | None = None) -> None:
        """Before the first step and the first save: find out whether the pushes will be allowed."""
        config = self.config
        if not (config.push_to_hub and config.hub_model_id):
            return
        repo = Repo(config.hub_model_id, config.hub_public, config.hub_token, config.allow_copies)
        repo.check_license(config.license)
        repo.prepare(self.say)
        owner = Owner(repo, self.folder, run_id)
        self.last_step = repo.retried(lambda: owner.check(repo.head()))
        self.owner = owner

    def offer(self, checkpoint: Path) -> None:
        """Start pushing this checkpoint, unless it is too soon, another is under way, or it must stay private."""
        if not self.owner or (self.under_way and not self.under_way.done()):
            return
        step = step_of(training_record(checkpoint))
        is_overdue = time.monotonic() - self.last_time >= LONGEST_GAP_SECONDS
        if step < STEP_GROWTH * self.last_step and not is_overdue:
            return
        try:
            self.owner.repo.check_copies(folder_copies(checkpoint))
        except CopiesError as error:
            if not self.has_held_back:
                self.say(f"{checkpoint.name} was not pushed; training goes on. {error}")
            self.has_held_back = True
            return
        self.last_step = step
        self.last_time = time.monotonic()
        self.under_way = in_background(lambda: self.push_checkpoint(checkpoint))

    def finish(self) -> None:
        """Give the finished model the licence that was asked for, and push it."""
        if self.config.license != UNKNOWN_LICENSE:  # a run that was finished before has saved nothing this time
            card.set_license(self.folder, self.config.license)
        if not self.owner:
            return
        try:
            self.say(f"Pushed: {self.push_in_time()}")
        except CopiesError as error:
            private = shlex.join(["mmdit", "push", str(self.folder), "OWNER/ANOTHER_NAME"])
            raise CopiesError(f"{error}\nThe model is saved. For a private repo, run: {private}") from None
        except UserError as error:
            command = self.push_command(self.owner.repo)
            raise UserError(f"{error}\nThe model is saved. To finish the push, run: {command}") from None

    def push(self, folder: Path, message: str | None = None) -> str:
        owner = self.owner
        assert owner is not None

        def check(head: Head) -> None:
            if self.has_given_up:
                raise UserError("The time for pushing is over.")
            owner.check(head)

        owner.will_send(folder)
        return owner.repo.push(folder, message, check=check)

    def push_checkpoint(self, checkpoint: Path) -> None:
        try:
            companions = [name for name in card.COMPANIONS if (checkpoint / name).is_file()]
            with set_apart(checkpoint, [*model_files(checkpoint), *companions], self.folder / f"{PARTIAL}push") as copy:
                self.push(copy, f"Upload {checkpoint.name}")
        except (UserError, PipelineError, OSError) as error:
            self.say(f"Could not push {checkpoint.name}; training goes on. {error}")

    def push_in_time(self) -> str:
        def push_last() -> str:
            if self.under_way:
                wait([self.under_way])
            return self.push(self.folder)

        try:
            return in_time(push_last, sum((self.folder / name).stat().st_size for name in model_files(self.folder)))
        finally:
            self.has_given_up = True

    def push_command(self, repo: Repo) -> str:
        words = ["mmdit", "push", str(self.folder), repo.id]
        if repo.public:
            words.append("--hub_public")
        if repo.allow_copies:
            words.append("--allow_copies")
        return shlex.join(words)
