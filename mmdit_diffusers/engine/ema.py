"""The average of the weights over the latest steps, which is the model that gets saved."""

import torch
from torch import Tensor, nn

from ..tasks.weights import with_weights
from .optimizer import trainable_parameters
from .shards import local
from .stacks import Update


class Ema:
    """A power-function average (Karras et al. 2024, equation 2): it spans the same share of a run of any length.

    With a `decay`, it turns into the usual exponential average once that spans fewer steps.
    `layers` are those of `model`, in a form that can be copied.
    """

    def __init__(self, model: nn.Module, layers: nn.Module, power: float, decay: float | None = None) -> None:
        self.power = power
        self.decay = decay
        self.weights = trainable_parameters(model)
        copies = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.model = with_weights(layers, dict(model.named_parameters()) | copies).eval()  # frozen weights are shared
        self.averages = {name: self.model.get_parameter(name) for name in copies}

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
            local(average).lerp_(local(self.weights[name]), weight)
