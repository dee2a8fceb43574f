"""A job whose probe shows that its steps wait for data: how many loader workers would keep up, and to what gain."""

from math import ceil
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.steps import Step
from gputop.commandline import workers_option
from gputop.estimate.ranges import Estimate
from gputop.units import count, percent, short_time

RULE = "input-starved"
LEAST_WAIT_SHARE, WARNING_WAIT_SHARE = 0.15, 0.3
WORTHWHILE_GAIN = 1.1
HEADROOM = 1.3  # batches differ in their cost, so workers that only just keep up do not
MAX_WORKERS = 32  # each holds a copy of the data set's index, and two batches
STARTS_SHARE = 0.5  # of the waiting
BLOCKED_SHARE = 0.3
# What the step that is foretold is multiplied by, and what handing a batch over adds: likely, at worst and at best.
# At best the work itself gets quicker, as cores that no longer sleep between steps keep their caches and clocks.
SLOWER, HANDOVER_S = (1.05, 1.35, 0.6), (0.001, 0.003, 0)
CROWDING = (0.15, 0.7, 0)  # more of the same, as the workers and the job's own threads come to want every core


class Load(NamedTuple):
    """Of one process, for each step."""

    step_s: float
    work_s: float  # what is left when it never waits
    load_s: float  # what one worker takes for a step's batches
    work_cpu_s: float
    load_cpu_s: float
    cores: float

    @property
    def floor_s(self) -> float:
        """With any number of workers."""
        return max(self.work_s, (self.work_cpu_s + self.load_cpu_s) / self.cores)

    def speedup(self, workers: int, start_s: float) -> Estimate:
        step_s = max(self.floor_s, self.load_s / workers)
        crowded = min(self.load_cpu_s / step_s, 1) * min((self.work_cpu_s + self.load_cpu_s) / self.cores / step_s, 1)
        times_s = (
            max(step_s * (by + more * crowded), self.load_s / workers) + added_s
            for by, more, added_s in zip(SLOWER, CROWDING, HANDOVER_S)
        )
        return Estimate(*(self.step_s / (time_s + start_s) for time_s in times_s))


def waiting_share(seen: Observation) -> float | None:
    """None without a probe that timed a loader. On CUDA the host may wait for data while the GPU still works."""
    step = seen.step
    if step is None or step.data_wait_s is None or seen.probe is None or seen.probe.workers is None:
        return None
    share = step.data_wait_s / step.step_s
    return share if seen.recent_util_pct is None else min(share, 1 - seen.recent_util_pct / 100)


def starved_loader(seen: Observation) -> Advice | None:
    step, facts, waiting = seen.step, seen.probe, waiting_share(seen)
    if waiting is None or step is None or facts is None or facts.workers is None:
        return None
    wait_s = step.data_wait_s or 0
    evidence = [
        f"{short_time(wait_s)} of each {short_time(step.step_s)} step is spent waiting for data, with "
        f"{count(facts.workers, 'worker') if facts.workers else 'no workers'}; over {count(step.steps, 'step')}"
    ]
    if waiting < LEAST_WAIT_SHARE:
        hidden = wait_s / step.step_s >= LEAST_WAIT_SHARE
        verdict = "the GPU is busy meanwhile" if hidden else f"steps wait {percent(step.pct(wait_s))} of their time"
        return Advice(RULE, "info", f"The loader is not the limit: {verdict}", tuple(evidence), grade="probe")
    if facts.workers and (step.epoch_wait_s or 0) >= STARTS_SHARE * wait_s:
        remedy = _longer_epochs(step, bool(facts.persistent_workers))
    else:
        remedy = _more_workers(seen, step, facts.workers, waiting)
    if remedy.gain.value < WORTHWHILE_GAIN and waiting < WARNING_WAIT_SHARE:
        title = f"Steps wait {percent(100 * waiting)} of their time for data, but there is little to gain"
        return Advice(RULE, "info", title, tuple(evidence), grade="probe")
    waits = f"waits {percent(100 * waiting)} of the time for its data loader"
    return Advice(
        RULE,
        "warning" if waiting >= WARNING_WAIT_SHARE else "suggestion",
        f"The {'GPU' if seen.tracks else 'job'} {waits}",
        (*evidence, remedy.evidence),
        remedy.action,
        remedy.paste,
        confidence="high" if remedy.gain.low > 1 else "medium",
        grade="probe",
        title_after_gpus=waits if seen.tracks else None,
        suggest=remedy.suggest,
        effect={"speedup": remedy.gain},
    )


class Remedy(NamedTuple):
    evidence: str
    action: str
    paste: str | None
    suggest: dict[str, str | float]
    gain: Estimate


