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
MIN_READINGS_BETWEEN_RUNS, MAX_READINGS_BETWEEN_RUNS = 10, 30


class Fleet(FleetState):
    """The sessions of several hosts. `add` passes each sample to its host's session."""

    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        super().__init__(origin, config, catalog, users)
        self.sessions: dict[str, FleetHost] = {}  # by host, in the order of their names

    @property
    def silent(self) -> list[FleetHost]:
        """The hosts that do not answer, except those on which the watched job or pods just no longer run."""
        return [
            session for session in self.sessions.values() if not (session.is_answering or session.host.work_has_left)
        ]

    @property
    def first(self) -> FleetHost:
        """The first host that has ever answered, or else the first of all. Times are shown in its time zone."""
        return min(self.sessions.values(), key=lambda session: session.answered_at_s is None)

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
            meters = (meter for session in self.sessions.values() for meter in session.meters.values())
            self.accounts.drop_ended_jobs(running_keys={key for meter in meters for key in meter.jobs})

    def _add_host(self, name: str) -> None:
        """Start a session for a new host, and keep the sessions in the order of their names."""
        sessions = self.sessions | {name: FleetHost(self, name)}
        self.sessions = {host: sessions[host] for host in sorted(sessions, key=natural_order)}
        self.host_count = len(sessions)

    def skim_if_long(self, done_share: float) -> None:
        """Start skimming, which runs the rules less often, if the recording is too long to run them as usual.

        `done_share` is the part of it that has been added so far, from which its whole length is estimated.
        """
        if not done_share:
            return
        total_rule_runs = min(self.samples, len(self.sessions) * self.duration_s / ADVISE_EVERY_S) / done_share
        readings_between_runs = min(round(total_rule_runs / SKIMMED_RULE_RUNS), MAX_READINGS_BETWEEN_RUNS)
        if readings_between_runs > 1:
            self.skim = Skim(max(readings_between_runs, MIN_READINGS_BETWEEN_RUNS))

    def stop_skimming(self) -> None:
        """Stop skipping runs of the rules, as is done for a long recording, and bring each host's advice up to date."""
        if self.skim:
            self.skim = None
            for session in self.sessions.values():
                session.catch_up()


def fleet_marks(fleet: Fleet) -> list[Mark]:
    """Return the events on the fleet's timeline, oldest first.

    With several hosts, only warnings and worse are included, because the rest would crowd it.
    """
    if len(fleet.sessions) == 1:
        return marks(fleet.first)
    timeline = [mark for session in fleet.sessions.values() for mark in _warning_marks(session)]
    return sorted(timeline, key=lambda mark: mark.time_s)


def _warning_marks(session: FleetHost) -> Iterator[Mark]:
    """Yield one host's timeline entries of at least a warning, each naming the host once, and without GPU indices."""
    already_name_host = {
        (onset.time_s, finding.advice.rule, finding.job)
        for finding in session.findings.all
        for onset in finding.onsets
        if onset.title_names_host
    }
    for mark in marks(session):
        if at_least(mark.severity, "warning"):
            names_host = (mark.time_s, mark.rule, mark.job) in already_name_host
            yield mark._replace(text=mark.text if names_host else f"{session.name}: {mark.text}", gpus=())
