"""gputop report: a page to share, as HTML or Markdown."""

import argparse
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from gputop.advisor.accounting.goodput import HostLedger
from gputop.advisor.session.session import Session
from gputop.cli.context import CommandContext, print_json
from gputop.cli.exit_status import worst_status
from gputop.cli.from_recording import recording_of
from gputop.cli.read_recording import fold_recording
from gputop.cli.shared_flags import FILE_HELP, FULL_COMMANDS_HELP
from gputop.commands.report.content import Section, section
from gputop.commands.report.json_result import page_figures, run_figures
from gputop.commands.report.series import HostSeries
from gputop.errors import GputopError, SourceError, usage_error
from gputop.privacy.redact import printable
from gputop.recording.snapshot.export import atomic_write
from gputop.render.json_values import Json

SHARED_FLAGS = ("know", "logs", "history")
EXAMPLES = """\
  gputop report run.jsonl.gz            write run.html, a page to share
  gputop report --since 3h --markdown   the last 3 hours of `gputop record`, as Markdown
  gputop report --demo starved          try it on a simulated session"""

STANDARD_STREAM = Path("-")
MARKDOWN_ENDINGS = (".md", ".markdown")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", metavar="FILE", type=Path, nargs="*", help=FILE_HELP)
    parser.set_defaults(files=())  # argparse warns of an empty list here
    add(
        "--output",
        metavar="PAGE",
        type=Path,
        help="PAGE.html or PAGE.md; - is standard output (default: the first FILE's name with .html, in this folder)",
    )
    add("--markdown", action="store_true", help="write Markdown, to standard output unless there is an --output")
    add("--full-commands", action="store_true", help=FULL_COMMANDS_HELP)
    add("--force", action="store_true", help="replace PAGE if it exists")
    add("--demo", metavar="NAME", nargs="?", const="", help="a simulated session: node, starved, fp32, leak or fleet")


class HostResult(NamedTuple):
    """All that is kept of one host of a recording, so that memory does not grow with the number of files."""

    section: Section
    figures: Json  # empty without --json


class HostRecord:
    """Gathers what the page needs of one host while a recording is read."""

    def __init__(self) -> None:
        self._series = HostSeries()
        self._ledger = HostLedger(self._series.add_phase)

    def add(self, session: Session) -> None:
        """Update the chart data and the account of GPU time from the session. Call this after each sample."""
        self._series.add(session)
        self._ledger.add(session)

    def finish(self, name: str, session: Session, notes: Sequence[str], args: argparse.Namespace) -> HostResult:
        """Return the host's section of the page, and its JSON figures if they are wanted."""
        series, ledger, full_commands = self._series, self._ledger, args.full_commands
        figures = run_figures(name, session, ledger, series.steps, notes, full_commands) if args.json else {}
        return HostResult(section(name, session, series, ledger, notes, full_commands), figures)


def run(args: argparse.Namespace) -> int:
    """Read each recording, write the page or print its figures, and return the worst status that --fail-on gives."""
    context, output = CommandContext.of(args), _output_path(args)
    _check_usage(context, output)
    if output and output != STANDARD_STREAM:  # checked before the reading, which may take minutes
        _check_may_replace(output, args.files, args.force)
        _check_folder(output)
    results, statuses = [], []
    for path, name in zip(args.files or [None], _run_names(args)):
        host_results, status = _read_recording(context, path, name)
        results += host_results
        statuses.append(status)
    if output:
        is_markdown = args.markdown or output.suffix.lower() in MARKDOWN_ENDINGS
        _write(output, _page([result.section for result in results], is_markdown), args.force)
    if args.json:
        print_json(page_figures([result.figures for result in results], str(output) if output else None))
    elif output != STANDARD_STREAM:
        print(f"Wrote {printable(str(output))}", file=sys.stderr)
    return worst_status(statuses)


def _page(sections: Sequence[Section], is_markdown: bool) -> bytes:
    """Return the whole page, as Markdown or as HTML, encoded in UTF-8."""
    from gputop.commands.report import templating  # it imports Jinja, which --help and --json do without

    return (templating.as_markdown(sections) if is_markdown else templating.as_html(sections)).encode()


def _output_path(args: argparse.Namespace) -> Path | None:
    """Return where the page goes: --output, standard output for Markdown, nowhere for --json, or a default name."""
    if args.output:
        return Path(args.output)
    if args.markdown:
        return STANDARD_STREAM
    if args.json:
        return None
    if args.files and args.files[0] != STANDARD_STREAM:
        stem = Path(args.files[0].name.removesuffix(".gz")).stem
        return Path(f"{stem}.html")
    if args.demo is not None:
        return Path(f"gputop-{Path(args.demo).name or 'demo'}.html")
    return Path(time.strftime("gputop-%Y%m%d-%H%M%S.html"))


