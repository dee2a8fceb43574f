"""Each job's and each user's share of the waste, in bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gputop.advisor.accounting.waste import SLOWING, GpuTime, saved_share, total
from gputop.advisor.advice import SEVERITIES
from gputop.advisor.findings import Finding
from gputop.advisor.session.job import Job
from gputop.samples import Process

JOBS_KEPT, DROPPED_AT_ONCE = 2000, 200  # the ended jobs that wasted least go first, and still count for their users
USERS_KEPT = 2000
OTHER_USERS = "(others)"
PARTS_KEPT = 4096  # of a job that is restarted again and again
FINDINGS_KEPT = 4  # of one job on one host
NO_NEWS = ("gpu-upgrade", "power-cap")
_EXPLAINED_BY = {
    "idle": ("idle-holder", "hang"),
    "stalled": ("hang",),
    "gaps": ("input-starved", "straggler"),
    "paused": ("pause-overhead",),
    "lost": ("gpu-fault",),
    "slow": SLOWING,
}


@dataclass(eq=False)
class Account:
    """A job, on all of its hosts."""

    key: str
    process: Process  # the first that was seen of it
    began_s: float
    seen_s: float
    booked: GpuTime = field(default_factory=GpuTime)
    gpus: set[tuple[str, int]] = field(default_factory=set)
    parts: dict[tuple[str, str], None] = field(default_factory=dict)  # its hosts, each with the id that it has there
    findings: dict[str, list[Finding]] = field(default_factory=dict)  # by host
    lags: dict[str, list[Finding]] = field(default_factory=dict)  # its stragglers, by host
    slurm_job: str | None = None

    @property
    def user(self) -> str | None:
        return self.process.user

    @property
    def name(self) -> str:
        process = self.process
        return process.name or process.command or (self.slurm_job and f"Slurm job {self.slurm_job}") or process.label

    def note(self, host: str, findings: Sequence[Finding]) -> None:
        news = (finding for finding in findings if finding.advice.rule not in NO_NEWS or finding.server)
        self.findings[host] = sorted(news, key=_weight)[:FINDINGS_KEPT]

    def main_finding(self, spend: GpuTime, current: bool = False) -> Finding | None:
        """The one that explains most of that waste, or else the most severe."""
        found = [f for each in self.findings.values() for f in each if not current or f.until_s is None]
        rules = _EXPLAINED_BY.get(spend.main_cause or "", ())
        if explaining := [finding for finding in found if finding.advice.rule in rules]:
            return min(explaining, key=lambda f: (f.advice.rule != "straggler", -saved_share(f), *_weight(f)))
        return min(found, key=_weight, default=None)


def _weight(finding: Finding) -> tuple[int, float]:
    return SEVERITIES.index(finding.advice.severity), -finding.held_s


class Accounts:
    def __init__(self) -> None:
        self.jobs: dict[str, Account] = {}
        self.users: dict[str | None, GpuTime] = defaultdict(GpuTime)
        self.unused: dict[str, GpuTime] = defaultdict(GpuTime)  # by host: GPUs that no job is known on
        self.jobs_dropped = 0

    def open(self, key: str, job: Job, time_s: float) -> Account:
        if key not in self.jobs:
            on_gpu = {placed.pid for placed in job.placements}
            process = next((process for process in job.processes if process.pid in on_gpu), job.root)
            self.jobs[key] = Account(key, process, time_s, time_s, slurm_job=job.slurm_job)
        account = self.jobs[key]
        account.seen_s = max(account.seen_s, time_s)
        if len(account.parts) < PARTS_KEPT:
            account.parts[job.host or "", job.id] = None
        return account

    def book(self, host: str, keys: Sequence[str], spend: GpuTime) -> None:
        """Jobs that share a GPU take equal parts."""
        if not keys:
            self.unused[host] = total((self.unused[host], spend))
        for account in map(self.jobs.__getitem__, keys):
            part = spend.scaled(1 / len(keys))
            user = account.user if account.user in self.users or len(self.users) < USERS_KEPT else OTHER_USERS
            account.booked, self.users[user] = total((account.booked, part)), total((self.users[user], part))

    def make_room(self, running: set[str]) -> None:
        ended = [account for account in self.jobs.values() if account.key not in running]
        ended.sort(key=lambda account: (account.booked.wasted_usd, account.booked.wasted_s))
        for account in ended[: max(len(ended) - JOBS_KEPT + DROPPED_AT_ONCE, 0)]:
            del self.jobs[account.key]
            self.jobs_dropped += 1
