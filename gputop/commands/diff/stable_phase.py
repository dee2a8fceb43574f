"""Find the part of a job that is compared: its longest stable phase, with the pauses that recur in it.

The monitor's phases say what a GPU does now, from the past alone. Here the whole run is known, so the ends can be
placed exactly. A position is an index into a timeline's slots.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from math import sqrt
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.session.activity import MAX_PAUSE_S
from gputop.advisor.session.track import BREAK_INTERVALS, BREAK_MIN_S
from gputop.commands.diff.timeline import Series, Slot, known_values
from gputop.estimate.uncertainty import estimate_mean, uncertainty_of

MIN_SLOTS, MIN_STABLE_S = 12, 30  # less says nothing about how a load varies
MIN_PAUSE_S = 5  # anything shorter is a gap between steps
SIMILAR_PAUSE_FACTOR = 3  # a pause recurs if another is at least a third as long
SHIFT_SHARE, SHIFT_SDS = 0.05, 5  # a new phase differs by this share, and by far more than the load wanders
RECURRENCE_TOLERANCE = 0.25  # of a shift: a level that is approached this closely elsewhere is no new phase
MAX_SHIFTS = 8
SETTLED_SHARE = 0.01  # a load has settled once it is this near its level
MAX_SETTLING_SHARE = 0.25  # of the phase, at each end
ALLOCATED_SHARE = 0.9  # of the usual memory: with less, the job is still starting or already ending
MIN_CYCLES, CYCLE_TOLERANCE = 3, 0.3
TROUGH_SHARE, CREST_SHARE = 0.3, 0.6  # of a load's range


class StablePhase(NamedTuple):
    """The positions of the slots that are compared. If the load repeats, they are also given cycle by cycle."""

    positions: list[int]
    cycles: list[list[int]]


def slot_length_s(slots: Sequence[Slot]) -> float:
    """Return the mean time from one of a run's time slots to the next, leaving out gaps in the recording."""
    steps_s = [after.from_s - before.from_s for before, after in pairwise(slots)]
    if not steps_s:
        return 0
    longest_s = _longest_step_s(median(steps_s))
    return fmean(step_s for step_s in steps_s if step_s <= longest_s)


def _longest_step_s(usual_step_s: float) -> float:
    """Return the longest time between readings that is not yet a gap in the recording."""
    return max(BREAK_MIN_S, BREAK_INTERVALS * usual_step_s)


def working_span(slots: Sequence[Slot], load: Series, is_present: Sequence[bool | None], slot_s: float) -> range:
    """Return the indices of the time slots from a job's first work to its last.

    A gap in the recording, a very long idle time, or the job leaving its GPUs splits the run into periods. The one with
    the most busy slots is used. `load` and `is_present` have a value for each slot.
    """
    periods: list[list[int]] = [[]]  # the busy positions of each
    for position, slot in enumerate(slots):
        is_gone = is_present[position] is False
        if periods[-1]:
            follows_gap = slot.from_s - slots[position - 1].until_s > _longest_step_s(slot_s)
            idle_s = (position - periods[-1][-1] - 1) * slot_s
            if follows_gap or idle_s > MAX_PAUSE_S or is_gone:
                periods.append([])
        if load[position] and not is_gone:
            periods[-1].append(position)
    busiest = max(periods, key=len)
    return range(busiest[0], busiest[-1] + 1) if busiest else range(0)


def find_stable_phase(
    span: range, load: Series, signals: Sequence[Series], memory: Series, slot_s: float
) -> StablePhase:
    """Return the longest steady part of a job's work, or an empty one if that is too short.

    `span` has the indices of the time slots in which the job worked, and each series has a value for each slot. `load`
    tells work from pauses. `signals`, utilization and power, are searched for changes of level and for periodic cycles.
    A periodic load is cut to whole cycles.
    """
    positions = _without_lone_pauses(span, load, slot_s)
    positions = _without_other_phases(positions, signals)
    if len(positions) >= MIN_SLOTS:
        positions = _without_warm_up_and_tail(positions, signals, memory)
    if len(positions) < MIN_SLOTS or len(positions) * slot_s < MIN_STABLE_S:
        return StablePhase([], [])
    cycles = max((_whole_cycles(positions, signal) for signal in signals), key=len)
    in_cycles = [position for cycle in cycles for position in cycle]
    return StablePhase(in_cycles, cycles) if len(in_cycles) >= MIN_SLOTS else StablePhase(positions, [])


def _without_lone_pauses(span: range, load: Series, slot_s: float) -> list[int]:
    """Return the indices of the time slots in `span` that have a known load, without pauses far longer than any other.

    A pause that recurs, such as a checkpoint, is part of what the job costs. A lone one is idle time.
    """
    known = [position for position in span if load[position] is not None]
    pauses = [list(group) for is_busy, group in groupby(known, lambda position: bool(load[position])) if not is_busy]
    pauses.sort(key=len)
    dropped: set[int] = set()
    while pauses and len(pauses[-1]) * slot_s >= MIN_PAUSE_S:
        longest = pauses.pop()
        if pauses and SIMILAR_PAUSE_FACTOR * len(pauses[-1]) >= len(longest):
            break
        dropped.update(longest)
    return [position for position in known if position not in dropped]


def _values_with_gaps_filled(series: Series, positions: Sequence[int]) -> list[float]:
    """Return the series' values at these indices, with the median in place of each unknown one."""
    known = known_values(series, positions)
    typical = median(known) if known else 0
    return [typical if (value := series[position]) is None else value for position in positions]


