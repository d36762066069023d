"""What this machine is good at."""

import ctypes
import math
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import psutil
import torch
from diffusers import ModelMixin

from .errors import UserError

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Training FLOP/s of one multiprocessor, by the first number of the compute capability: well under the data sheets'.
MULTIPROCESSOR_FLOPS = {7: 2e11, 8: 5e11, 9: 1.2e12, 10: 2e12, 12: 5e11}
OLDER_MULTIPROCESSOR_FLOPS = 1e11
NEWER_MULTIPROCESSOR_FLOPS = 8e11  # it may be a desktop's or a data centre's


@dataclass(frozen=True)
class Machine:
    """Rough figures for sizing a run. They are assumed, not measured."""

    device_type: str
    devices: int
    precision: str
    memory: int  # bytes, of one device
    flops: float  # a second, of one device in training
    kernel_seconds: float  # that even the shortest operation takes
    link_bytes_per_second: float  # between devices

    @classmethod
    def of(cls, device: torch.device, devices: int, precision: str) -> "Machine":
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            flops = card.multi_processor_count * multiprocessor_flops(card.major)
            if precision == "no":
                flops /= 4
            return cls("cuda", devices, precision, card.total_memory, flops, 4e-6, link_bytes_per_second=2e10)
        memory = psutil.virtual_memory().total
        if device.type == "cpu":
            core_flops = 7e10 if precision == "bf16" else 3.5e10
            flops = torch.get_num_threads() ** 0.8 * core_flops
            return cls("cpu", devices, precision, memory, flops, 0.0, link_bytes_per_second=math.inf)
        # A Mac's GPU shares the memory with everything else, and has no graphs to hide its launches.
        return cls(device.type, devices, precision, memory // 2, 1e12, 3e-5, link_bytes_per_second=2e10)


def multiprocessor_flops(major: int) -> float:
    if major < min(MULTIPROCESSOR_FLOPS):
        return OLDER_MULTIPROCESSOR_FLOPS
    return MULTIPROCESSOR_FLOPS.get(major, NEWER_MULTIPROCESSOR_FLOPS)


def choose_precision(device: torch.device, asked: str | None = None) -> str:
    if asked == "fp16" and device.type == "cpu":
        raise UserError("--mixed_precision fp16 needs a GPU; on a CPU use bf16 or no.")
    if asked:
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16"
    return "no"


def autocast(device: torch.device, precision: str, cache_weights: bool = True) -> AbstractContextManager[object]:
    if precision == "no":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision], cache_enabled=cache_weights)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{torch.get_num_threads()} CPU threads"
    return device.type


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's allocator has an error class for it."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc", "ALLOC_FAILED")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def efficient_batch(model: ModelMixin, size: Sequence[int], device: torch.device) -> int:
    """Images for one model call. A CPU is fastest while the activations fit its cache; a GPU wants far more at once."""
    values_an_image = math.prod(size) / model.config.patch_size**2 * model.output.in_features
    values = 2**18 if device.type == "cpu" else 2**23
    return int(min(256, max(1, values / values_an_image)))


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel, only to fault them in again."""
    tune_allocator(returned_from=32 << 20, most_kept=512 << 20)


def return_freed_memory() -> None:
    """For sharding on a CPU. Gathered weights come and go between lasting shards, and leave glibc's heap in holes."""
    tune_allocator(returned_from=128 << 10, most_kept=16 << 20)


def tune_allocator(returned_from: int, most_kept: int) -> None:
    """In bytes. It cannot be undone, so it is for the command line alone."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold = -1
        mmap_threshold = -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, returned_from)
        libc.mallopt(trim_threshold, most_kept)
