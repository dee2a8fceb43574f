"""A last row that sums the others, as a spreadsheet adds it. Only a log with no clock could take it for a reading."""

from collections import defaultdict
from math import isclose

from gputop.collectors.logs.sweeps import Block

SUMMED = ("util_pct", "memory_used_bytes", "power_w")
ROUNDING = 1e-4
OVER_THE_LARGEST = 2.5  # a reading that doubles, as when a second job starts, is no sum


class Sums:
    def __init__(self) -> None:
        self.last_line = 0
        self._last: dict[str, float | None] = {}
        self._sums: dict[str, float] = defaultdict(float)  # these two are of the rows before the last
        self._largest: dict[str, float] = defaultdict(float)

    def add(self, block: Block) -> None:
        if "time_s" in block:
            return
        self.last_line = block["line"][-1]
        for field in filter(block.__contains__, SUMMED):
            before = list(filter(None, (self._last.get(field), *block[field][:-1])))
            self._sums[field] += sum(before)
            self._largest[field] = max([self._largest[field], *before])
            self._last[field] = block[field][-1]

    @property
    def end_the_log(self) -> bool:
        """Every figure that the row has must be a sum. One that is out of range is unknown already."""
        known = {field: value for field, value in self._last.items() if value}
        are_sums = all(isclose(value, self._sums[field], rel_tol=ROUNDING) for field, value in known.items())
        return are_sums and any(value > OVER_THE_LARGEST * self._largest[field] for field, value in known.items())
