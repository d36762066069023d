"""AdamW (Loshchilov and Hutter 2019)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..recipe.schema import AdamW
from .stacks import Stack, Update


class AdamWStack(Stack):
    def __init__(self, parameters: Mapping[str, nn.Parameter], shape: tuple[int, ...], recipe: AdamW) -> None:
        super().__init__(parameters, shape)
        self.recipe = recipe
        self.variance = torch.zeros_like(self.momentum)

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | self.named("variance", self.variance)

    def change(self, gradient: Tensor, update: Update) -> Tensor:
        recipe = self.recipe
        self.momentum.lerp_(gradient, update.blend(recipe.beta1))
        self.variance.lerp_(gradient.square_(), update.blend(recipe.beta2))
        spread = torch.div(self.variance, update.correction(recipe.beta2), out=gradient).sqrt_().add_(recipe.eps)
        step_size = -update.learning_rate / update.correction(recipe.beta1)
        return torch.div(self.momentum, spread, out=gradient).mul_(step_size)
