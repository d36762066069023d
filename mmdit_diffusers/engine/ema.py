"""The average of the weights over the latest steps, which is the model that gets saved."""

import copy

import torch
from torch import Tensor, nn

from .optimizer import trainable_parameters
from .stacks import Update


class Ema:
    """A power-function average (Karras et al. 2024, equation 2): it spans the same share of a run of any length.

    With a `decay`, it turns into the usual exponential average once that spans fewer steps.
    """

    def __init__(self, model: nn.Module, power: float, decay: float | None = None) -> None:
        self.power = power
        self.decay = decay
        self.weights = trainable_parameters(model)
        frozen = {id(parameter): parameter for parameter in model.parameters() if not parameter.requires_grad}
        self.model = copy.deepcopy(model, memo=frozen).eval()  # which shares them, rather than copy them
        self.averages = trainable_parameters(self.model)
        self.model.requires_grad_(False)

    def tensors(self) -> dict[str, Tensor]:
        return {f"average/{name}": average.detach() for name, average in self.averages.items()}

    @torch.no_grad()
    def update(self, update: Update) -> None:
        # 1 - (1 - 1 / t) ** (power + 1), in a form that float32 can hold late in a run
        weight = -torch.expm1((self.power + 1) * torch.log1p(-1 / update.steps_taken))
        if self.decay is not None:
            weight = weight.clamp(min=1 - self.decay)
        weight = weight * update.is_finite
        for name, average in self.averages.items():
            average.lerp_(self.weights[name], weight)
