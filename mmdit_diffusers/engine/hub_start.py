"""Carrying on from the checkpoint that --hub_checkpoints keeps."""

from collections.abc import Mapping
from pathlib import Path

from ..errors import UserError
from ..hub.backups import Backups, checkpoint_name
from ..storage import Json, atomically
from .checkpoint import Checkpoint, DamagedError, Run, known_format
from .run_folder import RunFolder
from .settings import differences


def run_on_hub(backups: Backups, start: Checkpoint | None, settings: Mapping[str, Json], asked: str) -> Run | None:
    """The run, if it is to carry on from the Hub and not from `start`, which is on disk. Another run is an error."""
    stored = backups.stored
    if backups.repo is None or stored is None:
        return None
    repo = backups.repo.id
    run = Run.from_dict(stored["run"], known_format(stored, Path(repo)))
    remedy = "Nothing was changed. For a new run, choose another --hub_model_id, or delete that repo."
    if changed := differences(run.settings, settings):
        raise UserError("\n".join([f"{repo} holds a run with other settings or data:", *changed, remedy]))
    if start is None:
        return run
    if start.run.id != run.id:
        raise UserError(f"{repo} holds another run than {start.folder} does. {remedy}")
    is_further = stored["progress"]["step"] > start.progress.step
    return run if is_further and asked == "latest" else None


def fetch_start(backups: Backups, folder: RunFolder) -> Checkpoint:
    """It gets its name in the run's folder only once it is whole and checked."""
    target = folder.path / checkpoint_name(backups.stored)
    with atomically(target) as partial:
        backups.download(partial)
        try:
            checkpoint = Checkpoint.read(partial)
        except DamagedError as damage:
            raise UserError(
                f"The {target.name} on the Hub is damaged ({damage}). To do without it, delete its repo."
            ) from None
    return Checkpoint(target, checkpoint.run, checkpoint.progress)
