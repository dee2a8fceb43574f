"""Work out which of a node's GPUs belong to a Slurm job.

Slurm counts them in NVML's order if it detected them itself, and by device file if gres.conf lists them. Inside a
job's device cgroup NVML shows that job's alone, and counts them from 0.
"""

from collections.abc import Callable, Sequence

from gputop.collectors.slurm.controller import QueueEntry
from gputop.collectors.ssh.feed import FeedConnection
from gputop.collectors.ssh.link import WrongRoute
from gputop.samples import Gpu, Sample

AMBIGUOUS_ORDER = (
    "Its GPUs' device files are not in the driver's order, and Slurm may count by either. Where the two differ, a GPU "
    "is shown once the job has used it."
)


class NodeShare:
    """The GPUs that one Slurm job, array task or component has on one node. It narrows the node's samples to them."""

    def __init__(self, part: QueueEntry, slurm_indices: frozenset[int], add_note: Callable[[str], None]) -> None:
        self.part = part
        self.slurm_indices = slurm_indices  # of the part's GPUs; empty if the cluster does not schedule GPUs
        self.ends_s: float | None = None  # when the part reaches its time limit
        self.has_processes = False  # in the latest sample
        self._add_note = add_note
        # The steps of a heterogeneous job all have its leader's id in their environment.
        self._job_ids = {part.job_id, part.label.partition("+")[0]}
        self._connection: FeedConnection | None = None
        self._used_gpus: set[int] = set()  # that the part's processes have been seen on, during this connection

    def narrow(self, sample: Sample, connection: FeedConnection) -> Sample:
        """Return a node's sample with only this Slurm job's GPUs, and remember which GPUs its processes have used.

        Raise WrongRoute if the login to the node was put in another job, whose GPUs it would show.
        """
        # pam_slurm_adopt may put the login in the wrong job, for a user who has two jobs on the node.
        if connection.slurm_job and connection.slurm_job not in self._job_ids:
            raise WrongRoute(f"A session there is put in job {connection.slurm_job[:20]!r}, which has other GPUs.")
        if connection is not self._connection:  # another connection may number the GPUs differently
            self._connection, self._used_gpus = connection, set()
        pids = {process.pid for process in sample.processes if process.slurm_job in self._job_ids}
        self.has_processes = bool(pids)
        for placement in sample.placements:
            if placement.pid in pids and placement.attribution != "candidate":  # a candidate is only a guess
                self._used_gpus.add(placement.gpu)
        host = sample.host._replace(slurm_job=self.part.label, slurm_ends_s=self.ends_s)
        return sample.on_gpus(frozenset(self._own_gpus(sample.gpus)))._replace(host=host)

    def _own_gpus(self, gpus: Sequence[Gpu]) -> set[int]:
        """Return the driver's indices of this Slurm job's GPUs on the node.

        If Slurm allocated none, they are the GPUs that the job's processes have been seen on.
        """
        allocated_count = len(self.slurm_indices)
        if not allocated_count:
            return self._used_gpus
        visible = _indices_in_slurm_count(gpus)
        if len(visible) > allocated_count:
            return self._translate_slurm_indices(gpus)
        if 0 < len(visible) < allocated_count:
            self._add_note(f"Only {len(visible)} of the job's {allocated_count} GPUs there can be seen.")
        return set(visible)  # the job's cgroup hides all others

    def _translate_slurm_indices(self, gpus: Sequence[Gpu]) -> set[int]:
        """Return the driver's indices of the GPUs that Slurm allocated, on a node that shows other jobs' GPUs too.

        Slurm may number the GPUs in the driver's order or in that of the device files. If only one order covers the
        GPUs that the job has used, take that one. Otherwise return the GPUs that are the job's in both orders, and
        those that are the job's in one order and that it has used.
        """
        by_driver = self._allocated_among(gpus)
        if any(gpu.device.minor is None for gpu in gpus):
            return by_driver
        by_file = self._allocated_among(sorted(gpus, key=lambda gpu: gpu.device.minor or 0))
        if by_driver == by_file:
            return by_driver
        consistent_with_use = [guess for guess in (by_driver, by_file) if self._used_gpus <= guess]
        if len(consistent_with_use) == 1:
            return consistent_with_use[0]
        self._add_note(AMBIGUOUS_ORDER)
        return (by_driver & by_file) | (self._used_gpus & (by_driver | by_file))

    def _allocated_among(self, ordered_gpus: Sequence[Gpu]) -> set[int]:
        """Return the driver's indices of the job's GPUs, supposing that Slurm numbers the GPUs in this order."""
        counted = _indices_in_slurm_count(ordered_gpus)
        return {index for slurm_index, index in enumerate(counted) if slurm_index in self.slurm_indices}


def _indices_in_slurm_count(gpus: Sequence[Gpu]) -> list[int]:
    """Return the driver's index for each thing that Slurm counts as a GPU: a whole GPU, or a MIG instance."""
    return [gpu.device.index for gpu in gpus for _ in range(len(gpu.mig) or 1)]
