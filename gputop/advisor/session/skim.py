"""Skimming: advise on a recording that is too long to run the rules for every 5 s of it.

Every reading still counts for the totals. The rules run at a routine gap, and sooner when a quick check of the GPUs
shows trouble or a change, as long as a budget of extra runs lasts.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gputop.advisor.session.activity import IDLE_PCT
from gputop.advisor.session.growth import MIN_GROWTH_BYTES
from gputop.advisor.session.history import Mean
from gputop.advisor.session.phases import STABLE
from gputop.advisor.session.track import GpuTrack
from gputop.samples import Sample

GAPS = (30, 60, 120, 240, 480)  # in samples. The longest is within the ten minutes that phases look back
RULE_RUN_BUDGET = 4000  # runs of the rules on one GPU that fit in about six seconds. Half of them are routine
CHECK_EVERY_SAMPLES = 30  # samples between quick checks: about what a log needs for a new phase to count
EXTRA_RUNS_EARNED = 0.5  # for each routine run
MAX_EXTRA_RUNS, RUNS_RESERVED_FOR_TROUBLE = 120, 60
LEVEL_CHANGE_PCT = 15


def gap_for(sample_count: float, gpu_count: int, usual_rule_runs: float) -> int | None:
    """Return how many samples of a long recording to leave between routine runs of the rules, to read it quickly.

    It is the smallest of `GAPS` at which those runs, counted once per GPU, take at most half of the budget. Return None
    if `usual_rule_runs`, the number of runs with none skipped, is affordable.
    """
    if usual_rule_runs * gpu_count <= 2 * RULE_RUN_BUDGET:
        return None
    return next((gap for gap in GAPS if 2 * gpu_count * sample_count / gap <= RULE_RUN_BUDGET), GAPS[-1])


class _GpuAtLastRun(NamedTuple):
    """A GPU's figures when the rules last ran."""

    time_s: float
    memory_peak_bytes: int
    level_pct: float | None  # mean utilization since the run before that
    util_pct: Mean


class Skim:
    """Decides when the rules run on a recording that is too long to run them as often as usual."""

    def __init__(self, gap: int) -> None:
        self.gap = gap  # samples between routine runs of the rules
        self._extra_runs: float = MAX_EXTRA_RUNS  # the budget for runs between the routine ones
        self._samples_at_last_run = 0
        self._at_last_run: dict[int, _GpuAtLastRun] = {}
        self._util_at_last_check: dict[int, Mean] = {}
        self._idle_bytes: dict[int, int] = {}  # by index: the memory held on each GPU that is being reported as idle

    def watch_idle_spells(self, tracks: Iterable[GpuTrack]) -> None:
        """Remember those of these GPUs that are idle now, for `ends_idle_spell`."""
        idle = (track for track in tracks if track.activity.idle_since_s is not None)
        self._idle_bytes = {track.index: track.last_reading.memory_used_bytes or 0 for track in idle}

    def ends_idle_spell(self, sample: Sample) -> bool:
        """Return whether, in this sample, a GPU that was remembered as idle works or has other memory in use."""
        return bool(self._idle_bytes) and next(self._gpus_no_longer_idle(sample), None) is not None

    def forget_ended_spells(self, sample: Sample) -> None:
        """Stop remembering as idle the GPUs whose spell this sample ends."""
        for index in self._gpus_no_longer_idle(sample):
            del self._idle_bytes[index]

    def _gpus_no_longer_idle(self, sample: Sample) -> Iterator[int]:
        for gpu in sample.gpus:
            if gpu.reading and (held_bytes := self._idle_bytes.get(gpu.device.index)):
                change_bytes = abs((gpu.reading.memory_used_bytes or 0) - held_bytes)
                if (gpu.reading.mean_util_pct or 0) > IDLE_PCT or change_bytes >= MIN_GROWTH_BYTES:
                    yield gpu.device.index

    def should_run(self, samples: int, tracks: Sequence[GpuTrack], undecided: bool) -> bool:
        """Return whether to run the rules now. Call it every `CHECK_EVERY_SAMPLES`, with the samples so far.

        They always run once `gap` samples have passed. An earlier run is paid from a budget that slowly refills. A GPU
        in trouble may use all of it, but a mere change of load, or a finding that is about to begin or end
        (`undecided`), must leave a reserve.
        """
        self._extra_runs = min(self._extra_runs + EXTRA_RUNS_EARNED * CHECK_EVERY_SAMPLES / self.gap, MAX_EXTRA_RUNS)
        has_changed = any(map(self._has_changed, tracks))
        for track in tracks:
            self._util_at_last_check[track.index] = Mean(track.util_pct.total, track.util_pct.count)
        if samples - self._samples_at_last_run < self.gap:
            is_worth_a_run = (undecided or has_changed) and self._extra_runs >= RUNS_RESERVED_FOR_TROUBLE + 1
            if self._extra_runs < 1 or not (is_worth_a_run or any(map(self._in_trouble, tracks))):
                return False
            self._extra_runs -= 1
        self._samples_at_last_run = samples
        self._at_last_run = {track.index: self._figures_now(track) for track in tracks}
        return True

    def _figures_now(self, track: GpuTrack) -> _GpuAtLastRun:
        """Return the GPU's present figures, for later checks to compare with."""
        last = self._at_last_run.get(track.index)
        level_pct = track.util_pct.since(last.util_pct if last else Mean())
        util_pct = self._util_at_last_check[track.index]
        return _GpuAtLastRun(track.read_at_s, track.memory_peak_bytes or 0, level_pct, util_pct)

    def _in_trouble(self, track: GpuTrack) -> bool:
        """Return whether the GPU is new, or has shown memory growth, throttling or a stall since the last run."""
        last = self._at_last_run.get(track.index)
        return (
            last is None
            or track.growth is not None
            or (track.memory_peak_bytes or 0) >= last.memory_peak_bytes + MIN_GROWTH_BYTES
            or track.hardware.throttled_at_s > last.time_s
            or track.activity.state == "waiting"
        )

    def _has_changed(self, track: GpuTrack) -> bool:
        """Return whether the GPU's load is unstable, or has changed since the rules last ran.

        A change is a new job, a pause such as a checkpoint, or a clearly different mean utilization.
        """
        last = self._at_last_run.get(track.index)
        if last is None or track.since_s > last.time_s or track.phase.name not in (*STABLE, "idle"):
            return True
        if track.activity.pauses and track.activity.pauses[-1].end_s > last.time_s:
            return True
        now_pct = track.util_pct.since(self._util_at_last_check.get(track.index, Mean()))
        return now_pct is not None and last.level_pct is not None and abs(now_pct - last.level_pct) > LEVEL_CHANGE_PCT
