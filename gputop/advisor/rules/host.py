"""Why a job's host cannot keep its GPU fed. More workers cure only one of the causes."""

from math import ceil
from typing import NamedTuple

from gputop.advisor.observation import Observation
from gputop.advisor.rules.waste import profiler
from gputop.advisor.session.job import HostUse, Job
from gputop.commandline import workers_option
from gputop.units import count, percent, rate

PEGGED_SHARE = 0.6  # of the workers
EVERY_CORE_SHARE = 0.85  # more workers than cores each look half idle, yet together take all there is
THROTTLED_PCT = 25
HOST_FULL_PCT, HELD_DOWN_PCT = 95, 65
BLOCKED_SHARE = 0.3
IOWAIT_CORES = 0.4  # of the host's, for each GPU of the job
BUSY_IN_GAPS = 0.6  # a main thread spins while the GPU works, so only what it takes beyond that tells anything


class Cause(NamedTuple):
    name: str
    title: str  # follows "The GPU waits 40% of the time"
    evidence: str
    action: str
    paste: str | None = None
    workers: int | None = None
    cores: int | None = None


def find_cause(seen: Observation, waiting: float, gain: float, loader_cleared: bool = False) -> Cause:
    """`waiting` is the GPU's idle share of the time, and `gain` how much faster the host would have to be."""
    job, host = seen.job, seen.job.host_use if seen.job else None
    profile = profiler(seen, job.root if job else None)
    if loader_cleared and seen.step:
        step = seen.step
        shares = f"{percent(step.pct(step.data_wait_s))} for data, and {percent(step.pct(step.other_s))}"
        action = "Profile it, and move what it does between steps elsewhere. More workers will not help."
        evidence = f"its steps wait {shares} of their time is outside the passes and the optimizer"
        return Cause("main-thread", " for its main thread", evidence, action, profile)
    if job and host:
        found = _short_of_cpu(seen, job, host, gain) or _workers(seen, host, gain) or _storage(seen, host)
        if found := found or _main_thread(seen, host, waiting, profile):
            return found
    return Cause(
        "unknown",
        "; the cause is unknown",
        _cpu_seen(host) if host else "a log does not show the CPU; `gputop advise` beside the running job does",
        "Find what the host does in the gaps: loading, storage, evaluation or saving. A server may just lack requests.",
        profile,
    )


def _cpu_seen(host: HostUse) -> str:
    main = f"CPU: main process {percent(host.main_cpu_pct)}"
    if not host.workers:
        return f"{main}, no loader workers"
    return f"{main}, {count(round(host.workers), 'worker')} at {percent(host.workers_cpu_pct / host.workers)} each"


def _are_pegged(host: HostUse) -> bool:
    return bool(host.workers) and host.busy_workers >= PEGGED_SHARE * host.workers


def _more_workers(seen: Observation, host: HostUse, gain: float) -> tuple[int, str]:
    workers = max(2 * ceil(host.workers_cpu_pct / 100 * gain / 2), round(host.workers) + 1)
    option = seen.from_commands(workers_option)
    return workers, f"{option[0]}{workers}" if option else f"DataLoader(..., num_workers={workers}, pin_memory=True)"


