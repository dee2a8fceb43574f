"""gputop tune: measure which batch size, and what else, is fastest."""

import argparse

from gputop.commands.tune.flags import EXAMPLES, add_arguments, check_flags
from gputop.estimate.blas import single_threaded_blas

SHARED_FLAGS = ()

__all__ = ["EXAMPLES", "add_arguments", "run"]


def run(args: argparse.Namespace) -> int:
    """Run the search, print its result, and return the exit status."""
    check_flags(args)
    with single_threaded_blas():  # numpy and scipy are imported only now, so that --help does not wait for them
        from gputop.commands.tune.command import tune

    return tune(args)
