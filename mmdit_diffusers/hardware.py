"""What this machine is good at."""

import ctypes
import math
import platform
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import psutil
import torch

from .errors import UserError

DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(device: torch.device, asked: str | None = None) -> str:
    if asked == "fp16" and device.type == "cpu":
        raise UserError("--mixed_precision fp16 needs a GPU; on a CPU use bf16 or no.")
    if asked:
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "no"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    enabled = precision != "no"
    return torch.autocast(device.type, DTYPES[precision] if enabled else None, enabled=enabled)


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.get_num_threads()} CPU threads" if device.type == "cpu" else device.type


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def nominal_flops(device: torch.device, precision: str) -> float:
    """A rough training rate in FLOP/s, for sizing a model. A timing would pick another model on every run."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return card.multi_processor_count * {9: 1.2e12, 10: 2e12, 8: 5e11}.get(card.major, 2e11)
    if device.type == "cpu":
        return torch.get_num_threads() ** 0.8 * (7e10 if precision == "bf16" else 3.5e10)
    return 1e12


def efficient_batch(model: Any, size: Sequence[int], device: torch.device) -> int:
    """Images for one model call. A CPU is fastest while the activations fit its cache; a GPU wants far more at once."""
    values = math.prod(size) / model.config.patch_size**2 * model.output.in_features
    return int(min(256, max(1, (2**18 if device.type == "cpu" else 2**23) / values)))


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel, only to fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 512 << 20)
