"""Turn the pids that the driver lists, and those with a probe, into processes, jobs and their use of the host."""

import re
import time
from collections.abc import Sequence

from gputop.collectors.jobs.attribution import Attributor
from gputop.collectors.jobs.git import CommitCache, commit_of
from gputop.collectors.jobs.grouping import group_into_jobs, group_of, programs_of, rank_of, slurm_job_of
from gputop.collectors.jobs.probes import ProbeReader
from gputop.collectors.jobs.process_list import ProcessList, with_ended_processes
from gputop.collectors.jobs.proctree import LOADER_WORKER_NAME, LocalProcess, ProcessTree
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.privacy.redact import mask_command, printable
from gputop.samples import Gpu, Placement, Process, Usage

BUSY_WORKER_PCT = 60  # of one core
COMPILER = re.compile(r"(?:^|/)(?:ptxas|nvcc|cicc|cc1plus|cc1|ninja|gcc|g\+\+|c\+\+)$|_inductor[/.]compile_worker")
MAX_STARTING_JOBS = 256


class ProcessReader:
    """Reads the processes that are on a GPU or have gputop's probe inside them, with their launchers and workers."""

    def __init__(self, own_namespace: bool, attached_pid: int | None = None, since_s: float | None = None) -> None:
        """`own_namespace` says that gputop runs in a container's pid namespace, where the driver's pids may differ.

        `attached_pid` is the process that the user asked to watch. Reports from gputop's probes inside jobs are ignored
        if the job had ended by `since_s`, which defaults to now.
        """
        self.watched_jobs: list[WatchedJob] = []  # as of the last read. The list is replaced, and never changed
        self._attached_pid = attached_pid
        self._attached_jobs_were_on_gpu = False
        self._tree = ProcessTree()
        self._attributor = Attributor(self._tree, own_namespace, attached_pid)
        self._probes = ProbeReader(self._tree, time.time() if since_s is None else since_s)
        self._previous = ProcessList()
        self._starting_jobs: dict[int, list[Process]] = {}  # by pid: its launcher, if any, and last the process itself
        self._processes: dict[int, Process] = {}
        self._workers: dict[int, list[LocalProcess]] = {}  # by the pid of the process that they work for
        self._grouping_inputs: object = None  # what `_processes` and `_workers` were worked out from

    def read(self, gpus: Sequence[Gpu], driver_entries: Sequence[Placement]) -> ProcessList:
        """Return the processes for a sample, given the GPUs and what their drivers list on them.

        The result includes the reports of gputop's probes inside jobs, and any job that has just ended and left one.
        """
        self._probes.read_files()  # before the scan, so that the scan includes each report's writer if it still runs
        worker_pids = (worker.pid for workers in self._workers.values() for worker in workers)
        tree_changed = self._tree.scan(
            {*self._processes, *worker_pids, *(placement.pid for placement in driver_entries)}
        )
        reports = self._probes.match_reports()
        running_probes = {report.pid: report.probe for report in reports if report.is_alive}
        current = self._list_running(gpus, driver_entries, set(running_probes), tree_changed)
        current = current._replace(probes=tuple(running_probes.values()))
        previous, self._previous = self._previous, current
        if final_reports := [report for report in reports if not report.is_alive]:
            current = with_ended_processes(current, previous, self._starting_jobs, final_reports, gpus)
        self._remember_starting_jobs()
        return current

    def expects_probe(self, pid: int | None) -> bool:
        """Return whether gputop's probe inside a job may yet report, because `gputop run` has a live Python process.

        If `pid` is given, only that process and its descendants count.
        """
        for *_, process in list(self._starting_jobs.values()):  # copied, as another thread may be reading processes
            is_in_scope = pid is None or pid == process.pid or pid in process.ancestors
            if is_in_scope and process.pid in self._tree.by_pid:
                return True
        return False

    def _remember_starting_jobs(self) -> None:
        """Save a description of each new Python process under a `gputop run`.

        It may do its work and end before the next read, and its final report then still needs a process to belong to.
        """
        known_pids = {pid for process in self._processes.values() for pid in (process.pid, *process.worker_pids)}
        command_pids = self._probes.command_pids
        for command in (self._tree.by_pid[pid] for pid in command_pids):
            for process in (command, *self._tree.descendants(command, stop_at=command_pids)):
                remembered = self._starting_jobs.get(process.pid)
                is_remembered = remembered is not None and remembered[-1].started_s == process.started_s
                if process.pid not in known_pids and not is_remembered and process.is_python():
                    self._starting_jobs[process.pid] = self._describe_starting_job(process)
        self._starting_jobs = dict(list(self._starting_jobs.items())[-MAX_STARTING_JOBS:])

    def _describe_starting_job(self, process: LocalProcess) -> list[Process]:
        """Return the records of a new process's launcher, if it has one, and of the process itself, as one job."""
        process.forget_cached_command()
        (job,) = group_into_jobs(self._tree, pids=[process.pid], computing_pids=[process.pid])
        job_id, commit = _job_id(job[0]), commit_of(job[0].pid)
        return [self._describe(member)._replace(job=job_id, git_commit=commit) for member in job]

    def _list_running(
        self, gpus: Sequence[Gpu], driver_entries: Sequence[Placement], probe_pids: set[int], tree_changed: bool
    ) -> ProcessList:
        """Return the running processes, with their use of the host and of the GPUs.

        They are those that the driver lists, and `probe_pids`, in which gputop's probe reports from inside the job. A
        pid of the driver's that matches no process in this container is the host's, and gets a bare record.
        """
        local, unmatched = self._attributor.attribute(gpus, driver_entries, self._probes.gpu_uuids)
        active_pids = {placement.pid for placement in local} | probe_pids
        computing_pids = {placement.pid for placement in local if placement.kind != "graphics"} | probe_pids
        attached_pids = self._attached_pids_without_gpu(active_pids)
        active_pids, computing_pids = active_pids | attached_pids, computing_pids | attached_pids
        inputs = active_pids, computing_pids, probe_pids, self._probes.command_pids
        if tree_changed or inputs != self._grouping_inputs:
            self._grouping_inputs = inputs
            self._regroup(active_pids, computing_pids)
        unmatched = [placement for placement in unmatched if placement.pid not in self._processes]
        host_pids = dict.fromkeys(placement.pid for placement in unmatched)
        return ProcessList(
            (*self._processes.values(), *(Process(pid, f"{pid}@host") for pid in host_pids)),
            (*map(self._usage, self._processes), *map(Usage, host_pids)),
            (*local, *unmatched),
        )

    def _attached_pids_without_gpu(self, active_pids: set[int]) -> set[int]:
        """Return the pids that do the work of the job that the user attached to, if it has never been on a GPU.

        `active_pids` are on a GPU or have gputop's probe inside them. A command of `gputop run` is left to its probe.
        """
        attached = self._tree.by_pid.get(self._attached_pid or 0)
        if attached is None or self._attached_jobs_were_on_gpu or attached.pid in self._probes.command_pids:
            return set()
        programs = programs_of(self._tree, attached)
        family = [attached, *programs, *(below for program in programs for below in self._tree.descendants(program))]
        self._attached_jobs_were_on_gpu = any(member.pid in active_pids for member in family)
        if self._attached_jobs_were_on_gpu:
            return set()
        return {program.pid for program in programs if not program.has_ended()}

    def _regroup(self, active_pids: set[int], computing_pids: set[int]) -> None:
        """Group the processes into jobs again, and rebuild `_processes` and `_workers`.

        `active_pids` are on a GPU, or have gputop's probe reporting from inside them. `computing_pids` are the same,
        without the processes that use a GPU only for graphics.
        """
        for pid in active_pids - self._processes.keys():
            self._tree.by_pid[pid].forget_cached_command()
        jobs = group_into_jobs(self._tree, active_pids, computing_pids)
        non_worker_pids = {process.pid for job in jobs for process in job} | self._probes.command_pids
        graphics_only_pids = active_pids - computing_pids  # a desktop's children are not its workers
        previous_records, self._processes, self._workers = self._processes, {}, {}
        commits = CommitCache()
        for job in jobs:
            known_records = _still_running(previous_records, job)
            # A job keeps its id even when its first rank ends early.
            if first_known := next(iter(known_records.values()), None):
                job_id, commit = first_known.job, first_known.git_commit
            else:
                job_id, commit = _job_id(job[0]), commits.commit_of(job[0].pid)
            for process in job:
                has_workers = process.pid not in graphics_only_pids
                workers = list(self._tree.descendants(process, stop_at=non_worker_pids)) if has_workers else []
                record = known_records.get(process.pid) or self._describe(process)
                self._workers[process.pid] = workers
                self._processes[process.pid] = self._with_run_ancestors(record)._replace(
                    job=job_id, git_commit=commit, worker_pids=tuple(sorted(worker.pid for worker in workers))
                )
        self.watched_jobs = [
            self._watched_job(job, computing_pids)
            for job in jobs
            if any(member.pid in computing_pids for member in job)
        ]

    def _watched_job(self, job: list[LocalProcess], computing_pids: set[int]) -> WatchedJob:
        """Return a job's processes in the form that the readers of its settings, progress and stacks take."""
        records = [self._processes[process.pid] for process in job]
        ranks = [process for process in job if process.pid in computing_pids]
        ranks.sort(key=lambda process: self._processes[process.pid].rank or 0)
        is_attached = any(
            self._attached_pid in (record.pid, *record.worker_pids, *record.ancestors) for record in records
        )
        workers = {process.pid: self._workers[process.pid] for process in job}
        launchers = [process for process in job if process.pid not in computing_pids]
        return WatchedJob(records[0].job, [*launchers, *ranks], ranks, workers, is_opened=is_attached)

    def _with_run_ancestors(self, process: Process) -> Process:
        """Add the `gputop run` command that started a process to its ancestors, in case it has been orphaned."""
        missing = [pid for pid in self._probes.run_ancestors(process.pid) if pid not in process.ancestors]
        return process._replace(ancestors=(*process.ancestors, *missing))

    def _describe(self, process: LocalProcess) -> Process:
        """Return a process's fixed facts, with secrets masked. The caller fills in its job, commit and workers."""
        user, ancestors = process.user, self._tree.ancestors(process)
        slurm_job = slurm_job_of(process, ancestors)
        return Process(
            process.pid,
            job="",
            command=mask_command(process.argv),
            user=printable(user) if user else None,
            started_s=process.started_s,
            ancestors=tuple(ancestor.pid for ancestor in ancestors),
            rank=rank_of(process),
            container=process.cgroups.container,
            slurm_job=printable(slurm_job) if slurm_job else None,
            group=group_of(process),
        )

    def _usage(self, pid: int) -> Usage:
        """Return what a process and its workers have used of the host since the last read."""
        process = self._tree.by_pid[pid]
        workers, compilers = _workers_and_compilers(self._workers[pid])
        worker_cpu = {worker: cpu_pct for worker in workers if (cpu_pct := worker.cpu_pct()) is not None}
        busy = [
            worker for worker, cpu_pct in worker_cpu.items() if cpu_pct >= BUSY_WORKER_PCT or worker.always_runnable
        ]
        return Usage(
            pid,
            cpu_pct=process.cpu_pct(),
            rss_bytes=process.rss_bytes(),
            workers=len(workers),
            workers_cpu_pct=sum(worker_cpu.values()) if worker_cpu else None,
            busy_workers=len(busy) if worker_cpu else None,
            cores=process.cores,
            quota_cores=process.cgroups.quota_cores,
            throttled_pct=process.throttled_pct(),
            blocked=sum(member.is_blocked for member in (process, *workers)),
            write_mibs=process.write_mibs(),
            compiler_cpu_pct=sum(compiler.cpu_pct() or 0 for compiler in compilers) if compilers else None,
        )


def _job_id(root: LocalProcess) -> str:
    """Return the id of the job whose first process is `root`. The start time tells reused pids apart."""
    return f"{root.pid}@{root.started_s:.0f}"


def _still_running(records: dict[int, Process], job: list[LocalProcess]) -> dict[int, Process]:
    """Return, by pid, the records that describe the job's processes and not earlier ones with the same pids."""
    return {
        process.pid: records[process.pid]
        for process in job
        if process.pid in records and records[process.pid].started_s == process.started_s
    }


def _workers_and_compilers(children: list[LocalProcess]) -> tuple[list[LocalProcess], list[LocalProcess]]:
    """Split a process's descendants into its workers and its compilers.

    The workers are its DataLoader workers or, if it has none, all the descendants that are not compilers.
    """
    loaders, compilers, others = [], [], []
    for child in children:
        if child.name == LOADER_WORKER_NAME:
            loaders.append(child)
        elif any(map(COMPILER.search, child.argv[:3])):
            compilers.append(child)
        else:
            others.append(child)
    return loaders or others, compilers
