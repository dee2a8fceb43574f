"""gputop record: the flight recorder, and what it has seen."""

import argparse
import contextlib
import math
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path
from typing import TextIO

from gputop import units
from gputop.cli.arguments import refuse_flags
from gputop.cli.parser import FULL_COMMANDS_HELP
from gputop.cli.recordings import folder_flag, history_folder, open_history, require_samples
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import scope_of, scraping_servers, stop_signals
from gputop.cli.values import listed, number
from gputop.collectors.live import LiveCollector
from gputop.collectors.poller_thread import without_loop
from gputop.commands.record.alerts import AlertCommand, Alerts
from gputop.commands.record.loop import Recorder
from gputop.commands.record.systemd import unit
from gputop.config import RECORD_MB, config_folder
from gputop.errors import GputopError
from gputop.privacy.redact import printable
from gputop.recording.recorder.journal import Entry
from gputop.recording.recorder.writer import Writer
from gputop.render.advice import SYMBOLS
from gputop.render.lines import Line, labelled
from gputop.render.terminal import note_lines, print_lines, text_width
from gputop.when import date_and_time

SHARED_FLAGS = ()

_OF_OTHER_COMMANDS = ("pid", "demo", "export", "at", "fail_on")
_FOLDER_VARIABLES = ("XDG_STATE_HOME", "XDG_CONFIG_HOME")  # a shell's settings do not reach systemd's services


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "`gputop replay --since 3h` opens the history; advise, report and export take --since too."
    add = parser.add_argument_group("recording").add_argument
    add("--folder", metavar="DIR", type=Path, help="instead of ~/.local/state/gputop/HOST")
    add("--disk-mb", metavar="N", type=number(float, *RECORD_MB), help="the oldest goes beyond this (default: 1000)")
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    add("--duration", metavar="S", type=number(float, 0), help="stop after this long")
    add("-o", "--only", metavar="INDEX,...", help="only these GPUs", **listed(number(int, 0)))
    add("--server-metrics", metavar="URL,...", help="record a vLLM or SGLang server's metrics too", **listed(str))
    add("--full-commands", action="store_true", help=f"in alerts, {FULL_COMMANDS_HELP}")
    others = parser.add_argument_group("instead of recording")
    add = others.add_mutually_exclusive_group().add_argument
    add("--print-unit", action="store_true", help="print a systemd user unit that records with these flags")
    add("--test-alert", action="store_true", help="run the config's alert_command once, on a test alert")
    add("--events", action="store_true", help="list what has happened")
    others.add_argument("--since", metavar="WHEN", help="from then on: 3h, 03:00 or '2026-01-31 03:00'")
    others.add_argument("--until", metavar="WHEN", help="up to then")


def run(args: argparse.Namespace) -> int:
    refuse_flags(args, _OF_OTHER_COMMANDS, "keeps this machine's own history")
    setup = CommandContext.of(args)
    if args.print_unit:
        return _print_unit(setup)
    if args.test_alert:
        return _test_alert(setup)
    if args.events or args.since is not None or args.until is not None:
        return _list_events(setup)
    without_loop(_record(setup))  # whose turns would be a twentieth of all that a recorder costs
    return 0


async def _record(setup: CommandContext) -> None:
    async with scraping_servers(setup) as servers:
        collector = await LiveCollector.start(follows_clock=True)
        collector.servers = servers
        for each in stop_signals():
            signal.signal(each, lambda *_: collector.stop())
        await _keep(setup, collector)


async def _keep(setup: CommandContext, collector: LiveCollector) -> None:
    args, config, folder, scope = setup.args, setup.config, history_folder(setup), scope_of(setup)
    budget_mb, duration_s = args.disk_mb or config.record_mb, math.inf if args.duration is None else args.duration
    first = scope.narrow(await collector.sample())
    with contextlib.ExitStack() as stack:
        writer = Writer(folder, budget_mb * 1e6, setup.session().origin, _say)
        stack.callback(writer.close)
        alerts = stack.enter_context(contextlib.closing(Alerts(config, _say))) if config.alert_command else None

        def tell(entry: Entry) -> None:
            words = setup.look.text("".join(text for text, _ in _label(entry)) + _words(entry))
            _write(sys.stdout, entry.as_line().decode() if args.json else f"{words}\n")
            if alerts:
                alerts.send(entry)

        recorder = Recorder(setup.session, writer, tell, args.full_commands)
        stack.callback(recorder.finish)
        _say(f"Recording {units.count(len(first.gpus), 'GPU')} to {folder}, within {budget_mb:,.10g} MB.")
        _say(f"To look: gputop replay --since 3h{folder_flag(setup)}")
        if alerts:
            _say(f"alert_command runs on events from {config.alert_severity} up.")
        recorder.add(first)
        async with contextlib.aclosing(collector.samples(config.interval, duration_s)) as samples:
            async for sample in samples:
                recorder.add(scope.narrow(sample))
                collector.at_ease = recorder.session.at_ease


