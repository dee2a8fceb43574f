"""A time for each sweep, from stamps that may be missing, coarse, or out of order."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from gputop.collectors.logs.lines import Ledger
from gputop.collectors.logs.sweeps import Format, Sweep
from gputop.errors import GputopError
from gputop.samples import Gpu, HostLoad, Sample
from gputop.units import count

MAX_SWEEPS_A_STAMP = 10_000  # a minute of readings every 10 ms is 6,000
COARSE_SWEEPS_A_STAMP = 1.5  # fewer are a timer's jitter
LONGEST_TICK_S = 60  # stamps further apart mark the starts of runs, and say nothing of the interval
DISORDERED_SHARE = 0.2  # of the steps from stamp to stamp, this many backwards are not summer time or a restart
_new_sample = partial(tuple.__new__, Sample)


def _require_common_gpu(first: Sequence[Gpu], later: Sequence[Gpu], name: str) -> None:
    """Other GPUs at an earlier time ran beside the first ones, not after them."""
    if {gpu.device.index for gpu in first}.isdisjoint(gpu.device.index for gpu in later):
        raise GputopError(
            "bad-file",
            f"{name} is in order of GPU, not of time. Sort it by time, oldest first, or give each GPU its own file.",
        )


class Clock:
    """`stamps` are those of the first sweeps."""

    def __init__(self, log: Format, stamps: Sequence[float | None]) -> None:
        self._log, interval_s = log, log.hints.interval_s
        self._step_s, self._tick_s, self._lead_s = interval_s or 1.0, 0.0, 0.0
        self.notes: list[str] = []
        starts: list[tuple[int, float]] = []  # of each run of sweeps under one stamp
        for position, stamp_s in enumerate(stamps):
            if stamp_s is not None and (not starts or stamp_s != starts[-1][1]):
                starts.append((position, stamp_s))
        self._has_stamps = bool(starts)
        self._first_s = starts[0][1] - starts[0][0] * self._step_s if starts else 0
        gaps_s = [later - earlier for (_, earlier), (_, later) in pairwise(starts)]
        self._require_order(gaps_s)
        runs = [later - earlier for earlier, later in pairwise([*(position for position, _ in starts), len(stamps)])]
        may_be_coarse = None in stamps or all(stamp_s % 60 == 0 for _, stamp_s in starts)  # it has lost its seconds
        is_coarse = bool(runs) and may_be_coarse and statistics.mean(runs) >= COARSE_SWEEPS_A_STAMP
        self.is_assumed = not starts
        tick_s = statistics.median_low([gap_s for gap_s in gaps_s if gap_s > 0] or [math.inf])
        if is_coarse and tick_s <= LONGEST_TICK_S:
            self._spread(tick_s, runs)
        elif is_coarse:
            self.is_assumed, self._tick_s = True, math.inf
        self.interval_unknown = self.is_assumed and not interval_s and len(stamps) > 1
        if self.interval_unknown:
            self.notes = [
                f"The log has {'too few' if len(starts) > 1 else 'no'} timestamps. Give --interval S, the seconds "
                "between its readings, for durations, cost and energy, and to check for hangs, leaks and idle spells."
            ]

    def _require_order(self, gaps_s: Sequence[float]) -> None:
        backwards = sum(gap_s < 0 for gap_s in gaps_s)
        if backwards > max(3, DISORDERED_SHARE * len(gaps_s)):
            raise GputopError(
                "bad-file",
                f"{self._log.source.name} is not in order of time: {backwards:,} of its first {len(gaps_s):,} steps "
                "go backwards. Sort it by time, oldest first; if it has several hosts, add a hostname column.",
            )

    def _spread(self, tick_s: float, runs: Sequence[int]) -> None:
        """The first and the last run may be a part of their minute."""
        sweeps_a_tick = statistics.mean(runs[1:-1]) if len(runs) > 2 else max(runs)
        self._tick_s, self._step_s = tick_s, self._log.hints.interval_s or tick_s / sweeps_a_tick
        self._lead_s = max(tick_s - runs[0] * self._step_s, 0)
        self.is_assumed = len(runs) <= 2
        if not self._log.hints.interval_s:
            self.notes = [
                f"The log's times change only every {tick_s:.3g} s, so the readings between are taken to be "
                f"{self._step_s:.3g} s apart. --interval S gives the real figure."
            ]

    @property
    def is_plain(self) -> bool:
        """Whether a sweep's time is its stamp."""
        return self._has_stamps and not self._tick_s and not self._log.times.wrap_s

    def samples(self, sweeps: Iterable[Sweep], ledger: Ledger, after_s: float) -> Iterator[Sample]:
        step_s, tick_s, wrap_s, load = self._step_s, self._tick_s, self._log.times.wrap_s, HostLoad()
        time_s, last_stamp_s, shift_s = max(self._first_s, 0) - step_s + self._lead_s, -math.inf, 0.0
        jumps = repeats = 0
        is_plain = self.is_plain
        first_gpus: tuple[Gpu, ...] = ()
        for stamp_s, host, gpus, (processes, usage, placements, events) in sweeps:
            first_gpus = first_gpus or gpus
            if is_plain and stamp_s is not None and stamp_s > last_stamp_s and stamp_s > time_s and not shift_s:
                time_s, last_stamp_s, repeats = stamp_s, stamp_s, 0
            elif stamp_s is None or not self._has_stamps:
                time_s += step_s
            else:
                repeats = repeats + 1 if stamp_s == last_stamp_s else 0
                if repeats > MAX_SWEEPS_A_STAMP:
                    problem = f"its clock stands still for {MAX_SWEEPS_A_STAMP:,} readings"
                    raise GputopError("too-large", f"{ledger.name} is not a log that gputop can read: {problem}.")
                if wrap_s and last_stamp_s - stamp_s > wrap_s / 2:
                    shift_s += wrap_s
                elif stamp_s < last_stamp_s:  # summer time ended, or another run was appended
                    _require_common_gpu(first_gpus, gpus, ledger.name)
                    shift_s, jumps = time_s + 1 - stamp_s, jumps + 1
                    note = f"The clock ran backwards {count(jumps, 'time')}; later readings were moved forward."
                    ledger.restate(note, "backwards")
                last_stamp_s, stamp_s = stamp_s, stamp_s + shift_s
                if tick_s:
                    time_s = max(stamp_s, time_s, min(time_s + step_s, stamp_s + tick_s))
                elif stamp_s > time_s:
                    time_s = stamp_s
            if (rounded_s := (time_s * 1000 + 0.5) // 1 / 1000) > after_s:
                yield _new_sample((rounded_s, host, gpus, processes, usage, placements, load, events, (), ()))
