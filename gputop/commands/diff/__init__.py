"""gputop diff: did a change help? Compare run B with run A."""

import argparse
from pathlib import Path

from gputop.cli.shared_flags import FILE_HELP
from gputop.commands.diff.flags import ONE_RUN_FLAGS
from gputop.errors import usage_error
from gputop.estimate.blas import single_threaded_blas

SHARED_FLAGS = ("know", "logs")
EXAMPLES = """\
  gputop diff before.jsonl.gz after.jsonl.gz
  gputop diff old.csv new.csv --gpu-a a100-sxm4-80gb --gpu-b h100-sxm5-80gb
  gputop diff node.jsonl.gz node.jsonl.gz --pid-a 4242 --pid-b 5101
"""
_EPILOG = """A flag applies to both runs. With -a or -b after its name, it applies to one:
  --gpu, --price, --columns, --interval, --date-order, --batch, --precision
  --pid, --only INDEX,...   which job or GPUs (default: the busiest job)
  --since, --until          which part of the file
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the two files, --same-work, and the -a and -b forms of the flags that can differ between the runs."""
    parser.epilog = _EPILOG
    for name, about in (("A", f"the run before: {FILE_HELP}"), ("B", "the run after")):
        parser.add_argument("files", metavar=name, type=Path, action="append", help=about)
    parser.set_defaults(files=None)  # argparse warns of an operand that starts as an empty list
    about = "each file is one whole job, and both did the same work: compare their durations"
    parser.add_argument("--same-work", action="store_true", help=about)
    for flag, options in ONE_RUN_FLAGS.items():
        for side in "ab":
            parser.add_argument(f"--{flag}-{side}", help=argparse.SUPPRESS, **options)


def run(args: argparse.Namespace) -> int:
    """Compare the two runs, print the result, and return the exit status."""
    if all(path == Path("-") for path in args.files):
        raise usage_error("Only one of the runs can come from standard input.")
    if args.export:
        raise usage_error("--export records one run. Use `gputop export FILE` on each.")
    with single_threaded_blas():  # numpy and scipy are imported only now, so that --help does not wait for them
        from gputop.commands.diff.command import diff

    return diff(args)
