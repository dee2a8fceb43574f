"""Narrow a stream of samples to the GPUs that the user asked for, by index or by job."""

import os
from collections.abc import Collection, Iterator

from gputop.errors import GputopError
from gputop.samples import Sample
from gputop.units import index_ranges
from gputop.visible_gpus import visible_gpus


class Scope:
    def __init__(self, only: Collection[int] = (), only_visible: bool = False, pid: int | None = None) -> None:
        self._only, self.only_visible, self._pid = frozenset(only), only_visible, pid
        self._chosen: frozenset[int] | None = None
        self._jobs: set[str] = set()
        self._job_gpus: frozenset[int] = frozenset()
        self.job_running = False
        self.was_in_job = False  # the process itself, rather than being a script above the job

    def follow(self, samples: Iterator[Sample], to_their_end: bool) -> Iterator[Sample]:
        """Narrowed, and ending with the job unless they were recorded so."""
        if not (self._only or self.only_visible or self._pid):
            yield from samples
        for sample in map(self.narrow, samples):
            if self.was_in_job and not self.job_running and not to_their_end:
                yield sample.without_gpus()
                return
            yield sample

    def narrow(self, sample: Sample) -> Sample:
        if self._only or self.only_visible:
            if self._chosen is None:
                self._chosen = self._choose(sample)
            sample = sample.on_gpus(self._chosen, (self._jobs | sample.jobs_of(self._pid)) if self._pid else ())
        if self._pid is None:
            return sample
        self._jobs |= sample.jobs_of(self._pid)  # remembered, because a worker may end long before its job
        pids = {process.pid for process in sample.processes if process.job in self._jobs}
        self.job_running = bool(pids)
        self.was_in_job |= any(self._pid in (process.pid, *process.worker_pids) for process in sample.processes)
        self._job_gpus |= {placed.gpu for placed in sample.placements if placed.pid in pids}
        return sample.on_gpus(self._job_gpus, self._jobs)

    def notes_on(self, first: Sample) -> list[str]:
        if self.only_visible and first.gpus and not self._pid and not self._choose(first):
            return ["CUDA_VISIBLE_DEVICES names none of these GPUs, so CUDA sees none. Leave out -ov to see them."]
        return []

    def _choose(self, sample: Sample) -> frozenset[int]:
        present = frozenset(gpu.device.index for gpu in sample.gpus)
        if missing := self._only - present:
            here = f"The indices here are {index_ranges(list(present))}" if present else "There are none here"
            raise GputopError("no-such-gpu", f"There is no GPU {index_ranges(list(missing))}. {here}.")
        if not self.only_visible:
            return self._only
        value = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = visible_gpus(sample.gpus, value, os.environ.get("CUDA_DEVICE_ORDER"))
        if visible is None:
            raise GputopError(
                "no-such-gpu",
                "These GPUs differ, so CUDA may count them in another order than the driver does. "
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or put UUIDs in CUDA_VISIBLE_DEVICES.",
            )
        return frozenset(visible) & (self._only or present)
