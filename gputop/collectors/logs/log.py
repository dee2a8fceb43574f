"""Present one host's log, of any format, as a recording."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from gputop.collectors.logs.clock import SampleClock
from gputop.collectors.logs.lines import Batch, Diagnostics, batches
from gputop.collectors.logs.records import LogFormat, RawSample
from gputop.errors import GputopError
from gputop.recording.recording import no_such_host
from gputop.recording.source import HEAD_BYTES
from gputop.samples import Origin, Sample

FIRST_SAMPLES_READ = 2000  # three minutes at ten a second, for a clock that has lost its seconds
MAX_STRAY_LINES = 5  # this many skipped lines are noise, and not another log in the same file
QUICK_BYTES = 8 * HEAD_BYTES  # a log of this size is read through in half a second


class OneHostLog:
    """The recording of the host that the user named, or else of the first host in the log."""

    def __init__(self, log: LogFormat, head: Sequence[Batch]) -> None:
        """Read the first samples, to check that there are some and to learn how the log keeps time."""
        self.format, self._source, self._head = log, log.source, head
        # An ordered set of the hosts met so far. The first is the one that this recording follows.
        self._host_names: dict[str | None, None] = {log.hints.host: None} if log.hints.host else {}
        first_samples, diagnostics = self._read_first_samples()
        self.first_sample_count = len(first_samples)
        # Many skipped lines suggest that the file's real log is in another format.
        self.covers_most_lines = diagnostics.skipped_lines <= max(len(first_samples), MAX_STRAY_LINES)
        self._clock = SampleClock(log, [timestamp_s for timestamp_s, *_ in first_samples])
        self.origin = origin_of(log, [self._clock])
        self._assumptions = [
            *self._clock.notes,
            *log.times.notes.values(),
            *log.notes,
            *unnamed_gpu_notes(first_samples),
        ]
        self.notes = self._assumptions
        self._last_s: float | None = None  # known once a pass has run to its end

    def _read_first_samples(self) -> tuple[list[RawSample], Diagnostics]:
        """Return the first raw samples, and what was skipped among them. Raise an error if there are none."""
        source = self._source
        diagnostics = Diagnostics(source.name)
        raw_samples = list(islice(self._raw_samples(self._head, diagnostics), FIRST_SAMPLES_READ))
        if not raw_samples:  # the first sample may extend past the lines in `_head`, or be still to come in a pipe
            diagnostics = Diagnostics(source.name)
            wanted = 1 if source.is_live else FIRST_SAMPLES_READ
            raw_samples = list(islice(self._raw_samples(batches(source, diagnostics), diagnostics), wanted))
        if not raw_samples and len(self._host_names) > 1:
            other_hosts = [name for name in self._host_names if name][1:]
            raise no_such_host(self.format.hints.host, other_hosts)
        if not raw_samples:
            raise GputopError("bad-file", " ".join([f"{source.name} has no readings.", *diagnostics.notes]))
        return raw_samples, diagnostics

    def _raw_samples(self, lines: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield the parsed samples of one host: the one that the user named, or else the first. Note other hosts."""
        for raw_sample in self.format.raw_samples(lines, diagnostics):
            _, host, _, _ = raw_sample
            self._host_names[host.name] = None
            if host.name == next(iter(self._host_names)):
                yield raw_sample

    def has_other_hosts(self) -> bool:
        """Return whether the log names more than one host. For a pipe, only what has arrived so far counts."""
        if len(self._host_names) > 1:
            return True
        names: set[str | None] = set()
        for name in self.format.host_names():
            names.add(name)
            if len(names) > 1:
                return True
        return False

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        """Read the log from its start, and yield the samples after `after_s`. Reading also updates `notes`."""
        diagnostics = Diagnostics(self._source.name)
        raw_samples = self._raw_samples(batches(self._source, diagnostics), diagnostics)
        sample = None
        try:
            for sample in self._clock.samples(raw_samples, diagnostics, after_s):
                self._refuse_late_host()
                yield sample
            self._refuse_late_host()
        finally:
            if self._last_s is None:
                self.notes = [*self._assumptions, *diagnostics.notes]
        if sample:
            self._last_s = sample.time_s

    def _refuse_late_host(self) -> None:
        """Raise an error if a second host has appeared in a pipe, since its readings would be left out silently."""
        if len(self._host_names) > 1 and not self.format.hints.host:
            late = list(self._host_names)[1] or "one with no name"
            problem = f"Another host, {late}, turns up late in {self._source.name}."
            raise GputopError("several-hosts", f"{problem} Save the log to a file first, or choose one with --host.")

    def read_share(self) -> float | None:
        """Return the share of the file that has been read, from 0 to 1, or None if its size is unknown."""
        return self._source.share

    def end_s(self) -> float:
        """Return the time of the last sample. That takes a pass over the log, unless its tail gives the time."""
        if self._last_s is None and self._last_timestamp_s is None:
            deque(self.samples(), maxlen=0)
        return self._last_s or self._last_timestamp_s or 0

    @cached_property
    def _last_timestamp_s(self) -> float | None:
        """The last timestamp of a large log, read from its tail alone, or None if that cannot be trusted.

        If the log's clock ran backwards in the part that was not read, the true end is that much later.
        """
        diagnostics = Diagnostics(self._source.name)
        if not self._clock.uses_timestamps_as_given or (size := self._source.size_bytes()) < QUICK_BYTES:
            return None
        with suppress(GputopError):
            tail = batches(self._source, diagnostics, start=size - HEAD_BYTES)
            next(tail, None)  # the first batch begins in the middle of a line
            raw_samples = self._raw_samples(chain(self._head, tail), diagnostics)
            timestamps = [timestamp_s for timestamp_s, *_ in raw_samples if timestamp_s is not None]
            few_lines_skipped = diagnostics.skipped_lines < len(timestamps) / 4
            if timestamps == sorted(timestamps) and few_lines_skipped:
                return round(timestamps[-1], 3)
        return None


def origin_of(log: LogFormat, clocks: Sequence[SampleClock]) -> Origin:
    """Return the record of where a log's samples come from, flagged if their times are assumed or ambiguous."""
    return log.origin._replace(
        clock_assumed=log.origin.clock_assumed or any(clock.is_assumed for clock in clocks),
        interval_unknown=any(clock.interval_unknown for clock in clocks),
        date_order_unknown=log.times.order_unknown,
    )


def unnamed_gpu_notes(raw_samples: Sequence[RawSample]) -> list[str]:
    """Return a note if the last of these samples has a GPU whose name is missing or cut short."""
    _, _, gpus, _ = raw_samples[-1]
    for name in (gpu.device.name for gpu in gpus if gpu.status == "ok"):
        if name is None or "..." in name:
            problem = f"cuts the GPU's name short ({name})" if name else "does not name the GPU"
            return [f"The log {problem}, so its peaks and price are unknown. --gpu ID names it."]
    return []
