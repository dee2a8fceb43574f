"""The layouts that no other beats in both time and cost."""

from bisect import bisect
from math import inf
from typing import NamedTuple

from gputop.commands.plan.nodes import Layout

BETTER = 1 - 1e-9  # a tie goes to the simpler layout, which comes first
NEVER_S = 1e12


class Point(NamedTuple):
    token_s: float
    per_hour: float  # dollars, or GPUs
    layout: Layout

    @property
    def spend(self) -> float:
        return self.token_s * self.per_hour


class Front:
    def __init__(self) -> None:
        self.points: list[Point] = []  # from the soonest to the cheapest, and so by falling price
        self._negated_prices: list[float] = []

    def bar_s(self, per_hour: float) -> float:
        """At that price, anything slower is no sooner and no cheaper than one of the points."""
        at = bisect(self._negated_prices, -per_hour)
        sooner = self.points[at].token_s if at < len(self.points) else NEVER_S
        return BETTER * min(sooner, self.points[at - 1].spend / per_hour if at else inf)

    def add(self, new: Point) -> None:
        kept = [old for old in self.points if old.token_s < new.token_s * BETTER or old.spend < new.spend * BETTER]
        self.points = sorted([*kept, new], key=lambda point: point.token_s)
        self._negated_prices = [-point.per_hour for point in self.points]
