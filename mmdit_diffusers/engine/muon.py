"""Muon (Jordan et al. 2024): momentum whose matrices are orthogonalised, here after whitening their inputs."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from ..recipe.schema import Muon, Whitening
from .stacks import Stack, Update

SMALL_PRODUCT = 10**6  # multiplications; below this, setting up a CPU's bf16 kernel takes longer than float32 does


def gathered(tensor: Tensor) -> Tensor:
    """Orthogonalising needs whole matrices."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(whole: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor):
        return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
    return whole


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

    def refresh(self, momentum: Tensor, step: int) -> None:
        recipe = self.recipe
        interval = recipe.early_interval if step < recipe.late_from_step else recipe.late_interval
        latest_refresh = step - step % interval
        if step == latest_refresh:
            self.observe(gathered(momentum))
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
    """`shape` is (outputs, inputs); a convolution's kernel counts among its inputs."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], shape: tuple[int, ...], recipe: Muon, dtype: torch.dtype
    ) -> None:
        super().__init__(parameters, shape)
        self.recipe = recipe
        self.dtype = dtype
        self.whitener = None
        if recipe.whitening and shape[1] <= recipe.whitening.most_inputs:
            self.whitener = Whitener(len(parameters), shape[1], recipe.whitening, self.momentum.device, dtype)

    def tensors(self) -> dict[str, Tensor]:
        if self.whitener is None:
            return super().tensors()
        outputs, inputs = self.shape
        return super().tensors() | {f"covariance/{outputs}x{inputs}": self.whitener.covariance}

    def refresh(self, step: int) -> None:
        if self.whitener:
            self.whitener.refresh(self.momentum, step)

    def change(self, gradient: Tensor, update: Update) -> Tensor:
        recipe = self.recipe
        self.momentum.lerp_(gradient, update.blend(recipe.momentum))
        nesterov = gradient.lerp_(self.momentum, recipe.momentum)
        direction = gathered(nesterov.to(self.dtype))
        if self.whitener:
            direction = torch.bmm(direction, self.whitener.inverse)
        direction = sharded_like(orthogonalize(direction, recipe), gradient)
        # An orthogonal matrix's entries have an RMS of 1 / sqrt(its longer side).
        step_size = update.learning_rate * (-recipe.update_rms * max(self.shape) ** 0.5)
        return gradient.copy_(direction).mul_(step_size)
