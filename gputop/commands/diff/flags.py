"""The shared flags that `gputop diff` also takes for one run alone, as in --gpu-a."""

import argparse
from typing import Any

from gputop.cli.flag_values import list_options, number
from gputop.cli.shared_flags import DATE_ORDERS
from gputop.commandline import PRECISIONS

ONE_RUN_FLAGS: dict[str, dict[str, Any]] = {  # each with its options for `add_argument`
    "gpu": {},
    "price": {"type": number(float, 0.001, 10**4)},
    "columns": list_options(str),
    "interval": {"type": number(float, 0.1, 3600)},
    "date-order": {"choices": DATE_ORDERS},
    "pid": {"type": number(int, 1, 2**31 - 1)},
    "only": list_options(number(int, 0)),
    "since": {},
    "until": {},
    "batch": {"type": number(int, 1, 10**9)},
    "precision": {"choices": PRECISIONS},
}


def arguments_for(args: argparse.Namespace, side: str) -> argparse.Namespace:
    """Return a copy of the arguments for run "a" or "b", in which its own flags replace the shared ones."""
    names = [flag.replace("-", "_") for flag in ONE_RUN_FLAGS]
    own_values = {name: value for name in names if (value := getattr(args, f"{name}_{side}"))}
    return argparse.Namespace(**(vars(args) | own_values))
