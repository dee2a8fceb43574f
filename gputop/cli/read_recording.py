"""Read a recording into a session without a screen, skimming it if the user asks."""

import contextlib
import math
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING

from gputop import units
from gputop.advisor.session.session import Session
from gputop.advisor.session.skim import CHECK_EVERY_SAMPLES
from gputop.cli.context import CommandContext
from gputop.cli.progress import Progress
from gputop.cli.watching import open_export, scope_of
from gputop.errors import GputopError, write_error
from gputop.recording.recording import PartialNote, Recording
from gputop.samples import Sample
from gputop.when import date_and_time

if TYPE_CHECKING:
    from gputop.advisor.fleet.fleet import Fleet

PROGRESS_AFTER_S = 1  # quicker work shows no progress line
SAMPLES_BETWEEN_UPDATES = 4 * CHECK_EVERY_SAMPLES  # of the progress line. With --skim, samples come in such batches
ASSUMED_SHARE_OF_PIPE = 0.5  # a pipe's length is unknown, so --skim takes it to be half read


def fold_recording(
    context: CommandContext, recording: Recording, each: Callable[[Session], None] | None = None
) -> Session:
    """Read a recording's samples into a new session, which advises on them, and return it. Write --export on the way.

    `each` is called with the session after each sample. What the user should know is added to `recording.notes`.
    """
    args = context.args
    session = context.new_session(recording.origin)
    was_attached_to_pid = args.pid == recording.origin.attached_pid
    samples = first_seconds(args.duration, scope_of(context).narrow_all(recording.samples(), was_attached_to_pid))
    export = open_export(context, session.origin)
    needs_every_sample = bool(export or each)
    try:
        with reading_progress(context, recording) as update_progress:
            for sample in samples:
                if session.skim and not needs_every_sample:
                    # With --skim the advice rules can run only every CHECK_EVERY_SAMPLES, so add that many at once.
                    rest_of_batch = islice(samples, CHECK_EVERY_SAMPLES - 1 - session.samples % CHECK_EVERY_SAMPLES)
                    session.add_all([sample, *rest_of_batch])
                else:
                    session.add(sample)
                if export:
                    export.add(sample)
                if each:
                    each(session)
                update_progress(session)
        if export:
            export.close()
    except OSError as error:
        raise (write_error(export.path, error) if export and export.path else error) from None
    _finish_reading(context, recording, session)
    return session


def _finish_reading(context: CommandContext, recording: Recording, session: Session) -> None:
    """Add notes to the recording if a GPU was replaced, or if --skim ran the advice rules only now and then.

    This also ends skimming. Raise an error if there were no samples, or the job of -p is not among them.
    """
    if session.replaced_at_s:
        recording.notes = [*recording.notes, _replaced_gpus_note(session)]
    if session.skim:
        recording.notes = [*recording.notes, skim_note(session.skim.gap * session.tracks[0].history.interval_s)]
        session.stop_skimming()
    if not session.samples:
        raise GputopError("bad-file", " ".join([f"{context.args.file} holds no samples.", *recording.notes]))
    if context.args.pid and not session.attached:
        raise GputopError("no-such-process", f"No job in this recording has the pid {context.args.pid}.")


@contextlib.contextmanager
def reading_progress(context: CommandContext, recording: Recording) -> "Iterator[Callable[[Session | Fleet], None]]":
    """Yield a function to call after each sample of a recording, which shows the progress of reading it.

    With --skim, it also makes the session run the advice rules less often if the file proves to be long.
    """
    args = context.args

    def update_progress(session: "Session | Fleet") -> None:
        if session.samples % SAMPLES_BETWEEN_UPDATES == 0:
            share_read = recording.read_share()
            if args.skim and args.duration is None:
                session.skim_if_long(share_read or ASSUMED_SHARE_OF_PIPE)
            length = units.length(session.duration_s, session.origin.interval_unknown)
            progress.show(share_read, f"Reading: {length} so far")

    with Progress(context.appearance, math.inf if args.follow else PROGRESS_AFTER_S) as progress:
        yield update_progress


def first_seconds(duration_s: float | None, samples: Iterator[Sample]) -> Iterator[Sample]:
    """Return the samples that lie within `duration_s` of the first one, or all of them if that is None."""
    if duration_s is None or (first := next(samples, None)) is None:
        return samples
    return takewhile(lambda sample: sample.time_s - first.time_s <= duration_s, chain([first], samples))


def _replaced_gpus_note(session: Session) -> str:
    """Return the note for a recording in which a GPU index came to stand for another card."""
    when = date_and_time(max(session.replaced_at_s.values()), session.host.utc_offset_s)
    gpus_were = units.gpus_are(session.replaced_at_s, "was another card", "were other cards")
    return f"{gpus_were} before {when}, and the totals begin there. --until gives those of the time before."


def skim_note(gap_s: float) -> str:
    """Return the warning that, under --skim, the advice rules ran only every `gap_s` seconds of the recording."""
    return PartialNote(
        f"This was skimmed: the rules ran every {units.duration(gap_s)}, and sooner on a change. Means, "
        "peaks and energy are exact. Times are rough and faults may be missed: leave out --skim to find them all."
    )
