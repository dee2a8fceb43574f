"""gputop run: start a command with the probe, and end with a summary.

The command starts first, and a forked watcher does the monitoring, so that nothing in that can hold the command up, end
it or change its status. The command's start waits for this file's imports, so it has few.
"""

import argparse
import contextlib
import errno
import os
import select
import shutil
import sys
import time
from pathlib import Path
from typing import NamedTuple, NoReturn

from gputop.collectors.jobs.feed import RunCommand, make_run_folder, pid_space, write_run
from gputop.commands.run.flags import EXAMPLES, add_arguments, check_flags, descriptors_of, output_files
from gputop.commands.run.missing_probe import starts_python, why_no_probe
from gputop.commands.run.outcome import FINISH_TIMEOUT_S, WATCHER_CRASHED, Launch, Outcome, not_judged_message
from gputop.commands.run.supervisor import Supervisor, callers_environment, exit_like_command, release_descriptors
from gputop.errors import ERROR, NOT_JUDGED, GputopError
from gputop.privacy.redact import mask_command, printable
from gputop.pytorch.inject import with_probe

SHARED_FLAGS = ("know",)

__all__ = ["EXAMPLES", "add_arguments", "run"]

MIN_SUMMARY_S = 1  # a command that ends sooner, without a probe, leaves nothing to sum up
STDERR_TIMEOUT_S = 1
NOT_EXECUTABLE, NOT_FOUND = 126, 127  # the exit statuses that a shell gives


class _Watcher(NamedTuple):
    """The forked process that monitors the command."""

    pid: int
    outcome_pipe: int  # the descriptor through which it is told how the command ended


def run(args: argparse.Namespace) -> int:
    """Run the command to its end, and return its exit status, or gputop's own if it succeeded but a check did not."""
    check_flags(args)
    output_descriptors = descriptors_of(output_files(args))
    environment, feed_folder, feed_problem = callers_environment(), None, None
    try:
        feed_folder = make_run_folder()
        environment = with_probe(environment, feed_folder)
    except GputopError as error:
        feed_problem = f"{error} The command runs without the probe."
    began_s, began_monotonic_s = time.time(), time.monotonic()
    try:
        supervisor = Supervisor(args.words, environment)
    except OSError as error:
        _remove_unused_folder(feed_folder)
        _print_message(_cannot_run_message(args.words[0], error))
        return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
    launch = Launch(args, supervisor.pid, began_s, feed_problem)
    watcher = _start_monitoring(launch, feed_folder, output_descriptors)
    outcome = Outcome(supervisor.wait(), time.monotonic() - began_monotonic_s)
    was_probed = _has_probe_reports(feed_folder)
    _remove_unused_folder(feed_folder)
    if watcher is None:
        own_status = _report_failed_monitoring(args, "could not be started")
    else:
        own_status = _finish_monitoring(supervisor, watcher, launch, outcome, was_probed)
    return exit_like_command(outcome.status or own_status)


def _start_monitoring(launch: Launch, feed_folder: Path | None, output_descriptors: list[int]) -> _Watcher | None:
    """Announce the run to other gputop processes, and fork the watcher. Return None if that fails.

    Afterwards this process holds none of the caller's files but standard error. The watcher keeps the output files.
    """
    watcher = None
    with contextlib.suppress(OSError):
        release_descriptors(keep=output_descriptors)
        if feed_folder:
            command, ancestors = mask_command(launch.args.words), (os.getpid(), os.getppid())
            write_run(feed_folder, RunCommand(launch.pid, time.time(), command, ancestors, pid_space()))
        watcher = _fork_watcher(launch)
    for descriptor in output_descriptors:
        os.close(descriptor)
    return watcher


def _finish_monitoring(
    supervisor: Supervisor, watcher: _Watcher, launch: Launch, outcome: Outcome, was_probed: bool
) -> int:
    """Have the watcher write its results, if there is anything to say. Return the status for a successful command."""
    args = launch.args
    has_findings = was_probed or launch.feed_problem or outcome.took_s >= MIN_SUMMARY_S
    wants_results = output_files(args) or args.json or args.fail_on
    if not (has_findings or wants_results):
        supervisor.wait_for_watcher(watcher.pid, timeout_s=0)
        if starts_python(args.words) and not outcome.status:
            _print_message(why_no_probe(args.words))
        return 0
    with contextlib.suppress(OSError):
        os.write(watcher.outcome_pipe, outcome.encode())
    watcher_status = supervisor.wait_for_watcher(watcher.pid, FINISH_TIMEOUT_S)
    if watcher_status is None:
        return _report_failed_monitoring(args, "did not finish in time")
    if not 0 <= watcher_status <= NOT_JUDGED:
        return _report_failed_monitoring(args, "crashed")
    return watcher_status


def _report_failed_monitoring(args: argparse.Namespace, what_happened: str) -> int:
    """Say what the failure of the monitoring costs, and return the exit status for a command that succeeded."""
    _print_message(f"No summary: the monitoring {what_happened}.")
    files = output_files(args)
    if files:
        _print_message(f"{' and '.join(files)} may be missing or cut short.")
    if args.fail_on:
        _print_message(not_judged_message(f"the monitoring {what_happened}"))
        return NOT_JUDGED
    return ERROR if files else 0


def _cannot_run_message(program: str, error: OSError) -> str:
    """Return why a program could not be started, with the fix if the mistake is a common one."""
    is_not_found = error.errno == errno.ENOENT
    message = f"Cannot run {program}: {'command not found' if is_not_found else error.strerror}."
    if "=" in program:
        return f"{message} A variable goes before `gputop run`."
    if " " in program:
        return f"{message} Give its words one by one, or use `sh -c`."
    if program.endswith(".py") and os.path.isfile(program):
        return f"{message} Try `python {program}`."
    if is_not_found and shutil.which(program):
        return f"{message} Check the interpreter on its #! line."
    if "/" not in program and os.path.isfile(program):
        return f"{message} Try ./{program}."
    return message


def _has_probe_reports(feed_folder: Path | None) -> bool:
    with contextlib.suppress(OSError):
        return feed_folder is not None and any(feed_folder.glob("*.json"))
    return False


def _remove_unused_folder(feed_folder: Path | None) -> None:
    """Remove the run's folder unless a probe reported into it. Another gputop may not have read the reports yet."""
    if feed_folder and not _has_probe_reports(feed_folder):
        shutil.rmtree(feed_folder, ignore_errors=True)


def _print_message(text: str) -> None:
    """Print a line on standard error, or drop it if that would block, as on a pipe that no one reads."""
    with contextlib.suppress(OSError):
        _, writable, _ = select.select([], [2], [], STDERR_TIMEOUT_S)
        if sys.stderr and writable:
            os.write(2, f"gputop: {printable(text)}\n".encode(sys.stderr.encoding, "replace"))


def _fork_watcher(launch: Launch) -> _Watcher:
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        os.close(write_end)
        _run_watcher(launch, read_end)
    os.close(read_end)
    return _Watcher(pid, write_end)


def _run_watcher(launch: Launch, outcome_pipe: int) -> NoReturn:
    """In the forked process, monitor the command and exit. Whatever happens, never return into the parent's code."""
    status = WATCHER_CRASHED
    try:
        from gputop.commands.run.watcher import watch

        status = watch(launch, outcome_pipe)
    except Exception as error:
        _print_message(f"The monitoring failed, which does not affect the command ({type(error).__name__}: {error}).")
    finally:
        os._exit(status)
