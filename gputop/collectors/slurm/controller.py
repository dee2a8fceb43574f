"""What Slurm's own tools say of a job."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
from typing import NamedTuple

from gputop.collectors.ssh.feed import told
from gputop.collectors.ssh.hostlist import hosts_of
from gputop.collectors.ssh.link import Route
from gputop.errors import GputopError, SourceError
from gputop.recording.snapshot.decoder import MAX_GPUS

ANSWER_WITHIN_S = 30  # the tools themselves try a controller that is down for about 10 s
JOB_ID = re.compile(r"[1-9]\d{0,9}(?:[_+]\d{1,10})?", re.ASCII)
HOLDS_NODES = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
YET_TO_RUN = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_FORMAT = "%A|%i|%T|%U|%N|%L|%S|%r"  # nothing that the job's owner has worded, such as its name
_TIME_LEFT = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)")
_DETAIL = re.compile(r"^JobId=(\d+) |^ +Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES(?:_IDX)?=(.*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|[,/])gpu(?::[^(,]*)?\(IDX:([\d,-]+)\)")
_SHARES = re.compile(r"(?:^|[,/])(?:shard|mps)[^(,]*\(([\d/,]+)\)")  # for each GPU, how many of how many
# The rest of Slurm's variables are options for its tools, or describe the job that gputop was started in.
_SETTINGS = re.compile("(?:SLURM|SLURMD|SRUN|SQUEUE|SCONTROL)_(?!(?:CONF|CONF_SERVER|CLUSTERS|JWT)$)")


class Part(NamedTuple):
    """A job, a task of an array, or a component of a heterogeneous job."""

    job_id: str  # the number that its processes carry
    label: str  # as 123, 123_4 or 123+1
    state: str
    uid: str
    nodes: str
    left_s: int | None
    start: str
    reason: str


class Gres(NamedTuple):
    """A part's GPUs on one node."""

    indices: frozenset[int] = frozenset()  # Slurm's
    whole: int = 0  # of those, how many it has more than a shard of
    fewest: int = 0  # on any of its nodes. Slurm 22.05 may refuse a step more, even on a node that has them


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not _SETTINGS.match(name)}


async def _ask(*argv: str) -> str:
    pipe = subprocess.PIPE
    try:
        tool = await asyncio.create_subprocess_exec(
            *argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment(), start_new_session=True
        )
    except OSError as error:
        problem = "is not on PATH" if isinstance(error, FileNotFoundError) else f"cannot be run: {error.strerror}"
        raise SourceError("no-slurm", f"Slurm's {argv[0]} {problem}. Run this on a login node.") from None
    try:
        output, errors = await asyncio.wait_for(tool.communicate(), ANSWER_WITHIN_S)
    except asyncio.TimeoutError:
        raise SourceError("unreachable", f"Slurm's {argv[0]} gave no answer in {ANSWER_WITHIN_S} s.") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            tool.kill()
        await tool.wait()
    if tool.returncode and b"Invalid job id" not in errors + output:
        said = errors.decode(errors="replace").strip().rpartition("\n")[2] or f"exit {tool.returncode}"
        raise SourceError("unreachable", f"Slurm's {argv[0]} failed: {told(said)}")
    return output.decode(errors="replace")


async def parts_of(job: str) -> list[Part]:
    """There are none for a job that Slurm does not know, or no longer."""
    listing = await _ask("squeue", "--noheader", "--all", "--states=all", f"--jobs={job}", f"--format={_FORMAT}")
    rows = (line.strip().split("|", 7) for line in listing.splitlines())
    return [
        Part(job_id, label, state, uid, nodes, _seconds(left), start, reason)
        for job_id, label, state, uid, nodes, left, start, reason in (row for row in rows if len(row) == 8)
        if JOB_ID.fullmatch(job_id)
    ]


def _seconds(text: str) -> int | None:
    found = _TIME_LEFT.fullmatch(text)
    return sum(int(n or 0) * unit_s for n, unit_s in zip(found.groups(), (86400, 3600, 60, 1))) if found else None


async def gres_of(job: str) -> dict[tuple[str, str], Gres]:
    """By part and node."""
    found: dict[tuple[str, str], Gres] = {}
    job_id = ""
    for first, nodes, gres in _DETAIL.findall(await _ask("scontrol", "--details", "show", "job", job)):
        job_id = first or job_id
        with contextlib.suppress(GputopError):  # a comment of the job's may look like such a line
            found = {(job_id, node): _read_gres(gres) for node in hosts_of([nodes])} | found
    fewest = {job_id: gres.whole for (job_id, _), gres in sorted(found.items(), key=lambda each: -each[1].whole)}
    return {place: gres._replace(fewest=fewest[place[0]]) for place, gres in found.items()}


def _read_gres(gres: str) -> Gres:
    spans = [span.partition("-") for listed in _GPUS.findall(gres) for span in listed.split(",")]
    ranges = (range(int(first), min(int(last or first) + 1, MAX_GPUS)) for first, _, last in spans if first)
    shared = (at for listed in _SHARES.findall(gres) for at, n in enumerate(listed.split(",")) if n[:1] != "0")
    whole = frozenset[int]().union(*ranges)
    return Gres(whole.union(shared), len(whole))


async def own_nodes() -> set[str]:
    """What Slurm calls this machine."""
    name = socket.gethostname()
    names = {name, name.partition(".")[0]}
    with contextlib.suppress(SourceError):
        names.update((await _ask("scontrol", "show", "aliases")).split())
    return names


def srun_route(part: Part, node: str, gpus: int, command: str) -> Route:
    """A step that takes nothing from the job's own. If it names no GPUs, it inherits --gpus and --gpus-per-task."""
    step = ("--overlap", "--nodes=1", "--ntasks=1", "--mpi=none", "--cpu-bind=none", "--job-name=gputop", "--chdir=/")
    leader, _, component = part.label.partition("+")
    job = (f"--jobid={leader}", f"--het-group={component}") if component else (f"--jobid={part.job_id}",)
    argv = ["srun", *job, f"--nodelist={node}", *step, *[f"--gres=gpu:{gpus}"] * bool(gpus)]
    return Route("srun", argv, environment=environment(), command=command)
