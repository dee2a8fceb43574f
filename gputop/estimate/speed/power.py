"""Predicts the speed under a power limit. A small cut costs almost no speed, and a deep one costs most of it."""

from gputop.catalog import Card
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed.fitted import FITTED
from gputop.estimate.speed.parameters import PowerCurve
from gputop.estimate.speed.workload import Workload

LOWEST_LIMIT_SHARE = 0.33  # of the TDP. No published run goes lower, and drivers allow little less
BUSY_DRAW_SHARE = 0.85  # of the TDP, in the published runs that kept a card busy
RUN_TO_RUN_NOISE = 0.02  # as a share of the speed


def slowdown(limit_share: float, draw_share: float, curve: PowerCurve) -> float:
    """Return how much longer work takes under a power limit that is below its draw: 0.1 means 10% longer.

    `limit_share` and `draw_share` are shares of the TDP. The curve is fitted to published runs, and rises without bound
    as the limit nears `curve.floor`, which is the power that no lower clock can save.
    """
    extra: float = curve.loss * ((draw_share - limit_share) / (limit_share - curve.floor)) ** curve.exponent
    return extra


def power_cap_speedup(
    card: Card | None, work: Workload, limit_w: float, curve: PowerCurve = FITTED.power
) -> Estimate | None:
    """Return the speed under `limit_w` as a factor of the speed now. `work.power_w` is the draw without a cap.

    Return None if the draw is unknown, or the limit is lower than any that was measured.
    """
    if not work.power_w:
        return None
    if limit_w >= work.power_w:
        return Estimate(1, 1 - RUN_TO_RUN_NOISE, 1)
    tdp_w = card.tdp_w if card and card.tdp_w else work.power_w / BUSY_DRAW_SHARE
    if limit_w < LOWEST_LIMIT_SHARE * tdp_w:
        return None
    extra_time = slowdown(limit_w / tdp_w, work.power_w / tdp_w, curve)
    low = 1 / (1 + extra_time * curve.spread + RUN_TO_RUN_NOISE)
    high = 1 / (1 + extra_time / curve.spread - RUN_TO_RUN_NOISE)
    return Estimate(1 / (1 + extra_time), low, min(high, 1))