def _without_other_phases(positions: list[int], signals: Sequence[Series]) -> list[int]:
    """Narrow these indices of time slots to a part in which no signal, such as utilization or power, changes level.

    At each change of level the longer side is kept.
    """
    for _ in range(MAX_SHIFTS):
        if len(positions) < MIN_SLOTS:
            break
        sides = (_longer_side_of_shift(_values_with_gaps_filled(signal, positions)) for signal in signals)
        side = next(filter(None, sides), None)
        if side is None:
            break
        positions = positions[side]
    return positions


def _change_point(values: Sequence[float]) -> int:
    """Return the index at which two constant levels would fit the series best, by least squares."""
    count, sums = len(values), list(accumulate(values))
    return max(range(1, count), key=lambda k: (sums[k - 1] - k * sums[-1] / count) ** 2 / (k * (count - k)))


def _moving_means(values: Sequence[float], length: int) -> list[float]:
    """Return the mean of every `length` consecutive values."""
    sums = [0, *accumulate(values)]
    return [(after - before) / length for before, after in zip(sums, sums[length:])]


def _longer_side_of_shift(values: Sequence[float]) -> slice | None:
    """Find the series' clearest change of level, and return the longer side of it, or None if it is no real change.

    It is real if it is large, far beyond the noise, and to a level that the longer side never holds for as long.
    """
    cut = _change_point(values)
    before, after = slice(cut), slice(cut, None)
    longer_side, shorter_side = (after, before) if 2 * cut <= len(values) else (before, after)
    longer, shorter = values[longer_side], values[shorter_side]
    shift, level = abs(fmean(shorter) - fmean(longer)), estimate_mean(longer)
    noise_sd = sqrt(uncertainty_of(level).variance * (1 + len(longer) / len(shorter)))
    if shift <= max(SHIFT_SHARE * level.mean, SHIFT_SDS * noise_sd):
        return None
    windows, tolerance = _moving_means(longer, len(shorter)), RECURRENCE_TOLERANCE * shift
    recurs = min(windows) - tolerance <= fmean(shorter) <= max(windows) + tolerance
    return None if recurs else longer_side


def _without_warm_up_and_tail(positions: list[int], signals: Sequence[Series], memory: Series) -> list[int]:
    """Drop the indices of the time slots at each end in which the job is still starting or already ending.

    In those, a signal such as utilization is not at its usual level, or the job does not hold its usual memory.
    """
    signal_values = [_values_with_gaps_filled(signal, positions) for signal in signals]
    memory_values = _values_with_gaps_filled(memory, positions)
    warm_up = max(_slots_until_allocated(memory_values), *map(_slots_until_settled, signal_values))
    # The tail is found in the same way as the warm-up, on the reversed series.
    reversed_signals = [values[::-1] for values in signal_values]
    tail = max(_slots_until_allocated(memory_values[::-1]), *map(_slots_until_settled, reversed_signals))
    return positions[warm_up : len(positions) - tail]


def _slots_until_settled(values: Sequence[float]) -> int:
    """Return how many values pass before the series first reaches its level, or 0 if that takes too long."""
    level = max(median(values), fmean(values))  # pauses lower the mean, and a mostly idle load lowers the median
    is_rising = values[0] < level
    for count, value in enumerate(values[: int(MAX_SETTLING_SHARE * len(values))]):
        has_settled = value >= (1 - SETTLED_SHARE) * level if is_rising else value <= (1 + SETTLED_SHARE) * level
        if has_settled:
            return count
    return 0


def _slots_until_allocated(memory: Sequence[float]) -> int:
    """Return how many values pass before the job holds nearly its usual memory, or 0 if that takes too long."""
    allocated_bytes = ALLOCATED_SHARE * median(memory)
    early = memory[: int(MAX_SETTLING_SHARE * len(memory))]
    return next((count for count, used_bytes in enumerate(early) if used_bytes >= allocated_bytes), 0)


def _cycle_starts(values: Sequence[float]) -> list[int]:
    """Return the indices at which the series rises to a crest, having been in a trough since the last one."""
    ordered = sorted(values)
    low, high = ordered[len(ordered) // 100], ordered[-1 - len(ordered) // 20]  # the 1st and the 95th percentile
    trough, crest = low + TROUGH_SHARE * (high - low), low + CREST_SHARE * (high - low)
    starts, was_in_trough = [], False
    for index, value in enumerate(values):
        if value < trough:
            was_in_trough = True
        elif value > crest and was_in_trough:
            starts.append(index)
            was_in_trough = False
    return starts


def _whole_cycles(positions: list[int], signal: Series) -> list[list[int]]:
    """Split these indices of time slots into the whole cycles of a periodic signal, such as utilization.

    Return no cycles unless the signal repeats regularly from start to end.
    """
    starts = _cycle_starts(_values_with_gaps_filled(signal, positions))
    cycles = [positions[start:next_start] for start, next_start in pairwise(starts)]
    if len(cycles) < MIN_CYCLES:
        return []
    usual_length = median(map(len, cycles))
    tolerance = CYCLE_TOLERANCE * usual_length + 1  # a length is only known to within one slot
    is_regular = all(abs(len(cycle) - usual_length) <= tolerance for cycle in cycles)
    reaches_both_ends = max(starts[0], len(positions) - starts[-1]) <= 2 * usual_length
    return cycles if is_regular and reaches_both_ends else []
