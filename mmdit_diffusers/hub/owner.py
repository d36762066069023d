"""Whether the model in a repo is that of a given run."""

import re
from pathlib import Path

from ..errors import UserError
from ..pipeline_mmdit import ADAPTER_RECORD, INDEX, Json, PipelineError, read_record
from .files import AUTOENCODER_CONFIG, training_of, training_record
from .push import Head, Repo

LASTING_FACTS = ("Data", "Batch", "Optimizer", "Seed")  # those that stay the same throughout a run
RANDOM_RUN_ID = re.compile(r"[0-9a-f]{32}")  # a run that was begun without an id resumes under a shorter one


def facts_of(training: Json) -> Json:
    return dict(training.get("facts", []))


def step_of(training: Json) -> int:
    return int(str(facts_of(training).get("Steps", 0)).replace(",", ""))


def is_earlier_state(remote: Json, local: Json) -> bool:
    """Version 0.2.0 pushed no id, so a run that it began knows its model by the facts of the card."""
    if RANDOM_RUN_ID.fullmatch(local.get("run", "")) or not facts_of(remote):
        return False
    same_facts = all(facts_of(remote).get(name) == facts_of(local).get(name) for name in LASTING_FACTS)
    return same_facts and remote.get("base_model") == local.get("base_model") and step_of(remote) <= step_of(local)


class Owner:
    """A run's claim to a repo."""

    def __init__(self, repo: Repo, folder: Path, run_id: str | None) -> None:
        self.repo = repo
        self.at_start = training_record(folder)  # empty for a new run
        self.run_id = run_id or self.at_start.get("run")
        self.sent: list[Json] = []  # the records of what this process has pushed

    def remote_record(self, head: Head) -> Json | None:
        """None if the repo holds no model, and empty if it holds one that says nothing of its training."""
        for name in (INDEX, ADAPTER_RECORD, AUTOENCODER_CONFIG):
            if name in head.files:
                try:
                    return training_of(self.repo.read(name, head, read_record))
                except PipelineError:
                    return {}
        if any(name.endswith((".safetensors", ".bin", ".ckpt", ".pt")) for name in head.files):
            return {}
        return None

    def will_send(self, folder: Path) -> None:
        self.sent.append(training_record(folder))

    def owns(self, remote: Json) -> bool:
        if remote.get("run"):
            return remote["run"] in (self.run_id, *(record.get("run") for record in self.sent))
        return any(is_earlier_state(remote, record) for record in (self.at_start, *self.sent))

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
