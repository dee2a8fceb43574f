"""Speed under a power limit: the first watts cost almost nothing, and the last ones nearly all."""

from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.parameters import PowerCurve
from gputop.estimate.speed.workload import Workload

LOWEST_LIMIT_SHARE = 0.33  # of the TDP. No published run goes lower, and drivers allow little less
BUSY_DRAW_SHARE = 0.85  # of the TDP, in the published runs that kept a card busy
NOISE = 0.02  # between repeats of a run


def slowdown(limit_share: float, draw_share: float, curve: PowerCurve) -> float:
    """The extra time, for a limit below the draw. Both are shares of the TDP."""
    extra: float = curve.loss * ((draw_share - limit_share) / (limit_share - curve.floor)) ** curve.exponent
    return extra


def power_cap_speedup(
    card: Card | None, work: Workload, limit_w: float, curve: PowerCurve = FITTED.power
) -> Estimate | None:
    """The speed under `limit_w` over the speed now, where `work.power_w` is the draw without a cap.

    None where the draw is unknown, or the limit is lower than any that was measured.
    """
    if not work.power_w:
        return None
    if limit_w >= work.power_w:
        return Estimate(1, 1 - NOISE, 1)
    tdp_w = card.tdp_w if card and card.tdp_w else work.power_w / BUSY_DRAW_SHARE
    if limit_w < LOWEST_LIMIT_SHARE * tdp_w:
        return None
    extra = slowdown(limit_w / tdp_w, work.power_w / tdp_w, curve)
    low, high = 1 / (1 + extra * curve.spread + NOISE), 1 / (1 + extra / curve.spread - NOISE)
    return Estimate(1 / (1 + extra), low, min(high, 1))
