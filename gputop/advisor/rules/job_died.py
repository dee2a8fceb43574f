"""A job that ended in an error, was killed, or stopped short of its last step."""

import re
from collections.abc import Iterator, Mapping

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.job import Job
from gputop.privacy.command_summary import shared_form
from gputop.units import index_ranges

RULE = "job-died"
RETRACTED_WITHIN_S = 60  # a line that a shell or Slurm writes late may show that the job was cancelled
RESTART = "restart it from its last checkpoint."
_TITLES_AND_ACTIONS = {  # by how the job ended
    "exception": ("The job died of {exception}", f"Read the traceback in its output, fix the cause, and {RESTART}"),
    "gpu-out-of-memory": (
        "The job died: CUDA ran out of memory",
        "Halve the batch and double the accumulation steps, or turn on gradient checkpointing. "
        "`gputop fit` shows what fits.",
    ),
    "out-of-memory": (
        "The job was killed: the host ran out of memory",
        f"Give it more RAM, or use fewer dataloader workers and less cached data. Then {RESTART}",
    ),
    "killed": (
        "The job was killed by SIGKILL",
        "Unless someone meant to kill it, see whether `dmesg` or its scheduler reports a memory limit.",
    ),
    "crashed": (
        "The job was ended by a signal",
        f"See the end of its output, and {RESTART} With PYTHONFAULTHANDLER=1, a crash shows its line.",
    ),
    "failed": ("The job ended in an error", f"Read the end of its output, fix the cause, and {RESTART}"),
    "time-limit": ("The job was stopped at Slurm's time limit", f"Ask for a longer --time, and {RESTART}"),
    "preempted": ("The job was preempted by Slurm", f"Unless Slurm has requeued it, {RESTART}"),
    "node-failure": ("The job died: one of its nodes failed", f"Unless Slurm has requeued it, {RESTART}"),
    "stopped-short": (
        "The job stopped short of its last step, for an unknown reason",
        f"Its output shows no error. Unless it was meant to stop, {RESTART}",
    ),
}
_GPU_OUT_OF_MEMORY = re.compile(r"(?:CUDA|HIP)(?: error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")


def job_died(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Say how a job died. One that finished, was cancelled, or ended in an unknown way gives nothing to show."""
    job = observation.job
    if job is None or job.ending is None or job.ending.is_exiting:
        return None
    if not job.ending.has_died:
        return Advice(RULE, "info", "The job did not die", retracts_s=RETRACTED_WITHIN_S)
    error = job.ending.error or ""
    cause = "gpu-out-of-memory" if _GPU_OUT_OF_MEMORY.search(error) else str(job.ending.ending)
    title, action = _TITLES_AND_ACTIONS[cause]
    exception = error.partition(":")[0].rpartition(".")[2] or "an exception"
    return Advice(
        RULE,
        "warning" if cause == "stopped-short" else "critical",
        title.format(exception=exception),
        tuple(_evidence(job, cause, error)),
        action,
        confidence="medium" if cause in ("stopped-short", "out-of-memory") else "high",
        grade="job",
        cause=cause,
    )


def _evidence(job: Job, cause: str, error: str) -> Iterator[str]:
    """Yield the error, how far the job had come, and which job it was, since it is no longer listed."""
    if error:
        yield error
    if cause == "out-of-memory":
        yield "the kernel killed a process for lack of memory as the job ended"
    if progress := job.progress:
        total = f" of {progress.total_steps:,}" if progress.total_steps else ""
        yield f"its last logged step was {progress.step:,}{total}"
    gpus = f" on GPU {index_ranges(job.gpus)}" if job.gpus else ""
    yield ": ".join(filter(None, (job.root.label + gpus, shared_form(job.root.command))))
