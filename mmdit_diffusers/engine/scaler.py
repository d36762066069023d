"""Loss scaling, which keeps small gradients from vanishing in fp16."""

from collections.abc import Mapping

import torch
from torch import Tensor

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000  # finite steps in a row


class LossScaler:
    """The rule of torch's GradScaler, which would itself wait for the device at every step."""

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.enabled = enabled
        self.scale = torch.full((), FIRST_SCALE if enabled else 1.0, device=device)
        self.finite_steps = torch.zeros((), device=device)

    def update(self, is_finite: Tensor) -> None:
        """Halve the scale after an overflow, and double it after long without one."""
        if not self.enabled:
            return
        self.finite_steps.add_(1).mul_(is_finite)
        grows = (self.finite_steps >= GROWTH_INTERVAL).float()
        self.scale.mul_((1 + is_finite) / 2 * (1 + grows))
        self.finite_steps.mul_(1 - grows)

    def state_dict(self) -> dict[str, float]:
        if not self.enabled:
            return {}
        return {"scale": self.scale.item(), "_growth_tracker": self.finite_steps.item()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """A run may have been saved in another precision."""
        if self.enabled and state:
            self.scale.fill_(state["scale"])
            self.finite_steps.fill_(state["_growth_tracker"])
