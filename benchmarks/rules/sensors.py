"""A stage as its sensors report it: windowed, noisy, late, with holes, and with only the fields that the view has."""

import math
from collections.abc import Iterator
from random import Random
from typing import Any, TypeVar

from benchmarks.rules.activity import REST, Job, Load, Timeline
from benchmarks.rules.machines import REMAPPING
from benchmarks.rules.stage import Stage, View
from gputop.samples import Device, Gpu, Health, Host, HostLoad, Placement, Process, Reading, Sample, Usage
from gputop.units import GIB, MIB
from scripts.simulate import START_S, device_of

DRIVER_SAMPLE_S, DRIVER_BUFFER = 0.2, 120
HEALTH_EVERY_S, CENSUS_EVERY_S = 4.9, 1.9  # as gputop's collectors read them
RESERVED_SHARE = 0.008
THERMAL_LAG_S = 25
WANDER_S = 15  # a job's load drifts a little with its data
DOZES_AFTER_S = 10
IDLE, POWER_CAP = 0x1, 0x4

# The columns of a log, by the field of View that brings them.
_ALWAYS = "index util_pct power_w memory_used_bytes sm_active_pct tensor_pct dram_pct"
_NAMED = "name memory_total_bytes memory_bus_pct temperature_c power_limit_w"
_DETAILED = (
    "uuid memory_free_bytes sm_clock_mhz max_sm_clock_mhz throttle_mask pstate memory_temperature_c "
    "pcie_gen pcie_width max_pcie_gen max_pcie_width ecc_corrected ecc_uncorrected"
)
Record = TypeVar("Record", Device, Reading, Health)


def _only(record: Record, columns: frozenset[str]) -> Record:
    """Return a copy of the record with only these fields set."""
    kept: dict[str, Any] = {name: getattr(record, name) for name in record._fields if name in columns}
    return type(record)(**kept)


def _columns(view: View) -> frozenset[str]:
    """Return the fields that a log in this view has."""
    return frozenset(f"{_ALWAYS} {_NAMED * view.named} {_DETAILED * view.detailed}".split())


def _times(stage: Stage, rng: Random) -> Iterator[float]:
    """Yield the times of the readings, with a few holes. A logger sleeps between queries, so it drifts late."""
    late = 0.01 if stage.view.live else rng.choice((0.002, 0.03, 0.15))
    holes_s = sorted(rng.uniform(0, stage.seconds) for _ in range(rng.choice((0, 0, 0, 1, 3))))
    beat_s = 0.0
    while beat_s <= stage.seconds:
        delay_s = rng.random() * late * min(stage.interval_s, 2) * bool(beat_s)
        yield beat_s + delay_s
        beat_s += stage.interval_s + delay_s * (not stage.view.live)
        if holes_s and beat_s > holes_s[0]:
            beat_s += stage.interval_s * rng.randint(2, max(round(20 / stage.interval_s), 3))
            del holes_s[0]


class _Seen:
    """What each sensor's window makes of one timeline. The ranks that follow the timeline share it."""

    def __init__(self, stage: Stage, timeline: Timeline, before_s: float, t: float) -> None:
        self.mean = timeline.mean(before_s, t)
        self.util = timeline.util(t - stage.util_window_s, t)
        self.power = timeline.mean(t - stage.machine.power_window_s, t).power
        last = int(t / DRIVER_SAMPLE_S)
        first = max(int(before_s / DRIVER_SAMPLE_S), last - DRIVER_BUFFER)
        ticks = range(first, last) if stage.view.live and t else ()
        self.samples = [timeline.util(n * DRIVER_SAMPLE_S, (n + 1) * DRIVER_SAMPLE_S) for n in ticks]


