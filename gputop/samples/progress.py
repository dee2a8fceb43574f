"""The record of a job's progress, and of how it ended, as read from its output."""

from collections.abc import Container
from typing import NamedTuple

OPTIMIZER_STEPS, BATCHES, SAMPLES = "optimizer steps", "batches", "samples"  # the values of `JobProgress.counts`
DEATHS = (
    "exception",
    "killed",  # by SIGKILL
    "out-of-memory",  # killed because the host or the job's cgroup ran out of memory
    "crashed",  # by another signal, such as SIGSEGV
    "failed",  # with an exit status other than 0, and no exception in its output
    "time-limit",
    "preempted",
    "node-failure",
    "stopped-short",  # before its last step, for an unknown reason
)
ENDINGS = ("finished", "cancelled", "unknown", *DEATHS)  # Ctrl-C, SIGTERM and scancel cancel a job


class JobProgress(NamedTuple):
    """What a job's output says of its progress. It is repeated for a short time after the job has ended."""

    job: str  # its id
    source: str | None = None  # where the steps were read: a file's name without its folder, or "tmux pane"
    step: int | None = None  # counted from the start of training, as far as the output tells
    total_steps: int | None = None  # of the whole job, and never of one epoch
    counts: str | None = None  # what a step is, if the output's format says
    stepped_at_s: float | None = None  # when `step` was written
    steps_per_s: float | None = None
    rate_error_pct: float | None = None  # how far the rate may be from that of the rest of the job
    is_rate_measured: bool = False  # gputop saw the step move, and did not take the rate that the job printed
    longest_gap_s: float | None = None  # between two writes of a step. Buffered output makes it long
    wrote_at_s: float | None = None  # when the job last wrote any output, such as an evaluation's progress bar
    nan_since_step: int | None = None  # every loss that was logged from this step on is NaN or infinite

    # The rest is set once the processes that did the job's work have ended.
    ending: str | None = None  # one of ENDINGS
    error: str | None = None  # the masked line that names the exception, or else the signal or the exit status
    is_exiting: bool = False  # its launcher still runs, and may yet write why the job ended

    @property
    def has_died(self) -> bool:
        return self.ending in DEATHS

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether this record is of one of `jobs`."""
        return self.job in jobs

    def shifted(self, shift_s: float) -> "JobProgress":
        """Return a copy with `shift_s` added to its times, which puts them on another machine's clock."""
        stepped_at_s, wrote_at_s = (time_s and time_s + shift_s for time_s in (self.stepped_at_s, self.wrote_at_s))
        return self._replace(stepped_at_s=stepped_at_s, wrote_at_s=wrote_at_s)
