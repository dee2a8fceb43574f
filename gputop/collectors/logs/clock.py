"""Give each raw sample a time, from timestamps that may be missing, coarse or out of order."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from gputop.collectors.logs.lines import Diagnostics
from gputop.collectors.logs.records import LogFormat, RawSample
from gputop.collectors.logs.times import FIRST_LOGS_S
from gputop.errors import GputopError
from gputop.recording.recording import PartialNote
from gputop.samples import EVIDENCE_FIELDS, Gpu, HostLoad, Sample
from gputop.units import count

MAX_SAMPLES_PER_TIMESTAMP = 10_000  # a minute of readings every 10 ms is 6,000
COARSE_SAMPLES_PER_TIMESTAMP = 1.5  # with fewer, a repeated timestamp is only a timer's jitter
LONGEST_TICK_S = 60  # timestamps further apart mark the starts of runs, and say nothing of the interval
DISORDERED_SHARE = 0.2  # if more of the steps go backwards, the cause is not summer time or a restart
TRUSTED_STEP_S = 10  # a longer step in the timestamps is checked against the next one, which delays a live pipe
SUMMER_TIME_S = 3600
_new_sample = partial(tuple.__new__, Sample)  # builds a Sample with no Python call, which matters for each row
_NO_EVIDENCE = ((),) * len(EVIDENCE_FIELDS)


def _require_common_gpu(first: Sequence[Gpu], later: Sequence[Gpu], file_name: str) -> None:
    """Raise an error if a log's first GPUs and those after its clock went backwards have no GPU in common.

    Such a log is sorted by GPU, not by time.
    """
    if {gpu.device.index for gpu in first}.isdisjoint(gpu.device.index for gpu in later):
        problem = f"{file_name} is in order of GPU, not of time."
        raise GputopError("bad-file", f"{problem} Sort it by time, oldest first, or give each GPU its own file.")


def _require_order(gaps_s: Sequence[float], file_name: str) -> None:
    """Refuse a log whose timestamps go backwards more than a few times."""
    backwards = sum(gap_s < 0 for gap_s in gaps_s)
    if backwards > max(3, DISORDERED_SHARE * len(gaps_s)):
        raise GputopError(
            "bad-file",
            f"{file_name} is not in order of time: {backwards:,} of its first {len(gaps_s):,} steps "
            "go backwards. Sort it by time, oldest first; if it has several hosts, add a hostname column.",
        )


def _timestamp_changes(timestamps: Sequence[float | None]) -> dict[int, float]:
    """Return each timestamp that differs from the one before it, by its position."""
    changes: dict[int, float] = {}
    latest_s = None
    for position, timestamp_s in enumerate(timestamps):
        if timestamp_s is not None and timestamp_s != latest_s:
            changes[position] = latest_s = timestamp_s
    return changes


def _without_stray_times(raw_samples: Iterable[RawSample], diagnostics: Diagnostics) -> Iterator[RawSample]:
    """Leave out each sample whose timestamp is far from those on both sides of it, as that of a torn line is."""
    previous_s: float | None = None
    held: RawSample | None = None  # its timestamp jumped, and the next will show whether the clock really did
    left_out = 0
    for raw_sample in raw_samples:
        timestamp_s = raw_sample[0]
        if held:
            if _is_stray(previous_s, held[0], timestamp_s):
                left_out += 1
                note = f"Skipped {count(left_out, 'reading')} with a time far from the times before and after it."
                diagnostics.replace_note(note, "stray time")
            else:
                yield held
                previous_s = held[0]
            held = None
        if timestamp_s is None or previous_s is None or 0 <= timestamp_s - previous_s <= TRUSTED_STEP_S:
            yield raw_sample
            previous_s = timestamp_s
        else:
            held = raw_sample
    if held:
        yield held


def _is_stray(before_s: float | None, time_s: float | None, after_s: float | None) -> bool:
    """Return whether the times before and after this one are nearer to each other than either is to it."""
    if before_s is None or time_s is None or after_s is None:
        return False
    return abs(after_s - before_s) < min(abs(time_s - before_s), abs(time_s - after_s))


class SampleClock:
    """Turns one host's raw samples into samples whose time never goes backwards.

    A log's clock is coarse if several samples share a timestamp, as when a spreadsheet has dropped the seconds. The
    time between its distinct timestamps is then a tick, and the samples of a tick are spread evenly over it.
    """

    def __init__(self, log: LogFormat, timestamps: Sequence[float | None]) -> None:
        """Work out how the log keeps time, from the timestamps of its first samples. None is a sample without one."""
        self._log = log
        self._interval_s = log.hints.interval_s or 1.0
        self._tick_s = 0.0  # the time between distinct timestamps if several samples share each, or else 0
        self._first_offset_s = 0.0  # how long after its timestamp the first sample was taken
        self.notes: list[str] = []
        changes = _timestamp_changes(timestamps)
        self._has_timestamps = bool(changes)
        self.is_assumed = not changes  # whether gputop makes up the samples' times
        first_position, first_timestamp_s = next(iter(changes.items()), (0, 0))
        self._first_s = first_timestamp_s - first_position * self._interval_s
        if changes:
            self._detect_coarse_clock(timestamps, changes)
        self.interval_unknown = self.is_assumed and not log.hints.interval_s and len(timestamps) > 1
        if self.interval_unknown:
            self.notes = [
                f"The log has {'too few' if len(changes) > 1 else 'no'} timestamps. Give --interval S, the seconds "
                "between its readings, for durations, cost and energy, and to check for hangs, leaks and idle spells."
            ]

    def _detect_coarse_clock(self, timestamps: Sequence[float | None], changes: dict[int, float]) -> None:
        """If several samples share each timestamp, as when the seconds were dropped, work out how to space them.

        `changes` has each new timestamp by its sample's position, and a tick is the time from one to the next. Ticks
        that are too long say nothing of the interval, so the samples' times are then marked as assumed.
        """
        gaps_s = [later - earlier for earlier, later in pairwise(changes.values())]
        _require_order(gaps_s, self._log.source.name)
        samples_per_tick = [later - earlier for earlier, later in pairwise([*changes, len(timestamps)])]
        lacks_seconds = all(timestamp_s % 60 == 0 for timestamp_s in changes.values())
        may_be_coarse = None in timestamps or lacks_seconds
        if not may_be_coarse or statistics.mean(samples_per_tick) < COARSE_SAMPLES_PER_TIMESTAMP:
            return
        tick_s = statistics.median_low([gap_s for gap_s in gaps_s if gap_s > 0] or [math.inf])
        if tick_s <= LONGEST_TICK_S:
            self._spread_over_ticks(tick_s, samples_per_tick)
        else:
            self.is_assumed, self._tick_s = True, math.inf

    def _spread_over_ticks(self, tick_s: float, samples_per_tick: Sequence[int]) -> None:
        """Set the interval so that the samples which share a timestamp are evenly spaced until the next timestamp.

        `tick_s` is the time between distinct timestamps. An interval that the user gave takes precedence.
        """
        whole_ticks = samples_per_tick[1:-1]  # the log may begin and end in the middle of one
        usual_count = statistics.mean(whole_ticks) if whole_ticks else max(samples_per_tick)
        self._tick_s = tick_s
        self._interval_s = self._log.hints.interval_s or tick_s / usual_count
        self._first_offset_s = max(tick_s - samples_per_tick[0] * self._interval_s, 0)
        self.is_assumed = not whole_ticks
        if not self._log.hints.interval_s:
            self.notes = [
                f"The log's times change only every {tick_s:.3g} s, so the readings between are taken to be "
                f"{self._interval_s:.3g} s apart. --interval S gives the real figure."
            ]

    @property
    def uses_timestamps_as_given(self) -> bool:
        """Whether each sample has a timestamp of its own, with a date, so that its time is simply that timestamp."""
        return self._has_timestamps and not self._tick_s and not self._log.times.wrap_s

    def samples(self, raw_samples: Iterable[RawSample], diagnostics: Diagnostics, after_s: float) -> Iterator[Sample]:
        """Give each parsed sample its final time, and yield those that come after `after_s`.

        The time never goes backwards. A sample without a timestamp comes one interval after the one before it.
        """
        no_load = HostLoad()
        time_s = max(self._first_s, 0) - self._interval_s + self._first_offset_s
        corrector = TimestampCorrector(self._log.times.wrap_s, diagnostics)
        raw_samples = _without_stray_times(raw_samples, diagnostics)
        for timestamp_s, host, gpus, (processes, usage, placements, events, settings, progress) in raw_samples:
            if timestamp_s is None or not self._has_timestamps:
                time_s += self._interval_s
            else:
                corrected_s = corrector.corrected(timestamp_s, time_s, gpus)
                if corrected_s is None:
                    continue
                # Where samples share a timestamp, advance by one interval, but not past the next timestamp.
                if self._tick_s:
                    time_s = max(corrected_s, time_s, min(time_s + self._interval_s, corrected_s + self._tick_s))
                elif corrected_s > time_s:
                    time_s = corrected_s
            rounded_s = (time_s * 1000 + 0.5) // 1 / 1000  # to a millisecond, and quicker than round()
            if rounded_s > after_s:
                fields = rounded_s, host, gpus, processes, usage, placements, no_load, events, *_NO_EVIDENCE
                sample = _new_sample(fields)
                yield sample._replace(settings=settings, progress=progress) if settings or progress else sample


class TimestampCorrector:
    """Shifts timestamps forward once the log's clock has wrapped around or has been set back."""

    def __init__(self, wrap_s: int | None, diagnostics: Diagnostics) -> None:
        self._wrap_s, self._diagnostics = wrap_s, diagnostics
        self._first_s = self._previous_s = -math.inf
        self._step_s = self._shift_s = 0.0  # the latest step between two timestamps, and what is added to each
        self._repeats = self._jumps_back = self._overlaps = 0
        self._first_gpus: Sequence[Gpu] = ()

    def corrected(self, timestamp_s: float, latest_time_s: float, gpus: Sequence[Gpu]) -> float | None:
        """Return a log's timestamp, shifted forward to make up for each time that its clock has gone backwards.

        `latest_time_s` is the time given to the previous sample, and `gpus` are this sample's. Return None for a sample
        that is to be skipped, because a second logger wrote it for a time that has been read already.
        """
        if not self._first_gpus:
            self._first_gpus, self._first_s = gpus, timestamp_s
        if timestamp_s == self._previous_s:
            self._count_repeat()
            return timestamp_s + self._shift_s
        self._repeats = 0
        if timestamp_s > self._previous_s:
            self._step_s = timestamp_s - self._previous_s
        elif self._is_from_second_logger(timestamp_s):
            _require_common_gpu(self._first_gpus, gpus, self._diagnostics.name)
            self._overlaps += 1
            skipped = f"Skipped {count(self._overlaps, 'reading')} of times that were already read"
            note = f"{skipped}. Several loggers seem to have written to this file, perhaps of other GPUs."
            self._diagnostics.replace_note(PartialNote(note), "overlap")
            return None
        else:
            self._shift_past_jump(timestamp_s, latest_time_s, gpus)
        self._previous_s = timestamp_s
        return timestamp_s + self._shift_s

    def _is_from_second_logger(self, timestamp_s: float) -> bool:
        """Return whether a timestamp that went backwards is from another logger that wrote to the same file.

        Such loggers tear each other's lines, and cover the same dates and times. The end of summer time also repeats
        times, but goes back by just one hour.
        """
        was_covered = timestamp_s >= self._first_s >= FIRST_LOGS_S
        set_back_s = self._previous_s + self._step_s - timestamp_s
        is_summer_time = not self._overlaps and abs(set_back_s - SUMMER_TIME_S) <= max(self._step_s, TRUSTED_STEP_S)
        return was_covered and not is_summer_time and self._diagnostics.skipped_lines > 0

    def _count_repeat(self) -> None:
        """Count a sample with the same timestamp as the one before, and refuse a log that has too many in a row."""
        self._repeats += 1
        if self._repeats > MAX_SAMPLES_PER_TIMESTAMP:
            problem = f"its clock stands still for {MAX_SAMPLES_PER_TIMESTAMP:,} readings"
            raise GputopError("too-large", f"{self._diagnostics.name} is not a log that gputop can read: {problem}.")

    def _shift_past_jump(self, timestamp_s: float, latest_time_s: float, gpus: Sequence[Gpu]) -> None:
        """Raise the shift so that a timestamp that went backwards comes after the previous sample."""
        # Times with no date start again from zero every `_wrap_s` seconds, as at midnight.
        if self._wrap_s and self._previous_s - timestamp_s > self._wrap_s / 2:
            self._shift_s += self._wrap_s
            return
        # Summer time ended, or another run was appended to the file.
        _require_common_gpu(self._first_gpus, gpus, self._diagnostics.name)
        self._shift_s = latest_time_s + 1 - timestamp_s
        self._jumps_back += 1
        note = f"The clock ran backwards {count(self._jumps_back, 'time')}; later readings were moved forward."
        self._diagnostics.replace_note(note, "backwards")
