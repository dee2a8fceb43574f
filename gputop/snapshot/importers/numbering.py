"""Which GPU a row is of, where the log has no index column."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from gputop.snapshot.importers.sweeps import Block

MAX_UNNAMED_GPUS = 16
SWEEP_CONTRAST = 4  # the pause between sweeps over the GPUs is this many times any pause within one
REGULAR_SHARE = 0.9
IDENTITIES = ("index", "uuid", "bus_id")


class Rhythm(NamedTuple):
    identity: str | None = None  # the field that tells the GPUs apart
    size: int = 1  # or else the rows in a sweep
    rest_s: float | None = None  # and a pause that only comes between sweeps
    evidence: str = ""

    @property
    def notes(self) -> list[str]:
        note = f"The log has no index column. By their {self.evidence}, each {self.size} rows are as many GPUs."
        return [note] if self.size > 1 else []


def rhythm_of(block: Block, starts: Sequence[int]) -> Rhythm:
    """`starts` are the rows that follow a header or a date."""
    if identity := next((field for field in IDENTITIES if field in block), None):
        return Rhythm(identity)
    if "time_s" in block and (rhythm := _by_pauses(block)).size > 1:
        return rhythm
    sizes = {later - earlier for earlier, later in pairwise(starts)}
    if len(sizes) == 1 and len(starts) > 2 and "time_s" not in block and max(sizes) <= MAX_UNNAMED_GPUS:
        return Rhythm(size=max(sizes), evidence="headers")
    return _by_values(block)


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
                return Rhythm(size=size, evidence="timestamps") if _differ_in_memory(block, size) else Rhythm()
            return Rhythm(size=size, rest_s=rest_s, evidence="timestamps")
    return Rhythm()


def _differ_in_memory(block: Block, size: int) -> bool:
    used = block.get("memory_used_bytes", ())
    sweeps = [set(used[start : start + size]) for start in range(0, len(used), size)]
    return bool(sweeps) and statistics.mean(len(sweep) > 1 for sweep in sweeps) > 0.5


def _by_values(block: Block) -> Rhythm:
    """Names and memory hardly change on one GPU, so values that take turns are of several."""
    has_fine_clock = len(set(block.get("time_s", ()))) > len(block["line"]) / 1.5  # and it showed no rhythm
    fields = ["name", "memory_total_bytes", *([] if has_fine_clock else ["memory_used_bytes"])]
    rows = list(zip(*(block[field] for field in fields if field in block)))
    for size in range(2, min(MAX_UNNAMED_GPUS, len(rows) // 4) + 1):
        if _share_alike(rows, size) >= REGULAR_SHARE and 1 - _share_alike(rows, 1) >= 1.5 / size:
            return Rhythm(size=size, evidence="names and memory")
    return Rhythm()


def _share_alike(rows: Sequence[Any], apart: int) -> float:
    return sum(a == b for a, b in zip(rows, rows[apart:])) / (len(rows) - apart)


class Numbering:
    """One pass."""

    def __init__(self, rhythm: Rhythm) -> None:
        self._rhythm = rhythm
        self._seen: dict[object, int] = {}
        self._index, self._time_s = -1, 0.0

    def indices(self, block: Block) -> Sequence[int]:
        identity, size, rest_s, _ = self._rhythm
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
