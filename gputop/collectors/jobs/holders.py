"""In a container the driver's pids may be the host's. Find the local processes behind them.

The evidence is who holds a GPU's device file, narrowed by CUDA_VISIBLE_DEVICES and LOCAL_RANK.
"""

import contextlib
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from gputop.collectors.jobs.feed import HOST_PID_NAMESPACE, pid_namespace
from gputop.collectors.jobs.grouping import SHELLS, is_launcher, local_rank_of
from gputop.collectors.jobs.proctree import LocalProcess, ProcessTree
from gputop.commandline import inference_server, says_inference, says_training
from gputop.samples import Gpu
from gputop.visible_gpus import visible_gpus

_MONITORS = (
    *("gputop", "nvitop", "nvtop", "gpustat", "btop", "glances", "all-smi", "gpud"),
    *("nvidia-smi", "nvidia-persistenced", "nvidia-device-plugin", "nvidia_gpu_exporter"),
    *("nv-hostengine", "dcgm-exporter"),
    *("wandb-core", "wandb-xpu", "gpu_stats", "nvidia_gpu_stats"),  # the system monitor of Weights & Biases
)
_MONITOR = re.compile(f"(?:^|[ /])(?:{'|'.join(_MONITORS)})(?: |$)")
_CPU_TOOL = re.compile(r"(?:^|[ /])(?:tensorboard|jupyter|wandb|pip|http\.server)")


def in_own_pid_namespace() -> bool:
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


class Holders:
    def __init__(self, tree: ProcessTree, attached_pid: int | None) -> None:
        self._tree, self._attached_pid = tree, attached_pid
        folder = Path(os.environ.get("GPUTOP_DEV_DIR", "/dev")).resolve()
        self._minors = {str(path): int(path.name[6:]) for path in folder.glob("nvidia*") if path.name[6:].isdecimal()}
        self._unified_memory_file = str(folder / "nvidia-uvm")

    def held_minors(self, pid: int) -> set[int] | None:
        """None when that cannot be seen: the process is another user's, or there are no device files, as on WSL."""
        files = _open_files(pid) if self._minors else None
        return None if files is None else {minor for path, minor in self._minors.items() if path in files}

    def infer(self, gpus: Sequence[Gpu], unexplained: Collection[int], placed: Collection[int]) -> dict[int, list[int]]:
        """For each local process that may be on an unexplained GPU, those that it may be on."""
        suspects = self._suspects(gpus)
        users = {pid: held for pid, held in suspects.items() if not self._is_helper(pid, suspects, placed)}
        jobs = {*users, *placed}
        users = {pid: held for pid, held in users.items() if not self._only_watches_a_job(pid, jobs)}
        choices = {
            pid: [i for i in self._narrowed(pid, gpus) if i in held and i in unexplained] for pid, held in users.items()
        }
        return {pid: indices for pid, indices in choices.items() if indices and pid not in placed}

    def _suspects(self, gpus: Sequence[Gpu]) -> dict[int, set[int]]:
        suspects = {}
        own = self._tree.by_pid.get(os.getpid())
        ours = {os.getpid(), *(process.pid for process in (self._tree.ancestors(own) if own else ()))}
        for pid, process in self._tree.by_pid.items():
            if self._minors:
                minors = self.held_minors(pid) or ()
                held = {gpu.device.index for gpu in gpus if gpu.device.minor in minors}
            else:
                held = (
                    {gpu.device.index for gpu in gpus} if pid not in ours and self._looks_the_part(process) else set()
                )
            if held and pid != os.getpid() and not _MONITOR.search(" ".join(process.argv[:3])):
                suspects[pid] = held
        return suspects

    def _looks_the_part(self, process: LocalProcess) -> bool:
        """Without device files, all that is left is the user's word and the environment."""
        if process.name in SHELLS:
            return False
        if self._attached_pid in (process.pid, *(parent.pid for parent in self._tree.ancestors(process))):
            return True
        if not re.search("python|::", process.argv[0]) or _CPU_TOOL.search(" ".join(process.argv[1:3])):
            return False
        return local_rank_of(process) is not None or bool(self._tree.setting(process, "CUDA_VISIBLE_DEVICES"))

    def _is_helper(self, pid: int, suspects: Collection[int], placed: Collection[int]) -> bool:
        """Loader workers inherit their parent's open files, and a launcher opens them to count GPUs."""
        process = self._tree.by_pid[pid]
        parent = self._tree.by_pid.get(process.parent_pid)
        forked = parent is not None and (parent.argv, parent.environment) == (process.argv, process.environment)
        if process.name == "pt_data_worker" or (
            forked and (process.parent_pid in suspects or process.parent_pid in placed)
        ):
            return True
        below = self._tree.descendants(process, stop_at=lambda _: False)
        return is_launcher(process) and any(child.pid in suspects for child in below)

    def _only_watches_a_job(self, pid: int, jobs: Collection[int]) -> bool:
        """Return whether one of `jobs` started the process, and nothing suggests that it computes too.

        An experiment tracker's monitor opens the device files to read the driver, under any name.
        """
        process = self._tree.by_pid[pid]
        starter = next((each for each in self._tree.ancestors(process) if each.pid in jobs), None)
        if starter is None or not self._minors or _CPU_TOOL.search(" ".join(starter.argv[:3])):
            return False
        command = " ".join(process.argv)
        visible = {self._tree.setting(each, "CUDA_VISIBLE_DEVICES") for each in (process, starter)}
        signs_of_computing = (
            self._unified_memory_file in (_open_files(pid) or ()),  # which CUDA opens
            local_rank_of(process) not in (None, local_rank_of(starter)),
            len(visible) > 1 and self._tree.setting(process, "CUDA_VISIBLE_DEVICES"),
            says_training(command) or says_inference(command) or inference_server(command),
        )
        return not any(signs_of_computing)

    def _narrowed(self, pid: int, gpus: Sequence[Gpu]) -> list[int]:
        process = self._tree.by_pid[pid]
        value, order = (self._tree.setting(process, name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"))
        visible = visible_gpus(gpus, value, order)
        if visible is None:
            return [gpu.device.index for gpu in gpus]
        rank = local_rank_of(process)
        if rank is None or (value is not None and len(visible) == 1):  # a launcher may give each rank its one GPU
            return visible
        return visible[rank : rank + 1]
