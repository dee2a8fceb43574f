"""What the probe knows of a job's memory: its out-of-memory errors, and how much of the peak grows with the batch."""

from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.steps import StepLog
from gputop.estimate.ranges import Estimate
from gputop.samples import ProbeFacts
from gputop.units import count, size

RULE = "memory-pressure"
MANY_RETRIES = 3  # of recent allocations; one or two come with any change of shape
LIKELY_SLACK, MOST_SLACK = 1.05, 1.15  # reserved over allocated memory, once the allocator has had to free its cache


class MemoryBreakdown(NamedTuple):
    """The parts of one process's peak memory."""

    context_bytes: float  # held outside PyTorch's allocator
    state_bytes: float  # the weights, and the optimizer's state
    gradient_bytes: float
    peak_bytes: float  # allocated by PyTorch
    keeps_gradients: bool  # through the forward pass, as when accumulating

    @property
    def batch_bytes(self) -> float:
        """An upper bound on the part of the peak memory that grows with the batch size.

        It is the peak less the weights and the optimizer's state. Gradients are subtracted only if they are kept
        through the forward pass. Otherwise they appear as activations are freed, and may not be in the peak at all.
        """
        kept_gradient_bytes = self.gradient_bytes if self.keeps_gradients else 0
        return max(self.peak_bytes - self.state_bytes - kept_gradient_bytes, 0)

    def at_batch_factor(self, factor: float) -> Estimate:
        """Return the bytes that the GPU would hold at that multiple of the batch. `high` is a safe bound."""

        def total_bytes(growing_bytes: float, reserved_per_allocated: float) -> float:
            return self.context_bytes + (self.peak_bytes + (factor - 1) * growing_bytes) * reserved_per_allocated

        # The least grows with the batch if the peak also holds the gradients, and the optimizer's copy of them.
        least_growing_bytes = max(self.peak_bytes - self.state_bytes - 2 * self.gradient_bytes, 0)
        return Estimate(
            value=total_bytes((least_growing_bytes + self.batch_bytes) / 2, LIKELY_SLACK),
            low=total_bytes(least_growing_bytes, 1),
            high=total_bytes(self.batch_bytes, MOST_SLACK),
        )


def memory_breakdown(observation: Observation) -> MemoryBreakdown | None:
    """Return the parts of the job's peak memory, or None if gputop's probe in the job cannot tell them apart."""
    job, probe = observation.job, observation.probe
    if job is None or job.steps is None or probe is None or observation.step is None:
        return None
    peak_bytes = job.steps.most("allocated_peak_bytes")
    if not peak_bytes or not probe.parameter_bytes or not probe.batch_size:
        return None
    state_bytes = probe.parameter_bytes + (probe.optimizer_bytes or 0)
    # If the process ran other models before, the peak may be theirs. If the weights and the optimizer's state exceed
    # the peak, they must be sharded or offloaded to the host.
    if probe.earlier_models or state_bytes > peak_bytes:
        return None
    context_bytes = _context_bytes(job.memory_peak_bytes, job.steps.most("reserved_peak_bytes") or peak_bytes)
    accumulates = (probe.accumulation_steps or 1) > 1
    return MemoryBreakdown(context_bytes, state_bytes, probe.gradient_bytes or 0, peak_bytes, accumulates)


def _context_bytes(process_peak_bytes: float, reserved_bytes: float) -> float:
    """Return what a process holds outside PyTorch's allocator: its CUDA context, and NCCL's buffers."""
    from gputop.estimate.speed.memory import CONTEXT_SPREAD_BYTES, LEAST_CONTEXT_BYTES

    outside_bytes = process_peak_bytes - reserved_bytes
    if outside_bytes < LEAST_CONTEXT_BYTES:  # too little to be true, so assume a large context
        return LEAST_CONTEXT_BYTES + CONTEXT_SPREAD_BYTES
    return outside_bytes


def allocator_trouble(observation: Observation) -> Advice | None:
    """Return advice if gputop's probe in the job saw out-of-memory errors, or many retries by the allocator."""
    steps = observation.job.steps if observation.job else None
    if steps is None or observation.probe is None:
        return None
    if steps.died_of_memory or steps.recent_rise("out_of_memory_errors"):
        return _out_of_memory(observation, steps, observation.probe)
    retries = steps.recent_rise("allocator_retries")
    if retries < MANY_RETRIES:
        return None
    return Advice(
        RULE,
        "warning",
        "Memory is nearly exhausted: the allocator keeps having to empty its cache",
        (f"{count(retries, 'recent allocation')} had to be retried, and each stalls the GPU", *_peak_evidence(steps)),
        "Let the allocator grow its segments, or make the batch a little smaller.",
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
        confidence="high",
        grade="probe",
    )


def _out_of_memory(observation: Observation, steps: StepLog, probe: ProbeFacts) -> Advice:
    """Return the advice to halve the batch, after PyTorch has raised an out-of-memory error."""
    errors = steps.total("out_of_memory_errors") or 0
    half_batch = (probe.batch_size or observation.settings.value("batch_size") or 0) // 2
    suggest = {"out_of_memory_errors": errors}
    if half_batch:
        suggest["batch_size"] = half_batch
    raised = f"torch raised {count(errors, 'such error')}, after {count(steps.most('steps') or 0, 'step')}"
    return Advice(
        RULE,
        "critical" if steps.died_of_memory else "warning",
        f"The job ran out of memory {errors} times" if errors > 1 else "The job ran out of memory",
        (raised, *_peak_evidence(steps)),
        "Halve the batch and accumulate twice as many steps. `gputop tune` finds the largest that fits.",
        observation.settings.paste({"batch_size": half_batch}) if half_batch else None,
        confidence="high",
        grade="probe",
        suggest=suggest,
    )


def _peak_evidence(steps: StepLog) -> tuple[str, ...]:
    """Return a line with the peaks of allocated and reserved memory, or no line if neither is known."""
    peaks = {name: steps.most(f"{name}_peak_bytes") for name in ("allocated", "reserved")}
    parts = [f"{name} peaked at {size(peak_bytes)}" for name, peak_bytes in peaks.items() if peak_bytes]
    return (f"memory {', '.join(parts)}",) if parts else ()
