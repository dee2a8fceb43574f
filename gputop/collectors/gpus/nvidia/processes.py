"""The processes that NVML lists on a GPU. In a container, their pids may be the host's."""

import time
from collections import defaultdict
from typing import Any, Literal, NamedTuple

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import NvmlCaller
from gputop.collectors.gpus.nvidia.fields import device_getter, latest_valid_timestamp_us
from gputop.plausible import plausible
from gputop.samples import Placement

ProcessKind = Literal["compute", "graphics", "mps"]

_NVML_NAMES: dict[ProcessKind, str] = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}
_GETTERS = {
    kind: [device_getter(f"{name}RunningProcesses_v{version}") for version in (3, 2)]
    for kind, name in _NVML_NAMES.items()
}
NO_MIG_INSTANCE = 0xFFFFFFFF
PID_LIMIT = 2**31  # a pid is a signed 32-bit number
FIRST_LOOK_BACK_S = 1  # asking for all of the driver's samples would average over a long window


class NvmlDevice(NamedTuple):
    """A GPU or a MIG instance: NVML's handle of it, and the caller that tracks its failures."""

    handle: Any
    caller: NvmlCaller


class ProcessLister:
    """Lists the processes on one GPU, with the memory and utilization of each."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._previous: list[Placement] = []
        self._samples_since_us = _first_sample_time_us()

    def read(self, gpu: NvmlDevice, mig_instances: list[NvmlDevice], gpu_is_idle: bool) -> list[Placement]:
        """Return the processes on the GPU.

        A GPU that is split by MIG lists its processes only to privileged users, so its instances are asked too.
        """
        listed, has_failed = self._list([gpu, *mig_instances])
        carried_over = []
        if has_failed:  # a call that fails does not show that a job has ended
            carried_over = [old._replace(memory_bytes=None) for old in self._previous if old.pid not in listed]
        self._previous = [*listed.values(), *carried_over]
        if not listed:
            return carried_over
        util_by_pid = self._read_utilization(gpu, set(listed))
        # The driver samples the utilization of busy processes only, so one without a sample is at 0%. But many polls
        # bring no samples at all, and then the utilization is unknown unless the whole GPU is idle.
        default_pct = 0 if util_by_pid or gpu_is_idle else None
        placements = [listed[pid]._replace(util_pct=util_by_pid.get(pid, default_pct)) for pid in listed]
        return placements + carried_over

    def _list(self, devices: list[NvmlDevice]) -> tuple[dict[int, Placement], bool]:
        """Return the devices' processes by pid, and whether a fault kept any compute processes from being listed."""
        listed: dict[int, Placement] = {}
        has_failed = False
        for handle, caller in devices:
            for kind, getters in _GETTERS.items():
                faults_before = caller.fault_count
                entries = caller.read(f"{kind} processes", handle, *getters)
                if kind == "compute" and entries is None and caller.fault_count > faults_before:
                    has_failed = True
                for entry in entries or ():
                    if 0 < entry.pid < PID_LIMIT:
                        listed[entry.pid] = self._placement(entry, kind, listed.get(entry.pid))
        return listed, has_failed

    def _placement(self, entry: Any, kind: ProcessKind, earlier: Placement | None) -> Placement:
        """Return the record of a process on this GPU, from its entry in NVML's list of processes of that `kind`.

        `earlier` is its record from another of NVML's lists, if it was in one. That record is kept, and is marked if
        the process does both compute and graphics.
        """
        if earlier:
            computes_and_draws = {earlier.kind, kind} == {"compute", "graphics"}
            return earlier._replace(kind="compute+graphics") if computes_and_draws else earlier
        memory = entry.usedGpuMemory
        return Placement(
            entry.pid,
            self._index,
            memory_bytes=memory if memory is not None and plausible("memory_bytes", memory) else None,
            kind=kind,
            gpu_instance=None if entry.gpuInstanceId == NO_MIG_INSTANCE else entry.gpuInstanceId,
        )

    def _read_utilization(self, gpu: NvmlDevice, pids: set[int]) -> dict[int, int]:
        """Return the mean utilization since the last call, in percent, of each of `pids` that the driver sampled."""
        latest_us = latest_valid_timestamp_us()
        if self._samples_since_us > latest_us:  # the clock was set back
            self._samples_since_us = _first_sample_time_us()
        since_us = self._samples_since_us
        samples = gpu.caller.read(
            "process utilization", gpu.handle, lambda handle: nv.nvmlDeviceGetProcessUtilization(handle, since_us)
        )
        values_by_pid = defaultdict(list)
        for sample in samples or ():
            pid, time_us, util_pct = sample.pid, sample.timeStamp, sample.smUtil
            if pid in pids and util_pct <= 100 and since_us < time_us < latest_us:
                values_by_pid[pid].append(util_pct)
                self._samples_since_us = max(self._samples_since_us, time_us)
        return {pid: round(sum(values) / len(values)) for pid, values in values_by_pid.items()}


def _first_sample_time_us() -> int:
    """Return the Unix time, in microseconds, from which to ask for utilization samples when there is no earlier one."""
    return int((time.time() - FIRST_LOOK_BACK_S) * 1e6)
