"""Ask Slurm about a job through squeue and scontrol, and reach its nodes through srun."""

import asyncio
import contextlib
import os
import re
import socket
import subprocess
from typing import NamedTuple

from gputop.collectors.ssh.feed import safe_sentence
from gputop.collectors.ssh.hostlist import expand_hosts
from gputop.collectors.ssh.link import Route
from gputop.errors import GputopError, SourceError
from gputop.recording.snapshot.decoder import MAX_GPUS

TOOL_TIMEOUT_S = 30  # the tools themselves try a controller that is down for about 10 s
JOB_ID = re.compile(r"[1-9]\d{0,9}(?:[_+]\d{1,10})?", re.ASCII)
_RUNNING_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "SIGNALING", "RESIZING")
_WAITING_STATES = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_SQUEUE_FORMAT = "%A|%i|%T|%U|%N|%L|%S|%r"  # QueueEntry's fields. None is free text, such as the job's name
_TIME_LEFT = re.compile(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)")
# In scontrol's details, either the line that begins a job, or one with the resources on some of its nodes.
_DETAIL_LINE = re.compile(r"^JobId=(\d+) |^ +Nodes=(\S+) CPU_IDs=\S* Mem=\d+ GRES(?:_IDX)?=(.*)", re.MULTILINE)
_GPU_INDICES = re.compile(r"(?:^|[,/])gpu(?::[^(,]*)?\(IDX:([\d,-]+)\)")
_GPU_SHARES = re.compile(r"(?:^|[,/])(?:shard|mps)[^(,]*\(([\d/,]+)\)")  # for each GPU, how many shares of how many
# Slurm's variables that are options for its tools, or describe the job that gputop was started in.
_UNWANTED_VARIABLE = re.compile("(?:SLURM|SLURMD|SRUN|SQUEUE|SCONTROL)_(?!(?:CONF|CONF_SERVER|CLUSTERS|JWT)$)")


class QueueEntry(NamedTuple):
    """One line of squeue: a job, a task of an array, or a component of a heterogeneous job."""

    job_id: str  # the number that its processes carry
    label: str  # as 123, 123_4 or 123+1
    state: str
    uid: str
    nodes: str
    time_left_s: int | None
    start_time: str  # actual or expected, as Slurm prints it
    reason: str  # why it is waiting

    @property
    def is_running(self) -> bool:
        """Whether it holds its nodes, even if it is suspended."""
        return self.state in _RUNNING_STATES

    @property
    def is_waiting(self) -> bool:
        """Whether it has yet to run, for the first time or after being requeued."""
        return self.state in _WAITING_STATES


class PartOnNode(NamedTuple):
    """One line of squeue (a job, an array task or a heterogeneous component), and one of the nodes that it runs on."""

    job_id: str
    node: str


class Gres(NamedTuple):
    """The GPUs that a job, array task or component has on one node. GRES is Slurm's word for such resources."""

    indices: frozenset[int] = frozenset()  # as Slurm numbers them, including GPUs of which it has only a share
    whole: int = 0  # how many of those it has to itself
    # The smallest `whole` among all its nodes. On any node, Slurm 22.05 may refuse a step that asks for more GPUs.
    fewest: int = 0


def environment() -> dict[str, str]:
    """Return the environment for Slurm's tools, without the variables that would change what they do."""
    return {name: value for name, value in os.environ.items() if not _UNWANTED_VARIABLE.match(name)}


async def _run_tool(*argv: str) -> str:
    """Run one of Slurm's tools and return its output. Raise a SourceError if it fails, except for an unknown job."""
    pipe = subprocess.PIPE
    try:
        tool = await asyncio.create_subprocess_exec(
            *argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=environment(), start_new_session=True
        )
    except OSError as error:
        problem = "is not on PATH" if isinstance(error, FileNotFoundError) else f"cannot be run: {error.strerror}"
        raise SourceError("no-slurm", f"Slurm's {argv[0]} {problem}. Run this on a login node.") from None
    try:
        output, errors = await asyncio.wait_for(tool.communicate(), TOOL_TIMEOUT_S)
    except asyncio.TimeoutError:
        raise SourceError("unreachable", f"Slurm's {argv[0]} gave no answer in {TOOL_TIMEOUT_S} s.") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            tool.kill()
        await tool.wait()
    if tool.returncode and b"Invalid job id" not in errors + output:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        cause = safe_sentence(last_line or f"exit {tool.returncode}")
        raise SourceError("unreachable", f"Slurm's {argv[0]} failed: {cause}")
    return output.decode(errors="replace")


