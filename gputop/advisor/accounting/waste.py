"""What one GPU wastes: the time that goodput does not count as productive, and what advice would save of the rest."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from math import inf
from typing import NamedTuple

from gputop.advisor.accounting.goodput import TimeByCategory
from gputop.advisor.findings import Finding
from gputop.advisor.rules.idle_holder import SERVER_IDLE_S
from gputop.advisor.session.track import GpuTrack

BASIS = (
    "Waste is an estimate: paid time that was idle, stalled, paused, warming up or in gaps between kernels, and the "
    "part of the rest that a finding's remedy should save. A server's shorter waits for requests are not counted, nor "
    "is time that could not be judged."
)
CAUSES = ("idle", "stalled", "gaps", "paused", "warming", "lost", "slow")
HOUR_S = 3600
LEAD_READINGS = 12  # a rule has seen about this many before it speaks
_FAULTS = ("straggler", "thermal-throttle", "power-throttle", "link-degraded")  # at the middle of their estimate
_CHOICES = ("precision", "batch-size", "gpu-downgrade")  # predicted from other jobs, so at the cautious end of it
SLOWING = (*_FAULTS, *_CHOICES)
_RESTS = ("gaps", "paused", "idle")
_NOT_FOR_REQUESTS = ("input-starved", "pause-overhead", "straggler")  # these name another cause of a server's rests


class GpuTime(NamedTuple):
    """GPU-seconds, but for the dollars. From `idle` on, they are wasted."""

    gpu_s: float = 0
    unjudged_s: float = 0
    standby_s: float = 0  # of servers, between requests
    priced_s: float = 0
    usd: float = 0
    wasted_usd: float = 0
    unpriced_waste_s: float = 0
    idle: float = 0
    stalled: float = 0
    gaps: float = 0
    paused: float = 0
    warming: float = 0
    lost: float = 0
    slow: float = 0

    @property
    def wasted_s(self) -> float:
        return sum(self[-len(CAUSES) :])

    @property
    def is_judged(self) -> bool:
        return self.gpu_s - self.unjudged_s > 1e-6 * self.gpu_s

    @property
    def wasted_pct(self) -> float | None:
        return 100 * self.wasted_s / self.gpu_s if self.is_judged else None

    @property
    def standby_pct(self) -> float:
        return 100 * self.standby_s / (self.gpu_s or 1)

    @property
    def main_cause(self) -> str | None:
        return max(zip(self[-len(CAUSES) :], CAUSES))[1] if self.wasted_s else None

    def unpriced(self) -> "GpuTime":
        return self._replace(priced_s=0, usd=0, wasted_usd=0, unpriced_waste_s=self.wasted_s)

    def scaled(self, factor: float) -> "GpuTime":
        return self if factor == 1 else GpuTime._make([value * factor for value in self])


def total(spends: Iterable[GpuTime]) -> GpuTime:
    return GpuTime(*map(sum, zip(*spends)))


def _spend(seconds: dict[str, float], usd_per_hour: float | None) -> GpuTime:
    wasted = [seconds.get(cause, 0) for cause in CAUSES]
    gpu_s, wasted_s, rate = sum(seconds.values()), sum(wasted), (usd_per_hour or 0) / HOUR_S
    money = gpu_s * bool(rate), gpu_s * rate, wasted_s * rate, wasted_s * (not rate)
    return GpuTime(gpu_s, seconds.get("unknown", 0), seconds.get("standby", 0), *money, *wasted)


def saved_share(finding: Finding) -> float:
    """Of the productive time that the finding is about."""
    advice = finding.advice
    if advice.rule == "gpu-downgrade":
        return max(1 - advice.effect["cost_factor"].high, 0) if "cost_factor" in advice.effect else 0
    if advice.rule not in SLOWING or (speedup := advice.effect.get("speedup")) is None:
        return 0
    return 1 - 1 / max(speedup.value if advice.rule in _FAULTS else speedup.low, 1)


class WasteMeter:
    """A reading is booked once, some time after it was taken. Until then it is in `recent`, which is judged anew."""

    def __init__(self, track: GpuTrack) -> None:
        self.track = track
        self.jobs: tuple[str, ...] = ()  # the keys of those that the unbooked readings belong to
        self.tenants: frozenset[str] = frozenset()
        self.serves = False  # whether they answer requests
        self.booked = self.recent = self.now = GpuTime()  # `now` is an hour at the present rate
        self.until_s = -inf
        self.lost_s = 0.0
        self.usd_per_hour: float | None = None

    @property
    def unbooked(self) -> int:
        times = self.track.history.times
        return len(times) - bisect_right(times, self.until_s)

    def book(self, leaving: int, findings: Sequence[Finding]) -> GpuTime:
        """All but that many readings."""
        seconds, self.until_s = self._seconds(leaving, findings)
        spend, self.lost_s, self.recent = _spend(seconds, self.usd_per_hour), 0, GpuTime()
        self.booked = total((self.booked, spend))
        return spend

    def review(self, findings: Sequence[Finding], is_heard: bool) -> None:
        seconds, _ = self._seconds(0, findings)
        self.recent = _spend(seconds, self.usd_per_hour)
        self.now = _spend(self._hour(seconds, findings), self.usd_per_hour) if is_heard else GpuTime()

    def _hour(self, seconds: dict[str, float], findings: Sequence[Finding]) -> dict[str, float]:
        phase = "lost" if self.track.gpu.status == "lost" else self.track.phase.name
        at_work = {use: seconds.get(use, 0) for use in ("gaps", "paused", "standby")}
        at_work |= {"warming": seconds["warming"]} if phase == "warming" else {}
        productive_s = seconds["productive"] + seconds["slow"]
        if phase == "idle" and self.serves and self.track.read_at_s - self.track.phase_began_s < SERVER_IDLE_S:
            return {"standby": HOUR_S}
        if phase in ("idle", "stalled", "lost", "unknown"):
            return {phase: HOUR_S}
        if not (working_s := sum(at_work.values()) + productive_s):
            return {"unknown": HOUR_S}
        slow = max((saved_share(finding) for finding in findings if finding.until_s is None), default=0)
        at_work |= {"slow": productive_s * slow, "productive": productive_s * (1 - slow)}
        return {use: HOUR_S * value / working_s for use, value in at_work.items()}

    def _seconds(self, leaving: int, findings: Sequence[Finding]) -> tuple[dict[str, float], float]:
        """By use, and the time that they reach."""
        history, books = self.track.history, TimeByCategory()
        books.until_s = self.until_s
        books.book(self.track, len(history.times) - leaving, [*self._spells(findings, "input-starved")])
        seconds: dict[str, float] = {str(use): value for use, value in books.seconds.items()}
        slow_s = 0.0
        if self.serves and all(end_s < self.until_s for _, end_s in self._spells(findings, *_NOT_FOR_REQUESTS)):
            seconds = self._as_server(seconds, books.until_s)
        if seconds["productive"]:
            from_s = max(self.until_s, history.times[0])
            for finding in findings:
                for start_s, end_s in self._spells([finding], *SLOWING):
                    during = (min(end_s, books.until_s) - max(start_s, from_s)) / (books.until_s - from_s)
                    slow_s = max(slow_s, seconds["productive"] * during * saved_share(finding))
        seconds |= {"lost": self.lost_s, "slow": slow_s, "productive": seconds["productive"] - slow_s}
        return seconds, books.until_s

    def _as_server(self, seconds: dict[str, float], until_s: float) -> dict[str, float]:
        """Its rests are its room for the next peak, unless one is very long. A burst after a rest is no warm-up."""
        long_s = sum(
            max(min(end_s, until_s) - max(start_s, self.until_s), 0)
            for (start_s, phase), (end_s, _) in pairwise([*self.track.phase_changes, (self.track.read_at_s, "")])
            if phase == "idle" and end_s - start_s >= SERVER_IDLE_S
        )
        idle_s, rests_s = min(seconds["idle"], long_s), sum(seconds[use] for use in _RESTS)
        counted = {
            "idle": idle_s,
            "standby": rests_s - idle_s,
            "productive": seconds["productive"] + seconds["warming"],
        }
        return seconds | dict.fromkeys((*_RESTS, "warming"), 0.0) | counted

    def _spells(self, findings: Sequence[Finding], *rules: str) -> Iterator[tuple[float, float]]:
        """A fault began a little before it was found. Any other finding is about its whole phase, as in goodput."""
        for finding in findings:
            if finding.advice.rule in rules:
                from_s = finding.from_s - LEAD_READINGS * self.track.history.interval_s
                if finding.advice.rule not in _FAULTS:
                    changes_s = (time_s for time_s, _ in reversed(self.track.phase_changes))
                    from_s = next((time_s for time_s in changes_s if time_s <= finding.from_s), -inf)
                yield from_s, finding.until_s or inf