def _say(text: str) -> None:
    _write(sys.stderr, f"gputop: {printable(text)}\n")


def _write(stream: TextIO | None, text: str) -> None:
    """Unbuffered, and dropped if it cannot go: the log may be on the full disk, or a pipe that no one reads."""
    with contextlib.suppress(OSError):
        if stream and select.select([], [stream], [], 0)[1]:
            os.write(stream.fileno(), text.encode(stream.encoding, "replace"))


def _label(entry: Entry) -> Line:
    return [
        (date_and_time(entry.time_s, entry.utc_offset_s) + " ", "dim"),
        (f"{SYMBOLS[entry.severity]} {entry.severity:<11}", entry.severity),
    ]


def _words(entry: Entry) -> str:
    named = entry.kind == "xid" or entry.title.startswith("GPU")
    where = f"GPU {units.index_ranges(list(entry.gpus))}: " if entry.gpus and not named else ""
    repeats = f" (and {entry.repeats:,} more like it)" if entry.repeats else ""
    return "Simulated: " * entry.simulated + where + entry.title + repeats


def _list_events(setup: CommandContext) -> int:
    history = open_history(setup)
    entries = history.entries()
    if not entries:  # "nothing happened" must not stand for "nothing was recorded"
        require_samples(history, history_folder(setup))
    gaps = [f"Nothing was recorded {gap}." for gap in history.gaps(time.time())]
    notes, simulated = [*history.notes, *gaps], history.origin.simulated
    if setup.args.json:
        events = [entry.as_json() for entry in entries]
        print_json({"schema": "gputop.events/1", "simulated": simulated, "events": events, "notes": notes})
        return 0
    width = text_width() if sys.stdout.isatty() else 10**4
    lines = [line for entry in entries for line in labelled(_label(entry), _words(entry), width)]
    print_lines(lines or [[(f"No events in the {'simulated ' * simulated}history of that period.", "")]], setup.look)
    print_lines(note_lines(notes, width), setup.look)
    return 0


def _test_alert(setup: CommandContext) -> int:
    if not setup.config.alert_command:
        path = setup.args.config or config_folder() / "config.yaml"
        raise GputopError("bad-config", f"{path} has no alert_command. Add one, such as `alert_command: logger`.")
    entry = Entry(round(time.time(), 3), "advice", "warning", "A test of gputop's alerts", socket.gethostname())
    entry = entry._replace(utc_offset_s=time.localtime().tm_gmtoff, rule="test", simulated=True)
    entry = entry._replace(evidence=("`gputop record --test-alert` was run",), action="Nothing is wrong.")
    if problem := AlertCommand(setup.config).run(entry):
        raise GputopError("alert-failed", f"The alert command {problem}.")
    if setup.args.json:
        print_json(entry.as_json())
    else:
        print(f"The alert command exited with 0. It was given:\n{entry.as_line().decode()}", end="")
    return 0


def _print_unit(setup: CommandContext) -> int:
    args = setup.args
    flags = {
        "--folder": args.folder and history_folder(setup),
        "--config": args.config and args.config.absolute(),
        "--disk-mb": args.disk_mb,
        "--interval": args.interval,
        "--only": ",".join(map(str, args.only)),
        "--server-metrics": ",".join(args.server_metrics),
        "--price": args.price,
    }
    argv = [sys.executable, "-m", "gputop", "record", *(f"{flag}={value}" for flag, value in flags.items() if value)]
    argv += ["--full-commands"] if args.full_commands else []
    text = unit(argv, {name: os.environ[name] for name in _FOLDER_VARIABLES if os.environ.get(name)})
    if args.json:
        print_json({"unit": text})
    else:
        print(text, end="")
    return 0
