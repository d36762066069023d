"""Pushing a saved folder: in one commit, private unless asked otherwise, and retried."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import get_session, hf_raise_for_status, validate_repo_id

from ..errors import UserError
from ..pipeline_mmdit import ADAPTER, CARD, INDEX, Copies, folder_copies, reason_to_stay_private, variant_of, was_edited
from . import card
from .files import generated_among, shared_files

T = TypeVar("T")

RETRY_SECONDS = (1, 2, 4, 8)
PASSING_STATUSES = (408, 409, 412, 429)  # and all from 500


class CopiesError(UserError):
    """A model that may copy its training images was about to become public."""


@dataclass
class Head:
    """A repo's newest commit."""

    sha: str | None
    files: set[str]
    private: bool


def http_cause(error: BaseException) -> BaseException:
    """The client wraps some of the server's refusals in other errors."""
    if error.__cause__ is not None and not hasattr(error, "response"):
        return error.__cause__
    return error


def status_of(error: BaseException) -> int | None:
    response = getattr(http_cause(error), "response", None)
    return getattr(response, "status_code", None)


def is_passing(error: BaseException) -> bool:
    status = status_of(error)
    return status is None or status >= 500 or status in PASSING_STATUSES


class Repo:
    def __init__(
        self, repo_id: str, public: bool = False, token: str | None = None, allow_copies: bool = False
    ) -> None:
        try:
            validate_repo_id(repo_id)
        except HFValidationError as error:
            raise UserError(f"{repo_id!r} cannot name a repo: {error}") from None
        self.id = repo_id
        self.public = public
        self.allow_copies = allow_copies
        self.token = token or get_token()
        if not self.token:
            raise UserError("Pushing needs a login: run `hf auth login`, or set HF_TOKEN.")
        self.api = HfApi(token=self.token)

    def explained(self, error: Exception, action: str) -> UserError:
        status = status_of(error)
        reason = getattr(http_cause(error), "server_message", None)
        if status == 401 or (status == 403 and not reason):
            remedy = "log in with a token that may write there (`hf auth login`)"
            message = f"The Hub refused access to {self.id} ({status}); {remedy}."
        elif status == 403:  # a token that may not write, but also a full quota
            message = f"The Hub refused the upload to {self.id} (403): {reason}"
        else:
            message = f"Could not {action} {self.id}: {str(error) or type(error).__name__}"
        return UserError(message.replace(str(self.token), "***"))

    def retried(self, work: Callable[[], T], action: str = "push to") -> T:
        """The client itself does not retry creating a repo or committing."""
        pauses = list(RETRY_SECONDS)
        while True:
            try:
                return work()
            except UserError:
                raise
            except Exception as error:  # the transport's errors differ between versions of the client
                if not pauses or not is_passing(error):
                    raise self.explained(error, action) from None
                time.sleep(pauses.pop(0))

    def check_copies(self, copies: Copies | None) -> None:
        """Without `public`, `head` refuses a public repo, so this covers every way of becoming public."""
        reason = reason_to_stay_private(copies)
        if reason and self.public and not self.allow_copies:
            raise CopiesError(reason)

    def check_license(self, license_id: str) -> None:
        """Ask the Hub now, which would otherwise refuse the first card. It alone has the list of ids."""

        def validate() -> None:
            # `ModelCard.validate` would do, but some versions of it ignore HF_ENDPOINT.
            content = f"---\nlicense: {json.dumps(license_id)}\n---\n"
            response = get_session().post(
                f"{self.api.endpoint}/api/validate-yaml", json={"repoType": "model", "content": content}, timeout=60
            )
            if response.status_code == 400:
                raise UserError(f"The Hub does not know --license {license_id}: {response.text}")
            hf_raise_for_status(response)

        self.retried(validate)

    def refusal_of_public(self) -> str:
        return (
            f"{self.id} exists and is public, so nothing was uploaded. To publish there, pass --hub_public"
            " (in Python, private=False); or choose another name."
        )

    def head(self, revision: str | None = None) -> Head:
        info = self.api.model_info(self.id, revision=revision)
        if not info.private and not self.public:
            raise UserError(self.refusal_of_public())
        return Head(info.sha, {file.rfilename for file in info.siblings or []}, bool(info.private))

    def prepare(self, say: Callable[[str], None]) -> None:
        """Create the repo, and find out now whether pushing to it will be allowed."""
        self.id = self.retried(lambda: self.api.create_repo(self.id, private=not self.public, exist_ok=True)).repo_id
        if self.retried(self.head).private and self.public:
            say(f"{self.id} exists and is private; it stays so until you change that on the Hub.")
        # `create_repo` also succeeds on a repo that may only be read. This asks to upload, and uploads nothing.
        probe = CommitOperationAdd(INDEX, b"{}")
        self.retried(lambda: self.api.preupload_lfs_files(self.id, [probe]))

    def read(self, name: str, head: Head, reader: Callable[[Path], T]) -> T:
        """What `reader` makes of one of the repo's files."""
        with tempfile.TemporaryDirectory() as scratch:
            return reader(Path(self.api.hf_hub_download(self.id, name, revision=head.sha, cache_dir=scratch)))

    def card_for(self, folder: Path, head: Head) -> dict[str, Path | bytes]:
        """A card edited in the folder wins, then one edited on the Hub."""
        if was_edited(folder / CARD):
            return {CARD: folder / CARD}
        if CARD in head.files and self.read(CARD, head, was_edited):
            return {}
        return {CARD: card.render(folder, self.id).encode()}

    def push(
        self,
        folder: Path,
        message: str | None = None,
        *,
        check: Callable[[Head], None] | None = None,
        adds_variant: bool = False,
        revision: str | None = None,
        create_pr: bool = False,
        commit_description: str | None = None,
    ) -> str:
        """Make the repo's generated files mirror the folder, and return the commit's address.

        `check` may refuse the commit that would be replaced. With `adds_variant`, other variants' weights stay.
        """
        self.check_copies(folder_copies(folder))
        files = shared_files(folder)

        def commit() -> str:
            head = self.head(revision)
            if check:
                check(head)
            stale = generated_among(head.files) - files.keys()
            if adds_variant:
                stale = {name for name in stale if variant_of(name.rpartition("/")[2]) is None}
                stale.discard(ADAPTER)
            added = files | self.card_for(folder, head)
            title = message or "Upload the model"
            return self.commit(head, added, stale, title, commit_description, revision, create_pr)

        return self.retried(commit)

    def commit(
        self,
        head: Head,
        added: dict[str, Path | bytes],
        deleted: set[str],
        message: str,
        description: str | None = None,
        revision: str | None = None,
        create_pr: bool = False,
    ) -> str:
        """On top of `head`. If someone else has committed meanwhile, this is refused, and a retry checks all again."""
        additions = [CommitOperationAdd(*file) for file in added.items()]
        for addition in additions:
            # Given several, the client starts threads that keep the process alive while an upload hangs.
            if addition.path_in_repo.endswith(".safetensors"):
                self.api.preupload_lfs_files(self.id, [addition], revision=revision, create_pr=create_pr)
        return self.api.create_commit(
            self.id,
            [*additions, *map(CommitOperationDelete, sorted(deleted))],
            commit_message=message,
            commit_description=description,
            revision=revision,
            create_pr=create_pr,
            parent_commit=head.sha,
        ).commit_url
