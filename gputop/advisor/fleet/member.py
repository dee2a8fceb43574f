"""One host of a fleet: a session that knows its jobs' other hosts, and books its waste."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gputop.advisor.accounting.waste import WasteMeter
from gputop.advisor.advice import Advice
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.across import Across, has_stopped
from gputop.advisor.fleet.spans import GUESSED, Part, job_key, partners, rank_commands, span_key
from gputop.advisor.observation import Observation
from gputop.advisor.rules import Rule, advise
from gputop.advisor.rules.input_starved import rests_like_a_server
from gputop.advisor.session.history import READINGS_KEPT
from gputop.advisor.session.session import ENDED_JOBS_KEPT, Session
from gputop.samples import Sample

if TYPE_CHECKING:
    from gputop.advisor.fleet.fleet import Fleet

HINDSIGHT_READINGS, BOOKED_AT_ONCE = 90, 30  # phases and findings are known late
LARGE_EVERY_S = 10  # the rules' interval in a large fleet, where each host has its own turn in it
CALM_SHARE, LEAST_GAP_SHARE = 0.5, 0.2  # in skimming, the rules run less often the longer a host's jobs stay the same


class FleetHost(Session):
    def __init__(self, fleet: "Fleet", name: str) -> None:
        super().__init__(fleet.origin, fleet.config, fleet.catalog, fleet.users)
        self.fleet, self.name = fleet, name
        self.meters: dict[int, WasteMeter] = {}
        self.heard_s: float | None = None
        self._parts: dict[str, Part] = {}
        self._serving: set[int] = set()  # the GPUs that looked like a server's at the last run of the rules
        self._looked_s = self._changed_s = self._back_s = 0.0
        self._reviewed_s: float | None = None

    @property
    def is_heard(self) -> bool:
        return self.host.status == "ok"

    @property
    def silent_s(self) -> float:
        return self.fleet.time_s - (self.began_s if self.heard_s is None else self.heard_s)

    def add(self, sample: Sample) -> None:
        if sample.host.status != "ok" and self.is_heard:
            self._book(list(self.meters.values()), 0)
            self._reviewed_s = None
        elif sample.host.status == "ok":
            self._back_s = self._back_s if self.is_heard else sample.time_s
            for meter in self.meters.values():
                if not self.is_heard:
                    meter.until_s = sample.time_s
                elif meter.track.gpu.status == "lost":
                    meter.lost_s, meter.until_s = meter.lost_s + sample.time_s - self.time_s, sample.time_s
            self.heard_s = sample.time_s
        super().add(sample)

    def review(self, exactly: bool) -> None:
        """Brings the waste up to the last run of the rules, or `exactly` to the last reading."""
        if self._reviewed_s is None or self._reviewed_s < (self.time_s if exactly else self._looked_s):
            self._reviewed_s, findings = self.time_s, self._actionable()
            for meter in self.meters.values():
                meter.review(self._findings_on(meter, findings), self.is_heard)
            self._note(list(self.meters.values()), findings)

    def catch_up(self) -> None:
        if self.is_heard and self._looked_s < self.time_s:
            self._advise()
        self._advice_due_s = self._next_advice_s()

    def _should_run_rules(self) -> bool:
        resumed = (track.phase.name == "stalled" and track.activity.state == "working" for track in self.tracks)
        return super()._should_run_rules() or (self.fleet.skim is not None and any(resumed))

    def _next_advice_s(self) -> float:
        if self.fleet.skim and self.tracks:
            gap_s = self.fleet.skim.gap * self.tracks[0].history.interval_s
            return self.time_s + min(max(CALM_SHARE * (self.time_s - self._changed_s), LEAST_GAP_SHARE * gap_s), gap_s)
        if not self.fleet.is_large:
            return super()._next_advice_s()
        turn_s = zlib.crc32(ascii(self.name).encode()) % 1000 * LARGE_EVERY_S / 1000
        return self.time_s + LARGE_EVERY_S - (self.time_s - turn_s) % LARGE_EVERY_S

    def _advise(self) -> None:
        super()._advise()
        self._looked_s, share = self.time_s, self.fleet.share_kept
        self.ended_jobs_kept = round(share * ENDED_JOBS_KEPT)
        self._follow_tenants()
        lags = [finding for finding in self._actionable() if finding.advice.rule == "straggler"]
        for key in {key for meter in self.meters.values() for key in meter.jobs} if lags else ():
            account = self.fleet.accounts.jobs[key]
            if own := [finding for finding in lags if (self.name, finding.job) in account.parts]:
                account.lags[self.name] = own
        self._book([meter for meter in self.meters.values() if meter.track.gpu.status == "lost"], 0)
        full = [meter for meter in self.meters.values() if meter.unbooked >= HINDSIGHT_READINGS + BOOKED_AT_ONCE]
        self._book(full, HINDSIGHT_READINGS)
        for track in self.tracks:
            track.history.readings_kept = round(share * READINGS_KEPT)

    def _judge(self, observations: Sequence[Observation]) -> list[tuple[Observation, Mapping[str, Advice]]]:
        by_key: dict[str, list[Observation]] = defaultdict(list)
        for seen in observations:
            if key := span_key(seen):
                by_key[key].append(seen)
        self._serving = {track.index for seen in observations if _serves(seen) for track in seen.tracks}
        spans = self.fleet.spans
        for key in self._parts.keys() - by_key.keys():
            del spans[key][self.name]
            if not spans[key]:
                del spans[key]
        self._parts = {key: self._part_of(alike) for key, alike in by_key.items()}
        across: dict[int, Mapping[Rule, Rule]] = {}
        for key, part in self._parts.items():
            spans.setdefault(key, {})[self.name] = part
            if others := partners(key, part, spans):
                rules = Across(by_key[key][0], part, others, not key.startswith(GUESSED)).rules
                across |= {id(seen): rules for seen in by_key[key]}
        return [(seen, advise(seen, across.get(id(seen)))) for seen in observations]

    def _part_of(self, alike: Sequence[Observation]) -> Part:
        tracks = [track for seen in alike for track in seen.working]
        commands = frozenset(command for seen in alike if seen.job for command in rank_commands(seen.job))
        waits = any(track.activity.state == "waiting" for track in tracks)
        jobs = {seen.job.id for seen in alike if seen.job}
        standing = (f.advice for f in self.findings.current if f.advice.rule == "straggler" and f.job in jobs)
        lag = next((advice for advice in standing if advice.actionable), None)  # a finding outlives a hiccup
        return Part(self, tracks, commands, all(map(has_stopped, alike)), waits, lag)

    def _follow_tenants(self) -> None:
        """What was read before a GPU changed hands is booked to those that had it."""
        replaced = [meter for index, meter in self.meters.items() if meter.track is not self._tracks[index]]
        self._book(replaced, 0)
        self._book([meter for meter in self.meters.values() if meter.tenants != meter.track.tenants], 1)
        keys = {job.id: job_key(job) for job in self.jobs.values()}
        is_paid = self.billing == "rented"
        for track in self.tracks:
            meter = self.meters.setdefault(track.index, WasteMeter(track))
            if meter.tenants != track.tenants or meter.track is not track or not self._changed_s:
                self._changed_s, meter.serves = self.time_s, False
                self._advice_due_s = self._next_advice_s()
            meter.track, meter.tenants = track, track.tenants
            meter.usd_per_hour = track.price.usd_per_hour if track.price and is_paid else None
            meter.serves |= track.index in self._serving
            meter.jobs = tuple(sorted({keys[job_id] for job_id in track.tenants}))
            for job_id in track.tenants:
                account = self.fleet.accounts.open(keys[job_id], self.jobs[job_id], self.time_s)
                account.gpus.add((self.name, track.index))

    def _book(self, meters: Sequence[WasteMeter], leaving: int) -> None:
        if meters:
            findings, accounts, self._reviewed_s = self._actionable(), self.fleet.accounts, None
            for meter in meters:
                accounts.book(self.name, meter.jobs, meter.book(leaving, self._findings_on(meter, findings)))
            self._note(meters, findings)

    def _note(self, meters: Sequence[WasteMeter], findings: Sequence[Finding]) -> None:
        for key in {key for meter in meters for key in meter.jobs}:
            account = self.fleet.accounts.jobs[key]
            if self.heard_s and self.heard_s > self._back_s:  # a job that ended in a silence was last seen before it
                account.seen_s = max(account.seen_s, self.heard_s)
            account.note(
                self.name, [f for f in findings if (self.name, f.job) in account.parts or _holds(f, meters, key)]
            )

    def _actionable(self) -> list[Finding]:
        return [finding for finding in self.findings.all if finding.advice.actionable]

    def _findings_on(self, meter: WasteMeter, findings: Sequence[Finding]) -> list[Finding]:
        """A straggler slows every GPU of its job, on every host."""
        index = meter.track.index
        own = [
            finding
            for finding in findings
            if (finding.job in meter.tenants if finding.job else (finding.until_s or self.time_s) > meter.until_s)
            and index in finding.gpus
        ]
        accounts = (self.fleet.accounts.jobs[key] for key in meter.jobs)
        return own + [finding for account in accounts for lags in account.lags.values() for finding in lags]


def _serves(seen: Observation) -> bool:
    if not (seen.job and seen.tracks):
        return False
    return bool(seen.server) or (seen.may_serve and (bool(seen.job.commands) or rests_like_a_server(seen)))


def _holds(finding: Finding, meters: Sequence[WasteMeter], key: str) -> bool:
    """A finding on a shared GPU is no single job's, and is told to each."""
    is_open = finding.job is None and finding.until_s is None
    return is_open and any(key in meter.jobs and meter.track.index in finding.gpus for meter in meters)
