"""What one GPU of a fleet wastes: its unproductive time, and what following the advice would save of the rest."""

from collections.abc import Sequence
from itertools import pairwise

from gputop.advisor.accounting.billing import HOUR_S
from gputop.advisor.accounting.categories import ClassifiedTime
from gputop.advisor.accounting.ledger import Booking, GpuLedger, GpuTime
from gputop.advisor.findings import Finding
from gputop.advisor.rules.idle_holder import SERVER_IDLE_S
from gputop.advisor.session.track import GpuTrack
from gputop.rule_list import RULES

WASTE_DEFINITION = (
    "Waste is an estimate. It counts paid time that was idle, stalled, paused, warming up or in gaps between kernels, "
    "and the time that following the advice should save. It does not count a server's shorter waits for requests, or "
    "time that could not be judged."
)


def saved_share(finding: Finding) -> float:
    """Return the share of the productive time (or, for a cheaper GPU, of its cost) that following the advice saves.

    A slowdown that was measured on this job counts at its likely value. A predicted one counts at the cautious end of
    its range.
    """
    rule, effect = RULES[finding.advice.rule], finding.advice.effect
    if rule.slowdown is None:
        return 0
    if rule.chooses_gpu:
        return max(1 - effect["cost_factor"].high, 0) if "cost_factor" in effect else 0
    if "speedup" not in effect:
        return 0
    speedup = effect["speedup"].value if rule.slowdown == "measured" else effect["speedup"].low
    return 1 - 1 / max(speedup, 1)


