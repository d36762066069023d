"""Whether the model in a repo is that of a given run."""

from pathlib import Path

from ..errors import UserError
from ..pipeline_mmdit import INDEX, Json, PipelineError, read_record
from .files import AUTOENCODER_CONFIG, training_of, training_record
from .push import Head, Repo

LASTING_FACTS = ("Data", "Batch", "Optimizer", "Seed")  # those that stay the same throughout a run


def facts_of(training: Json) -> Json:
    return dict(training.get("facts", []))


def step_of(training: Json) -> int:
    return int(str(facts_of(training).get("Steps", 0)).replace(",", ""))


def is_earlier_state(remote: Json, local: Json) -> bool:
    """Runs of version 0.2.0 have no id, so they are known by the facts of their card."""
    if "run" in remote or "run" in local or not facts_of(remote):
        return False
    same_facts = all(facts_of(remote).get(name) == facts_of(local).get(name) for name in LASTING_FACTS)
    return same_facts and remote.get("base_model") == local.get("base_model") and step_of(remote) <= step_of(local)


class Owner:
    """A run's claim to a repo."""

    def __init__(self, repo: Repo, folder: Path, run_id: str | None) -> None:
        self.repo = repo
        self.run_id = run_id
        self.at_start = training_record(folder)  # empty for a new run
        self.sent: list[Json] = []  # the facts of what this process has pushed, for a run without an id

    def remote_record(self, head: Head) -> Json | None:
        """None if the repo holds no model, and empty if it holds one that says nothing of its training."""
        for name in (INDEX, AUTOENCODER_CONFIG):
            if name in head.files:
                try:
                    return training_of(self.repo.read(name, head, read_record))
                except PipelineError:
                    return {}
        if any(name.endswith((".safetensors", ".bin", ".ckpt", ".pt")) for name in head.files):
            return {}
        return None

    def will_send(self, folder: Path) -> None:
        self.sent.append(facts_of(training_record(folder)))

    def owns(self, remote: Json) -> bool:
        if remote.get("run"):
            return remote["run"] == self.run_id
        return bool(remote) and (facts_of(remote) in self.sent or is_earlier_state(remote, self.at_start))

    def check(self, head: Head) -> int:
        """The step of this run that the repo holds, or 0. Any other model there is an error."""
        remote = self.remote_record(head)
        if remote is None:
            return 0
        if not self.owns(remote):
            repo = self.repo.id
            raise UserError(
                f"{repo} holds a model that is not this run's, and training never replaces one. Choose another"
                f" --hub_model_id, with --pretrained_model_name_or_path {repo} if you want to build on that model."
                f" To replace it, train without --push_to_hub, then run: mmdit push OUTPUT_DIR {repo}"
            )
        return step_of(remote)
