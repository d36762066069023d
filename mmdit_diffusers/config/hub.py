"""How a run is shared."""

import re
from dataclasses import dataclass, field

from ..errors import UserError

UNKNOWN_LICENSE = "unknown"


def check_license(license_id: str) -> None:
    """Only its form, which needs no network. Before a push, the Hub is asked too."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9.+_-]*", license_id):
        raise UserError(
            f"--license {license_id!r} is no Hub identifier. Those are in lower case and have no spaces,"
            " such as apache-2.0, mit, cc-by-4.0 or other."
        )


@dataclass(kw_only=True)
class HubConfig:
    """Sharing on the Hugging Face Hub."""

    # Push the pipeline at the end, and checkpoints along the way, ever more rarely.
    push_to_hub: bool = False
    # Keep the latest checkpoint in the private repo OWNER/NAME-checkpoints, and carry on from there on an empty disk.
    hub_checkpoints: bool = False
    # The repo, as OWNER/NAME.
    hub_model_id: str | None = None
    # Allow a public repo. Without this, a new repo is private and a public one is refused.
    hub_public: bool = False
    # Allow a model that copies its training images to become public.
    allow_copies: bool = False
    # A token with write access. Default: that of `hf auth login` or $HF_TOKEN.
    hub_token: str | None = field(default=None, repr=False)
    # The licence that the model card states, as a Hub identifier such as mit.
    license: str = UNKNOWN_LICENSE

    def __post_init__(self) -> None:
        uses = [name for name in ("push_to_hub", "hub_checkpoints") if getattr(self, name)]
        if uses and not self.hub_model_id:
            raise UserError(f"--{uses[0]} needs --hub_model_id.")
        if self.hub_model_id and not uses:
            raise UserError("--hub_model_id needs --push_to_hub or --hub_checkpoints.")
        check_license(self.license)
