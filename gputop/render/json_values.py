"""Figures as JSON gives them: to no more digits than they are good for, and null where unknown."""

from collections.abc import Callable
from typing import Any

from gputop.estimate.ranges import Estimate

Json = dict[str, Any]


def rounded(value: float | None, digits: int = 2) -> float | None:
    return None if value is None else round(value, digits)


def significant(value: Any, digits: int = 5) -> Any:
    """What is not a float stays as it is."""
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def ranged(estimate: Estimate | None, rounding: Callable[..., float], *digits: int) -> Json | None:
    return {end: rounding(value, *digits) for end, value in estimate._asdict().items()} if estimate else None
