"""gputop diff: did a change help? Compare run B with run A."""

import argparse
from pathlib import Path
from typing import Any

from gputop.cli.folding import fold_recording
from gputop.cli.parser import DATE_ORDERS, FILE_HELP
from gputop.cli.recordings import recording_of
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.values import listed, number
from gputop.commandline import PRECISIONS
from gputop.commands.diff.compared_run import ComparedRun, run_of
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.json_result import diff_json
from gputop.commands.diff.text import diff_text
from gputop.commands.diff.trace import Trace
from gputop.errors import GputopError
from gputop.render.terminal import print_lines, text_width

SHARED_FLAGS = ("know", "logs")

_FOR_ONE_RUN: dict[str, dict[str, Any]] = {
    "gpu": {},
    "price": {"type": number(float, 0.001, 10**4)},
    "columns": listed(str),
    "interval": {"type": number(float, 0.1, 3600)},
    "date-order": {"choices": DATE_ORDERS},
    "pid": {"type": number(int, 1, 2**31 - 1)},
    "only": listed(number(int, 0)),
    "since": {},
    "until": {},
    "batch": {"type": number(int, 1, 10**9)},
    "precision": {"choices": PRECISIONS},
}
_EPILOG = """A flag holds for both runs. With -a or -b after its name, it holds for one:
  --gpu, --price, --columns, --interval, --date-order, --batch, --precision
  --pid, --only INDEX,...   which job or GPUs (default: the busiest job)
  --since, --until          which part of the file

  gputop diff before.jsonl.gz after.jsonl.gz
  gputop diff old.csv new.csv --gpu-a a100-sxm4-80gb --gpu-b h100-sxm5-80gb
  gputop diff node.jsonl.gz node.jsonl.gz --pid-a 4242 --pid-b 5101
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    for name, about in (("A", f"the run before: {FILE_HELP}"), ("B", "the run after")):
        parser.add_argument("files", metavar=name, type=Path, action="append", help=about)
    parser.set_defaults(files=None)  # argparse warns of an operand that starts as an empty list
    about = "each file is one whole job, and both did the same work: go by their time"
    parser.add_argument("--same-work", action="store_true", help=about)
    for flag, options in _FOR_ONE_RUN.items():
        for side in "ab":
            parser.add_argument(f"--{flag}-{side}", help=argparse.SUPPRESS, **options)


def read_run(shared: CommandContext, side: str, path: Path) -> tuple[ComparedRun, int]:
    """And the exit status that --fail-on gives it."""
    args = shared.args
    names = [flag.replace("-", "_") for flag in _FOR_ONE_RUN]
    own = {name: value for name in names if (value := getattr(args, f"{name}_{side}"))}
    setup = shared._replace(args=argparse.Namespace(**vars(args) | own | {"file": path}))
    trace = Trace()
    try:
        recording = recording_of(setup, path)
        session = fold_recording(setup, recording, trace.add)
    except GputopError as error:
        hint = f" (write --columns-{side} for this run alone)" * ("--columns" in str(error))
        error.args = (f"Run {side.upper()}{hint}: {error}",)
        raise
    found = run_of(session, trace, args.same_work)
    status = setup.exit_status(session, notes=recording.notes) if side == "b" else 0
    return found._replace(notes=(*recording.notes, *found.notes)), status


def run(args: argparse.Namespace) -> int:
    files = [str(path) for path in args.files]
    if files == ["-", "-"]:
        raise GputopError("usage", "Only one of the runs can come from standard input.")
    if args.export:
        raise GputopError("usage", "--export records one run. Use `gputop export FILE` on each.")
    setup = CommandContext.of(args)
    (a, _), (b, status) = (read_run(setup, side, path) for side, path in zip("ab", args.files))
    seen = Comparison.of(a, b, args.same_work)
    if args.json:
        print_json(diff_json(seen, files))
    else:
        print_lines(diff_text(seen, files, text_width()), setup.look)
    return status
