"""Watch a live session until the rules have judged it, and print the summary."""

from collections.abc import Sequence
from math import inf

from gputop import units
from gputop.advisor.advice import Advice
from gputop.advisor.session.session import ADVISE_EVERY_S, Session
from gputop.cli.progress import Progress
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import watch_until
from gputop.render.advice import is_worth_showing
from gputop.render.json_report.host import report
from gputop.render.terminal import print_lines, text_width
from gputop.render.text_report import host as host_text
from gputop.watch.host import HostWatch

AT_LEAST_S = 24  # long enough to see memory grow
BY_PROBE_S = 6  # a job on no GPU brings its steps along, and this shows its use of the host
AT_MOST_S = 300


def print_summary(setup: CommandContext, session: Session, notes: Sequence[str], heading: str | None = None) -> int:
    if setup.args.json:
        print_json(report(session, notes))
    elif setup.args.export != "-":
        print_lines(host_text.summary(session, notes, text_width(), heading), setup.look)
    return setup.exit_status(session, notes=notes)


def _undecided(session: Session) -> list[Advice]:
    """What the rules still wait for, unless a finding explains why the job will not settle."""
    findings = session.findings.current
    explained = {gpu for finding in findings if is_worth_showing(finding) for gpu in finding.gpus}
    hopeless = {t.index for t in session.tracks if t.gpu.status == "lost" or t.phase.name in ("idle", "stalled")}
    return [
        finding.advice
        for finding in findings
        if finding.advice.waiting
        and (
            finding.advice.grade == "server"
            or not set(finding.gpus) <= explained | (set() if finding.advice.decides_at_s else hopeless)
        )
    ]


def goal_of(session: Session, limit_s: float) -> tuple[float, str]:
    """The seconds into the session at which it is expected to be judged, and what that waits for."""
    by_probe = [job for job in session.shown_jobs() if job.steps and not job.gpus]
    settled = [track.since_s + AT_LEAST_S for track in session.tracks] + [job.began_s + BY_PROBE_S for job in by_probe]
    settled += [session.began_s + AT_LEAST_S] * bool(session.servers)
    settling_s = max(settled, default=session.time_s + AT_LEAST_S) - session.began_s
    if session.duration_s < settling_s:
        return settling_s, "Watching"
    if any(session.phase_of(job) == "warming" and job.steps and not job.steps.facts.fault for job in by_probe):
        return limit_s, "Waiting for the job's first steps"
    ends = [((advice.decides_at_s or inf) - session.began_s, advice) for advice in _undecided(session)]
    known = [(end_s + ADVISE_EVERY_S, advice.title) for end_s, advice in ends if end_s <= limit_s]
    unknown = [(limit_s, advice.title) for _, advice in ends if advice.decides_at_s is None]
    return max(known or unknown, default=(0, ""))


def limit_of(setup: CommandContext) -> float:
    return max(AT_MOST_S, 30 * setup.config.interval) if setup.args.duration is None else float(setup.args.duration)


async def watch_until_judged(setup: CommandContext, watch: HostWatch) -> None:
    """For --duration if it is given, with a line of progress on a terminal."""
    duration_s, limit_s = setup.args.duration, limit_of(setup)

    def done(session: Session) -> bool:
        goal_s, awaited = goal_of(session, limit_s) if duration_s is None else (duration_s, "Watching")
        if goal_s:
            times = f"{units.elapsed(session.duration_s)} of {units.elapsed(goal_s)}"
            progress.show(session.duration_s / goal_s, f"{times}  Ctrl-C reports now. {awaited}")
        return not goal_s or (duration_s is None and watch.is_spent)

    with Progress(setup.look) as progress:
        await watch_until(watch, setup.config.interval, limit_s, done)
