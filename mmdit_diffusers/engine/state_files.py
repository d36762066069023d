"""The training state's tensors on disk: safetensors, whole or in shards, which any number of processes can read."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed import ProcessGroup

WHOLE = "training_state.safetensors"
SHARDS = "training_state"  # a folder
FILE_BYTES = 2**27  # about, since the writer holds a file in memory, twice


def write_whole(tensors: Mapping[str, Tensor], checkpoint: Path) -> None:
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, checkpoint / WHOLE)


def write_shards(tensors: Mapping[str, Tensor], folder: Path, writers: ProcessGroup) -> None:
    """Each of `writers` calls this, and writes its own rows."""
    file_numbers = {}
    size = 0
    for name, tensor in tensors.items():
        file_numbers[name] = 1 + size // FILE_BYTES
        size += tensor.nbytes // writers.size()
    writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
    try:
        dcp.save(dict(tensors), storage_writer=writer, process_group=writers)
    except dcp.CheckpointException as failure:
        raise first_cause(failure) from None


def read_into(tensors: Mapping[str, Tensor], checkpoint: Path) -> None:
    """A process reads only the rows that it holds, and waits for no other."""
    folder = checkpoint / SHARDS if (checkpoint / SHARDS).is_dir() else checkpoint
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that `no_dist` was given
            dcp.load(dict(tensors), storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    except dcp.CheckpointException as failure:
        raise first_cause(failure) from None


def first_cause(failure: dcp.CheckpointException) -> BaseException:
    """torch wraps every process's error in one that is no `Exception`."""
    error, _ = next(iter(failure.failures.values()))
    return error
