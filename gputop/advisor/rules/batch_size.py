"""Low but even utilization, with memory to spare: the GPU is given too little work at a time."""

from collections.abc import Mapping
from math import ceil, floor, log2
from typing import NamedTuple

from gputop.advisor.advice import Advice, Grade
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.rules.batch_memory import BatchMemory
from gputop.advisor.rules.obstacle import not_python
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import batch_speedup
from gputop.units import percent

RULE = "batch-size"
MIN_FACTOR = 1.5  # a smaller rise in the batch is not worth advising
MAX_FACTOR = 4  # the published runs behind the estimate go no further
NEARLY_SATURATED_PCT = 80  # above this utilization, what there is to gain is within the error of the estimate
WORTHWHILE_GAIN = 1.15
LAUNCH_BOUND_CPU_PCT = 75  # of a core: a main process this busy cannot launch kernels faster
BATCH_STEP = 8  # tensor cores work on multiples of it


class LargerBatch(NamedTuple):
    """A proposed rise in the batch size. The sizes are None if the present batch is unknown."""

    factor: float
    size: int | None
    largest_factor: float  # that fits in memory
    largest_size: int | None
    accumulation_steps: int  # at present
    replaces_accumulation: bool  # the factor divides those steps, so the global batch can stay as it is
    speedup: Estimate

    @property
    def largest_text(self) -> str:
        """The largest batch that fits, as a size or else as a multiple of the present one."""
        if self.largest_size:
            return str(self.largest_size)
        return f"{floor(self.largest_factor) if self.largest_factor >= 2 else MIN_FACTOR:g}× the batch"


