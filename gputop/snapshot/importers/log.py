"""A log of any format as a recording."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice

from gputop.errors import GputopError
from gputop.samples import Sample
from gputop.snapshot.importers.clock import Clock
from gputop.snapshot.importers.lines import Batch, Ledger, batches
from gputop.snapshot.importers.sweeps import Format, Sweep
from gputop.snapshot.source import HEAD_BYTES

SWEEPS_SURVEYED = 2000  # three minutes at ten a second, for a clock that has lost its seconds
STRAY_LINES = 5
QUICK_BYTES = 8 * HEAD_BYTES  # a log of this size is read through in half a second


class Log:
    def __init__(self, log: Format, head: Sequence[Batch]) -> None:
        self._log, self._source, self._head = log, log.source, head
        ledger = Ledger(log.source.name)
        sweeps = list(islice(log.sweeps(head, ledger), SWEEPS_SURVEYED))
        if not sweeps:  # the first may be longer than the head, or still on its way
            ledger = Ledger(log.source.name)
            sweeps = list(islice(log.sweeps(batches(log.source, ledger), ledger), 1))
        if not sweeps:
            raise GputopError("bad-file", " ".join([f"{log.source.name} has no readings.", *ledger.notes]))
        self.sweeps_surveyed = len(sweeps)
        self.is_alone = ledger.skipped_lines <= max(len(sweeps), STRAY_LINES)  # no other log is in the same file
        self._clock = Clock(log, [sweep[0] for sweep in sweeps])
        self.origin = log.origin._replace(clock_assumed=log.origin.clock_assumed or self._clock.is_assumed)
        self.notes = self._assumptions = [
            *self._clock.notes,
            *log.times.notes.values(),
            *log.notes,
            *_name_notes(sweeps),
        ]
        self._last_s: float | None = None  # known once a pass has run to its end

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        ledger = Ledger(self._source.name)
        sweeps = self._log.sweeps(batches(self._source, ledger), ledger)
        sample = None
        try:
            for sample in self._clock.samples(sweeps, ledger, after_s):
                yield sample
        finally:
            if self._last_s is None:
                self.notes = [*self._assumptions, *ledger.notes]
        if sample:
            self._last_s = sample.time_s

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
            sweeps = self._log.sweeps(chain(self._head, tail), ledger)
            stamps = [stamp_s for stamp_s, *_ in sweeps if stamp_s is not None]
            if stamps == sorted(stamps) and ledger.skipped_lines < len(stamps) / 4:
                return round(stamps[-1], 3)
        return None


def _name_notes(sweeps: Sequence[Sweep]) -> list[str]:
    for name in (gpu.device.name for gpu in sweeps[-1][2] if gpu.status == "ok"):
        if name is None or "..." in name:
            lack = f"cuts the GPU's name short ({name})" if name else "does not name the GPU"
            return [f"The log {lack}, so its peaks and price are unknown. --gpu ID names it."]
    return []
