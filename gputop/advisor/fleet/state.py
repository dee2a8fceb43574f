"""What the hosts of a fleet share."""

from collections.abc import Collection

from gputop.advisor.accounting.accounts import Accounts
from gputop.advisor.fleet.job_parts import PartsByJob
from gputop.advisor.session.skim import Skim
from gputop.catalog import Catalog
from gputop.config import Config
from gputop.samples import Origin

LARGE_FROM_HOSTS = 24  # up to here, each host is advised on and remembered as it would be alone
MIN_SHARE_KEPT = 1 / 6  # of the history: ten minutes at 1 s, which is as far as phases look back


class FleetState:
    """The settings, clock, accounts and multi-host jobs that every host of a fleet reads. `Fleet` adds the hosts."""

    def __init__(self, origin: Origin, config: Config, catalog: Catalog, users: Collection[str] = ()) -> None:
        """Start with no hosts. `origin` says where the samples come from."""
        self.origin, self.config, self.catalog = origin, config, catalog
        self.users = users  # those that -u names; empty means everyone
        self.began_s = self.time_s = 0.0
        self.samples = self.host_count = 0
        self.parts_by_job: PartsByJob = {}
        self.accounts = Accounts()
        self.skim: Skim | None = None  # set for a long recording: hosts leave up to its `gap` between rule runs

    @property
    def duration_s(self) -> float:
        return round(self.time_s - self.began_s, 3)

    @property
    def is_large(self) -> bool:
        """Whether there are so many hosts that each must run its rules less often and remember less."""
        return self.host_count > LARGE_FROM_HOSTS

    @property
    def share_kept(self) -> float:
        """The share of its usual history and ended jobs that each host keeps, so that a large fleet fits in memory."""
        return max(min(LARGE_FROM_HOSTS / self.host_count, 1), MIN_SHARE_KEPT)

    def shows_user(self, user: str | None) -> bool:
        """Return whether the user passes the -u filter."""
        return not self.users or user in self.users