def batch_size(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Advise a larger batch if one fits and would be clearly faster. Otherwise say why not."""
    if not observation.tracks:
        title = f"The batch is {observation.batch}; `gputop tune` measures whether another is faster"
        return Advice(RULE, "info", title, grade="probe") if observation.batch else None
    if observation.is_not_python:
        return not_python(RULE)
    if not observation.memory_peak_bytes or not observation.available_bytes:
        return _memory_unknown(observation)

    util_pct, memory = _working_util_pct(observation), BatchMemory(observation)
    largest_factor = memory.largest_factor(observation.available_bytes)
    if largest_factor < MIN_FACTOR:
        return _no_room(observation, memory, util_pct)
    larger = _choose_batch(observation, util_pct, largest_factor)
    evidence = (observation.load_summary, *memory.evidence)
    is_unchanged = larger.size is not None and larger.size == observation.batch
    if util_pct >= NEARLY_SATURATED_PCT or larger.speedup.value < WORTHWHILE_GAIN or is_unchanged:
        title = f"Up to {larger.largest_text} fits, but the GPU is {_describe_load(util_pct)}: little to gain"
        return Advice(RULE, "info", title, evidence, effect={"speedup": larger.speedup})
    if observation.workload.kind == "llm-decode":
        title = "If this is LLM decoding, as the counters suggest, serve more requests at once"
        return Advice(RULE, "info", title, evidence, grade="counters")
    return _raise_the_batch(observation, memory, larger)


def _working_util_pct(observation: Observation) -> float:
    """Return the mean utilization without the idle gaps between steps, which a larger batch does not shorten."""
    util_pct = max(observation.util_pct or 0, 1)
    if observation.gaps and not observation.working[0].activity.pauses:  # the mean already omits long pauses
        return min(util_pct / (1 - observation.gaps.share), 100)
    return util_pct


def _describe_load(util_pct: float) -> str:
    if util_pct >= SATURATED_PCT:
        return "saturated"
    return "nearly saturated" if util_pct >= NEARLY_SATURATED_PCT else "kept busy"


def _memory_unknown(observation: Observation) -> Advice:
    """Return the remark for readings that lack the memory in use or the GPU's size."""
    if (observation.util_pct or 0) < NEARLY_SATURATED_PCT:
        title = "A larger batch may be faster, but the room in memory is unknown"
    else:
        title = "The room in memory is unknown"
    if observation.memory_peak_bytes:
        action = "Name the GPU with --gpu ID to give its size."
    else:
        action = "Log memory.used and memory.total."
    return Advice(RULE, "info", title, (observation.load_summary,), action)


def _no_room(observation: Observation, memory: BatchMemory, util_pct: float) -> Advice:
    """Return the remark for a job that nearly fills the memory, with a hint if it may only have reserved it."""
    evidence = (observation.load_summary, *memory.evidence)
    if util_pct >= NEARLY_SATURATED_PCT or memory.is_explained:
        return Advice(RULE, "info", "No room for a much larger batch", evidence)
    return Advice(
        RULE,
        "info",
        "No room for a much larger batch, unless the memory is only reserved",
        evidence,
        "TensorFlow and JAX take most of it at the start. To see what they need, run them with:",
        "TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false",
    )


def _choose_batch(observation: Observation, util_pct: float, largest_factor: float) -> LargerBatch:
    """Choose by what factor to raise the batch, given `largest_factor`, the most that fits in memory.

    The ideal is the power of two that would bring `util_pct` to 100%, limited to what fits. If the job accumulates
    gradients, the nearest divisor of its accumulation steps is taken instead, so that the global batch can stay.
    """
    filling_factor = 2 ** max(ceil(log2(100 / util_pct)), 1)
    fitting_factor = 2 ** floor(log2(largest_factor)) if largest_factor >= 2 else MIN_FACTOR
    ideal_factor = min(filling_factor, fitting_factor, MAX_FACTOR)
    steps = _accumulation_steps(observation)
    divisors = [divisor for divisor in range(2, MAX_FACTOR + 1) if steps % divisor == 0 and divisor <= largest_factor]
    factor = min(divisors, key=lambda divisor: abs(divisor - ideal_factor), default=ideal_factor)
    batch = observation.batch
    return LargerBatch(
        factor=factor,
        size=floor(batch * factor) if batch else None,
        largest_factor=largest_factor,
        largest_size=_round_down(batch * largest_factor) if batch else None,
        accumulation_steps=steps,
        replaces_accumulation=bool(divisors),
        speedup=batch_speedup(observation.card, observation.workload._replace(util_pct=util_pct), factor),
    )


def _accumulation_steps(observation: Observation) -> int:
    """Return the job's steps of gradient accumulation: as measured inside it, or from its command line, or 1."""
    if observation.probe and observation.probe.accumulation_steps:
        return observation.probe.accumulation_steps
    return observation.settings.value("accumulation_steps") or 1


def _round_down(batch: float) -> int:
    """Round a batch size down: to a multiple of `BATCH_STEP`, unless it is so small that this would lose much."""
    return floor(batch / BATCH_STEP) * BATCH_STEP if batch >= 4 * BATCH_STEP else floor(batch)


def _raise_the_batch(observation: Observation, memory: BatchMemory, larger: LargerBatch) -> Advice:
    """Return the suggestion to use the `larger` batch."""
    evidence = [observation.load_summary, *memory.evidence]
    host_use = observation.job.host_use if observation.job else None
    is_launch_bound = False
    if host_use and host_use.main_cpu_pct >= LAUNCH_BOUND_CPU_PCT:
        is_launch_bound = True
        cpu = percent(host_use.main_cpu_pct)
        evidence.append(f"the main process takes {cpu} of a core: it cannot launch work faster")
    evidence.append(f"up to {larger.largest_text} fits, unless longer inputs or an evaluation are still to come")

    action, fewer_steps = _side_effect(observation, larger)
    suggest = {
        "batch_factor": larger.factor,
        "batch_size": larger.size,
        "largest_batch_size": larger.largest_size,
        "accumulation_steps": fewer_steps,
    }
    effect = {"speedup": larger.speedup}
    if memory_bytes := memory.at_factor(larger.factor):
        effect["memory_bytes"] = Estimate(*map(round, memory_bytes))
    if larger.size:
        title = f"Raise the batch from {observation.batch} to {larger.size}"
    else:
        title = f"Make the batch {larger.factor:g}× as large"
    grade = _grade(observation, memory)
    return Advice(
        RULE,
        "suggestion",
        title,
        tuple(evidence),
        action,
        _new_flags(observation, larger, fewer_steps),
        confidence="medium" if is_launch_bound or grade != "nvml" else "low",
        grade=grade,
        suggest={name: value for name, value in suggest.items() if value},
        effect=effect,
    )


def _grade(observation: Observation, memory: BatchMemory) -> Grade:
    """Return the best source of the advice's evidence: gputop's probe in the job, profiling counters, or NVML."""
    if memory.breakdown:
        return "probe"
    return "counters" if observation.has_counters else "nvml"


def _side_effect(observation: Observation, larger: LargerBatch) -> tuple[str, int | None]:
    """Return a sentence on what else the larger batch changes, and the new accumulation steps if those change."""
    if observation.workload.kind == "infer":
        return "Each batch then takes longer, which matters only if someone waits for single results.", None
    if larger.replaces_accumulation:
        fewer_steps = larger.accumulation_steps // int(larger.factor)
        cut = f"Cut gradient accumulation from {larger.accumulation_steps} to {fewer_steps} with it"
        return f"{cut}: the global batch stays, as does convergence.", fewer_steps
    reason = "a larger batch changes convergence, unless you cut gradient accumulation to match"
    return f"Retune the learning rate: {reason}.", None


def _new_flags(observation: Observation, larger: LargerBatch, accumulation_steps: int | None) -> str | None:
    """Return the job's own flags with their new values, or None if its command line does not set the batch."""
    batch = observation.settings.value("batch_size")
    if batch is None:
        return None
    # A size measured by the probe inside the job is one process's, but the flag may set the global batch. In that
    # case the flag's own value is scaled.
    new_value = larger.size if larger.size and not observation.probe else floor(batch * larger.factor)
    changes = {"batch_size": new_value}
    if observation.settings.get("accumulation_steps") and accumulation_steps is not None:
        changes["accumulation_steps"] = accumulation_steps
    return observation.settings.flags(changes)
