"""Measuring in float32, so that figures do not depend on the hardware or on how the model was trained."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """Without autocast, and without the TF32 that CUDA's convolutions use by default."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    products = torch.backends.cuda.matmul
    convolutions_before = convolutions.fp32_precision
    products_before = products.fp32_precision
    convolutions.fp32_precision = "ieee"
    products.fp32_precision = "ieee"
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        convolutions.fp32_precision = convolutions_before
        products.fp32_precision = products_before
