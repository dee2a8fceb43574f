"""Which part of a job is compared: its longest stable phase, with the pauses that recur in it.

The monitor's phases say what a GPU does now, from the past alone. Here the whole run is known, so the ends can be
placed exactly. Positions are indices of a trace's slots.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from math import sqrt
from statistics import fmean, median

from gputop.advisor.session.activity import MAX_PAUSE_S
from gputop.advisor.session.track import BREAK_INTERVALS, BREAK_MIN_S
from gputop.commands.diff.chosen_job import Series
from gputop.commands.diff.trace import Slot
from gputop.estimate.uncertainty import error_of, level_of

MIN_SLOTS, MIN_S = 12, 30  # less says nothing of how a load varies
MIN_REST_S = 5  # a shorter one is a gap between steps
LIKE_PAUSE_FACTOR = 3  # a pause recurs if another is at least a third as long
SHIFT_SHARE, SHIFT_SIGMAS = 0.05, 5  # a new phase differs by this much, and by far more than the load wanders
MAX_SHIFTS = 8
SETTLED_SHARE = 0.01  # a load has settled once it is this near its level
MAX_SETTLING_SHARE = 0.25  # of the stretch, at each end
ALLOCATED_SHARE = 0.9
MIN_CYCLES, CYCLE_TOLERANCE = 3, 0.3
TROUGH, CREST = 0.3, 0.6  # of a load's range: a cycle begins where it passes the second, having been under the first


def slot_length_s(slots: Sequence[Slot]) -> float:
    """From one slot to the next, holes aside."""
    steps = [after.from_s - before.from_s for before, after in pairwise(slots)]
    usual = [step for step in steps if step <= max(BREAK_MIN_S, BREAK_INTERVALS * median(steps))] if steps else []
    return fmean(usual) if usual else 0


def episode(slots: Sequence[Slot], load: Series, present: Sequence[bool | None], slot_s: float) -> range:
    """From first work to last, of the busiest spell that no hole in the readings, end of a job or long rest divides."""
    spells: list[list[int]] = [[]]
    for at, slot in enumerate(slots):
        hole = at and slot.from_s - slots[at - 1].until_s > max(BREAK_MIN_S, BREAK_INTERVALS * slot_s)
        rested = spells[-1] and (at - spells[-1][-1] - 1) * slot_s > MAX_PAUSE_S
        if spells[-1] and (hole or rested or present[at] is False):
            spells.append([])
        if load[at] and present[at] is not False:
            spells[-1].append(at)
    busiest = max(spells, key=len)
    return range(busiest[0], busiest[-1] + 1) if busiest else range(0)


def without_lone_rests(span: range, load: Series, slot_s: float) -> list[int]:
    """A rest that recurs, such as a checkpoint, is part of what the job costs. One that has no like is idle time."""
    known = [at for at in span if load[at] is not None]
    rests = sorted((list(run) for busy, run in groupby(known, lambda at: bool(load[at])) if not busy), key=len)
    lone: set[int] = set()
    while rests and len(rests[-1]) * slot_s >= MIN_REST_S:
        longest = rests.pop()
        if rests and LIKE_PAUSE_FACTOR * len(rests[-1]) >= len(longest):
            break
        lone.update(longest)
    return [at for at in known if at not in lone]


def _beyond_shift(values: Sequence[float]) -> slice | None:
    """The longer side of the clearest change of level, if there is one."""
    n, sums = len(values), list(accumulate(values))
    cut = max(range(1, n), key=lambda k: (sums[k - 1] - k * sums[-1] / n) ** 2 / (k * (n - k)))
    longer, shorter = (slice(cut, n), slice(cut)) if 2 * cut <= n else (slice(cut), slice(cut, n))
    kept, rest = values[longer], values[shorter]
    shift, level = abs(fmean(rest) - fmean(kept)), level_of(kept)
    wander = sqrt(error_of(level).variance * (1 + len(kept) / len(rest)))
    sums = [0, *accumulate(kept)]
    alike = [(after - before) / len(rest) for before, after in zip(sums, sums[len(rest) :])]
    recurs = min(alike) - shift / 4 <= fmean(rest) <= max(alike) + shift / 4
    return longer if shift > max(SHIFT_SHARE * level.mean, SHIFT_SIGMAS * wander) and not recurs else None


def _settling(values: Sequence[float]) -> int:
    """How many values pass before the series first reaches its level, from whichever side it began on."""
    high = max(median(values), fmean(values))  # pauses lower the mean, and a low duty the median
    rising, most = values[0] < high, int(MAX_SETTLING_SHARE * len(values))
    there = (v >= (1 - SETTLED_SHARE) * high if rising else v <= (1 + SETTLED_SHARE) * high for v in values[:most])
    return next((at for at, is_there in enumerate(there) if is_there), 0)


def known_in(values: Series, kept: Sequence[int]) -> list[float]:
    return [value for at in kept if (value := values[at]) is not None]


def _filled(values: Series, kept: Sequence[int]) -> list[float]:
    """For finding positions only: an unknown value is the typical one."""
    known = known_in(values, kept)
    typical = median(known) if known else 0
    return [typical if (value := values[at]) is None else value for at in kept]


def stable_part(kept: list[int], loads: Sequence[Series], memory: Series) -> list[int]:
    """Without other phases, the warm-up and the tail."""
    for _ in range(MAX_SHIFTS):
        if len(kept) < MIN_SLOTS:
            return kept
        side = next(filter(None, (_beyond_shift(_filled(load, kept)) for load in loads)), None)
        if side is None:
            break
        kept = kept[side]
    *filled, used = (_filled(values, kept) for values in (*loads, memory))
    allocated = ALLOCATED_SHARE * median(used)
    head, tail = (
        max(
            *(_settling(values[::way]) for values in filled),
            next((at for at, v in enumerate(used[::way][: int(MAX_SETTLING_SHARE * len(used))]) if v >= allocated), 0),
        )
        for way in (1, -1)
    )
    return kept[head : len(kept) - tail]


def cycles(kept: list[int], load: Series) -> list[list[int]]:
    """The whole cycles of a load that repeats at a regular pace all through, or none."""
    values = _filled(load, kept)
    ranked = sorted(values)
    low, high = ranked[len(ranked) // 100], ranked[-1 - len(ranked) // 20]
    starts, armed = [], False
    for at, value in enumerate(values):
        if armed and value > low + CREST * (high - low):
            starts.append(at)
        armed = value < low + TROUGH * (high - low) or (armed and value <= low + CREST * (high - low))
    lengths = [after - before for before, after in pairwise(starts)]
    if len(lengths) < MIN_CYCLES:
        return []
    usual = median(lengths)
    slack = CYCLE_TOLERANCE * usual + 1
    regular = all(abs(length - usual) <= slack for length in lengths)
    throughout = max(starts[0], len(values) - starts[-1]) <= 2 * usual
    return [kept[before:after] for before, after in pairwise(starts)] if regular and throughout else []
