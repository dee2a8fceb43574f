"""gputop export: a snapshot or a log as CSV or as a snapshot, with or without names."""

import argparse
import contextlib
import gzip
import math
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from gputop import units
from gputop.cli.context import CommandContext, print_json
from gputop.cli.from_recording import recording_of
from gputop.cli.progress import Progress
from gputop.cli.read_recording import PROGRESS_AFTER_S, SAMPLES_BETWEEN_UPDATES
from gputop.cli.shared_flags import FILE_HELP, FULL_COMMANDS_HELP
from gputop.cli.watching import scope_of
from gputop.commands.export.csv_table import CsvWriter
from gputop.errors import GputopError, usage_error
from gputop.privacy.redact import printable
from gputop.recording.anonymize import Anonymizer, anonymous_origin
from gputop.recording.recording import Recording, unknown_date_order
from gputop.recording.snapshot.export import Export, atomic_write
from gputop.samples import Origin, Sample

SHARED_FLAGS = ("know", "logs", "history")
EXAMPLES = """\
  gputop export run.jsonl.gz > run.csv                          a snapshot as CSV
  gputop export --since 3h --output today.jsonl.gz              the last 3 hours of `gputop record`
  gputop export run.jsonl.gz --anonymize --output bug.jsonl.gz  without names, for a bug report"""

SCHEMA = "gputop.export/1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)
    add("--output", metavar="OUT", type=Path, help="a .csv file, or a snapshot: .jsonl.gz (default: CSV on stdout)")
    add("--anonymize", action="store_true", help="drop users, hosts, commands and ids, for a bug report")
    add("--full-commands", action="store_true", help=FULL_COMMANDS_HELP)
    add("--force", action="store_true", help="let --output replace a file")


def run(args: argparse.Namespace) -> int:
    """Write the chosen part of a recording as CSV or as a snapshot, and say what was written."""
    context = CommandContext.of(args)
    path = None if args.output == Path("-") else args.output  # None is standard output
    _check_usage(context, path)
    recording = recording_of(context, takes_fleet=not (args.pid or args.only or args.only_visible))
    samples = _samples_in_scope(context, recording)
    origin = context.new_session(recording.origin).origin  # with what the flags state, such as --price
    if origin.date_order_unknown:
        raise unknown_date_order("an export")
    if args.anonymize:
        samples, origin = map(Anonymizer(origin.fleet).anonymous, samples), anonymous_origin(origin)
    count = _write_samples(context, recording, samples, origin, path)
    _print_result(args, path, origin, count, recording.notes)
    return 0


def _write_samples(
    context: CommandContext, recording: Recording, samples: Iterator[Sample], origin: Origin, path: Path | None
) -> int:
    """Write the samples, up to --duration, while showing the progress. Return how many were written."""
    args = context.args
    first = next(samples, None)  # before the output is opened, so that an empty recording leaves no file
    if first is None:
        raise GputopError("bad-file", " ".join([f"{args.file} holds no samples.", *recording.notes]))
    rows_go_to_terminal = path is None and sys.stdout.isatty()  # a progress bar would be mixed into them
    progress = Progress(context.appearance, math.inf if rows_go_to_terminal else PROGRESS_AFTER_S)
    count = 0
    with progress, _open_writer(path, origin, args) as writer:
        for sample in chain([first], samples):
            elapsed_s = sample.time_s - first.time_s
            if args.duration is not None and elapsed_s > args.duration:
                break
            writer.add(sample)
            count += 1
            if count % SAMPLES_BETWEEN_UPDATES == 0:
                written = units.length(elapsed_s, origin.interval_unknown)
                progress.show(recording.read_share(), f"Writing: {written} so far")
    return count


def _print_result(
    args: argparse.Namespace, path: Path | None, origin: Origin, count: int, notes: Sequence[str]
) -> None:
    """Say what was written, with the recording's notes: as JSON on stdout, or else in words on stderr."""
    if args.json:
        print_json(
            {
                "schema": SCHEMA,
                "output": str(path),
                "format": "snapshot" if _is_snapshot(path) else "csv",
                "samples": count,
                "anonymized": args.anonymize,
                "simulated": origin.simulated,
                "notes": notes,
            }
        )
        return
    lines = list(notes)
    if path:
        samples = units.count(count, "simulated sample" if origin.simulated else "sample")
        lines.append(f"Wrote {samples} to {path}, anonymized." if args.anonymize else f"Wrote {samples} to {path}.")
    sys.stderr.writelines(f"{printable(line)}\n" for line in lines)


def _samples_in_scope(context: CommandContext, recording: Recording) -> Iterator[Sample]:
    """Yield the samples, narrowed to the chosen GPUs or job. With -p, they start when that job is first seen."""
    scope, pid = scope_of(context), context.args.pid
    # A recording that was made of this very pid is kept whole. Any other ends with the job.
    samples = scope.narrow_all(recording.samples(), past_job_end=pid == recording.origin.attached_pid)
    if pid:
        first = next((sample for sample in samples if scope.job_running), None)
        if first is None:
            raise GputopError("no-such-process", f"No job in this recording has the pid {pid}.")
        yield first
    yield from samples


def _check_usage(context: CommandContext, path: Path | None) -> None:
    """Raise a usage error if no recording is given, a flag does not apply, or the output would replace the input."""
    args = context.args
    if not context.is_recorded:
        raise usage_error("Give a file, or --since 3h for what `gputop record` has kept.")
    if args.json and not path:
        raise usage_error("The CSV takes standard output for itself, so --json needs --output FILE.")
    if args.export:
        raise usage_error("`gputop export` writes to --output FILE, not to --export.")
    if args.user:
        raise usage_error("`gputop export` does not filter by user. -p PID keeps one job, and -o INDEX some GPUs.")
    if path and args.file and _are_same_file(path, args.file):
        raise usage_error(f"--output would replace {path}, which is being read. Choose another name.")


def _are_same_file(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _is_snapshot(path: Path | None) -> bool:
    """Return whether a file of this name is written as a snapshot (.jsonl or .gz) and not as CSV (.csv or .csv.gz)."""
    name = path.name.lower() if path else ""
    return name.endswith((".gz", ".jsonl")) and not name.endswith(".csv.gz")


@contextlib.contextmanager
def _open_writer(path: Path | None, origin: Origin, args: argparse.Namespace) -> Iterator[CsvWriter | Export]:
    """Open a writer of samples: CSV on stdout if `path` is None, and else a file that appears whole or not at all."""
    if path is None:
        try:
            yield CsvWriter(sys.stdout, origin, args.anonymize, args.full_commands)
            sys.stdout.flush()
        except BrokenPipeError:
            raise  # the reader has had enough, as `head` does, which is no error
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or what is buffered fails again at exit
            raise GputopError("cannot-write", f"Cannot write to standard output: {error.strerror}.") from None
        return
    with atomic_write(path, args.force) as draft:
        if _is_snapshot(path):
            with contextlib.closing(Export(draft, origin)) as export:
                yield export
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(draft, "wt", encoding="utf-8", newline="") as file:
                yield CsvWriter(file, origin, args.anonymize, args.full_commands)
