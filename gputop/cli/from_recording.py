"""Open the recording that the flags name: a file, a demo or the recorder's history, whole or in part."""

import argparse
import math
import shlex
import time
from datetime import date
from functools import cache, partial
from pathlib import Path

from gputop.cli.context import CommandContext
from gputop.collectors.files import demo_path, open_recording
from gputop.errors import GputopError, usage_error
from gputop.recording.one_host import OneHost
from gputop.recording.period import Period
from gputop.recording.recorder.folder import default_folder, recorder_in, segments_in
from gputop.recording.recorder.history import RecordedHistory, utc_offset_s
from gputop.recording.recorder.timeline import place_segments
from gputop.recording.recording import LogHints, Recording, unknown_date_order, unknown_interval
from gputop.samples import Origin
from gputop.units import GIB, duration
from gputop.when import Clock, date_and_time, parse_when


def recording_of(context: CommandContext, path: Path | None = None, takes_fleet: bool = False) -> Recording:
    """Return the recording at `path`, or else the one that the flags name.

    A recording of several hosts is narrowed to one, unless the caller can handle several (`takes_fleet`) and no flag
    implies one host.
    """
    args = context.args
    recording = _open_recording(context, path)
    # Prometheus applies -o to all hosts in its query.
    implies_one_host = args.pid or args.only_visible or (args.only and not args.prometheus)
    may_stay_whole = not recording.origin.fleet or (takes_fleet and not implies_one_host)
    if args.host is None and may_stay_whole:
        return recording
    return OneHost.of(recording, args.host)


def _open_recording(context: CommandContext, path: Path | None) -> Recording:
    """Open a past period in Prometheus, a file or a demo. If none of them is named, open the recorder's history."""
    args = context.args
    if args.prometheus is not None:
        from gputop.cli.from_prometheus import open_past

        return open_past(context, partial(_period_bounds, args))
    if path or args.file or args.demo is not None:
        return _open_file(context, path or args.file)
    history = open_history(context)
    require_samples(history, history_folder(context))
    return history


def _open_file(context: CommandContext, path: Path | None) -> Recording:
    """Open a snapshot or a log, or the demo if `path` is None, and cut it to --since and --until."""
    args = context.args
    card = context.catalog.one(args.gpu) if args.gpu else None
    gpu_name, memory_bytes = (next(iter(card.names), None), round(card.memory_gb * GIB)) if card else (None, None)
    hints = LogHints(args.columns, gpu_name, args.interval, args.host, args.date_order, args.duration, memory_bytes)
    recording = open_recording(path or demo_path(args.demo), hints)
    _require_known_times(recording.origin, args)
    if args.since is None and args.until is None:
        return recording
    period = Period(recording, *_period_bounds(args, _clock_of(recording)))
    if next(period.samples(), None) is None and (extent := _describe_extent(recording)):
        raise GputopError("empty-period", f"{path or 'The demo'} has nothing in that period: {extent}.")
    return period


def _time_flags(args: argparse.Namespace) -> dict[str, str]:
    """Return the text of each of --since, --until and --at that was given, by flag."""
    texts = {"--since": args.since, "--until": args.until, "--at": args.at}
    return {flag: text for flag, text in texts.items() if text is not None}


def _require_known_times(origin: Origin, args: argparse.Namespace) -> None:
    """Refuse the flags that choose a part of a log by a time or a date that the log does not show."""
    time_flags = _time_flags(args)
    if origin.interval_unknown and (time_flags or args.duration is not None):
        raise unknown_interval(next(iter(time_flags), "--duration"))
    for flag, text in time_flags.items():
        if origin.date_order_unknown and isinstance(parse_when(text, flag).day, date):
            raise unknown_date_order(f"{flag} {text}")


def history_folder(context: CommandContext) -> Path:
    """Return the recorder's folder: that of --folder, of the config, or the default."""
    return Path(context.args.folder or context.config.record_folder or default_folder()).expanduser().absolute()


def open_history(context: CommandContext) -> RecordedHistory:
    """Return the recorder's history between --since and --until. That period may be empty, but the folder may not."""
    folder = history_folder(context)
    for flag, text in _time_flags(context.args).items():
        parse_when(text, flag)  # so that a mistyped time is reported before a missing history
    parts = place_segments(folder)
    if not parts:
        raise _no_history_error(context, folder)
    return RecordedHistory(parts, *_period_bounds(context.args, Clock(time.time, partial(utc_offset_s, parts))))


