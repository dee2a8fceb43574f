"""How fast a run without gputop's probe went, by the steps that its job logged. Its pauses are part of that speed."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.step_history import MOST_REPORTS, StepTotals
from gputop.advisor.session.steps import Step
from gputop.commands.diff import metrics, speed
from gputop.render.job_settings import LABELS, Value
from gputop.samples import ProbeFacts
from gputop.samples.progress import BATCHES, OPTIMIZER_STEPS

MIN_INTERVALS, MIN_LOGGED_S = 2, 10
JUMP_FACTOR = 5  # steps that came this many times faster than usual were renumbered, and not taken


class LoggedSteps:
    """When each job logged its steps, through a whole run. Call `add` after each sample."""

    def __init__(self) -> None:
        self._points: dict[str, list[tuple[float, int]]] = {}  # by job id: seconds since the start, and the step

    def add(self, session: Session) -> None:
        """Record each running job's step if it is new. When there are too many, the closest are dropped."""
        for job in session.jobs.values() if session.has_progress else ():
            if job.progress and job.progress.stepped_at_s and job.progress.stepped_at_s >= session.began_s:
                points = self._points.setdefault(job.id, [])
                if not points or points[-1][1] != job.progress.step:
                    points.append((job.progress.stepped_at_s - session.began_s, job.progress.step))
                if len(points) > MOST_REPORTS:
                    del points[min(range(1, len(points) - 1), key=lambda i: points[i + 1][0] - points[i - 1][0])]

    def step_totals(self, job: Job) -> list[StepTotals]:
        """Return the steps that the job took between each two of its recorded steps, oldest first."""
        totals = [
            StepTotals(from_s, until_s, Step(after - before, (until_s - from_s) / (after - before)))
            for (from_s, before), (until_s, after) in pairwise(self._points.get(job.id, ()))
            if after > before and until_s > from_s
        ]
        usual_s = median(total.step.step_s for total in totals) if totals else 0
        return [total for total in totals if JUMP_FACTOR * total.step.step_s > usual_s]


def _rank_count(job: Job) -> int:
    return len({process.rank for process in job.processes} - {None}) or 1


def _samples_per_step(job: Job) -> int | None:
    """Return the samples in one logged step on this host, or None if the batch or what a step counts is unknown."""
    if job.settings is None or job.progress is None or not (batch_size := job.settings.value("batch_size")):
        return None
    samples = int(batch_size) * (1 if job.settings.value("batch_is_global") else _rank_count(job))
    accumulation_steps = job.settings.value("accumulation_steps") or 1
    if job.progress.counts == BATCHES or accumulation_steps == 1:
        return samples
    return samples * accumulation_steps if job.progress.counts == OPTIMIZER_STEPS else None


def _settings(job: Job) -> dict[str, Value]:
    """Return the job's own settings, by the names that `diff` compares."""
    known = job.settings.known if job.settings else []
    return {setting.name: setting.value for setting in known if setting.name in LABELS} | {"ranks": _rank_count(job)}


def logged_speed(
    job: Job, totals: list[StepTotals], usd_per_hour: float | None, power: Sequence[tuple[float, float]]
) -> speed.ProbedSpeed | None:
    """Return a job's speed after its warm-up, or None if it logged too little. `power` has (time, watts) pairs."""
    totals = speed.without_warm_up(totals)
    facts = ProbeFacts(job.root.pid, device="cuda" if job.gpus else "cpu", workload="train")
    steps, logged_s = sum(total.step.steps for total in totals), sum(total.seconds for total in totals)
    if len(totals) < MIN_INTERVALS or steps < speed.MIN_STEPS or logged_s < MIN_LOGGED_S:
        return None
    step_rate = speed.rate_of(totals, "steps", facts)
    assert step_rate
    from_s, until_s = totals[0].from_s, totals[-1].until_s
    figures = {metrics.STEP_RATE: step_rate, metrics.STEP_TIME: step_rate.inverse}
    if samples := _samples_per_step(job):
        figures[metrics.SAMPLES.rate] = step_rate.scaled(samples)
        seconds_per_million = step_rate.inverse.scaled(1e6 / samples)
        powers_w = [power_w for time_s, power_w in power if from_s < time_s <= until_s]
        figures |= speed.cost_figures(metrics.SAMPLES, seconds_per_million, usd_per_hour, powers_w)
    return speed.ProbedSpeed(
        facts,
        steps,
        from_s,
        until_s,
        logged_s,
        allocated_peak_bytes=None,
        out_of_memory_errors=0,
        figures=figures,
        is_extrapolated=True,
        logged_settings=_settings(job),
    )
