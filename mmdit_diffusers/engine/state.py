"""Everything that changes as a run goes on."""

import torch
from torch import Tensor, nn

from ..recipe.schema import Optimization
from .budget import Progress
from .checkpoint import Checkpoint
from .optimizer import Optimizer
from .runtime import Runtime


class TrainState:
    def __init__(self, model: nn.Module, recipe: Optimization, runtime: Runtime) -> None:
        self.model = model
        self.optimizer = Optimizer(model, recipe, torch.bfloat16 if runtime.precision == "bf16" else torch.float32)
        self.averaged_model = self.optimizer.averaged
        self.scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")
        self.progress = Progress()

    def tensors(self) -> dict[str, Tensor]:
        self.progress.scaler = self.scaler.state_dict()
        return self.optimizer.tensors()

    def restore(self, checkpoint: Checkpoint, runtime: Runtime) -> None:
        runtime.on_main(lambda: checkpoint.load_into(self.tensors()))
        runtime.broadcast(self.tensors().values())
        self.progress = checkpoint.progress
        if self.progress.scaler:
            self.scaler.load_state_dict(self.progress.scaler)
