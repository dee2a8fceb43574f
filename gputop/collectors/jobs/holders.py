"""Guess which local processes use which NVIDIA GPUs, for a container in which the driver gives the host's pids.

The evidence is which processes have a GPU's device file open, narrowed by CUDA_VISIBLE_DEVICES and LOCAL_RANK.
"""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from gputop.collectors.jobs.feed import HOST_PID_NAMESPACE, pid_namespace
from gputop.collectors.jobs.grouping import SHELLS, is_launcher, local_rank_of
from gputop.collectors.jobs.proctree import LOADER_WORKER_NAME, LocalProcess, ProcessTree
from gputop.commandline import inference_server, says_inference, says_training
from gputop.samples import Gpu
from gputop.visible_gpus import visible_gpus

# Programs that open a GPU's device file only to watch it.
_MONITORS = (
    *("gputop", "nvitop", "nvtop", "gpustat", "btop", "glances", "all-smi", "gpud"),
    *("nvidia-smi", "nvidia-persistenced", "nvidia-device-plugin", "nvidia_gpu_exporter"),
    *("nv-hostengine", "dcgm-exporter"),
    *("wandb-core", "wandb-xpu", "gpu_stats", "nvidia_gpu_stats"),  # the system monitor of Weights & Biases
)
_MONITOR = re.compile(f"(?:^|[ /])(?:{'|'.join(_MONITORS)})(?: |$)")
# Python programs that do not compute on a GPU themselves.
_CPU_TOOL = re.compile(r"(?:^|[ /])(?:tensorboard|jupyter|wandb|pip|http\.server)")


def in_own_pid_namespace() -> bool:
    """Return whether gputop runs in a pid namespace other than the host's, as in most containers."""
    return pid_namespace() != HOST_PID_NAMESPACE


