"""The processes that the driver lists on a GPU, under the pids that the driver knows them by."""

import time
from collections import defaultdict
from typing import Any, Literal

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import Calls
from gputop.collectors.gpus.nvidia.fields import call
from gputop.plausible import plausible
from gputop.samples import Placement

_KINDS: dict[Literal["compute", "graphics", "mps"], str] = {
    "compute": "Compute",
    "graphics": "Graphics",
    "mps": "MPSCompute",
}
_WAYS = {kind: [call(f"{word}RunningProcesses_v{v}") for v in (3, 2)] for kind, word in _KINDS.items()}
NO_INSTANCE = 0xFFFFFFFF
FIRST_LOOK_BACK_S = 1  # asking for everything would average over a long window


def _a_moment_ago_us() -> int:
    return int((time.time() - FIRST_LOOK_BACK_S) * 1e6)


class Listing:
    def __init__(self, index: int, calls: Calls) -> None:
        self._index, self._calls = index, calls
        self._before: list[Placement] = []
        self._since_us = _a_moment_ago_us()

    def read(self, handle: Any, instances: list[tuple[Any, Calls]], idle: bool) -> list[Placement]:
        """A MIG parent lists processes only to the privileged, so its instances are asked too."""
        found: dict[int, Placement] = {}
        failed = False
        for device, calls in [(handle, self._calls), *instances]:
            for kind, ways in _WAYS.items():
                faults = calls.faults
                entries = calls.ask(f"{kind} processes", device, *ways)
                failed |= entries is None and calls.faults > faults and kind == "compute"
                for entry in entries or ():
                    if 0 < entry.pid < 2**31:
                        found[entry.pid] = self._placement(entry, kind, found.get(entry.pid))
        unread = [each._replace(memory_bytes=None) for each in self._before if failed and each.pid not in found]
        self._before = [*found.values(), *unread]  # a call that fails does not say that a job has ended
        if not found:
            return unread
        shares = self._shares(handle, set(found))
        absent = 0 if shares or idle else None  # only busy processes get a sample, but many polls bring none at all
        return [placed._replace(util_pct=shares.get(pid, absent)) for pid, placed in found.items()] + unread

    def _placement(
        self, entry: Any, kind: Literal["compute", "graphics", "mps"], earlier: Placement | None
    ) -> Placement:
        if earlier:
            both = {earlier.kind, kind} == {"compute", "graphics"}
            return earlier._replace(kind="compute+graphics") if both else earlier
        memory = entry.usedGpuMemory
        return Placement(
            entry.pid,
            self._index,
            memory_bytes=memory if memory is not None and plausible("memory_bytes", memory) else None,
            kind=kind,
            gpu_instance=None if entry.gpuInstanceId == NO_INSTANCE else entry.gpuInstanceId,
        )

    def _shares(self, handle: Any, pids: set[int]) -> dict[int, int]:
        latest_us = (time.time() + 1) * 1e6
        if self._since_us > latest_us:  # the clock was set back
            self._since_us = _a_moment_ago_us()
        since_us = self._since_us
        samples = self._calls.ask(
            "process utilization", handle, lambda h: nv.nvmlDeviceGetProcessUtilization(h, since_us)
        )
        by_pid = defaultdict(list)
        for sample in samples or ():
            pid, stamp_us, util_pct = sample.pid, sample.timeStamp, sample.smUtil
            if pid in pids and util_pct <= 100 and since_us < stamp_us < latest_us:
                by_pid[pid].append(util_pct)
                self._since_us = max(self._since_us, stamp_us)
        return {pid: round(sum(values) / len(values)) for pid, values in by_pid.items()}
