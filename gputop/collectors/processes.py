"""Turn the pids that the driver lists into processes, jobs and their use of the host."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gputop.collectors.git import commit_of
from gputop.collectors.holders import Holders
from gputop.collectors.jobs import group_into_jobs, rank_of
from gputop.collectors.proctree import LocalProcess, ProcessTree
from gputop.redact import mask_command, printable
from gputop.samples import Gpu, Placement, Process, Usage
from gputop.units import MIB

BUSY_WORKER_PCT = 60
COMPILER = re.compile(r"(?:^|/)(?:ptxas|nvcc|cicc|cc1plus|cc1|ninja|gcc|g\+\+|c\+\+)$|_inductor[/.]compile_worker")
UNLISTED_MEMORY_BYTES = 300 * MIB  # about one CUDA context: some drivers list nothing in a container
REINFER_EVERY_S = 20  # inference opens every process's descriptors, which is slow


class Census(NamedTuple):
    processes: tuple[Process, ...] = ()
    usage: tuple[Usage, ...] = ()
    placements: tuple[Placement, ...] = ()


def _paired(choices: dict[int, list[int]], foreign: list[Placement]) -> tuple[list[Placement], list[Placement]]:
    """Match local processes, each with the GPUs that it may be on, to the driver's entries for those GPUs."""
    entries = Counter(placed.gpu for placed in foreign)
    sure = Counter(indices[0] for indices in choices.values() if len(indices) == 1)
    choices = {
        pid: indices if len(indices) == 1 else [index for index in indices if sure[index] < max(entries[index], 1)]
        for pid, indices in choices.items()
    }
    claims = Counter(index for indices in choices.values() for index in indices)
    inferred = []
    for pid, indices in choices.items():
        if len(indices) != 1 or claims[indices[0]] > max(entries[indices[0]], 1):
            inferred += [Placement(pid, index, attribution="candidate") for index in indices]
        elif entries[indices[0]] == 1:  # one on each side, so the driver's figures are this one's
            (entry,) = (placed for placed in foreign if placed.gpu == indices[0])
            inferred.append(entry._replace(pid=pid, attribution="inferred"))
            foreign = [placed for placed in foreign if placed is not entry]
        else:
            inferred.append(Placement(pid, indices[0], attribution="inferred"))
    return inferred, foreign


