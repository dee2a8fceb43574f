"""Work out which jobs on different hosts are parts of one job."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import log
from typing import Literal, NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.units import GIB

SAME_MEMORY_RATIO = 1.3  # GPUs whose used memory rounds to the same power of this may share a job
_RANK_OPTION = re.compile(r" --(?:\w+[-_])?rank[ =]\d+")
_SEVERAL_NODES = re.compile(r"--(?:nnodes|num[-_](?:nodes|machines))[ =](?!1\b(?!:))\d")


class SharedKey(NamedTuple):
    """What the parts of one job have in common on all of its hosts. With a "guess", they only look alike."""

    source: Literal["group", "slurm", "command", "guess"]
    value: str


@dataclass(eq=False)
class JobPart:
    """The part of a job that runs on one host, as of the last run of that host's rules."""

    session: Session
    tracks: Sequence[GpuTrack]
    commands: frozenset[str]
    has_stopped: bool = False  # it has shown no sign of life for as long as a hang takes
    is_waiting: bool = False  # one of its GPUs spins, waiting for another rank
    straggler_advice: Advice | None = None  # if it holds the other parts back

    @property
    def host(self) -> str:
        return self.session.host.name or ""


PartsByJob = dict[SharedKey, dict[str, JobPart]]  # and then by host


def rank_commands(job: Job) -> frozenset[str]:
    """Return the command lines of the job's GPU processes, without options such as --local-rank."""
    gpu_pids = {placed.pid for placed in job.placements}
    commands = (process.command for process in job.processes if process.pid in gpu_pids)
    return frozenset(_RANK_OPTION.sub("", command) for command in commands if command)


def shared_key(job: Job) -> SharedKey | None:
    """Return a key that the job's parts on all hosts have in common, or None if nothing ties it to other hosts.

    It is its rendezvous (`group`), or else its Slurm job, or else a hash of its user and multi-node command line.
    """
    # The ranks are asked first. Their launcher's group may be a Slurm step, and not their rendezvous.
    if group := next((process.group for process in reversed(job.processes) if process.group), None):
        return SharedKey("group", group)
    if job.slurm_job:
        return SharedKey("slurm", job.slurm_job)
    if job.from_commands(_SEVERAL_NODES.search) and (commands := rank_commands(job)):
        checksum = zlib.crc32(ascii((job.root.user, min(commands))).encode())
        return SharedKey("command", f"{checksum:08x}")
    return None


def job_key(job: Job) -> str:
    """Return an id for the job that is unique in the fleet, and the same on each of the job's hosts."""
    key = shared_key(job)
    return f"{key.source}/{key.value}" if key else f"host/{job.host}/{job.id}"


def observation_key(observation: Observation) -> SharedKey | None:
    """Return the key under which to compare these GPUs with other hosts', or None if they are not to be compared.

    If nothing ties the job to other hosts, the key is a "guess", from its user and command or from its memory use.
    """
    if not (observation.tracks and observation.in_use) or observation.is_shared or observation.server:
        return None
    if job := observation.job:
        if key := shared_key(job):
            return key
        if commands := rank_commands(job):
            return SharedKey("guess", f"{job.root.user}/{min(commands)}")
        if job.root.name:  # a scheduler knows the job, and would have said if it ran on other hosts too
            return None
    return _guess_from_memory(observation.tracks[0])


def _guess_from_memory(track: GpuTrack) -> SharedKey | None:
    """Return a key that GPUs with about as much used memory share. It is for GPUs whose job is unknown."""
    used_bytes = track.last_reading.memory_used_bytes or 0
    return SharedKey("guess", str(round(log(used_bytes, SAME_MEMORY_RATIO)))) if used_bytes >= GIB else None


def other_parts(key: SharedKey, part: JobPart, parts_by_job: PartsByJob) -> list[JobPart]:
    """Return the job's parts on other hosts.

    Tasks of one Slurm job that run different commands are a parameter sweep, and not ranks, so they are left out.
    """
    others = [other for other in parts_by_job[key].values() if other is not part]
    if key.source == "slurm" and part.commands:
        return [other for other in others if not other.commands or other.commands & part.commands]
    return others
