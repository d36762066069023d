"""Uploads: only an allow-list, private unless asked otherwise, and retried."""

import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import validate_repo_id

from ..errors import UserError
from . import card

T = TypeVar("T")

MODEL_FILES = ["config.json", "*model*.safetensors", "*model.safetensors.index*.json"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
SHARED_FILES = [
    *("model_index.json", "pipeline_mmdit.py", "transformer/modeling_mmdit.py", "scheduler/scheduler_config.json"),
    *(f"{part}/{name}" for part in ("transformer", "vae", "text_encoder") for name in MODEL_FILES),
    *(f"tokenizer/{name}" for name in [*TOKENIZER_FILES, "spiece.model", "vocab.json", "merges.txt"]),
    *("config.json", "diffusion_pytorch_model.safetensors"),  # an autoencoder on its own
    card.ADAPTER,
    *card.COMPANIONS,
]
RETRY_SECONDS = (1, 2, 4, 8)


def shared_files(folder: Path) -> list[str]:
    found = {path for pattern in SHARED_FILES for path in folder.glob(pattern) if not path.name.startswith(".")}
    return sorted(path.relative_to(folder).as_posix() for path in found)


def status_of(error: BaseException) -> int | None:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return getattr(response, "status_code", None)


class Repo:
    def __init__(self, repo_id: str, public: bool = False, token: str | None = None) -> None:
        validate_repo_id(repo_id)
        self.id, self.public, self.token = repo_id, public, token or get_token()
        if not self.token:
            raise UserError("Pushing needs a login: run `hf auth login`, or set HF_TOKEN.")
        self.api = HfApi(token=self.token)

    def retried(self, action: Callable[[], T]) -> T:
        """The client itself does not retry creating a repo or committing."""
        for pause in (*RETRY_SECONDS, None):
            try:
                return action()
            except UserError:
                raise
            except Exception as error:  # the transport's errors differ between versions of the client
                status = status_of(error)
                if status in (401, 403):
                    remedy = "log in with a token that may write there (`hf auth login`)"
                    raise UserError(f"The Hub refused access to {self.id} ({status}); {remedy}.") from None
                if pause is None or (status and status < 500 and status not in (408, 409, 412, 429)):
                    reason = str(error).replace(str(self.token), "***") or type(error).__name__
                    raise UserError(f"Could not push to {self.id}: {reason}") from None
                time.sleep(pause)
        raise AssertionError("unreachable")

    def check_visibility(self) -> Any:
        info = self.api.model_info(self.id)
        if not info.private and not self.public:
            raise UserError(
                f"{self.id} exists and is public, so nothing was uploaded. To publish there, pass --hub_public"
                " (in Python, private=False); or choose another name."
            )
        return info

    def prepare(self) -> None:
        """Create the repo, and find out now whether pushing to it will be allowed."""
        self.id = self.retried(lambda: self.api.create_repo(self.id, private=not self.public, exist_ok=True)).repo_id
        if self.retried(self.check_visibility).private and self.public:
            print(f"{self.id} exists and is private; it stays so until you change that on the Hub.", file=sys.stderr)
        # `create_repo` also succeeds on a repo that may only be read. This asks to upload, and uploads nothing.
        probe = CommitOperationAdd("model_index.json", b"{}")
        self.retried(lambda: self.api.preupload_lfs_files(self.id, [probe]))

    def card_was_edited_there(self) -> bool:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                return card.was_edited(Path(self.api.hf_hub_download(self.id, card.CARD, cache_dir=scratch)))
            except EntryNotFoundError as error:
                if status_of(error) != 404:
                    raise
                return False

    def push(self, folder: Path, message: str | None = None, **commit_options: Any) -> str:
        """Upload in one commit, so that the repo is never half of one version and half of another."""

        def commit() -> str:
            remote = {file.rfilename for file in self.check_visibility().siblings or []}
            files: dict[str, Path | bytes] = {name: folder / name for name in shared_files(folder)}
            if not card.was_edited(folder / card.CARD):
                files[card.CARD] = card.render(folder, self.id).encode()
                if card.CARD in remote and self.card_was_edited_there():
                    del files[card.CARD]
            # Left in place, these would describe or shadow the new weights.
            stale = [name for name in remote - files.keys() if name.endswith(("safetensors.index.json", card.ADAPTER))]
            operations: list[Any] = [
                *(CommitOperationAdd(*file) for file in files.items()),
                *map(CommitOperationDelete, stale),
            ]
            title = message or "Upload the model"
            return self.api.create_commit(self.id, operations, commit_message=title, **commit_options).commit_url

        return self.retried(commit)


class BackgroundPusher:
    """Pushes checkpoints without holding training up. While one is under way, newer ones are passed over."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.thread: threading.Thread | None = None

    def offer(self, folder: Path, scratch: Path, message: str) -> None:
        if self.thread and self.thread.is_alive():
            return

        def push() -> None:
            try:
                # The upload reads its files late, when the checkpoint may have been pruned.
                for name in shared_files(folder):
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(folder / name, scratch / name)
                if not folder.exists():
                    raise FileNotFoundError("it was pruned while it was being copied")
                self.repo.push(scratch, message)
            except (UserError, OSError) as error:
                print(f"\nCould not push {folder.name}; training goes on. {error}", file=sys.stderr)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)

        self.thread = threading.Thread(target=push, daemon=True)
        self.thread.start()

    def wait(self) -> None:
        if self.thread:
            self.thread.join()
