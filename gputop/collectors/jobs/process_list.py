"""The processes of one sample, including those that have just ended and left a probe's final report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.jobs.probes import ProbeReport
from gputop.samples import Gpu, Placement, Probe, Process, Usage


class ProcessList(NamedTuple):
    """The fields of a Sample that describe its processes."""

    processes: tuple[Process, ...] = ()
    usage: tuple[Usage, ...] = ()
    placements: tuple[Placement, ...] = ()
    probes: tuple[Probe, ...] = ()


def gpu_index_of(uuid: str | None, gpus: Sequence[Gpu]) -> int | None:
    """Return the index of the GPU that has this UUID, or whose MIG instance has it.

    The prefix is ignored: torch leaves it out, so a UUID reported from inside a job is given GPU- even where the driver
    has MIG-.
    """
    if not uuid:
        return None
    for gpu in gpus:
        known_uuids = [gpu.device.uuid, *(instance.uuid for instance in gpu.mig)]
        if any(known and _without_prefix(known) == _without_prefix(uuid) for known in known_uuids):
            return gpu.device.index
    return None


def _without_prefix(uuid: str) -> str:
    return uuid.removeprefix("GPU-").removeprefix("MIG-")


def with_ended_processes(
    current: ProcessList,
    previous: ProcessList,
    starting_jobs: Mapping[int, Sequence[Process]],
    final_reports: Sequence[ProbeReport],
    gpus: Sequence[Gpu],
) -> ProcessList:
    """Return `current` with the jobs added that have just ended and left a final report from gputop's probe in them.

    This keeps the report in the same sample as its job's processes. `previous` is the list of the sample before.
    `starting_jobs` has, by pid, the jobs that were seen under `gputop run` before they used a GPU.
    """
    running = {process.pid: process for process in current.processes}
    ended: dict[int, Process] = {}
    probes = []
    for report in final_reports:
        # The driver may still list a process that has ended. But if another process has its pid, drop the report.
        if report.pid not in running or report.could_be_from(running[report.pid]):
            ended |= {process.pid: process for process in _job_of_ended(report, previous, starting_jobs)}
            probes.append(report.probe)
    no_longer_listed = ended.keys() - running.keys()
    placements = list(current.placements)
    for placement in previous.placements:
        if placement.pid in no_longer_listed:
            placements.append(placement._replace(memory_bytes=None, util_pct=None))
    placements += _placements_from_probes(probes, {placement.pid for placement in placements}, gpus)
    processes = ended | running
    usage_by_pid = {usage.pid: usage for usage in current.usage}
    return ProcessList(
        tuple(processes.values()),
        tuple(usage_by_pid.get(pid, Usage(pid)) for pid in processes),
        tuple(placements),
        (*current.probes, *probes),
    )


def _job_of_ended(
    report: ProbeReport, previous: ProcessList, starting_jobs: Mapping[int, Sequence[Process]]
) -> Sequence[Process]:
    """Return the processes of the job that wrote a final report and has since ended.

    They come from the previous sample if it had the writer, or else from the jobs seen starting under `gputop run`,
    whose last process is the writer. Failing both, the report's own stand-in for its process is used.
    """
    writer = next((process for process in previous.processes if process.pid == report.pid), None)
    if writer and report.could_be_from(writer):
        return [process for process in previous.processes if process.job == writer.job]
    job = starting_jobs.get(report.pid)
    if job and report.could_be_from(job[-1]):
        return job
    return [report.fallback_process]


def _placements_from_probes(probes: Sequence[Probe], placed_pids: set[int], gpus: Sequence[Gpu]) -> list[Placement]:
    """Return a placement for each process on the GPU that gputop's probe inside it reported, except `placed_pids`."""
    placements = []
    for facts, _ in probes:
        index = gpu_index_of(facts.gpu_uuid, gpus)
        if facts.pid not in placed_pids and index is not None:
            placements.append(Placement(facts.pid, index, attribution="probe"))
    return placements
