"""Each probed job's steps through a whole session, in bounded memory.

The reports are running totals, so dropping some of them loses detail but no steps.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Step, step_between, timing_of
from gputop.samples import ProbeCounts

MOST_REPORTS = 512  # when they are used up, every other one goes
REPORT_LAG_S = 2  # a recording that began with its job may see the first report this late


class StepTotals(NamedTuple):
    """The steps of one process from one report to the next. Times are since the session's start."""

    from_s: float
    until_s: float
    step: Step

    @property
    def seconds(self) -> float:
        """The time that these steps took in all."""
        return self.step.steps * self.step.step_s

    def total(self, field: str) -> float:
        """Return the sum of a field of `Step` over these steps or, for "steps", their number."""
        if field == "steps":
            return self.step.steps
        return self.step.steps * (getattr(self.step, field) or 0)


class _Report(NamedTuple):
    """A probe's running totals at a time since the session's start."""

    time_s: float
    counts: ProbeCounts


class _ThinnedReports:
    """The reports of one process on one model. When there are too many, every other one is dropped."""

    def __init__(self, model_number: int | None) -> None:
        self.model_number = model_number
        self.kept: list[_Report] = []  # the last is always the latest
        self._keep_every, self._added_since_thinning = 1, 0

    def add(self, time_s: float, counts: ProbeCounts) -> None:
        """Add a process's running totals if they have new steps, keeping only one report in `_keep_every`.

        The latest is always kept, until the next replaces it. When there are too many, every other one is dropped. If
        the job's steps all fall within the session, the series begins with a report of zeros at their start.
        """
        if not self.kept:
            spent_s = (counts.timed_s or 0) + (counts.paused_s or 0)
            if counts.timed_steps and spent_s <= time_s + REPORT_LAG_S:  # none of it is from before the session
                self.kept.append(_Report(max(time_s - spent_s, 0), ProbeCounts()))
        elif counts.timed_steps == self.kept[-1].counts.timed_steps:
            return
        elif self._added_since_thinning % self._keep_every:
            self.kept.pop()
        self.kept.append(_Report(time_s, counts))
        self._added_since_thinning += 1
        if len(self.kept) > MOST_REPORTS:
            self.kept = self.kept[::2]
            self._keep_every, self._added_since_thinning = 2 * self._keep_every, 0


class StepHistory:
    """The progress of each probed job's first rank, on its latest model. Call `add` after each sample."""

    def __init__(self) -> None:
        self._reports: dict[tuple[str, int], _ThinnedReports] = {}  # by job id and pid

    def add(self, session: Session) -> None:
        """Record the running step totals of each job's first rank, if the job stepped in the latest sample.

        A process that goes on to another model starts a new series.
        """
        for job in session.jobs.values():
            if job.steps and job.steps.stepped_at_s == session.time_s:
                first_rank = job.steps.overall()[0]
                key, model_number = (job.id, first_rank.facts.pid), first_rank.facts.model_number
                if key not in self._reports or self._reports[key].model_number != model_number:
                    self._drop_forgotten(session)
                    self._reports[key] = _ThinnedReports(model_number)
                if first_rank.counts.timed_steps:
                    self._reports[key].add(session.duration_s, first_rank.counts)

    def _drop_forgotten(self, session: Session) -> None:
        """Drop the reports of the processes that the session no longer remembers."""
        self._reports = {key: reports for key, reports in self._reports.items() if _session_has_probe(session, *key)}

    def step_totals(self, job: Job) -> Iterator[StepTotals]:
        """Yield the steps that the job's first rank took between each two of its kept reports, oldest first."""
        reports = self._reports.get((job.id, job.steps.facts.pid)) if job.steps else None
        for (from_s, before), (until_s, after) in pairwise(reports.kept if reports else ()):
            if step := step_between(before, after):
                yield StepTotals(from_s, until_s, step)


def _session_has_probe(session: Session, job_id: str, pid: int) -> bool:
    """Return whether the session still has that job, with a report from gputop's probe in that process."""
    job = session.job(job_id)
    return job is not None and any(probe.facts.pid == pid for probe in job.probes)


def all_ranks_factor(job: Job, unit: str) -> float:
    """Return the rate of samples or tokens of all the job's ranks on this host, divided by its first rank's.

    It is 1 for "steps", which the ranks take together, and wherever a rate is unknown.
    """
    if not job.steps or unit == "steps":
        return 1
    ranks = job.steps.overall()
    all_timing, first_timing = timing_of(ranks), timing_of(ranks[:1])
    if not (all_timing and first_timing):
        return 1
    all_per_s, first_per_s = all_timing.per_s(unit), first_timing.per_s(unit)
    return all_per_s / first_per_s if all_per_s and first_per_s else 1
