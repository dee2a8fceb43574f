"""Invented sessions, for the demos and for tests that need hours of samples. Nothing here is a measurement."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gputop.samples import Device, Gpu, Health, Host, HostLoad, Placement, Process, Reading, Sample, Usage
from gputop.units import MIB

START_S = 1_790_000_000.0
SUB_SAMPLES = 5


class Model(NamedTuple):
    name: str
    pci_device_id: str
    compute_capability: float
    total_mib: int
    idle_w: float
    limit_w: float
    clock_mhz: int
    counters: bool = False


H100 = Model("NVIDIA H100 80GB HBM3", "2330", 9.0, 81559, 71, 700, 1980, counters=True)
A100 = Model("NVIDIA A100-SXM4-80GB", "20b2", 8.0, 81920, 62, 400, 1410)
RTX4090 = Model("NVIDIA GeForce RTX 4090", "2684", 8.9, 24564, 21, 450, 2715)
T4 = Model("Tesla T4", "1eb8", 7.5, 15360, 10, 70, 1590)


class Work(NamedTuple):
    """A job. Its curves take the seconds since it started, and the shares are of its utilization."""

    command: str
    util_pct: Callable[[float], float]
    memory_mib: Callable[[float], float]
    gpus: Sequence[int] = (0,)
    power: float = 0.85
    sm_active: float = 0.88
    tensor: float = 0.46
    fp32: float = 0.07
    bus: float = 0.42
    main_cpu_pct: float = 99
    workers: int = 4
    worker_cpu_pct: float = 12
    noise_pct: float = 2
    user: str = "ml"
    start_s: float = 0
    end_s: float = float("inf")
    launcher: str | None = None


def level(value: float) -> Callable[[float], float]:
    return lambda _: value


def ramp(value: float, seconds: float) -> Callable[[float], float]:
    return lambda t: value * min(t / seconds, 1)


def square(high: float, period_s: float, duty: float, low: float = 0) -> Callable[[float], float]:
    return lambda t: high if t % period_s < duty * period_s else low


def simulate(
    model: Model, gpus: int, works: Sequence[Work], seconds: float, interval_s: float = 1, seed: int = 0
) -> Iterator[Sample]:
    rng = random.Random(seed)
    host = Host("demo", "580.65.06", "13.0", cpus=16 * gpus, memory_total_bytes=gpus * 128 * 2**30)
    devices = [device_of(model, index) for index in range(gpus)]
    health = Health(model.limit_w, pstate=0, pcie_gen=4, pcie_width=16, ecc_corrected=0, ecc_uncorrected=0)
    census: list[tuple[Process, Usage, Placement | None]] = []
    load = HostLoad()
    for tick in range(int(seconds / interval_s) + 1):
        t = tick * interval_s
        running = [(n, work) for n, work in enumerate(works) if work.start_s <= t < work.end_s]
        on = {index: work for _, work in running for index in work.gpus}
        readings = [_reading(model, on.get(index), t, interval_s, rng) for index in range(gpus)]
        if tick % max(round(2 / interval_s), 1) == 0:
            census = [entry for n, work in running for entry in _census(n, work, readings, rng)]
            cpu_pct = sum((usage.cpu_pct or 0) + (usage.workers_cpu_pct or 0) for _, usage, _ in census) / (16 * gpus)
            used = 4096 * MIB + sum(usage.rss_bytes or 0 for _, usage, _ in census)
            load = HostLoad(
                round(cpu_pct), 0, used, round(rng.uniform(80, 140), 1), 0.0, round(rng.uniform(0, 2), 1), 0.1
            )
        yield Sample(
            round(START_S + t + rng.uniform(0, 0.003) * bool(tick), 3),
            host,
            tuple(Gpu(device, reading, health) for device, reading in zip(devices, readings)),
            tuple(process for process, _, _ in census),
            tuple(usage for _, usage, _ in census),
            tuple(placed for _, _, placed in census if placed),
            load,
        )


def device_of(model: Model, index: int) -> Device:
    uuid = f"GPU-00000000-0000-0000-0000-{index:012}"
    return Device(
        index,
        uuid,
        model.name,
        model.pci_device_id,
        None,
        index,
        model.total_mib * MIB,
        model.compute_capability,
        model.clock_mhz,
        max_pcie_gen=4,
    )


def _reading(model: Model, work: Work | None, t: float, interval_s: float, rng: random.Random) -> Reading:
    work = work or Work("", level(0), level(0))
    age_s = t - work.start_s
    ideal = [work.util_pct(max(age_s - interval_s * back / SUB_SAMPLES, 0)) for back in reversed(range(SUB_SAMPLES))]
    samples = tuple(round(min(max(u + rng.uniform(-1, 1) * work.noise_pct, 0), 100)) if u else 0 for u in ideal)
    util = sum(samples) / SUB_SAMPLES

    def share(factor: float) -> float:
        return round(min(util * factor * rng.uniform(0.95, 1.05), 100), 1)

    power_w = round(model.idle_w + (model.limit_w - model.idle_w) * share(work.power) / 100 + rng.uniform(-1, 1), 1)
    used_mib = round(work.memory_mib(age_s))
    reading = Reading(
        util_pct=samples[-1],
        util_samples_pct=samples,
        memory_bus_pct=round(share(work.bus)),
        memory_used_bytes=used_mib * MIB,
        memory_free_bytes=max(model.total_mib - 480 - used_mib, 0) * MIB,
        power_w=power_w,
        energy_j=round(power_w * interval_s * rng.uniform(0.98, 1.02)),
        temperature_c=round(30 + 40 * power_w / model.limit_w),
        sm_clock_mhz=model.clock_mhz if used_mib else 345,
        throttle_mask=0 if used_mib else 1,
        pcie_rx_mibs=round(util * rng.uniform(3, 5.5)),
        pcie_tx_mibs=round(util * rng.uniform(0.4, 0.8)),
    )
    if not model.counters:
        return reading
    rx, tx = (round(round(util * rng.uniform(350, 420) * (len(work.gpus) > 1), -2)) for _ in range(2))
    return reading._replace(
        nvlink_rx_mibs=rx,
        nvlink_tx_mibs=tx,
        sm_active_pct=share(work.sm_active),
        occupancy_pct=share(work.sm_active * 0.36),
        tensor_pct=share(work.tensor),
        dram_pct=share(work.bus * 0.85),
        fp64_pct=0.0,
        fp32_pct=share(work.fp32),
        fp16_pct=share(work.tensor / 30),
    )


def _census(
    n: int, work: Work, readings: list[Reading], rng: random.Random
) -> Iterator[tuple[Process, Usage, Placement | None]]:
    root, started_s = 4200 + 1000 * n, START_S + work.start_s
    job = f"{root}@{started_s:.0f}"
    if work.launcher:
        yield Process(root, job, work.launcher, work.user, started_s), Usage(root, 0, 410 * MIB, 0), None
    for rank, index in enumerate(work.gpus):
        pid = root + 20 * (rank + 1) if work.launcher else root
        workers = tuple(range(pid + 1, pid + 1 + work.workers))
        loads = [work.worker_cpu_pct * rng.uniform(0.96, 1.04) for _ in workers]
        reading = readings[index]
        yield (
            Process(
                pid,
                job,
                work.command,
                work.user,
                started_s,
                (root,) * bool(work.launcher),
                workers,
                rank if work.launcher else None,
            ),
            Usage(
                pid,
                round(work.main_cpu_pct + rng.uniform(-2, 2)),
                (5200 + rng.randrange(3)) * MIB,
                len(workers),
                round(sum(loads)),
                sum(load > 60 for load in loads),
                16 * len(work.gpus),
            ),
            Placement(pid, index, reading.memory_used_bytes, reading.util_pct),
        )
