"""Which processes make up one job."""

import re
import zlib
from collections.abc import Collection, Iterable
from functools import lru_cache

from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.commandline import inference_server

_LAUNCHER = re.compile(
    r"(?:^|[ /])(?:torchrun|torch\.distributed\.(?:run|launch)|accelerate(?:-| )launch|accelerate\.commands\.launch"
    r"|deepspeed(?:\.launcher\.launch)?|horovodrun|mpirun|mpiexec(?:\.hydra)?|orterun|orted|prterun|prted)(?: |$)"
)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK", "SLURM_PROCID")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
_GROUP_VARIABLES = ("WORLD_SIZE", "MASTER_PORT", "SLURM_NTASKS", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID")
_NUMBER = re.compile("[0-9]{1,9}")
_LOOPBACK = re.compile(r"|localhost(?:\..*)?|127\..*|\[?::1?\]?|0\.0\.0\.0")
_WORLDS = (  # its size, this host's part of it, the variable that names it, and others that tell worlds apart
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", ("MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE", ()),
    ("SLURM_STEP_NUM_NODES", "", "SLURM_JOB_ID", ("SLURM_STEP_ID",)),
)
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh"})


def _first_number(process: LocalProcess, variables: tuple[str, ...]) -> int | None:
    values = filter(None, map(process.environment.get, variables))
    return next(map(int, filter(_NUMBER.fullmatch, values)), None)


def rank_of(process: LocalProcess) -> int | None:
    """Slurm numbers even a lone task, which is no rank."""
    several_tasks = (_first_number(process, ("SLURM_NTASKS",)) or 1) > 1
    return _first_number(process, _RANK_VARIABLES if several_tasks else _RANK_VARIABLES[:-1])


def local_rank_of(process: LocalProcess) -> int | None:
    return _first_number(process, _LOCAL_RANK_VARIABLES)


def group_of(process: LocalProcess) -> str | None:
    """What the ranks of one job share across hosts. None if the job is all here, or nothing says otherwise."""
    for size, local_size, name, others in _WORLDS:
        world = _first_number(process, (size,))
        if world and world <= (_first_number(process, (local_size,)) or 1):
            return None
        if world and not _LOOPBACK.fullmatch(process.environment.get(name, "")):
            told = [process.environment.get(each) for each in (size, name, *others)]
            return f"{zlib.crc32(ascii(told).encode()):08x}"
    return None


def slurm_job_of(process: LocalProcess, ancestors: Iterable[LocalProcess]) -> str | None:
    """From Slurm 26.05 on a cgroup lacks the id, and another user's environment is closed. Its step's title has it."""
    titles = (" ".join(each.argv) for each in ancestors if each.name == "slurmstepd")
    steps = (found[1] for title in titles if (found := re.search(r"\[(\d+)\.", title)))
    return process.cgroups.slurm_job or process.environment.get("SLURM_JOB_ID") or next(steps, None)


def is_launcher(process: LocalProcess) -> bool:
    """By the program that runs, not by a word in its arguments, as in `bash -c "torchrun ..."`."""
    if process.name in SHELLS:
        return False
    words = process.argv[:5] if "python" in process.argv[0] else process.argv[:1]
    end = next((i for i, word in enumerate(words) if i and not word.startswith("-")), 0)
    if words[end].endswith("accelerate"):
        end += 1
    return process.name == "pt_elastic" or _launches(" ".join(process.argv[: end + 1]))


@lru_cache(maxsize=64)
def _launches(program: str) -> bool:
    return bool(_LAUNCHER.search(program) or inference_server(program))


def _belongs_to(child: LocalProcess, parent: LocalProcess, computing: Collection[int]) -> bool:
    spawned = any(word.startswith("from multiprocessing.") for word in child.argv[:6])
    forked = child.argv == parent.argv
    return spawned or forked or parent.pid in computing or is_launcher(parent)


def _root(tree: ProcessTree, process: LocalProcess, computing: Collection[int]) -> LocalProcess:
    root = process
    for parent in tree.ancestors(process):
        if _belongs_to(root, parent, computing):
            root = parent
        elif parent.name not in SHELLS or rank_of(parent) is None:  # a launcher may start each rank through a script
            break
    return root


def group_into_jobs(tree: ProcessTree, on_gpu: Collection[int], computing: Collection[int]) -> list[list[LocalProcess]]:
    """Each job's processes, its root first. A notebook server or a sweep script starts jobs but is in none."""
    jobs: dict[object, dict[int, LocalProcess]] = {}
    for pid in sorted(on_gpu):
        process = tree.by_pid[pid]
        root = _root(tree, process, computing) if pid in computing else process
        jobs.setdefault(_sibling_key(tree, root) or root.pid, {}).update({root.pid: root, pid: process})
    return [list(members.values()) for members in jobs.values()]


def _sibling_key(tree: ProcessTree, root: LocalProcess) -> object:
    """Ranks started by srun or by a shell loop have no launcher, but share a parent and a rendezvous."""
    if rank_of(root) is None or is_launcher(root):
        return None
    starter = next((parent.pid for parent in tree.ancestors(root) if rank_of(parent) is None), None)
    script = tuple(word for word in root.argv if word.endswith(".py"))
    return starter, script, tuple(root.environment.get(name) for name in _GROUP_VARIABLES)
