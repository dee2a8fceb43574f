"""Find where a job's output goes, through the links in /proc/PID/fd."""

import contextlib
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple

from gputop.collectors.host.procfs import read_argv, read_environment, read_stat, read_uid, read_whole
from gputop.collectors.jobs.files import open_regular_file, path_for
from gputop.collectors.jobs.proctree import LocalProcess
from gputop.collectors.jobs.progress.outputs import LogFile, Output, TmuxPane
from gputop.collectors.jobs.watched_job import WatchedJob
from gputop.privacy.redact import mask_text, printable

STDOUT_AND_STDERR = (1, 2)
MAX_PIPES = 4  # one after the other, as in `| grep -v Warning | ts | tee train.log`
MAX_DESCRIPTORS = 512
MAX_FOLDER_ENTRIES = 3000  # that are looked at in the search for event files
MAX_ENTRIES_OF_ONE_FOLDER = 300  # a larger one holds a data set
MAX_FOLDER_DEPTH = 9  # Hydra and Lightning together make logs/train/runs/DATE/TIME/tensorboard/version_0
_LOG_NAME = re.compile(r"(?:\.(?:log|txt|out|err|jsonl|wandb)|\blog)$|tfevents")
_NOT_THE_JOBS_LOG = re.compile(r"/(?:core-)?debug[^/]*\.log$")  # those of W&B itself
_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<time_s>\d+)\..*\.(?P<pid>\d+)\.\d+")
_SKIPPED_FOLDERS = (".", "__pycache__", "venv", "node_modules", "site-packages", "wandb", "checkpoint-")
_ONLY_WATCHES = re.compile(r"\b(?:tensorboard|gputop|nvitop|gpustat|wandb)\b")


class Found(NamedTuple):
    """One of a job's outputs, before it is opened."""

    identity: tuple[int, int]  # its device and inode
    stream: tuple[int, int] | None  # those of the stdout or stderr that leads to it, which may be a pipe
    open: Callable[[], Output | None]


class Search:
    """Finds the outputs of jobs at one moment. What it learns about the other processes serves all of those jobs."""

    def __init__(self) -> None:
        self._event_files: dict[tuple[int, int], list[str]] = {}  # by the folder that was searched

    def outputs_of(self, job: WatchedJob, with_event_files: bool) -> Iterator[Found]:
        """Yield the outputs of a job's first rank and launcher, and the error output of its other ranks."""
        first = job.ranks[0]
        for process in (first, *job.processes):
            is_main = process is first or process not in job.ranks
            for descriptor in STDOUT_AND_STDERR if is_main else (2,):
                if stream := _status(f"/proc/{process.pid}/fd/{descriptor}"):
                    for found in self._follow(process, process.pid, descriptor, MAX_PIPES):
                        yield found._replace(stream=_identity(stream))
        if srun := self._srun_of(first):
            for descriptor in STDOUT_AND_STDERR:
                yield from self._follow(first, srun, descriptor, MAX_PIPES)
        wandb_services = [worker for worker in job.workers.get(first.pid, ()) if worker.name.startswith("wandb")]
        for process in (first, *wandb_services):
            for descriptor, path in _files_written_by(process.pid):
                if _LOG_NAME.search(path) and not _NOT_THE_JOBS_LOG.search(path):
                    yield from self._follow(first, process.pid, descriptor, 0)
        if with_event_files:
            yield from self._closed_event_files(first)

    def _follow(self, owner: LocalProcess, pid: int, descriptor: int, pipes_left: int) -> Iterator[Found]:
        """Yield the file or tmux pane that a descriptor of `pid` leads to. `owner` is the job's process."""
        link = f"/proc/{pid}/fd/{descriptor}"
        status, path = _status(link), _target(link)
        if status is None:
            return
        if stat.S_ISREG(status.st_mode):
            is_own = pid == owner.pid and _is_opened_for_this_run(owner, descriptor, status)
            yield Found(_identity(status), None, partial(_open_log, owner, link, path, is_own))
        elif path.startswith("/dev/pts/"):
            yield Found(_identity(status), None, partial(TmuxPane, owner, path))
        elif stat.S_ISFIFO(status.st_mode) and pipes_left and (reader := self._readers.get(_identity(status))):
            descriptors = [descriptor for descriptor, _ in _files_written_by(reader)]
            if descriptors and _name_of(reader) == "tee":
                yield from self._follow(owner, reader, descriptors[0], 0)
            else:
                yield from self._follow(owner, reader, 1, pipes_left - 1)

    def _srun_of(self, process: LocalProcess) -> int | None:
        """Return the pid of the srun that prints a Slurm task's output, if it is the job's only one on this host."""
        environment = process.environment
        if "SLURM_STEP_ID" not in environment:
            return None
        pids = [pid for pid, slurm_job in self._sruns.items() if slurm_job == environment.get("SLURM_JOB_ID")]
        return pids[0] if len(pids) == 1 and read_uid(pids[0]) == read_uid(process.pid) else None

    @cached_property
    def _sruns(self) -> dict[int, str]:
        """The Slurm job of each srun, by pid. The helper that each one forks is left out."""
        sruns = {pid: process for pid in _all_pids() if (process := read_stat(pid)) and process.name == "srun"}
        topmost = (pid for pid, process in sruns.items() if process.parent_pid not in sruns)
        return {pid: read_environment(pid).get("SLURM_JOB_ID", "") for pid in topmost}

    @cached_property
    def _readers(self) -> dict[tuple[int, int], int]:
        """The pid of the process that has each pipe as its standard input."""
        inputs = ((pid, _status(f"/proc/{pid}/fd/0")) for pid in _all_pids())
        return {_identity(status): pid for pid, status in inputs if status and stat.S_ISFIFO(status.st_mode)}

    @cached_property
    def _python_streams(self) -> list[tuple[int, tuple[int, int]]]:
        """The pid of each Python process, with the identity of its standard output and of its standard error."""
        pids = [pid for pid in _all_pids() if os.path.basename(_target(f"/proc/{pid}/exe")).startswith("python")]
        streams = ((pid, _status(f"/proc/{pid}/fd/{number}")) for pid in pids for number in STDOUT_AND_STDERR)
        return [(pid, _identity(status)) for pid, status in streams if status]

    def has_other_writer(self, job: WatchedJob, found: Found) -> bool:
        """Return whether a Python program that is neither part of the job nor above it writes to the same output."""
        own_pids = {process.pid for process in job.processes}
        above = set(_lineage(job.processes[0].pid))
        return any(
            pid not in above
            and pid != os.getpid()
            and own_pids.isdisjoint(_lineage(pid))
            and not _ONLY_WATCHES.search(" ".join(map(os.path.basename, read_argv(pid)[:3])))
            for pid, identity in self._python_streams
            if identity in (found.identity, found.stream)
        )

    def _closed_event_files(self, process: LocalProcess) -> Iterator[Found]:
        """Yield a process's TensorBoard files, which PyTorch closes after each write."""
        for own_path in self.event_files_of(process):
            path = path_for(process.pid, own_path)
            if status := _status(path):
                yield Found(_identity(status), None, partial(_open_log, process, path, path, True))

    def event_files_of(self, process: LocalProcess) -> Iterator[str]:
        """Yield the paths, as the process sees them, of the TensorBoard files whose names hold its pid."""
        named = (word.rpartition("=")[2] for word in process.argv[1:])
        for folder in filter(None, (".", *named)):
            status = _status(path_for(process.pid, folder))
            if status is None or not stat.S_ISDIR(status.st_mode):
                continue
            if _identity(status) not in self._event_files:
                self._event_files[_identity(status)] = list(_event_files_below(path_for(process.pid, folder)))
            for relative_path in self._event_files[_identity(status)]:
                name = _EVENT_FILE.search(relative_path)
                if name and int(name["pid"]) == process.namespace_pid and int(name["time_s"]) >= process.started_s - 1:
                    yield os.path.join(folder, relative_path)


