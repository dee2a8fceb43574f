"""Low but even utilization, with memory to spare: the GPU is given too little at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from math import ceil, floor, log2

from gputop.advisor.advice import Advice
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.rules.allocator import Split, memory_split
from gputop.advisor.rules.obstacle import not_python
from gputop.commandline import accumulation_option, batch_option, without_batch
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import batch_speedup, memory_at_batch
from gputop.units import GIB, gib, percent, size

RULE = "batch-size"
MEMORY_SHARE = 0.9  # the rest is for fragmentation and longer batches
MAX_FACTOR = 4  # the published runs behind the estimate go no further
MAX_ROOM = 64
ROOM_PCT = 80  # above this utilization, what there is to gain is within the error of the estimate
WORTHWHILE_GAIN = 1.15
BUSY_MAIN_PCT = 75
BATCH_STEP = 8  # tensor cores work on multiples of it

OtherRun = tuple[int, float]  # a batch size, and the memory that it took


def batch_size(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if not seen.tracks:
        title = f"The batch is {seen.batch}; `gputop tune` measures whether another is faster"
        return Advice(RULE, "info", title, grade="probe") if seen.batch else None
    if seen.is_other_program:
        return not_python(RULE)
    peak_bytes, capacity_bytes = seen.memory_peak_bytes, seen.available_bytes
    if not peak_bytes or not capacity_bytes:
        missing = "--gpu ID gives its size" if peak_bytes else "Log memory.used and memory.total"
        low = (seen.util_pct or 0) < ROOM_PCT
        title = (
            "A larger batch may be faster, but the room in memory is unknown"
            if low
            else "The room in memory is unknown"
        )
        return Advice(RULE, "info", title, (seen.load_seen,), f"{missing}.")
    util_pct, batch, other = max(seen.util_pct or 0, 1), seen.batch, _other_run(seen)
    if seen.gaps and not seen.working[0].activity.pauses:  # a larger batch shortens no gap: only the work counts
        util_pct = min(util_pct / (1 - seen.gaps.share), 100)
    split = memory_split(seen)
    memory_at = split.at if split else partial(memory_at_batch, seen.workload, earlier=other)
    evidence = [seen.load_seen, *_memory_seen(seen, other, split)]
    room = _room(memory_at, MEMORY_SHARE * capacity_bytes)
    if room < 1.5:
        if util_pct < ROOM_PCT and len(evidence) == 2:
            title = "No room for a much larger batch, unless the memory is only reserved"
            action = "TensorFlow and JAX take most of it at the start. To see what they need, run them with:"
            settings = "TF_FORCE_GPU_ALLOW_GROWTH=true XLA_PYTHON_CLIENT_PREALLOCATE=false"
            return Advice(RULE, "info", title, tuple(evidence), action, settings)
        return Advice(RULE, "info", "No room for a much larger batch", tuple(evidence))

    largest = _rounded(batch * room) if batch else None
    fits = f"{largest}" if largest else f"{floor(room) if room >= 2 else 1.5:g}× the batch"
    factor = min(2 ** max(ceil(log2(100 / util_pct)), 1), 2 ** floor(log2(room)) if room >= 2 else 1.5, MAX_FACTOR)
    accumulation = seen.from_commands(accumulation_option)
    steps = (seen.probe and seen.probe.accumulation_steps) or (accumulation[1] if accumulation else 1)
    divisors = [each for each in range(2, MAX_FACTOR + 1) if steps % each == 0 and each <= room]
    factor = min(divisors, key=lambda each: abs(each - factor), default=factor)
    gain = batch_speedup(seen.card, seen.workload._replace(util_pct=util_pct), factor)
    target = floor(batch * factor) if batch else None
    if util_pct >= ROOM_PCT or gain.value < WORTHWHILE_GAIN or (target and target == batch):
        load = "saturated" if util_pct >= SATURATED_PCT else "nearly saturated" if util_pct >= ROOM_PCT else "kept busy"
        title = f"Up to {fits} fits, but the GPU is {load}: little to gain"
        return Advice(RULE, "info", title, tuple(evidence), effect={"speedup": gain})
    if seen.workload.kind == "llm-decode":
        title = "If this is LLM decoding, as the counters suggest, serve more requests at once"
        return Advice(RULE, "info", title, tuple(evidence), grade="counters")

    host = seen.job.host_use if seen.job else None
    launch_bound = host is not None and host.main_cpu_pct >= BUSY_MAIN_PCT
    if host and launch_bound:
        evidence.append(f"the main process takes {percent(host.main_cpu_pct)} of a core: it cannot launch work faster")
    evidence.append(f"up to {fits} fits, unless a longer batch or an evaluation is still to come")
    option = seen.from_commands(batch_option)
    paste = [f"{option[0]}{floor(option[1] * factor) if seen.probe else target}"] if option else []  # it may be global
    suggest = {"batch_factor": factor, "batch_size": target, "largest_batch_size": largest}
    action = (
        "Retune the learning rate: a larger batch changes convergence, unless you cut gradient accumulation to match."
    )
    if seen.workload.kind == "infer":
        action = "Each batch then takes longer, which matters only if someone waits for single results."
    elif divisors:
        suggest["accumulation_steps"] = fewer = steps // int(factor)
        paste += [f"{accumulation[0]}{fewer}"] if paste and accumulation else []
        action = (
            f"Cut gradient accumulation from {steps} to {fewer} with it: the global batch stays, as does convergence."
        )
    memory = memory_at(factor)
    return Advice(
        RULE,
        "suggestion",
        f"Raise the batch from {batch} to {target}" if target else f"Make the batch {factor:g}× as large",
        tuple(evidence),
        action,
        " ".join(paste) or None,
        confidence="medium" if launch_bound or seen.has_counters or split else "low",
        grade="probe" if split else "counters" if seen.has_counters else "nvml",
        suggest={name: value for name, value in suggest.items() if value},
        effect={"speedup": gain} | ({"memory_bytes": Estimate(*map(round, memory))} if memory else {}),
    )


def _other_run(seen: Observation) -> OtherRun | None:
    """The same command at another batch size, seen at work earlier in the session on this kind of card."""
    names = {track.index: track.gpu.device.name for track in seen.around.tracks}
    commands = set(map(without_batch, seen.job.commands if seen.job else ()))
    for job in reversed(seen.around.ended_jobs):
        if not job.settled or job.from_commands(without_batch) not in commands:
            continue
        option = job.from_commands(batch_option)
        alike = {names.get(index) for index in job.gpus} == {seen.tracks[0].gpu.device.name}
        if option and option[1] != seen.batch and alike and set(map(without_batch, job.commands)) == commands:
            return (option[1], job.memory_peak_bytes) if job.memory_peak_bytes else None
    return None


def _room(memory_at: Callable[[float], Estimate | None], usable_bytes: float) -> float:
    """The largest factor on the batch whose safe bound fits."""
    fits, too_large = 1.0, float(MAX_ROOM)
    while too_large - fits > 0.01:
        factor = (fits + too_large) / 2
        memory = memory_at(factor)
        fits, too_large = (factor, too_large) if memory and memory.high <= usable_bytes else (fits, factor)
    return fits


def _rounded(batch: float) -> int:
    return floor(batch / BATCH_STEP) * BATCH_STEP if batch >= 4 * BATCH_STEP else floor(batch)


def _memory_seen(seen: Observation, other: OtherRun | None, split: Split | None) -> list[str]:
    peak, usable = gib(seen.memory_peak_bytes), gib(seen.available_bytes)
    evidence = [f"memory peaked at {peak} of the {usable} GiB usable, in {seen.length(seen.watched_s)}"]
    if split and seen.batch:
        fixed, each = size(split.context + split.peak - split.per_batch), size(split.per_batch / seen.batch)
        evidence.append(f"by the probe, {fixed} is fixed, and each sample takes at most {each}")
    elif other:
        evidence.append(f"at batch {other[0]} it peaked at {gib(other[1])} GiB, which shows how much of it is fixed")
    if (others_bytes := max(map(seen.held_by_others_bytes, seen.tracks))) >= GIB:
        pids = ", ".join(str(job.root.known_pid or job.root.label) for job in seen.neighbours[:3])
        evidence.append(f"other processes hold {gib(others_bytes)} GiB more ({'pid ' * pids[0].isdigit()}{pids})")
    return evidence
