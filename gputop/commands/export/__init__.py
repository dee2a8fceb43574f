"""gputop export: a snapshot or a log as CSV or as a snapshot, with or without names."""

import argparse
import contextlib
import gzip
import math
import os
import sys
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from gputop import units
from gputop.cli.folding import PROGRESS_AFTER_S, SHARE_EVERY
from gputop.cli.parser import FILE_HELP, FULL_COMMANDS_HELP
from gputop.cli.progress import Progress
from gputop.cli.recordings import recording_of
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.sources import scope_of
from gputop.commands.export.csv_table import Table
from gputop.errors import GputopError, refuse
from gputop.privacy.redact import printable
from gputop.recording.anonymize import Anonymizer, anonymous_origin
from gputop.recording.recording import Recording, unknown_date_order
from gputop.recording.snapshot.export import Export, whole_or_not_at_all
from gputop.samples import Origin, Sample

SHARED_FLAGS = ("know", "logs", "history")

SCHEMA = "gputop.export/1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", type=Path, nargs="?", help=FILE_HELP)
    add("--output", metavar="OUT", type=Path, help="a .csv file, or a snapshot: .jsonl.gz (default: CSV on stdout)")
    add("--anonymize", action="store_true", help="drop users, hosts, commands and ids, for a bug report")
    add("--full-commands", action="store_true", help=FULL_COMMANDS_HELP)
    add("--force", action="store_true", help="let --output replace a file")


def run(args: argparse.Namespace) -> int:
    setup, path = CommandContext.of(args), None if args.output == Path("-") else args.output
    _check(setup, path)
    recording = recording_of(setup, takes_fleet=not (args.pid or args.only or args.only_visible))
    samples, origin, count = _samples(setup, recording), setup.session(recording.origin).origin, 0
    if origin.date_order_unknown:
        raise unknown_date_order("an export")
    if args.anonymize:
        samples, origin = map(Anonymizer(origin.fleet).anonymous, samples), anonymous_origin(origin)
    if (first := next(samples, None)) is None:
        raise GputopError("bad-file", " ".join([f"{args.file} holds no samples.", *recording.notes]))
    progress = Progress(setup.look, math.inf if not path and sys.stdout.isatty() else PROGRESS_AFTER_S)
    with progress, _writer(path, origin, args) as writer:
        for sample in chain([first], samples):
            if args.duration is not None and sample.time_s - first.time_s > args.duration:
                break
            writer.add(sample)
            if (count := count + 1) % SHARE_EVERY == 0:
                written = units.length(sample.time_s - first.time_s, origin.interval_unknown)
                progress.show(recording.read_share(), f"Writing: {written} so far")
    if args.json:
        done = {"output": str(path), "format": "snapshot" if _is_snapshot(path) else "csv", "samples": count}
        flags = {"anonymized": args.anonymize, "simulated": origin.simulated}
        print_json({"schema": SCHEMA, **done, **flags, "notes": recording.notes})
        return 0
    what = units.count(count, "simulated sample" if origin.simulated else "sample")
    wrote = [f"Wrote {what} to {path}{', anonymized' * args.anonymize}."] if path else []
    sys.stderr.writelines(f"{printable(line)}\n" for line in (*recording.notes, *wrote))
    return 0


def _samples(setup: CommandContext, recording: Recording) -> Iterator[Sample]:
    """With -p, from when that job is first seen."""
    scope, pid = scope_of(setup), setup.args.pid
    samples = scope.follow(recording.samples(), pid == recording.origin.attached_pid)
    if pid:
        if (first := next((sample for sample in samples if scope.job_running), None)) is None:
            raise GputopError("no-such-process", f"No job in this recording has the pid {pid}.")
        yield first
    yield from samples


def _check(setup: CommandContext, path: Path | None) -> None:
    args = setup.args
    is_source = path and args.file and path.exists() and args.file.exists() and path.samefile(args.file)
    problems = {
        "Give a file, or --since 3h for what `gputop record` has kept.": not setup.is_recorded,
        "The CSV takes standard output for itself, so --json needs --output FILE.": args.json and not path,
        "`gputop export` writes to --output FILE, not to --export.": args.export,
        "`gputop export` does not filter by user. -p PID keeps one job, and -o INDEX some GPUs.": args.user,
        f"--output would replace {path}, which is being read. Choose another name.": is_source,
    }
    refuse(problems)


def _is_snapshot(path: Path | None) -> bool:
    name = path.name.lower() if path else ""
    return name.endswith((".gz", ".jsonl")) and not name.endswith(".csv.gz")


@contextlib.contextmanager
def _writer(path: Path | None, origin: Origin, args: argparse.Namespace) -> Iterator[Table | Export]:
    if path is None:
        try:
            yield Table(sys.stdout, origin, args.anonymize, args.full_commands)
            sys.stdout.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or what is buffered fails again at exit
            raise GputopError("cannot-write", f"Cannot write to standard output: {error.strerror}.") from None
        return
    with whole_or_not_at_all(path, args.force) as draft:
        if _is_snapshot(path):
            with contextlib.closing(Export(draft, origin)) as export:
                yield export
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            with opener(draft, "wt", encoding="utf-8", newline="") as file:
                yield Table(file, origin, args.anonymize, args.full_commands)