def _open_files(pid: int) -> set[str] | None:
    """Return the paths that a process has open, or None if they cannot be seen."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return None
    paths = set()
    for descriptor in descriptors:
        with contextlib.suppress(OSError):
            paths.add(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return paths


class DeviceHolders:
    """Finds the local processes that have a GPU's device file open."""

    def __init__(self, tree: ProcessTree, attached_pid: int | None) -> None:
        self._tree, self._attached_pid = tree, attached_pid
        folder = Path(os.environ.get("GPUTOP_DEV_DIR", "/dev")).resolve()
        suffixes = {str(path): path.name.removeprefix("nvidia") for path in folder.glob("nvidia*")}
        self._minors_by_path = {path: int(suffix) for path, suffix in suffixes.items() if suffix.isdecimal()}
        self._uvm_device_path = str(folder / "nvidia-uvm")  # CUDA opens it, and a mere monitor does not

    def open_minors(self, pid: int) -> set[int] | None:
        """Return the N of each /dev/nvidiaN that a process has open.

        Return None if that cannot be seen: the process is another user's, or there are no device files, as on WSL.
        """
        open_files = _open_files(pid) if self._minors_by_path else None
        if open_files is None:
            return None
        return {minor for path, minor in self._minors_by_path.items() if path in open_files}

    def possible_gpus(
        self, gpus: Sequence[Gpu], unexplained: Collection[int], placed_pids: Collection[int]
    ) -> dict[int, list[int]]:
        """Return, by pid, the indices of the GPUs that each local process may be computing on, going by its open files.

        Only the GPUs in `unexplained` count: they are in use, and the driver does not say by which local process.
        Processes in `placed_pids` are left out, since the driver has said where they are.
        """
        open_gpus_by_pid = self._find_holders(gpus)
        main_pids = [
            pid for pid in open_gpus_by_pid if not self._is_worker_or_launcher(pid, open_gpus_by_pid, placed_pids)
        ]
        job_pids = {*main_pids, *placed_pids}
        possible = {}
        for pid in main_pids:
            if pid in placed_pids or self._is_monitor_of_a_job(pid, job_pids):
                continue
            open_unexplained = open_gpus_by_pid[pid].intersection(unexplained)
            if indices := [index for index in self._selected_gpus(pid, gpus) if index in open_unexplained]:
                possible[pid] = indices
        return possible

    def _find_holders(self, gpus: Sequence[Gpu]) -> dict[int, set[int]]:
        """Return, by pid, the indices of the GPUs that each process has open. Known monitors are left out."""
        holders = {}
        for pid, process in self._tree.by_pid.items():
            indices = self._open_gpus(process, gpus)
            if indices and pid != os.getpid() and not _MONITOR.search(" ".join(process.argv[:3])):
                holders[pid] = indices
        return holders

    def _open_gpus(self, process: LocalProcess, gpus: Sequence[Gpu]) -> set[int]:
        """Return the indices of the GPUs whose device files a process has open.

        Where there are no device files, as on WSL, assume all GPUs if it looks like a GPU job, and otherwise none.
        """
        if self._minors_by_path:
            minors = self.open_minors(process.pid) or ()
            return {gpu.device.index for gpu in gpus if gpu.device.minor in minors}
        if self._looks_like_gpu_job(process) and not self._started_gputop(process):
            return {gpu.device.index for gpu in gpus}
        return set()

    def _started_gputop(self, process: LocalProcess) -> bool:
        """Return whether the process is an ancestor of this gputop."""
        gputop = self._tree.by_pid.get(os.getpid())
        return gputop is not None and process in self._tree.ancestors(gputop)

    def _looks_like_gpu_job(self, process: LocalProcess) -> bool:
        """Guess whether a process uses a GPU, where there are no device files to show it.

        It does if the user asked gputop to watch it or an ancestor, or if it is Python with a local rank or with
        CUDA_VISIBLE_DEVICES set. Shells never count, and nor do Python tools such as TensorBoard unless so watched.
        """
        if process.name in SHELLS:
            return False
        if self._attached_pid in (process.pid, *(ancestor.pid for ancestor in self._tree.ancestors(process))):
            return True
        is_python = re.search("python|::", process.argv[0])  # Ray and vLLM retitle their workers, as in "ray::Trainer"
        if not is_python or _CPU_TOOL.search(" ".join(process.argv[1:3])):
            return False
        return local_rank_of(process) is not None or bool(self._tree.getenv(process, "CUDA_VISIBLE_DEVICES"))

    def _is_worker_or_launcher(self, pid: int, holder_pids: Collection[int], placed_pids: Collection[int]) -> bool:
        """Return whether a process has a GPU open only as a worker or a launcher.

        A forked worker inherits its parent's open files, and a launcher opens them to count the GPUs. `holder_pids`
        have a GPU's device file open, and `placed_pids` are those that the driver lists on a GPU.
        """
        process = self._tree.by_pid[pid]
        parent = self._tree.by_pid.get(process.parent_pid)
        is_forked = parent is not None and (parent.argv, parent.environment) == (process.argv, process.environment)
        parent_has_gpu = process.parent_pid in holder_pids or process.parent_pid in placed_pids
        if process.name == LOADER_WORKER_NAME or (is_forked and parent_has_gpu):
            return True
        return is_launcher(process) and any(child.pid in holder_pids for child in self._tree.descendants(process))

    def _is_monitor_of_a_job(self, pid: int, job_pids: Collection[int]) -> bool:
        """Return whether one of `job_pids` started the process, and nothing suggests that it computes too.

        An experiment tracker's monitor opens the device files to read the driver, under any name.
        """
        process = self._tree.by_pid[pid]
        starter = next((ancestor for ancestor in self._tree.ancestors(process) if ancestor.pid in job_pids), None)
        if starter is None or not self._minors_by_path or _CPU_TOOL.search(" ".join(starter.argv[:3])):
            return False
        return not self._shows_signs_of_computing(process, starter)

    def _shows_signs_of_computing(self, process: LocalProcess, starter: LocalProcess) -> bool:
        """Return whether a process that `starter` started seems to compute on a GPU itself, rather than monitor one.

        The signs are an open /dev/nvidia-uvm, which CUDA needs and a monitor does not; a local rank or
        CUDA_VISIBLE_DEVICES of its own; or a command line that suggests training or inference.
        """
        command = " ".join(process.argv)
        visible = self._tree.getenv(process, "CUDA_VISIBLE_DEVICES")
        signs = (
            self._uvm_device_path in (_open_files(process.pid) or ()),
            local_rank_of(process) not in (None, local_rank_of(starter)),
            bool(visible) and visible != self._tree.getenv(starter, "CUDA_VISIBLE_DEVICES"),
            says_training(command) or says_inference(command) or inference_server(command),
        )
        return any(signs)

    def _selected_gpus(self, pid: int, gpus: Sequence[Gpu]) -> list[int]:
        """Return the indices of the GPUs that a process would use, given its CUDA_VISIBLE_DEVICES and local rank."""
        process = self._tree.by_pid[pid]
        setting = self._tree.getenv(process, "CUDA_VISIBLE_DEVICES")
        visible = visible_gpus(gpus, setting, self._tree.getenv(process, "CUDA_DEVICE_ORDER"))
        if visible is None:
            return [gpu.device.index for gpu in gpus]
        rank = local_rank_of(process)
        if rank is None or (setting is not None and len(visible) == 1):  # a launcher may give each rank its one GPU
            return visible
        return visible[rank : rank + 1]
