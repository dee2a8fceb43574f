"""gputop run: start a command with the probe, and end with a summary.

The command starts first, and a forked watcher does the rest, so that nothing in the monitoring can hold it up, end it
or change its status. This file is on the way to the command's start, and imports little.
"""

import argparse
import contextlib
import errno
import os
import select
import shutil
import stat
import sys
import time
from pathlib import Path
from typing import NoReturn

from gputop.advisor.advice import SEVERITIES
from gputop.cli.values import number
from gputop.collectors.jobs.feed import RunFolder, make_run_folder, pid_space, write_run
from gputop.commands.run.missing_probe import is_python, why_no_probe
from gputop.commands.run.outcome import CRASHED, FINISH_S, Launch, not_judged
from gputop.commands.run.supervisor import Supervisor, callers_environment, end_like, release_descriptors
from gputop.errors import ERROR, NOT_JUDGED, GputopError, write_error
from gputop.privacy.redact import mask_command, printable
from gputop.pytorch.inject import with_probe
from gputop.recording.snapshot.export import create_file

SHARED_FLAGS = ("know",)

BRIEF_S = 1  # a command that ends sooner, without a probe, leaves nothing to sum up
_OF_OTHER_COMMANDS = ("pid", "demo", "duration")
_EPILOG = """Standard input and output, signals and the exit status are the command's own.
The summary goes to standard error. Meanwhile, `gputop` in another terminal
shows the job's steps.

  gputop run -- python train.py --batch-size 32
  gputop run --export run.jsonl.gz -- torchrun --nproc-per-node 8 train.py
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s [options] -- COMMAND...", _EPILOG
    add = parser.add_argument_group("results").add_argument
    add("--output", metavar="FILE", help="write the JSON report there at the end")
    add("--export", metavar="FILE", help="record a snapshot meanwhile, for diff, report and replay")
    add("--force", action="store_true", help="let --output and --export replace a file")
    add("--json", action="store_true", help="no summary; without --output, the report goes to standard error")
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    about = "if the command succeeds, exit with 1 on advice this severe (%(choices)s), or 3 if it was not judged"
    add("--fail-on", metavar="SEVERITY", choices=SEVERITIES, help=about)


def run(args: argparse.Namespace) -> int:
    _check(args)
    kept = _descriptors_of([path for path in (args.output, args.export) if path])
    environment, folder, problem = callers_environment(), None, None
    try:
        folder = make_run_folder()
        environment = with_probe(environment, folder)
    except GputopError as error:
        problem = f"{error} The command runs without the probe."
    began_s, began = time.time(), time.monotonic()
    try:
        job = Supervisor(args.words, environment)
    except OSError as error:
        _tidy(folder)
        _say(_cannot_run(args.words[0], error))
        return 127 if error.errno == errno.ENOENT else 126
    launch, watcher = Launch(args, job.pid, began_s, problem), None
    with contextlib.suppress(OSError):
        release_descriptors(kept)
        if folder:
            ancestors = os.getpid(), os.getppid()
            write_run(folder, RunFolder(job.pid, time.time(), mask_command(args.words), ancestors, pid_space()))
        watcher = _start_watcher(launch)
    for descriptor in kept:
        os.close(descriptor)
    status = job.wait()
    took_s, probed = time.monotonic() - began, _tidy(folder)
    wanted = probed or problem or took_s >= BRIEF_S or args.output or args.export or args.json or args.fail_on
    verdict = 0
    if watcher is None:
        verdict = _without_monitoring(args, "could not be started")
    elif not wanted:
        job.wait_for_helper(watcher[0], 0)
        if is_python(args.words) and not status:
            _say(why_no_probe(args.words))
    else:
        with contextlib.suppress(OSError):
            os.write(watcher[1], f"{status} {took_s}".encode())
        verdict = _verdict_of(args, job.wait_for_helper(watcher[0], FINISH_S))
    return end_like(status or verdict)


def _verdict_of(args: argparse.Namespace, watcher_status: int | None) -> int:
    """Return the exit status for a command that succeeded. The watcher's is None if it had to be killed."""
    if watcher_status is None:
        return _without_monitoring(args, "did not finish in time")
    if not 0 <= watcher_status <= NOT_JUDGED:
        return _without_monitoring(args, "crashed")
    return watcher_status