def _open_log(owner: LocalProcess, link: str, path: str, is_own: bool) -> LogFile | None:
    file = open_regular_file(owner.pid, link)
    return LogFile(file, printable(mask_text(os.path.basename(path))), is_own) if file else None


def _is_opened_for_this_run(process: LocalProcess, descriptor: int, status: os.stat_result) -> bool:
    """Return whether a file cannot hold an earlier run's lines: it is not appended to, nor the parent's own output."""
    flags = re.search(rb"flags:\s*(\d+)", read_whole(f"/proc/{process.pid}/fdinfo/{descriptor}"))
    parents = (_status(f"/proc/{process.parent_pid}/fd/{number}") for number in STDOUT_AND_STDERR)
    is_inherited = any(parent and os.path.samestat(parent, status) for parent in parents)
    return flags is not None and not int(flags[1], 8) & os.O_APPEND and not is_inherited


def _files_written_by(pid: int) -> Iterator[tuple[int, str]]:
    """Yield the descriptor and the path of each file that a process has open for writing, beyond the standard ones."""
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as links:
        for link in islice(links, MAX_DESCRIPTORS):
            path = _target(link.path)
            is_file = int(link.name) > 2 and path.startswith("/") and not path.startswith(("/dev/", "/proc/"))
            if is_file and link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                yield int(link.name), path


def _event_files_below(top: str) -> Iterator[str]:
    """Yield the relative paths of the event files below a folder, looking first where the latest changes were made."""
    folders, entries_left = deque([("", 0)]), MAX_FOLDER_ENTRIES
    while folders and entries_left > 0:
        folder, depth = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(os.path.join(top, folder)) as listing:
            entries = list(islice(listing, MAX_ENTRIES_OF_ONE_FOLDER))
            entries_left -= len(entries)
            yield from (os.path.join(folder, entry.name) for entry in entries if "tfevents" in entry.name)
            below = [entry for entry in entries if entry.is_dir(follow_symlinks=False) and depth < MAX_FOLDER_DEPTH]
            below.sort(key=lambda entry: -entry.stat().st_mtime)
            names = (entry.name for entry in below if not entry.name.startswith(_SKIPPED_FOLDERS))
            folders += ((os.path.join(folder, name), depth + 1) for name in names)


def _lineage(pid: int) -> Iterator[int]:
    """Yield a pid and those of its ancestors."""
    while pid > 0 and (process := read_stat(pid)):
        yield pid
        pid = process.parent_pid


def _name_of(pid: int) -> str | None:
    process = read_stat(pid)
    return process.name if process else None


def _all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (OSError, ValueError):
        return None


def _target(link: str) -> str:
    try:
        return os.readlink(link).removesuffix(" (deleted)")
    except OSError:
        return ""


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino
