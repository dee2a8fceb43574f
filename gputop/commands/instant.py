"""gputop --json, of this machine and this instant. Scripts wait for it, so it imports no more than it needs."""

import argparse
from concurrent.futures import wait
from contextlib import closing
from importlib import import_module

from gputop.collectors.opening import begin_opening, require_process
from gputop.scope import Scope

HEAD_START_S = 0.005  # to reach the calls that block: beside imports, it waits 5 ms for the interpreter at each step


def run(args: argparse.Namespace) -> int:
    wait([opening := begin_opening(args.pid)], HEAD_START_S)
    from gputop.cli.setup import CommandContext, print_json  # with the advisor, while the driver is read
    from gputop.render.json_report.host import report

    import_module("gputop.collectors.host.poller")
    session, scope = CommandContext.of(args).session(), Scope(args.only, args.only_visible, args.pid)
    require_process(args.pid)
    collector, first, notes = opening.result()
    with closing(collector):
        session.add(scope.narrow(first))
    print_json(report(session, [*scope.notes_on(first), *notes]))
    return 0
