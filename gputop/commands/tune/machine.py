"""The cores, GPUs and memory that trials will find."""

import asyncio
import os

import psutil

from gputop.collectors.gpus.busy import BUSY_PCT, BUSY_SHARE
from gputop.collectors.jobs.proctree import own_cores
from gputop.collectors.live import LiveCollector
from gputop.commands.tune.trial import Room
from gputop.errors import SourceError
from gputop.estimate.memory.margin import CONTEXT_BYTES
from gputop.samples import Gpu, ProbeFacts, Sample
from gputop.visible_gpus import visible_gpus

HOST_SHARE = 0.9  # of the available memory: a trial is ended before the kernel picks some process to kill


class Machine:
    def __init__(self) -> None:
        self.cores = own_cores()
        self._host_bytes = HOST_SHARE * psutil.virtual_memory().available
        self._collector: LiveCollector | None = None
        self._first: Sample | None = None
        try:
            self._collector = asyncio.run(LiveCollector.start())
            self._first = asyncio.run(self._collector.sample())
        except SourceError as error:
            if error.code == "bad-pynvml":  # there may be GPUs, and other jobs on them
                raise

    def gpus(self, facts: ProbeFacts | None = None) -> list[Gpu]:
        """Those that a job may use, as they were before the first trial. `facts` say which it does use."""
        if self._first is None or (facts and facts.device == "cpu"):
            return []
        gpus, named = self._first.gpus, os.environ.get("CUDA_VISIBLE_DEVICES")
        indices = visible_gpus(gpus, named, os.environ.get("CUDA_DEVICE_ORDER"))
        visible = [gpu for gpu in gpus if indices is None or gpu.device.index in indices]
        if facts and facts.gpu_uuid and (facts.world_size or 1) == 1:
            return [gpu for gpu in gpus if gpu.device.uuid == facts.gpu_uuid] or visible
        return visible

    def is_on_host(self, facts: ProbeFacts | None) -> bool:
        return facts.device == "cpu" if facts and facts.device else not self.gpus()

    def room(self, facts: ProbeFacts | None) -> Room:
        if self.is_on_host(facts):
            return Room(self._host_bytes, "host")
        free = [gpu.reading.memory_free_bytes for gpu in self.gpus(facts) if gpu.reading and not gpu.health.mig_mode]
        least = min(filter(None, free), default=0)
        return Room(least - CONTEXT_BYTES if least > CONTEXT_BYTES else None, "gpu")

    def busy(self, facts: ProbeFacts | None = None, again: bool = False) -> list[int]:
        """The GPUs that have another job. Look `again` only between trials, when the last one's load still shows."""
        if self._collector is None or self._first is None:
            return []
        sample = asyncio.run(self._collector.sample(with_processes=True)) if again else self._first
        busy = {placed.gpu for placed in sample.placements if placed.kind in ("compute", "mps")}
        for gpu in () if again else sample.gpus:
            if gpu.reading and (
                (gpu.reading.util_pct or 0) >= BUSY_PCT
                or (gpu.reading.memory_used_bytes or 0) > BUSY_SHARE * (gpu.device.memory_total_bytes or float("inf"))
            ):
                busy.add(gpu.device.index)
        return [gpu.device.index for gpu in self.gpus(facts) if gpu.device.index in busy]
