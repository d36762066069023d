"""A run's latest checkpoint, kept in a private repo of its own, from which the run can carry on anywhere."""

import math
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path

from ..config.hub import HubConfig
from ..errors import UserError
from ..storage import PARTIAL, Json, read_json
from .adapter import BASE_LOCATION
from .files import STATE
from .push import Head, Repo
from .uploads import in_background, in_time, set_apart

REPO_SUFFIX = "-checkpoints"
LEAST_GAP_SECONDS = 300
CHECKPOINT_FILE = re.compile(r"(checkpoint-[0-9]+)/.+")
MADE_WITH_A_REPO = {".gitattributes", "README.md"}


class PrivateRepo(Repo):
    def refusal_of_public(self) -> str:
        return (
            f"{self.id} is public, and training states are only ever kept in private. Make it private on the Hub,"
            " or choose another --hub_model_id."
        )


class Backups:
    """Does nothing without --hub_checkpoints, or before `prepare`, which only the first process calls.

    The repo holds one checkpoint and no history. `say` may be called from another thread.
    """

    def __init__(self, config: HubConfig, folder: Path, say: Callable[[str], None]) -> None:
        self.config = config
        self.folder = folder
        self.say = say
        self.repo: Repo | None = None
        self.stored: Json = None  # the state.json of the checkpoint there
        self.under_way: Future[None] | None = None
        self.last_time = -math.inf

    def prepare(self) -> None:
        """Before the first step: find out whether uploads will be allowed, and what the repo holds."""
        if not self.config.hub_checkpoints:
            return
        repo = PrivateRepo(f"{self.config.hub_model_id}{REPO_SUFFIX}", token=self.config.hub_token)
        repo.prepare(self.say)
        self.stored = repo.retried(lambda: stored_state(repo, repo.head()))
        self.repo = repo

    def download(self, target: Path) -> None:
        """The stored checkpoint, as the new folder `target`."""
        repo = self.repo
        assert repo is not None
        name = checkpoint_name(self.stored)
        scratch = self.folder / f"{PARTIAL}download"
        self.say(f"Downloading {name} from {repo.id}.")
        try:
            repo.retried(
                lambda: repo.api.snapshot_download(repo.id, allow_patterns=f"{name}/*", local_dir=scratch),
                "download from",
            )
            (scratch / name).rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def offer(self, checkpoint: Path) -> None:
        """Start uploading this checkpoint, unless it is too soon or another is under way."""
        is_busy = self.under_way and not self.under_way.done()
        if not self.repo or is_busy or time.monotonic() - self.last_time < LEAST_GAP_SECONDS:
            return

        def upload() -> None:
            try:
                self.upload(checkpoint)
            except (UserError, OSError) as error:
                self.say(f"Could not keep {checkpoint.name} on the Hub; training goes on. {error}")

        self.last_time = time.monotonic()
        self.under_way = in_background(upload)

    def finish(self, checkpoint: Path) -> None:
        """Upload the one with which the run ends or stops, within a time limit."""
        if not self.repo:
            return

        def upload() -> None:
            if self.under_way:
                wait([self.under_way])
            self.upload(checkpoint)

        try:
            in_time(upload, sum(path.stat().st_size for path in checkpoint.rglob("*")))
        except UserError as error:
            raise UserError(f"{error}\n{checkpoint} is saved. To keep it on the Hub, run the same command.") from None
        self.say(f"{checkpoint.name} is kept in {self.repo.id}.")

    def upload(self, checkpoint: Path) -> None:
        """In one commit, so the repo always holds a whole checkpoint. Only then is the one before deleted."""
        repo = self.repo
        assert repo is not None
        state = read_json(checkpoint / STATE)
        name = checkpoint_name(state)
        paths = [path for path in checkpoint.rglob("*") if path.is_file() and path.name != BASE_LOCATION]
        names = [path.relative_to(checkpoint).as_posix() for path in paths]

        def commit(copy: Path) -> None:
            head = repo.head()
            there = stored_state(repo, head)
            if there == state:
                return
            if there and there["run"]["id"] != state["run"]["id"]:
                raise UserError(f"{repo.id} now holds another run, which was left as it is.")
            files: dict[str, Path | bytes] = {f"{name}/{file}": copy / file for file in names}
            repo.commit(head, files, head.files - MADE_WITH_A_REPO - files.keys(), f"Keep {name}")

        with set_apart(checkpoint, names, self.folder / f"{PARTIAL}backup") as copy:
            repo.retried(lambda: commit(copy))
        repo.retried(lambda: forget_history(repo), "free the old checkpoint in")


def checkpoint_name(state: Json) -> str:
    return f"checkpoint-{int(state['progress']['step'])}"


def stored_state(repo: Repo, head: Head) -> Json:
    """None if the repo is empty. Its history is going to be erased, so anything that is not ours is an error."""
    matches = [CHECKPOINT_FILE.fullmatch(name) for name in head.files - MADE_WITH_A_REPO]
    if not matches:
        return None
    folder, *others = {match[1] if match else None for match in matches}
    if not others and f"{folder}/{STATE}" in head.files:
        try:
            state = repo.read(f"{folder}/{STATE}", head, read_json)
            if checkpoint_name(state) == folder and state["run"]["id"]:
                return state
        except (ValueError, KeyError, TypeError):
            pass
    raise UserError(f"{repo.id} holds other things than a run's checkpoint; choose another --hub_model_id.")


def forget_history(repo: Repo) -> None:
    """The Hub counts every version against a quota, and would take a day or more to notice that none is needed."""
    api = repo.api
    api.super_squash_history(repo.id)
    large_files = list(api.list_lfs_files(repo.id))
    entries = api.list_repo_tree(repo.id, recursive=True)
    needed = {lfs.sha256 for entry in entries if (lfs := getattr(entry, "lfs", None))}
    stale = [file for file in large_files if file.file_oid not in needed and CHECKPOINT_FILE.fullmatch(file.filename)]
    api.permanently_delete_lfs_files(repo.id, stale, rewrite_history=False)
