"""One job through a session."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from gputop.advisor.session.steps import StepLog
from gputop.samples import Placement, Probe, Process, Usage

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog

T = TypeVar("T")
CPU_READINGS_KEPT = 8  # about the last 15 s
AWAKE_CPU_PCT = 10  # a notebook kernel or an idle server takes a few percent
WRITING_MIBS = 0.5  # more than any log
OWN_CORES_MARGIN = 1.15


class HostUse(NamedTuple):
    """A job's use of the host, for one of its GPU processes on average."""

    main_cpu_pct: float
    workers_cpu_pct: float
    busy_workers: float
    blocked: float
    throttled_pct: float
    workers: float
    cores: float | None


class Job:
    def __init__(self, job_id: str, host: str | None, began_s: float) -> None:
        self.id, self.host, self.began_s = job_id, host, began_s
        self.processes: list[Process] = []
        self.usage: dict[int, Usage] = {}
        self.placements: list[Placement] = []
        self.gpus_used: set[int] = set()
        self.ended_s: float | None = None
        self.busy_at_s: float | None = None
        self.grew_at_s: float | None = None
        self.settled = False  # it has been seen in a stable phase, so its memory had reached its level
        self.awake_at_s: float | None = None  # it last used the CPU
        self.wrote_at_s: float | None = None
        self.compiled_at_s: float | None = None
        self.memory_peak_bytes = 0  # of one process on one GPU
        self.steps: StepLog | None = None  # from its probes
        self.server: ServerLog | None = None
        self._read: dict[object, object] = {}
        self._memory_bytes: int | None = None
        self._host_use: deque[HostUse] = deque(maxlen=CPU_READINGS_KEPT)

    @property
    def root(self) -> Process:
        return self.processes[0]

    @property
    def gpus(self) -> list[int]:
        return sorted({placed.gpu for placed in self.placements} or self.gpus_used)

    @property
    def pids(self) -> list[int]:
        return [pid for process in self.processes for pid in (process.pid, *process.worker_pids) if pid >= 0]

    @property
    def probes(self) -> list[Probe]:
        return self.steps.probes if self.steps else []

    @property
    def commands(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (process.command or process.traits for process in self.processes))))

    def from_commands(self, read: Callable[[str], T | None]) -> T | None:
        """The first answer that `read` has for one of them."""
        if read not in self._read:
            self._read[read] = next(filter(None, map(read, self.commands)), None)
        return cast("T | None", self._read[read])

    @property
    def slurm_job(self) -> str | None:
        return next((process.slurm_job for process in self.processes if process.slurm_job), None)

    def update(self, time_s: float, processes: list[Process], usage: list[Usage], placements: list[Placement]) -> None:
        if processes != self.processes:
            self._read.clear()
        self.processes, self.placements, self.ended_s = processes, placements, None
        self.usage = {entry.pid: entry for entry in usage}
        self.gpus_used.update(placed.gpu for placed in placements)
        if any(placed.util_pct for placed in placements):
            self.busy_at_s = time_s
        memory_bytes = sum(placed.memory_bytes or 0 for placed in placements)
        if self._memory_bytes is not None and memory_bytes > self._memory_bytes:
            self.grew_at_s = time_s
        self._memory_bytes = memory_bytes
        self.memory_peak_bytes = max([self.memory_peak_bytes, *(placed.memory_bytes or 0 for placed in placements)])
        if any((u.cpu_pct or 0) + (u.workers_cpu_pct or 0) >= AWAKE_CPU_PCT for u in usage):
            self.awake_at_s = time_s
        if any((u.write_mibs or 0) >= WRITING_MIBS for u in usage):
            self.wrote_at_s = time_s
        if any((u.compiler_cpu_pct or 0) >= AWAKE_CPU_PCT for u in usage):
            self.compiled_at_s = self.awake_at_s = time_s
        on_gpu = {placed.pid for placed in placements} or {each.facts.pid for each in self.probes}
        if measured := [entry for entry in usage if entry.pid in on_gpu and entry.cpu_pct is not None]:
            self._host_use.append(_host_use(measured))

    @property
    def host_use(self) -> HostUse | None:
        if not self._host_use:
            return None
        *loads, _, _ = zip(*self._host_use)
        return HostUse._make([*(sum(load) / len(load) for load in loads), *self._host_use[-1][-2:]])

    def processes_on(self, gpu: int) -> list[Process]:
        """A rank may open a small context on GPU 0 too, so each counts for the GPU where it holds most."""
        by_size = sorted(self.placements, key=lambda placed: placed.memory_bytes or 0)
        home = {placed.pid: placed.gpu for placed in by_size}
        here = {placed.pid for placed in self.placements if placed.gpu == gpu}
        pids = {pid for pid in here if home[pid] == gpu} or here
        return [process for process in self.processes if process.pid in pids]


def _host_use(usage: list[Usage]) -> HostUse:
    rows = [(u.cpu_pct, u.workers_cpu_pct, u.busy_workers, u.blocked, u.throttled_pct, u.workers) for u in usage]
    means = [sum(filter(None, column)) / len(usage) for column in zip(*rows)]
    cores = usage[0].cores
    # Ranks share their cores unless each is bound to its own, which shows once they take more than one set holds.
    if cores and (means[0] + means[1]) * len(usage) <= 100 * OWN_CORES_MARGIN * cores:
        cores /= len(usage)
    return HostUse._make([*means, cores])
