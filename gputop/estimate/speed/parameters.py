"""The records for the parameters that are fitted to published runs. Their values are in fitted.py."""

from collections.abc import Mapping
from typing import NamedTuple

from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.roofline import Constants, Profile


class Spread(NamedTuple):
    """How wide the range of a predicted speedup is for one kind of change, such as another GPU or another batch.

    Widths are in logarithms of the speedup. They are fitted to the errors on published runs that were held out.
    """

    floor: float  # the least width
    slope: float  # for each unit of distance: the size of the change, and how unlike the cards are
    reach: float  # 0 to 1: how much it counts that the prediction would move if the job was guessed wrongly
    blind: float  # a factor on the width, where the model's family or its precision is unknown


class PowerCurve(NamedTuple):
    """The parameters of `power.slowdown`."""

    floor: float  # the share of the TDP that no clock saves
    loss: float  # the scale of the extra time
    exponent: float  # how fast it grows as the limit nears the floor
    spread: float  # the extra time may be this many times larger or smaller


class MemoryCurve(NamedTuple):
    """The parameters of the odds, or ratio, of memory that grows with the batch to memory that does not."""

    odds: float  # at 4 GiB and batch 16
    memory_exponent: float
    batch_exponent: float
    doubt: float  # for a tenth of jobs, the odds are lower by more than this factor


class Fit(NamedTuple):
    """All the fitted parameters of the speed estimator."""

    constants: Constants
    profiles: Mapping[str, Profile]
    spreads: Mapping[str, Spread]
    power: PowerCurve
    scaling: Mapping[str, Estimate]  # throughput is proportional to the number of GPUs to this power
    memory: Mapping[str, MemoryCurve]
    line_margin: float  # a safety factor on memory that is extrapolated from runs at two other batch sizes
    narrow_memory: Estimate  # memory in mixed precision, as a factor of that in 32 bits
