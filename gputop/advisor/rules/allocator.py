"""What the probe knows of a job's memory: its errors, what is fixed, and what each sample takes."""

from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.commandline import batch_option
from gputop.estimate.ranges import Estimate
from gputop.units import count, size

RULE = "memory-pressure"
RETRIES = 3  # lately; one or two come with any change of shape
SLACK, MOST_SLACK = 1.05, 1.15  # reserved over allocated, once the allocator has had to free its cache


class Split(NamedTuple):
    """Of one process's peak, in bytes."""

    context: float
    state: float  # weights, and the optimizer's
    gradients: float
    peak: float
    keeps_gradients: bool  # through the forward pass, as when accumulating

    @property
    def per_batch(self) -> float:
        """At most. Gradients grow as activations are freed, so they may or may not be part of the peak."""
        return max(self.peak - self.state - self.gradients * self.keeps_gradients, 0)

    def at(self, factor: float) -> Estimate:
        """What the GPU would hold at that multiple of the batch; `high` is a safe bound."""
        least = max(self.peak - self.state - 2 * self.gradients, 0)  # the optimizer's step takes a copy of that size
        growing = ((least + self.per_batch) / 2, SLACK), (least, 1), (self.per_batch, MOST_SLACK)
        return Estimate(*(self.context + (self.peak + (factor - 1) * part) * slack for part, slack in growing))


def memory_split(seen: Observation) -> Split | None:
    from gputop.estimate.speed.memory import CONTEXT_SPREAD_BYTES, LEAST_CONTEXT_BYTES

    facts, log = seen.probe, seen.job and seen.job.steps
    if not (seen.job and log and facts and facts.parameter_bytes and facts.batch_size and seen.step):
        return None
    peak = log.most("allocated_peak_bytes")
    if not peak or facts.earlier_models:  # the peak is the process's, and may be an earlier model's
        return None
    outside = seen.job.memory_peak_bytes - (log.most("reserved_peak_bytes") or peak)  # the context, and NCCL's buffers
    context = outside if outside >= LEAST_CONTEXT_BYTES else LEAST_CONTEXT_BYTES + CONTEXT_SPREAD_BYTES
    state = facts.parameter_bytes + (facts.optimizer_bytes or 0)
    if state > peak:  # some of it is sharded, or on the host
        return None
    return Split(context, state, facts.gradient_bytes or 0, peak, (facts.accumulation_steps or 1) > 1)


def allocator_trouble(seen: Observation) -> Advice | None:
    log, facts = seen.job and seen.job.steps, seen.probe
    if not log or facts is None:
        return None
    errors, retries = log.total("out_of_memory_errors") or 0, log.recent_rise("allocator_retries")
    peaks = [
        f"{name} peaked at {size(peak)}"
        for name in ("allocated", "reserved")
        if (peak := log.most(f"{name}_peak_bytes"))
    ]
    evidence = (f"memory {', '.join(peaks)}",) * bool(peaks)
    if log.died_of_memory or log.recent_rise("out_of_memory_errors"):
        option = seen.from_commands(batch_option)
        batch = (facts.batch_size or (option[1] if option else 0)) // 2
        return Advice(
            RULE,
            "critical" if log.died_of_memory else "warning",
            "The job ran out of memory" + f" {errors} times" * (errors > 1),
            (f"torch raised {count(errors, 'such error')}, after {count(log.most('steps') or 0, 'step')}", *evidence),
            "Halve the batch and accumulate twice as many steps. `gputop tune` finds the largest that fits.",
            f"{option[0]}{batch}" if option and batch else None,
            confidence="high",
            grade="probe",
            suggest={"out_of_memory_errors": errors} | ({"batch_size": batch} if batch else {}),
        )
    if retries >= RETRIES:
        return Advice(
            RULE,
            "warning",
            "Memory is nearly exhausted: the allocator keeps having to empty its cache",
            (f"{count(retries, 'allocation')} failed at first lately, and each stalls the GPU", *evidence),
            "Let the allocator grow its segments, or make the batch a little smaller.",
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
            confidence="high",
            grade="probe",
        )
    return None
