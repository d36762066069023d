"""Everything that changes as a run goes on."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..recipe import schema
from ..tasks.trained import Trained
from ..tasks.weights import with_weights
from .budget import Progress
from .checkpoint import Checkpoint
from .ema import Ema
from .guide import Guide
from .optimizer import Optimizer, trainable_parameters
from .runtime import Runtime
from .scaler import LossScaler
from .sharding import Sharding
from .shards import local


class TrainState:
    """`replicas` are the processes that hold the same values as this one. With `sharding`, `model` is sharded."""

    def __init__(
        self,
        model: nn.Module,
        recipe: schema.Optimization,
        device: torch.device,
        precision: str,
        guide: schema.Guide | None = None,
        replicas: dist.ProcessGroup | None = None,
        sharding: Sharding | None = None,
    ) -> None:
        self.model = model
        self.recipe = recipe
        self.replicas = replicas
        self.sharding = sharding
        self.ema = Ema(model, sharding.layers if sharding else model, recipe.ema_power, recipe.ema_decay)
        self.guide = Guide(self.ema.model, guide) if guide else None
        self.kept: dict[str, Tensor] = {}  # the latest published tensors that did not copy
        self.optimizer = Optimizer(model, recipe, torch.bfloat16 if precision == "bf16" else torch.float32, replicas)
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
        """Shards stay on their device, and whole weights go to the host."""
        self.kept = {}  # first, so that there are never two
        for name, value in self.published_tensors().items():
            self.kept[name] = value.clone() if self.sharding else value.to("cpu", copy=True)

    def trained(self) -> Trained:
        """What users get. In a sharded run, it must be gathered before it can be called."""
        if not self.progress.falls_back:
            return Trained(self.ema.model, self.guide.model if self.guide else None)
        guide = self.as_kept(self.guide.model, "guide/") if self.guide else None
        return Trained(self.as_kept(self.ema.model, "average/"), guide)

    def as_kept(self, model: nn.Module, prefix: str) -> nn.Module:
        weights = {name: own for name, own in model.named_parameters() if prefix + name in self.kept}
        return with_weights(model, {name: self.kept[prefix + name].to(own.device) for name, own in weights.items()})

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
        is_reader = self.sharding.writers is not None if self.sharding else runtime.is_main
        runtime.on_each(lambda: checkpoint.load_into(self.tensors()) if is_reader else None)
        if self.replicas:  # so that machines need no common disk
            for tensor in self.device_tensors().values():
                dist.broadcast(local(tensor), group=self.replicas, group_src=0)
        self.scaler.load_state_dict(self.progress.scaler)
