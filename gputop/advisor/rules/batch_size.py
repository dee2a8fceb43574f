"""Low but even utilization, with memory to spare: the GPU is given too little at a time."""

from collections.abc import Mapping
from math import ceil, floor, log2

from gputop.advisor.advice import Advice
from gputop.advisor.observation import SATURATED_PCT, Observation
from gputop.advisor.predict import Workload, batch_speedup
from gputop.advisor.rules.sizing import held_back, not_python
from gputop.commandline import batch_option
from gputop.units import GIB, duration, gib, percent

RULE = "batch-size"
MEMORY_SHARE = 0.9  # the rest is for fragmentation and longer batches
MAX_FACTOR = 4  # the published runs behind the estimate go no further
WORTHWHILE_GAIN = 1.2
BUSY_MAIN_PCT = 75


def batch_size(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if abstention := held_back(RULE, seen, earlier) or not_python(RULE, seen):
        return abstention
    util_pct, peak_bytes, capacity_bytes = max(seen.util_pct or 0, 1), seen.memory_peak_bytes, seen.available_bytes
    if seen.gaps:  # a larger batch does not shorten pauses, so only the time between them counts
        util_pct = min(util_pct / (1 - seen.gaps.share), 100)
    if not peak_bytes or not capacity_bytes:
        missing = "--gpu ID gives its size" if peak_bytes else "Log memory.used and memory.total"
        return Advice(RULE, "info", "The room in memory is unknown", (seen.load_seen,), f"{missing}.")

    # NVML cannot split fixed from per-sample memory. Taking all of it as per-sample was never too low in 218 runs.
    room = MEMORY_SHARE * capacity_bytes / peak_bytes
    option = seen.from_commands(batch_option)
    batch = seen.origin.batch_size or (option[1] if option else None)
    evidence = [
        seen.load_seen,
        f"memory peaked at {gib(peak_bytes)} of the {gib(capacity_bytes)} GiB usable, in {duration(seen.watched_s)}",
    ]
    others_bytes = max(map(seen.held_by_others_bytes, seen.tracks))
    if others_bytes >= GIB:
        pids = ", ".join(str(job.root.pid) for job in seen.neighbours[:3])
        evidence.append(f"other processes hold {gib(others_bytes)} GiB more (pid {pids})")
    if room < 1.5:
        if util_pct < SATURATED_PCT and others_bytes < GIB:
            evidence.append("if the framework reserves memory up front, as JAX and TensorFlow do, there may be room")
        return Advice(RULE, "info", "No room for a much larger batch", tuple(evidence))

    largest = floor(room) if room >= 2 else 1.5
    fits = f"{floor(batch * largest)}" if batch else f"{largest:g}× the batch"
    factor = min(2 ** max(ceil(log2(100 / util_pct)), 1), 2 ** floor(log2(room)) if room >= 2 else 1.5, MAX_FACTOR)
    gain = batch_speedup(seen.card, Workload(util_pct=util_pct), factor)
    if util_pct >= SATURATED_PCT or gain.value < WORTHWHILE_GAIN:
        load = "saturated" if util_pct >= SATURATED_PCT else "nearly saturated"
        title = f"Up to {fits} fits, but the GPU is {load}: little to gain"
        return Advice(RULE, "info", title, tuple(evidence), effect={"speedup": gain})

    host = seen.job.host_use if seen.job else None
    launch_bound = host is not None and host.main_cpu_pct >= BUSY_MAIN_PCT
    if host and launch_bound:
        evidence.append(f"the main process takes {percent(host.main_cpu_pct)} of a core: it cannot launch work faster")
    evidence.append(f"up to {fits} fits, unless a longer batch or an evaluation is still to come")
    target = floor(batch * factor) if batch else None
    return Advice(
        RULE,
        "suggestion",
        f"Raise the batch from {batch} to {target}" if target else f"Make the batch {factor:g}× as large",
        tuple(evidence),
        "Retune the learning rate, as a larger batch changes convergence; or cut gradient accumulation to match.",
        f"{option[0]}{target}" if option else None,
        confidence="medium" if launch_bound else "low",
        suggest={"batch_factor": factor} | ({"batch_size": target} if target else {}),
        effect={"speedup": gain},
    )
