"""A fleet: the samples of several hosts, added in order, with a session for each host."""

from collections.abc import Collection, Iterator

from gputop.advisor.accounting.accounts import JOBS_KEPT
from gputop.advisor.advice import at_least
from gputop.advisor.fleet.host import FleetHost
from gputop.advisor.fleet.state import FleetState
from gputop.advisor.session.marks import Mark, marks
from gputop.advisor.session.session import ADVISE_EVERY_S
from gputop.advisor.session.skim import Skim
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Origin, Sample
from gputop.units import natural_order

DROP_JOBS_EVERY_SAMPLES = 1000
SKIMMED_RULE_RUNS = 1000  # skimming aims at this many runs of a host's rules, which take about five seconds
SHORTEST_GAP, LONGEST_GAP = 10, 30  # in readings between those runs


class Fleet(FleetState):
    """The sessions of several hosts. `add` passes each sample to its host's session."""

    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        super().__init__(origin, config, catalog, users)
        self.sessions: dict[str, FleetHost] = {}  # by host, in the order of their names

    @property
    def silent(self) -> list[FleetHost]:
        """The hosts that should answer and do not."""
        return [member for member in self.sessions.values() if not (member.is_answering or member.host.work_has_left)]

    @property
    def first(self) -> FleetHost:
        """The first host that has ever answered, or else the first of all. Times are shown in its time zone."""
        return min(self.sessions.values(), key=lambda member: member.answered_at_s is None)

    def add(self, sample: Sample) -> None:
        """Add a sample to the session of its host, which is started if the host is new."""
        self.began_s = min(self.began_s, sample.time_s) if self.samples else sample.time_s
        self.time_s = max(self.time_s, sample.time_s)
        self.samples += 1
        if sample.host.simulated and not self.origin.simulated:
            self.origin = self.origin._replace(simulated=True, about=f"{sample.host.name} sends simulated data.")
            for session in self.sessions.values():
                session.origin = self.origin
        name = sample.host.name or ""
        if name not in self.sessions:
            self._add_host(name)
        self.sessions[name].add(sample)
        if self.samples % DROP_JOBS_EVERY_SAMPLES == 0 and len(self.accounts.jobs) > JOBS_KEPT:
            meters = (meter for member in self.sessions.values() for meter in member.meters.values())
            self.accounts.drop_ended_jobs(running_keys={key for meter in meters for key in meter.jobs})

    def _add_host(self, name: str) -> None:
        """Start a session for a new host, and keep the sessions in the order of their names."""
        sessions = self.sessions | {name: FleetHost(self, name)}
        self.sessions = {host: sessions[host] for host in sorted(sessions, key=natural_order)}
        self.host_count = len(sessions)

    def skim_if_long(self, done_share: float) -> None:
        """Start skimming if the recording, of which `done_share` has been added, is too long to judge in full."""
        rule_runs = min(self.samples, len(self.sessions) * self.duration_s / ADVISE_EVERY_S)
        if done_share and (gap := min(round(rule_runs / done_share / SKIMMED_RULE_RUNS), LONGEST_GAP)) > 1:
            self.skim = Skim(max(gap, SHORTEST_GAP))

    def stop_skimming(self) -> None:
        """Stop skimming, and run each host's rules so that the advice is up to date."""
        if self.skim:
            self.skim = None
            for member in self.sessions.values():
                member.catch_up()


def fleet_marks(fleet: Fleet) -> list[Mark]:
    """Return the fleet's marks, oldest first. Of several hosts only warnings and worse count, or they would crowd."""
    if len(fleet.sessions) == 1:
        return marks(fleet.first)
    timeline = [mark for member in fleet.sessions.values() for mark in _warning_marks(member)]
    return sorted(timeline, key=lambda mark: mark.time_s)


def _warning_marks(member: FleetHost) -> Iterator[Mark]:
    """Yield one host's marks of at least a warning, each with the host's name in its text once, and without GPUs."""
    already_name_host = {
        (onset.time_s, finding.advice.rule, finding.job)
        for finding in member.findings.all
        for onset in finding.onsets
        if onset.title_names_host
    }
    for mark in marks(member):
        if at_least(mark.severity, "warning"):
            names_host = (mark.time_s, mark.rule, mark.job) in already_name_host
            yield mark._replace(text=mark.text if names_host else f"{member.name}: {mark.text}", gpus=())
