"""The flags of `gputop run`, and the checks on them. All checks are made before the command starts."""

import argparse
import contextlib
import errno
import os
import stat
from pathlib import Path

from gputop.advisor.advice import SEVERITIES
from gputop.cli.flag_values import number
from gputop.errors import usage_error, write_error
from gputop.recording.snapshot.export import create_file

EXAMPLES = """\
  gputop run -- python train.py --batch-size 32
  gputop run --export run.jsonl.gz -- torchrun --nproc-per-node 8 train.py
"""
_EPILOG = """Standard input and output, signals and the exit status are the command's own.
The summary goes to standard error. Meanwhile, `gputop` in another terminal
shows the job's steps.
"""
_UNSUPPORTED_FLAGS = ("pid", "demo", "duration")
STDOUT_FD, STDERR_FD = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the flags of `gputop run`."""
    parser.usage, parser.epilog = "%(prog)s [options] -- COMMAND...", _EPILOG
    add = parser.add_argument_group("results").add_argument
    add("--export", metavar="FILE", help="record a snapshot of the run, for diff, report and replay")
    add("--output", metavar="FILE", help="write the JSON report to this file at the end")
    add("--force", action="store_true", help="let --output and --export replace a file")
    add("--json", action="store_true", help="print no summary; without --output, print the JSON on standard error")
    add("--interval", metavar="S", type=number(float, 0.1, 3600), help="seconds between readings (default: 1)")
    about = "if the command succeeds, exit with 1 on advice this severe (%(choices)s), or 3 if it was not judged"
    add("--fail-on", metavar="SEVERITY", choices=SEVERITIES, help=about)


def output_files(args: argparse.Namespace) -> list[str]:
    """Return the paths that --output and --export give."""
    return [path for path in (args.output, args.export) if path is not None]


def check_flags(args: argparse.Namespace) -> None:
    """Raise an error if there is no command, a flag does not apply, or an output file or the config is unusable."""
    if not args.words:
        raise usage_error("Give the command to run, as in `gputop run -- python train.py`.")
    for name in _UNSUPPORTED_FLAGS:
        if getattr(args, name) is not None:
            raise usage_error(f"`gputop run` watches its own command to the end, and takes no --{name}.")
    targets = [os.path.realpath(path) for path in output_files(args)]
    is_same_file_twice = len(targets) == 2 and targets[0] == targets[1]
    if is_same_file_twice and targets[0] != os.devnull:
        raise usage_error("--output and --export need a file each.")
    for path in output_files(args):
        _check_not_standard_stream(path)
        _check_writable(Path(path), args.force)
    if args.config:
        from gputop.cli.context import CommandContext

        CommandContext.of(args)  # raises if the config is bad; once the job runs, that would be only a warning


def _check_not_standard_stream(path: str) -> None:
    """Raise a usage error if writing to the path would mix with the command's own output. A terminal is allowed."""
    descriptors = descriptors_of([path], lowest=STDOUT_FD)
    if path == "-" or (STDOUT_FD in descriptors and not stat.S_ISCHR(os.stat(path).st_mode)):
        raise usage_error(f"Standard output is the command's. Give a file instead of {path}.")
    if STDERR_FD in descriptors and os.path.isfile(path):
        raise usage_error(f"{path} takes the command's standard error. Give another file.")


def _check_writable(path: Path, overwrite: bool) -> None:
    """Raise the error that writing to the path would, and change nothing. A pipe is not opened, as that would block."""
    target = Path(os.path.realpath(path))
    if not os.path.exists(path):
        create_file(path).close()
        target.unlink()
        return
    if path.is_dir() or (path.is_file() and not overwrite):
        create_file(path).close()  # always raises here, with gputop's usual message for a path that exists
    # A regular file is replaced by renaming another over it, which needs the right to write in its folder.
    if not os.access(path, os.W_OK) or (path.is_file() and not os.access(target.parent, os.W_OK)):
        raise write_error(path, OSError(errno.EACCES, os.strerror(errno.EACCES)))


def descriptors_of(paths: list[str], lowest: int = STDERR_FD + 1) -> list[int]:
    """Return this process's open descriptors for the same files as these paths.

    With `--export >(ssh ...)`, the shell passes a path such as /dev/fd/63, which works only while that stays open.
    """
    descriptors = set()
    for path in paths:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                if descriptor >= lowest and os.path.samestat(os.stat(path), os.fstat(descriptor)):
                    descriptors.add(descriptor)
    return sorted(descriptors)
