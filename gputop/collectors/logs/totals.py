"""Detect a last row that sums the others, as a spreadsheet adds it. In a log with no times it looks like a reading."""

from collections import defaultdict
from math import isclose

from gputop.collectors.logs.records import Block

SUMMED = ("util_pct", "memory_used_bytes", "power_w")
ROUNDING = 1e-4
MIN_RATIO_TO_LARGEST = 2.5  # a reading that doubles, as when a second job starts, is no sum


class TotalsDetector:
    """Keeps running sums of a few columns, to compare the log's last row with."""

    def __init__(self) -> None:
        self.last_line = 0
        self._last: dict[str, float | None] = {}
        self._sums: dict[str, float] = defaultdict(float)  # these two are of the rows before the last
        self._largest: dict[str, float] = defaultdict(float)

    def add(self, block: Block) -> None:
        """Add rows to the running sums of each column. The last row is kept out of the sums until more rows come.

        A log with timestamps is ignored: a row of totals has no valid time, so it is skipped there anyway.
        """
        if "time_s" in block:
            return
        self.last_line = block["line"][-1]
        for field in filter(block.__contains__, SUMMED):
            before = list(filter(None, (self._last.get(field), *block[field][:-1])))
            self._sums[field] += sum(before)
            self._largest[field] = max([self._largest[field], *before])
            self._last[field] = block[field][-1]

    @property
    def last_row_is_totals(self) -> bool:
        """Whether every known value in the last row is its column's sum, and one is far above any single reading."""
        last_values = {field: value for field, value in self._last.items() if value}
        are_sums = all(isclose(value, self._sums[field], rel_tol=ROUNDING) for field, value in last_values.items())
        return are_sums and any(
            value > MIN_RATIO_TO_LARGEST * self._largest[field] for field, value in last_values.items()
        )
