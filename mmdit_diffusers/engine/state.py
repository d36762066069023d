"""Everything that changes as a run goes on."""

import torch
from torch import Tensor, nn

from ..recipe.schema import Optimization
from .budget import Progress
from .checkpoint import Checkpoint
from .ema import Ema
from .optimizer import Optimizer, trainable_parameters
from .runtime import Runtime
from .scaler import LossScaler


class TrainState:
    def __init__(self, model: nn.Module, recipe: Optimization, device: torch.device, precision: str) -> None:
        self.model = model
        self.ema = Ema(model, recipe.ema_power)
        self.optimizer = Optimizer(model, recipe, torch.bfloat16 if precision == "bf16" else torch.float32)
        self.scaler = LossScaler(device, enabled=precision == "fp16")
        self.progress = Progress()

    def tensors(self) -> dict[str, Tensor]:
        """Views that can be saved or loaded into."""
        weights = {f"weights/{name}": weight.detach() for name, weight in trainable_parameters(self.model).items()}
        return weights | self.ema.tensors() | self.optimizer.tensors()

    def changed_by_update(self) -> list[Tensor]:
        return [*self.tensors().values(), self.scaler.scale, self.scaler.finite_steps]

    def apply_gradients(self) -> Tensor:
        """Returns 1, or 0 if they were not finite and so changed nothing."""
        update = self.optimizer.step(self.scaler.scale)
        self.ema.update(update)
        self.scaler.update(update.is_finite)
        return update.is_finite

    def restore(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        runtime.on_main(lambda: checkpoint.load_into(self.tensors()))
        runtime.broadcast(self.tensors().values())
        self.progress = checkpoint.progress
        self.scaler.load_state_dict(self.progress.scaler)
