"""Muon for the matrices and AdamW for the rest, with clipping. Nothing in a step waits for the device."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..recipe.schema import Optimization
from .adamw import AdamWStack
from .muon import MuonStack
from .shards import local, shard_group
from .stacks import Stack, Update, gradients

Groups = dict[tuple[int, ...], dict[str, nn.Parameter]]  # by shape, then by name


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def matrix_names(model: nn.Module) -> set[str]:
    """The weights that mix all their inputs: not embeddings, norms or depthwise convolutions."""
    return {
        f"{name}.weight".removeprefix(".")
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    }


class Optimizer:
    """`replicas` are the processes that hold the same values as this one. They share Muon's work."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Optimization,
        muon_dtype: torch.dtype = torch.float32,
        replicas: dist.ProcessGroup | None = None,
    ) -> None:
        self.max_grad_norm = recipe.max_grad_norm
        trainable = trainable_parameters(model)
        self.parameters = list(trainable.values())
        self.shards = shard_group(self.parameters[0])

        for_muon = matrix_names(model) if recipe.muon else set()
        matrices: Groups = defaultdict(dict)
        others: Groups = defaultdict(dict)
        for name, parameter in trainable.items():
            if name in for_muon:
                matrices[len(parameter), parameter.shape[1:].numel()][name] = parameter
            else:
                others[tuple(parameter.shape)][name] = parameter
        self.muon_stacks = []
        if recipe.muon:
            self.muon_stacks = [
                MuonStack(group, shape, recipe.muon, muon_dtype, replicas) for shape, group in matrices.items()
            ]
        adamw_stacks = [AdamWStack(group, shape, recipe.adamw) for shape, group in others.items()]
        self.stacks: list[Stack] = [*adamw_stacks, *self.muon_stacks]

        self.by_weight_decay: dict[float, list[Tensor]] = defaultdict(list)
        for name, parameter in trainable.items():
            rule = recipe.muon if recipe.muon and name in for_muon else recipe.adamw
            if rule.weight_decay:
                self.by_weight_decay[rule.weight_decay].append(parameter)

        device = self.parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        self.steps_taken = torch.zeros((), device=device)
        self.failures_in_a_row = torch.zeros((), device=device)

    @property
    def needs_other_processes(self) -> bool:
        return any(stack.processes > 1 for stack in self.muon_stacks)

    def tensors(self) -> dict[str, Tensor]:
        """Its whole state, under the names that checkpoints use, as views that can be saved or loaded into."""
        state = {"taken": self.steps_taken, "failed_in_a_row": self.failures_in_a_row}
        for stack in self.stacks:
            state |= stack.tensors()
        return state

    def gradients(self) -> list[Tensor]:
        return gradients(self.parameters)

    def zero_gradients(self) -> None:
        """In place, where a CUDA graph will look for them."""
        torch._foreach_zero_(self.gradients())

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def prepare(self, step: int, learning_rate: float) -> None:
        """The part of a step that differs from one to the next, and so stays outside a CUDA graph."""
        self.learning_rate.fill_(learning_rate)
        for stack in self.muon_stacks:
            stack.refresh(step)

    def gradient_norm(self) -> Tensor:
        norm = nn.utils.get_total_norm(self.gradients())
        if self.shards:
            dist.all_reduce(norm.square_(), group=self.shards)
            norm.sqrt_()
        return norm

    @torch.no_grad()
    def step(self, loss_scale: Tensor | float = 1.0) -> Update:
        """Apply the gradients, which are those of the loss times `loss_scale`, unless they are not finite."""
        norm = self.gradient_norm() / loss_scale
        is_finite = norm.isfinite().float()
        self.failures_in_a_row.add_(1).mul_(1 - is_finite)
        update = Update(
            gradient_factor=(self.max_grad_norm / (norm + 1e-6)).clamp(max=1) / loss_scale,
            is_finite=is_finite,
            learning_rate=self.learning_rate * is_finite,
            steps_taken=self.steps_taken.add_(is_finite).clamp(min=1),
        )
        for weight_decay, parameters in self.by_weight_decay.items():
            torch._foreach_mul_(list(map(local, parameters)), 1 - update.learning_rate * weight_decay)
        for stack in self.stacks:
            stack.step(update)
        return update
