"""A Slurm job as a fleet, for as long as it runs."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial

from gputop.collectors.slurm import controller
from gputop.collectors.slurm.controller import HOLDS_NODES, YET_TO_RUN, Gres, Part
from gputop.collectors.slurm.share import Share
from gputop.collectors.ssh.clock import now_s
from gputop.collectors.ssh.feed import told
from gputop.collectors.ssh.hostlist import hosts_of
from gputop.collectors.ssh.link import Narrow, Route
from gputop.collectors.ssh.pool import Pool
from gputop.errors import GputopError, SourceError
from gputop.recording.snapshot.fleet import MAX_HOSTS
from gputop.samples import HAS_LEFT, Sample

ASK_EVERY_S = 60  # one controller serves the whole cluster
ASK_AT_MOST_EVERY_S = 10  # on a sign that the job has ended
ANSWER_AWAITED_S = 1  # so that the end of a job is not first shown as the loss of its nodes
ENDS_JITTER_S = 5

Routes = Callable[[Part, str, Gres, bool], Sequence[Route]]  # to a part's node, given whether that is this machine


class SlurmJob:
    def __init__(self, job: str, pool: Pool, routes: Routes, then: Callable[[str, Narrow], Narrow]) -> None:
        """`then` narrows a host further."""
        self.origin, self.notes = pool.origin, pool.notes
        self._job, self._pool, self._routes, self._then = job, pool, routes, then
        self._shares: dict[str, Share] = {}
        self._names: dict[tuple[str, str], str] = {}  # by part and node
        self._parts: set[tuple[str, str]] = set()  # with their nodes, as last looked up
        self._own_nodes: set[str] = set()
        self._at_work: set[tuple[str, bool]] = set()
        self._asked_s = self._due_s = 0.0

    async def samples(self) -> AsyncGenerator[list[Sample], None]:
        parts = await controller.parts_of(self._job)
        if not any(part.state in HOLDS_NODES for part in parts):
            raise _not_running(self._job, parts)
        self._own_nodes = await controller.own_nodes()
        await self._follow(parts)
        asking: asyncio.Task[bool] | None = None
        async with aclosing(self._pool.samples()) as arrivals:
            try:
                news = [] if any(share.gres for share in self._shares.values()) else await self._find_gpus(arrivals)
                while True:
                    if not asking and self._should_ask():
                        asking = asyncio.create_task(self._runs())
                        await asyncio.wait([asking], timeout=ANSWER_AWAITED_S)
                    if asking and asking.done():
                        if not asking.result():
                            return
                        asking = None
                    self.origin = self._pool.origin
                    if news:
                        yield news
                    news = await anext(arrivals)
            finally:
                if asking:
                    asking.cancel()
                    await asyncio.wait([asking])

    async def _find_gpus(self, arrivals: AsyncGenerator[list[Sample], None]) -> list[Sample]:
        """Some clusters do not schedule GPUs, and their jobs use them all the same."""
        latest: dict[str | None, Sample] = {}
        async for news in arrivals:
            latest |= {sample.host.name: sample for sample in news}
            if any(sample.gpus for sample in latest.values()):
                self.notes.append(f"Slurm gave job {self._job} no GPUs. These are the ones that its processes use.")
                return list(latest.values())
            if all(sample.host.status != "connecting" for sample in latest.values()):
                break
        heard = any(sample.host.status == "ok" for sample in latest.values())
        seen = ", and none of its processes is on one" * heard
        raise GputopError("no-gpu", f"Slurm gave job {self._job} no GPUs{seen}. A job asks for them with --gpus.")

    def _should_ask(self) -> bool:
        """Sooner if a node has fallen silent, or the job's processes have left it."""
        links = self._pool.links
        at_work = {(name, False) for name, link in links.items() if link.last.host.status == "ok"}
        at_work |= {(name, True) for name, share in self._shares.items() if share.has_processes}
        if self._at_work - at_work:
            self._due_s = min(self._due_s, self._asked_s + ASK_AT_MOST_EVERY_S)
        self._at_work = at_work
        return now_s() >= self._due_s

    async def _runs(self) -> bool:
        """A controller that does not answer ends nothing."""
        self._asked_s = now_s()
        self._due_s = self._asked_s + ASK_EVERY_S
        try:
            parts = await controller.parts_of(self._job)
            if not any(p.state in HOLDS_NODES or (p.state in YET_TO_RUN and p.label != self._job) for p in parts):
                self.notes.append(_fate(self._job, parts))
                return False
            await self._follow(parts)
        except GputopError as error:
            self._pool.note(f"Job {self._job}", str(error))
        return True

    async def _follow(self, parts: Sequence[Part]) -> None:
        running = {part.job_id: part for part in parts if part.state in HOLDS_NODES}
        places = [(part.job_id, node) for part in running.values() for node in hosts_of([part.nodes])]
        if len(places) > MAX_HOSTS:
            raise GputopError("too-large", f"That is over {MAX_HOSTS:,} tasks. Name one, as in {parts[-1].label}.")
        for place in self._parts.difference(places):
            if (name := self._names.get(place, "")) in self._shares:
                self._pool.drop(name, f"Job {self._shares.pop(name).part.label} {HAS_LEFT}")
        if new := [place for place in places if place not in self._parts]:
            gres = await controller.gres_of(self._job)
            with_gpus = {place for place in places if gres.get(place, Gres()).indices}
            for job_id, node in (place for place in new if place in with_gpus or not with_gpus):
                self._add(running[job_id], node, gres.get((job_id, node), Gres()))
        self._parts, time_s = set(places), now_s()
        for share in self._shares.values():
            left_s = running[share.part.job_id].left_s
            if left_s is None or abs(time_s + left_s - (share.ends_s or 0)) > ENDS_JITTER_S:
                share.ends_s = None if left_s is None else round(time_s + left_s)
        ends_s = min((share.ends_s or math.inf for share in self._shares.values()), default=math.inf)
        self._due_s = min(time_s + ASK_EVERY_S, max(ends_s, time_s + ASK_AT_MOST_EVERY_S))

    def _add(self, part: Part, node: str, gres: Gres) -> None:
        """Tasks that share a node are a host each, as each may see its own GPUs alone."""
        is_shared = node in self._names.values() or ("_" in part.label and "_" not in self._job)
        name = self._names.setdefault((part.job_id, node), f"{node}/{part.label}" if is_shared else node)
        share = self._shares[name] = Share(part, gres.indices, partial(self._pool.note, name))
        self._pool.add(name, self._routes(part, node, gres, node in self._own_nodes), self._then(name, share.narrow))


def _fate(job: str, parts: Sequence[Part]) -> str:
    if waiting := next((part for part in parts if part.state in YET_TO_RUN), None):
        why = f" ({told(waiting.reason).rstrip('.')})" * (waiting.reason != "None")
        when = f" It may start at {told(waiting.start.replace('T', ' '))}" * waiting.start[:1].isdigit()
        return f"Job {job} is waiting to run{why}.{when}"
    states = ", ".join(dict.fromkeys(part.state for part in parts if part.state != "COMPLETING"))
    return told(f"Job {job} has ended" + f" ({states})" * bool(states))


def _not_running(job: str, parts: Sequence[Part]) -> GputopError:
    if not parts:
        return GputopError("no-such-job", f"Slurm knows no job {job}. For one that has ended, see `sacct -j {job}`.")
    if any(part.state in YET_TO_RUN for part in parts):
        return SourceError("job-pending", _fate(job, parts))
    return SourceError("job-ended", f"{_fate(job, parts)} Only `gputop record` on its nodes keeps the past.")
