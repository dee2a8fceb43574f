"""The shape of what is fitted to published peaks. The values are in fitted.py."""

from typing import NamedTuple


class Errors(NamedTuple):
    """Factors from the doubtful part of a predicted peak to what was measured of it."""

    low: float  # the ends of an 80% range
    high: float
    safe: float  # the margin that a recommendation keeps
