"""How a job's memory would grow with its batch, for the batch-size rule."""

from typing import NamedTuple

from gputop.advisor.observation import Observation
from gputop.advisor.rules.allocator import memory_breakdown
from gputop.commandline import without_batch
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import memory_at_batch
from gputop.units import GIB, gib, size

USABLE_SHARE = 0.9  # the rest of the memory is left for fragmentation and longer batches
MAX_SEARCHED_FACTOR = 64
FACTOR_TOLERANCE = 0.01


class EarlierRun(NamedTuple):
    """A run of the same command at another batch size."""

    batch: int
    peak_bytes: float


class BatchMemory:
    """Predicts a job's memory at a larger batch: from the probe, or else from its peak and any earlier run."""

    def __init__(self, observation: Observation) -> None:
        self._observation = observation
        self.breakdown = memory_breakdown(observation)
        self._earlier_run = _earlier_run(observation)
        self._others_bytes = max(map(observation.held_by_others_bytes, observation.tracks))

    def at_factor(self, factor: float) -> Estimate | None:
        """Return the bytes that the job would need at that multiple of its batch. `high` is a safe bound."""
        if self.breakdown:
            return self.breakdown.at_batch_factor(factor)
        return memory_at_batch(self._observation.workload, factor, earlier=self._earlier_run)

    def largest_factor(self, available_bytes: float) -> float:
        """Return the largest multiple of the batch that safely fits, found by bisection."""
        fits, too_large = 1.0, float(MAX_SEARCHED_FACTOR)
        while too_large - fits > FACTOR_TOLERANCE:
            factor = (fits + too_large) / 2
            needed_bytes = self.at_factor(factor)
            if needed_bytes and needed_bytes.high <= USABLE_SHARE * available_bytes:
                fits = factor
            else:
                too_large = factor
        return fits

    @property
    def is_explained(self) -> bool:
        """Whether more than the peak is known about what fills the memory.

        That is a breakdown measured inside the job, an earlier run at another batch size, or a large use by other jobs.
        """
        return bool(self.breakdown or self._earlier_run) or self._others_bytes >= GIB

    @property
    def evidence(self) -> list[str]:
        """The lines of evidence on memory: its peak and, if known, its fixed part and what other jobs hold.

        The fixed part is what does not grow with the batch size.
        """
        observation, breakdown = self._observation, self.breakdown
        peak, usable = gib(observation.memory_peak_bytes), gib(observation.available_bytes)
        lines = [f"memory peaked at {peak} of the {usable} GiB usable, in {observation.length(observation.watched_s)}"]
        if breakdown and observation.batch:
            fixed = size(breakdown.context_bytes + breakdown.peak_bytes - breakdown.batch_bytes)
            per_sample = size(breakdown.batch_bytes / observation.batch)
            lines.append(f"by the probe, {fixed} is fixed, and each sample takes at most {per_sample}")
        elif self._earlier_run:
            batch, peak_bytes = self._earlier_run
            lines.append(f"at batch {batch} it peaked at {gib(peak_bytes)} GiB, which shows how much of it is fixed")
        if self._others_bytes >= GIB:
            processes = [job.root for job in observation.neighbours[:3]]
            names = ", ".join(str(process.known_pid or process.label) for process in processes)
            prefix = "pid " if processes[0].known_pid else ""
            lines.append(f"other processes hold {gib(self._others_bytes)} GiB more ({prefix}{names})")
        return lines


def _earlier_run(observation: Observation) -> EarlierRun | None:
    """Return the session's latest run of the same commands at another batch size, on the same model of GPU."""
    gpu_names = {track.index: track.gpu.device.name for track in observation.surroundings.tracks}
    commands = set(map(without_batch, observation.job.commands if observation.job else ()))
    for job in reversed(observation.surroundings.ended_jobs):
        # A job that never settled to a stable load may not have reached its peak memory. Of its commands only one is
        # compared here, which is cheaper than comparing all of them.
        if not job.settled or job.from_commands(without_batch) not in commands:
            continue
        batch = job.settings.value("batch_size")
        if batch is None or batch == observation.batch:
            continue
        is_same_model = {gpu_names.get(index) for index in job.gpus} == {observation.tracks[0].gpu.device.name}
        if is_same_model and set(map(without_batch, job.commands)) == commands:
            return EarlierRun(batch, job.memory_peak_bytes) if job.memory_peak_bytes else None
    return None
