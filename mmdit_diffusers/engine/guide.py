"""The weaker model that sampling steers away from: the run's own average, as it was early on (Karras et al. 2024)."""

import copy

import torch
from torch import Tensor, nn

from ..recipe import schema


class Guide:
    """It follows the average and then stays behind, so even the earliest checkpoint has one."""

    def __init__(self, average: nn.Module, recipe: schema.Guide) -> None:
        self.recipe = recipe
        self.average = average
        self.model = copy.deepcopy(average)

    def tensors(self) -> dict[str, Tensor]:
        return {f"guide/{name}": weight.detach() for name, weight in self.model.named_parameters()}

    @torch.no_grad()
    def update(self, step: int, budget_share: float) -> None:
        recipe = self.recipe
        is_too_weak = step <= recipe.least_steps and budget_share <= recipe.most_share
        if budget_share <= recipe.share or is_too_weak:
            torch._foreach_copy_(list(self.model.parameters()), list(self.average.parameters()))
