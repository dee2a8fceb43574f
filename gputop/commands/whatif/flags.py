"""Declare the flags of `gputop whatif`."""

import argparse
from collections.abc import Callable
from pathlib import Path

from gputop.cli.flag_values import number
from gputop.cli.shared_flags import FILE_HELP
from gputop.commandline import PRECISIONS
from gputop.estimate.speed import FAMILIES, KINDS

EXAMPLES = """\
  gputop whatif run.jsonl.gz --to l40s                  how would this recorded job do on an L40S?
  gputop whatif --gpu l4 --to l40s --workload train     how much faster would training be?
  gputop whatif --gpu l4 --batch 32 --to-batch 64       what would a larger batch gain?
"""
_EPILOG = "With a FILE, the job is the one in it that ran steadily for longest. The flags override what it shows."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    parser.add_argument("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)
    _add_change_arguments(parser.add_argument_group("what to change").add_argument)
    _add_job_arguments(parser.add_argument_group("the job as it runs now").add_argument)


def _add_change_arguments(add: Callable[..., object]) -> None:
    add("--to", metavar="ID", help="another GPU; `gputop catalog` lists them")
    add("--to-batch", metavar="N", type=number(int, 1, 10**9), help="another batch size for each GPU")
    add("--to-precision", metavar="P", choices=PRECISIONS, help="another precision: %(choices)s")
    add("--to-gpus", metavar="N", type=number(int, 1, 64), help="another number of GPUs")
    add("--to-slice", metavar="SIZE", choices=("1g", "2g", "3g", "4g"), help="a MIG slice: %(choices)s")
    add("--to-power-limit", metavar="W", type=number(float, 1, 10**4), help="a power limit for each GPU, in watts")
    add("--to-price", metavar="USD", type=number(float, 0.001, 10**4), help="what one --to GPU costs you an hour")


def _add_job_arguments(add: Callable[..., object]) -> None:
    add("--gpu", metavar="ID", help="the GPU that the job runs on now")
    add("--gpus", metavar="N", type=number(int, 1, 64), help="how many of them (default: 1)")
    add("--workload", metavar="KIND", choices=KINDS, help="what the job does: %(choices)s")
    add("--family", metavar="NAME", choices=FAMILIES, help="the kind of model: %(choices)s")
    add("--util", metavar="PCT", type=number(float, 0, 100), help="the mean utilization")
    add("--sm-active", metavar="PCT", type=number(float, 0, 100), help="the mean SM activity, from GPM or DCGM")
    add("--memory-mib", metavar="N", type=number(float, 1, 10**7), help="the peak memory of one GPU, in MiB")
    add("--power-w", metavar="W", type=number(float, 1, 10**4), help="the mean power draw of one GPU")
