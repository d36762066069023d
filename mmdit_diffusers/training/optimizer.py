"""Muon and AdamW, with clipping and the EMA, on flat buffers.

Weights, gradients and state are each one tensor that the parameters are views of. A step is then a few large
operations, and none of them waits for the device: a non-finite step is skipped by multiplying it by zero.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5  # Jordan et al. 2024
MOMENTUM = 0.9  # the usual 0.95 lags too far behind in runs of a few thousand steps
EMA_POWER = 17  # Karras et al. 2024, equation 2: the average spans about the last twentieth of the run, however long
ALIGNMENT = 16  # elements; fast kernels want aligned weights


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a stack near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Optimizer(torch.optim.Optimizer):
    """Takes over the storage of `model`'s trainable parameters. `averaged` is a copy of it that holds the EMA."""

    def __init__(
        self,
        model: nn.Module,
        muon: bool,
        max_norm: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.95),
        weight_decay: float = 0.0,
        muon_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.max_norm, self.betas, self.weight_decay, self.muon_dtype = max_norm, betas, weight_decay, muon_dtype
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        layers = (layer for layer in model.modules() if muon and isinstance(layer, nn.Linear | nn.Conv2d))
        matrices = {id(layer.weight) for layer in layers}

        def matrix_shape(name: str) -> tuple[int, ...]:
            value = trainable[name]
            return (len(value), value[0].numel()) if id(value) in matrices else ()

        # AdamW's parameters come first; then Muon's, with equal shapes side by side so that each stack is a view.
        self.places: dict[str, tuple[slice, torch.Size]] = {}
        self.stacks: list[tuple[slice, tuple[int, ...]]] = []
        self.adam, end = slice(0, 0), 0
        for shape, names in itertools.groupby(sorted(trainable, key=matrix_shape), matrix_shape):
            start = end = end + -end % ALIGNMENT
            for name in names:
                end += 0 if shape else -end % ALIGNMENT
                self.places[name] = slice(end, end := end + trainable[name].numel()), trainable[name].shape
            if shape:
                self.stacks.append((slice(start, end), (-1, *shape)))
            else:
                self.adam = slice(start, end)

        device = next(iter(trainable.values())).device
        self.weights, self.gradient, self.momentum, self.average = (torch.zeros(end, device=device) for _ in range(4))
        self.variance = torch.zeros(self.adam.stop, device=device)
        self.rate, self.taken, self.failed_in_a_row = (torch.zeros((), device=device) for _ in range(3))
        shared: dict[int, Any] = {id(value): value for value in model.parameters()}  # frozen weights are not copied
        for name, weights in self.views(self.weights):
            trainable[name].data = weights.copy_(trainable[name].detach())
        for name, gradient in self.views(self.gradient):
            trainable[name].grad = gradient
        for name, average in self.views(self.average.copy_(self.weights)):
            shared[id(trainable[name])] = nn.Parameter(average, requires_grad=False)
        self.averaged = copy.deepcopy(model, shared).eval()
        self.weights.grad = self.gradient
        super().__init__([self.weights], {})  # a gradient scaler finds the gradient here

    def views(self, flat: Tensor) -> Iterator[tuple[str, Tensor]]:
        for name, (place, shape) in self.places.items():
            if place.stop <= len(flat):
                yield name, flat[place].view(shape)

    def tensors(self) -> dict[str, Tensor]:
        """The whole state, by parameter name, as views that can be saved or loaded into."""
        flats = {"weights": self.weights, "average": self.average, "momentum": self.momentum, "variance": self.variance}
        state = {f"{kind}/{name}": view for kind, flat in flats.items() for name, view in self.views(flat)}
        return state | {"taken": self.taken, "failed_in_a_row": self.failed_in_a_row}

    @torch.no_grad()
    def step(self, closure: None = None) -> Tensor:  # type: ignore[override]
        """Apply and clear the gradient at the learning rate in `rate`. Returns 1, or 0 if it was not finite."""
        norm = self.gradient.dot(self.gradient).sqrt()
        good = norm.isfinite().float()
        gradient = self.gradient.mul_((self.max_norm / (norm + 1e-6)).clamp(max=1)).nan_to_num_(0, 0, 0)
        self.failed_in_a_row.add_(1).mul_(1 - good)
        rate, taken = self.rate * good, self.taken.add_(good).clamp(min=1)
        if self.weight_decay:
            self.weights.mul_(1 - rate * self.weight_decay)

        first, second = self.betas
        mean = self.momentum[self.adam].lerp_(gradient[self.adam], good * (1 - first))
        variance = self.variance.lerp_(gradient[self.adam].square_(), good * (1 - second))
        spread = torch.div(variance, 1 - second**taken, out=gradient[self.adam]).sqrt_().add_(1e-8)
        self.weights[self.adam].addcdiv_(mean, spread.mul_((1 - first**taken) / -rate))

        matrices = slice(self.adam.stop, None)
        gradient[matrices].lerp_(self.momentum[matrices].lerp_(gradient[matrices], good * (1 - MOMENTUM)), MOMENTUM)
        for place, shape in self.stacks:
            update = orthogonalize(gradient[place].view(shape).to(self.muon_dtype))
            # Scaled to the size of an AdamW update (Liu et al. 2025), so that one rate serves both.
            self.weights[place].view(shape).addcmul_(update, rate, value=-0.2 * max(shape) ** 0.5)

        self.average.lerp_(self.weights, good * -torch.expm1((EMA_POWER + 1) * torch.log1p(-1 / taken)))
        self.gradient.zero_()
        return good
