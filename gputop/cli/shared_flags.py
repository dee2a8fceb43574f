"""The flags that all commands share, in the groups that `--help-all` shows."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

from gputop import __version__
from gputop.advisor.advice import SEVERITIES
from gputop.cli.flag_values import list_options, number
from gputop.commandline import PRECISIONS

FILE_HELP = "a snapshot, or a log of nvidia-smi, DCGM, gpustat or W&B; - is standard input"
FULL_COMMANDS_HELP = "show whole command lines; only the secrets that gputop recognises are masked"
DATE_ORDERS = ("dmy", "mdy", "ymd")
parse_pid = number(int, 1, 2**31 - 1)


class Flag:
    """The arguments for one call of `add_argument`. A `common` flag is listed by `--help`, too."""

    def __init__(self, *names: str, common: bool = False, **options: Any) -> None:
        self.names = names
        self.is_common = common
        self.options = options


class FlagGroup(NamedTuple):
    """One section of shared flags in `--help-all`."""

    key: str | None  # as a command's SHARED_FLAGS names it; None if every command uses the group
    title: str
    flags: list[Flag]


_WATCH_FLAGS = [
    Flag("-p", "--pid", common=True, type=parse_pid, help="only the job of this launcher, rank or worker"),
    Flag("-o", "--only", common=True, metavar="INDEX,...", help="only these GPUs", **list_options(number(int, 0))),
    Flag("-ov", "--only-visible", action="store_true", help="only the GPUs in CUDA_VISIBLE_DEVICES"),
    Flag(
        "-u",
        "--user",
        common=True,
        metavar="NAME",
        nargs="?",
        const=[""],
        help="only this user's jobs (default: yours)",
        **list_options(str),
    ),
    Flag(
        "--server-metrics",
        metavar="URL,...",
        help="also read a vLLM or SGLang server's KV cache, queue, latencies and token rates",
        **list_options(str),
    ),
    Flag("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)"),
    Flag("--duration", common=True, metavar="S", type=number(float, 0), help="watch for this long, then report"),
    Flag(
        "--demo",
        metavar="NAME",
        nargs="?",
        const="",
        help="play a simulated session: node, starved, fp32, leak or fleet",
    ),
    Flag("--or-demo", action="store_true", help="if there is no driver, say so and play the demo"),
]

_REMOTE_FLAGS = [
    Flag("--ssh", metavar="HOST,...", action="append", help="watch these hosts through ssh; gpu[01-16] is a range"),
    Flag("--hosts", metavar="FILE", type=Path, help="like --ssh, with one host on each line of a file"),
    Flag("--ssh-config", metavar="FILE", type=Path, help="use this instead of ~/.ssh/config"),
    Flag("--remote-command", metavar="CMD", help="how to start gputop on the hosts, such as '~/venv/bin/gputop'"),
    Flag("--slurm-job", metavar="ID", help="watch this Slurm job's GPUs, on all its nodes"),
    Flag("--slurm-via", choices=("ssh", "srun"), help="how to reach the job's nodes (default: ssh, then srun)"),
    Flag("--prometheus", metavar="URL", help="read dcgm-exporter's metrics from here; with --since, a past period"),
]

_PROMETHEUS_FLAGS = [
    Flag(
        "--selector",
        metavar="MATCHERS",
        action="append",
        default=[],
        help="only the series with these labels, as in namespace=ml",
    ),
    Flag("--step", metavar="S", type=number(float, 1, 86400), help="seconds between readings of a past period"),
    Flag("--token-file", metavar="FILE", help="a bearer token; or set GPUTOP_PROMETHEUS_TOKEN"),
    Flag("--basic-auth-file", metavar="FILE", help="USER:PASSWORD; or set GPUTOP_PROMETHEUS_BASIC_AUTH"),
    Flag("--ca-file", metavar="FILE", help="the authority that signed the server's certificate"),
    Flag("--cert-file", metavar="FILE", help="a client certificate"),
    Flag("--key-file", metavar="FILE", help="the client certificate's key, if it is in a separate file"),
    Flag("--tenant", metavar="ID", help="the tenant in Mimir, Cortex or Thanos"),
]

_JOB_FACT_FLAGS = [
    Flag("--price", common=True, metavar="USD", type=number(float, 0.001, 10**4), help="what one GPU costs an hour"),
    Flag("--batch", metavar="N", type=number(int, 1, 10**9), help="the job's batch size, if its command has none"),
    Flag("--precision", metavar="P", choices=PRECISIONS, help="its precision, if its command has none: %(choices)s"),
]

_LOG_FLAGS = [
    Flag("--gpu", metavar="ID", help="the GPU model, for a log that does not name it"),
    Flag("--host", metavar="NAME", help="only this host, of a recording that has several"),
    Flag(
        "--columns", metavar="NAME,...", help="nvidia-smi's names for a CSV's columns; _ skips one", **list_options(str)
    ),
    Flag("--date-order", choices=DATE_ORDERS, help="how to read a log's dates, such as 01/02/2026"),
    Flag(
        "--skim",
        action=argparse.BooleanOptionalAction,
        help="read a long file faster by running the rules less often, which can miss faults",
    ),
]

_PERIOD_FLAGS = [
    Flag(
        "--since",
        common=True,
        metavar="WHEN",
        help="start at 3h (ago), 03:00 or '2026-01-31 03:00'; with no file, read what `gputop record` has kept",
    ),
    Flag("--until", metavar="WHEN", help="end at this time, written as for --since"),
    Flag("--folder", metavar="DIR", type=Path, help="the folder of `gputop record`, if it is not the usual one"),
]

_REPLAY_FLAGS = [
    Flag("--at", common=True, metavar="WHEN", help="open at this time, written as for --since"),
    Flag("--speed", common=True, metavar="X", type=number(float, 0.01, 10**4), help="play X times faster"),
]

_OUTPUT_FLAGS = [
    Flag("-1", "--once", common=True, action="store_true", help="print one frame as text (the default in a pipe)"),
    Flag("-v", "--verbose", common=True, action="store_true", help="print all advice in full, and the GPUs compared"),
    Flag("--follow", action="store_true", help="with --json: print one report a line, at each interval"),
    Flag("--export", common=True, metavar="FILE", help="also save a snapshot; - is standard output"),
    Flag("--force", action="store_true", help="let --export replace a file"),
    Flag(
        "--fail-on",
        common=True,
        metavar="SEVERITY",
        choices=SEVERITIES,
        help="exit with 1 on advice this severe (%(choices)s), or with 3 if not everything could be judged",
    ),
    Flag("--readonly", action="store_true", help="never signal a process"),
    # Accepted and ignored, because users of nvitop type it out of habit.
    Flag("-m", "--monitor", nargs="?", choices=("auto", "full", "compact"), help=argparse.SUPPRESS),
]

_GENERAL_FLAGS = [
    Flag("--json", common=True, action="store_true", help="print JSON"),
    Flag("-U", "--ascii", action="store_true", help="draw with ASCII only"),
    Flag("--light", action="store_true", help="use colours for a light terminal"),
    Flag("--config", metavar="FILE", type=Path, help="use this instead of ~/.config/gputop/config.yaml"),
    Flag("-V", "--version", action="version", version=f"gputop {__version__}", help="show the version"),
    Flag("-h", "--help", common=True, action="help", help="show the common flags"),
    Flag("--help-all", common=True, action="help", help="show every flag"),
]

SHARED_GROUPS = [
    FlagGroup("watch", "what to watch", _WATCH_FLAGS),
    FlagGroup("fleet", "other machines", _REMOTE_FLAGS),
    FlagGroup("fleet", "Prometheus", _PROMETHEUS_FLAGS),
    FlagGroup("know", "facts about the job", _JOB_FACT_FLAGS),
    FlagGroup("logs", "logs", _LOG_FLAGS),
    FlagGroup("history", "part of a recording", _PERIOD_FLAGS),
    FlagGroup("replay", "replay", _REPLAY_FLAGS),
    FlagGroup("results", "output", _OUTPUT_FLAGS),
    FlagGroup(None, "display and config", _GENERAL_FLAGS),
]

# These are not shared: they are accepted only when no command is named.
QUERY_GROUP = FlagGroup(
    None,
    "nvidia-smi and gpustat formats",
    [
        Flag(
            "--query-gpu",
            metavar="FIELD,...",
            help="print nvidia-smi's fields for each GPU, as CSV",
            **list_options(str),
        ),
        Flag(
            "--query-compute-apps", metavar="FIELD,...", help="print its fields for each process", **list_options(str)
        ),
        Flag("--format", metavar="csv,...", help="add noheader or nounits", **list_options(str)),
        Flag("--id", metavar="GPU,...", help="only these indices, UUIDs or bus ids", **list_options(str)),
        Flag("-l", "--loop", metavar="S", type=number(float, 0.1, 86400), nargs="?", const=5, help="repeat every S s"),
        Flag("--gpustat-json", action="store_true", help="print what `gpustat --json` prints"),
    ],
)
