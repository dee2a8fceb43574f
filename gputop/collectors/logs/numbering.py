"""Which GPU a row is of, where the log has no index column."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from gputop.collectors.logs.sweeps import Block

MAX_UNNAMED_GPUS = 16
SWEEP_CONTRAST = 4  # the pause between sweeps over the GPUs is this many times any pause within one
TURN_CONTRAST = 4
REGULAR_SHARE = 0.9
IDENTITIES = ("index", "uuid", "bus_id")


class Rhythm(NamedTuple):
    identity: str | None = None  # the field that tells the GPUs apart
    size: int = 1  # or else the rows in a sweep
    rest_s: float | None = None  # and a pause that only comes between sweeps
    evidence: str = ""
    rows_a_second: int = 1  # under one timestamp, where nothing shows that they are of several GPUs

    @property
    def notes(self) -> list[str]:
        if self.rows_a_second > 1:
            return [
                f"The log has no index column and {self.rows_a_second} rows a second. They are read as one GPU; if "
                "they are several, the figures mix them. Add index to the query."
            ]
        note = f"The log has no index column. By their {self.evidence}, each {self.size} rows are as many GPUs."
        return [note] if self.size > 1 else []


def rhythm_of(block: Block, starts: Sequence[int]) -> Rhythm:
    """`starts` are the rows that follow a header or a date."""
    if identity := next((field for field in IDENTITIES if field in block), None):
        return Rhythm(identity)
    rhythm = _by_pauses(block) if "time_s" in block else Rhythm()
    if rhythm.size > 1:
        return rhythm
    sizes = {later - earlier for earlier, later in pairwise(starts)}
    if len(sizes) == 1 and len(starts) > 2 and "time_s" not in block and max(sizes) <= MAX_UNNAMED_GPUS:
        return Rhythm(size=max(sizes), evidence="headers")
    return max(rhythm, _by_values(block), key=attrgetter("size"))


def _by_pauses(block: Block) -> Rhythm:
    """nvidia-smi reads its GPUs within milliseconds of each other, and then rests."""
    pauses = [later - earlier for earlier, later in pairwise(block["time_s"])]
    ordered = sorted(pauses)
    for size in range(2, min(MAX_UNNAMED_GPUS, len(pauses) // 2) + 1):
        cut = len(pauses) - len(pauses) // size
        within, between = statistics.median(ordered[:cut]), statistics.median(ordered[cut:])
        rest_s = max(between / SWEEP_CONTRAST, 2 * within)
        rests = [at for at, pause in enumerate(pauses) if pause > rest_s]
        regular = sum(later - earlier == size for earlier, later in pairwise(rests))
        if len(rests) >= 2 and regular >= REGULAR_SHARE * (len(rests) - 1) and between > SWEEP_CONTRAST * within >= 0:
            if within == 0 and between in (1, 60):  # one GPU that is read faster than this clock ticks looks alike
                return Rhythm(rows_a_second=size if between == 1 else 1)
            is_fine = any(time_s % 1 for time_s in block["time_s"])  # or a new second within a sweep would be a rest
            return Rhythm(size=size, rest_s=rest_s if is_fine else None, evidence="timestamps")
    return Rhythm()


def _by_values(block: Block) -> Rhythm:
    """Names and memory hardly change on one GPU, so values that take turns are of several."""
    has_fine_clock = len(set(block.get("time_s", ()))) > len(block["line"]) / 1.5  # and it showed no rhythm
    cards = list(zip(*(block[field] for field in ("name", "memory_total_bytes") if field in block)))
    used = [] if has_fine_clock else block.get("memory_used_bytes", ())
    for size in range(2, min(MAX_UNNAMED_GPUS, len(block["line"]) // 3) + 1):
        if len(set(cards[:size])) > 1 and cards[size:] == cards[:-size]:
            return Rhythm(size=size, evidence="names and sizes")
        if _take_turns(used, size):
            return Rhythm(size=size, evidence="memory")
    return Rhythm()


def _take_turns(values: Sequence[float | None], size: int) -> bool:
    """Whether, in most sweeps, each value is far closer to that of the sweep before than to its neighbours."""
    known = [value or 0 for value in values]
    sweeps = [known[start : start + size] for start in range(0, len(known) - size + 1, size)]
    turns = [
        TURN_CONTRAST * max(abs(a - b) for a, b in zip(earlier, later)) < max(later) - min(later)
        for earlier, later in pairwise(sweeps)
    ]
    return sum(turns) > len(turns) / 2


class Numbering:
    """One pass."""

    def __init__(self, rhythm: Rhythm) -> None:
        self._rhythm = rhythm
        self._seen: dict[object, int] = {}
        self._index, self._time_s = -1, 0.0

    def indices(self, block: Block) -> Sequence[int]:
        identity, size, rest_s, *_ = self._rhythm
        if identity in block:
            names = block[identity]
            return names if identity == "index" else [self._seen.setdefault(name, len(self._seen)) for name in names]
        if size == 1:
            return [0] * len(block["line"])
        indices = []
        for time_s in block.get("time_s") or block["line"]:  # after a rest it is GPU 0, even if a row was lost
            self._index = 0 if rest_s and abs(time_s - self._time_s) > rest_s else (self._index + 1) % size
            self._time_s = time_s
            indices.append(self._index)
        return indices
