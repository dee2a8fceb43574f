"""Simulated runs with a probe, whose true throughput is known. Each is a little faster or slower throughout."""

import math
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.diff.pairs import EPOCH_S, IDLE_W, NAME, TOTAL_MIB, ar1
from benchmarks.diff.score import summed, tally
from gputop.commands.diff.comparison import Comparison
from gputop.commands.diff.json_result import diff_json
from gputop.recording.snapshot.export import Export
from gputop.samples import (
    Device,
    Gpu,
    Host,
    Origin,
    Placement,
    Probe,
    ProbeCounts,
    ProbeFacts,
    Process,
    Reading,
    Sample,
    Usage,
)
from gputop.units import MIB

Span = tuple[float, float]


class Kind(NamedTuple):
    phi: Span = (0, 0.7)  # the noise's correlation from one second to the next
    noise: Span = (0.005, 0.04)  # its standard deviation, as a share of the step
    wander: Span = (0, 0)  # a second noise, with a memory of 1 to 5 minutes
    offset: Span = (0.002, 0.007)  # a third, drawn once a run, which nothing within the run shows
    step_s: Span = (0.05, 1)
    seconds: Span = (60, 600)
    wait: Span = (0, 0)  # the share of a step spent waiting for data, which comes in bursts
    pause_every_s: Span = (math.inf, math.inf)
    lengths: float = 0  # the standard deviation of a batch's tokens, as a share
    on_cpu: bool = False
    change: float = 0.05


KINDS = {
    "white noise": Kind((0, 0), (0.005, 0.08)),
    "AR(1) 0.3 to 0.9": Kind((0.3, 0.9), (0.005, 0.03)),
    "slow wander": Kind(wander=(0.003, 0.01)),
    "steps of 2 to 8 s": Kind(step_s=(2, 8), noise=(0.005, 0.02), seconds=(180, 900)),
    "a starved loader": Kind(wait=(0.2, 0.6)),
    "checkpoints": Kind(pause_every_s=(45, 150), seconds=(180, 900)),
    "batches of uneven length": Kind(lengths=0.2),
}
# Runs that differ from one to the next by about 5% or more, with the change that is asked of them.
HARSH = {
    "A 20% change, in runs of 5 to 20 s on a GPU": Kind(
        seconds=(5, 20), step_s=(0.02, 0.2), offset=(0.005, 0.02), change=0.2
    ),
    "A 5% change, on a CPU": Kind(noise=(0.02, 0.1), offset=(0.01, 0.05), on_cpu=True),
    "A 50% change, in runs of 5 to 20 s on a CPU": Kind(
        noise=(0.03, 0.15), offset=(0.02, 0.08), seconds=(5, 20), step_s=(0.02, 0.2), on_cpu=True, change=0.5
    ),
}


def _drawn(rng: random.Random, span: Span) -> float:
    low, high = span
    return low if low == high else low * (high / low) ** rng.random() if low else rng.uniform(low, high)


def samples(kind: Kind, seed: int, run: str, speed: float = 1) -> Iterator[Sample]:
    """`seed` fixes the job, and `run` the noise. The first few timed steps are still slow."""
    job, rng = random.Random(f"probed job {seed}"), random.Random(f"probed {seed} {run}")
    phi, noise, wander, offset, step_s, seconds, wait, every_s = (_drawn(job, span) for span in kind[:8])
    ranks, warm_steps = 1 if kind.on_cpu else job.choice((1, 1, 1, 2)), job.choice((0, 0, 3))
    quick, slow = ar1(rng, phi), ar1(rng, math.exp(-1 / job.uniform(60, 300)))
    step_s *= math.exp(rng.gauss(0, offset)) / speed
    pids = range(100, 100 + ranks)
    processes, usage = tuple(Process(pid, "job", "python train.py") for pid in pids), tuple(map(Usage, pids))
    devices = [
        Device(i, f"GPU-{i}", NAME, memory_total_bytes=TOTAL_MIB * MIB) for i in range(ranks * (not kind.on_cpu))
    ]
    placements = tuple(Placement(pid, device.index, 20000 * MIB) for pid, device in zip(pids, devices))
    facts = ProbeFacts(0, device="cpu" if kind.on_cpu else "cuda", workload="train", batch_size=32, parameters=10**8)
    steps, tokens, timed_s, wait_s, paused_s = 0, 0, 0.0, 0.0, 0.0
    pause_at_s, counts = every_s * rng.uniform(0.3, 1), ProbeCounts()
    resting_until_s = 0.0
    for t in range(round(seconds * rng.uniform(0.9, 1.1)) + 1):
        pace = max(1 + noise * next(quick) + wander * next(slow), 0.2)
        while timed_s + paused_s <= t:  # a step is reported once it has ended
            lengths = tokens if kind.lengths else None
            counts = ProbeCounts(
                steps + 2, steps, timed_s, wait_s, samples=32 * steps, tokens=lengths, paused_s=paused_s
            )
            if timed_s + paused_s >= pause_at_s:
                resting_until_s = timed_s + paused_s + 0.1 * every_s
                paused_s, pause_at_s = paused_s + 0.1 * every_s, pause_at_s + every_s * rng.gauss(1, 0.03)
            length = max(rng.gauss(1, kind.lengths), 0.2)
            waited_s = 4 * wait * step_s * max(rng.gauss(1, 0.2), 0) * (steps % 4 == 0)
            timed_s += (waited_s + (1 - wait) * step_s * length) * pace * (1 + (steps < warm_steps))
            steps, tokens, wait_s = steps + 1, tokens + round(16384 * length), wait_s + waited_s * pace
        busy = (t >= resting_until_s) * (1 - wait) * rng.gauss(0.94, 0.02)
        reading = Reading(round(min(100 * busy, 100)), (), None, 20000 * MIB, power_w=round(IDLE_W + 280 * busy))
        probes = tuple(
            Probe(facts._replace(pid=pid, rank=rank, world_size=ranks), counts) for rank, pid in enumerate(pids)
        )
        gpus = tuple(Gpu(device, reading) for device in devices)
        yield Sample(EPOCH_S + t, Host("simulated"), gpus, processes, usage, placements)._replace(probes=probes)


def score(kind: Kind, seed: int, folder: Path) -> Counter[str]:
    """One unchanged pair, and one in which throughput is higher or lower."""
    change, runs = kind.change * (1, -1)[seed % 2], []
    for run, speed in (("a", 1), ("b", 1), ("c", 1 + change)):
        export = Export(path := folder / f"{run}.jsonl.gz", Origin(simulated=True), overwrite=True)
        for sample in samples(kind, seed, run, speed):
            export.add(sample)
        export.close()
        runs.append(summed(path))
    unchanged, changed = (diff_json(Comparison.of(runs[0], other), "AB") for other in runs[1:])
    name = "tokens_per_s" if kind.lengths else "samples_per_s"
    counts = tally(unchanged, changed, name, change, is_gain=change > 0)
    for result, truth in ((unchanged, 0), (changed, change)):
        if (interval := result["metrics"].get(name, {}).get("change_pct")) and interval["low"] is not None:
            counts.update(intervals=1, covered=interval["low"] <= 100 * truth <= interval["high"])
    return counts
