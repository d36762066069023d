"""Tensors that may be sharded. Each process of a machine then holds some of the rows, or none."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor


def local(tensor: Tensor) -> Tensor:
    """This process's rows, in their own memory. Operations on those are far cheaper to dispatch than on a DTensor."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All processes must call this together."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(rows: Tensor, like: Tensor) -> Tensor:
    """The inverse of `local`."""
    if not isinstance(like, DTensor):
        return rows
    return DTensor.from_local(rows, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def shard_group(tensor: Tensor) -> ProcessGroup | None:
    """The processes that hold the other rows."""
    if not isinstance(tensor, DTensor):
        return None
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)
