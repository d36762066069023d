"""A model's layers around other weights."""

import copy
from collections.abc import Mapping
from typing import TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def with_weights(model: Model, weights: Mapping[str, Tensor]) -> Model:
    """A copy of the layers that uses `weights`, by name, and shares the rest. No weight is copied."""

    def replacement(name: str, own: nn.Parameter) -> nn.Parameter:
        weight = weights.get(name, own)
        return weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)

    return copy.deepcopy(model, memo={id(own): replacement(name, own) for name, own in model.named_parameters()})
