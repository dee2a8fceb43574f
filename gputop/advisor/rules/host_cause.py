"""Why a job's host cannot keep its GPU fed, for the input-starved rule. More workers cure only one of the causes."""

from math import ceil
from typing import NamedTuple

from gputop.advisor.observation import Observation
from gputop.advisor.rules.py_spy import profiler_command
from gputop.advisor.session.job import HostUse, Job
from gputop.units import count, percent, rate

BUSY_WORKERS_SHARE = 0.6  # the loader is at its limit if this share of its workers is busy
EVERY_CORE_SHARE = 0.85  # more workers than cores each look half idle, yet together take all there is
THROTTLED_PCT = 25  # of the periods of a CPU quota
HOST_FULL_PCT = 95
STARVED_WORKER_PCT = 65  # a busy worker that gets less of a core than this has to share it
BLOCKED_SHARE = 0.3  # of the workers, waiting for I/O
IOWAIT_CORES = 0.4  # of the host's, for each GPU of the job
BUSY_IN_GAPS_SHARE = 0.6  # of the GPU's idle time, for which the main thread must be busy to be the cause
MANY_THREADS_PCT = 350  # of a core: more than the threads that launch kernels, run autograd and pin memory take
FIRST_WORKERS = 4  # for a loader that has none, if there are cores for them
PROFILE_MAIN_THREAD = "Profile it, and move what it does between steps elsewhere. More workers will not help."


class HostCause(NamedTuple):
    """What keeps the GPU waiting, and what to do about it."""

    name: str  # as in the JSON
    title_end: str  # follows "The GPU waits 40% of the time"
    evidence: str
    action: str
    paste: str | None = None
    workers: int | None = None  # the suggested number of loader workers
    cores: int | None = None  # the suggested number of CPU cores for each GPU


class CpuLimit(NamedTuple):
    """What keeps a job from using more CPU."""

    evidence: str
    remedy: str  # comes before "8 CPU cores per GPU"
    is_confined: bool  # a quota or an affinity gives it less than the whole host


def find_host_cause(
    observation: Observation, idle_share: float, needed_speedup: float, is_loader_cleared: bool
) -> HostCause:
    """Return what on the host keeps the GPU idle for `idle_share` of the time, and what to do about it.

    `needed_speedup` is how much faster the host would have to be to keep up. `is_loader_cleared` says that gputop's
    probe inside the job has timed the DataLoader, and found that it is not the limit.
    """
    job, step = observation.job, observation.step
    host_use = job.host_use if job else None
    profile_command = profiler_command(observation, job.root) if job else None
    if is_loader_cleared and step:
        evidence = (
            f"its steps wait {percent(step.pct(step.data_wait_s))} for data, and {percent(step.pct(step.other_s))} "
            "of their time is outside the passes and the optimizer"
        )
        return HostCause("main-thread", " for its main thread", evidence, PROFILE_MAIN_THREAD, profile_command)
    if job and host_use:
        cause = (
            _threads_fill_cores(observation, host_use)
            or _too_few_cores(observation, job, host_use, needed_speedup)
            or _too_few_workers(observation, host_use, needed_speedup)
            or _slow_storage(observation, host_use)
            or _busy_main_thread(observation, host_use, idle_share, profile_command)
        )
        if cause:
            return cause
    no_cpu_readings = "a log does not show the CPU; `gputop advise` beside the running job does"
    return HostCause(
        "unknown",
        "; the cause is unknown",
        _describe_cpu(host_use) if host_use else no_cpu_readings,
        "Find what the host does in the gaps: loading, storage, evaluation or saving. A server may just lack requests.",
        profile_command,
    )


def _describe_cpu(host_use: HostUse) -> str:
    """Return a line of evidence with the CPU use of the main process and of the loader's workers."""
    main = f"CPU: main process {percent(host_use.main_cpu_pct)}"
    if not host_use.workers:
        return f"{main}, no loader workers"
    return f"{main}, {count(round(host_use.workers), 'worker')} at {percent(_cpu_pct_per_worker(host_use))} each"


def _cpu_pct_per_worker(host_use: HostUse) -> float:
    return host_use.workers_cpu_pct / host_use.workers if host_use.workers else 0


def _used_cores(host_use: HostUse) -> float:
    return (host_use.main_cpu_pct + host_use.workers_cpu_pct) / 100


def _uses_all_its_cores(host_use: HostUse) -> bool:
    return host_use.cores is not None and _used_cores(host_use) >= EVERY_CORE_SHARE * host_use.cores


