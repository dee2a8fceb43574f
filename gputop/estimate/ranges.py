"""A predicted value with its range."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """A value with an 80% interval."""

    value: float
    low: float
    high: float

    def as_factor(self, what: str = "") -> str:
        digits = 2 if self.low < 0.3 else 0 if self.low >= 9.95 else 1
        value, low, high = (f"{x:.{digits}f}" for x in self)
        return f"~{value}×{what and ' '}{what} ({low} to {high})"


def up_to(bound: float) -> Estimate:
    """A gain of which only the bound is known."""
    return Estimate(bound**0.75, bound**0.4, bound)
