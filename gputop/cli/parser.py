"""The commands, and the flags that they share."""

import argparse
import importlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gputop import __version__
from gputop.advisor.advice import SEVERITIES
from gputop.cli.values import listed, number
from gputop.commandline import PRECISIONS
from gputop.errors import GputopError


class Command(NamedTuple):
    operands: str
    about: str


_MONITOR_FLAGS = ("watch", "fleet", "know", "history", "results")
_MONITOR = Command("[COMMAND]", "top for GPUs that also tells you what to do")
COMMANDS = {
    "attach": Command("PID", "the monitor on one job; the same as -p PID"),
    "advise": Command("[FILE]", "advice on a snapshot or a log; or live, until the job is stable"),
    "whatif": Command("[FILE]", "predict speed, memory and cost on another GPU, batch or precision"),
    "run": Command("-- COMMAND...", "run a job with a probe inside it, and end with a summary"),
    "tune": Command("-- COMMAND...", "measure which batch size, and what else, is fastest"),
    "fit": Command("MODEL", "will it fit? Peak memory and the largest batch, with no GPU"),
    "plan": Command("MODEL", "which GPUs finish a training run soonest, or cheapest"),
    "bench": Command("", "is this card as fast as it should be?"),
    "record": Command("", "the flight recorder: keep this machine's history, and raise alerts"),
    "replay": Command("[FILE]", "the monitor on a snapshot, a log or the recorder's history"),
    "diff": Command("A B", "did a change help? Compare run B with run A"),
    "report": Command("[FILE...]", "a page to share: HTML or Markdown"),
    "export": Command("[FILE]", "write a snapshot or a log as CSV, or without names for a bug report"),
    "verify": Command("FILE...", "check that snapshots are whole"),
    "serve": Command("", "expose readings, phases, advice and cost to Prometheus"),
    "pick": Command("[N]", "print free GPUs for CUDA_VISIBLE_DEVICES, or wait for them"),
    "catalog": Command("[NAME...]", "GPU specifications and prices: list, show or compare"),
    "doctor": Command("", "what is readable here, and why not"),
    "completion": Command("SHELL", "a script that completes commands and flags in your shell"),
}
FILE_HELP = "a snapshot, or a log of nvidia-smi, DCGM or gpustat; - is standard input"
FULL_COMMANDS_HELP = "show whole command lines. Secrets that gputop recognises are masked, and others are not"
DATE_ORDERS = ("dmy", "mdy", "ymd")