def _without_monitoring(args: argparse.Namespace, what_happened: str) -> int:
    """Say what the failure of the monitoring costs, and return the exit status for a command that succeeded."""
    _say(f"No summary: the monitoring {what_happened}.")
    files = [path for path in (args.output, args.export) if path]
    if files:
        _say(f"{' and '.join(files)} may be missing or cut short.")
    if args.fail_on:
        _say(not_judged(f"the monitoring {what_happened}"))
        return NOT_JUDGED
    return ERROR if files else 0


def _check(args: argparse.Namespace) -> None:
    """What is wrong with the flags is said before the command starts."""
    if not args.words:
        raise GputopError("usage", "Give the command to run, as in `gputop run -- python train.py`.")
    for name in _OF_OTHER_COMMANDS:
        if getattr(args, name) is not None:
            raise GputopError("usage", f"`gputop run` watches its own command to the end, and takes no --{name}.")
    paths = [name for name in (args.output, args.export) if name is not None]
    if len(paths) == 2 and len({os.path.realpath(name) for name in paths} - {os.devnull}) == 1:
        raise GputopError("usage", "--output and --export need a file each.")
    for name in paths:
        if name == "-" or (1 in _descriptors_of([name], 1) and not stat.S_ISCHR(os.stat(name).st_mode)):
            raise GputopError("usage", f"Standard output is the command's. Give a file instead of {name}.")
        if 2 in _descriptors_of([name], 2) and os.path.isfile(name):
            raise GputopError("usage", f"{name} takes the command's standard error. Give another file.")
        _check_writable(Path(name), args.force)
    if args.config:
        from gputop.cli.setup import CommandContext

        CommandContext.of(args)


def _check_writable(path: Path, overwrite: bool) -> None:
    """Without opening a pipe, which would wait for its reader."""
    target, is_new = Path(os.path.realpath(path)), not os.path.exists(path)
    if is_new or path.is_dir() or (path.is_file() and not overwrite):
        create_file(path).close()
    if is_new:
        target.unlink()
    elif not os.access(path, os.W_OK) or (path.is_file() and not os.access(target.parent, os.W_OK)):
        raise write_error(path, OSError(errno.EACCES, os.strerror(errno.EACCES)))


def _descriptors_of(paths: list[str], lowest: int = 3) -> list[int]:
    """Those that the paths stand for, as in `--export >(ssh ...)`."""
    found = set()
    for path in paths:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if descriptor >= lowest and os.path.samestat(os.stat(path), os.fstat(descriptor)):
                    found.add(descriptor)
    return sorted(found)


def _cannot_run(program: str, error: OSError) -> str:
    hints = {
        "A variable goes before `gputop run`.": "=" in program,
        "Give its words one by one, or use `sh -c`.": " " in program,
        f"Try `python {program}`.": program.endswith(".py") and os.path.isfile(program),
        "Check the interpreter on its #! line.": error.errno == errno.ENOENT and bool(shutil.which(program)),
        f"Try ./{program}.": "/" not in program and os.path.isfile(program),
    }
    cause = "command not found" if error.errno == errno.ENOENT else error.strerror
    return f"Cannot run {program}: {cause}. {next((hint for hint, applies in hints.items() if applies), '')}".strip()


def _tidy(folder: Path | None) -> bool:
    """Whether a probe has reported. Reports stay for a while, since another gputop may not have read them yet."""
    with contextlib.suppress(OSError):
        if folder and any(folder.glob("*.json")):
            return True
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
    return False


def _say(text: str) -> None:
    """Dropped if it cannot go: standard error may be a pipe that no one reads."""
    with contextlib.suppress(OSError):
        if sys.stderr and select.select([], [2], [], BRIEF_S)[1]:
            os.write(2, f"gputop: {printable(text)}\n".encode(sys.stderr.encoding, "replace"))


def _start_watcher(launch: Launch) -> tuple[int, int]:
    """Its pid, and the pipe that tells it how the command ended."""
    read, write = os.pipe()
    if not (pid := os.fork()):
        os.close(write)
        _be_watcher(launch, read)
    os.close(read)
    return pid, write


def _be_watcher(launch: Launch, outcome: int) -> NoReturn:
    verdict = CRASHED
    try:
        from gputop.commands.run.watcher import watch

        verdict = watch(launch, outcome)
    except Exception as error:
        _say(f"The monitoring failed, which does not affect the command ({type(error).__name__}: {error}).")
    finally:
        os._exit(verdict)
