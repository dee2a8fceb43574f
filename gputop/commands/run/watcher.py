"""The process that watches for `gputop run`. Its standard output is standard error, and its signals are blocked."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections import deque
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gputop.advisor.accounting.goodput import Ledger
from gputop.catalog import Catalog
from gputop.cli.setup import CommandContext, print_json
from gputop.collectors import poller_thread
from gputop.collectors.live import NO_DRIVER, LiveCollector, find_driver
from gputop.collectors.opening import Opening, without_driver
from gputop.commands.run.missing_probe import PythonProcess, python_processes, why_no_probe
from gputop.commands.run.outcome import FINISH_S, Launch, Outcome, not_judged
from gputop.commands.run.summary import run_summary
from gputop.config import Config
from gputop.errors import CHECK_FAILED, ERROR, NOT_JUDGED, GputopError, SourceError, write_error
from gputop.privacy.redact import mask_command, printable
from gputop.recording.snapshot.export import Export, whole_or_not_at_all
from gputop.render.json_report.host import report
from gputop.render.terminal import print_lines, text_width
from gputop.samples import Origin, Sample
from gputop.scope import Scope
from gputop.watch.host import HostWatch

DRIVER_GRACE_S = 3  # a driver that is still starting when the command ends gets this long
BACKLOG = 600  # samples that may wait for a slow disk or pipe
FLUSH_S = 3
FIRST_LOOK_S, LOOK_GROWTH, LONGEST_LOOK_S = 0.1, 1.1, 5  # between looks at the processes of a command without a probe
NO_GPU_TO_WATCH = ("no-driver", "no-gpu")  # with any other error of the driver's there may be GPUs, which go unseen


@dataclass
class _Gaps:
    """What the monitoring missed or could not save."""

    unwatched: str | None = None  # why some of the run was not seen
    unwritten: bool = False  # a file that was asked for is not whole
    pythons: dict[int, PythonProcess] = field(default_factory=dict)  # by pid; they may explain a missing probe


def _say(words: str) -> None:
    with contextlib.suppress(OSError):
        print(f"gputop: {printable(words)}", file=sys.stderr, flush=True)


class _Recording:
    """An export on a thread of its own: a pipe that no one reads costs the recording, and not the summary."""

    def __init__(self, path: Path, origin: Origin, overwrite: bool) -> None:
        self.problem: str | None = None
        self._path, self._lane = path, poller_thread.PollerThreads("export")
        self._export = self._lane.run(lambda: Export(path, origin, overwrite))
        self._writes: deque[Future[Any]] = deque([self._export])

    def add(self, sample: Sample) -> None:
        self._check(BACKLOG)
        if not self.problem:
            self._writes.append(self._lane.run(lambda: self._export.result().add(sample)))

    def close(self) -> None:
        if not self.problem:
            self._writes.append(self._lane.run(lambda: self._export.result().close()))
            wait(self._writes, FLUSH_S)
            self._check(0)

    def _check(self, backlog: int) -> None:
        while self._writes and self._writes[0].done():
            if error := self._writes.popleft().exception():
                cause = write_error(self._path, error) if isinstance(error, OSError) else error
                self.problem = self.problem or f"{cause} The recording is not whole."
        if len(self._writes) > backlog:
            self.problem = self.problem or f"{self._path} takes no more data. The recording is not whole."


def watch(launch: Launch, pipe: int) -> int:
    sys.stderr = sys.stdout = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    args = launch.args
    args.pid, args.user = launch.pid, []
    if launch.feed_problem:
        _say(launch.feed_problem)
    try:
        setup = CommandContext.of(args)
    except GputopError as error:
        _say(f"{error} The command is watched with the default settings.")
        setup = CommandContext(args, Config(interval=args.interval or Config().interval, ascii=args.ascii), Catalog())
    return asyncio.run(_watch(setup, launch, pipe))


def _outcome_from(pipe: int) -> "asyncio.Future[Outcome | None]":
    """None if gputop was killed, and the command goes on."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[Outcome | None] = loop.create_future()

    def read() -> None:
        loop.remove_reader(pipe)
        status, _, took_s = os.read(pipe, 100).partition(b" ")
        outcome.set_result(Outcome(int(status), float(took_s)) if status else None)
        if not status:  # no one else is left to end this process if it sticks
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
            signal.alarm(FINISH_S)

    loop.add_reader(pipe, read)
    return outcome


async def _start(setup: CommandContext, launch: Launch, ended: "asyncio.Future[Any]", gaps: _Gaps) -> HostWatch:
    """With the driver if it answers in time, and else without."""

    async def begin(with_driver: bool) -> HostWatch:
        collector = LiveCollector(await find_driver() if with_driver else NO_DRIVER, launch.pid, since_s=launch.began_s)
        return HostWatch(Opening(collector, await collector.sample()), Scope(pid=launch.pid), setup.session())

    starting = asyncio.ensure_future(begin(with_driver=True))
    await asyncio.wait([starting, ended], return_when=asyncio.FIRST_COMPLETED)
    try:
        return await asyncio.wait_for(starting, DRIVER_GRACE_S)
    except asyncio.TimeoutError:
        problem = SourceError("driver-hang", "The NVIDIA driver gave no answer in time")
    except SourceError as error:
        problem = error
    if problem.code not in NO_GPU_TO_WATCH:
        gaps.unwatched = f"the GPUs could not be read ({str(problem).rstrip('.')})"
    watching = await begin(with_driver=False)
    watching.notes.append(without_driver(problem))
    return watching


