"""Narrow a stream of samples to the GPUs that the user asked for, by index or by job."""

import os
from collections.abc import Collection, Iterator

from gputop.errors import GputopError
from gputop.samples import Sample
from gputop.units import GIB, index_ranges
from gputop.visible_gpus import visible_gpus


class Scope:
    """Filters samples to the GPUs chosen by index (-o) or CUDA_VISIBLE_DEVICES (-ov), and to a pid's job (-p)."""

    def __init__(self, only: Collection[int] = (), only_visible: bool = False, pid: int | None = None) -> None:
        self._only = frozenset(only)
        self.only_visible = only_visible
        self._pid = pid
        self._chosen_gpus: frozenset[int] | None = None  # settled by the first sample
        self._jobs: set[str] = set()  # every job that the pid has belonged to, or has started
        self._job_gpus: frozenset[int] = frozenset()  # every GPU that those jobs have used
        self._recent_jobs: set[str] = set()  # on the chosen GPUs. How one ended is told after it has left them
        self._may_be_unlisted = False  # the job may be on a GPU without the driver saying so, as in some containers
        self.job_running = False
        self.was_in_job = False  # the pid was one of the job's own processes, and not a script that started it

    def narrow_all(self, samples: Iterator[Sample], past_job_end: bool) -> Iterator[Sample]:
        """Yield each sample filtered to the chosen GPUs and job.

        When the chosen job ends, yield one last sample without GPUs and stop, unless `past_job_end` is set.
        """
        if not (self._only or self.only_visible or self._pid):
            yield from samples
            return
        for sample in map(self.narrow, samples):
            awaits_ending = any(record.is_exiting or not record.ending for record in sample.progress)
            job_has_ended = self.was_in_job and not self.job_running and not awaits_ending
            if job_has_ended and not past_job_end:
                yield sample.without_gpus()
                return
            yield sample

    def narrow(self, sample: Sample) -> Sample:
        """Return the sample with only the chosen GPUs, and with only the chosen job if there is a pid."""
        if self._only or self.only_visible:
            if self._chosen_gpus is None:
                self._chosen_gpus = self._choose_gpus(sample)
            jobs = (self._jobs | sample.jobs_of(self._pid)) if self._pid else self._recent_jobs
            sample = sample.on_gpus(self._chosen_gpus, jobs)
            self._recent_jobs = {process.job for process in sample.processes}
            self._recent_jobs.update(record.job for record in sample.progress)
        return sample if self._pid is None else self._narrow_to_job(sample, self._pid)

    def _narrow_to_job(self, sample: Sample, pid: int) -> Sample:
        """Note whether the job still runs, and return the sample with only that job and the GPUs that it has used."""
        self._jobs |= sample.jobs_of(pid)  # remembered, because a worker may end long before its job
        job_pids = {process.pid for process in sample.processes if process.job in self._jobs}
        self.job_running = bool(job_pids)
        self.was_in_job |= any(pid in (process.pid, *process.worker_pids) for process in sample.processes)
        self._job_gpus |= {placement.gpu for placement in sample.placements if placement.pid in job_pids}
        if sample.gpus and not self._job_gpus:
            self._may_be_unlisted = self._may_be_unlisted or _has_unknown_user(sample)
            sample = sample._replace(host=sample.host._replace(has_other_gpus=not self._may_be_unlisted))
        return sample.on_gpus(self._job_gpus, self._jobs)

    def notes_on(self, first: Sample) -> list[str]:
        """Return a warning if --only-visible hides every GPU of the first sample, and otherwise an empty list."""
        if self._pid or not self.only_visible:
            return []
        if first.gpus and not self._choose_gpus(first):
            return ["CUDA_VISIBLE_DEVICES names none of these GPUs, so CUDA sees none. Leave out -ov to see them."]
        return []

    def _choose_gpus(self, sample: Sample) -> frozenset[int]:
        """Return the indices of the GPUs that the user listed, or that CUDA_VISIBLE_DEVICES names, or that are both.

        Raise an error if a listed GPU is missing, or if CUDA may number the GPUs differently from the driver.
        """
        present = frozenset(gpu.device.index for gpu in sample.gpus)
        if missing := self._only - present:
            hint = f"The indices here are {index_ranges(list(present))}" if present else "There are none here"
            raise GputopError("no-such-gpu", f"There is no GPU {index_ranges(list(missing))}. {hint}.")
        if not self.only_visible:
            return self._only
        visible = visible_gpus(sample.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("CUDA_DEVICE_ORDER"))
        if visible is None:
            raise GputopError(
                "no-such-gpu",
                "These GPUs differ, so CUDA may count them in another order than the driver does. "
                "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or put UUIDs in CUDA_VISIBLE_DEVICES.",
            )
        return frozenset(visible) & (self._only or present)


def _has_unknown_user(sample: Sample) -> bool:
    """Return whether some GPU cannot be read, or is in use by no process that is visible from here."""
    visible_pids = {process.pid for process in sample.processes if process.command}
    explained = {placed.gpu for placed in sample.placements if placed.pid in visible_pids}
    readings = (gpu.reading for gpu in sample.gpus if gpu.device.index not in explained)
    return any(reading is None or reading.util_pct or (reading.memory_used_bytes or 0) >= GIB for reading in readings)
