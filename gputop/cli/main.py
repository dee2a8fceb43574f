"""The entry point: run a command, and turn its problems into one message and an exit status."""

import errno
import io
import json
import os
import signal
import sys
from collections.abc import Sequence

from gputop.cli import garbage
from gputop.cli.arguments import count_queries, parse_arguments
from gputop.cli.command_line import CommandLine, split_command_line
from gputop.cli.command_list import MONITOR_MODULE, QUERY_MODULE, import_command
from gputop.errors import ERROR, GputopError
from gputop.privacy.redact import printable

CHECK_FLAGS = ("--fail-on", "--check")  # these make the exit status of any command a verdict
OUTPUT_ERRORS = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EIO)  # a closed pipe, a full disk, a lost terminal
SIGNALLED = 128  # a shell reports a process that a signal ended as this plus the signal's number


def run() -> None:
    """Run gputop as a program: set up the process, call `main`, and exit with its status."""
    garbage.pause()
    _prepare_standard_streams()
    try:
        status = main(sys.argv[1:])
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in OUTPUT_ERRORS:
            raise
        status = _handle_output_error(error, split_command_line(sys.argv[1:]))
    sys.exit(status)


def main(argv: Sequence[str]) -> int:
    """Run the command line `argv`, and return its exit status."""
    try:
        args = parse_arguments(argv)
        module = import_command(args.command or (QUERY_MODULE if count_queries(args) else MONITOR_MODULE))
        garbage.resume()
        return int(module.run(args))
    except GputopError as error:
        _print_error(error, split_command_line(argv))
        return error.exit_status
    except KeyboardInterrupt:
        return SIGNALLED + signal.SIGINT


def _prepare_standard_streams() -> None:
    """Make printing safe where a standard stream is closed, or its encoding lacks some characters."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")


def _print_error(error: GputopError, line: CommandLine) -> None:
    """Print the error as a line of text, or as JSON if the command line has --json."""
    if "--json" in line.own_words:
        stream = sys.stderr if line.command.wraps_program else sys.stdout
        print(json.dumps({"error": {"code": error.code, "message": str(error)}}), file=stream)
    else:
        print(f"gputop: {printable(str(error))}", file=sys.stderr)


def _handle_output_error(error: OSError, line: CommandLine) -> int:
    """Discard any further output, report the failed write unless it was to a closed pipe, and return the status."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or what is buffered fails again at exit
    if error.errno == errno.EPIPE:
        # A reader such as `head` has what it wanted, which is no error. But an unfinished check must not seem to pass.
        has_check_flag = any(word.partition("=")[0] in CHECK_FLAGS for word in line.own_words)
        return SIGNALLED + signal.SIGPIPE if line.command.is_check or has_check_flag else 0
    print(f"gputop: {printable(str(error.filename or 'The output'))} failed: {error.strerror}.", file=sys.stderr)
    return ERROR