_HINTS = {  # by the start of argparse's message
    r"unrecognized arguments: [\d ]+$": "-p takes one pid, and -o takes a list with commas, as in -o 0,1",
    r"argument -p/--pid: '\d+[, ]": "-p takes one pid. -u shows all of a user's jobs",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        hint = next((f". {hint}" for pattern, hint in _HINTS.items() if re.match(pattern, message)), "")
        if "--output" in self._option_string_actions and re.match(r"argument -o/--only: '.*[^\d, -].*' is", message):
            hint = ". -o chooses GPUs by index; for a file, give --output"
        raise GputopError("usage", f"{message[0].upper()}{message[1:]}{hint}. See `{self.prog} --help`.")


def _add_queries(add: Callable[..., None]) -> None:
    add("--query-gpu", metavar="FIELD,...", help="nvidia-smi's fields, as CSV", **listed(str))
    add("--query-compute-apps", metavar="FIELD,...", help="the same, for each process", **listed(str))
    add("--format", metavar="csv,...", help="with noheader or nounits", **listed(str))
    add("--id", metavar="GPU,...", help="only these indices, UUIDs or bus ids", **listed(str))
    add("-l", "--loop", metavar="S", type=number(float, 0.1, 86400), nargs="?", const=5, help="again every S seconds")
    add("--gpustat-json", action="store_true", help="what `gpustat --json` prints")


def parser_for(command: str | None) -> Parser:
    listing = "\n\ncommands:\n" + "\n".join(f"  {name:<12}{each.about}" for name, each in COMMANDS.items())
    spec = COMMANDS[command] if command else _MONITOR
    parser = Parser(
        prog=f"gputop {command}" if command else "gputop",
        usage=f"%(prog)s {spec.operands} [options]".replace("  ", " "),
        description=spec.about + listing * (not command),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    pid = number(int, 1, 2**31 - 1)
    parser.set_defaults(command=command, file=None, files=[], attach_pid=None)
    shown_groups = _MONITOR_FLAGS
    if command:  # its own flags take the place of shared flags of the same name
        module = importlib.import_module(f"gputop.commands.{command}")
        module.add_arguments(parser)
        shown_groups = module.SHARED_FLAGS

    def group(title: str, key: str = "") -> Callable[..., None]:
        """Flags that a command has no use for are accepted, so that an alias with them works everywhere."""
        shown = not key or key in shown_groups
        flags = parser.add_argument_group(title)

        def add(*names: str, help: str, **options: Any) -> None:
            if names[-1] not in parser._option_string_actions:
                flags.add_argument(*names, help=help if shown else argparse.SUPPRESS, **options)

        return add

    add = group("what to watch", "watch")
    add("-p", "--pid", type=pid, help="only this process's job: give a launcher, a rank or a worker")
    add("-o", "--only", metavar="INDEX,...", help="only these GPUs", **listed(number(int, 0)))
    add("-ov", "--only-visible", action="store_true", help="only the GPUs in CUDA_VISIBLE_DEVICES")
    add(
        "-u",
        "--user",
        metavar="NAME",
        nargs="?",
        const=[""],
        help="only this user's jobs (default: yours)",
        **listed(str),
    )
    add(
        "--server-metrics",
        metavar="URL,...",
        help="also read a vLLM or SGLang server's KV cache, queue, latencies and token rates",
        **listed(str),
    )
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    add("--duration", metavar="S", type=number(float, 0), help="watch for this long, then report")
    add(
        "--demo",
        metavar="NAME",
        nargs="?",
        const="",
        help="play a simulated session: node, starved, fp32, leak or fleet",
    )
    add("--or-demo", action="store_true", help="where there is no driver, say so and play the demo")

    add = group("other machines", "fleet")
    add("--ssh", metavar="HOST,...", action="append", help="these hosts, through ssh; gpu[01-16] is a range")
    add("--hosts", metavar="FILE", type=Path, help="the same, from a file with a host on each line")
    add("--ssh-config", metavar="FILE", type=Path, help="instead of ~/.ssh/config")
    add("--remote-command", metavar="CMD", help="how to start gputop there, such as '~/venv/bin/gputop'")
    add("--slurm-job", metavar="ID", help="this Slurm job's GPUs, on all its nodes")
    add("--slurm-via", choices=("ssh", "srun"), help="only this way to its nodes (default: ssh, then srun)")
    add("--prometheus", metavar="URL", help="dcgm-exporter's metrics in this Prometheus; with --since, a past range")

    add = group("with --prometheus", "fleet")
    add(
        "--selector",
        metavar="MATCHERS",
        action="append",
        default=[],
        help="only the series with these labels, as in namespace=ml",
    )
    add("--step", metavar="S", type=number(float, 1, 86400), help="seconds between readings of a past range")
    add("--token-file", metavar="FILE", help="a bearer token; or set GPUTOP_PROMETHEUS_TOKEN")
    add("--basic-auth-file", metavar="FILE", help="USER:PASSWORD; or set GPUTOP_PROMETHEUS_BASIC_AUTH")
    add("--ca-file", metavar="FILE", help="the authority that signed the server's certificate")
    add("--cert-file", metavar="FILE", help="a client certificate")
    add("--key-file", metavar="FILE", help="its key, if that is not in the same file")
    add("--tenant", metavar="ID", help="for Mimir, Cortex or Thanos")

    add = group("what you know", "know")
    add("--price", metavar="USD", type=number(float, 0.001, 10**4), help="what one GPU costs you an hour")
    add("--batch", metavar="N", type=number(int, 1, 10**9), help="the job's batch size, if its command does not say")
    add(
        "--precision",
        metavar="P",
        choices=PRECISIONS,
        help="likewise: %(choices)s",
    )

    add = group("logs", "logs")
    add("--gpu", metavar="ID", help="the GPU, for a log that does not name it")
    add("--host", metavar="NAME", help="only this host, of a recording that has several")
    add("--columns", metavar="NAME,...", help="nvidia-smi's names for a CSV's columns; _ skips one", **listed(str))
    add("--date-order", choices=DATE_ORDERS, help="for a log with dates such as 01/02/2026")
    add(
        "--skim",
        action=argparse.BooleanOptionalAction,
        help="read a long file sooner by running the rules less often, which can miss faults",
    )

    add = group("part of a recording; with no file, of what `gputop record` has kept", "history")
    add("--since", metavar="WHEN", help="from then on: 3h, 90m, 03:00 or '2026-01-31 03:00'")
    add("--until", metavar="WHEN", help="up to then")
    add("--folder", metavar="DIR", type=Path, help="where the recorder keeps its files, if not in the usual place")

    add = group("replay", "replay")
    add("--at", metavar="WHEN", help="open at this time, written as for --since")
    add("--speed", metavar="X", type=number(float, 0.01, 10**4), help="start a replay at this speed")

    add = group("results", "results")
    add("-1", "--once", action="store_true", help="print one frame as text, as happens off a terminal")
    add("--follow", action="store_true", help="with --json: one report a line, each interval")
    add("--export", metavar="FILE", help="record a snapshot meanwhile; - streams it to standard output")
    add("--force", action="store_true", help="let --export replace a file")
    add(
        "--fail-on",
        metavar="SEVERITY",
        choices=SEVERITIES,
        help="exit with 1 on advice this severe, or 3 if not all could be judged: %(choices)s",
    )
    add("--readonly", action="store_true", help="never signal a process")
    add("-m", "--monitor", nargs="?", choices=("auto", "full", "compact"), help=argparse.SUPPRESS)  # nvitop's habit

    if command is None:
        _add_queries(group("for scripts that were written for nvidia-smi or gpustat"))

    add = group("general")
    add("--json", action="store_true", help="print JSON")
    add("-U", "--ascii", action="store_true", help="draw with ASCII only")
    add("--light", action="store_true", help="colours for a light terminal")
    add("--config", metavar="FILE", type=Path, help="instead of ~/.config/gputop/config.yaml")
    add("-V", "--version", action="version", version=f"gputop {__version__}", help="show the version and exit")
    return parser
