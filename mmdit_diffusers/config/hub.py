"""How a run is shared."""

from dataclasses import dataclass, field

from ..errors import UserError


@dataclass(kw_only=True)
class HubConfig:
    """Sharing on the Hugging Face Hub."""

    # Push the pipeline at each checkpoint and at the end.
    push_to_hub: bool = False
    # The repo, as OWNER/NAME.
    hub_model_id: str | None = None
    # Allow a public repo. Without this, a new repo is private and a public one is refused.
    hub_public: bool = False
    # A token with write access. Default: that of `hf auth login` or $HF_TOKEN.
    hub_token: str | None = field(default=None, repr=False)
    # The licence that the model card states, as a Hub identifier such as mit.
    license: str = "unknown"

    def __post_init__(self) -> None:
        if self.push_to_hub and not self.hub_model_id:
            raise UserError("--push_to_hub needs --hub_model_id.")
        if self.hub_model_id and not self.push_to_hub:
            raise UserError("--hub_model_id needs --push_to_hub.")
