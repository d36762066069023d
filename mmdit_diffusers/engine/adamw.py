"""AdamW (Loshchilov and Hutter 2019)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..recipe.schema import AdamW
from .stacks import Stack, Update


class AdamWStack(Stack):
    def __init__(self, parameters: Mapping[str, nn.Parameter], shape: tuple[int, ...], recipe: AdamW) -> None:
        super().__init__(parameters, shape, recipe.weight_decay)
        self.recipe = recipe
        self.variance = torch.zeros_like(self.momentum)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.named("variance", self.variance)

    def change(self, gradient: Tensor, update: Update) -> Tensor:
        recipe = self.recipe
        self.momentum.lerp_(gradient, update.is_finite * (1 - recipe.beta1))
        self.variance.lerp_(gradient.square_(), update.is_finite * (1 - recipe.beta2))
        momentum_correction = 1 - recipe.beta1**update.steps_taken
        variance_correction = 1 - recipe.beta2**update.steps_taken
        spread = torch.div(self.variance, variance_correction, out=gradient).sqrt_().add_(recipe.eps)
        return torch.div(self.momentum, spread, out=gradient).mul_(-update.learning_rate / momentum_correction)
