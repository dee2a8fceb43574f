"""The part of the input-starved rule that reads the probe's timers: how many workers would keep up, and the gain."""

from math import ceil
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.steps import Step
from gputop.estimate.ranges import Estimate
from gputop.units import count, percent, short_time

RULE = "input-starved"
LEAST_WAIT_SHARE, WARNING_WAIT_SHARE = 0.15, 0.3  # of a step
WORTHWHILE_GAIN = 1.1
HEADROOM = 1.3  # batches differ in their cost, so workers that only just keep up on average fall behind
MAX_WORKERS = 32  # each holds a copy of the data set's index, and two batches
EPOCH_START_SHARE = 0.5  # of the waiting: if this much is for each epoch's first batch, more workers do not help
BLOCKED_SHARE = 0.3  # of the workers, waiting for I/O
MAX_GAIN = 100


class Overhead(NamedTuple):
    """How a real step differs from the ideal one."""

    factor: float  # on the step's time
    crowding: float  # added to that factor as the workers and the job's own threads come to use every core
    handover_s: float  # to pass a batch from a worker to the main process


LIKELY_OVERHEAD, WORST_OVERHEAD = Overhead(1.05, 0.15, 0.001), Overhead(1.35, 0.7, 0.003)
BEST_OVERHEAD = Overhead(0.6, 0, 0)  # cores that no longer sleep between steps keep their caches and clocks


class StepCosts(NamedTuple):
    """The time that one process spends on each step, divided between its own work and loading data."""

    step_s: float
    work_s: float  # what a step would take if it never waited
    load_s: float  # what one worker takes for a step's batches
    work_cpu_s: float
    load_cpu_s: float
    cores: float

    @property
    def shortest_step_s(self) -> float:
        """The least time that a step could take with any number of loader workers.

        It is the step's own work or, if that is more, the CPU time of work and loading spread over all the cores.
        """
        return max(self.work_s, (self.work_cpu_s + self.load_cpu_s) / self.cores)

    def speedup(self, workers: int, epoch_start_s: float) -> Estimate:
        """Predict the speedup with this many loader workers, under likely, worst and best assumptions on overhead.

        The ideal step is slowed by a fixed factor, and by more as loading and the job's own threads compete for cores.
        `epoch_start_s` is the wait for each epoch's first batch, averaged per step, which workers do not shorten.
        """
        loading_s = self.load_s / workers
        ideal_s = max(self.shortest_step_s, loading_s)
        cores_busy_share = min((self.work_cpu_s + self.load_cpu_s) / self.cores / ideal_s, 1)
        contention = min(self.load_cpu_s / ideal_s, 1) * cores_busy_share

        def speedup_with(overhead: Overhead) -> float:
            slowed_s = ideal_s * (overhead.factor + overhead.crowding * contention)
            return self.step_s / (max(slowed_s, loading_s) + overhead.handover_s + epoch_start_s)

        return Estimate(speedup_with(LIKELY_OVERHEAD), speedup_with(WORST_OVERHEAD), speedup_with(BEST_OVERHEAD))


class Remedy(NamedTuple):
    """A change that would shorten the wait for data."""

    evidence: str
    action: str
    paste: str | None
    suggest: dict[str, str | float]
    speedup: Estimate


def judge_timed_loader(observation: Observation) -> Advice | None:
    """Return advice or a remark on the job's DataLoader, or None if gputop's probe in the job has not timed one."""
    step, probe = observation.step, observation.probe
    if step is None or step.data_wait_s is None or probe is None or probe.workers is None:
        return None
    evidence = (
        f"{short_time(step.data_wait_s)} of each {short_time(step.step_s)} step is spent waiting for data, with "
        f"{count(probe.workers, 'worker') if probe.workers else 'no workers'}; over {count(step.steps, 'step')}"
    )
    wait_share = host_wait_share = step.data_wait_s / step.step_s
    if observation.recent_util_pct is not None:  # on CUDA the host may wait for data while the GPU still works
        wait_share = min(wait_share, 1 - observation.recent_util_pct / 100)
    if wait_share < LEAST_WAIT_SHARE:
        reason = f"steps wait {percent(step.pct(step.data_wait_s))} of their time"
        if host_wait_share >= LEAST_WAIT_SHARE:
            reason = "the GPU is busy meanwhile"
        return Advice(RULE, "info", f"The loader is not the limit: {reason}", (evidence,), grade="probe")
    if probe.workers and (step.epoch_wait_s or 0) >= EPOCH_START_SHARE * step.data_wait_s:
        remedy = _shorten_epoch_starts(step, bool(probe.persistent_workers))
    else:
        remedy = _add_workers_or_cores(observation, step, probe.workers, wait_share)
    return _advice(observation, wait_share, evidence, remedy)


