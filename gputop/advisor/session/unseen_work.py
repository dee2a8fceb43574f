"""Tell from a GPU's power that it works between sparse readings of zero utilization.

Utilization covers a second at most. Power takes some seconds to settle after a kernel, and is constant at rest.
"""

from itertools import pairwise
from math import isnan
from statistics import median

from gputop.advisor.session.activity import IDLE_PCT
from gputop.advisor.session.track import GpuTrack

MIN_PAIRS, RECENT_READINGS = 10, 30
# At rest, power typically moves by under a watt from one reading to the next. It must move by both of these.
RESTLESS_W, RESTLESS_SHARE = 3, 0.035


def works_between_readings(track: GpuTrack) -> bool:
    """Return whether the GPU's recent readings are sparse, and its power keeps moving while they show it idle."""
    if not track.activity.is_sparse or track.last_reading.power_w is None:
        return False
    utils_pct, powers_w = (track.history.columns[metric][-RECENT_READINGS:] for metric in ("util_pct", "power_w"))
    idle_powers_w = [
        power_w for util_pct, power_w in zip(utils_pct, powers_w) if util_pct <= IDLE_PCT and not isnan(power_w)
    ]
    changes_w = [abs(later - earlier) for earlier, later in pairwise(idle_powers_w)]
    return len(changes_w) >= MIN_PAIRS and median(changes_w) >= max(RESTLESS_W, RESTLESS_SHARE * min(idle_powers_w))
