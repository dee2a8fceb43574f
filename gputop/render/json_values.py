"""Numbers for JSON output: rounded to the digits that they are good for, and null where unknown."""

from collections.abc import Callable
from typing import Any

from gputop.estimate.ranges import Estimate

Json = dict[str, Any]


def rounded(value: float | None, digits: int = 2) -> float | None:
    """Round to `digits` decimals. None stays None."""
    return None if value is None else round(value, digits)


def significant(value: Any, digits: int = 5) -> Any:
    """Round a float to `digits` significant digits. Any other value is returned as it is."""
    return float(f"{value:.{digits}g}") if isinstance(value, float) else value


def estimate_json(estimate: Estimate | None, rounding: Callable[..., float], *digits: int) -> Json | None:
    """Return an estimate as {"value", "low", "high"}, with `rounding(number, *digits)` applied to each."""
    return {key: rounding(number, *digits) for key, number in estimate._asdict().items()} if estimate else None
