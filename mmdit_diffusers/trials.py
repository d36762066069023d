"""A fast path is used only once it has given the plain path's result, on this machine."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Of a tensor's norm. In float32, a GPU's convolutions still round to ten bits.
FULL_PRECISION_TOLERANCE = 0.01
HALF_PRECISION_TOLERANCE = 0.05
LONGEST_REASON = 160


class DisagreementError(Exception):
    """The two paths differ by more than rounding."""


def check_agreement(fast: Sequence[Tensor], plain: Sequence[Tensor], half_precision: bool) -> None:
    """A tensor that is nearly zero holds nothing but rounding, so it is judged by the size of the others."""
    tolerance = HALF_PRECISION_TOLERANCE if half_precision else FULL_PRECISION_TOLERANCE
    sizes = torch.stack([expected.float().norm() for expected in plain])
    if not sizes.isfinite().all():
        raise DisagreementError("there is no finite result to compare it with")
    pairs = zip(fast, plain, strict=True)
    errors = torch.stack([(actual.to(expected.device) - expected).float().norm() for actual, expected in pairs])
    worst = (errors / sizes.clamp(min=sizes.median()).clamp(min=1e-30)).max().item()
    if not worst <= tolerance:
        raise DisagreementError(f"its result differs from the plain one by {worst:.0%}")


def reason_of(error: Exception) -> str:
    """In one line; a compiler's errors run to pages."""
    if isinstance(error, DisagreementError):
        return str(error)
    lines = [line for line in str(error).splitlines() if line.strip()]
    return ": ".join([type(error).__name__, *lines[:1]])[:LONGEST_REASON]