def _advice(observation: Observation, wait_share: float, evidence: str, remedy: Remedy) -> Advice:
    """Return the advice to apply the remedy, or only a remark if both the wait and the gain are small."""
    if remedy.speedup.value < WORTHWHILE_GAIN and wait_share < WARNING_WAIT_SHARE:
        title = f"Steps wait {percent(100 * wait_share)} of their time for data, but there is little to gain"
        return Advice(RULE, "info", title, (evidence,), grade="probe")
    waits = f"waits {percent(100 * wait_share)} of the time for its data loader"
    return Advice(
        RULE,
        "warning" if wait_share >= WARNING_WAIT_SHARE else "suggestion",
        f"The GPU {waits}" if observation.tracks else f"The job {waits}",
        (evidence, remedy.evidence),
        remedy.action,
        remedy.paste,
        confidence="high" if remedy.speedup.low > 1 else "medium",
        grade="probe",
        suggest=remedy.suggest,
        effect={"speedup": remedy.speedup},
        title_after_gpus=waits if observation.tracks else None,
    )


def _shorten_epoch_starts(step: Step, has_persistent_workers: bool) -> Remedy:
    """Return the remedy for a job that waits mostly for the first batch of each epoch."""
    epoch_start_s = step.epoch_wait_s or 0
    evidence = f"{percent(step.pct(epoch_start_s))} of the time goes to the first batch of each epoch"
    # `best` is the speedup without that wait. Neither remedy removes all of it, so the likely and the low estimates
    # are fractional powers of `best`, which lie between it and 1.
    best = step.step_s / max(step.step_s - epoch_start_s, step.step_s / MAX_GAIN)
    if has_persistent_workers:
        action = "Make the epochs longer, with a sampler that repeats the data. More workers will not help."
        return Remedy(evidence, action, None, {"cause": "short-epochs"}, Estimate(best**0.75, best**0.3, best))
    action = "Keep the workers from one epoch to the next. More of them would only take longer to start."
    paste = "DataLoader(..., persistent_workers=True)"
    return Remedy(evidence, action, paste, {"cause": "worker-start"}, Estimate(best**0.6, best**0.1, best))


def _loading_cpu_s(observation: Observation, step: Step, workers: int) -> float | None:
    """Return the CPU time that loading one step's data takes, or None if it is unknown.

    Without workers, it was timed in the main process. With them, it follows from their CPU use.
    """
    job = observation.job
    if not workers or job is None:
        return step.data_cpu_s
    if job.host_use is None:
        return None
    is_measured = any(usage.workers_cpu_pct is not None for usage in job.usage.values())
    return job.host_use.workers_cpu_pct / 100 * step.step_s if is_measured or job.host_use.workers_cpu_pct else None


def _step_costs(observation: Observation, step: Step, workers: int, wait_share: float, load_cpu_s: float) -> StepCosts:
    """Divide a measured step, of which `wait_share` is waiting for data, into the job's own work and loading."""
    work_s = step.step_s * max(1 - wait_share, 1 / MAX_GAIN)
    # The time that a single worker would take for a step's data. Since the step waits for them, all the workers are
    # busy throughout it. Without workers, the wait is the loading itself.
    load_s = workers * (step.step_s - (step.epoch_wait_s or 0)) or step.data_wait_s or 0
    work_cpu_s = work_s if step.cpu_s is None else max(step.cpu_s - (step.data_cpu_s or 0), 0)
    if not observation.tracks:  # on the CPU, torch's threads spin for a while after each operator, which is no work
        threads = observation.probe.threads if observation.probe else None
        work_cpu_s = min(work_cpu_s, work_s * (threads or 1))
    return StepCosts(step.step_s, work_s, load_s, work_cpu_s, min(load_cpu_s, load_s), observation.cores_per_rank)


