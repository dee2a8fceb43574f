"""The shape of everything that is fitted. The values are in fitted.py."""

from collections.abc import Mapping
from typing import NamedTuple

from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.roofline import Constants, Profile


class Spread(NamedTuple):
    """The width of a range for one kind of change, in logarithms. It is fitted to held-out errors."""

    floor: float
    slope: float  # for each unit of distance: the size of the change, and how unlike the cards are
    reach: float  # how much of the effect of a misjudged size counts, 0 to 1
    blind: float  # a factor, where the family or the precision is unknown


class PowerCurve(NamedTuple):
    floor: float  # the share of the TDP that no clock saves
    loss: float
    exponent: float
    spread: float


class MemoryCurve(NamedTuple):
    """The odds of memory that grows with the batch against memory that does not."""

    odds: float  # at 4 GiB and batch 16
    memory_exponent: float
    batch_exponent: float
    doubt: float  # a tenth of jobs have less than these odds over this


class Fit(NamedTuple):
    constants: Constants
    profiles: Mapping[str, Profile]
    spreads: Mapping[str, Spread]
    power: PowerCurve
    scaling: Mapping[str, Estimate]  # throughput goes with the number of GPUs to this power
    memory: Mapping[str, MemoryCurve]
    line_margin: float  # memory at a third batch stayed under the line through two others times this
    narrow_memory: Estimate  # in mixed precision over 32 bits
