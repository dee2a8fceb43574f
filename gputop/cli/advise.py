"""gputop advise: advice on a file; or live, once the jobs are stable."""

import argparse
import asyncio
import sys
from collections.abc import Sequence

from gputop import units
from gputop.advisor.session import Session
from gputop.cli.setup import Setup, print_json
from gputop.cli.sources import fold_recording, is_recorded, recording_of, watch_until, watching
from gputop.collectors.watch import Watch
from gputop.draw.lines import fit
from gputop.draw.meters import bar
from gputop.output import text
from gputop.output.report import report

AT_LEAST_S = 24  # long enough to see memory grow
AT_MOST_S = 300


def run(args: argparse.Namespace) -> int:
    setup = Setup.of(args)
    if is_recorded(setup):
        recording = recording_of(setup)
        return print_summary(setup, fold_recording(setup, recording), recording.notes)
    return asyncio.run(_live(setup))


async def _live(setup: Setup) -> int:
    async with watching(setup) as watch:
        await watch_until_judged(setup, watch)
    return print_summary(setup, watch.session, watch.notes, "The job has ended" if watch.job_ended else None)


def print_summary(setup: Setup, session: Session, notes: Sequence[str], heading: str | None = None) -> int:
    if setup.args.json:
        print_json(report(session, notes))
    elif setup.args.export != "-":
        text.print_lines(text.summary(session, notes, text.text_width(), heading), setup.look)
    return setup.exit_status(session)


def _is_judged(session: Session) -> bool:
    """Every job is stable, or has a finding that explains why it is not."""
    if not session.tracks or session.time_s - max(track.since_s for track in session.tracks) < AT_LEAST_S:
        return False
    findings = session.findings.current
    explained = {gpu for finding in findings if finding.advice.actionable for gpu in finding.gpus}
    hopeless = {t.index for t in session.tracks if t.gpu.status == "lost" or t.phase.name in ("idle", "stalled")}
    return all(set(finding.gpus) <= explained | hopeless for finding in findings if finding.advice.waiting)


async def watch_until_judged(setup: Setup, watch: Watch) -> None:
    """For --duration if it is given, with a line of progress on a terminal."""
    duration_s = setup.args.duration
    limit_s = max(AT_MOST_S, 30 * setup.config.interval) if duration_s is None else duration_s
    shown = sys.stderr.isatty()

    def done(session: Session) -> bool:
        if shown:
            goal_s = duration_s or (AT_LEAST_S if session.duration_s < AT_LEAST_S else limit_s)
            phases = ", ".join(dict.fromkeys(t.phase.name for t in session.tracks if t.phase.name != "unknown"))
            words = f" {units.duration(session.duration_s)}  {phases or 'watching'}; Ctrl-C reports now"
            line = fit([*bar(session.duration_s, goal_s, 20, ""), (words, "")], text.text_width() - 1)
            print(setup.look.text("".join(part for part, _ in line)), end="\r", file=sys.stderr, flush=True)
        return duration_s is None and _is_judged(session)

    await watch_until(watch, setup.config.interval, limit_s, done)
    if shown:
        print(" " * (text.text_width() - 1), end="\r", file=sys.stderr, flush=True)
