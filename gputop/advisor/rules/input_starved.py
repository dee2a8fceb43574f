"""A GPU that rests between steps is waiting for the host, most often for its data loader."""

from collections.abc import Mapping
from math import ceil

from gputop.advisor.advice import Advice, Estimate
from gputop.advisor.job import HostUse
from gputop.advisor.observation import Observation
from gputop.commandline import workers_option
from gputop.units import count, duration, percent

RULE = "input-starved"
MIN_GAPS = 4
MIN_GAP_SHARE = 0.15
MAX_GAP_S = 120  # longer ones lie between runs, not between steps
WARNING_GAP_SHARE = 0.3
PEGGED_SHARE = 0.6  # of the workers
PEGGED_CORES_SHARE = 0.85  # more workers than cores each look half idle, yet together take all there is
HIDDEN_GAPS_UTIL_PCT = 70  # steps shorter than the driver's samples blur their gaps into a low, even level
MAX_WORKER_FACTOR = 4  # beyond this, storage or memory is likely to give out first


def input_starved(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if obstacle := seen.obstacle(RULE):
        return obstacle
    util_pct, gaps = max(seen.util_pct or 0, 0.1), seen.gaps
    host = seen.job.host_use if seen.job else None
    pegged = host is not None and _workers_pegged(host) and not seen.is_other_program
    if gaps and gaps.runs >= MIN_GAPS and MIN_GAP_SHARE <= gaps.share <= gaps.runs * MAX_GAP_S / seen.window_s:
        waiting, best_gain = gaps.share, gaps.busy_pct / util_pct
        evidence = (
            f"{gaps.runs} gaps in {duration(seen.window_s)}: "
            f"{percent(gaps.busy_pct)} when busy, {percent(util_pct)} on average"
        )
    elif pegged and util_pct < HIDDEN_GAPS_UTIL_PCT:
        waiting, best_gain, evidence = 1 - util_pct / 100, 100 / util_pct, seen.load_seen
    else:
        verdict = "the gaps in utilization are few" if gaps else "no gaps in utilization"
        return Advice(RULE, "info", f"Not the limit: {verdict}", (seen.load_seen,))

    best_gain = max(best_gain, 1)
    if host and pegged:
        return _more_workers(seen, host, waiting, best_gain, evidence)
    return Advice(
        RULE,
        "warning" if waiting >= WARNING_GAP_SHARE else "suggestion",
        f"The GPU waits {percent(100 * waiting)} of the time; the cause is unknown",
        (evidence, _cpu_seen(host) if host else "nothing is known of the job's use of the CPU"),
        "Find what the host does in the gaps: loading, storage, evaluation or saving. A server may just lack requests.",
        f"py-spy top --subprocesses --pid {seen.job.root.pid}"
        if seen.job and seen.job.root.command and not seen.is_other_program
        else None,
        confidence="medium" if host else "low",
        effect={"speedup": Estimate(best_gain**0.5, 1, best_gain)},
    )


def _workers_pegged(host: HostUse) -> bool:
    if not host.workers:
        return False
    take_every_core = host.cores is not None and host.workers_cpu_pct >= 100 * PEGGED_CORES_SHARE * host.cores
    return host.busy_workers >= PEGGED_SHARE * host.workers or take_every_core


def _cpu_seen(host: HostUse) -> str:
    main = f"CPU: main process {percent(host.main_cpu_pct)}"
    if not host.workers:
        return f"{main}, no loader workers"
    return f"{main}, {count(round(host.workers), 'worker')} at {percent(host.workers_cpu_pct / host.workers)} each"


def _more_workers(seen: Observation, host: HostUse, waiting: float, best_gain: float, evidence: str) -> Advice:
    best_gain = min(best_gain, MAX_WORKER_FACTOR)
    running = min(host.workers, host.cores or host.workers)
    workers = max(2 * ceil(running * best_gain / 2), round(host.workers))
    option = seen.from_commands(workers_option)
    action = f"Raise the loader workers from {host.workers:.0f} to {workers}."
    if host.cores is not None and host.cores <= workers:
        action = (
            f"Give the job {workers + 1} CPU cores per GPU (it has {host.cores:g}) and run {workers} loader workers, "
            "or make each sample cheaper to load."
        )
    return Advice(
        RULE,
        "warning" if waiting >= WARNING_GAP_SHARE else "suggestion",
        f"The GPU waits {percent(100 * waiting)} of the time for its data loader",
        (evidence, _cpu_seen(host)),
        action,
        f"{option[0]}{workers}" if option else f"DataLoader(..., num_workers={workers}, pin_memory=True)",
        confidence="high" if seen.gaps else "medium",
        suggest={"workers": workers},
        effect={"speedup": Estimate(best_gain**0.75, best_gain**0.4, best_gain)},
    )
