"""The weaker model that sampling steers away from: the run's own average, as it was early on (Karras et al. 2024)."""

import torch
from torch import Tensor, nn

from ..recipe import schema
from ..tasks.weights import with_weights
from .shards import local


class Guide:
    """It follows the average and then stays behind, so even the earliest checkpoint has one."""

    def __init__(self, average: nn.Module, recipe: schema.Guide) -> None:
        self.recipe = recipe
        self.average = average
        self.model = with_weights(average, {name: own.detach().clone() for name, own in average.named_parameters()})

    def tensors(self) -> dict[str, Tensor]:
        return {f"guide/{name}": weight.detach() for name, weight in self.model.named_parameters()}

    @torch.no_grad()
    def update(self, step: int, budget_share: float) -> None:
        recipe = self.recipe
        is_too_weak = step <= recipe.least_steps and budget_share <= recipe.most_share
        if budget_share <= recipe.share or is_too_weak:
            torch._foreach_copy_(list(map(local, self.model.parameters())), list(map(local, self.average.parameters())))
