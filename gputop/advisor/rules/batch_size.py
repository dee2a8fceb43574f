"""Low but even utilization, with memory to spare: the GPU is given too little work at a time."""

from collections.abc import Mapping
from math import floor

from gputop.advisor.advice import Advice, Grade
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.rules.batch_memory import BatchMemory
from gputop.advisor.rules.larger_batch import NEARLY_SATURATED_PCT, LargerBatch, working_util_pct
from gputop.advisor.rules.memory_plan import MemoryPlan, memory_plan, plan_evidence
from gputop.advisor.rules.obstacle import not_python
from gputop.estimate.ranges import Estimate
from gputop.units import gib, percent

RULE = "batch-size"
LAUNCH_BOUND_CPU_PCT = 75  # of a core: a main process this busy cannot launch kernels faster
# Memory is unsettled if it moved by this share of its peak within the last half hour. The first steps do not count,
# since the allocator and the optimizer's state grow during them.
UNSETTLED_MEMORY_SHARE, MEMORY_WATCHED_S, FIRST_STEPS_S = 0.1, 1800, 60


def batch_size(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Advise a larger batch if one fits and would be clearly faster. Otherwise say why not."""
    if not observation.tracks:
        title = f"The batch is {observation.batch}; `gputop tune` measures whether another is faster"
        return Advice(RULE, "info", title, grade="probe") if observation.batch else None
    if observation.is_not_python:
        return not_python(RULE)
    if not observation.memory_peak_bytes or not observation.available_bytes:
        return _memory_unknown(observation)

    plan = memory_plan(observation, True)
    util_pct, memory, larger = working_util_pct(observation), plan.memory, plan.batch
    if larger is None:
        return _no_room(observation, memory, util_pct)
    evidence = (observation.load_summary, *memory.evidence)
    if not larger.is_worthwhile:
        title = f"Up to {larger.largest_text} fits, but the GPU is {_describe_load(util_pct)}: little to gain"
        return Advice(RULE, "info", title, evidence, effect={"speedup": larger.speedup})
    if observation.workload.kind == "llm-decode":
        title = "If this is LLM decoding, as the counters suggest, serve more requests at once"
        return Advice(RULE, "info", title, evidence, grade="counters")
    if unsettled := _unsettled_memory(observation):
        return unsettled
    advice = _raise_the_batch(observation, plan, larger)
    is_seen_inside = observation.step or (observation.job and observation.job.profile and observation.job.profile.main)
    return advice if is_seen_inside else _as_a_guess(observation, advice)


def _unsettled_memory(observation: Observation) -> Advice | None:
    """Return a remark if the job's memory still grows or swings, so that its peak so far may not be its highest."""
    for track in observation.working:
        start_s = max((track.activity.began_s or 0) + FIRST_STEPS_S, observation.time_s - MEMORY_WATCHED_S)
        least_bytes, most_bytes = track.history.extremes("memory_used_bytes", start_s) or (0, 0)
        if most_bytes - least_bytes > UNSETTLED_MEMORY_SHARE * most_bytes:
            evidence = f"it was between {gib(least_bytes)} and {gib(most_bytes)} GiB while the job worked"
            title = "A larger batch may not fit: the job's memory still grows or swings"
            return Advice(RULE, "info", title, (observation.load_summary, evidence))
    return None


def _as_a_guess(observation: Observation, advice: Advice) -> Advice:
    """Mark advice as a guess, and add the other causes of low utilization and the step that tells them apart."""
    look_alikes = [
        "loading or other host code in the main thread",
        "a model partly on the CPU",
        "a job that has slowed",
    ]
    if observation.job is None and len(observation.ranks) > 1:
        look_alikes.append("GPUs that take turns on one model")
    pid = observation.job.root.known_pid if observation.job and not observation.origin.log_format else None
    check = f"To be sure, read the job's stacks with `gputop -p {pid or 'PID'}`, or start it with `gputop run`."
    return advice._replace(
        title=f"{advice.title} (a guess)",
        evidence=(*advice.evidence, f"these would look the same: {'; '.join(look_alikes)}"),
        action=f"{advice.action} {check}",
    )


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
    if memory.changes:
        return Advice(RULE, "info", "No room for a much larger batch, after the other changes advised", evidence)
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


def _raise_the_batch(observation: Observation, plan: MemoryPlan, larger: LargerBatch) -> Advice:
    """Return the suggestion to use the `larger` batch, which is part of `plan`."""
    memory = plan.memory
    evidence = [observation.load_summary, *memory.evidence]
    host_use = observation.job.host_use if observation.job else None
    is_launch_bound = False
    if host_use and host_use.main_cpu_pct >= LAUNCH_BOUND_CPU_PCT:
        is_launch_bound = True
        cpu = percent(host_use.main_cpu_pct)
        evidence.append(f"the main process takes {cpu} of a core: it cannot launch work faster")
    if memory.changes:
        evidence.append(plan_evidence(observation, plan))
    else:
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
    if fewer_steps:
        title += "; the global batch stays"
    grade = _grade(observation, memory)
    return Advice(
        RULE,
        "suggestion",
        title,
        tuple(evidence),
        action,
        _new_settings(observation, larger, fewer_steps),
        confidence="medium" if is_launch_bound or grade != "nvml" else "low",
        grade=grade,
        suggest={name: value for name, value in suggest.items() if value},
        effect=effect,
        changes_results=not larger.replaces_accumulation,
    )


def _grade(observation: Observation, memory: BatchMemory) -> Grade:
    """Return the best source of the advice's evidence: the probe in the job, its settings, counters, or NVML."""
    if memory.breakdown:
        return "probe"
    if memory.knows_model:
        return "job"
    return "counters" if observation.has_counters else "nvml"


def _side_effect(observation: Observation, larger: LargerBatch) -> tuple[str, int | None]:
    """Return a sentence on what else the larger batch changes, and the new accumulation steps if those change."""
    if observation.workload.kind == "infer":
        return "Each batch then takes longer, which matters only if someone waits for single results.", None
    if larger.replaces_accumulation:
        fewer_steps = larger.accumulation_steps // int(larger.factor)
        cut = f"Cut gradient accumulation from {larger.accumulation_steps} to {fewer_steps} with it"
        return f"{cut}, so that the model learns the same.", fewer_steps
    reason = "a larger batch changes convergence, unless you cut gradient accumulation to match"
    return f"Retune the learning rate: {reason}.", None


def _new_settings(observation: Observation, larger: LargerBatch, accumulation_steps: int | None) -> str | None:
    """Return the new values in the job's own dialect, or None if its settings do not give the batch."""
    batch = observation.settings.value("batch_size")
    if batch is None:
        return None
    # A size measured by the probe inside the job is one process's, but the setting may be the global batch. In that
    # case the setting's own value is scaled.
    changes = {"batch_size": larger.size if larger.size and not observation.probe else floor(batch * larger.factor)}
    if accumulation_steps is not None and observation.settings.get("accumulation_steps"):
        changes["accumulation_steps"] = accumulation_steps
    return observation.settings.paste(changes)
