"""gputop record: keep this machine's history and raise alerts, or list the events that were recorded."""

import argparse
import asyncio
import socket
import time
from pathlib import Path

from gputop.cli.arguments import refuse_flags
from gputop.cli.context import CommandContext, print_json
from gputop.cli.flag_values import list_options, number
from gputop.cli.shared_flags import FULL_COMMANDS_HELP
from gputop.commands.record.alerts import AlertCommand
from gputop.commands.record.event_text import print_events
from gputop.commands.record.service import record_until_stopped
from gputop.commands.record.systemd import print_unit
from gputop.config import RECORD_MB_RANGE, config_folder
from gputop.errors import GputopError
from gputop.recording.recorder.journal import Entry

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop record                        record until stopped
  gputop record --print-unit           print a systemd unit that keeps it running
  gputop record --events --since 3h    list what has happened"""

_REFUSED_FLAGS = ("pid", "demo", "export", "at", "fail_on")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags for recording, and those that do something else instead."""
    parser.epilog = "`gputop replay --since 3h` opens the history; advise, report and export take --since too."
    add = parser.add_argument_group("recording").add_argument
    add("--folder", metavar="DIR", type=Path, help="record here, instead of in ~/.local/state/gputop/HOST")
    add(
        "--disk-mb",
        metavar="N",
        type=number(float, *RECORD_MB_RANGE),
        help="delete the oldest history to stay within this size (default: 1000)",
    )
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    add("--duration", metavar="S", type=number(float, 0), help="stop after this long")
    add("-o", "--only", metavar="INDEX,...", help="only these GPUs", **list_options(number(int, 0)))
    add("--server-metrics", metavar="URL,...", help="record a vLLM or SGLang server's metrics too", **list_options(str))
    add("--full-commands", action="store_true", help=f"in alerts, {FULL_COMMANDS_HELP}")

    group = parser.add_argument_group("instead of recording")
    add = group.add_mutually_exclusive_group().add_argument
    add("--print-unit", action="store_true", help="print a systemd user unit that records with these flags")
    add("--test-alert", action="store_true", help="run the config's alert_command once, on a test alert")
    add("--events", action="store_true", help="list the recorded events")
    group.add_argument("--since", metavar="WHEN", help="list those from this time: 3h, 03:00 or '2026-01-31 03:00'")
    group.add_argument("--until", metavar="WHEN", help="list those up to this time")


def run(args: argparse.Namespace) -> int:
    """Record until stopped, or do the one other thing that a flag asks for."""
    refuse_flags(args, _REFUSED_FLAGS, "keeps this machine's own history")
    context = CommandContext.of(args)
    if args.print_unit:
        print_unit(context)
    elif args.test_alert:
        _send_test_alert(context)
    elif args.events or args.since is not None or args.until is not None:
        print_events(context)
    else:
        asyncio.run(record_until_stopped(context))
    return 0


def _send_test_alert(context: CommandContext) -> None:
    """Run the config's alert command on a made-up alert, and print that alert. Raise an error if the command fails."""
    if not context.config.alert_command:
        path = context.args.config or config_folder() / "config.yaml"
        raise GputopError("bad-config", f"{path} has no alert_command. Add one, such as `alert_command: logger`.")
    entry = Entry(
        time_s=round(time.time(), 3),
        kind="advice",
        severity="warning",
        title="A test of gputop's alerts",
        host=socket.gethostname(),
        utc_offset_s=time.localtime().tm_gmtoff,
        rule="test",
        evidence=("`gputop record --test-alert` was run",),
        action="Nothing is wrong.",
        simulated=True,
    )
    if problem := AlertCommand(context.config).run(entry):
        raise GputopError("alert-failed", f"The alert command {problem}.")
    if context.args.json:
        print_json(entry.as_json())
    else:
        print(f"The alert command exited with 0. It was given:\n{entry.as_line().decode()}", end="")
