"""Run a command, and turn its problems into one message and an exit status."""

import argparse
import errno
import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Sequence

from gputop.cli import garbage
from gputop.cli.arguments import parse_arguments
from gputop.cli.remotes import remote_modules
from gputop.cli.separator import run_at, with_separator
from gputop.errors import GputopError
from gputop.privacy.redact import printable

_CHECKS = ("--fail-on", "--check", "bench", "verify")
_BEYOND_AN_INSTANT = ("duration", "export", "fail_on", "demo", "since", "until", "at", "folder")


def _module_for(args: argparse.Namespace) -> str:
    if args.command not in (None, "attach"):
        return str(args.command)
    given = any(getattr(args, flag) is not None for flag in _BEYOND_AN_INSTANT)
    needs_more = given or args.follow or args.or_demo or args.server_metrics or remote_modules(args)
    return "instant" if args.json and not needs_more else "monitor"


def main(argv: Sequence[str]) -> int:
    argv = with_separator(argv)
    own = argv[: argv.index("--")] if "--" in argv and {"run", "tune"} & set(argv) else argv
    try:
        args = parse_arguments(argv)
        command = importlib.import_module(f"gputop.commands.{_module_for(args)}")
        garbage.after_imports()
        return int(command.run(args))
    except GputopError as error:
        if "--json" in own:
            stream = sys.stderr if run_at(own) is not None else sys.stdout  # which is the command's
            print(json.dumps({"error": {"code": error.code, "message": str(error)}}), file=stream)
        else:
            print(f"gputop: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _output_failed(error: OSError) -> int:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or what is buffered fails again at exit
    if error.errno == errno.EPIPE:  # a reader such as `head` has what it wanted, but a check must not seem to pass
        return (128 + signal.SIGPIPE) * any(word.partition("=")[0] in _CHECKS for word in sys.argv[1:])
    print(f"gputop: {printable(str(error.filename or 'The output'))} failed: {error.strerror}.", file=sys.stderr)
    return 2


def run() -> None:
    garbage.before_imports()
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EIO):
            raise
        status = _output_failed(error)
    if "gputop.commands.instant" in sys.modules:  # it leaves nothing to clean up, and a script waits for it
        os._exit(status)
    garbage.before_exit()
    sys.exit(status)
