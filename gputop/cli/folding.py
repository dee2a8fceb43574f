"""Read a recording to its end without a screen, skimming it if the user asks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING

from gputop import units
from gputop.advisor.session.session import Session
from gputop.advisor.session.skim import GLANCE
from gputop.cli.progress import Progress
from gputop.cli.setup import CommandContext
from gputop.cli.sources import export_of, scope_of
from gputop.errors import GputopError, write_error
from gputop.recording.recording import PartialNote, Recording
from gputop.samples import Sample
from gputop.when import date_and_time

if TYPE_CHECKING:
    from gputop.advisor.fleet.fleet import Fleet

PROGRESS_AFTER_S = 1
SHARE_EVERY = 4 * GLANCE  # samples
UNKNOWN_SHARE = 0.5  # of a pipe, taken to have been read


def fold_recording(
    setup: CommandContext, recording: Recording, each: Callable[[Session], None] | None = None
) -> Session:
    args = setup.args
    session, scope = setup.session(recording.origin), scope_of(setup)
    samples = within(args.duration, scope.follow(recording.samples(), args.pid == recording.origin.attached_pid))
    export = export_of(setup, session.origin)
    try:
        with pacing(setup, recording) as keep_pace:
            for sample in samples:
                if session.skim and not (export or each):
                    session.add_all([sample, *islice(samples, GLANCE - 1 - session.samples % GLANCE)])
                else:
                    session.add(sample)
                if export:
                    export.add(sample)
                if each:
                    each(session)
                keep_pace(session)
        if session.replaced_at_s:
            recording.notes = [*recording.notes, _replaced_note(session)]
        if session.skim:
            recording.notes = [*recording.notes, skim_note(session.skim.gap * session.tracks[0].history.interval_s)]
            session.stop_skimming()
        if export:
            export.close()
    except OSError as error:
        raise (write_error(export.path, error) if export and export.path else error) from None
    if not session.samples:
        raise GputopError("bad-file", " ".join([f"{setup.args.file} holds no samples.", *recording.notes]))
    if setup.args.pid and not session.attached:
        raise GputopError("no-such-process", f"No job in this recording has the pid {setup.args.pid}.")
    return session


@contextlib.contextmanager
def pacing(setup: CommandContext, recording: Recording) -> "Iterator[Callable[[Session | Fleet], None]]":
    """A function to call after each sample. It shows the progress, and with --skim skims what turns out to be long."""
    args = setup.args

    def keep_pace(fold: "Session | Fleet") -> None:
        if fold.samples % SHARE_EVERY == 0:
            share = recording.read_share()
            if args.skim and args.duration is None:
                fold.skim_if_long(share or UNKNOWN_SHARE)
            progress.show(share, f"Reading: {units.length(fold.duration_s, fold.origin.interval_unknown)} so far")

    with Progress(setup.look, math.inf if args.follow else PROGRESS_AFTER_S) as progress:
        yield keep_pace


def within(duration_s: float | None, samples: Iterator[Sample]) -> Iterator[Sample]:
    if duration_s is None or (first := next(samples, None)) is None:
        return samples
    return takewhile(lambda sample: sample.time_s - first.time_s <= duration_s, chain([first], samples))


def _replaced_note(session: Session) -> str:
    when = date_and_time(max(session.replaced_at_s.values()), session.host.utc_offset_s)
    who = units.gpus_are(session.replaced_at_s, "was another card", "were other cards")
    return f"{who} before {when}, and the totals begin there. --until gives those of the time before."


def skim_note(gap_s: float) -> str:
    return PartialNote(
        f"This was skimmed: the rules ran every {units.duration(gap_s)}, and sooner on a change. Means, "
        "peaks and energy are exact. Times are rough and faults may be missed: leave out --skim to find them all."
    )
