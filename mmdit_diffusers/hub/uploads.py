"""A training run's pushes."""

import shlex
from pathlib import Path

from ..config.hub import HubConfig
from ..errors import UserError
from ..storage import PARTIAL
from .push import BackgroundPusher, Repo


class Uploads:
    """Does nothing without --push_to_hub, or before `prepare`, which only the first process calls."""

    def __init__(self, config: HubConfig, folder: Path) -> None:
        self.config = config
        self.folder = folder
        self.pusher: BackgroundPusher | None = None

    def prepare(self) -> None:
        if self.config.hub_model_id:
            self.pusher = BackgroundPusher(
                Repo(self.config.hub_model_id, self.config.hub_public, self.config.hub_token)
            )
            self.pusher.repo.prepare()

    def offer(self, checkpoint: Path) -> None:
        if self.pusher:
            self.pusher.offer(checkpoint, self.folder / f"{PARTIAL}push", f"Upload {checkpoint.name}")

    def finish(self) -> None:
        if not self.pusher:
            return
        folder, repo = self.folder, self.pusher.repo
        self.pusher.wait()
        try:
            print(f"Pushed: {repo.push(folder)}")
        except UserError as error:
            command = shlex.join(["mmdit", "push", str(folder), repo.id, *["--hub_public"] * repo.public])
            raise UserError(f"{error}\nThe model is saved. To finish the push, run: {command}") from None
