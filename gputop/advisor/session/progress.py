"""Each probed job's running totals through a whole session, in a fixed size. Totals lose nothing by being thinned."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Step, pace_of, step_between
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
        return self.step.steps * self.step.step_s

    def total(self, field: str) -> float:
        """Of a field of Step, or of the steps themselves."""
        return self.step.steps * (1 if field == "steps" else getattr(self.step, field) or 0)


class _Reports:
    def __init__(self, model_number: int | None) -> None:
        self.model_number = model_number
        self.kept: list[tuple[float, ProbeCounts]] = []  # the last is always the latest
        self._every, self._seen = 1, 0

    def add(self, time_s: float, counts: ProbeCounts) -> None:
        if not self.kept:
            spent_s = (counts.timed_s or 0) + (counts.paused_s or 0)
            if counts.timed_steps and spent_s <= time_s + REPORT_LAG_S:  # none of it is from before the session
                self.kept.append((max(time_s - spent_s, 0), ProbeCounts()))
        elif counts.timed_steps == self.kept[-1][1].timed_steps:
            return
        elif self._seen % self._every:
            self.kept.pop()
        self.kept.append((time_s, counts))
        self._seen += 1
        if len(self.kept) > MOST_REPORTS:
            self.kept, self._every, self._seen = self.kept[::2], 2 * self._every, 0


class StepHistory:
    """Give it the session after each sample. It follows the latest model of each job's first rank."""

    def __init__(self) -> None:
        self._reports: dict[tuple[str, int], _Reports] = {}

    def add(self, session: Session) -> None:
        for job in session.jobs.values():
            if job.steps and job.steps.stepped_at_s == session.time_s:
                lead = job.steps.overall()[0]
                key = job.id, lead.facts.pid
                if key not in self._reports or self._reports[key].model_number != lead.facts.model_number:
                    self._reports = {k: kept for k, kept in self._reports.items() if _is_kept(session, *k)}
                    self._reports[key] = _Reports(lead.facts.model_number)
                if lead.counts.timed_steps:
                    self._reports[key].add(session.duration_s, lead.counts)

    def strides(self, job: Job) -> Iterator[StepTotals]:
        reports = self._reports.get((job.id, job.steps.facts.pid)) if job.steps else None
        for (from_s, before), (until_s, after) in pairwise(reports.kept if reports else ()):
            if step := step_between(before, after):
                yield StepTotals(from_s, until_s, step)


def _is_kept(session: Session, job_id: str, pid: int) -> bool:
    job = session.job(job_id)
    return job is not None and any(probe.facts.pid == pid for probe in job.probes)


def all_ranks_factor(job: Job, unit: str) -> float:
    """How many times the first rank's samples or tokens the job gets through on this host."""
    ranks = job.steps.overall() if job.steps and unit != "steps" else []
    whole, first = (pace.per_s(unit) if (pace := pace_of(some)) else None for some in (ranks, ranks[:1]))
    return whole / first if whole and first else 1
