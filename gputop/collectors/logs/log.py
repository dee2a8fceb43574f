"""One host's log, of any format, as a recording."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from gputop.collectors.logs.clock import Clock
from gputop.collectors.logs.lines import Batch, Ledger, batches
from gputop.collectors.logs.sweeps import Format, Sweep
from gputop.errors import GputopError
from gputop.recording.recording import no_such_host
from gputop.recording.source import HEAD_BYTES
from gputop.samples import Origin, Sample

SWEEPS_SURVEYED = 2000  # three minutes at ten a second, for a clock that has lost its seconds
STRAY_LINES = 5
QUICK_BYTES = 8 * HEAD_BYTES  # a log of this size is read through in half a second


class Log:
    def __init__(self, log: Format, head: Sequence[Batch]) -> None:
        """The host is the one that the user named, or else the first."""
        self.format, self._source, self._head = log, log.source, head
        self._host_names: dict[str | None, None] = {log.hints.host: None} if log.hints.host else {}
        ledger = Ledger(log.source.name)
        sweeps = list(islice(self._sweeps(head, ledger), SWEEPS_SURVEYED))
        if not sweeps:  # the first may be longer than the head, or still on its way
            ledger = Ledger(log.source.name)
            wanted = 1 if log.source.is_live else SWEEPS_SURVEYED
            sweeps = list(islice(self._sweeps(batches(log.source, ledger), ledger), wanted))
        if not sweeps and len(self._host_names) > 1:
            raise no_such_host(log.hints.host, [name for name in self._host_names if name][1:])
        if not sweeps:
            raise GputopError("bad-file", " ".join([f"{log.source.name} has no readings.", *ledger.notes]))
        self.sweeps_surveyed = len(sweeps)
        self.is_alone = ledger.skipped_lines <= max(len(sweeps), STRAY_LINES)  # no other log is in the same file
        self._clock = Clock(log, [sweep[0] for sweep in sweeps])
        self.origin = origin_of(log, [self._clock])
        self.notes = self._assumptions = [
            *self._clock.notes,
            *log.times.notes.values(),
            *log.notes,
            *name_notes(sweeps),
        ]
        self._last_s: float | None = None  # known once a pass has run to its end

    def _sweeps(self, some: Iterable[Batch], ledger: Ledger) -> Iterator[Sweep]:
        for sweep in self.format.sweeps(some, ledger):
            self._host_names[sweep[1].name] = None
            if sweep[1].name == next(iter(self._host_names)):
                yield sweep

    def has_other_hosts(self) -> bool:
        """Return whether the log names more than one host, as far as it has come."""
        names: set[str | None] = set()
        for name in self.format.host_names() if len(self._host_names) == 1 else self._host_names:
            names.add(name)
            if len(names) > 1:
                return True
        return False

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        ledger = Ledger(self._source.name)
        sweeps = self._sweeps(batches(self._source, ledger), ledger)
        sample = None
        try:
            for sample in self._clock.samples(sweeps, ledger, after_s):
                self._refuse_late_host()
                yield sample
            self._refuse_late_host()
        finally:
            if self._last_s is None:
                self.notes = [*self._assumptions, *ledger.notes]
        if sample:
            self._last_s = sample.time_s

    def _refuse_late_host(self) -> None:
        """One that turns up in a pipe after the reading began would otherwise be left out."""
        if len(self._host_names) > 1 and not self.format.hints.host:
            late = list(self._host_names)[1] or "one with no name"
            problem = f"Another host, {late}, turns up late in {self._source.name}."
            raise GputopError("several-hosts", f"{problem} Save the log to a file first, or choose one with --host.")

    def read_share(self) -> float | None:
        return self._source.share

    def end_s(self) -> float:
        if self._last_s is None and self._last_stamp_s is None:
            deque(self.samples(), maxlen=0)
        return self._last_s or self._last_stamp_s or 0

    @cached_property
    def _last_stamp_s(self) -> float | None:
        """Of a large log, from its tail alone. It is early by as much as the clock ran backwards on the way."""
        ledger = Ledger(self._source.name)
        if not self._clock.is_plain or (size := self._source.size_bytes()) < QUICK_BYTES:
            return None
        with suppress(GputopError):
            tail = islice(batches(self._source, ledger, start=size - HEAD_BYTES), 1, None)  # from a line's start
            sweeps = self._sweeps(chain(self._head, tail), ledger)
            stamps = [stamp_s for stamp_s, *_ in sweeps if stamp_s is not None]
            if stamps == sorted(stamps) and ledger.skipped_lines < len(stamps) / 4:
                return round(stamps[-1], 3)
        return None


def origin_of(log: Format, clocks: Sequence[Clock]) -> Origin:
    return log.origin._replace(
        clock_assumed=log.origin.clock_assumed or any(clock.is_assumed for clock in clocks),
        interval_unknown=any(clock.interval_unknown for clock in clocks),
        date_order_unknown=log.times.order_unknown,
    )


def name_notes(sweeps: Sequence[Sweep]) -> list[str]:
    for name in (gpu.device.name for gpu in sweeps[-1][2] if gpu.status == "ok"):
        if name is None or "..." in name:
            lack = f"cuts the GPU's name short ({name})" if name else "does not name the GPU"
            return [f"The log {lack}, so its peaks and price are unknown. --gpu ID names it."]
    return []
