"""Work out which GPU each row belongs to, even in a log that has no index column."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from gputop.collectors.logs.records import Block

MAX_UNNAMED_GPUS = 16
MIN_GAP_RATIO = 4  # the gap between two samples is at least this many times any gap between the rows of one
MIN_MEMORY_RATIO = 4  # GPUs differ in memory by at least this many times what one GPU changes from sample to sample
REGULAR_SHARE = 0.9  # of the samples must have the same number of rows
GPU_ID_FIELDS = ("index", "uuid", "bus_id")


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
    """Work out from a log's first rows which GPU each row belongs to.

    A column such as the index or UUID says so directly. Otherwise the number of GPUs is guessed from the timestamps,
    from the number of rows under each header, or from values that repeat in a cycle. `starts` are the positions of the
    rows that follow a header or a date line.
    """
    for field in GPU_ID_FIELDS:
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
    """Count the GPUs from the rows' times: nvidia-smi reads all its GPUs within milliseconds, and then sleeps.

    With N GPUs, every Nth gap between rows is therefore long. Return the first N that fits, or else one GPU.
    """
    gaps_s = [later - earlier for earlier, later in pairwise(times_s)]
    ascending = sorted(gaps_s)
    for gpu_count in range(2, min(MAX_UNNAMED_GPUS, len(gaps_s) // 2) + 1):
        short_gap_count = len(gaps_s) - len(gaps_s) // gpu_count  # with this many GPUs, all other gaps would be sleeps
        within_sample_s = statistics.median(ascending[:short_gap_count])
        between_samples_s = statistics.median(ascending[short_gap_count:])
        sample_gap_s = max(between_samples_s / MIN_GAP_RATIO, 2 * within_sample_s)
        gaps_differ_clearly = between_samples_s > MIN_GAP_RATIO * within_sample_s >= 0
        if not (gaps_differ_clearly and _sleeps_regularly(gaps_s, sample_gap_s, gpu_count)):
            continue
        # Rows that share a timestamp in whole seconds or minutes may be of one GPU that is read more often than that.
        if within_sample_s == 0 and between_samples_s in (1, 60):
            return GpuPattern(rows_per_second=gpu_count if between_samples_s == 1 else 1)
        # With whole seconds, a new second in the middle of a sample looks like a sleep, so rows are only counted.
        if not any(time_s % 1 for time_s in times_s):
            return GpuPattern(gpu_count=gpu_count, evidence="timestamps")
        return GpuPattern(gpu_count=gpu_count, sample_gap_s=sample_gap_s, evidence="timestamps")
    return GpuPattern()


def _sleeps_regularly(gaps_s: Sequence[float], sleep_s: float, rows: int) -> bool:
    """Return whether the gaps longer than `sleep_s` nearly always come `rows` rows apart."""
    sleeps = [position for position, gap_s in enumerate(gaps_s) if gap_s > sleep_s]
    regular = sum(later - earlier == rows for earlier, later in pairwise(sleeps))
    return len(sleeps) >= 2 and regular >= REGULAR_SHARE * (len(sleeps) - 1)


def _pattern_in_values(block: Block) -> GpuPattern:
    """Count the GPUs of a log without an index, from names or memory figures that repeat every few rows.

    In a log of one GPU, these would hardly change from row to row.
    """
    row_count = len(block["line"])
    models = list(zip(*(block[field] for field in ("name", "memory_total_bytes") if field in block)))
    # If most rows have a timestamp of their own, the timestamps would have shown several GPUs. A cycle in the memory
    # is then one GPU's own, and is ignored.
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
        repeats.append(MIN_MEMORY_RATIO * largest_change < max(later) - min(later))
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
        """Return the GPU index of the next row, by counting rows in a cycle.

        A long gap in time begins a new sample, so the count restarts at GPU 0 in case a row was lost.
        """
        gap_s = self._pattern.sample_gap_s
        begins_sample = gap_s and abs(time_s - self._time_s) > gap_s
        self._index = 0 if begins_sample else (self._index + 1) % self._pattern.gpu_count
        self._time_s = time_s
        return self._index
