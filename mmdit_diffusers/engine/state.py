"""Everything that changes as a run goes on."""

import copy

import torch
from torch import Tensor, nn

from ..recipe import schema
from ..tasks.trained import Trained
from .budget import Progress
from .checkpoint import Checkpoint
from .ema import Ema
from .guide import Guide
from .optimizer import Optimizer, trainable_parameters
from .runtime import Runtime
from .scaler import LossScaler


class TrainState:
    def __init__(
        self,
        model: nn.Module,
        recipe: schema.Optimization,
        device: torch.device,
        precision: str,
        guide: schema.Guide | None = None,
    ) -> None:
        self.model = model
        self.ema = Ema(model, recipe.ema_power, recipe.ema_decay)
        self.guide = Guide(self.ema.model, guide) if guide else None
        self.kept: dict[str, Tensor] = {}  # the latest published tensors that did not copy, on the host
        self.optimizer = Optimizer(model, recipe, torch.bfloat16 if precision == "bf16" else torch.float32)
        self.scaler = LossScaler(device, enabled=precision == "fp16")
        self.progress = Progress()

    def published_tensors(self) -> dict[str, Tensor]:
        return self.ema.tensors() | (self.guide.tensors() if self.guide else {})

    def device_tensors(self) -> dict[str, Tensor]:
        weights = {f"weights/{name}": weight.detach() for name, weight in trainable_parameters(self.model).items()}
        return weights | self.published_tensors() | self.optimizer.tensors()

    def tensors(self) -> dict[str, Tensor]:
        """Views that can be saved or loaded into."""
        return self.device_tensors() | {f"kept/{name}": value for name, value in self.kept.items()}

    def changed_by_update(self) -> list[Tensor]:
        return [*self.device_tensors().values(), self.scaler.scale, self.scaler.finite_steps]

    def keep(self) -> None:
        self.kept = {name: value.to("cpu", copy=True) for name, value in self.published_tensors().items()}

    def trained(self) -> Trained:
        """What users get."""
        latest = Trained(self.ema.model, self.guide.model if self.guide else None)
        if not self.progress.falls_back:
            return latest
        earlier = copy.deepcopy(latest)
        for name, value in self.kept.items():
            kind, _, parameter = name.partition("/")
            model = earlier.guide if kind == "guide" and earlier.guide else earlier.model
            model.get_parameter(parameter).detach().copy_(value)
        return earlier

    def apply_gradients(self) -> Tensor:
        """Returns 1, or 0 if they were not finite and so changed nothing."""
        update = self.optimizer.step(self.scaler.scale)
        self.ema.update(update)
        self.scaler.update(update.is_finite)
        return update.is_finite

    def restore(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        self.progress = checkpoint.progress
        if self.progress.kept_step:
            self.keep()  # which makes room for them
        runtime.on_main(lambda: checkpoint.load_into(self.tensors()))
        runtime.broadcast(self.device_tensors().values())
        self.scaler.load_state_dict(self.progress.scaler)