def _short_of_cpu(seen: Observation, job: Job, host: HostUse, gain: float) -> Cause | None:
    used_cores = (host.main_cpu_pct + host.workers_cpu_pct) / 100
    usage = next(iter(job.usage.values()))
    quota = next((each.quota_cores for each in job.usage.values() if each.quota_cores), None)
    host_cpus = seen.tracks[0].host.cpus
    confined = bool(usage.cores and host_cpus and usage.cores < host_cpus)
    takes_all = host.cores is not None and used_cores >= EVERY_CORE_SHARE * host.cores
    each_pct = host.workers_cpu_pct / host.workers if host.workers else 0
    loader_takes_all = takes_all and host.workers_cpu_pct >= host.main_cpu_pct
    held_down = _are_pegged(host) and each_pct < HELD_DOWN_PCT
    if host.throttled_pct >= THROTTLED_PCT or (takes_all and quota and quota == usage.cores):
        limit = f"its CPU quota of {quota:g} cores" if quota else "its CPU quota"
        limit += f" ran out in {percent(host.throttled_pct)} of its periods" if host.throttled_pct else " is used up"
        remedy, confined = "Raise the container's CPU limit to", True
    elif loader_takes_all and confined:
        limit = f"it takes all of the {usage.cores:g} cores that it may run on"
        remedy = "Raise --cpus-per-task to" if job.slurm_job else "Widen its CPU affinity to"
    elif loader_takes_all and each_pct < HELD_DOWN_PCT:
        limit, remedy = "it takes every core of the host", "Move to a host with"
    elif held_down and (seen.around.load("cpu_pct") or 0) >= HOST_FULL_PCT:
        limit, remedy = (
            "other work takes the rest of the host's cores",
            "Stop the host's other work, so that the job has",
        )
    else:
        return None
    cores = max(ceil(used_cores * gain), ceil(host.cores or 0) + 1 if takes_all else 0)
    action = f"{remedy} {count(cores, 'CPU core')} per GPU"
    cause = Cause("cpu-quota", ", short of CPU cores", f"{_cpu_seen(host)}; {limit}", "", cores=cores)
    too_few = each_pct >= 100 * EVERY_CORE_SHARE or (not confined and host.workers_cpu_pct * gain > 100 * host.workers)
    if too_few and not seen.is_other_program:  # they could not use the new cores
        workers, paste = _more_workers(seen, host, gain)
        action += f", and only then raise the loader workers to {workers}."
        return cause._replace(action=action, paste=paste, workers=workers)
    return cause._replace(action=f"{action}, or make each sample cheaper to load. More workers will not help.")


def _workers(seen: Observation, host: HostUse, gain: float) -> Cause | None:
    if not _are_pegged(host) or seen.is_other_program:
        return None
    workers, paste = _more_workers(seen, host, gain)
    action = f"Raise the loader workers from {host.workers:.0f} to {workers}."
    if host.cores is not None and host.cores <= workers:
        action = (
            f"Give the job {workers + 1} CPU cores per GPU (it has {host.cores:g}) and run {workers} loader workers, "
            "or make each sample cheaper to load."
        )
    return Cause("workers", " for its data loader", _cpu_seen(host), action, paste, workers)


def _storage(seen: Observation, host: HostUse) -> Cause | None:
    blocked = host.blocked / max(host.workers, 1)
    iowait_pct, read_mibs = seen.around.load("iowait_pct") or 0, seen.around.load("disk_read_mibs")
    iowait_cores = iowait_pct / 100 * (seen.tracks[0].host.cpus or 0)
    if blocked >= BLOCKED_SHARE:
        sign = f"blocked on I/O in {percent(min(100 * blocked, 100))} of the readings"
    elif host.blocked and iowait_cores >= IOWAIT_CORES * len(seen.tracks):
        sign = f"the host waits for I/O {percent(iowait_pct)} of its time"
    else:
        return None
    return Cause(
        "storage",
        " for storage",
        f"{_cpu_seen(host)}; {sign}" + (f"; the disks deliver {rate(read_mibs)}" if read_mibs else ""),
        "Copy the data to a local disk or to /dev/shm, or pack small files into shards. More workers will do little.",
    )


def _main_thread(seen: Observation, host: HostUse, waiting: float, profile: str | None) -> Cause | None:
    if host.main_cpu_pct < 100 * (1 - waiting + BUSY_IN_GAPS * waiting):
        return None
    action = "Profile it, and move what it does between steps elsewhere. More workers will not help."
    if not host.workers and not seen.is_other_program:
        action = "It has no loader workers. If it loads its own data, give the DataLoader some; else profile it."
    return Cause("main-thread", " for its main thread", _cpu_seen(host), action, profile)
