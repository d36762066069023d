"""How many CPU cores this process has."""

import os

import psutil


def allowed_cores() -> int:
    """Logical cores, within the limits that a scheduler or `taskset` has set."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def physical_cores() -> int:
    """Matrix products gain nothing from a core's second thread."""
    allowed = allowed_cores()
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
