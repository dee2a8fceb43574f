"""The process that monitors for `gputop run`. Its standard output is standard error, and its signals are blocked."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gputop.advisor.accounting.goodput import HostLedger
from gputop.advisor.session.job import Job
from gputop.catalog import Catalog
from gputop.cli.context import CommandContext, print_json
from gputop.collectors import poller_thread
from gputop.collectors.first_sample import FirstSample, no_driver_note
from gputop.collectors.gpus.makers import ABSENT_CODES, maker_names, start_drivers
from gputop.collectors.live import NO_DRIVERS, LiveCollector
from gputop.commands.run.background_export import BackgroundExport
from gputop.commands.run.missing_probe import PythonProcess, python_processes, why_no_probe
from gputop.commands.run.outcome import FINISH_TIMEOUT_S, Launch, Outcome, not_judged_message
from gputop.commands.run.summary import run_summary
from gputop.config import Config
from gputop.errors import CHECK_FAILED, ERROR, NOT_JUDGED, GputopError, SourceError, write_error
from gputop.privacy.redact import mask_command, printable
from gputop.recording.snapshot.export import atomic_write
from gputop.render.json_report.host import report
from gputop.render.json_values import Json
from gputop.render.terminal import print_lines, text_width
from gputop.scope import Scope
from gputop.watch.host import HostWatch

DRIVER_GRACE_S = 3  # a driver that is still starting when the command ends gets this long
# The pause between scans of a command's processes, while it has no probe: at first, its growth, and at most.
FIRST_SCAN_S, SCAN_GROWTH, LONGEST_SCAN_S = 0.1, 1.1, 5
OUTCOME_BYTES = 100  # more than the supervisor's message takes


def _print_message(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"gputop: {printable(text)}", file=sys.stderr, flush=True)


def watch(launch: Launch, outcome_pipe: int) -> int:
    """Monitor the command until its outcome comes through the pipe, and write the results.

    Return the status that gputop should exit with if the command succeeded.
    """
    sys.stderr = sys.stdout = sys.stderr or open(os.devnull, "w")  # noqa: SIM115
    args = launch.args
    args.pid, args.user = launch.pid, []
    if launch.probe_problem:
        _print_message(launch.probe_problem)
    try:
        context = CommandContext.of(args)
    except GputopError as error:
        _print_message(f"{error} The command is watched with the default settings.")
        context = CommandContext(args, Config(interval=args.interval or Config().interval, ascii=args.ascii), Catalog())
    return asyncio.run(_RunMonitor(context, launch).run(outcome_pipe))


def _outcome_from(pipe: int) -> "asyncio.Future[Outcome | None]":
    """Return a future for how the command ended, which the parent gputop process writes into the pipe.

    The future gives None if that parent was killed while the command ran.
    """
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[Outcome | None] = loop.create_future()

    def read() -> None:
        loop.remove_reader(pipe)
        message = os.read(pipe, OUTCOME_BYTES)
        outcome.set_result(Outcome.decode(message) if message else None)
        if not message:  # no one is left to end this process if it hangs, so an alarm will
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGALRM})
            signal.alarm(FINISH_TIMEOUT_S)

    loop.add_reader(pipe, read)
    return outcome


class _RunMonitor:
    """Monitors one command, and keeps track of whatever it missed or could not save."""

    def __init__(self, context: CommandContext, launch: Launch) -> None:
        self._context, self._launch, self._args = context, launch, context.args
        self._ledger = HostLedger()
        self._why_incomplete: str | None = None  # why some of the run was not monitored
        self._has_incomplete_file = False  # one that --output or --export asked for
        self._python_processes: dict[int, PythonProcess] = {}  # by pid; they may explain a missing probe

    async def run(self, outcome_pipe: int) -> int:
        """Monitor the command and write the results. Return gputop's own exit status, or 0 if the command failed."""
        ended = _outcome_from(outcome_pipe)
        scanning = asyncio.ensure_future(self._scan_python_processes())
        ended.add_done_callback(lambda _: scanning.cancel())
        export = None
        if self._args.export:
            export = BackgroundExport(Path(self._args.export), self._context.new_session().origin, self._args.force)
        host = await self._start_watching(ended)
        ended.add_done_callback(
            lambda _: host.end_job(result.status == 0) if (result := ended.result()) else host.stop()
        )
        await self._follow_samples(host, export, scanning)
        outcome = await ended
        if export:
            export.close()
            if export.problem:
                host.notes.append(export.problem)
                self._has_incomplete_file = True
        self._write_results(host, outcome)
        has_succeeded = outcome is not None and outcome.status == 0
        return self._exit_status(host) if has_succeeded else 0

    async def _start_watching(self, ended: "asyncio.Future[Any]") -> HostWatch:
        """Start monitoring with the GPU drivers, or without them if they fail to start.

        If they are still starting when the command has `ended`, they get DRIVER_GRACE_S more.
        """
        starting = asyncio.ensure_future(self._open_host(with_drivers=True))
        await asyncio.wait([starting, ended], return_when=asyncio.FIRST_COMPLETED)
        try:
            return await asyncio.wait_for(starting, DRIVER_GRACE_S)
        except asyncio.TimeoutError:
            problem = SourceError("driver-hang", f"The {maker_names()} driver gave no answer in time")
        except SourceError as error:
            problem = error
        if problem.code not in ABSENT_CODES:  # there may be GPUs, which go unseen
            self._why_incomplete = f"the GPUs could not be read ({str(problem).rstrip('.')})"
        host = await self._open_host(with_drivers=False)
        host.notes.append(no_driver_note(problem))
        return host

    async def _open_host(self, with_drivers: bool) -> HostWatch:
        """Take the first sample, and return a monitor of this host that is limited to the command's job."""
        pid, drivers = self._launch.pid, await start_drivers() if with_drivers else NO_DRIVERS
        collector = LiveCollector(drivers, pid, since_s=self._launch.began_s)
        collector.inspects_jobs = True
        return HostWatch(FirstSample(collector, await collector.sample()), Scope(pid=pid), self._context.new_session())

    async def _scan_python_processes(self) -> None:
        """Keep recording the command's Python processes, at growing intervals.

        If no training steps are reported, they may show why. That is known only at the end, when they have exited.
        """
        pause_s = FIRST_SCAN_S
        while True:
            scan = poller_thread.run_in_thread("pythons", lambda: python_processes(self._launch.pid))
            await poller_thread.wait([scan], FINISH_TIMEOUT_S)
            if not scan.done():  # reading a process that is stuck in the driver may never return
                return
            for process in scan.result():
                earlier = self._python_processes.get(process.pid, process)
                self._python_processes[process.pid] = process._replace(has_torch=process.has_torch or earlier.has_torch)
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * SCAN_GROWTH, LONGEST_SCAN_S)

    async def _follow_samples(
        self, host: HostWatch, export: BackgroundExport | None, scanning: "asyncio.Future[None]"
    ) -> None:
        """Add each sample to the GPU time totals and to the export, until the job ends.

        `scanning` looks for reasons why gputop's probe is missing from the job, so it is cancelled once a probe
        reports. Any exception is turned into a note, so that what was gathered so far is still summarized.
        """
        try:
            async for sample in host.samples(self._context.config.interval):
                self._ledger.add(host.session)
                if sample.probes:
                    scanning.cancel()  # there is no missing probe to explain
                if export:
                    export.add(sample)
        except Exception as error:
            host.notes.append(f"The monitoring stopped early, on a fault of its own ({type(error).__name__}: {error}).")
            self._why_incomplete, self._has_incomplete_file = "the monitoring stopped early", export is not None

    def _note_what_was_missed(self, notes: list[str], jobs: Sequence[Job], outcome: Outcome | None) -> None:
        """Add a note if gputop was killed, the job reported no steps, or one of its processes outlives the command.

        Also record, for --fail-on, if the steps were not all watched by gputop's probe inside the job.
        """
        probes = [probe for job in jobs for probe in job.probes]
        still_running = [probe.facts.pid for probe in probes if not probe.counts.ended]
        if outcome is None:
            notes.append("gputop was killed while the command ran.")
        elif not self._launch.probe_problem and not any(job.steps for job in jobs):
            notes.append(why_no_probe(self._args.words, list(self._python_processes.values())))
        elif still_running:
            pid = still_running[0]
            notes.append(f"Process {pid} still runs, and is no longer watched: `gputop -p {pid}` shows it.")
            self._mark_incomplete(f"process {pid} outlives the command")
        if self._launch.probe_problem or any(probe.facts.fault for probe in probes):
            self._mark_incomplete("the probe could not watch all of the command's steps")

    def _mark_incomplete(self, reason: str) -> None:
        """Record why some of the run was not monitored, unless there is an earlier reason."""
        self._why_incomplete = self._why_incomplete or reason

    def _write_results(self, host: HostWatch, outcome: Outcome | None) -> None:
        """Write the --output file, and print the summary or the JSON unless gputop was killed (no `outcome`)."""
        args, session = self._args, host.session
        jobs = [job for job in session.all_jobs if job.id in session.attached]
        self._note_what_was_missed(host.notes, jobs, outcome)
        document = report(session, host.notes) | {"run": _command_json(self._launch, outcome)}
        if args.output:
            self._write_output_file(Path(args.output), document)
        if outcome is None:
            return
        with contextlib.suppress(OSError):  # after a hang-up there is no terminal to print on
            if not args.json:
                summary = run_summary(session, self._ledger, jobs, str(outcome), host.notes, text_width())
                print_lines(summary, self._context.appearance)
            elif not args.output:
                print_json(document)
            sys.stdout.flush()

    def _write_output_file(self, path: Path, document: Json) -> None:
        """Write the JSON report, or say why it could not be written."""
        try:
            with atomic_write(path, self._args.force) as draft:
                draft.write_text(json.dumps(document, indent=2, allow_nan=False, default=str) + "\n")
        except (GputopError, BrokenPipeError) as error:
            self._has_incomplete_file = True
            _print_message(str(error if isinstance(error, GputopError) else write_error(path, error)))

    def _exit_status(self, host: HostWatch) -> int:
        """Return gputop's exit status for a command that succeeded.

        If --fail-on found severe advice, that counts even if some of the run was not monitored. If it found none, an
        incompletely monitored run cannot pass. An incomplete output file is an error.
        """
        status = self._context.exit_status(host.session)
        if self._args.fail_on and self._why_incomplete and status != CHECK_FAILED:
            _print_message(not_judged_message(self._why_incomplete))
            return NOT_JUDGED
        return ERROR if self._has_incomplete_file else status


def _command_json(launch: Launch, outcome: Outcome | None) -> Json:
    """Return the report's "run" object: the command, and how it ended if that is known."""
    return {
        "command": mask_command(launch.args.words),
        "pid": launch.pid,
        "exit_status": outcome.exit_status if outcome else None,
        "signal": outcome.signal_name if outcome else None,
        "duration_s": round(outcome.took_s, 3) if outcome else None,
    }
