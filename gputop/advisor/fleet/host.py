"""One host of a fleet: a session that knows its jobs' other hosts, and books its GPU time to the fleet's accounts."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gputop.advisor.accounting.billing import hourly_price
from gputop.advisor.accounting.waste import WasteMeter
from gputop.advisor.advice import Advice
from gputop.advisor.findings import Finding
from gputop.advisor.fleet.cross_host_rules import CrossHostRules, has_stopped
from gputop.advisor.fleet.job_parts import JobPart, SharedKey, job_key, observation_key, other_parts, rank_commands
from gputop.advisor.fleet.state import FleetState
from gputop.advisor.observation import Observation
from gputop.advisor.rules import RuleFunction, advise
from gputop.advisor.rules.input_starved import rests_like_a_server
from gputop.advisor.session.history import READINGS_KEPT
from gputop.advisor.session.session import ENDED_JOBS_KEPT, Session
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Sample

UNBOOKED_READINGS, BOOKED_AT_ONCE = 90, 30  # the newest readings stay unbooked, as phases and findings are known late
LARGE_FLEET_EVERY_S = 10  # the interval of the rules in a large fleet
TURNS = 1000  # the hosts of a large fleet are spread over this many moments in that interval
# While skimming, the rules wait for this share of the time since the host's jobs last changed. The wait is at least
# the second share of the skim's gap, and at most the whole gap.
SKIM_BACKOFF_SHARE, MIN_GAP_SHARE = 0.5, 0.2


class FleetHost(Session):
    """The session of one host in a fleet."""

    def __init__(self, fleet: FleetState, name: str) -> None:
        super().__init__(fleet.origin, fleet.config, fleet.catalog, fleet.users)
        self.fleet, self.name = fleet, name
        self.meters: dict[int, WasteMeter] = {}  # by GPU index
        self.answered_at_s: float | None = None  # when it last answered
        self._answering_since_s = 0.0
        self._parts: dict[SharedKey, JobPart] = {}
        self._serving_gpus: set[int] = set()  # those that looked like a server's at the last run of the rules
        self._rules_ran_s = self._jobs_changed_s = 0.0
        self._reviewed_s: float | None = None  # None once the meters' `recent` and `now` are out of date

    @property
    def is_answering(self) -> bool:
        """Whether the host answers now."""
        return self.host.status == "ok"

    @property
    def silent_s(self) -> float:
        """The time since the host last answered or, if it never has, since it was first tried."""
        return self.fleet.time_s - (self.began_s if self.answered_at_s is None else self.answered_at_s)

    def add(self, sample: Sample) -> None:
        """Add the host's next sample. When the host stops answering, its GPU time so far is charged to its jobs."""
        if sample.host.status == "ok":
            self._account_for_unread_time(sample.time_s)
            self.answered_at_s = sample.time_s
        elif self.is_answering:
            self._book(list(self.meters.values()), keep=0)
            self._reviewed_s = None
        super().add(sample)

    def _account_for_unread_time(self, time_s: float) -> None:
        """Account for the time since the previous sample, now that the host has answered at `time_s`.

        If the host was unreachable until now, that time is skipped. Otherwise it is waste for each GPU that is lost.
        """
        if not self.is_answering:
            self._answering_since_s = time_s
            for meter in self.meters.values():
                meter.booked_until_s = time_s
            return
        for meter in self.meters.values():
            if meter.track.gpu.status == "lost":
                meter.add_lost_time(self.time_s, time_s)

    def review(self, exactly: bool) -> None:
        """Refresh each GPU's provisional figures of waste, and its jobs' findings, if they are out of date.

        They are if the rules have run since the last refresh or, with `exactly`, if any sample has come.
        """
        needed_s = self.time_s if exactly else self._rules_ran_s
        if self._reviewed_s is not None and self._reviewed_s >= needed_s:
            return
        self._reviewed_s, findings = self.time_s, self._actionable_findings()
        for meter in self.meters.values():
            meter.review(self._findings_on(meter, findings), self.is_answering)
        self._update_accounts(list(self.meters.values()), findings)

    def catch_up(self) -> None:
        """Run the rules if samples have come since their last run, and schedule their next run.

        This is called when the fleet stops skipping runs of the rules to get through a long recording.
        """
        if self.is_answering and self._rules_ran_s < self.time_s:
            self._advise()
        self._advice_due_s = self._next_advice_s()

    def _should_run_rules(self) -> bool:
        """Return whether the rules are due.

        While runs are skipped in a long recording (`fleet.skim`), they are also due as soon as a stalled GPU resumes.
        """
        if super()._should_run_rules():
            return True
        return self.fleet.skim is not None and any(
            track.phase.name == "stalled" and track.activity.state == "working" for track in self.tracks
        )

    def _next_advice_s(self) -> float:
        """Return when the rules are next due, which is later than usual in a large fleet or a long recording.

        In a long recording (`fleet.skim`), the wait grows with the time since the host's jobs last changed, up to
        `skim.gap` readings.
        """
        if self.fleet.skim and self.tracks:
            longest_wait_s = self.fleet.skim.gap * self.tracks[0].history.interval_s
            backoff_s = SKIM_BACKOFF_SHARE * (self.time_s - self._jobs_changed_s)
            return self.time_s + min(max(backoff_s, MIN_GAP_SHARE * longest_wait_s), longest_wait_s)
        if not self.fleet.is_large:
            return super()._next_advice_s()
        # A hash of its name gives each host a fixed turn, so that they do not all run their rules at once.
        turn_s = zlib.crc32(ascii(self.name).encode()) % TURNS * LARGE_FLEET_EVERY_S / TURNS
        return self.time_s + LARGE_FLEET_EVERY_S - (self.time_s - turn_s) % LARGE_FLEET_EVERY_S

    def _advise(self) -> None:
        """Run the rules, and charge the GPU time whose category is now final to the jobs' accounts.

        Then limit how much history this host keeps, which is less in a large fleet.
        """
        super()._advise()
        self._rules_ran_s = self.time_s
        self._update_meters()
        self._share_stragglers()
        meters = self.meters.values()
        self._book([meter for meter in meters if meter.track.gpu.status == "lost"], keep=0)
        due_meters = [meter for meter in meters if meter.unbooked_readings >= UNBOOKED_READINGS + BOOKED_AT_ONCE]
        self._book(due_meters, keep=UNBOOKED_READINGS)
        share_kept = self.fleet.share_kept
        self.ended_jobs_kept = round(share_kept * ENDED_JOBS_KEPT)
        for track in self.tracks:
            track.history.readings_kept = round(share_kept * READINGS_KEPT)

    def _judge(self, observations: Sequence[Observation]) -> list[tuple[Observation, Mapping[str, Advice]]]:
        """Return each observed job or GPU with its advice by rule id.

        This also publishes the host's part of each job to the fleet. If a job has parts on other hosts, some rules are
        replaced by versions that look at those too.
        """
        self._serving_gpus = {
            track.index for observation in filter(_looks_like_server, observations) for track in observation.tracks
        }
        observations_by_key: dict[SharedKey, list[Observation]] = defaultdict(list)
        for observation in observations:
            if key := observation_key(observation):
                observations_by_key[key].append(observation)
        self._publish_parts({key: self._part_of(group) for key, group in observations_by_key.items()})
        replacements: dict[Observation, Mapping[RuleFunction, RuleFunction]] = {}
        for key, group in observations_by_key.items():
            if others := other_parts(key, self._parts[key], self.fleet.parts_by_job):
                rules = CrossHostRules(group[0], self._parts[key], others, is_one_job=key.source != "guess")
                replacements |= dict.fromkeys(group, rules.replacements)
        return [(observation, advise(observation, replacements.get(observation))) for observation in observations]

    def _publish_parts(self, parts: dict[SharedKey, JobPart]) -> None:
        """Replace this host's parts of jobs in the fleet's index, where the other hosts look them up."""
        parts_by_job = self.fleet.parts_by_job
        for key in self._parts.keys() - parts.keys():
            del parts_by_job[key][self.name]
            if not parts_by_job[key]:
                del parts_by_job[key]
        for key, part in parts.items():
            parts_by_job.setdefault(key, {})[self.name] = part
        self._parts = parts

    def _part_of(self, observations: Sequence[Observation]) -> JobPart:
        """Return what other hosts need to know about one job's GPUs on this host, from the observations of them."""
        tracks = [track for observation in observations for track in observation.working]
        jobs = [observation.job for observation in observations if observation.job]
        return JobPart(
            session=self,
            tracks=tracks,
            commands=frozenset().union(*map(rank_commands, jobs)),
            has_stopped=all(map(has_stopped, observations)),
            is_waiting=any(track.activity.state == "waiting" for track in tracks),
            straggler_advice=self._open_straggler_advice({job.id for job in jobs}),
        )

    def _open_straggler_advice(self, job_ids: set[str]) -> Advice | None:
        """Return the advice of an open straggler finding on those jobs, or None.

        It is read from the findings because they stay open when the rule misses the straggler for a moment.
        """
        for finding in self.findings.current:
            if finding.advice.rule == "straggler" and finding.advice.actionable and finding.job in job_ids:
                return finding.advice
        return None

    def _share_stragglers(self) -> None:
        """Put this host's straggler findings on their jobs' accounts, so that the other hosts count the loss too."""
        stragglers = [finding for finding in self._actionable_findings() if finding.advice.rule == "straggler"]
        if not stragglers:
            return
        for key in {key for meter in self.meters.values() for key in meter.jobs}:
            account = self.fleet.accounts.jobs[key]
            if own := [finding for finding in stragglers if (self.name, finding.job) in account.parts]:
                account.stragglers[self.name] = own

    def _update_meters(self) -> None:
        """Tell each GPU's meter, which counts its wasted time, its present card, jobs and price.

        If the card or the jobs have changed, the time until now is first charged to the previous jobs.
        """
        self._book([meter for index, meter in self.meters.items() if meter.track is not self._tracks[index]], keep=0)
        # The newest reading already belongs to the new jobs.
        self._book([meter for meter in self.meters.values() if meter.tenants != meter.track.tenants], keep=1)
        job_keys = {job.id: job_key(job) for job in self.jobs.values()}
        billing = self.billing
        for track in self.tracks:
            meter = self._meter_for(track)
            meter.usd_per_hour = hourly_price(track, billing)
            meter.runs_server |= track.index in self._serving_gpus
            meter.jobs = tuple(sorted({job_keys[job_id] for job_id in track.tenants}))
            for job_id in track.tenants:
                account = self.fleet.accounts.open(job_keys[job_id], self.jobs[job_id], self.time_s)
                account.gpus.add((self.name, track.index))

    def _meter_for(self, track: GpuTrack) -> WasteMeter:
        """Return the GPU's meter of wasted time, created if need be, and set to its present card and jobs.

        A change of either reschedules the rules, which in a long recording run more often just after a change.
        """
        if track.index not in self.meters:
            self.meters[track.index] = WasteMeter(track)
        meter = self.meters[track.index]
        if meter.tenants != track.tenants or meter.track is not track or not self._jobs_changed_s:
            meter.track, meter.tenants, meter.runs_server = track, track.tenants, False
            self._jobs_changed_s = self.time_s
            self._advice_due_s = self._next_advice_s()
        return meter

    def _book(self, meters: Sequence[WasteMeter], keep: int) -> None:
        """Add each GPU's readings, except the newest `keep`, to its totals, and charge that time to its jobs."""
        if not meters:
            return
        self._reviewed_s = None
        findings = self._actionable_findings()
        for meter in meters:
            booking = meter.book(self._findings_on(meter, findings), keep)
            self.fleet.accounts.book(self.name, meter.jobs, booking.time)
        self._update_accounts(meters, findings)

    def _update_accounts(self, meters: Sequence[WasteMeter], findings: Sequence[Finding]) -> None:
        """Update the fleet's record of each job on these meters' GPUs: its findings here, and when it was last seen."""
        for key in {key for meter in meters for key in meter.jobs}:
            account = self.fleet.accounts.jobs[key]
            # The first answer after a silence does not count: the job may have ended meanwhile.
            if self.answered_at_s and self.answered_at_s > self._answering_since_s:
                account.seen_s = max(account.seen_s, self.answered_at_s)
            gpus = {meter.track.index for meter in meters if key in meter.jobs}
            own = [
                finding
                for finding in findings
                if (self.name, finding.job) in account.parts or _is_open_on_gpus(finding, gpus)
            ]
            account.set_findings(self.name, own)

    def _actionable_findings(self) -> list[Finding]:
        return [finding for finding in self.findings.all if finding.advice.actionable]

    def _findings_on(self, meter: WasteMeter, findings: Sequence[Finding]) -> list[Finding]:
        """Return the findings that bear on the GPU time that the meter has yet to count.

        Straggler findings on any host of the GPU's jobs are included, because a straggler slows every rank.
        """
        relevant = [finding for finding in findings if self._affects(finding, meter)]
        for key in meter.jobs:
            for stragglers in self.fleet.accounts.jobs[key].stragglers.values():
                relevant += stragglers
        return relevant

    def _affects(self, finding: Finding, meter: WasteMeter) -> bool:
        """Return whether a finding is about the meter's GPU, and bears on the time that it has yet to count.

        A job's finding does if that job is on the GPU now. Any other does if it held during that time.
        """
        if finding.job:
            is_current = finding.job in meter.tenants
        else:
            is_current = (finding.until_s or self.time_s) > meter.booked_until_s
        return is_current and meter.track.index in finding.gpus


def _looks_like_server(observation: Observation) -> bool:
    """Return whether the job is a known inference server, or looks like one.

    It looks like one by its command line or, if that is hidden, by nearly full memory and irregular idle spells.
    """
    if not (observation.job and observation.tracks):
        return False
    if observation.server:
        return True
    return observation.may_serve and (bool(observation.job.commands) or rests_like_a_server(observation))


def _is_open_on_gpus(finding: Finding, gpus: set[int]) -> bool:
    """Return whether an open finding that belongs to no single job, as on a shared GPU, is about one of those GPUs."""
    return finding.job is None and finding.until_s is None and not gpus.isdisjoint(finding.gpus)