async def parts_of(job: str) -> list[QueueEntry]:
    """Return squeue's lines for a job: one, or one for each array task or heterogeneous component.

    There are none if Slurm does not know the job, or has forgotten it.
    """
    flags = "--noheader", "--all", "--states=all", f"--jobs={job}", f"--format={_SQUEUE_FORMAT}"
    parts = []
    for line in (await _run_tool("squeue", *flags)).splitlines():
        cells = line.strip().split("|", len(QueueEntry._fields) - 1)
        if len(cells) == len(QueueEntry._fields) and JOB_ID.fullmatch(cells[0]):
            job_id, label, state, uid, nodes, time_left, start_time, reason = cells
            parts.append(QueueEntry(job_id, label, state, uid, nodes, _parse_duration_s(time_left), start_time, reason))
    return parts


def _parse_duration_s(text: str) -> int | None:
    """Return Slurm's [[DAYS-]HOURS:]MINUTES:SECONDS as seconds, or None for a word such as UNLIMITED."""
    match = _TIME_LEFT.fullmatch(text)
    if not match:
        return None
    days, hours, minutes, seconds = (int(group or 0) for group in match.groups())
    return days * 86400 + hours * 3600 + minutes * 60 + seconds


async def gres_of(job: str) -> dict[PartOnNode, Gres]:
    """Return the GPUs that a job has on each of its nodes, separately for each array task or component.

    Each result also gets `fewest`: the smallest number of whole GPUs that its job id has on any node.
    """
    details = await _run_tool("scontrol", "--details", "show", "job", job)
    allocations: dict[PartOnNode, Gres] = {}
    job_id = ""
    for new_job_id, nodes, gres_text in _DETAIL_LINE.findall(details):
        job_id = new_job_id or job_id
        # A comment on the job may look like such a line. It comes after the real ones, so the first is kept.
        with contextlib.suppress(GputopError):
            for node in expand_hosts([nodes]):
                allocations.setdefault(PartOnNode(job_id, node), _parse_gres(gres_text))
    fewest: dict[str, int] = {}
    for part_on_node, gres in allocations.items():
        fewest[part_on_node.job_id] = min(gres.whole, fewest.get(part_on_node.job_id, gres.whole))
    return {
        part_on_node: gres._replace(fewest=fewest[part_on_node.job_id]) for part_on_node, gres in allocations.items()
    }


def _parse_gres(text: str) -> Gres:
    """Parse a node's GRES, such as "gpu:a100:3(IDX:0-1,3)" or "shard:2(0/4,2/4)"."""
    whole: set[int] = set()
    for index_list in _GPU_INDICES.findall(text):
        for span in index_list.split(","):
            first, _, last = span.partition("-")
            if first:
                whole.update(range(int(first), min(int(last or first) + 1, MAX_GPUS)))
    shared: set[int] = set()
    for share_list in _GPU_SHARES.findall(text):
        shared.update(index for index, share in enumerate(share_list.split(",")) if not share.startswith("0"))
    return Gres(indices=frozenset(whole | shared), whole=len(whole))


async def local_node_names() -> set[str]:
    """Return the names by which Slurm may know this machine."""
    hostname = socket.gethostname()
    names = {hostname, hostname.partition(".")[0]}
    with contextlib.suppress(SourceError):
        names.update((await _run_tool("scontrol", "show", "aliases")).split())
    return names


def srun_route(part: QueueEntry, node: str, gpu_count: int, command: str) -> Route:
    """Return how to run a command on a node through srun, as a new step of the job that overlaps its other steps.

    `command` is how to start gputop there. With a `gpu_count` of 0 the step names no GPUs, and inherits the job's
    --gpus and --gpus-per-task.
    """
    leader_id, _, component = part.label.partition("+")
    job_flags = [f"--jobid={leader_id}", f"--het-group={component}"] if component else [f"--jobid={part.job_id}"]
    argv = ["srun", *job_flags, f"--nodelist={node}", "--overlap", "--nodes=1", "--ntasks=1"]
    argv += ["--mpi=none", "--cpu-bind=none", "--job-name=gputop", "--chdir=/"]
    if gpu_count:
        argv.append(f"--gres=gpu:{gpu_count}")
    return Route("srun", argv, environment=environment(), command=command)
