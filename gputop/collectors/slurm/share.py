"""Which of a node's GPUs are the job's.

Slurm counts them in NVML's order if it detected them itself, and by device file if gres.conf lists them. Inside a
job's device cgroup NVML shows that job's alone, and counts them from 0.
"""

from collections.abc import Callable, Sequence

from gputop.collectors.slurm.controller import Part
from gputop.collectors.ssh.feed import FeedConnection
from gputop.collectors.ssh.link import WrongRoute
from gputop.samples import Gpu, Sample

UNSURE = (
    "Its GPUs' device files are not in the driver's order, and Slurm may count by either. Where the two differ, a GPU "
    "is shown once the job has used it."
)


def _counted(gpus: Sequence[Gpu]) -> list[int]:
    """Slurm counts each MIG instance as a GPU."""
    return [gpu.device.index for gpu in gpus for _ in gpu.mig or (None,)]


class Share:
    def __init__(self, part: Part, gres: frozenset[int], note: Callable[[str], None]) -> None:
        self.part, self.gres, self._note = part, gres, note
        # The steps of a heterogeneous job all have its leader's id in their environment.
        self._ids = {part.job_id, part.label.partition("+")[0]}
        self.ends_s: float | None = None
        self.has_processes = False
        self._used: set[int] = set()
        self._feed: FeedConnection | None = None

    def narrow(self, sample: Sample, feed: FeedConnection) -> Sample:
        if feed.slurm_job and feed.slurm_job not in self._ids:  # by pam_slurm_adopt, for a user with two jobs there
            raise WrongRoute(f"A session there is put in job {feed.slurm_job[:20]!r}, which has other GPUs.")
        if feed is not self._feed:
            self._feed, self._used = feed, set()
        pids = {process.pid for process in sample.processes if process.slurm_job in self._ids}
        self.has_processes = bool(pids)
        self._used |= {p.gpu for p in sample.placements if p.pid in pids and p.attribution != "candidate"}
        host = sample.host._replace(slurm_job=self.part.label, slurm_ends_s=self.ends_s)
        return sample.on_gpus(frozenset(self._chosen(sample.gpus)))._replace(host=host)

    def _chosen(self, gpus: Sequence[Gpu]) -> set[int]:
        if not self.gres:
            return self._used
        if len(counted := _counted(gpus)) <= len(self.gres):
            if 0 < len(counted) < len(self.gres):
                self._note(f"Only {len(counted)} of the job's {len(self.gres)} GPUs there can be seen.")
            return set(counted)
        by_file = _counted(sorted(gpus, key=lambda gpu: gpu.device.minor or 0))
        orders = [counted] if any(gpu.device.minor is None for gpu in gpus) else [counted, by_file]
        guesses = [{order[at] for at in self.gres if at < len(order)} for order in orders]
        fitting = [guess for guess in guesses if self._used <= guess] or guesses
        if fitting[0] == fitting[-1]:
            return fitting[0]
        self._note(UNSURE)
        return fitting[0] & fitting[1] | self._used & (fitting[0] | fitting[1])