def _add_workers_or_cores(observation: Observation, step: Step, workers: int, wait_share: float) -> Remedy:
    """Return the remedy of more loader workers, or of more cores too if the workers alone would gain little.

    The new number of workers is enough to load a step's data within the shortest possible step, with some headroom.
    """
    load_cpu_s = _loading_cpu_s(observation, step, workers)
    costs = _step_costs(observation, step, workers, wait_share, load_cpu_s or 0)
    evidence = f"a step's data takes one worker {short_time(costs.load_s)}"
    if load_cpu_s is not None:
        evidence += f", {percent(100 * costs.load_cpu_s / costs.load_s)} of it on a CPU"
    epoch_start_s = (step.epoch_wait_s or 0) if workers else 0
    new_workers = max(min(ceil(HEADROOM * costs.load_s / costs.shortest_step_s), MAX_WORKERS), workers + 1)
    speedup = costs.speedup(new_workers, epoch_start_s)
    is_limited_by_cores = costs.shortest_step_s > costs.work_s
    if speedup.value < WORTHWHILE_GAIN and is_limited_by_cores:
        return _add_cores(costs, workers, epoch_start_s, evidence)
    if load_cpu_s is None:  # at worst, the loader already takes all the CPU time that there is
        most_cpu_s = min(costs.load_s, max(costs.cores * costs.step_s - costs.work_cpu_s, 0))
        worst_case = costs._replace(load_cpu_s=most_cpu_s).speedup(new_workers, epoch_start_s)
        speedup = speedup._replace(low=min(worst_case.low, speedup.low))
    return _add_workers(observation, costs, workers, new_workers, speedup, evidence)


def _needed_cores(costs: StepCosts) -> int:
    """Return the cores that a process needs for its loading to keep up with its work."""
    return ceil(HEADROOM * (costs.work_cpu_s + costs.load_cpu_s) / costs.work_s)


def _add_workers(
    observation: Observation, costs: StepCosts, workers: int, new_workers: int, speedup: Estimate, evidence: str
) -> Remedy:
    """Return the remedy of raising the workers to `new_workers`, with a note if cores or storage limit the gain."""
    action = f"Raise the loader workers from {workers} to {new_workers}."
    if costs.shortest_step_s > HEADROOM * costs.work_s:
        action += f" With {_needed_cores(costs)} CPU cores for each process it would gain more."
    host_use = observation.job.host_use if observation.job else None
    if host_use and host_use.blocked >= BLOCKED_SHARE * max(workers, 1):
        action += " It waits for storage: if that is at its limit, only a local disk or larger files will help."
        speedup = speedup._replace(low=1)
    code = f"DataLoader(..., num_workers={new_workers}, persistent_workers=True)"
    paste = observation.settings.paste({"workers": new_workers}) or code
    return Remedy(evidence, action, paste, {"cause": "workers", "workers": new_workers}, speedup)


def _add_cores(costs: StepCosts, workers: int, epoch_start_s: float, evidence: str) -> Remedy:
    """Return the remedy for a job whose cores are all in use: more cores, and the workers to use them."""
    cores = _needed_cores(costs)
    # Workers that had to share cores will load faster once each has its own.
    load_s = min(costs.load_s, HEADROOM * costs.load_cpu_s) if workers else costs.load_s
    new_workers = max(min(ceil(HEADROOM * load_s / costs.work_s), MAX_WORKERS), workers)
    return Remedy(
        f"{evidence}; the job has {costs.cores:g} cores for each process, and they are in use",
        f"Give each process {cores} CPU cores and run {count(new_workers, 'loader worker')}, or make each sample "
        "cheaper to load. More workers alone will not help.",
        None,
        {"cause": "cpu-quota", "cores": cores, "workers": new_workers},
        costs._replace(cores=cores, load_s=load_s).speedup(new_workers, epoch_start_s),
    )
