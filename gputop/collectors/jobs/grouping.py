"""Work out which processes make up one job, and their ranks."""

import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.commandline import inference_server

_LAUNCHER = re.compile(
    r"(?:^|[ /])(?:torchrun|torch\.distributed\.(?:run|launch)|accelerate(?:-| )launch|accelerate\.commands\.launch"
    r"|deepspeed(?:\.launcher\.launch)?|horovodrun|mpirun|mpiexec(?:\.hydra)?|orterun|orted|prterun|prted)(?: |$)"
)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "LOCAL_RANK")
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
# The ranks of one job agree on all of these.
_JOB_VARIABLES = ("WORLD_SIZE", "MASTER_PORT", "SLURM_NTASKS", "SLURM_JOB_ID", "SLURM_STEP_ID", "TORCHELASTIC_RUN_ID")
_NUMBER = re.compile("[0-9]{1,9}")
_EMPTY_OR_LOOPBACK = re.compile(r"|localhost(?:\..*)?|127\..*|\[?::1?\]?|0\.0\.0\.0")
SHELLS = frozenset({"sh", "bash", "dash", "zsh", "fish", "ksh", "csh", "tcsh"})


class _LauncherVariables(NamedTuple):
    """The names of the environment variables in which one kind of launcher describes a distributed job."""

    size: str
    local_size: str  # this host's part of `size`
    identity: str  # the job's rendezvous address or id
    details: tuple[str, ...]  # these tell apart jobs with the same `identity`


_LAUNCHER_VARIABLES = (
    _LauncherVariables("WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", ("MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    _LauncherVariables("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "PMIX_NAMESPACE", ()),
    _LauncherVariables("SLURM_STEP_NUM_NODES", "", "SLURM_JOB_ID", ("SLURM_STEP_ID",)),
)


def _first_number(process: LocalProcess, *variables: str) -> int | None:
    """Return the value of the first of these environment variables that holds a whole number."""
    for variable in variables:
        value = process.environment.get(variable)
        if value and _NUMBER.fullmatch(value):
            return int(value)
    return None


def rank_of(process: LocalProcess) -> int | None:
    """Return a process's rank in a distributed job, or None if it is not part of one."""
    if (_first_number(process, "SLURM_NTASKS") or 1) > 1:  # Slurm numbers even a lone task, which is no rank
        return _first_number(process, *_RANK_VARIABLES, "SLURM_PROCID")
    return _first_number(process, *_RANK_VARIABLES)


def local_rank_of(process: LocalProcess) -> int | None:
    """Return a process's rank among those of its job on this host, or None if it has none."""
    return _first_number(process, *_LOCAL_RANK_VARIABLES)


def group_of(process: LocalProcess) -> str | None:
    """Return an id that all ranks of a job on several hosts share, or None if nothing shows that it is on several.

    The id is a hash of the launcher's environment variables: the world size, the rendezvous address and the like.
    """
    for variables in _LAUNCHER_VARIABLES:
        world_size = _first_number(process, variables.size)
        if not world_size:
            continue
        is_on_one_host = world_size <= (_first_number(process, variables.local_size) or 1)
        if is_on_one_host:
            return None
        if not _EMPTY_OR_LOOPBACK.fullmatch(process.environment.get(variables.identity, "")):
            values = [
                process.environment.get(name) for name in (variables.size, variables.identity, *variables.details)
            ]
            return f"{zlib.crc32(ascii(values).encode()):08x}"
    return None


def slurm_job_of(process: LocalProcess, ancestors: Iterable[LocalProcess]) -> str | None:
    """Return the id of the Slurm job that a process runs in, or None."""
    if job_id := process.cgroups.slurm_job or process.environment.get("SLURM_JOB_ID"):
        return job_id
    # From Slurm 26.05 on the cgroup lacks the id, and another user's environment cannot be read. But the title of the
    # step's daemon has it, as in "slurmstepd: [4242.0]".
    for ancestor in ancestors:
        if ancestor.name == "slurmstepd" and (match := re.search(r"\[(\d+)\.", " ".join(ancestor.argv))):
            return match[1]
    return None


def is_launcher(process: LocalProcess) -> bool:
    """Return whether a process starts ranks, as torchrun, mpirun and an inference server do.

    This goes by the program that runs. A launcher's name in the arguments, as in `bash -c "torchrun ..."`, is ignored.
    """
    if process.name in SHELLS:
        return False
    return process.name == "pt_elastic" or _names_launcher(_program_words(process.argv))


def _program_words(argv: list[str]) -> str:
    """Return the start of a command line that names its program, such as "python -u -m torch.distributed.run"."""
    last = 0
    if "python" in argv[0]:  # the script or module is the first of the next few words that is not an option
        last = next((position for position, word in enumerate(argv[1:5], 1) if not word.startswith("-")), 0)
    if argv[last].endswith("accelerate"):  # only its subcommand `launch` is a launcher
        last += 1
    return " ".join(argv[: last + 1])


@lru_cache(maxsize=64)
def _names_launcher(program: str) -> bool:
    """Return whether the start of a command line names a launcher or an inference server."""
    return bool(_LAUNCHER.search(program) or inference_server(program))


def programs_of(tree: ProcessTree, process: LocalProcess) -> list[LocalProcess]:
    """Return the processes that do the work of a job that is on no GPU, given any of its processes.

    For a loader's worker that is its parent, and for a launcher or a wrapper it is the Python programs below it. A
    shell or a launcher that has started none gives an empty list, and any other program is itself the job.
    """
    for ancestor in tree.ancestors(process):
        if not _is_same_job(process, ancestor, computing_pids=()):
            break
        process = ancestor
    programs = list(_python_programs(tree, process))
    only_starts_others = process.name in SHELLS or is_launcher(process)
    return programs if programs or only_starts_others else [process]


def _python_programs(tree: ProcessTree, process: LocalProcess) -> Iterator[LocalProcess]:
    """Yield the topmost Python processes at or below one, launchers aside, and the other ranks that those started."""
    starts_the_real_program = any(_is_handed_the_arguments(child, process) for child in tree.children(process))
    if process.is_python() and not (is_launcher(process) or starts_the_real_program):
        yield process
        own_rank = rank_of(process)
        yield from (child for child in tree.children(process) if rank_of(child) not in (None, own_rank))
    else:
        for child in tree.children(process):
            yield from _python_programs(tree, child)


def _is_handed_the_arguments(child: LocalProcess, parent: LocalProcess) -> bool:
    """Return whether the parent is an installed command that hands its options to a script, as `trl sft` does."""
    if _program_words(parent.argv).endswith(".py"):  # a user's script may start another beside its own work
        return False
    first_option = next((at for at, word in enumerate(child.argv) if word.startswith("--")), None)
    if first_option is None or child.argv == parent.argv or not child.is_python() or rank_of(child) is not None:
        return False
    return set(child.argv[first_option:]) <= set(parent.argv)


def group_into_jobs(
    tree: ProcessTree, pids: Collection[int], computing_pids: Collection[int]
) -> list[list[LocalProcess]]:
    """Group the processes with these pids into jobs. Each job's list begins with its root, such as its launcher.

    A process that is not in `computing_pids` uses the GPU only for graphics, so it is its own root. A notebook server
    or a sweep script starts jobs, but is not part of them.
    """
    jobs: dict[object, dict[int, LocalProcess]] = {}
    for pid in sorted(pids):
        process = tree.by_pid[pid]
        root = _job_root(tree, process, computing_pids) if pid in computing_pids else process
        members = jobs.setdefault(_sibling_ranks_key(tree, root) or root.pid, {})
        members[root.pid] = root
        members[pid] = process
    return [list(members.values()) for members in jobs.values()]


def _job_root(tree: ProcessTree, process: LocalProcess, computing_pids: Collection[int]) -> LocalProcess:
    """Return the highest ancestor that is in the same job as the process, or else the process itself."""
    root = process
    for ancestor in tree.ancestors(process):
        if _is_same_job(root, ancestor, computing_pids):
            root = ancestor
            continue
        is_rank_script = ancestor.name in SHELLS and rank_of(ancestor) is not None
        if not is_rank_script:  # a launcher may start each rank through a shell script, so the search goes past one
            break
    return root


def _is_same_job(child: LocalProcess, parent: LocalProcess, computing_pids: Collection[int]) -> bool:
    """Return whether a child process belongs to its parent's job.

    It does if multiprocessing spawned it or it was forked, or if the parent computes on a GPU or is a launcher.
    """
    is_spawned = any(word.startswith("from multiprocessing.") for word in child.argv[:6])
    is_forked = child.argv == parent.argv
    return is_spawned or is_forked or parent.pid in computing_pids or is_launcher(parent)


def _sibling_ranks_key(tree: ProcessTree, root: LocalProcess) -> object:
    """Return a key that is equal for the ranks of a job without a launcher, or None if `root` is not such a rank.

    Ranks that srun or a shell loop starts share the process that started them, their script, and their rendezvous.
    """
    if rank_of(root) is None or is_launcher(root):
        return None
    starter_pid = next((ancestor.pid for ancestor in tree.ancestors(root) if rank_of(ancestor) is None), None)
    scripts = tuple(word for word in root.argv if word.endswith(".py"))
    return starter_pid, scripts, tuple(root.environment.get(name) for name in _JOB_VARIABLES)
