"""Muon (Jordan et al. 2024): momentum whose matrices are orthogonalised, here after whitening their inputs."""

import functools
import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..recipe.schema import Muon, Whitening
from .exchange import Work, among_replicas, among_shards
from .shards import shard_group, whole
from .stacks import Stack, Update

SMALL_PRODUCT = 10**6  # multiplications; below this, setting up a CPU's bf16 kernel takes longer than float32 does
# Multiplications in one of a stack's products, from which sharing it out saves more time than the message takes.
WORTH_SHARING = {"cpu": 10**7, "gpu": 2 * 10**9}
ROUND_VALUES = 2**23  # that a process works on at once, which bounds the memory that sharing takes


def orthogonalize(matrices: Tensor, recipe: Muon) -> Tensor:
    """Bring the singular values of each matrix in (count, rows, columns) near 1, by a Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    if x.is_cpu and x.numel() * x.shape[1] < SMALL_PRODUCT:
        x = x.float()
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-12)
    a, b, c = recipe.newton_schulz_coefficients
    for _ in range(recipe.newton_schulz_steps):
        gram = torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x


class Whitener:
    """Evens out the directions of a stack's inputs, which in images are so alike that a few would take every update.

    Orthogonalising balances only the directions that an update already has. The inputs' covariance is read from the
    momentum's own, as in Shampoo (Gupta et al. 2018), so it needs no hooks and is the same in every process.
    """

    def __init__(self, count: int, inputs: int, recipe: Whitening, device: torch.device, dtype: torch.dtype) -> None:
        self.recipe = recipe
        self.covariance = torch.zeros(count, inputs, inputs, device=device)
        self.inverse = torch.eye(inputs, dtype=dtype, device=device).repeat(count, 1, 1)
        self.is_inverted = False  # the inverse is not saved, but worked out again from the covariance

    def refresh(self, momentum: Callable[[], Tensor], step: int) -> None:
        recipe = self.recipe
        interval = recipe.early_interval if step < recipe.late_from_step else recipe.late_interval
        latest_refresh = step - step % interval
        if step == latest_refresh:
            self.observe(momentum())
        if step == latest_refresh or not self.is_inverted:
            self.invert(recipe.damping * (1 + (recipe.onset_steps / (latest_refresh + 1)) ** 3))

    def observe(self, momentum: Tensor) -> None:
        size = torch.linalg.vector_norm(momentum, dim=(1, 2), keepdim=True)
        unit = momentum / (size + 1e-20)
        self.covariance.baddbmm_(unit.mT, unit, beta=self.recipe.memory)

    def invert(self, damping: float) -> None:
        mean_eigenvalue = self.covariance.diagonal(0, 1, 2).mean(1)[:, None, None]
        damped = self.covariance / (mean_eigenvalue + 1e-20)
        damped.diagonal(0, 1, 2).add_(damping)
        # Unlike `cholesky_inverse`, these two do not wait for a GPU to report on errors, which the damping rules out.
        identity = torch.eye(damped.shape[1], device=damped.device)
        root = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(damped).L, identity, upper=False)
        self.inverse.copy_(root.mT @ root)
        self.is_inverted = True


class MuonStack(Stack):
    """`shape` is (outputs, inputs); a convolution's kernel counts among its inputs.

    `replicas` are the processes that hold the same values as this one.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        shape: tuple[int, ...],
        recipe: Muon,
        dtype: torch.dtype,
        replicas: ProcessGroup | None,
    ) -> None:
        super().__init__(parameters, shape)
        self.recipe = recipe
        self.dtype = dtype
        self.whitener = None
        if recipe.whitening and shape[1] <= recipe.whitening.most_inputs:
            self.whitener = Whitener(len(parameters), shape[1], recipe.whitening, self.momentum.device, dtype)

        self.orthogonalize: Work = functools.partial(orthogonalize, recipe=recipe)
        self.processes = 1  # that share the work
        self.shards = shard_group(self.parameters[0])
        if self.shards:
            self.orthogonalize = among_shards(self.orthogonalize, shape[0], self.shards)
            self.processes *= self.shards.size()
        multiplications = len(parameters) * math.prod(shape) * min(shape)
        is_worth_it = multiplications >= WORTH_SHARING["cpu" if self.momentum.is_cpu else "gpu"]
        if replicas and is_worth_it and len(parameters) > self.processes:
            self.orthogonalize = among_replicas(self.orthogonalize, replicas)
            self.processes *= replicas.size()

    def tensors(self) -> dict[str, Tensor]:
        if self.whitener is None:
            return super().tensors()
        outputs, inputs = self.shape
        return super().tensors() | {f"covariance/{outputs}x{inputs}": self.whitener.covariance}

    def refresh(self, step: int) -> None:
        if self.whitener:
            self.whitener.refresh(self.whole_momentum, step)

    def whole_momentum(self) -> Tensor:
        if not self.shards:
            return self.momentum
        return torch.stack([whole(matrix).flatten(1) for matrix in self.named("momentum", self.momentum).values()])

    def change(self, gradient: Tensor, update: Update) -> Tensor:
        recipe = self.recipe
        self.momentum.lerp_(gradient, update.blend(recipe.momentum))
        nesterov = gradient.lerp_(self.momentum, recipe.momentum)
        direction = nesterov.to(self.dtype)
        if self.whitener:
            direction = torch.bmm(direction, self.whitener.inverse)
        if self.processes == 1:
            gradient.copy_(self.orthogonalize(direction))
        else:
            at_once = self.processes * max(1, ROUND_VALUES // math.prod(self.shape))
            for result, matrices in zip(gradient.split(at_once), direction.split(at_once), strict=True):
                result.copy_(self.orthogonalize(matrices))
        # An orthogonal matrix's entries have an RMS of 1 / sqrt(its longer side).
        step_size = update.learning_rate * (-recipe.update_rms * max(self.shape) ** 0.5)
        return gradient.mul_(step_size)
