"""One job through a session."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from gputop.advisor.session.settings import Settings
from gputop.advisor.session.step_rates import StepRates
from gputop.advisor.session.steps import StepLog
from gputop.samples import Placement, Probe, Process, Usage
from gputop.samples.settings import JobSettings
from gputop.settings.resolve import settings_in

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog
    from gputop.advisor.session.profile import Profile
    from gputop.advisor.session.progress import Progress
    from gputop.samples.progress import JobProgress

T = TypeVar("T")
CPU_READINGS_KEPT = 8  # about the last 15 s
AWAKE_CPU_PCT = 10  # a notebook kernel or an idle server takes a few percent
WRITING_MIBS = 0.5  # more than any log
RSS_GROWTH_SHARE = 1.1  # host memory that grows by this factor is being filled, as with a data set
OWN_CORES_MARGIN = 1.15  # ranks that together use this many times one rank's cores cannot be sharing them


class HostUse(NamedTuple):
    """A job's use of the host's CPUs, averaged over its GPU processes. See `Usage` for what the fields mean."""

    main_cpu_pct: float
    workers_cpu_pct: float
    busy_workers: float
    blocked: float
    throttled_pct: float
    workers: float
    cores: float | None


_AVERAGED = ("main_cpu_pct", "workers_cpu_pct", "busy_workers", "blocked", "throttled_pct")


class Job:
    """A job on one host: its processes, the GPUs that they use, and when it last showed each sign of life."""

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
        self.asleep_at_s = began_s  # it last used next to no CPU
        self.rss_grew_at_s = began_s  # its host memory last reached a clearly higher level
        self.step_rates = StepRates()  # from its output
        self.memory_peak_bytes = 0  # of one process on one GPU
        self.steps: StepLog | None = None  # from its probes
        self.profile: Profile | None = None  # from its stacks
        self.server: ServerLog | None = None
        self.progress: Progress | None = None  # from its output
        self.ending: JobProgress | None = None  # the record that says how it ended, once its processes have gone
        self.settings_record: JobSettings | None = None  # read from its process and its files
        self._command_cache: dict[object, object] = {}
        self._rss_level_bytes = 0
        self._memory_bytes: int | None = None
        self._host_use: deque[HostUse] = deque(maxlen=CPU_READINGS_KEPT)

    @property
    def root(self) -> Process:
        """The job's first process: its launcher, if it has one."""
        return self.processes[0]

    @property
    def gpus(self) -> list[int]:
        """The indices of the GPUs that the job is on or, if it is on none now, of all that it has used."""
        return sorted({placed.gpu for placed in self.placements} or self.gpus_used)

    @property
    def pids(self) -> list[int]:
        """The pids of the job's processes and their workers, without the negative ones that stand in for unknown."""
        return [pid for process in self.processes for pid in (process.pid, *process.worker_pids) if pid >= 0]

    @property
    def probes(self) -> list[Probe]:
        """The latest report from gputop's PyTorch probe in each of the job's processes that has one."""
        return self.steps.probes if self.steps else []

    @property
    def commands(self) -> list[str]:
        """The distinct command lines of the job's processes.

        For a command that is withheld, it gives the process's `traits`: fixed words that the rules read in its place.
        """
        return list(dict.fromkeys(filter(None, (process.command or process.traits for process in self.processes))))

    def from_commands(self, read: Callable[[str], T | None]) -> T | None:
        """Return the first true result of `read` on the job's command lines. It is cached until they change."""
        if read not in self._command_cache:
            self._command_cache[read] = next(filter(None, map(read, self.commands)), None)
        return cast("T | None", self._command_cache[read])

    @property
    def settings(self) -> Settings:
        """The job's settings. Where no sample has had a record of them, they come from its command lines alone."""
        return Settings(self.settings_record or settings_in(*self.commands))

    @property
    def slurm_job(self) -> str | None:
        return next((process.slurm_job for process in self.processes if process.slurm_job), None)

    def update(self, time_s: float, processes: list[Process], usage: list[Usage], placements: list[Placement]) -> None:
        """Take the job's processes, their use of the host, and their use of each GPU (`placements`) from a sample."""
        if processes != self.processes:
            self._command_cache.clear()
        self.processes, self.placements, self.ended_s = processes, placements, None
        self.usage = {entry.pid: entry for entry in usage}
        self._add_gpu_use(time_s, placements)
        self._add_signs_of_life(time_s, usage)
        gpu_pids = {placed.pid for placed in placements} or {probe.facts.pid for probe in self.probes}
        if measured := [entry for entry in usage if entry.pid in gpu_pids and entry.cpu_pct is not None]:
            self._host_use.append(_mean_host_use(measured))

    def _add_gpu_use(self, time_s: float, placements: list[Placement]) -> None:
        """Record which GPUs the job uses, whether it is busy on them, and how much of their memory it holds."""
        self.gpus_used.update(placed.gpu for placed in placements)
        if any(placed.util_pct for placed in placements):
            self.busy_at_s = time_s
        sizes_bytes = [placed.memory_bytes or 0 for placed in placements]
        memory_bytes = sum(sizes_bytes)
        if self._memory_bytes is not None and memory_bytes > self._memory_bytes:
            self.grew_at_s = time_s
        self._memory_bytes = memory_bytes
        self.memory_peak_bytes = max([self.memory_peak_bytes, *sizes_bytes])

    def _add_signs_of_life(self, time_s: float, usage: list[Usage]) -> None:
        """Record the time if any of the job's processes uses the CPU, writes to disk, compiles or fills its RAM."""
        for entry in usage:
            if (entry.cpu_pct or 0) + (entry.workers_cpu_pct or 0) >= AWAKE_CPU_PCT:
                self.awake_at_s = time_s
            if (entry.write_mibs or 0) >= WRITING_MIBS:
                self.wrote_at_s = time_s
            if (entry.compiler_cpu_pct or 0) >= AWAKE_CPU_PCT:
                self.compiled_at_s = self.awake_at_s = time_s
        if self.awake_at_s != time_s:
            self.asleep_at_s = time_s
        rss_bytes = sum(entry.rss_bytes or 0 for entry in usage)
        if rss_bytes > RSS_GROWTH_SHARE * self._rss_level_bytes:
            self._rss_level_bytes, self.rss_grew_at_s = rss_bytes, time_s

    @property
    def host_use(self) -> HostUse | None:
        """The job's use of the host, averaged over the last few readings. Workers and cores are the latest."""
        if not self._host_use:
            return None
        means = {field: sum(getattr(use, field) for use in self._host_use) / len(self._host_use) for field in _AVERAGED}
        return self._host_use[-1]._replace(**means)

    def processes_on(self, gpu: int) -> list[Process]:
        """Return the job's processes that hold most of their memory on that GPU, or else any that are on it.

        Every rank may open a small context on GPU 0 too, which does not make it GPU 0's rank.
        """
        smallest_first = sorted(self.placements, key=lambda placed: placed.memory_bytes or 0)
        main_gpu_by_pid = {placed.pid: placed.gpu for placed in smallest_first}
        pids_on_gpu = {placed.pid for placed in self.placements if placed.gpu == gpu}
        pids = {pid for pid in pids_on_gpu if main_gpu_by_pid[pid] == gpu} or pids_on_gpu
        return [process for process in self.processes if process.pid in pids]


def _mean_host_use(usage: list[Usage]) -> HostUse:
    """Return the mean use of the host by these processes. An unknown value counts as zero."""

    def mean_of(field: str) -> float:
        return sum(getattr(entry, field) or 0 for entry in usage) / len(usage)

    main_cpu_pct, workers_cpu_pct, cores = mean_of("cpu_pct"), mean_of("workers_cpu_pct"), usage[0].cores
    # `cores` is what the first process may use. The processes are taken to share those cores, unless together they
    # use more CPU than that, which shows that each is bound to cores of its own.
    total_cpu_pct = (main_cpu_pct + workers_cpu_pct) * len(usage)
    if cores and total_cpu_pct <= 100 * OWN_CORES_MARGIN * cores:
        cores /= len(usage)
    return HostUse(
        main_cpu_pct=main_cpu_pct,
        workers_cpu_pct=workers_cpu_pct,
        busy_workers=mean_of("busy_workers"),
        blocked=mean_of("blocked"),
        throttled_pct=mean_of("throttled_pct"),
        workers=mean_of("workers"),
        cores=cores,
    )