class _Card:
    """One simulated GPU, with the state that it carries from one reading to the next."""

    def __init__(self, stage: Stage, index: int, rng: Random) -> None:
        self.stage, self.rng, self.model = stage, rng, stage.machine.model
        card = stage.machine.card
        self.device = device_of(self.model, index)._replace(
            max_pcie_gen=min(card.pcie_gen or 4, 5),
            max_pcie_width=16,
            slowdown_temperature_c=92 if card.desktop else 89,
            default_power_limit_w=self.model.limit_w,
        )
        ecc, remaps = None if card.desktop else 0, False if card.id in REMAPPING else None
        self.awake = Health(
            self.model.limit_w,
            pstate=2 if card.desktop else 0,
            pcie_gen=self.device.max_pcie_gen,
            pcie_width=16,
            pcie_replays=0,
            nvlinks=stage.machine.nvlinks,
            ecc_corrected=ecc,
            ecc_uncorrected=ecc,
            remap_pending=remaps,
            remap_failed=remaps,
        )
        self.bias, self.memory_bias = rng.uniform(-1, 1), rng.random()
        self.rise_c = rng.uniform(30, 50)
        self.temperature_c: float | None = None
        self.busy_at_s = -math.inf
        self.health, self.health_at_s = self.awake, -math.inf

    def memory_mib(self, job: Job, t: float) -> int:
        """Return the memory that a job holds on this GPU at time `t`."""
        share = min(job.memory(t) - job.memory_unevenness * self.memory_bias, 1 - RESERVED_SHARE)
        return max(round(share * self.model.total_mib / 2) * 2, 2)

    def read(self, t: float, span_s: float, jobs: list[Job], seen: _Seen, wander: float) -> Gpu:
        """Return the reading at time `t`, `span_s` after the last. `wander` is the slow drift in the load."""
        stage, model, rng = self.stage, self.model, self.rng
        if seen.mean.util > 12:
            self.busy_at_s = t
        computing = any(job.kind == "compute" for job in jobs)
        dozing = t - self.busy_at_s > DOZES_AFTER_S and (not computing or stage.machine.card.desktop)
        gain = 1 + wander + (jobs[0].unevenness * self.bias if jobs else 0)
        floor_w = model.idle_w if dozing else stage.machine.holding_w

        def watts(share: float) -> float:
            asked_w = floor_w + (model.limit_w - floor_w) * share * (gain + rng.gauss(0, 0.012 * stage.noise))
            return min(asked_w, model.limit_w * rng.uniform(0.985, 1.015)) * rng.uniform(0.996, 1.004)

        def util(pct: float) -> int:
            """A card that is never without a kernel reads exactly 100, and one with none exactly 0."""
            room = min(pct, 100 - pct, 12) / 12
            return min(max(round(pct + room * (40 * wander + (rng.random() - 0.5) * 4 * stage.noise)), 0), 100)

        def counter(pct: float) -> float:
            return round(min(pct * gain * (1 + rng.gauss(0, 0.015 * stage.noise)), seen.mean.util), 1)

        power_w, mean_w = watts(seen.power), watts(seen.mean.power)
        settled_c = 29 + self.rise_c * mean_w / model.limit_w
        before_c = self.temperature_c or settled_c
        self.temperature_c = settled_c + (before_c - settled_c) * math.exp(-span_s / THERMAL_LAG_S)
        capped = power_w > 0.975 * model.limit_w
        boost_mhz = model.clock_mhz * (0.88 if stage.machine.card.desktop else 1)  # GeForce never reaches its maximum
        droop = rng.uniform(0.72, 0.86) if model.limit_w < 100 else rng.uniform(0.86, 0.98)
        used_mib = sum(self.memory_mib(job, t) for job in jobs)
        reading = Reading(
            util_pct=util(seen.util),
            util_samples_pct=tuple(map(util, seen.samples)),
            memory_bus_pct=min(round(1.3 * seen.mean.dram * seen.util / max(seen.mean.util, 1) * gain), 100),
            memory_used_bytes=used_mib * MIB,
            memory_free_bytes=max(round(model.total_mib * (1 - RESERVED_SHARE)) - used_mib, 0) * MIB,
            power_w=round(power_w, 1),
            energy_j=round(mean_w * span_s) if t else None,
            temperature_c=round(self.temperature_c),
            sm_clock_mhz=210 if dozing else round(boost_mhz * (droop if capped else 1) / 15) * 15,
            throttle_mask=IDLE if dozing else POWER_CAP * capped,
            pcie_rx_mibs=round(1 + seen.mean.dram * rng.uniform(5, 14)),
            pcie_tx_mibs=round(1 + seen.mean.dram * rng.uniform(0.8, 2)),
        )
        if stage.machine.nvlinks and t:
            traffic = round(seen.mean.tensor * rng.uniform(600, 800), -2) if jobs and len(jobs[0].gpus) > 1 else 0
            reading = reading._replace(nvlink_rx_mibs=traffic, nvlink_tx_mibs=traffic)
        if stage.counters and t:
            reading = reading._replace(
                sm_active_pct=counter(seen.mean.sm),
                occupancy_pct=counter(seen.mean.sm * 0.36),
                tensor_pct=counter(seen.mean.tensor),
                dram_pct=counter(seen.mean.dram),
                fp64_pct=0.0,
                fp32_pct=counter(seen.mean.fp32),
                fp16_pct=counter(seen.mean.tensor / 30),
            )
        asleep = dozing and not stage.machine.nvlinks  # SXM modules stay in P0
        gpu = Gpu(self.device, reading, self.awake._replace(pstate=8, pcie_gen=1) if asleep else self.awake)
        if quirk := stage.quirks.get(self.device.index):
            gpu = quirk(t, gpu)
        if not stage.view.live or t - self.health_at_s >= HEALTH_EVERY_S:
            self.health, self.health_at_s = gpu.health, t
        return gpu._replace(health=self.health)


def _timeline(job: Job, index: int) -> Timeline:
    """Return the timeline of the job's rank on the GPU with this index."""
    return job.odd if job.gpus[job.odd_rank] == index else job.usual


