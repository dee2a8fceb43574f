"""Decide how long to watch a live session, so that the rules can judge it."""

from typing import NamedTuple

from gputop import units
from gputop.advisor.advice import Advice
from gputop.advisor.session.session import ADVISE_EVERY_S, Session
from gputop.cli.context import CommandContext
from gputop.cli.progress import Progress
from gputop.cli.watching import watch_until
from gputop.render.advice import is_worth_showing
from gputop.watch.host import HostWatch

MIN_WATCH_S = 24  # long enough to see memory grow
# For a job on no GPU. gputop's probe inside it reports its earlier steps, so only its use of the host must be watched.
MIN_WATCH_WITHOUT_GPU_S = 6
MAX_WATCH_S = 300
MAX_RATE_WAIT_S = 120  # for an attached job that logs seldom, or whose output is buffered
MIN_READINGS = 30  # with a long --interval, the limit is raised to allow for this many


class Wait(NamedTuple):
    """How long the machine has to be watched before advice can be given, and why."""

    until_s: float  # counted from the session's start; 0 if there is nothing left to wait for
    reason: str = "Watching"


def watch_limit_s(context: CommandContext) -> float:
    """Return the longest time to watch before giving advice: --duration if it is given."""
    if context.args.duration is not None:
        return float(context.args.duration)
    return max(MAX_WATCH_S, MIN_READINGS * context.config.interval)


async def watch_until_judged(context: CommandContext, watch: HostWatch) -> None:
    """Take samples until the advice rules have had enough to decide, or for --duration if it is given.

    A terminal shows the progress.
    """
    duration_s, limit_s = context.args.duration, watch_limit_s(context)

    def is_done(session: Session) -> bool:
        """Return whether to stop watching, and otherwise show how long the wait will be."""
        wait = expected_wait(session, limit_s) if duration_s is None else Wait(duration_s)
        if not wait.until_s:  # there is nothing left to wait for
            return True
        show_wait(progress, session.duration_s, wait)
        return duration_s is None and watch.has_nothing_to_watch

    with Progress(context.appearance) as progress:
        await watch_until(watch, context.config.interval, limit_s, is_done)


def show_wait(progress: Progress, elapsed_s: float, wait: Wait) -> None:
    """Show how much of the wait has passed, and what is being waited for."""
    times = f"{units.elapsed(elapsed_s)} of {units.elapsed(wait.until_s)}"
    progress.show(elapsed_s / wait.until_s, f"{times}  Ctrl-C reports now. {wait.reason}")


def expected_wait(session: Session, limit_s: float) -> Wait:
    """Return how long from its start the session must be watched for the advice rules to decide, and why.

    Rules that know when they will decide set the wait, except those due after `limit_s`. If there are none, any other
    undecided rule is waited for up to `limit_s`. A wait of 0 means that nothing is left to wait for.
    """
    minimum_s = _minimum_watch_s(session)
    if session.duration_s < minimum_s:
        return Wait(minimum_s)
    if _awaits_first_steps(session):
        return Wait(limit_s, "Waiting for the job's first steps")
    if session.duration_s < min(MAX_RATE_WAIT_S, limit_s) and _awaits_step_rate(session):
        return Wait(min(MAX_RATE_WAIT_S, limit_s), "Waiting for the job to log its next step")
    with_deadline, without_deadline = [], []
    for advice in _undecided_advice(session):
        if advice.decides_at_s is None:
            without_deadline.append(Wait(limit_s, advice.title))
        elif (decides_after_s := advice.decides_at_s - session.began_s) <= limit_s:
            with_deadline.append(Wait(decides_after_s + ADVISE_EVERY_S, advice.title))
    return max(with_deadline or without_deadline, default=Wait(0, ""))


def _minimum_watch_s(session: Session) -> float:
    """Return the time from the session's start by which each GPU, job and server has been watched long enough."""
    ready_times_s = [gpu.since_s + MIN_WATCH_S for gpu in session.tracks]
    for job in session.shown_jobs():
        if not job.gpus:
            ready_times_s.append(job.began_s + (MIN_WATCH_WITHOUT_GPU_S if job.steps else MIN_WATCH_S))
    if session.servers:
        ready_times_s.append(session.began_s + MIN_WATCH_S)
    return max(ready_times_s, default=session.time_s + MIN_WATCH_S) - session.began_s


def _awaits_first_steps(session: Session) -> bool:
    """Return whether a job that uses no GPU, and whose steps gputop is timing from inside it, is still warming up."""
    return any(
        session.phase_of(job) == "warming"
        for job in session.shown_jobs()
        if job.steps and not job.gpus and not job.steps.facts.fault
    )


def _awaits_step_rate(session: Session) -> bool:
    """Return whether the attached job logs steps, but has not yet logged enough of them to give a rate."""
    attached = (job for job in session.shown_jobs() if job.id in session.attached and not job.steps)
    return any(job.progress and job.progress.record.steps_per_s is None for job in attached)


def _undecided_advice(session: Session) -> list[Advice]:
    """Return the advice whose rules need more readings before they can decide, and that is worth waiting for.

    A GPU that already has advice to show is not waited for. Nor is one that is lost, idle or stalled, since its job
    will never run steadily, unless the rule says when it will decide. Advice on an inference server is always waited
    for.
    """
    findings = session.findings.current
    gpus_with_findings = {gpu for finding in findings if is_worth_showing(finding) for gpu in finding.gpus}
    inactive_gpus = {
        track.index for track in session.tracks if track.gpu.status == "lost" or track.phase.name in ("idle", "stalled")
    }
    undecided = []
    for finding in findings:
        advice = finding.advice
        skipped_gpus = gpus_with_findings if advice.decides_at_s else gpus_with_findings | inactive_gpus
        is_timed_without_gpus = not finding.gpus and advice.decides_at_s is not None
        if advice.waiting and (advice.grade == "server" or is_timed_without_gpus or set(finding.gpus) - skipped_gpus):
            undecided.append(advice)
    return undecided
