"""gputop report: a page to share, as HTML or Markdown."""

import argparse
import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gputop.advisor.accounting.goodput import Ledger
from gputop.advisor.session.session import Session
from gputop.cli.checks import worst_status
from gputop.cli.folding import fold_recording
from gputop.cli.parser import FILE_HELP, FULL_COMMANDS_HELP
from gputop.cli.recordings import recording_of
from gputop.cli.setup import CommandContext, print_json
from gputop.commands.report.content import Section, section
from gputop.commands.report.json_result import page_figures, run_figures
from gputop.commands.report.series import Series
from gputop.errors import GputopError, SourceError, refuse
from gputop.privacy.redact import printable
from gputop.recording.snapshot.export import whole_or_not_at_all
from gputop.render.json_values import Json

SHARED_FLAGS = ("know", "logs", "history")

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


class Run(NamedTuple):
    """All that is kept of one host of a recording, so that memory does not grow with the number of files."""

    section: Section
    figures: Json | None


class HostRecord:
    """Gathers what the page needs of one host while a recording is read."""

    def __init__(self) -> None:
        self._series = Series()
        self._ledger = Ledger(self._series.add_step)

    def add(self, session: Session) -> None:
        self._series.add(session)
        self._ledger.add(session)

    def finish(self, name: str, session: Session, notes: Sequence[str], args: argparse.Namespace) -> Run:
        series, ledger, in_full = self._series, self._ledger, args.full_commands
        figures = run_figures(name, session, ledger, series.progress, notes, in_full) if args.json else None
        return Run(section(name, session, series, ledger, notes, in_full), figures)


def run(args: argparse.Namespace) -> int:
    setup, output = CommandContext.of(args), _output_of(args)
    _check_usage(setup, output)
    if output and output != STANDARD_STREAM:
        _check_writable(output, args.files, args.force)
    read = [_read(setup, path, name) for path, name in zip(args.files or [None], _names(args))]
    runs = [each for its_runs, _ in read for each in its_runs]
    if output:
        from gputop.commands.report.templating import (  # with Jinja, which --help and --json do without
            as_html,
            as_markdown,
        )

        render = as_markdown if args.markdown or output.suffix.lower() in MARKDOWN_ENDINGS else as_html
        _write(output, render([each.section for each in runs]).encode(), args.force)
    if args.json:
        print_json(page_figures([each.figures or {} for each in runs], str(output) if output else None))
    elif output != STANDARD_STREAM:
        print(f"Wrote {printable(str(output))}", file=sys.stderr)
    return worst_status([status for _, status in read])


def _output_of(args: argparse.Namespace) -> Path | None:
    if args.output or args.markdown or args.json:
        return args.output or (STANDARD_STREAM if args.markdown else None)
    if args.files and args.files[0] != STANDARD_STREAM:
        return Path(f"{Path(args.files[0].name.removesuffix('.gz')).stem}.html")
    demo = args.demo is not None
    return Path(f"gputop-{Path(args.demo).name or 'demo'}.html" if demo else time.strftime("gputop-%Y%m%d-%H%M%S.html"))


def _check_usage(setup: CommandContext, output: Path | None) -> None:
    args = setup.args
    conflicts = {
        "Give a file, --demo, or --since 3h for what `gputop record` has kept.": not (args.files or setup.is_recorded),
        "Give a file or --demo, not both.": args.files and args.demo is not None,
        "--json takes standard output: give the page a file with --output.": args.json and output == STANDARD_STREAM,
        "Standard input can be read only once.": args.files.count(STANDARD_STREAM) > 1,
        "report writes no snapshot. Use `gputop export`.": args.export is not None,
    }
    refuse(conflicts)


def _names(args: argparse.Namespace) -> list[str]:
    """The page is for other people, so it names folders only where they tell the files apart."""
    if not args.files:
        return ["Flight recorder" if args.demo is None else f"Demo {args.demo}".strip()]
    names = ["Standard input" if path == STANDARD_STREAM else path.name for path in args.files]
    if len(set(names)) == len(names):
        return names
    paths = [os.path.abspath(path) for path in args.files]
    shared = os.path.commonpath([os.path.dirname(path) for path in paths])
    return [os.path.relpath(path, shared) for path in paths]


def _read(setup: CommandContext, path: Path | None, name: str) -> tuple[list[Run], int]:
    """Return a run for each host of a recording, and the exit status that --fail-on gives the recording."""
    recording = recording_of(setup, path, takes_fleet=True)
    hosts: dict[Session, HostRecord] = defaultdict(HostRecord)

    def gather(session: Session) -> None:
        hosts[session].add(session)

    if recording.origin.fleet:
        from gputop.cli.fleet import fleet_status, fold_fleet

        fleet = fold_fleet(setup, recording, gather)
        status = fleet_status(setup, fleet, recording.notes)
        wanted = {host: member for host, member in fleet.sessions.items() if member.users_seen or not setup.users}
        sessions: dict[str, Session] = {f"{name}: {host}": member for host, member in wanted.items()}
    else:
        sessions = {name: fold_recording(setup, recording, gather)}
        status = setup.exit_status(sessions[name], notes=recording.notes)
    if setup.users and not any(session.users_seen for session in sessions.values()):
        problem = f"No job in {name} belongs to {' or '.join(setup.users)}."
        raise SourceError("no-such-user", problem) if setup.args.fail_on else GputopError("no-such-user", problem)
    runs = [hosts[session].finish(title, session, recording.notes, setup.args) for title, session in sessions.items()]
    return runs, status


def _check_writable(path: Path, inputs: Sequence[Path], force: bool) -> None:
    """Before the reading, which may take minutes."""
    if os.path.isdir(path):
        raise GputopError("usage", f"{path} is a folder. Give --output a file, such as {path / 'report.html'}.")
    if os.path.isfile(path):
        if any(os.path.exists(each) and path.samefile(each) for each in inputs):
            raise GputopError(
                "usage", f"The page would replace {path}, which it is made from. Choose another --output."
            )
        if not force:
            cure = "Choose another --output, or give --force to replace it."
            raise GputopError("file-exists", f"{path} exists already. {cure}")
    folder = os.path.dirname(os.path.realpath(path))
    is_stream = os.path.exists(path) and not os.path.isfile(path)
    if not is_stream and not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        cause = "is not writable" if os.path.isdir(folder) else "does not exist"
        raise GputopError("cannot-write", f"Cannot write {path}: its folder {cause}.")


def _write(path: Path, page: bytes, force: bool) -> None:
    """A file gets all of the page or stays as it was."""
    if path == STANDARD_STREAM:
        sys.stdout.buffer.write(page)
        return
    with whole_or_not_at_all(path, force) as draft:
        if draft.is_file():
            draft.unlink()  # a page is for sharing, so it gets the usual permissions and not a snapshot's
        draft.write_bytes(page)