def _longer_epochs(step: Step, persistent: bool) -> Remedy:
    start_s = step.epoch_wait_s or 0
    evidence = f"{percent(step.pct(start_s))} of the time goes to the first batch of each epoch"
    best = step.step_s / max(step.step_s - start_s, step.step_s / 100)
    if persistent:
        action = "Make the epochs longer, with a sampler that repeats the data. More workers will not help."
        return Remedy(evidence, action, None, {"cause": "short-epochs"}, Estimate(best**0.75, best**0.3, best))
    action = "Keep the workers from one epoch to the next. More of them would only take longer to start."
    paste, gain = "DataLoader(..., persistent_workers=True)", Estimate(best**0.6, best**0.1, best)
    return Remedy(evidence, action, paste, {"cause": "worker-start"}, gain)


def _loading_cpu_s(seen: Observation, step: Step, workers: int) -> float | None:
    if not workers or seen.job is None:
        return step.data_cpu_s
    host = seen.job.host_use
    measured = any(usage.workers_cpu_pct is not None for usage in seen.job.usage.values())
    return host.workers_cpu_pct / 100 * step.step_s if host and (measured or host.workers_cpu_pct) else None


def _load(seen: Observation, step: Step, workers: int, waiting: float, cpu_s: float) -> Load:
    work_s = step.step_s * max(1 - waiting, 0.01)
    load_s = workers * (step.step_s - (step.epoch_wait_s or 0)) or step.data_wait_s or 0  # awaited workers never rest
    work_cpu_s = work_s if step.cpu_s is None else max(step.cpu_s - (step.data_cpu_s or 0), 0)
    if not seen.tracks:  # torch's threads spin for a while after each operator, which is no work
        work_cpu_s = min(work_cpu_s, work_s * ((seen.probe and seen.probe.threads) or 1))
    return Load(step.step_s, work_s, load_s, work_cpu_s, min(cpu_s, load_s), seen.cores_per_rank)


def _more_workers(seen: Observation, step: Step, workers: int, waiting: float) -> Remedy:
    cpu_s = _loading_cpu_s(seen, step, workers)
    load = _load(seen, step, workers, waiting, cpu_s or 0)
    evidence = f"a step's data takes one worker {short_time(load.load_s)}"
    evidence += f", {percent(100 * load.load_cpu_s / load.load_s)} of it on a CPU" * (cpu_s is not None)
    start_s = (step.epoch_wait_s or 0) if workers else 0
    wanted = max(min(ceil(HEADROOM * load.load_s / load.floor_s), MAX_WORKERS), workers + 1)
    gain, suggest = load.speedup(wanted, start_s), {"cause": "workers"}
    action = f"Raise the loader workers from {workers} to {wanted}."
    cores = ceil(HEADROOM * (load.work_cpu_s + load.load_cpu_s) / load.work_s)
    if gain.value < WORTHWHILE_GAIN and load.floor_s > load.work_s:
        load = load._replace(
            cores=cores, load_s=min(load.load_s, HEADROOM * load.load_cpu_s) if workers else load.load_s
        )
        wanted = max(min(ceil(HEADROOM * load.load_s / load.work_s), MAX_WORKERS), workers)
        evidence += f"; the job has {seen.cores_per_rank:g} cores for each process, and they are in use"
        action = (
            f"Give each process {cores} CPU cores and run {count(wanted, 'loader worker')}, or make each sample "
            "cheaper to load. More workers alone will not help."
        )
        numbers: dict[str, str | float] = {"cause": "cpu-quota", "cores": cores, "workers": wanted}
        return Remedy(evidence, action, None, numbers, load.speedup(wanted, start_s))
    if load.floor_s > HEADROOM * load.work_s:
        action += f" With {cores} CPU cores for each process it would gain more."
    if cpu_s is None:  # it may be taking all the CPU time that there is
        most_s = min(load.load_s, max(load.cores * load.step_s - load.work_cpu_s, 0))
        gain = gain._replace(low=min(load._replace(load_cpu_s=most_s).speedup(wanted, start_s).low, gain.low))
    host = seen.job.host_use if seen.job else None
    if host and host.blocked >= BLOCKED_SHARE * max(workers, 1):
        action += " It waits for storage: if that is at its limit, only a local disk or larger files will help."
        gain = gain._replace(low=1)
    option = seen.from_commands(workers_option)
    paste = f"{option[0]}{wanted}" if option else f"DataLoader(..., num_workers={wanted}, persistent_workers=True)"
    return Remedy(evidence, action, paste, {**suggest, "workers": wanted}, gain)