def _check_usage(context: CommandContext, output: Path | None) -> None:
    """Raise a usage error if no recording is given, or if the flags contradict each other."""
    args = context.args
    if not args.files and not context.is_recorded:
        raise usage_error("Give a file, --demo, or --since 3h for what `gputop record` has kept.")
    if args.files and args.demo is not None:
        raise usage_error("Give a file or --demo, not both.")
    if args.json and output == STANDARD_STREAM:
        raise usage_error("--json takes standard output: give the page a file with --output.")
    if args.files.count(STANDARD_STREAM) > 1:
        raise usage_error("Standard input can be read only once.")
    if args.export is not None:
        raise usage_error("report writes no snapshot. Use `gputop export`.")


def _run_names(args: argparse.Namespace) -> list[str]:
    """Return a title for each recording. The page is for other people, so folders show only to tell files apart."""
    if not args.files:
        return ["Flight recorder" if args.demo is None else f"Demo {args.demo}".strip()]
    names = ["Standard input" if path == STANDARD_STREAM else path.name for path in args.files]
    if len(set(names)) == len(names):
        return names
    paths = [os.path.abspath(path) for path in args.files]
    common_folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, common_folder) for path in paths]


def _read_recording(context: CommandContext, path: Path | None, name: str) -> tuple[list[HostResult], int]:
    """Return a result for each host of a recording, and the exit status that --fail-on gives the recording."""
    recording = recording_of(context, path, takes_fleet=True)
    records: dict[Session, HostRecord] = defaultdict(HostRecord)

    def after_each_sample(session: Session) -> None:
        records[session].add(session)

    sessions: dict[str, Session]  # by the title of their section
    if recording.origin.fleet:
        from gputop.cli.fleet import fleet_status, fold_fleet

        fleet = fold_fleet(context, recording, after_each_sample)
        status = fleet_status(context, fleet, recording.notes)
        sessions = {
            f"{name}: {host}": session
            for host, session in fleet.sessions.items()
            if session.users_seen or not context.users
        }
    else:
        sessions = {name: fold_recording(context, recording, after_each_sample)}
        status = context.exit_status(sessions[name], notes=recording.notes)
    _check_users_seen(context, sessions.values(), name)
    results = [
        records[session].finish(title, session, recording.notes, context.args) for title, session in sessions.items()
    ]
    return results, status


def _check_users_seen(context: CommandContext, sessions: Iterable[Session], name: str) -> None:
    """Raise an error if -u names users, and none of them has a job in the recording.

    With --fail-on it is a `SourceError`, whose exit status tells a script that the check could not be made.
    """
    if context.users and not any(session.users_seen for session in sessions):
        error_type = SourceError if context.args.fail_on else GputopError
        raise error_type("no-such-user", f"No job in {name} belongs to {' or '.join(context.users)}.")


def _check_may_replace(path: Path, inputs: Sequence[Path], force: bool) -> None:
    """Raise an error if `path` is a folder, one of the inputs, or an existing file that --force does not cover."""
    if os.path.isdir(path):
        raise usage_error(f"{path} is a folder. Give --output a file, such as {path / 'report.html'}.")
    if not os.path.isfile(path):
        return
    if any(os.path.exists(source) and path.samefile(source) for source in inputs):
        raise usage_error(f"The page would replace {path}, which it is made from. Choose another --output.")
    if not force:
        remedy = "Choose another --output, or give --force to replace it."
        raise GputopError("file-exists", f"{path} exists already. {remedy}")


def _check_folder(path: Path) -> None:
    """Raise an error if the folder of `path` is missing or not writable. A pipe or a device needs no such folder."""
    if os.path.exists(path) and not os.path.isfile(path):
        return
    folder = os.path.dirname(os.path.realpath(path))
    if not os.path.isdir(folder):
        raise GputopError("cannot-write", f"Cannot write {path}: its folder does not exist.")
    if not os.access(folder, os.W_OK):
        raise GputopError("cannot-write", f"Cannot write {path}: its folder is not writable.")


def _write(path: Path, page: bytes, force: bool) -> None:
    """Write the page to standard output or to a file. A file gets all of the page, or stays as it was."""
    if path == STANDARD_STREAM:
        sys.stdout.buffer.write(page)
        return
    with atomic_write(path, force) as draft:
        if draft.is_file():
            draft.unlink()  # the draft is private to this user; a page is for sharing, so create it afresh
        draft.write_bytes(page)
