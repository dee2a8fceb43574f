"""Turn the pids that the driver lists, and those with a probe, into processes, jobs and their use of the host."""

import re
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gputop.collectors.jobs.git import Commits, commit_of
from gputop.collectors.jobs.grouping import group_into_jobs, group_of, rank_of, slurm_job_of
from gputop.collectors.jobs.holders import Holders
from gputop.collectors.jobs.probes import ProbeReader
from gputop.collectors.jobs.process_list import ProcessList, index_of, with_ended
from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.privacy.redact import mask_command, printable
from gputop.samples import Gpu, Placement, Process, Usage
from gputop.units import MIB

BUSY_WORKER_PCT = 60
COMPILER = re.compile(r"(?:^|/)(?:ptxas|nvcc|cicc|cc1plus|cc1|ninja|gcc|g\+\+|c\+\+)$|_inductor[/.]compile_worker")
UNLISTED_MEMORY_BYTES = 300 * MIB  # about one CUDA context: some drivers list nothing in a container
REINFER_EVERY_S = 20  # inference opens every process's descriptors, which is slow
GLIMPSES_KEPT = 256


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


def _job_id(root: LocalProcess) -> str:
    return f"{root.pid}@{root.started_s:.0f}"


class ProcessReader:
    def __init__(self, own_namespace: bool, attached_pid: int | None = None, since_s: float | None = None) -> None:
        """Probes that had ended by `since_s`, or else by now, are of no interest."""
        self._own_namespace = own_namespace
        self._tree = ProcessTree()
        self._holders = Holders(self._tree, attached_pid)
        self._probes = ProbeReader(self._tree, time.time() if since_s is None else since_s)
        self._before = ProcessList()
        self._glimpsed: dict[int, list[Process]] = {}
        self._local: dict[tuple[int, int], LocalProcess | None] = {}  # by the pid and the GPU that the driver gives
        self._inferred: dict[int, list[int]] = {}
        self._inferred_for: object = None
        self._described_for: object = None
        self._processes: dict[int, Process] = {}
        self._workers: dict[int, list[LocalProcess]] = {}

    def read(self, gpus: Sequence[Gpu], listed: Sequence[Placement]) -> ProcessList:
        self._probes.look()  # first, so that the scan has each writer that is still there
        workers = (worker.pid for workers in self._workers.values() for worker in workers)
        tree_changed = self._tree.scan({*self._processes, *workers, *(placed.pid for placed in listed)})
        heard = self._probes.hear()
        probed = {each.pid: each.probe for each in heard if each.is_alive}
        census = self._count(gpus, listed, set(probed), tree_changed)._replace(probes=tuple(probed.values()))
        before, self._before = self._before, census
        ended = [each for each in heard if not each.is_alive]
        census = with_ended(census, before, self._glimpsed, ended, gpus) if ended else census
        self._glimpse()
        return census

    def expects_probe(self, pid: int | None) -> bool:
        """Whether a `gputop run` has a Python process, at `pid` or below it if that is given."""
        alive = (job[-1] for job in list(self._glimpsed.values()) if job[-1].pid in self._tree.by_pid)
        return any(pid in (None, process.pid, *process.ancestors) for process in alive)

    def _glimpse(self) -> None:
        """Each Python process of a `gputop run`, after its launcher: it may step and end before the next census."""
        known = {pid for process in self._processes.values() for pid in (process.pid, *process.worker_pids)}
        for command in (self._tree.by_pid[pid] for pid in self._probes.commands):
            for process in (command, *self._tree.descendants(command, self._probes.commands.__contains__)):
                earlier = self._glimpsed.get(process.pid)
                is_new = process.pid not in known and not (earlier and earlier[-1].started_s == process.started_s)
                if is_new and process.is_python():
                    process.forget()
                    (job,) = group_into_jobs(self._tree, [process.pid], [process.pid])
                    shared: dict[str, Any] = {"job": _job_id(job[0]), "git_commit": commit_of(job[0].pid)}
                    self._glimpsed[process.pid] = [self._facts(each)._replace(**shared) for each in job]
        self._glimpsed = dict(list(self._glimpsed.items())[-GLIMPSES_KEPT:])

    def _count(
        self, gpus: Sequence[Gpu], listed: Sequence[Placement], probed: set[int], tree_changed: bool
    ) -> ProcessList:
        of_host = any(p.pid not in self._tree.by_pid and not self._local.get((p.pid, p.gpu)) for p in listed)
        self._local = {(placed.pid, placed.gpu): self._process_of(placed, gpus, of_host) for placed in listed}
        local = [p for p in listed if self._local[p.pid, p.gpu] is self._tree.by_pid.get(p.pid, False)]
        foreign = [p for p in listed if not self._local[p.pid, p.gpu]]
        inferred, foreign = self._infer(gpus, local, foreign)
        local += inferred
        working = {placed.pid for placed in local} | probed
        computing = {placed.pid for placed in local if placed.kind != "graphics"} | probed
        if (question := (working, computing, probed, self._probes.commands)) != self._described_for or tree_changed:
            self._described_for = question
            self._describe(working, computing)
        foreign = [placed for placed in foreign if placed.pid not in self._processes]
        unseen = dict.fromkeys(placed.pid for placed in foreign)
        return ProcessList(
            (*self._processes.values(), *(Process(pid, f"{pid}@host") for pid in unseen)),
            (*map(self._usage, self._processes), *map(Usage, unseen)),
            (*local, *foreign),
        )

    def _process_of(self, placed: Placement, gpus: Sequence[Gpu], of_host: bool) -> LocalProcess | None:
        """The driver lists a process for a while after its end, when its pid may be another's. And in a container,
        where the pids may be `of_host`, one may equal that of an unrelated local process."""
        process, known = self._tree.by_pid.get(placed.pid), self._local.get((placed.pid, placed.gpu))
        if known and (process is None or process.started_s == known.started_s):
            return process or known
        if process is None or not (known or self._own_namespace):
            return process
        held = self._holders.held_minors(placed.pid)
        if held is None:
            return known or (None if of_host else process)
        return process if any(gpu.device.minor in held for gpu in gpus if gpu.device.index == placed.gpu) else known

    def _infer(
        self, gpus: Sequence[Gpu], local: list[Placement], foreign: list[Placement]
    ) -> tuple[list[Placement], list[Placement]]:
        """Local processes placed by their probe or by inference, and the driver's entries that stay unexplained."""
        unlisted = self._probes.devices.keys() - {placed.pid for placed in local}
        indices = {pid: index_of(self._probes.devices[pid], gpus) for pid in unlisted}
        told = {pid: index for pid, index in indices.items() if index is not None}
        guessed = self._guess(gpus, local, foreign)
        if guessed is None and not told:
            return [], []
        entries, sure = Counter(placed.gpu for placed in foreign), Counter(told.values())
        explained = {index for index in sure if sure[index] >= entries[index]}  # a probe's word beats a guess
        left = {pid: [i for i in choices if i not in explained] for pid, choices in (guessed or {}).items()}
        guessed = {pid: choices for pid, choices in left.items() if choices and pid not in indices}
        found, foreign = _paired(guessed | {pid: [index] for pid, index in told.items()}, foreign)
        return [placed._replace(attribution="probe") if placed.pid in told else placed for placed in found], foreign

    def _guess(
        self, gpus: Sequence[Gpu], local: list[Placement], foreign: list[Placement]
    ) -> dict[int, list[int]] | None:
        """The GPUs that each process may be on. None if there is nothing to explain."""
        unexplained = {placed.gpu for placed in foreign}
        if self._own_namespace:
            in_use = {
                g.device.index for g in gpus if g.reading and (g.reading.memory_used_bytes or 0) > UNLISTED_MEMORY_BYTES
            }
            unexplained |= in_use - {placed.gpu for placed in local}
        if not unexplained:
            return None
        question = unexplained, {placed.pid for placed in foreign}, time.monotonic() // REINFER_EVERY_S
        if question != self._inferred_for:
            self._inferred_for = question
            self._inferred = self._holders.infer(gpus, unexplained, {placed.pid for placed in local})
        return {pid: indices for pid, indices in self._inferred.items() if pid in self._tree.by_pid}

    def _describe(self, on_gpu: set[int], computing: set[int]) -> None:
        for pid in on_gpu - self._processes.keys():
            self._tree.by_pid[pid].forget()
        jobs = group_into_jobs(self._tree, on_gpu, computing)
        members = {process.pid for job in jobs for process in job} | self._probes.commands
        earlier, self._processes, self._workers = self._processes, {}, {}
        commits = Commits()
        for job in jobs:
            # A job keeps its id when its first rank ends before the others.
            known = [earlier[p.pid] for p in job if p.pid in earlier and earlier[p.pid].started_s == p.started_s]
            job_id = known[0].job if known else _job_id(job[0])
            commit = known[0].git_commit if known else commits.of(job[0].pid)
            for process in job:
                takes_workers = process.pid in computing or process.pid not in on_gpu
                workers = list(self._tree.descendants(process, members.__contains__)) if takes_workers else []
                self._workers[process.pid] = workers
                same = earlier.get(process.pid)
                facts = same if same and same.started_s == process.started_s else self._facts(process)
                adopters = [pid for pid in self._probes.starters(process.pid) if pid not in facts.ancestors]
                self._processes[process.pid] = facts._replace(
                    ancestors=(*facts.ancestors, *adopters),
                    job=job_id,
                    git_commit=commit,
                    worker_pids=tuple(sorted(w.pid for w in workers)),
                )

    def _facts(self, process: LocalProcess) -> Process:
        user, ancestors = process.user, self._tree.ancestors(process)
        slurm_job = slurm_job_of(process, ancestors)
        return Process(
            process.pid,
            job="",
            command=mask_command(process.argv),
            user=user and printable(user),
            started_s=process.started_s,
            ancestors=tuple(parent.pid for parent in ancestors),
            rank=rank_of(process),
            container=process.cgroups.container,
            slurm_job=slurm_job and printable(slurm_job),
            group=group_of(process),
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
