"""Run the recorder on this machine's live samples, and report its events to the log and the alert command."""

import asyncio
import contextlib
import os
import select
import sys
from typing import TextIO

from gputop import units
from gputop.cli.context import CommandContext
from gputop.cli.from_recording import folder_flag, history_folder
from gputop.cli.watching import scope_of, scraping_servers, stop_signals
from gputop.collectors.live import LiveCollector
from gputop.commands.record.alerts import Alerts
from gputop.commands.record.event_text import plain_event_line
from gputop.commands.record.recorder import Recorder
from gputop.privacy.redact import printable
from gputop.recording.recorder.journal import Entry
from gputop.recording.recorder.writer import Writer


async def record_until_stopped(context: CommandContext) -> None:
    """Record until --duration has passed or a stop signal comes. A signal still lets one last sample be written."""
    async with scraping_servers(context) as servers:
        collector = await LiveCollector.start(follows_clock=True)
        collector.servers, collector.inspects_jobs = servers, True
        for number in stop_signals():
            asyncio.get_running_loop().add_signal_handler(number, collector.stop)
        await _record_samples(context, collector)


async def _record_samples(context: CommandContext, collector: LiveCollector) -> None:
    """Open the history's folder, and pass the collector's samples to a recorder until they end."""
    args, config = context.args, context.config
    folder, scope = history_folder(context), scope_of(context)
    budget_mb = args.disk_mb or config.record_mb
    first = scope.narrow(await collector.sample())
    with contextlib.ExitStack() as cleanup:
        writer = Writer(folder, budget_mb * 1e6, context.new_session().origin, _log)
        cleanup.callback(writer.close)
        alerts = cleanup.enter_context(contextlib.closing(Alerts(config, _log))) if config.alert_command else None
        recorder = Recorder(
            context.new_session, writer, lambda entry: _announce(context, alerts, entry), args.full_commands
        )
        cleanup.callback(recorder.finish)

        _log(f"Recording {units.count(len(first.gpus), 'GPU')} to {folder}, within {budget_mb:,.10g} MB.")
        _log(f"To look: gputop replay --since 3h{folder_flag(context)}")
        if alerts:
            _log(f"alert_command runs on events from {config.alert_severity} up.")

        recorder.add(first)
        async with contextlib.aclosing(collector.samples(config.interval, context.duration_s)) as samples:
            async for sample in samples:
                recorder.add(scope.narrow(sample))
                collector.is_idle = recorder.session.is_idle
                collector.inspector.opened_job_ids = recorder.session.stopped_job_ids
                for note in collector.inspector.take_notes():
                    _log(note)


def _announce(context: CommandContext, alerts: Alerts | None, entry: Entry) -> None:
    """Print a new event on standard output, and queue it for the alert command if there is one."""
    line = entry.as_line().decode() if context.args.json else context.appearance.text(plain_event_line(entry)) + "\n"
    _write_or_drop(sys.stdout, line)
    if alerts:
        alerts.send(entry)


def _log(message: str) -> None:
    """Print a message about the recorder itself on standard error."""
    _write_or_drop(sys.stderr, f"gputop: {printable(message)}\n")


def _write_or_drop(stream: TextIO | None, text: str) -> None:
    """Write the text unbuffered, or drop it if that would block or fail.

    Recording must go on even if the log is on a full disk, or is a pipe that no one reads.
    """
    if stream is None:
        return
    with contextlib.suppress(OSError):
        _, writable, _ = select.select([], [stream], [], 0)
        if writable:
            os.write(stream.fileno(), text.encode(stream.encoding, "replace"))
