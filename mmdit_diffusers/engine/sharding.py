"""Sharding a model with torch's FSDP2: among the processes of one machine, and alike on every machine."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ..errors import UserError
from ..hardware import DTYPES
from ..recipe.schema import Recipe
from ..tasks.weights import with_weights
from .runtime import Runtime, is_set

STATE_SHARE = 0.5  # of a device's memory; batches are sized to take the other half


@dataclass(frozen=True)
class Sharding:
    layers: nn.Module  # the model without FSDP and without values, since FSDP's own cannot be copied
    block_names: list[str]  # the parts that are gathered one at a time
    replicas: dist.ProcessGroup | None  # the processes of other machines that hold the same rows
    writers: dist.ProcessGroup | None  # on the first machine, its processes, which alone use the run's folder


def state_bytes(model: nn.Module, recipe: Recipe) -> int:
    """Of the weights, their gradients, the optimizer's state, the average and the guide."""
    moments = 1 if recipe.optimization.muon else 2
    copies = 3 + moments + (1 if recipe.guide else 0)
    return sum(weight.nbytes * (copies if weight.requires_grad else 1) for weight in model.parameters())


def sharding_asked(flag: bool | None) -> bool | None:
    """The flag wins over accelerate's configuration. None leaves it to the size."""
    if flag is None and is_set("ACCELERATE_USE_FSDP"):
        return True
    return flag


def wants_sharding(flag: bool | None, model: nn.Module, recipe: Recipe, runtime: Runtime) -> bool:
    asked = sharding_asked(flag)
    if asked is not None:
        return asked
    memory = runtime.machine().memory
    if runtime.device.type == "cpu":
        memory //= runtime.processes_here
    return runtime.any(runtime.processes_here > 1 and state_bytes(model, recipe) > STATE_SHARE * memory)


@contextlib.contextmanager
def process_group() -> Iterator[None]:
    """FSDP needs one, even for a single process."""
    if dist.is_initialized():
        yield
        return
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def sharded(model: nn.Module, blocks: Sequence[nn.Module], runtime: Runtime) -> Iterator[Sharding]:
    """Shard `model` in place. Its whole weights are freed block by block."""
    if runtime.device.type not in ("cpu", "cuda", "xpu"):
        raise UserError(f"--shard does not work on {runtime.device.type} devices; leave it out.")
    counts = set(runtime.gather(runtime.processes_here))
    if len(counts) > 1:
        raise UserError(
            f"Sharding needs as many processes on each machine, and these have {sorted(counts)}."
            " Start the same number on each, or pass --shard false."
        )
    each = runtime.processes_here
    machines = runtime.processes // each
    blocks = [block for block in blocks if block is not model]
    block_names = [name for name, layer in model.named_modules() if layer in blocks]
    layers = with_weights(model, {name: torch.empty_like(own, device="meta") for name, own in model.named_parameters()})

    sizes = {"machines": machines, "shards": each} if machines > 1 else {"shards": each}
    with process_group(), warnings.catch_warnings():
        # The last block hands its text back as it came, and nothing changes that in place.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        mesh = init_device_mesh(runtime.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        # Autocast would round a block's weights anyway, so they travel in half the bytes.
        rounded = MixedPrecisionPolicy(DTYPES[runtime.precision], torch.float32, cast_forward_inputs=False)
        for block in blocks:
            fully_shard(block, mesh=mesh, mp_policy=rounded if runtime.precision != "no" else MixedPrecisionPolicy())
        fully_shard(model, mesh=mesh)
        first_machine = runtime.host_subgroup(range(each))
        yield Sharding(layers, block_names, mesh.get_group("machines") if machines > 1 else None, first_machine)