def _are_workers_busy(host_use: HostUse) -> bool:
    return bool(host_use.workers) and host_use.busy_workers >= BUSY_WORKERS_SHARE * host_use.workers


def _suggest_workers(observation: Observation, host_use: HostUse, needed_speedup: float) -> tuple[int, str]:
    """Return how many loader workers would load `needed_speedup` times as fast, and the flag or code to set it.

    It is one for each core that loading would then take, rounded up to an even number, and more than there are now.
    """
    even_count = 2 * ceil(host_use.workers_cpu_pct / 100 * needed_speedup / 2)
    workers = max(even_count, round(host_use.workers) + 1)
    return workers, _set_workers(observation, workers)


def first_workers(observation: Observation) -> tuple[int, str]:
    """Return how many workers to give a loader that has none, and the setting or code for it."""
    workers = min(max(int(observation.cores_per_rank) - 1, 1), FIRST_WORKERS)
    return workers, _set_workers(observation, workers)


def _set_workers(observation: Observation, workers: int) -> str:
    """Return the line that sets the loader's workers: in the job's own dialect if that is known, or else as code."""
    paste = observation.settings.paste({"workers": workers})
    return paste or f"DataLoader(..., num_workers={workers}, pin_memory=True)"


def _threads_fill_cores(observation: Observation, host_use: HostUse) -> HostCause | None:
    """Return the diagnosis that the main process's own threads take every core that it has, or else None.

    OpenMP starts a thread for each core of the host in every process, whatever its quota and however many ranks there
    are. Those threads spin, and leave the one that feeds the GPU waiting for a core.
    """
    is_short_of_cores = _uses_all_its_cores(host_use) or host_use.throttled_pct >= THROTTLED_PCT
    is_mostly_threads = host_use.main_cpu_pct >= max(MANY_THREADS_PCT, host_use.workers_cpu_pct)
    if not (is_short_of_cores and is_mostly_threads) or observation.is_not_python:
        return None
    action = "Limit each process's threads. If that is no faster, it really computes on the CPU, as with offloading."
    evidence = f"{_describe_cpu(host_use)}; that leaves no core free"
    return HostCause("threads", ", while its threads take every core", evidence, action, "OMP_NUM_THREADS=2")


def _too_few_cores(observation: Observation, job: Job, host_use: HostUse, needed_speedup: float) -> HostCause | None:
    """Return the diagnosis that the job is short of CPU cores, or None if it could still use more.

    It suggests the cores, and perhaps the workers, with which loading would be `needed_speedup` times as fast.
    """
    limit = _quota_limit(job, host_use) or _core_limit(observation, job, host_use)
    if limit is None:
        return None
    cores = ceil(_used_cores(host_use) * needed_speedup)
    if _uses_all_its_cores(host_use):
        cores = max(cores, ceil(host_use.cores or 0) + 1)
    action = f"{limit.remedy} {count(cores, 'CPU core')} per GPU"
    # The present workers cannot use more cores if each has a whole one already, or would need more than one.
    have_whole_cores = _cpu_pct_per_worker(host_use) >= 100 * EVERY_CORE_SHARE
    would_be_too_few = not limit.is_confined and host_use.workers_cpu_pct * needed_speedup > 100 * host_use.workers
    workers, paste = None, None
    if (have_whole_cores or would_be_too_few) and not observation.is_not_python:
        workers, paste = _suggest_workers(observation, host_use, needed_speedup)
        action += f", and only then raise the loader workers to {workers}."
    else:
        action += ", or make each sample cheaper to load. More workers will not help."
    evidence = f"{_describe_cpu(host_use)}; {limit.evidence}"
    return HostCause("cpu-quota", ", short of CPU cores", evidence, action, paste, workers, cores)


def _quota_limit(job: Job, host_use: HostUse) -> CpuLimit | None:
    """Return evidence and a remedy if the job runs out of its container's CPU quota, or else None."""
    quota_cores = next((usage.quota_cores for usage in job.usage.values() if usage.quota_cores), None)
    quota_is_the_limit = quota_cores is not None and quota_cores == _allowed_cores(job)
    if host_use.throttled_pct < THROTTLED_PCT and not (quota_is_the_limit and _uses_all_its_cores(host_use)):
        return None
    quota = f"its CPU quota of {quota_cores:g} cores" if quota_cores else "its CPU quota"
    state = f"ran out in {percent(host_use.throttled_pct)} of its periods" if host_use.throttled_pct else "is used up"
    return CpuLimit(f"{quota} {state}", "Raise the container's CPU limit to", is_confined=True)


