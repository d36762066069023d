"""Sharing out work on a stack of matrices, (count, rows, columns), so that no two processes do the same.

The work must treat each matrix by itself, and be indifferent to added rows and matrices of zeros.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

Work = Callable[[Tensor], Tensor]


def among_replicas(work: Work, group: dist.ProcessGroup) -> Work:
    """For processes that all hold the same values. Each works on some matrices, and all get every result."""
    size = group.size()

    def shared(matrices: Tensor) -> Tensor:
        count = len(matrices)
        parts = F.pad(matrices, (0, 0, 0, 0, 0, -count % size)).chunk(size)
        own = work(parts[group.rank()]).contiguous()
        results = [torch.empty_like(own) for _ in range(size)]
        dist.all_gather(results, own, group)
        return torch.cat(results)[:count]

    return shared


def among_shards(work: Work, rows: int, group: dist.ProcessGroup) -> Work:
    """For processes that each hold some of the `rows` of all matrices. They trade those for all rows of some."""
    size = group.size()
    most_rows = math.ceil(rows / size)

    def swap(parts: Tensor) -> Tensor:
        """(processes, ...): one part goes to each, and one comes from each."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        dist.all_to_all_single(received, parts, group=group)
        return received

    def shared(matrices: Tensor) -> Tensor:
        count, own_rows, _ = matrices.shape
        padded = F.pad(matrices, (0, 0, 0, most_rows - own_rows, 0, -count % size))
        pieces = swap(padded.unflatten(0, (size, -1)))  # (processes, own matrices, most rows, columns)
        results = work(pieces.transpose(0, 1).flatten(1, 2))  # (own matrices, all rows, columns)
        pieces = swap(results.unflatten(1, (size, most_rows)).transpose(0, 1))
        return pieces.flatten(0, 1)[:count, :own_rows]

    return shared
