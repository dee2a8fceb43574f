"""How a job's memory would grow with its batch, and with changes of its other settings."""

from typing import NamedTuple

from gputop.advisor.observation import Observation
from gputop.advisor.rules.allocator import memory_breakdown
from gputop.advisor.rules.setting_changes import CHECKPOINTING, QUANTIZATION, recipe_change
from gputop.advisor.training_model import rounded_up
from gputop.commandline import without_batch
from gputop.estimate.memory.running_job import memory_after
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import memory_at_batch
from gputop.units import GIB, gib, size

USABLE_SHARE = 0.9  # the rest of the memory is left for fragmentation and longer batches
MAX_SEARCHED_FACTOR = 64
FACTOR_TOLERANCE = 0.01
# Assumed factors on all the memory of a job whose model is unknown. Checkpointing keeps one tensor of each layer in
# place of about 17, and the activations of one whole layer besides. 16-bit weights are four times the size of 4-bit
# ones, and fp32 weights eight times.
UNKNOWN_MODEL_FACTORS = {CHECKPOINTING: Estimate(2.5, 1.2, 10), QUANTIZATION: Estimate(2.5, 1.2, 8)}


class EarlierRun(NamedTuple):
    """A run of the same command at another batch size."""

    batch: int
    peak_bytes: float


class BatchMemory:
    """Predicts a job's memory at a larger batch: from the probe, its model, or its peak and any earlier run."""

    def __init__(self, observation: Observation, changes: frozenset[str] = frozenset()) -> None:
        """`changes` names the settings, such as checkpointing, that are also given their faster values."""
        self._observation, self.changes = observation, changes
        self._change, self._peak_bytes = (
            recipe_change(observation, changes),
            rounded_up(observation.memory_peak_bytes or 0),
        )
        model = observation.training_model
        self._candidates = model.candidates(self._peak_bytes) if model else ()
        self.breakdown = memory_breakdown(observation)
        self._earlier_run = _earlier_run(observation)
        self._others_bytes = max(map(observation.held_by_others_bytes, observation.tracks))

    def at_factor(self, factor: float) -> Estimate | None:
        """Return the bytes that the job would need at that multiple of its batch. `high` is a safe bound."""
        if self._candidates and self.changes:
            return self._from_model(factor)
        estimate = self._with_present_settings(factor)
        for name in self.changes & UNKNOWN_MODEL_FACTORS.keys():
            estimate = estimate and estimate.times(UNKNOWN_MODEL_FACTORS[name])
        return estimate

    def _with_present_settings(self, factor: float) -> Estimate | None:
        """Return the bytes at that multiple of the batch. What was measured of the job counts before its model."""
        if self.breakdown:
            return self.breakdown.at_batch_factor(factor)
        estimate = memory_at_batch(self._observation.workload, factor, earlier=self._earlier_run)
        if estimate and self._candidates and not self._earlier_run:
            return min(estimate, self._from_model(factor), key=lambda bounded: bounded.high)
        return estimate

    def _from_model(self, factor: float) -> Estimate:
        """Return the bytes that the model needs with the changed settings, at that multiple of the batch."""
        return memory_after(self._candidates, self._peak_bytes, self._change._replace(batch_factor=factor))

    @property
    def knows_model(self) -> bool:
        """Whether the job's model and settings are known, and agree with the memory that it is seen to use."""
        return bool(self._candidates)

    def fits(self, factor: float = 1) -> bool:
        """Return whether that multiple of the batch safely fits."""
        needed_bytes = self.at_factor(factor)
        return needed_bytes is not None and needed_bytes.high <= USABLE_SHARE * (self._observation.available_bytes or 0)

    def largest_factor(self) -> float:
        """Return the largest multiple of the batch that safely fits, found by bisection."""
        fits, too_large = 1.0, float(MAX_SEARCHED_FACTOR)
        while too_large - fits > FACTOR_TOLERANCE:
            factor = (fits + too_large) / 2
            if self.fits(factor):
                fits = factor
            else:
                too_large = factor
        return fits

    @property
    def is_explained(self) -> bool:
        """Whether more than the peak is known about what fills the memory.

        That is a breakdown measured inside the job, its model, a run at another batch size, or a large use by others.
        """
        return bool(self.breakdown or self._candidates or self._earlier_run) or self._others_bytes >= GIB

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
