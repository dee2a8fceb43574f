"""Which jobs on several hosts are one."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import log

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.units import GIB

GUESSED = "alike/"  # begins the key of hosts that merely look as if they shared a job
SAME_MEMORY_RATIO = 1.3
_RANK_OPTION = re.compile(r" --(?:\w+[-_])?rank[ =]\d+")
_SEVERAL_NODES = re.compile(r"--(?:nnodes|num[-_](?:nodes|machines))[ =](?!1\b(?!:))\d")


@dataclass(eq=False)
class Part:
    """What one host has of a job, as of the last run of its rules."""

    session: Session
    tracks: Sequence[GpuTrack]
    commands: frozenset[str]
    has_stopped: bool = False
    waits: bool = False
    lag: Advice | None = None  # how it holds the others back

    @property
    def host(self) -> str:
        return self.session.host.name or ""


Spans = dict[str, dict[str, Part]]  # by the job's key, and then by host


def rank_commands(job: Job) -> frozenset[str]:
    """What runs on its GPUs, without what tells one rank from another."""
    on_gpu = {placed.pid for placed in job.placements}
    return frozenset(_RANK_OPTION.sub("", p.command) for p in job.processes if p.pid in on_gpu and p.command)


def shared_key(job: Job) -> str | None:
    """A launcher may be in a Slurm step that its ranks' rendezvous is not, so the ranks are asked first."""
    if group := next((process.group for process in reversed(job.processes) if process.group), None):
        return f"group/{group}"
    if job.slurm_job:
        return f"slurm/{job.slurm_job}"
    if job.from_commands(_SEVERAL_NODES.search) and (commands := rank_commands(job)):
        return f"command/{zlib.crc32(ascii((job.root.user, min(commands))).encode()):08x}"
    return None


def job_key(job: Job) -> str:
    """Unique in a fleet, and the same on each of its hosts."""
    return shared_key(job) or f"host/{job.host}/{job.id}"


def span_key(seen: Observation) -> str | None:
    """Where nothing is known of a job, GPUs that hold about as much memory may share one."""
    if not (seen.tracks and seen.in_use) or seen.is_shared or seen.server:
        return None
    if seen.job and (key := shared_key(seen.job)):
        return key
    if seen.job and (commands := rank_commands(seen.job)):
        return f"{GUESSED}{seen.job.root.user}/{min(commands)}"
    used_bytes = seen.tracks[0].last_reading.memory_used_bytes or 0
    if used_bytes < GIB or (seen.job and seen.job.root.name):
        return None
    return f"{GUESSED}{round(log(used_bytes, SAME_MEMORY_RATIO))}"


def partners(key: str, part: Part, spans: Spans) -> list[Part]:
    """The job's other parts. The tasks of one Slurm job may be a sweep, which shows in their commands."""
    others = [other for other in spans[key].values() if other is not part]
    if key.startswith("slurm/") and part.commands:
        return [other for other in others if not other.commands or other.commands & part.commands]
    return others
