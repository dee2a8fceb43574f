"""A predicted value with its range."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """A value with an 80% interval."""

    value: float
    low: float
    high: float

    def as_factor(self, what: str = "") -> str:
        """Return text such as "~1.5× the speed (1.2 to 1.9)", where `what` is "the speed"."""
        digits = 1
        if self.low < 0.3:
            digits = 2
        elif self.low >= 9.95:  # which would be rounded to 10.0
            digits = 0
        value, low, high = (f"{number:.{digits}f}" for number in self)
        factor = f"~{value}× {what}" if what else f"~{value}×"
        return f"{factor} ({low} to {high})"

    def times(self, other: "Estimate") -> "Estimate":
        """Return the product of two estimates, with the products of their ends as its range."""
        return Estimate(self.value * other.value, self.low * other.low, self.high * other.high)

    def divided_into(self, amount: float) -> "Estimate":
        """Return `amount / self` with its range. For example, an hourly cost over a speedup is the same work's cost."""
        return Estimate(amount / self.value, amount / self.high, amount / self.low)


def up_to(bound: float) -> Estimate:
    """Return an estimate of a speedup of which only the upper bound is known. Most of that bound is likely reached.

    On a logarithmic scale from no speedup to `bound`, the value is put at 75%, and the low end at 40%.
    """
    return Estimate(bound**0.75, bound**0.4, bound)
