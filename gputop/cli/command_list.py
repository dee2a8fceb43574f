"""The list of commands. A new command is one module in gputop/commands/ and one line in `COMMANDS`.

A command's module is imported only when that command runs. It defines:

- `add_arguments(parser)`, which adds its own flags. They replace shared flags of the same name.
- `run(args)`, which returns the exit status.
- `SHARED_FLAGS`, the keys of the groups of shared flags that it uses. Its help lists only those.
- `EXAMPLES`, the lines that open its help.
"""

import importlib
from types import ModuleType
from typing import NamedTuple


class Command(NamedTuple):
    """What the entry point knows about a command without importing it."""

    operands: str  # as the usage line shows them
    summary: str
    takes_program: bool = False  # the words after `--` are a program to run, and arrive as `args.words`
    wraps_program: bool = False  # like `time`: the `--` is optional, and standard output belongs to the program
    is_check: bool = False  # the exit status is a verdict, so it must not be 0 if the output was cut short
    # A command ignores most shared flags that it has no use for. To ignore these would mislead, so they are refused.
    takes_live_hosts: bool = False  # --ssh, --hosts, --slurm-job, and --prometheus without a past period
    takes_server_metrics: bool = False  # --server-metrics
    takes_at: bool = False  # --at


COMMANDS = {
    "attach": Command("PID", "monitor one job; the same as -p PID", takes_server_metrics=True),
    "advise": Command(
        "[FILE]", "advise on running jobs, a snapshot or a log", takes_live_hosts=True, takes_server_metrics=True
    ),
    "whatif": Command("[FILE]", "predict speed, memory and cost on another GPU, batch or precision"),
    "run": Command("-- COMMAND...", "run a job, time its steps and sum it up", takes_program=True, wraps_program=True),
    "tune": Command("-- COMMAND...", "find the fastest batch size and other settings by trial", takes_program=True),
    "fit": Command("MODEL", "predict peak memory and the largest batch, without a GPU"),
    "plan": Command("MODEL", "find the GPUs that finish a training run soonest or cheapest"),
    "bench": Command("", "check that a GPU is as fast as it should be", is_check=True),
    "record": Command("", "keep this machine's history, and raise alerts", takes_server_metrics=True),
    "replay": Command("[FILE]", "open a snapshot, a log or the recorded history in the monitor", takes_at=True),
    "diff": Command("A B", "compare run B with run A, to see whether a change helped"),
    "report": Command("[FILE...]", "write an HTML or Markdown page to share"),
    "export": Command("[FILE]", "convert a snapshot or a log to CSV, or anonymize it"),
    "verify": Command("FILE...", "check that snapshots are complete and undamaged", is_check=True),
    "serve": Command("", "expose readings, phases, advice and cost to Prometheus"),
    "pick": Command("[N]", "print free GPUs for CUDA_VISIBLE_DEVICES, or wait for them"),
    "catalog": Command("[NAME...]", "list or compare GPU specifications and prices"),
    "doctor": Command("", "show what gputop can read on this machine, and what it cannot"),
    "completion": Command("SHELL", "print a tab-completion script for your shell"),
}

# What `gputop` runs when no command is named. Its flags choose between two modules.
NO_COMMAND = Command(
    "[COMMAND]",
    "top for GPUs that also tells you what to do",
    takes_live_hosts=True,
    takes_server_metrics=True,
    takes_at=True,
)
MONITOR_MODULE, QUERY_MODULE = "monitor", "query"


def import_command(name: str) -> ModuleType:
    """Import and return the module of this name in gputop/commands/."""
    return importlib.import_module(f"gputop.commands.{name}")
