"""Simulated runs whose true means are known. A seed fixes a job, and each run of it has noise and timing of its own."""

import math
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from gputop.recording.snapshot.export import Export
from gputop.samples import Device, Gpu, Host, Origin, Placement, Process, Reading, Sample, Usage
from gputop.units import MIB

NAME, TOTAL_MIB, IDLE_W = "NVIDIA A100-SXM4-80GB", 81920, 60
EPOCH_S = 1_780_000_000


class Kind(NamedTuple):
    phi: tuple[float, float]  # the noise's correlation from one second to the next
    noise: tuple[float, float] = (0.01, 0.05)  # its standard deviation, as a share of the level
    shape: str = "flat"
    period_s: tuple[float, float] = (1, 1)
    wander: tuple[float, float] = (0, 0)  # a second noise, with a memory of 1 to 5 minutes


KINDS = {
    "white noise": Kind((0, 0), (0.01, 0.10)),
    "AR(1) 0.3 to 0.7": Kind((0.3, 0.7), (0.01, 0.07)),
    "AR(1) 0.7 to 0.9": Kind((0.7, 0.9)),
    "AR(1) 0.9 to 0.98": Kind((0.9, 0.98), (0.01, 0.04)),
    "slow wander": Kind((0, 0.7), wander=(0.003, 0.015)),
    "sine": Kind((0, 0.8), shape="sine", period_s=(8, 60)),
    "sawtooth": Kind((0, 0.8), shape="sawtooth", period_s=(5, 45)),
    "loader gaps": Kind((0, 0.8), shape="gaps", period_s=(4, 15)),
    "checkpoints": Kind((0, 0.8), shape="checkpoints", period_s=(45, 150)),
}
# Noise as large as the change and about as slow as the run. These show where `diff` stops being reliable.
HARSH = {
    "Slow noise of 5 to 10%": Kind((0.95, 0.99), (0.05, 0.10)),
    "Slow drift of 2 to 5%": Kind((0, 0.7), wander=(0.02, 0.05)),
}
SHAPES: dict[str, Callable[[float], float]] = {  # of the position in a cycle, from 0 to 1
    "flat": lambda _: 1,
    "sine": lambda x: 0.85 + 0.15 * math.sin(2 * math.pi * x),
    "sawtooth": lambda x: 0.6 + 0.4 * x,
    "gaps": lambda x: x < 0.65,
    "checkpoints": lambda x: x < 0.9,
}


class Job(NamedTuple):
    kind: Kind
    phi: float
    noise: float
    wander: float
    memory_s: float
    period_s: float
    util_pct: float
    power_w: float
    memory_mib: int
    gpus: int
    bystanders: int
    interval_s: float
    seconds: float
    ends: bool  # the file has its warm-up, with idle time before and after
    snapshot: bool


def job_of(seed: int, kind: Kind) -> Job:
    rng = random.Random(f"job {seed}")
    gpus = rng.choice((1, 1, 1, 1, 2, 2, 4, 8))
    return Job(
        kind,
        phi=rng.uniform(*kind.phi),
        noise=rng.uniform(*kind.noise),
        wander=rng.uniform(*kind.wander),
        memory_s=rng.uniform(60, 300),
        period_s=rng.uniform(*kind.period_s),
        util_pct=rng.uniform(35, 85),
        power_w=rng.uniform(150, 340),
        memory_mib=rng.randrange(4000, 70000),
        gpus=gpus,
        bystanders=rng.choice((0, 0, 1)) * (gpus < 8),
        interval_s=rng.choice((1, 1, 1, 2)),
        seconds=180 * 10 ** rng.random(),  # 3 to 30 minutes
        ends=rng.random() < 0.6,
        snapshot=rng.random() < 0.3,
    )


def ar1(rng: random.Random, phi: float) -> Iterator[float]:
    value = rng.gauss(0, 1)
    while True:
        yield value
        value = phi * value + math.sqrt(1 - phi**2) * rng.gauss(0, 1)


def samples(job: Job, seed: str, util: float = 1, power: float = 1) -> Iterator[Sample]:
    """`util` and `power` scale the working load. The GPUs share most of their noise, as do power and utilization."""
    rng = random.Random(seed)
    lead_s, warm_s, tail_s = (rng.uniform(5, most) * job.ends for most in (40, 45, 60))
    end_s = lead_s + warm_s + job.seconds * rng.uniform(0.9, 1.1)
    shared, shared_w, *own = (ar1(rng, job.phi**job.interval_s) for _ in range(2 + 2 * job.gpus))
    wander = ar1(rng, math.exp(-job.interval_s / job.memory_s))
    devices = [
        Device(i, f"GPU-{i}", NAME, memory_total_bytes=TOTAL_MIB * MIB) for i in range(job.gpus + job.bystanders)
    ]
    process = Process(100, "job", "python train.py --batch-size 32")
    placements = tuple(Placement(100, i, job.memory_mib * MIB) for i in range(job.gpus))
    idle = Reading(0, (), 0, 4 * MIB, power_w=IDLE_W, sm_clock_mhz=210)
    position, pace = rng.random(), 1.0
    for tick in range(int((end_s + tail_s) / job.interval_s)):
        t = tick * job.interval_s
        position += pace * job.interval_s / job.period_s
        if position >= 1:
            position, pace = position % 1, rng.gauss(1, 0.03)
        warmth = min((t - lead_s) / warm_s, 1) if job.ends else 1
        shape, slow = SHAPES[job.kind.shape](position) * warmth, job.wander * next(wander)
        common, running = next(shared), lead_s <= t < end_s
        common_w = 0.6 * common + 0.8 * next(shared_w)
        readings = [idle] * len(devices)
        for i in range(job.gpus * running):
            busy = shape * (1 + slow + job.noise * (0.8 * common + 0.6 * next(own[2 * i])))
            draw = 1 + slow + job.noise * (0.8 * common_w + 0.6 * next(own[2 * i + 1]))
            readings[i] = Reading(
                util_pct=min(max(round(util * job.util_pct * busy), 0), 100),
                memory_bus_pct=max(round(0.5 * job.util_pct * busy + rng.gauss(0, 1)), 0),
                memory_used_bytes=round(job.memory_mib * min(0.1 + 2 * warmth, 1)) * MIB,
                power_w=round(power * draw * (IDLE_W + (job.power_w - IDLE_W) * shape)),
                sm_clock_mhz=1410 - 15 * (rng.random() < 0.2),
            )
        census = ((process,), (Usage(100),), placements) if running else ((), (), ())
        yield Sample(EPOCH_S + t, Host("simulated"), tuple(map(Gpu, devices, readings)), *census)


def write(folder: Path, name: str, job: Job, run: Iterator[Sample]) -> Path:
    path = folder / f"{name}.{'jsonl.gz' if job.snapshot else 'csv'}"
    if job.snapshot:
        export = Export(path, Origin(simulated=True), overwrite=True)
        for sample in run:
            export.add(sample)
        export.close()
        return path
    rows = [
        "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB], power.draw [W], "
        "clocks.current.sm [MHz]\n"
    ]
    for sample in run:
        stamp = time.strftime("%Y/%m/%d %H:%M:%S.000", time.gmtime(sample.time_s))
        for index, now in ((gpu.device.index, gpu.reading) for gpu in sample.gpus if gpu.reading):
            load = f"{now.util_pct} %, {now.memory_bus_pct} %, {(now.memory_used_bytes or 0) // MIB} MiB"
            rows.append(f"{stamp}, {index}, {NAME}, {load}, {now.power_w} W, {now.sm_clock_mhz} MHz\n")
    path.write_text("".join(rows))
    return path
