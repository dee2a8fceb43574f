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
    """Run the command to its end, with gputop's probe loaded into it to time its steps, and a forked monitor beside it.

    Return the command's exit status. If that is 0, return gputop's own, which reflects --fail-on and the output files.
    """
    check_flags(args)
    output_descriptors = descriptors_of(output_files(args))
    environment, reports_folder, probe_problem = callers_environment(), None, None
    try:
        reports_folder = make_run_folder()
        environment = with_probe(environment, reports_folder)
    except GputopError as error:
        probe_problem = f"{error} The command runs without the probe."
    began_s, began_monotonic_s = time.time(), time.monotonic()
    try:
        supervisor = Supervisor(args.words, environment)
    except OSError as error:
        _remove_unused_folder(reports_folder)
        _print_message(_cannot_run_message(args.words[0], error))
        return NOT_FOUND if error.errno == errno.ENOENT else NOT_EXECUTABLE
    launch = Launch(args, supervisor.pid, began_s, probe_problem)
    watcher = _start_monitoring(launch, reports_folder, output_descriptors)
    outcome = Outcome(supervisor.wait(), time.monotonic() - began_monotonic_s)
    was_probed = _has_probe_reports(reports_folder)
    _remove_unused_folder(reports_folder)
    if watcher is None:
        own_status = _report_failed_monitoring(args, "could not be started")
    else:
        own_status = _finish_monitoring(supervisor, watcher, launch, outcome, was_probed)
    return exit_like_command(outcome.status or own_status)


def _start_monitoring(launch: Launch, reports_folder: Path | None, output_descriptors: list[int]) -> _Watcher | None:
    """Announce the run to other gputop processes, and fork the process that monitors it. Return None if that fails.

    Afterwards this process holds none of the caller's files but standard error. The forked one keeps the output files.
    """
    watcher = None
    with contextlib.suppress(OSError):
        release_descriptors(keep=output_descriptors)
        if reports_folder:
            command, ancestors = mask_command(launch.args.words), (os.getpid(), os.getppid())
            write_run(reports_folder, RunCommand(launch.pid, time.time(), command, ancestors, pid_space()))
        watcher = _fork_watcher(launch)
    for descriptor in output_descriptors:
        os.close(descriptor)
    return watcher


def _finish_monitoring(
    supervisor: Supervisor, watcher: _Watcher, launch: Launch, outcome: Outcome, was_probed: bool
) -> int:
    """Once the command has ended, have the monitoring process write its results, or kill it if there is nothing to say.

    `was_probed` says that gputop's probe inside the job reported. Return the status that gputop should exit with if the
    command succeeded.
    """
    args = launch.args
    has_something_to_say = was_probed or launch.probe_problem or outcome.took_s >= MIN_SUMMARY_S
    wants_results = output_files(args) or args.json or args.fail_on
    if not (has_something_to_say or wants_results):
        supervisor.wait_for_watcher(watcher.pid, timeout_s=0)
        if starts_python(args.words) and not outcome.status:
            _print_message(why_no_probe(args.words))
        return 0
    with contextlib.suppress(OSError):
        os.write(watcher.outcome_pipe, outcome.encode())
    watcher_status = supervisor.wait_for_watcher(watcher.pid, FINISH_TIMEOUT_S)
    if watcher_status is None:
        return _report_failed_monitoring(args, "did not finish in time")
    if not 0 <= watcher_status <= NOT_JUDGED:  # NOT_JUDGED is the highest of gputop's own exit statuses
        return _report_failed_monitoring(args, "crashed")
    return watcher_status


def _report_failed_monitoring(args: argparse.Namespace, what_happened: str) -> int:
    """Say which results are missing as the monitoring failed. Return gputop's exit status if the command succeeded."""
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


def _has_probe_reports(reports_folder: Path | None) -> bool:
    """Return whether gputop's probe inside the job has written any report into the run's folder."""
    with contextlib.suppress(OSError):
        return reports_folder is not None and any(reports_folder.glob("*.json"))
    return False


def _remove_unused_folder(reports_folder: Path | None) -> None:
    """Remove the run's folder unless the job wrote step reports into it, which another gputop may still read."""
    if reports_folder and not _has_probe_reports(reports_folder):
        shutil.rmtree(reports_folder, ignore_errors=True)


def _print_message(text: str) -> None:
    """Print a line on standard error, or drop it if that would block, as on a pipe that no one reads."""
    with contextlib.suppress(OSError):
        _, writable, _ = select.select([], [2], [], STDERR_TIMEOUT_S)
        if sys.stderr and writable:
            os.write(2, f"gputop: {printable(text)}\n".encode(sys.stderr.encoding, "replace"))


def _fork_watcher(launch: Launch) -> _Watcher:
    """Fork the process that monitors the command, with a pipe through which to tell it how the command ended."""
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
