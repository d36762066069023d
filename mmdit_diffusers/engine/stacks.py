"""Parameters of one shape, updated together. A step is then a few operations for each shape, not for each parameter."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .shards import local, sharded_like


@dataclass(frozen=True)
class Update:
    """What all stacks need to know of a step. Each is a scalar on the device, which the host never reads."""

    gradient_factor: Tensor  # undoes loss scaling, and clips
    is_finite: Tensor  # 1 or 0. A step that is not is skipped, by multiplying it by this
    learning_rate: Tensor  # 0 for a skipped step
    steps_taken: Tensor  # with this one; at least 1
    known: dict[tuple[str, float], Tensor] = field(default_factory=dict)  # most stacks ask for the same few

    def blend(self, memory: float) -> Tensor:
        """The weight of the new value in a running mean."""
        if ("blend", memory) not in self.known:
            self.known["blend", memory] = self.is_finite * (1 - memory)
        return self.known["blend", memory]

    def correction(self, memory: float) -> Tensor:
        """How much of such a mean has come from values so far, and not from the zero that it began as."""
        if ("correction", memory) not in self.known:
            self.known["correction", memory] = 1 - memory**self.steps_taken
        return self.known["correction", memory]


class Stack:
    """The parameters stay ordinary ones, sharded or not. Only the optimizer's state is stored stacked.

    Of sharded parameters, all here sees only this process's rows.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], shape: tuple[int, ...]) -> None:
        self.names = list(parameters)
        self.parameters: list[Tensor] = list(parameters.values())
        self.shape = shape
        first = local(self.parameters[0].detach())
        self.parameter_shapes = [local(parameter.detach()).shape for parameter in self.parameters]
        self.local_shape = (*first.shape[:1], *shape[1:])
        self.momentum = first.new_zeros(len(parameters), *self.local_shape)

    def stacked(self, tensors: Iterable[Tensor]) -> Tensor:
        return torch.stack([shaped(tensor, self.local_shape) for tensor in tensors])

    def unstacked(self, stack: Tensor) -> list[Tensor]:
        """Views, each shaped like its parameter."""
        return [shaped(row, shape) for row, shape in zip(stack.unbind(), self.parameter_shapes, strict=True)]

    def named(self, kind: str, stack: Tensor) -> dict[str, Tensor]:
        views = map(sharded_like, self.unstacked(stack), self.parameters)
        return {f"{kind}/{name}": view for name, view in zip(self.names, views, strict=True)}

    def tensors(self) -> dict[str, Tensor]:
        return self.named("momentum", self.momentum)

    def change(self, gradient: Tensor, update: Update) -> Tensor:
        """Advance the state, and return what to add to the weights. `gradient` may be overwritten."""
        raise NotImplementedError

    def step(self, update: Update) -> None:
        gradient = self.stacked(gradients(self.parameters)).mul_(update.gradient_factor).nan_to_num_(0, 0, 0)
        torch._foreach_add_(list(map(local, self.parameters)), self.unstacked(self.change(gradient, update)))


def shaped(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Only convolutions need it, and for a small model even a view that changes nothing takes time."""
    return tensor if tensor.shape == shape else tensor.reshape(shape)


def gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """This process's rows of them. A parameter that the loss has not reached is given a gradient of zero."""
    found = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        found.append(local(parameter.grad))
    return found