def _usage(pid: int, job: Job, load: Load, rng: Random) -> Usage:
    """Return a process's noisy use of the host under this load."""
    loads = [min(load.worker_cpu * rng.uniform(0.9, 1.1), 100) for _ in range(job.workers)]
    return Usage(
        pid,
        round(load.main_cpu * rng.uniform(0.97, 1.03)),
        5 * GIB,
        job.workers,
        round(sum(loads)) if loads else None,
        sum(pct >= 60 for pct in loads) if loads else None,
        job.quota_cores or job.cores,
        job.quota_cores,
        round(load.throttled * rng.uniform(0.9, 1)) if job.quota_cores else None,
        sum(rng.random() < load.blocked for _ in loads) + (load.write_mibs > 0 and rng.random() < 0.4),
        round(load.write_mibs * rng.uniform(0.7, 1.3), 1),
        round(load.compiler_cpu * rng.uniform(0.7, 1.3)) if load.compiler_cpu else None,
    )


def _census(stage: Stage, cards: list[_Card], gpus: list[Gpu], since_s: float, t: float, rng: Random) -> Sample:
    """Return a sample without GPUs that lists the processes at time `t`, and their use of the host since `since_s`."""
    processes, usage, placements, loads = [], [], [], [REST]
    for number, job in enumerate(stage.jobs):
        if not job.started_s <= t < job.ended_s:
            continue
        root, started_s = 4200 + 1000 * number, round(START_S + job.started_s, 2)
        job_id = f"{root}@{started_s:.0f}"
        if job.launcher and stage.view.host:
            processes.append(Process(root, job_id, job.launcher, "ml", started_s))
            usage.append(Usage(root, 0, 400 * MIB, 0, cores=job.quota_cores or job.cores))
        for rank, index in enumerate(job.gpus):
            pid = root + 40 * (rank + 1) if job.launcher else root
            loads.append(_timeline(job, index).mean(since_s, t))
            if stage.view.host:
                workers, parents = tuple(range(pid + 1, pid + 1 + job.workers)), (root,) * bool(job.launcher)
                own_rank = rank if "torchrun" in (job.launcher or "") else None
                processes.append(Process(pid, job_id, job.command, "ml", started_s, parents, workers, own_rank))
                usage.append(_usage(pid, job, loads[-1], rng))
            else:
                processes.append(Process(pid, f"{pid}@host"))
                usage.append(Usage(pid))
            if reading := gpus[index].reading:
                util_pct = reading.util_pct if loads[-1].util else None
                placements.append(Placement(pid, index, cards[index].memory_mib(job, t) * MIB, util_pct, job.kind))
    cpus = 32 * len(cards)
    load = HostLoad(
        round(sum((each.cpu_pct or 0) + (each.workers_cpu_pct or 0) for each in usage) / cpus),
        round(100 * sum(each.blocked or 0 for each in usage) / cpus),
        len(usage) * 5 * GIB,
        round(sum(each.worker_cpu for each in loads) * rng.uniform(2, 3), 1),
        round(sum(each.write_mibs for each in loads), 1),
    )
    host = Host("simulated", "580.65.06", "13.0", cpus, len(cards) * 128 * GIB)
    return Sample(t, host, (), tuple(processes), tuple(usage), tuple(placements), load)


def samples(stage: Stage, seed: str) -> Iterator[Sample]:
    """Yield the samples that watching the stage would give."""
    rng = Random(seed)
    cards = [_Card(stage, index, rng) for index in stage.gpus]
    columns, nothing = _columns(stage.view), Timeline()
    nothing.add(0, REST)
    census, before_s, wander = Sample(-CENSUS_EVERY_S, Host()), -stage.interval_s, 0.0
    for t in _times(stage, rng):
        kept = math.exp((before_s - t) / WANDER_S)
        wander = wander * kept + rng.gauss(0, 0.012 * stage.noise) * math.sqrt(1 - kept**2)
        seen: dict[Timeline, _Seen] = {}
        gpus = []
        for index, card in enumerate(cards):
            jobs = [job for job in stage.jobs if index in job.gpus and job.started_s <= t < job.ended_s]
            timeline = _timeline(jobs[0], index) if jobs else nothing
            if timeline not in seen:
                seen[timeline] = _Seen(stage, timeline, before_s, t)
            gpus.append(card.read(t, t - before_s, jobs, seen[timeline], wander))
        time_s = round(START_S + t, 3)
        if stage.view.live:
            if t - census.time_s >= CENSUS_EVERY_S:
                census = _census(stage, cards, gpus, census.time_s, t, rng)
            events = tuple(event for at_s, event in stage.events if before_s < at_s <= t)
            yield census._replace(time_s=time_s, gpus=tuple(gpus), events=events)
        else:
            rows = (
                Gpu(_only(g.device, columns), _only(g.reading, columns), _only(g.health, columns))
                for g in gpus
                if g.reading
            )
            yield Sample(time_s, Host(), tuple(rows))
        before_s = t