class WasteMeter(GpuLedger):
    """The ledger of one GPU in a fleet. It also counts avoidable slowness as waste, and a server's rests as standby."""

    def __init__(self, track: GpuTrack) -> None:
        super().__init__(track)
        self.jobs: tuple[str, ...] = ()  # the fleet-wide keys of the jobs that the unbooked readings belong to
        self.tenants: frozenset[str] = frozenset()  # the same jobs, by their ids on this host
        self.runs_server = False  # whether those jobs are inference servers
        self.recent = GpuTime()  # the unbooked readings, as of the last `review`
        self.now = GpuTime()  # an hour at the present rate, as of the last `review`
        self._unbooked_lost_s = 0.0

    def add_lost_time(self, from_s: float, until_s: float) -> None:
        """Count that period as paid time in which the GPU did not answer. It joins the totals at the next `book`."""
        self._unbooked_lost_s = self._unbooked_lost_s + until_s - from_s
        self.booked_until_s = until_s

    def book(self, findings: Sequence[Finding], keep: int = 0) -> Booking:
        """Add the readings not yet counted, except the newest `keep`, to the totals. Return what was added.

        That includes the time in which the GPU was lost, so its provisional count is reset.
        """
        booking = super().book(findings, keep)
        self._unbooked_lost_s, self.recent = 0, GpuTime()
        return booking

    def review(self, findings: Sequence[Finding], host_answers: bool) -> None:
        """Recompute the provisional figures, without changing the totals.

        `recent` is the time of the readings not yet in the totals, and `now` is an hour at the present rate.
        """
        seconds = self.classify_unbooked(findings).seconds
        self.recent = GpuTime.from_categories(seconds, self.usd_per_hour)
        if host_answers:
            self.now = GpuTime.from_categories(self._next_hour(seconds, findings), self.usd_per_hour)
        else:
            self.now = GpuTime()

    def classify_unbooked(self, findings: Sequence[Finding], keep: int = 0) -> ClassifiedTime:
        """Sort the readings that are not yet in the totals, except the newest `keep`, into categories of time.

        This adds three categories: "standby" for an inference server that waits for requests, "slow" for work that
        following the advice would have saved, and "lost" for a GPU that did not answer.
        """
        classified = super().classify_unbooked(findings, keep)
        seconds = classified.seconds
        if self.runs_server and not any(map(self._explains_idle_spells, findings)):
            seconds = self._with_standby(seconds, classified.until_s)
        slow_s = self._slow_s(seconds["productive"], findings, classified.until_s)
        seconds |= {"lost": self._unbooked_lost_s, "slow": slow_s, "productive": seconds["productive"] - slow_s}
        return classified._replace(seconds=seconds)

    def _explains_idle_spells(self, finding: Finding) -> bool:
        """Return whether the finding explains gaps or pauses in the readings that are not yet in the totals.

        If so, a server was not just waiting for requests in them.
        """
        causes = RULES[finding.advice.rule].explains_waste
        return ("gaps" in causes or "paused" in causes) and self.span_of(finding).end_s >= self.booked_until_s

    def _slow_s(self, productive_s: float, findings: Sequence[Finding], until_s: float) -> float:
        """Return how much of `productive_s` would have been saved by the one piece of advice that saves most.

        `productive_s` lies between the end of the totals and `until_s`. Advice counts for the part that it overlaps.
        """
        if not productive_s:
            return 0.0
        from_s = max(self.booked_until_s, self.track.history.times[0])
        slow_s = 0.0
        for finding in findings:
            if share := saved_share(finding):
                span = self.span_of(finding)
                overlap_share = (min(span.end_s, until_s) - max(span.start_s, from_s)) / (until_s - from_s)
                slow_s = max(slow_s, productive_s * overlap_share * share)
        return slow_s

    def _with_standby(self, seconds: dict[str, float], until_s: float) -> dict[str, float]:
        """Return an inference server's seconds by category, with its idle time counted as standby and not waste.

        Only very long idle spells stay "idle". What looks like warming up is a burst of requests, and so productive.
        """
        idle_s = min(seconds["idle"], self._long_idle_s(until_s))
        rests_s = seconds["gaps"] + seconds["paused"] + seconds["idle"]
        return seconds | {
            "productive": seconds["productive"] + seconds["warming"],
            "standby": rests_s - idle_s,
            "idle": idle_s,
            "gaps": 0.0,
            "paused": 0.0,
            "warming": 0.0,
        }

    def _long_idle_s(self, until_s: float) -> float:
        """Return the time, from the end of the totals to `until_s`, in idle spells too long even for a server."""
        phase_starts = [*self.track.phase_changes, (self.track.read_at_s, "now")]
        return sum(
            max(min(end_s, until_s) - max(start_s, self.booked_until_s), 0)
            for (start_s, phase), (end_s, _) in pairwise(phase_starts)
            if phase == "idle" and end_s - start_s >= SERVER_IDLE_S
        )

    def _next_hour(self, recent_seconds: dict[str, float], findings: Sequence[Finding]) -> dict[str, float]:
        """Return the seconds by category that an hour would have if the GPU went on as it is now."""
        phase = "lost" if self.track.gpu.status == "lost" else self.track.phase.name
        if phase == "idle" and self.runs_server and self.track.read_at_s - self.track.phase_began_s < SERVER_IDLE_S:
            return {"standby": HOUR_S}
        if phase in ("idle", "stalled", "lost", "unknown"):
            return {phase: HOUR_S}
        return _hour_of_work(recent_seconds, findings, is_warming=phase == "warming")


def _hour_of_work(recent_seconds: dict[str, float], findings: Sequence[Finding], is_warming: bool) -> dict[str, float]:
    """Return the seconds by category of one hour, in the proportions of a working GPU's `recent_seconds`.

    Of the time spent computing, the share that the best open advice would save counts as "slow".
    """
    seconds = {category: recent_seconds.get(category, 0) for category in ("gaps", "paused", "standby")}
    if is_warming:
        seconds["warming"] = recent_seconds["warming"]
    computing_s = recent_seconds["productive"] + recent_seconds["slow"]
    working_s = sum(seconds.values()) + computing_s
    if not working_s:
        return {"unknown": HOUR_S}
    slow_share = max((saved_share(finding) for finding in findings if finding.until_s is None), default=0)
    seconds |= {"slow": computing_s * slow_share, "productive": computing_s * (1 - slow_share)}
    return {category: HOUR_S * value / working_s for category, value in seconds.items()}