class ProcessReader:
    def __init__(self, own_namespace: bool, attached_pid: int | None = None) -> None:
        self._own_namespace = own_namespace
        self._tree = ProcessTree()
        self._holders = Holders(self._tree, attached_pid)
        self._local: dict[tuple[int, int], bool] = {}
        self._inferred: dict[int, list[int]] = {}
        self._inferred_for: object = None
        self._described_for: object = None
        self._processes: dict[int, Process] = {}
        self._workers: dict[int, list[LocalProcess]] = {}

    def read(self, gpus: Sequence[Gpu], listed: Sequence[Placement]) -> Census:
        tree_changed = self._tree.scan()
        self._local = {(placed.pid, placed.gpu): self._is_local(placed, gpus) for placed in listed}
        local = [p for p in listed if self._local[p.pid, p.gpu] and p.pid in self._tree.by_pid]
        foreign = [p for p in listed if not self._local[p.pid, p.gpu]]
        inferred, foreign = self._infer(gpus, local, foreign)
        local += inferred
        on_gpu = {placed.pid for placed in local}
        if tree_changed or on_gpu != self._described_for:
            self._described_for = on_gpu
            self._describe(on_gpu, {placed.pid for placed in local if placed.kind != "graphics"})
        foreign = [placed for placed in foreign if placed.pid not in self._processes]
        unseen = dict.fromkeys(placed.pid for placed in foreign)
        return Census(
            (*self._processes.values(), *(Process(pid, f"{pid}@host") for pid in unseen)),
            (*map(self._usage, self._processes), *map(Usage, unseen)),
            (*local, *foreign),
        )

    def _is_local(self, placed: Placement, gpus: Sequence[Gpu]) -> bool:
        """In a container, a host pid may equal that of an unrelated local process."""
        if self._local.get((placed.pid, placed.gpu)):
            return True
        if placed.pid not in self._tree.by_pid or not self._own_namespace:
            return placed.pid in self._tree.by_pid
        held = self._holders.held_minors(placed.pid)
        return held is None or any(gpu.device.minor in held for gpu in gpus if gpu.device.index == placed.gpu)

    def _infer(
        self, gpus: Sequence[Gpu], local: list[Placement], foreign: list[Placement]
    ) -> tuple[list[Placement], list[Placement]]:
        """Local processes placed by inference, and the driver's entries that stay unexplained."""
        unexplained = {placed.gpu for placed in foreign}
        if self._own_namespace:
            in_use = {
                g.device.index for g in gpus if g.reading and (g.reading.memory_used_bytes or 0) > UNLISTED_MEMORY_BYTES
            }
            unexplained |= in_use - {placed.gpu for placed in local}
        if not unexplained:
            return [], []
        question = unexplained, {placed.pid for placed in foreign}, time.monotonic() // REINFER_EVERY_S
        if question != self._inferred_for:
            self._inferred_for = question
            self._inferred = self._holders.infer(gpus, unexplained, {placed.pid for placed in local})
        return _paired({pid: indices for pid, indices in self._inferred.items() if pid in self._tree.by_pid}, foreign)

    def _describe(self, on_gpu: set[int], computing: set[int]) -> None:
        jobs = group_into_jobs(self._tree, on_gpu, computing)
        members = {process.pid for job in jobs for process in job}
        earlier, self._processes, self._workers = self._processes, {}, {}
        for job in jobs:
            # A job keeps its id when its first rank ends before the others.
            known = [earlier[p.pid] for p in job if p.pid in earlier and earlier[p.pid].started_s == p.started_s]
            job_id = known[0].job if known else f"{job[0].pid}@{job[0].started_s:.0f}"
            commit = known[0].git_commit if known else commit_of(job[0].pid)
            for process in job:
                takes_workers = process.pid in computing or process.pid not in on_gpu
                workers = list(self._tree.descendants(process, members.__contains__)) if takes_workers else []
                self._workers[process.pid] = workers
                same = earlier.get(process.pid)
                facts = same if same and same.started_s == process.started_s else self._facts(process)
                self._processes[process.pid] = facts._replace(
                    job=job_id, git_commit=commit, worker_pids=tuple(sorted(w.pid for w in workers))
                )

    def _facts(self, process: LocalProcess) -> Process:
        slurm_job = process.cgroups.slurm_job or process.environment.get("SLURM_JOB_ID")
        return Process(
            process.pid,
            job="",
            command=mask_command(process.argv),
            user=process.user and printable(process.user),
            started_s=process.started_s,
            ancestors=tuple(parent.pid for parent in self._tree.ancestors(process)),
            rank=rank_of(process),
            container=process.cgroups.container,
            slurm_job=slurm_job and printable(slurm_job),
        )

    def _usage(self, pid: int) -> Usage:
        process, children = self._tree.by_pid[pid], self._workers[pid]
        loaders = [child for child in children if child.name == "pt_data_worker"]
        others = [child for child in children if child.name != "pt_data_worker"]
        compilers = [child for child in others if any(map(COMPILER.search, child.argv[:3]))]
        workers = loaders or [child for child in others if child not in compilers]
        loads = {worker: load for worker in workers if (load := worker.cpu_pct()) is not None}
        return Usage(
            pid,
            process.cpu_pct(),
            process.rss_bytes(),
            len(workers),
            sum(loads.values()) if loads else None,
            sum(load >= BUSY_WORKER_PCT or worker.hungry for worker, load in loads.items()) if loads else None,
            process.cores,
            process.cgroups.quota_cores,
            process.throttled_pct(),
            sum(each.blocked for each in (process, *workers)),
            process.write_mibs(),
            sum(compiler.cpu_pct() or 0 for compiler in compilers) if compilers else None,
        )
