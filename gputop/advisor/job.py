"""One job through a session."""

from collections import deque
from typing import NamedTuple

from gputop.samples import Placement, Process, Usage

CPU_READINGS_KEPT = 8  # about the last 15 s


class HostUse(NamedTuple):
    """A job's use of the CPU, for one of its GPU processes on average."""

    main_cpu_pct: float
    workers: float
    workers_cpu_pct: float
    busy_workers: float
    cores: float | None


class Job:
    def __init__(self, job_id: str, host: str | None) -> None:
        self.id, self.host = job_id, host
        self.processes: list[Process] = []
        self.usage: dict[int, Usage] = {}
        self.placements: list[Placement] = []
        self.gpus_used: set[int] = set()
        self.ended_s: float | None = None
        self.busy_at_s: float | None = None
        self.grew_at_s: float | None = None
        self.memory_peak_bytes = 0  # of one process on one GPU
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
        return [pid for process in self.processes for pid in (process.pid, *process.worker_pids)]

    @property
    def commands(self) -> list[str]:
        return list(dict.fromkeys(process.command for process in self.processes if process.command))

    @property
    def slurm_job(self) -> str | None:
        return next((process.slurm_job for process in self.processes if process.slurm_job), None)

    def update(self, time_s: float, processes: list[Process], usage: list[Usage], placements: list[Placement]) -> None:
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
        on_gpu = {placed.pid for placed in placements}
        measured = [entry for entry in usage if entry.pid in on_gpu and entry.cpu_pct is not None]
        if measured:
            rows = [(u.cpu_pct or 0, u.workers or 0, u.workers_cpu_pct or 0, u.busy_workers or 0) for u in measured]
            main, workers, workers_cpu, busy = (sum(column) / len(measured) for column in zip(*rows))
            cores = measured[0].cores
            self._host_use.append(HostUse(main, workers, workers_cpu, busy, cores and cores / len(measured)))

    @property
    def host_use(self) -> HostUse | None:
        if not self._host_use:
            return None
        main, _, workers_cpu, busy = (sum(c) / len(c) for c in zip(*(use[:4] for use in self._host_use)))
        return self._host_use[-1]._replace(main_cpu_pct=main, workers_cpu_pct=workers_cpu, busy_workers=busy)
