"""A running fold over the samples of several hosts: a session for each."""

from collections.abc import Collection

from gputop.advisor.accounting.accounts import JOBS_KEPT, Accounts
from gputop.advisor.advice import at_least
from gputop.advisor.fleet.member import FleetHost
from gputop.advisor.fleet.spans import Spans
from gputop.advisor.session.marks import Mark, marks
from gputop.advisor.session.session import ADVISE_EVERY_S
from gputop.advisor.session.skim import Skim
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Origin, Sample
from gputop.units import natural_order

LARGE_FROM_HOSTS = 24  # up to here, each host is advised on and remembered as it would be alone
LEAST_SHARE_KEPT = 1 / 6  # of the history: ten minutes at 1 s, which is as far as phases look back
ROOM_EVERY = 1000  # samples
LOOKS = 1000  # runs of a host's rules, in about five seconds
SHORTEST_GAP, LONGEST_GAP = 10, 30  # in readings, when skimming


class Fleet:
    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        self.origin, self.config, self.catalog, self.users = origin, config, catalog, users
        self.sessions: dict[str, FleetHost] = {}  # by host, in the order of their names
        self.began_s = self.time_s = 0.0
        self.samples = 0
        self.spans: Spans = {}
        self.accounts = Accounts()
        self.skim: Skim | None = None  # only its gap counts: each host paces its own rules

    @property
    def duration_s(self) -> float:
        return round(self.time_s - self.began_s, 3)

    @property
    def is_large(self) -> bool:
        return len(self.sessions) > LARGE_FROM_HOSTS

    @property
    def share_kept(self) -> float:
        return max(min(LARGE_FROM_HOSTS / len(self.sessions), 1), LEAST_SHARE_KEPT)

    @property
    def silent(self) -> list[FleetHost]:
        return [member for member in self.sessions.values() if not (member.is_heard or member.host.has_left)]

    @property
    def first(self) -> FleetHost:
        """The host whose time zone is shown."""
        return min(self.sessions.values(), key=lambda member: member.heard_s is None)

    def add(self, sample: Sample) -> None:
        self.began_s = min(self.began_s, sample.time_s) if self.samples else sample.time_s
        self.time_s = max(self.time_s, sample.time_s)
        self.samples += 1
        if sample.host.simulated and not self.origin.simulated:
            self.origin = self.origin._replace(simulated=True, about=f"{sample.host.name} sends simulated data.")
            for session in self.sessions.values():
                session.origin = self.origin
        if (name := sample.host.name or "") not in self.sessions:
            sessions = self.sessions | {name: FleetHost(self, name)}
            self.sessions = {name: sessions[name] for name in sorted(sessions, key=natural_order)}
        self.sessions[name].add(sample)
        if self.samples % ROOM_EVERY == 0 and len(self.accounts.jobs) > JOBS_KEPT:
            meters = (meter for member in self.sessions.values() for meter in member.meters.values())
            self.accounts.make_room({key for meter in meters for key in meter.jobs})

    def skim_if_long(self, done_share: float) -> None:
        """Takes how much of a recording this is so far."""
        looks = min(self.samples, len(self.sessions) * self.duration_s / ADVISE_EVERY_S)
        if done_share and (gap := min(round(looks / done_share / LOOKS), LONGEST_GAP)) > 1:
            self.skim = Skim(max(gap, SHORTEST_GAP))

    def stop_skimming(self) -> None:
        """Brings the advice up to date."""
        if self.skim:
            self.skim = None
            for member in self.sessions.values():
                member.catch_up()


def fleet_marks(fleet: Fleet) -> list[Mark]:
    """Oldest first. Of several hosts only the trouble, or a replay's bar would be all marks."""
    if len(fleet.sessions) == 1:
        return marks(fleet.first)
    found = [
        mark._replace(text=mark.text if name in mark.text else f"{name}: {mark.text}", gpus=())
        for name, member in fleet.sessions.items()
        for mark in marks(member)
        if at_least(mark.severity, "warning")
    ]
    return sorted(found, key=lambda mark: mark.time_s)
