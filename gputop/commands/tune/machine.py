"""The cores, GPUs and memory that are available to trials."""

import asyncio
import os
from collections.abc import Sequence

import psutil

from gputop.collectors.gpus.busy import compute_processes, why_busy
from gputop.collectors.jobs.proctree import own_cores
from gputop.collectors.live import LiveCollector
from gputop.commands.tune.trial import MemoryBudget
from gputop.errors import SourceError
from gputop.estimate.memory.margin import CONTEXT_BYTES
from gputop.samples import Gpu, ProbeFacts, Sample
from gputop.visible_gpus import visible_gpus

HOST_SHARE = 0.9  # of the available memory: a trial is ended before the kernel picks some process to kill


def _visible_to_cuda(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows, or all of them if that cannot be told."""
    indices = visible_gpus(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
    return [gpu for gpu in gpus if indices is None or gpu.device.index in indices]


class Machine:
    """This machine as it was before the first trial. Without a GPU driver, it has no GPUs."""

    def __init__(self) -> None:
        self.cores = own_cores()
        self._host_bytes = HOST_SHARE * psutil.virtual_memory().available
        self._collector: LiveCollector | None = None
        self._first_sample: Sample | None = None
        try:
            self._collector = asyncio.run(LiveCollector.start())
            self._first_sample = asyncio.run(self._collector.sample())
        except SourceError as error:
            if error.code == "bad-pynvml":  # there may be GPUs, and other jobs on them
                raise

    def gpus(self, facts: ProbeFacts | None = None) -> list[Gpu]:
        """Return the GPUs that a trial may use.

        `facts` is the job's set-up as reported from inside it. With that, a CPU job gets no GPU, and a single-process
        job only the one that it is on.
        """
        if self._first_sample is None or (facts and facts.device == "cpu"):
            return []
        gpus = self._first_sample.gpus
        if facts and facts.gpu_uuid and (facts.world_size or 1) == 1:
            return [gpu for gpu in gpus if gpu.device.uuid == facts.gpu_uuid] or _visible_to_cuda(gpus)
        return _visible_to_cuda(gpus)

    def lowest_compute_capability(self) -> float | None:
        """Return the compute capability of the oldest GPU that a trial may use, if any is known."""
        return min(filter(None, (gpu.device.compute_capability for gpu in self.gpus())), default=None)

    def uses_host_memory(self, facts: ProbeFacts | None) -> bool:
        """Return whether the job runs on the CPU. Until it reports its device, assume so only if there is no GPU."""
        if facts and facts.device:
            return facts.device == "cpu"
        return not self.gpus()

    def free_memory(self, facts: ProbeFacts | None) -> MemoryBudget:
        """Return the memory that is free for the job: the host's, or that of its fullest GPU less a CUDA context."""
        if self.uses_host_memory(facts):
            return MemoryBudget(self._host_bytes, "host")
        free = [gpu.reading.memory_free_bytes for gpu in self.gpus(facts) if gpu.reading and not gpu.health.mig_mode]
        least_bytes = min(filter(None, free), default=0)
        return MemoryBudget(least_bytes - CONTEXT_BYTES if least_bytes > CONTEXT_BYTES else None, "gpu")

    def busy_at_start(self) -> list[int]:
        """Return the indices of the GPUs that another job was using before the first trial."""
        if self._first_sample is None:
            return []
        return [gpu.device.index for gpu in self.gpus() if why_busy(self._first_sample, gpu.device.index)]

    def busy_between_trials(self) -> list[int]:
        """Return the indices of the GPUs that have a compute process now, while no trial is running.

        Utilization is ignored, because the driver still reports that of the trial that has just ended.
        """
        if self._collector is None or self._first_sample is None:
            return []
        sample = asyncio.run(self._collector.sample(with_processes=True))
        return [gpu.device.index for gpu in self.gpus() if compute_processes(sample, gpu.device.index)]
