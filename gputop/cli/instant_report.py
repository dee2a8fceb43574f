"""`gputop --json`: one reading of this machine. Scripts wait for it, so it imports no more than it needs."""

import argparse
from concurrent.futures import wait
from contextlib import closing

from gputop.cli import garbage
from gputop.collectors.first_sample import require_process, start_first_sample
from gputop.scope import Scope

# The driver's thread gets this long to reach its blocking calls. Once the imports have begun, it would have to wait
# 5 ms for the interpreter's lock at each step on the way there.
HEAD_START_S = 0.005


def print_instant_report(args: argparse.Namespace) -> int:
    """Print the JSON report of one sample, and return the exit status."""
    first_sample = start_first_sample(args.pid)
    wait([first_sample], HEAD_START_S)  # let the driver's thread get going before imports compete for the GIL
    with garbage.paused():  # these imports overlap with the wait for the driver, which saves a tenth of the time
        from gputop.cli.context import CommandContext, print_json
        from gputop.render.json_report.host import report

    session = CommandContext.of(args).new_session()
    scope = Scope(args.only, args.only_visible, args.pid)
    require_process(args.pid)
    collector, sample, notes = first_sample.result()
    with closing(collector):
        session.add(scope.narrow(sample))
    print_json(report(session, [*scope.notes_on(sample), *notes, *collector.inspector.take_notes()]))
    return 0