def _no_history_error(context: CommandContext, folder: Path) -> GputopError:
    """Return the error for a folder with no history. On a shared home, it points to another host's folder."""
    message = (
        f"Nothing has been recorded in {folder}. "
        f"`gputop record{folder_flag(context)}` starts the recorder; or give a file."
    )
    other_folders = [] if context.args.folder else sorted(filter(segments_in, folder.parent.glob("*/")))
    if other_folders:
        message += f" Another host's history opens with --folder {shlex.quote(str(other_folders[0]))}."
    return GputopError("no-history", message)


def folder_flag(context: CommandContext) -> str:
    """Return " --folder DIR" to append to a suggested command, or "" if the user did not give that flag."""
    return f" --folder {shlex.quote(str(history_folder(context)))}" if context.args.folder else ""


def time_in_recording(recording: Recording, at_text: str) -> float:
    """Return the Unix time that the text of --at means in this recording. It may lie outside the recording."""
    when, clock = parse_when(at_text, "--at"), _clock_of(recording)
    if when.is_time_of_day:  # it means the last such time in the recording, however long ago that ended
        clock = clock._replace(now_s=recording.end_s)
    return when.unix_time_s(clock)


def _period_bounds(args: argparse.Namespace, clock: Clock) -> tuple[float, float]:
    """Return the Unix times of --since and --until by this clock. A flag that is not given sets no bound."""
    since_s, until_s = -math.inf, math.inf
    until_follows_s = None  # in `--since 22:00 --until 03:00`, the end is the first 03:00 after the start
    if args.since is not None:
        since = parse_when(args.since, "--since")
        since_s = since.unix_time_s(clock)
        if since.ago_s is None:  # it is a date or a time of day, and not a time ago
            until_follows_s = since_s
    if args.until is not None:
        until_s = parse_when(args.until, "--until").unix_time_s(clock, until_follows_s)
    if until_s <= since_s:
        raise usage_error(f"--until {args.until} is not after --since {args.since}.")
    return since_s, until_s


def _clock_of(recording: Recording) -> Clock:
    """Return the clock by which to interpret times that the user types, such as --since 10m.

    "Now" is the present for the history of `gputop record`, and the last sample for a file.
    """
    if isinstance(recording, RecordedHistory):
        return Clock(time.time, partial(utc_offset_s, recording.parts))
    end_s = cache(recording.end_s)

    def utc_offset_at(time_s: float) -> int:
        """Return the recorded host's offset from UTC at that time. Raise a usage error if the log has no real times."""
        if recording.origin.clock_assumed:
            raise usage_error("This log has no clock. Give a time back from its end, such as 10m.")
        # Seeking in a log is slow, so its first sample's offset stands for all of it.
        after_s = -1 if recording.origin.log_format else min(time_s, end_s() - 1)
        return next((sample.host.utc_offset_s for sample in recording.samples(after_s)), 0)

    return Clock(end_s, utc_offset_at)


def _describe_extent(recording: Recording) -> str | None:
    """Return a clause such as "it runs from A to B" for an error message, or None if the recording has no samples."""
    first = next(recording.samples(), None)
    if first is None:
        return None
    if recording.origin.clock_assumed:
        return f"it lasts ~{duration(recording.end_s() - first.time_s)}"
    clock = _clock_of(recording)
    start, end = (date_and_time(time_s, clock.utc_offset_s(time_s)) for time_s in (first.time_s, recording.end_s()))
    if recording.origin.date_order_unknown:  # the dates may be wrong, so give the times alone
        start, end = start.partition(" ")[2], end.partition(" ")[2]
    return f"it runs from {start} to {end}"


def require_samples(history: RecordedHistory, folder: Path) -> None:
    """Raise an error if the chosen period of the history is empty. It says what the folder does hold."""
    if next(history.samples(), None) is not None:
        return
    extent = _describe_extent(RecordedHistory(place_segments(folder)))
    problem = f"has nothing in that period: {extent}" if extent else "holds no samples"
    sentences = [f"The history in {folder} {problem}.", *history.notes]
    if not recorder_in(folder):
        sentences.append("No recorder is running; `gputop record` starts one.")
    raise GputopError("no-history", " ".join(sentences))
