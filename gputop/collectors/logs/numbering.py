"""Work out which GPU each row belongs to, even in a log that has no index column."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from gputop.collectors.logs.records import Block

MAX_UNNAMED_GPUS = 16
GAP_CONTRAST = 4  # the gap between two samples is at least this many times any gap between the rows of one
MEMORY_CONTRAST = 4  # GPUs differ in memory by at least this many times what one GPU changes from sample to sample
REGULAR_SHARE = 0.9  # of the samples must have the same number of rows
IDENTITIES = ("index", "uuid", "bus_id")


class GpuPattern(NamedTuple):
    """How a log's rows are assigned to GPUs: by a field that names the GPU, or by counting rows."""

    identity: str | None = None  # the field that tells the GPUs apart
    gpu_count: int = 1  # without such a field, how many consecutive rows make one sample
    sample_gap_s: float | None = None  # a longer gap between two rows begins a new sample
    evidence: str = ""  # what showed the count
    rows_per_second: int = 1  # under one timestamp, where nothing shows that they are of several GPUs

    @property
    def notes(self) -> list[str]:
        """What the user must be told about the guess."""
        if self.rows_per_second > 1:
            return [
                f"The log has no index column and {self.rows_per_second} rows a second. They are read as one GPU; if "
                "they are several, the figures mix them. Add index to the query."
            ]
        if self.gpu_count > 1:
            return [
                f"The log has no index column. By their {self.evidence}, each {self.gpu_count} rows are as many GPUs."
            ]
        return []


def find_gpu_pattern(block: Block, starts: Sequence[int]) -> GpuPattern:
    """Find how to tell the GPUs apart from the first rows. `starts` are the rows that follow a header or a date."""
    for field in IDENTITIES:
        if field in block:
            return GpuPattern(identity=field)
    has_times = "time_s" in block
    by_times = _pattern_in_times(block["time_s"]) if has_times else GpuPattern()
    if by_times.gpu_count > 1:
        return by_times
    rows_per_header = {later - earlier for earlier, later in pairwise(starts)}
    has_regular_headers = len(starts) > 2 and len(rows_per_header) == 1
    if not has_times and has_regular_headers and max(rows_per_header) <= MAX_UNNAMED_GPUS:
        return GpuPattern(gpu_count=max(rows_per_header), evidence="headers")
    return max(by_times, _pattern_in_values(block), key=attrgetter("gpu_count"))


def _pattern_in_times(times_s: Sequence[float]) -> GpuPattern:
    """Count the GPUs from the rows' times: nvidia-smi reads all its GPUs within milliseconds, and then sleeps."""
    gaps_s = [later - earlier for earlier, later in pairwise(times_s)]
    ascending = sorted(gaps_s)
    for gpu_count in range(2, min(MAX_UNNAMED_GPUS, len(gaps_s) // 2) + 1):
        short_gaps = len(gaps_s) - len(gaps_s) // gpu_count  # with this many GPUs, all other gaps would be sleeps
        within_s, between_s = statistics.median(ascending[:short_gaps]), statistics.median(ascending[short_gaps:])
        sample_gap_s = max(between_s / GAP_CONTRAST, 2 * within_s)
        if not (between_s > GAP_CONTRAST * within_s >= 0 and _sleeps_regularly(gaps_s, sample_gap_s, gpu_count)):
            continue
        if within_s == 0 and between_s in (1, 60):  # it may be one GPU that is read faster than the clock ticks
            return GpuPattern(rows_per_second=gpu_count if between_s == 1 else 1)
        if not any(time_s % 1 for time_s in times_s):  # in whole seconds, a tick within a sample looks like a sleep
            return GpuPattern(gpu_count=gpu_count, evidence="timestamps")
        return GpuPattern(gpu_count=gpu_count, sample_gap_s=sample_gap_s, evidence="timestamps")
    return GpuPattern()


def _sleeps_regularly(gaps_s: Sequence[float], sleep_s: float, rows: int) -> bool:
    """Return whether the gaps longer than `sleep_s` nearly always come `rows` rows apart."""
    sleeps = [position for position, gap_s in enumerate(gaps_s) if gap_s > sleep_s]
    regular = sum(later - earlier == rows for earlier, later in pairwise(sleeps))
    return len(sleeps) >= 2 and regular >= REGULAR_SHARE * (len(sleeps) - 1)


def _pattern_in_values(block: Block) -> GpuPattern:
    """Count the GPUs from names or memory figures that repeat in a cycle. On one GPU they would hardly change."""
    row_count = len(block["line"])
    models = list(zip(*(block[field] for field in ("name", "memory_total_bytes") if field in block)))
    # If most rows have a time of their own and those times showed one GPU, cycling memory is that GPU's own.
    has_fine_clock = len(set(block.get("time_s", ()))) > row_count / 1.5
    memory_used = [] if has_fine_clock else block.get("memory_used_bytes", ())
    for gpu_count in range(2, min(MAX_UNNAMED_GPUS, row_count // 3) + 1):
        models_repeat = models[gpu_count:] == models[:-gpu_count]
        if models_repeat and len(set(models[:gpu_count])) > 1:
            return GpuPattern(gpu_count=gpu_count, evidence="names and sizes")
        if _repeats_in_cycle(memory_used, gpu_count):
            return GpuPattern(gpu_count=gpu_count, evidence="memory")
    return GpuPattern()


def _repeats_in_cycle(values: Sequence[float | None], length: int) -> bool:
    """Return whether most values are far closer to the value `length` places before than to their neighbours."""
    numbers = [value or 0 for value in values]
    cycles = [numbers[start : start + length] for start in range(0, len(numbers) - length + 1, length)]
    repeats = []
    for earlier, later in pairwise(cycles):
        largest_change = max(abs(old - new) for old, new in zip(earlier, later))
        repeats.append(MEMORY_CONTRAST * largest_change < max(later) - min(later))
    return sum(repeats) > len(repeats) / 2


class GpuNumbering:
    """Gives each row its GPU's index, during one pass over a log."""

    def __init__(self, pattern: GpuPattern) -> None:
        self._pattern = pattern
        self._indices_by_id: dict[object, int] = {}
        self._index, self._time_s = -1, 0.0  # of the previous row

    def indices(self, block: Block) -> Sequence[int]:
        """Return the GPU index of each row in the block."""
        identity = self._pattern.identity
        if identity in block:
            if identity == "index":
                return block["index"]
            known = self._indices_by_id  # UUIDs and bus ids are numbered in the order in which they first appear
            return [known.setdefault(gpu_id, len(known)) for gpu_id in block[identity]]
        if self._pattern.gpu_count == 1:
            return [0] * len(block["line"])
        return [self._next_index(time_s) for time_s in block.get("time_s") or block["line"]]

    def _next_index(self, time_s: float) -> int:
        """Count on to the next GPU. After a gap between samples, go back to GPU 0, in case a row was lost."""
        gap_s = self._pattern.sample_gap_s
        begins_sample = gap_s and abs(time_s - self._time_s) > gap_s
        self._index = 0 if begins_sample else (self._index + 1) % self._pattern.gpu_count
        self._time_s = time_s
        return self._index
