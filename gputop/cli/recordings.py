"""Open the recording that the flags name: a file, a demo or the recorder's history, whole or in part."""

import argparse
import math
import shlex
import time
from datetime import date
from functools import cache, partial
from pathlib import Path

from gputop.advisor.session.marks import Mark
from gputop.cli.setup import CommandContext
from gputop.collectors.files import demo_path, open_recording
from gputop.errors import GputopError
from gputop.recording.one_host import OneHost
from gputop.recording.period import Period
from gputop.recording.recorder.folder import default_folder, recorder_in, segments_in
from gputop.recording.recorder.history import RecordedHistory, parts_in, utc_offset_s
from gputop.recording.recording import LogHints, Recording, unknown_date_order, unknown_interval
from gputop.samples import Origin
from gputop.units import duration
from gputop.when import Clock, date_and_time, parse_when


def recording_of(setup: CommandContext, path: Path | None = None, takes_fleet: bool = False) -> Recording:
    """`path` is for the commands that take several files. With no file and no demo, it is the recorder's history."""
    recording, host = _opened(setup, path), setup.args.host
    args = setup.args
    takes_fleet &= not (args.pid or args.only_visible or (args.only and not args.prometheus))  # these mean one host
    if host is None and (takes_fleet or not recording.origin.fleet):
        return recording
    return OneHost.of(recording, host)


def _opened(setup: CommandContext, path: Path | None) -> Recording:
    args = setup.args
    if args.prometheus is not None:
        from gputop.cli.from_prometheus import open_past

        return open_past(setup, partial(_bounds, args))
    if not (path or args.file) and args.demo is None:
        history = history_of(setup)
        require_samples(history, history_folder(setup))
        return history
    gpu_name = next(iter(setup.catalog.one(args.gpu).names), None) if args.gpu else None
    hints = LogHints(args.columns, gpu_name, args.interval, args.host, args.date_order, args.duration)
    whole = open_recording(path or args.file or demo_path(args.demo), hints)
    _require_clock(whole.origin, args)
    if args.since is None and args.until is None:
        return whole
    period = Period(whole, *_bounds(args, _clock_of(whole)))
    if next(period.samples(), None) is None and (span := _span(whole)):
        raise GputopError("empty-period", f"{path or args.file or 'The demo'} has nothing in that period: {span}.")
    return period


def _require_clock(origin: Origin, args: argparse.Namespace) -> None:
    """Refuse the flags that choose a part of a log by a time that the log does not show."""
    moments = {f"--{flag}": text for flag in ("since", "until", "at") if (text := getattr(args, flag)) is not None}
    if origin.interval_unknown and (moments or args.duration is not None):
        raise unknown_interval(next(iter(moments), "--duration"))
    for flag, text in moments.items():
        if origin.date_order_unknown and isinstance(parse_when(text, flag).day, date):
            raise unknown_date_order(f"{flag} {text}")


def history_folder(setup: CommandContext) -> Path:
    return Path(setup.args.folder or setup.config.record_folder or default_folder()).expanduser().absolute()


def history_of(setup: CommandContext) -> RecordedHistory:
    """The period may be empty, but the folder is not."""
    folder = history_folder(setup)
    for flag in ("since", "until", "at"):  # a mistyped time is the first thing to be told of
        if (text := getattr(setup.args, flag)) is not None:
            parse_when(text, f"--{flag}")
    if not (parts := parts_in(folder)):
        start = f"`gputop record{folder_flag(setup)}` starts the recorder; or give a file."
        others = [] if setup.args.folder else sorted(filter(segments_in, folder.parent.glob("*/")))
        elsewhere = f" Another host's history opens with --folder {shlex.quote(str(others[0]))}." if others else ""
        raise GputopError("no-history", f"Nothing has been recorded in {folder}. {start}{elsewhere}")
    return RecordedHistory(parts, *_bounds(setup.args, Clock(time.time, partial(utc_offset_s, parts))))


def folder_flag(setup: CommandContext) -> str:
    """For a command that is suggested."""
    return f" --folder {shlex.quote(str(history_folder(setup)))}" if setup.args.folder else ""


def moment_of(recording: Recording, text: str, flag: str = "--at") -> float:
    """Written as for --since. It may lie outside the recording."""
    when, clock = parse_when(text, flag), _clock_of(recording)
    return when.moment_s(clock._replace(now_s=recording.end_s) if when.recurs else clock)


def known_marks(recording: Recording) -> list[Mark] | None:
    """None where they are known only by folding it."""
    return recording.known_marks() if isinstance(recording, RecordedHistory) else None


def _bounds(args: argparse.Namespace, clock: Clock) -> tuple[float, float]:
    since_s, until_s, after_s = -math.inf, math.inf, None
    if args.since is not None:
        since = parse_when(args.since, "--since")
        since_s = since.moment_s(clock)
        after_s = since_s if since.ago_s is None else None
    if args.until is not None:
        until_s = parse_when(args.until, "--until").moment_s(clock, after_s)
    if until_s <= since_s:
        raise GputopError("usage", f"--until {args.until} is not after --since {args.since}.")
    return since_s, until_s


def _clock_of(recording: Recording) -> Clock:
    """Now is now for the history, and its own end for a file."""
    if isinstance(recording, RecordedHistory):
        return Clock(time.time, partial(utc_offset_s, recording.parts))
    end_s = cache(recording.end_s)

    def offset_s(time_s: float) -> int:
        if recording.origin.clock_assumed:
            raise GputopError("usage", "This log has no clock. Give a time back from its end, such as 10m.")
        after_s = -1 if recording.origin.log_format else min(time_s, end_s() - 1)  # a log is slow to seek in
        return next((sample.host.utc_offset_s for sample in recording.samples(after_s)), 0)

    return Clock(end_s, offset_s)


def _span(recording: Recording) -> str | None:
    if (first := next(recording.samples(), None)) is None:
        return None
    if recording.origin.clock_assumed:
        return f"it lasts ~{duration(recording.end_s() - first.time_s)}"
    clock = _clock_of(recording)
    ends = (date_and_time(time_s, clock.utc_offset_s(time_s)) for time_s in (first.time_s, recording.end_s()))
    if recording.origin.date_order_unknown:
        ends = (end.partition(" ")[2] for end in ends)
    return "it runs from {} to {}".format(*ends)


def require_samples(history: RecordedHistory, folder: Path) -> None:
    if next(history.samples(), None) is None:
        span = _span(RecordedHistory(parts_in(folder)))
        problem = f"has nothing in that period: {span}" if span else "holds no samples"
        start = [] if recorder_in(folder) else ["No recorder is running; `gputop record` starts one."]
        raise GputopError("no-history", " ".join([f"The history in {folder} {problem}.", *history.notes, *start]))
