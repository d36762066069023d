"""Checks that the settings share."""

import math

from ..errors import UserError


def check_range(flags: object, names: str, low: float, high: float = math.inf, *, above: bool = False) -> None:
    for name in names.split():
        given = getattr(flags, name)
        for value in given if isinstance(given, list) else [given]:
            if value is not None and not (math.isfinite(value) and low <= value <= high and (value > low or not above)):
                bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" * math.isfinite(high))
                raise UserError(f"--{name} must be {bounds}, not {value}.")
