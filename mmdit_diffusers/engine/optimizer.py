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

from ..recipe.schema import Optimization

NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5  # Jordan et al. 2024
MOMENTUM = 0.9  # the usual 0.95 lags too far behind in runs of a few thousand steps
EMA_POWER = 17  # Karras et al. 2024, equation 2: the average spans about the last twentieth of the run, however long
WHITEN_MEMORY = 0.9  # from one refresh to the next
WHITEN_DAMPING = 0.3  # of the mean eigenvalue, which bounds how far a rare direction is magnified
WHITEN_ONSET = 200  # steps; before then the strongest directions are what there is to learn, so the damping is high
WHITEN_MOST_INPUTS = 1024  # the state grows with their square, and a refresh with their cube
SMALL_PRODUCT = 10**6  # multiplications; below this, setting up a CPU's bf16 kernel takes longer than float32 does
ALIGNMENT = 16  # elements; fast kernels want aligned weights


def orthogonalize(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix in a stack near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    if x.is_cpu and x.numel() * x.shape[1] < SMALL_PRODUCT:
        x = x.float()
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class Whitener:
    """Evens out the directions of a stack's inputs, which in images are so alike that a few would take every update.

    Orthogonalising balances only the directions that an update already has. The inputs' covariance is read from the
    momentum's own, as in Shampoo (Gupta et al. 2018), so it needs no hooks and is the same in every process.
    """

    def __init__(self, momentum: Tensor, dtype: torch.dtype) -> None:
        count, _, inputs = momentum.shape
        self.momentum, self.covariance = momentum, momentum.new_zeros(count, inputs, inputs)
        self.inverse = torch.eye(inputs, dtype=dtype, device=momentum.device).repeat(count, 1, 1)

    def observe(self) -> None:
        size = torch.linalg.vector_norm(self.momentum, dim=(1, 2), keepdim=True)
        unit = self.momentum / (size + 1e-20)
        self.covariance.baddbmm_(unit.mT, unit, beta=WHITEN_MEMORY)

    def invert(self, damping: float) -> None:
        mean = self.covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
        damped = self.covariance / (mean + 1e-20)
        damped.diagonal(0, 1, 2).add_(damping)
        # Unlike `cholesky_inverse`, these two do not wait for a GPU to report on errors, which the damping rules out.
        identity = torch.eye(damped.shape[1], device=damped.device)
        root = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(damped).L, identity, upper=False)
        self.inverse.copy_(root.mT @ root)


class Optimizer(torch.optim.Optimizer):
    """Takes over the storage of `model`'s trainable parameters. `averaged` is a copy of it that holds the EMA."""

    def __init__(self, model: nn.Module, recipe: Optimization, muon_dtype: torch.dtype = torch.float32) -> None:
        muon, whiten = recipe.muon, recipe.muon and recipe.muon.whitening
        self.max_norm, self.betas = recipe.max_grad_norm, (recipe.adamw.beta1, recipe.adamw.beta2)
        self.weight_decay, self.muon_dtype = (muon or recipe.adamw).weight_decay, muon_dtype
        trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
        layers = (layer for layer in model.modules() if muon and isinstance(layer, nn.Linear | nn.Conv2d))
        matrices = {id(layer.weight) for layer in layers if getattr(layer, "groups", 1) == 1}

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

        # An adapter's label table also holds the base's rows, which must stay as they are.
        self.decayed = slice(self.adam.stop if getattr(model, "peft_config", None) else 0, None)
        device = next(iter(trainable.values())).device
        self.weights, self.gradient, self.momentum, self.average = (torch.zeros(end, device=device) for _ in range(4))
        self.variance = torch.zeros(self.adam.stop, device=device)
        self.rate, self.taken, self.failed_in_a_row = (torch.zeros((), device=device) for _ in range(3))
        self.whiteners = {
            shape: Whitener(self.momentum[place].view(shape), muon_dtype)
            for place, shape in self.stacks
            if whiten and shape[2] <= WHITEN_MOST_INPUTS
        }
        self.inverted = False  # the inverses are not saved, but worked out again from what is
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
        state |= {f"covariance/{rows}x{inputs}": each.covariance for (_, rows, inputs), each in self.whiteners.items()}
        return state | {"taken": self.taken, "failed_in_a_row": self.failed_in_a_row}

    def refresh(self, step: int) -> None:
        """Call before each step, and outside a CUDA graph: it has work only now and then."""
        since = step % (10 if step < 600 else 30)  # the inputs change ever more slowly
        damping = WHITEN_DAMPING * (1 + (WHITEN_ONSET / (step - since + 1)) ** 3)
        for whitener in self.whiteners.values() if not (since and self.inverted) else []:
            if not since:
                whitener.observe()
            whitener.invert(damping)
        self.inverted = True

    @torch.no_grad()
    def step(self, closure: None = None) -> Tensor:  # type: ignore[override]
        """Apply and clear the gradient at the learning rate in `rate`. Returns 1, or 0 if it was not finite."""
        norm = self.gradient.dot(self.gradient).sqrt()
        good = norm.isfinite().float()
        gradient = self.gradient.mul_((self.max_norm / (norm + 1e-6)).clamp(max=1)).nan_to_num_(0, 0, 0)
        self.failed_in_a_row.add_(1).mul_(1 - good)
        rate, taken = self.rate * good, self.taken.add_(good).clamp(min=1)
        if self.weight_decay:
            self.weights[self.decayed].mul_(1 - rate * self.weight_decay)

        first, second = self.betas
        mean = self.momentum[self.adam].lerp_(gradient[self.adam], good * (1 - first))
        variance = self.variance.lerp_(gradient[self.adam].square_(), good * (1 - second))
        spread = torch.div(variance, 1 - second**taken, out=gradient[self.adam]).sqrt_().add_(1e-8)
        self.weights[self.adam].addcdiv_(mean, spread.mul_((1 - first**taken) / -rate))

        matrices = slice(self.adam.stop, None)
        gradient[matrices].lerp_(self.momentum[matrices].lerp_(gradient[matrices], good * (1 - MOMENTUM)), MOMENTUM)
        for place, shape in self.stacks:
            update = gradient[place].view(shape).to(self.muon_dtype)
            update = orthogonalize(update @ self.whiteners[shape].inverse if shape in self.whiteners else update)
            # Scaled to the size of an AdamW update (Liu et al. 2025), so that one rate serves both.
            self.weights[place].view(shape).addcmul_(update, rate, value=-0.2 * max(shape) ** 0.5)

        self.average.lerp_(self.weights, good * -torch.expm1((EMA_POWER + 1) * torch.log1p(-1 / taken)))
        self.gradient.zero_()
        return good