async def _look_at_pythons(command_pid: int, gaps: _Gaps) -> None:
    """Keep noting the command's Python processes, ever less often. They are gone by the time that they are needed."""
    pause_s = FIRST_LOOK_S
    while True:
        look = poller_thread.aside("pythons", lambda: python_processes(command_pid))
        await poller_thread.wait([look], FINISH_S)
        if not look.done():  # reading a process that is stuck in the driver may never return
            return
        for process in look.result():
            had_torch = process.pid in gaps.pythons and gaps.pythons[process.pid].has_torch
            gaps.pythons[process.pid] = process._replace(has_torch=process.has_torch or had_torch)
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * LOOK_GROWTH, LONGEST_LOOK_S)


async def _watch(setup: CommandContext, launch: Launch, pipe: int) -> int:
    args, ended, gaps = setup.args, _outcome_from(pipe), _Gaps()
    looking = asyncio.ensure_future(_look_at_pythons(launch.pid, gaps))
    ended.add_done_callback(lambda _: looking.cancel())
    recording = _Recording(Path(args.export), setup.session().origin, args.force) if args.export else None
    watching, ledger = await _start(setup, launch, ended, gaps), Ledger()
    ended.add_done_callback(lambda _: watching.end_job() if ended.result() else watching.stop())
    try:
        async for sample in watching.samples(setup.config.interval):
            ledger.add(watching.session)
            if sample.probes:
                looking.cancel()
            if recording:
                recording.add(sample)
    except Exception as error:
        watching.notes.append(f"The monitoring stopped early, on a fault of its own ({type(error).__name__}: {error}).")
        gaps.unwatched, gaps.unwritten = "the monitoring stopped early", bool(args.export)
    outcome = await ended
    if recording:
        recording.close()
        watching.notes += filter(None, [recording.problem])
        gaps.unwritten |= bool(recording.problem)
    return _finish(setup, launch, watching, ledger, outcome, gaps)


def _finish(
    setup: CommandContext, launch: Launch, watching: HostWatch, ledger: Ledger, outcome: Outcome | None, gaps: _Gaps
) -> int:
    args, session, notes = setup.args, watching.session, watching.notes
    jobs = [job for job in session.all_jobs if job.id in session.attached]
    if outcome is None:
        notes.append("gputop was killed while the command ran.")
    elif not launch.feed_problem and not any(job.steps for job in jobs):
        notes.append(why_no_probe(args.words, list(gaps.pythons.values())))
    elif left := [probe.facts.pid for job in jobs for probe in job.probes if not probe.counts.ended]:
        notes.append(f"Process {left[0]} still runs, and is no longer watched: `gputop -p {left[0]}` shows it.")
        gaps.unwatched = gaps.unwatched or f"process {left[0]} outlives the command"
    if launch.feed_problem or any(probe.facts.fault for job in jobs for probe in job.probes):
        gaps.unwatched = gaps.unwatched or "the probe could not watch all of the command's steps"
    command = {
        "command": mask_command(args.words),
        "pid": launch.pid,
        "exit_status": outcome and outcome.exit_status,
        "signal": outcome and outcome.signal_name,
        "duration_s": outcome and round(outcome.took_s, 3),
    }
    result = report(session, notes) | {"run": command}
    if args.output:
        try:
            with whole_or_not_at_all(Path(args.output), args.force) as draft:
                draft.write_text(json.dumps(result, indent=2, allow_nan=False, default=str) + "\n")
        except (GputopError, BrokenPipeError) as error:
            gaps.unwritten = True
            _say(str(error if isinstance(error, GputopError) else write_error(Path(args.output), error)))
    if outcome is None:
        return 0
    with contextlib.suppress(OSError):  # after a hang-up there is no terminal to tell
        if not args.json:
            print_lines(run_summary(session, ledger, jobs, str(outcome), notes, text_width()), setup.look)
        elif not args.output:
            print_json(result)
        sys.stdout.flush()
    return 0 if outcome.status else _verdict(setup, watching, gaps)


def _verdict(setup: CommandContext, watching: HostWatch, gaps: _Gaps) -> int:
    """Return gputop's exit status for a command that succeeded. Advice that was found stands, whatever was missed."""
    status = setup.exit_status(watching.session)
    if setup.args.fail_on and gaps.unwatched and status != CHECK_FAILED:
        _say(not_judged(gaps.unwatched))
        return NOT_JUDGED
    return ERROR if gaps.unwritten else status
