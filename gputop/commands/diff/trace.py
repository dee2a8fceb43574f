"""A whole run at the finest resolution that fits a fixed size. A longer run has more samples in each slot."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from gputop.advisor.session.progress import StepHistory
from gputop.advisor.session.session import Session
from gputop.commands.diff.metrics import MEMORY, METRICS
from gputop.samples import Reading

SLOTS = 4096  # an hour at 1 s in full; when they are used up, each two become one
PENDING = 256  # readings of one GPU are held as they came, and averaged in bulk
_READERS = [metric.read for metric in METRICS]
_MEMORY = METRICS.index(MEMORY)


class Load(NamedTuple):
    """One GPU in one slot."""

    means: tuple[float | None, ...]  # in the order of METRICS
    peak_bytes: float | None
    tenants: frozenset[str]
    power_limit_w: float | None


class Slot(NamedTuple):
    from_s: float  # its first sample, since the run's
    until_s: float  # and its last
    gpus: dict[int, Load]


def mean(values: Sequence[float | None]) -> float | None:
    known = len(values) - values.count(None)
    return sum(filter(None, values)) / known if known else None


def _joined(slots: Sequence[Slot]) -> Slot:
    by_gpu = defaultdict(list)
    for slot in slots:
        for index, load in slot.gpus.items():
            by_gpu[index].append(load)
    gpus = {
        index: loads[len(loads) // 2]._replace(
            means=tuple(map(mean, zip(*(load.means for load in loads)))),
            peak_bytes=max((load.peak_bytes for load in loads if load.peak_bytes is not None), default=None),
        )
        for index, loads in by_gpu.items()
    }
    return Slot(slots[0].from_s, slots[-1].until_s, gpus)


class Trace:
    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self.progress = StepHistory()
        self._stride = 1
        self._parts: list[Slot] = []  # of a slot that takes more than PENDING samples
        self._pending: dict[int, list[Reading]] = defaultdict(list)
        self._count, self._from_s = 0, 0.0

    def add(self, session: Session) -> None:
        """Takes the sample that the session has just been given."""
        self.progress.add(session)
        time_s, pending = session.time_s, self._pending
        for track in session.tracks:
            gpu = track.gpu
            if track.read_at_s == time_s and gpu.reading:
                pending[gpu.device.index].append(gpu.reading)
        if not pending:
            return
        if not self._count:
            self._from_s = session.duration_s
        self._count += 1
        if self._count >= min(self._stride, PENDING):
            self._close(session)

    def _close(self, session: Session) -> None:
        gpus = {}
        for track in session.tracks:
            if readings := self._pending.get(track.index):
                if len(readings) == 1:
                    means = tuple([read(readings[0]) for read in _READERS])
                    peak_bytes = means[_MEMORY]
                else:
                    means = tuple(mean([*map(read, readings)]) for read in _READERS)
                    peak_bytes = max(filter(None, map(MEMORY.read, readings)), default=None)
                gpus[track.index] = Load(means, peak_bytes, track.tenants, track.gpu.health.power_limit_w)
        self._parts.append(Slot(self._from_s, session.duration_s, gpus))
        self._pending.clear()
        self._count = 0
        if len(self._parts) * PENDING >= self._stride:
            self.slots.append(_joined(self._parts) if len(self._parts) > 1 else self._parts[0])
            self._parts = []
        if len(self.slots) == SLOTS:
            self.slots = [_joined(self.slots[at : at + 2]) for at in range(0, SLOTS, 2)]
            self._stride *= 2