def _allowed_cores(job: Job) -> float | None:
    """Return the cores that the job's first process may use."""
    return next(iter(job.usage.values())).cores


def _core_limit(observation: Observation, job: Job, host_use: HostUse) -> CpuLimit | None:
    """Return evidence and a remedy if the data loader is short of cores, or else None.

    It is if it fills the cores that the job is confined to. It also is if each worker gets well under a core, because
    the loader or other work fills the whole host.
    """
    allowed_cores, host_cpus = _allowed_cores(job), observation.tracks[0].host.cpus
    is_confined = bool(allowed_cores and host_cpus and allowed_cores < host_cpus)
    loader_fills_cores = _uses_all_its_cores(host_use) and host_use.workers_cpu_pct >= host_use.main_cpu_pct
    if loader_fills_cores and is_confined:
        remedy = "Raise --cpus-per-task to" if job.slurm_job else "Widen its CPU affinity to"
        return CpuLimit(f"it takes all of the {allowed_cores:g} cores that it may run on", remedy, is_confined)
    if _cpu_pct_per_worker(host_use) >= STARVED_WORKER_PCT:
        return None
    if loader_fills_cores:
        return CpuLimit("it takes every core of the host", "Move to a host with", is_confined)
    if _are_workers_busy(host_use) and (observation.surroundings.mean_load("cpu_pct") or 0) >= HOST_FULL_PCT:
        remedy = "Stop the host's other work, so that the job has"
        return CpuLimit("other work takes the rest of the host's cores", remedy, is_confined)
    return None


def _too_few_workers(observation: Observation, host_use: HostUse, needed_speedup: float) -> HostCause | None:
    """Return the diagnosis that the loader needs more workers, or None if they are not busy all the time."""
    if not _are_workers_busy(host_use) or observation.is_not_python:
        return None
    workers, paste = _suggest_workers(observation, host_use, needed_speedup)
    action = f"Raise the loader workers from {host_use.workers:.0f} to {workers}."
    if host_use.cores is not None and host_use.cores <= workers:
        action = (
            f"Give the job {workers + 1} CPU cores per GPU (it has {host_use.cores:g}) and run {workers} loader "
            "workers, or make each sample cheaper to load."
        )
    return HostCause("workers", " for its data loader", _describe_cpu(host_use), action, paste, workers)


def _slow_storage(observation: Observation, host_use: HostUse) -> HostCause | None:
    """Return the diagnosis that storage starves the GPU, or None unless the job is often blocked on I/O."""
    blocked_share = host_use.blocked / max(host_use.workers, 1)
    iowait_pct = observation.surroundings.mean_load("iowait_pct") or 0
    iowait_cores = iowait_pct / 100 * (observation.tracks[0].host.cpus or 0)
    evidence = _describe_cpu(host_use)
    if blocked_share >= BLOCKED_SHARE:
        evidence += f"; blocked on I/O in {percent(min(100 * blocked_share, 100))} of the readings"
    elif host_use.blocked and iowait_cores >= IOWAIT_CORES * len(observation.tracks):
        evidence += f"; the host waits for I/O {percent(iowait_pct)} of its time"
    else:
        return None
    if read_mibs := observation.surroundings.mean_load("disk_read_mibs"):
        evidence += f"; the disks deliver {rate(read_mibs)}"
    action = (
        "Copy the data to a local disk or to /dev/shm, or pack small files into shards. More workers will do little."
    )
    return HostCause("storage", " for storage", evidence, action)


def _busy_main_thread(
    observation: Observation, host_use: HostUse, idle_share: float, profile_command: str | None
) -> HostCause | None:
    """Return the diagnosis that the main thread starves the GPU, or None unless it is busy while the GPU idles."""
    # A main thread spins while the GPU works, so it must also be busy for much of the GPU's idle time.
    gpu_busy_share = 1 - idle_share
    if host_use.main_cpu_pct < 100 * (gpu_busy_share + BUSY_IN_GAPS_SHARE * idle_share):
        return None
    action = PROFILE_MAIN_THREAD
    if not host_use.workers and observation.settings.value("workers") == 0:
        workers, paste = first_workers(observation)
        action = "It is set to have no loader workers, so it loads each batch itself. Give it some."
        return HostCause("main-thread", " for its main thread", _describe_cpu(host_use), action, paste, workers)
    if not host_use.workers and not observation.is_not_python:
        action = "It has no loader workers. If it loads its own data, give the DataLoader some; else profile it."
    return HostCause("main-thread", " for its main thread", _describe_cpu(host_use), action, profile_command)
