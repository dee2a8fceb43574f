"""The processes of one tick, with those that have just ended and left a probe's last report."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.collectors.jobs.probes import Heard
from gputop.samples import Gpu, Placement, Probe, Process, Usage


class ProcessList(NamedTuple):
    processes: tuple[Process, ...] = ()
    usage: tuple[Usage, ...] = ()
    placements: tuple[Placement, ...] = ()
    probes: tuple[Probe, ...] = ()


def index_of(uuid: str | None, gpus: Sequence[Gpu]) -> int | None:
    """torch leaves out the GPU- or MIG- at the start, so the probe says GPU- of an instance too."""
    known = ((name, gpu.device.index) for gpu in gpus for name in (gpu.device.uuid, *(mig.uuid for mig in gpu.mig)))
    bare = uuid and uuid.removeprefix("GPU-").removeprefix("MIG-")
    return next((index for name, index in known if name and bare == name[4:]), None)


def with_ended(
    census: ProcessList,
    before: ProcessList,
    glimpsed: Mapping[int, Sequence[Process]],
    ended: Sequence[Heard],
    gpus: Sequence[Gpu],
) -> ProcessList:
    """Each comes with the best record of it and of its job: from the census `before`, a glimpse, or its stand-in."""
    now, then = ({process.pid: process for process in each.processes} for each in (census, before))
    gone: dict[int, Process] = {}
    probes = []
    for heard in ended:
        if heard.pid in then and heard.could_be(then[heard.pid]):
            job = [process for process in before.processes if process.job == then[heard.pid].job]
        elif heard.pid in glimpsed and heard.could_be(glimpsed[heard.pid][-1]):
            job = list(glimpsed[heard.pid])
        else:
            job = [heard.stand_in]
        if heard.pid not in now or heard.could_be(now[heard.pid]):  # the driver may list it for a while yet
            gone |= {process.pid: process for process in job}
            probes.append(heard.probe)
    processes, usage = gone | now, {entry.pid: entry for entry in census.usage}
    left = [placed for placed in before.placements if placed.pid in gone and placed.pid not in now]
    placed_pids = {placed.pid for placed in (*census.placements, *left)}
    told = {facts.pid: index_of(facts.gpu_uuid, gpus) for facts, _ in probes if facts.pid not in placed_pids}
    left += [Placement(pid, index, attribution="probe") for pid, index in told.items() if index is not None]
    return ProcessList(
        tuple(processes.values()),
        tuple(usage.get(pid, Usage(pid)) for pid in processes),
        (*census.placements, *(placed._replace(memory_bytes=None, util_pct=None) for placed in left)),
        (*census.probes, *probes),
    )
