"""Watch a Slurm job's nodes as a fleet, for as long as the job runs."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial

from gputop.collectors.slurm import controller
from gputop.collectors.slurm.controller import Gres, PartOnNode, QueueEntry
from gputop.collectors.slurm.share import NodeShare
from gputop.collectors.ssh.clock import now_s
from gputop.collectors.ssh.feed import safe_sentence
from gputop.collectors.ssh.hostlist import expand_hosts
from gputop.collectors.ssh.link import Route, SampleFilter
from gputop.collectors.ssh.pool import LinkPool
from gputop.errors import GputopError, SourceError
from gputop.recording.snapshot.fleet import MAX_HOSTS
from gputop.samples import Sample

ASK_EVERY_S = 60  # how often squeue is run; seldom, because one controller serves the whole cluster
ASK_SOONER_S = 10  # the same, after a sign that the job has ended
ANSWER_WAIT_S = 1  # samples wait this long for squeue, so that a job's end is not first shown as the loss of its nodes
END_TIME_JITTER_S = 5  # a smaller change in a job's end time is only the delay of asking

# Gives the ways to reach a node, from squeue's entry, the node's name, its GPUs, and whether it is this machine.
Routes = Callable[[QueueEntry, str, Gres, bool], Sequence[Route]]


class SlurmJob:
    """A live source of samples from the nodes of one Slurm job, narrowed to the job's GPUs."""

    def __init__(
        self, job: str, pool: LinkPool, routes: Routes, narrow_further: Callable[[str, SampleFilter], SampleFilter]
    ) -> None:
        """`pool` connects to the nodes, and `routes` gives the ways to reach each one, such as ssh or srun.

        `narrow_further` takes a host's name and the filter for the job's GPUs, and adds the user's own filter.
        """
        self.origin, self.notes = pool.origin, pool.notes
        self._job, self._pool, self._routes, self._narrow_further = job, pool, routes, narrow_further
        self._node_shares: dict[str, NodeShare] = {}  # by the host's name
        self._host_names: dict[PartOnNode, str] = {}
        self._parts_on_nodes: set[PartOnNode] = set()  # where the job ran when Slurm was last asked
        self._local_node_names: set[str] = set()
        self._answering_hosts: set[str] = set()
        self._hosts_with_processes: set[str] = set()
        self._asked_s = self._next_ask_s = 0.0

    async def samples(self) -> AsyncGenerator[list[Sample], None]:
        """Yield batches of samples until Slurm says that the job has ended. Raise an error if it is not running."""
        await self._start()
        squeue_check: asyncio.Task[bool] | None = None  # runs beside the sampling, as the controller may be slow
        async with aclosing(self._pool.samples()) as batches:
            try:
                has_gpus = any(share.slurm_indices for share in self._node_shares.values())
                batch = [] if has_gpus else await self._wait_for_used_gpus(batches)
                while True:
                    if not squeue_check and self._is_time_to_ask():
                        squeue_check = asyncio.create_task(self._is_still_running())
                        await asyncio.wait([squeue_check], timeout=ANSWER_WAIT_S)
                    if squeue_check and squeue_check.done():
                        if not squeue_check.result():
                            return
                        squeue_check = None
                    self.origin = self._pool.origin
                    if batch:
                        yield batch
                    batch = await anext(batches)
            finally:
                if squeue_check:
                    squeue_check.cancel()
                    await asyncio.wait([squeue_check])

    async def _start(self) -> None:
        """Add the job's nodes to the pool, or raise a GputopError if the job is not running."""
        parts = await controller.parts_of(self._job)
        if not any(part.is_running for part in parts):
            raise _not_running_error(self._job, parts)
        self._local_node_names = await controller.local_node_names()
        await self._update_hosts(parts)

    async def _wait_for_used_gpus(self, batches: AsyncGenerator[list[Sample], None]) -> list[Sample]:
        """Return each node's latest sample once one shows the job on a GPU. Raise if all have answered and none does.

        This is for a job that Slurm gave no GPUs. Some clusters do not schedule them, and jobs use them all the same.
        """
        latest: dict[str | None, Sample] = {}
        async for batch in batches:
            latest |= {sample.host.name: sample for sample in batch}
            if any(sample.gpus for sample in latest.values()):
                self.notes.append(f"Slurm gave job {self._job} no GPUs. These are the ones that its processes use.")
                return list(latest.values())
            if all(sample.host.status != "connecting" for sample in latest.values()):
                break
        problem = f"Slurm gave job {self._job} no GPUs"
        if any(sample.host.status == "ok" for sample in latest.values()):
            problem += ", and none of its processes is on one"
        raise GputopError("no-gpu", f"{problem}. A job asks for them with --gpus.")

    def _is_time_to_ask(self) -> bool:
        """Return whether to ask Slurm again. It is due sooner if a node falls silent or loses the job's processes."""
        answering = {name for name, link in self._pool.links.items() if link.last.host.status == "ok"}
        with_processes = {name for name, share in self._node_shares.items() if share.has_processes}
        if self._answering_hosts - answering or self._hosts_with_processes - with_processes:
            self._next_ask_s = min(self._next_ask_s, self._asked_s + ASK_SOONER_S)
        self._answering_hosts, self._hosts_with_processes = answering, with_processes
        return now_s() >= self._next_ask_s

    async def _is_still_running(self) -> bool:
        """Ask Slurm whether the job goes on, and update its hosts. If Slurm does not answer, assume that it does."""
        self._asked_s = now_s()
        self._next_ask_s = self._asked_s + ASK_EVERY_S
        try:
            parts = await controller.parts_of(self._job)
            # An array goes on while any of its tasks waits. A job that is itself requeued does not.
            has_waiting_tasks = any(part.is_waiting and part.label != self._job for part in parts)
            if not has_waiting_tasks and not any(part.is_running for part in parts):
                self.notes.append(_describe_not_running(self._job, parts))
                return False
            await self._update_hosts(parts)
        except GputopError as error:
            self._pool.note(f"Job {self._job}", str(error))
        return True

    async def _update_hosts(self, parts: Sequence[QueueEntry]) -> None:
        """Watch the nodes that the job now runs on, stop watching those that it has left, and update its time limits.

        `parts` are squeue's lines for the job: one, or one for each array task or heterogeneous component.
        """
        running = {part.job_id: part for part in parts if part.is_running}
        parts_on_nodes = [
            PartOnNode(part.job_id, node) for part in running.values() for node in expand_hosts([part.nodes])
        ]
        if len(parts_on_nodes) > MAX_HOSTS:
            raise GputopError("too-large", f"That is over {MAX_HOSTS:,} tasks. Name one, as in {parts[-1].label}.")
        for part_on_node in self._parts_on_nodes.difference(parts_on_nodes):
            name = self._host_names.get(part_on_node, "")
            if share := self._node_shares.pop(name, None):
                self._pool.remove(name, f"Job {share.part.label} has left it.")
        if not self._parts_on_nodes.issuperset(parts_on_nodes):
            await self._add_new_hosts(running, parts_on_nodes)
        self._parts_on_nodes = set(parts_on_nodes)
        self._update_end_times(running)

    async def _add_new_hosts(self, running: dict[str, QueueEntry], parts_on_nodes: list[PartOnNode]) -> None:
        """Start to watch each new pair of a node and a part of the job (the job itself, an array task or a component).

        Pairs without GPUs are left out, unless the job has no GPUs anywhere.
        """
        allocations = await controller.gres_of(self._job)
        with_gpus = [part_on_node for part_on_node in parts_on_nodes if allocations.get(part_on_node, Gres()).indices]
        for part_on_node in with_gpus or parts_on_nodes:
            if part_on_node not in self._parts_on_nodes:
                self._add_host(running[part_on_node.job_id], part_on_node.node, allocations.get(part_on_node, Gres()))

    def _add_host(self, part: QueueEntry, node: str, gres: Gres) -> None:
        """Start to watch one part of the job (the job itself, an array task or a component) on one node.

        Parts that may share a node are each a host named NODE/PART, because each may see only its own GPUs.
        """
        is_task_of_watched_array = "_" in part.label and "_" not in self._job
        may_share_node = is_task_of_watched_array or node in self._host_names.values()
        name = f"{node}/{part.label}" if may_share_node else node
        name = self._host_names.setdefault(PartOnNode(part.job_id, node), name)  # a requeued part keeps its name
        share = self._node_shares[name] = NodeShare(part, gres.indices, partial(self._pool.note, name))
        routes = self._routes(part, node, gres, node in self._local_node_names)
        self._pool.add(name, routes, self._narrow_further(name, share.narrow))

    def _update_end_times(self, running: dict[str, QueueEntry]) -> None:
        """Set when each running job or array task reaches its time limit, and schedule the next call of squeue.

        That call is brought forward to the first time limit, but is at least ASK_SOONER_S away.
        """
        time_s = now_s()
        for share in self._node_shares.values():
            time_left_s = running[share.part.job_id].time_left_s
            if time_left_s is None:
                share.ends_s = None
            elif share.ends_s is None or abs(time_s + time_left_s - share.ends_s) > END_TIME_JITTER_S:
                share.ends_s = round(time_s + time_left_s)
        first_end_s = min((share.ends_s or math.inf for share in self._node_shares.values()), default=math.inf)
        self._next_ask_s = min(time_s + ASK_EVERY_S, max(first_end_s, time_s + ASK_SOONER_S))


def _describe_not_running(job: str, parts: Sequence[QueueEntry]) -> str:
    """Return a message that says why a job is waiting and when it may start, or else how it ended."""
    if waiting := next((part for part in parts if part.is_waiting), None):
        reason = "" if waiting.reason == "None" else f" ({safe_sentence(waiting.reason).rstrip('.')})"
        message = f"Job {job} is waiting to run{reason}."
        if waiting.start_time[:1].isdigit():
            message += f" It may start at {safe_sentence(waiting.start_time.replace('T', ' '))}"
        return message
    states = ", ".join(dict.fromkeys(part.state for part in parts if part.state != "COMPLETING"))
    return safe_sentence(f"Job {job} has ended ({states})" if states else f"Job {job} has ended")


def _not_running_error(job: str, parts: Sequence[QueueEntry]) -> GputopError:
    """Return the error for a job that cannot be watched because it is unknown, waiting or over."""
    if not parts:
        return GputopError("no-such-job", f"Slurm knows no job {job}. For one that has ended, see `sacct -j {job}`.")
    description = _describe_not_running(job, parts)
    if any(part.is_waiting for part in parts):
        return SourceError("job-pending", description)
    return SourceError("job-ended", f"{description} Only `gputop record` on its nodes keeps the past.")
