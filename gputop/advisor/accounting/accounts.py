"""The GPU time of each job and each user in a fleet, in bounded memory."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from gputop.advisor.accounting.ledger import GpuTime, total
from gputop.advisor.accounting.waste import saved_share
from gputop.advisor.advice import SEVERITIES
from gputop.advisor.findings import Finding
from gputop.advisor.session.job import Job
from gputop.rule_list import RULES
from gputop.samples import Process

JOBS_KEPT, DROPPED_AT_ONCE = 2000, 200  # the ended jobs that wasted least go first, and still count for their users
USERS_KEPT = 2000
OTHER_USERS = "(others)"
PARTS_KEPT = 4096  # of a job that is restarted again and again
FINDINGS_KEPT = 4  # of one job on one host


@dataclass(eq=False)
class Account:
    """One job across all of its hosts: the GPU time booked to it, and its findings."""

    key: str  # see `job_key`
    process: Process  # the first of its processes that was seen on a GPU
    began_s: float
    seen_s: float  # when it was last seen running
    booked: GpuTime = field(default_factory=GpuTime)
    gpus: set[tuple[str, int]] = field(default_factory=set)  # host and index
    parts: dict[tuple[str, str], None] = field(default_factory=dict)  # an ordered set of (host, its job id there)
    findings: dict[str, list[Finding]] = field(default_factory=dict)  # by host
    stragglers: dict[str, list[Finding]] = field(default_factory=dict)  # its straggler findings, by host
    slurm_job: str | None = None

    @property
    def user(self) -> str | None:
        return self.process.user

    @property
    def name(self) -> str:
        """The best name there is for the job: the scheduler's, its command, its Slurm id, or else its pid."""
        fallback = f"Slurm job {self.slurm_job}" if self.slurm_job else self.process.label
        return self.process.name or self.process.command or fallback

    def set_findings(self, host: str, findings: Sequence[Finding]) -> None:
        """Keep the most severe of the job's findings on one host.

        Optional advice, which only offers a trade-off, is left out unless it is about an inference server.
        """
        problems = (finding for finding in findings if not RULES[finding.advice.rule].is_optional or finding.server)
        self.findings[host] = sorted(problems, key=_most_severe_first)[:FINDINGS_KEPT]

    def main_finding(self, gpu_time: GpuTime, current: bool = False) -> Finding | None:
        """Return the finding that best explains the main cause of waste in `gpu_time`, or else the most severe one.

        With `current`, findings that have ended do not count.
        """
        findings = list(chain.from_iterable(self.findings.values()))
        if current:
            findings = [finding for finding in findings if finding.until_s is None]
        cause = gpu_time.main_cause
        if explanations := [finding for finding in findings if _explains(finding, cause)]:
            return min(explanations, key=_best_explanation_first)
        return min(findings, key=_most_severe_first, default=None)


def _explains(finding: Finding, cause: str | None) -> bool:
    """Return whether the finding's rule is about that cause of wasted GPU time, such as "idle".

    The cause "slow" is work that could have run faster, so any rule that finds a slowdown explains it.
    """
    rule = RULES[finding.advice.rule]
    return rule.slowdown is not None if cause == "slow" else cause in rule.explains_waste


def _most_severe_first(finding: Finding) -> tuple[int, float]:
    """Return a sort key: by severity, and then the finding that held longest."""
    return SEVERITIES.index(finding.advice.severity), -finding.held_s


def _best_explanation_first(finding: Finding) -> tuple[float, ...]:
    """Return a sort key: a straggler first, as it slows the whole job, then by time saved, then by severity."""
    return finding.advice.rule != "straggler", -saved_share(finding), *_most_severe_first(finding)


class Accounts:
    """The booked GPU time of a fleet's jobs and users, and of the GPUs that had no job."""

    def __init__(self) -> None:
        self.jobs: dict[str, Account] = {}
        self.users: dict[str | None, GpuTime] = defaultdict(GpuTime)
        self.unused: dict[str, GpuTime] = defaultdict(GpuTime)  # by host: time in which a GPU had no known job
        self.jobs_dropped = 0

    def open(self, key: str, job: Job, time_s: float) -> Account:
        """Return the account of GPU time for a fleet-wide job `key`, creating it if need be.

        Record that `job`, which is that job's part on one host, was running at `time_s`.
        """
        if key not in self.jobs:
            gpu_pids = {placed.pid for placed in job.placements}
            process = next((process for process in job.processes if process.pid in gpu_pids), job.root)
            self.jobs[key] = Account(key, process, time_s, time_s, slurm_job=job.slurm_job)
        account = self.jobs[key]
        account.seen_s = max(account.seen_s, time_s)
        if len(account.parts) < PARTS_KEPT:
            account.parts[job.host or "", job.id] = None
        return account

    def book(self, host: str, job_keys: Sequence[str], gpu_time: GpuTime) -> None:
        """Charge one GPU's time to its jobs and their users in equal parts or, if it had no job, to its host."""
        if not job_keys:
            self.unused[host] = total((self.unused[host], gpu_time))
        for key in job_keys:
            account, part = self.jobs[key], gpu_time.scaled(1 / len(job_keys))
            user = account.user if account.user in self.users or len(self.users) < USERS_KEPT else OTHER_USERS
            account.booked = total((account.booked, part))
            self.users[user] = total((self.users[user], part))

    def drop_ended_jobs(self, running_keys: set[str]) -> None:
        """Forget the ended jobs that wasted least, until well under `JOBS_KEPT` of them are left."""
        ended = [account for account in self.jobs.values() if account.key not in running_keys]
        ended.sort(key=lambda account: (account.booked.wasted_usd, account.booked.wasted_s))
        for account in ended[: max(len(ended) - JOBS_KEPT + DROPPED_AT_ONCE, 0)]:
            del self.jobs[account.key]
            self.jobs_dropped += 1
