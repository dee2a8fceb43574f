"""The ledger of one GPU's time and money. A host's goodput and a fleet's waste are both read from such ledgers."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from gputop.advisor.accounting.billing import cost_usd
from gputop.advisor.accounting.categories import ClassifiedTime, PhaseStretch, TimeSpan, classify_readings
from gputop.advisor.findings import Finding
from gputop.advisor.session.track import GpuTrack
from gputop.rule_list import RULES

CAUSES = ("idle", "stalled", "gaps", "paused", "warming", "lost", "slow")  # of waste; each is a field of GpuTime
READINGS_BEFORE_FINDING = 12  # a rule has seen about this many before it reports
MIN_JUDGED_SHARE = 1e-6  # less is rounding error
_FIELD_BY_CATEGORY = {"productive": "productive_s", "unknown": "unjudged_s", "standby": "standby_s"}


class GpuTime(NamedTuple):
    """An amount of GPU time, in GPU-seconds, with what it cost and what it was spent on. `total` adds them up."""

    gpu_s: float = 0
    productive_s: float = 0
    unjudged_s: float = 0
    standby_s: float = 0  # servers waiting for requests
    priced_s: float = 0  # the part of `gpu_s` that `usd` pays for
    usd: float = 0
    wasted_usd: float = 0
    unpriced_waste_s: float = 0
    # The wasted seconds, by cause.
    idle: float = 0
    stalled: float = 0
    gaps: float = 0
    paused: float = 0
    warming: float = 0
    lost: float = 0
    slow: float = 0

    @classmethod
    def from_categories(cls, seconds: Mapping[str, float], usd_per_hour: float | None) -> "GpuTime":
        """Return the record for these seconds by category, priced if there is a price."""
        by_field = {_FIELD_BY_CATEGORY.get(category, category): value for category, value in seconds.items()}
        time = cls(gpu_s=sum(seconds.values()), **by_field)
        if not usd_per_hour:
            return time.unpriced()
        usd, wasted_usd = cost_usd(time.gpu_s, usd_per_hour), cost_usd(time.wasted_s, usd_per_hour)
        return time._replace(priced_s=time.gpu_s, usd=usd, wasted_usd=wasted_usd)

    def seconds_in(self, category: str) -> float:
        seconds: float = getattr(self, _FIELD_BY_CATEGORY.get(category, category))
        return seconds

    @property
    def wasted_s(self) -> float:
        return self.idle + self.stalled + self.gaps + self.paused + self.warming + self.lost + self.slow

    @property
    def is_judged(self) -> bool:
        """Whether any of the time could be put in a category."""
        return self.gpu_s - self.unjudged_s > MIN_JUDGED_SHARE * self.gpu_s

    @property
    def wasted_pct(self) -> float | None:
        return 100 * self.wasted_s / self.gpu_s if self.is_judged else None

    @property
    def standby_pct(self) -> float:
        return 100 * self.standby_s / (self.gpu_s or 1)

    @property
    def main_cause(self) -> str | None:
        """The cause that wasted the most time, or None if nothing was wasted."""
        return max(CAUSES, key=lambda cause: (getattr(self, cause), cause)) if self.wasted_s else None

    def unpriced(self) -> "GpuTime":
        """Return the same time as if the GPUs had no price."""
        return self._replace(priced_s=0, usd=0, wasted_usd=0, unpriced_waste_s=self.wasted_s)

    def scaled(self, factor: float) -> "GpuTime":
        return self if factor == 1 else GpuTime._make([value * factor for value in self])


def total(gpu_times: Iterable[GpuTime]) -> GpuTime:
    """Add up the records field by field."""
    return GpuTime(*map(sum, zip(*gpu_times)))


class Booking(NamedTuple):
    """What one call of `GpuLedger.book` added."""

    time: GpuTime
    stretches: Iterable[PhaseStretch]


class GpuLedger:
    """One GPU's time and cost so far.

    Each reading is booked once, and for good. Pauses, phases and findings are recognised late, so callers leave the
    newest readings unbooked for a while.
    """

    def __init__(self, track: GpuTrack, only_shown: bool = False) -> None:
        """With `only_shown`, time counts only for the share of the GPU that the users named by -u had."""
        self.track, self._only_shown = track, only_shown
        self.usd_per_hour: float | None = None  # for the next booking
        self.booked = GpuTime()
        self.booked_until_s = -inf

    @property
    def unbooked_readings(self) -> int:
        """How many readings have not yet been added to the totals."""
        times = self.track.history.times
        return len(times) - bisect_right(times, self.booked_until_s)

    def classify_unbooked(self, findings: Sequence[Finding], keep: int = 0) -> ClassifiedTime:
        """Sort the readings that are not yet in the totals, except the newest `keep`, into categories of time.

        `findings` are the advice to act on about this GPU.
        """
        # Waits for data that are shorter than a reading show only as lower utilization. That counts as waste only
        # during the times for which the host-bound or the input-starved rule reported such waits.
        starved_spans = [
            self.span_of(finding) for finding in findings if finding.advice.rule in ("host-bound", "input-starved")
        ]
        stop = len(self.track.history.times) - keep
        return classify_readings(self.track, self.booked_until_s, stop, starved_spans, self._only_shown)

    def book(self, findings: Sequence[Finding], keep: int = 0) -> Booking:
        """Add the readings not yet counted, except the newest `keep`, to the totals. Return what was added."""
        classified = self.classify_unbooked(findings, keep)
        added = GpuTime.from_categories(classified.seconds, self.usd_per_hour)
        self.booked, self.booked_until_s = total((self.booked, added)), classified.until_s
        return Booking(added, classified.stretches)

    def span_of(self, finding: Finding) -> TimeSpan:
        """Return the period in which a finding's problem existed, which begins before its rule reported it.

        A measured slowdown, such as throttling, is taken to have begun a few readings earlier. Any other problem is
        taken to have begun with the phase of load in which it was found.
        """
        if RULES[finding.advice.rule].slowdown == "measured":
            start_s = finding.from_s - READINGS_BEFORE_FINDING * self.track.history.interval_s
        else:
            phase_starts_s = (change.began_s for change in reversed(self.track.phase_changes))
            start_s = next((began_s for began_s in phase_starts_s if began_s <= finding.from_s), -inf)
        return TimeSpan(start_s, finding.until_s or inf)
