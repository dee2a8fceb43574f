"""Find the job in a snapshot or a log, and describe it for `gputop whatif`."""

from collections import defaultdict
from typing import NamedTuple

from gputop import units
from gputop.advisor.observation import Observation
from gputop.advisor.session.session import Session
from gputop.catalog import Card, Price
from gputop.cli.context import CommandContext
from gputop.cli.from_recording import recording_of
from gputop.cli.read_recording import fold_recording
from gputop.commandline import PRECISIONS
from gputop.errors import GputopError
from gputop.estimate.speed import Workload

SAME_LOAD_PCT = 15  # a job whose utilization has moved further is in another phase, such as an evaluation


class JobDescription(NamedTuple):
    """What a recording shows of a job. The defaults stand for a job that only flags describe."""

    workload: Workload = Workload()
    card: Card | None = None
    gpus: int = 1
    price: Price | None = None  # of one GPU
    available_bytes: float | None = None  # the memory that the job could have on its present GPU
    stable_s: float = 0  # the length of the period of steady load that the workload's readings come from
    label: str = ""  # its GPUs, its name and that period, for the output
    simulated: bool = False
    notes: tuple[str, ...] = ()


def _describe(observation: Observation, stable_s: float) -> JobDescription:
    """Describe a job from `observation`, which holds its GPUs' recent readings at one moment of a recording.

    Its load has been steady for `stable_s`. If that is 0, the readings are not representative, and are left out.
    """
    has_idle_gaps = observation.gaps is not None  # in its utilization, as when it waits for a dataloader
    workload, notes = observation.workload._replace(starved=has_idle_gaps), []
    label = f"GPU {units.index_ranges([track.index for track in observation.tracks])}"
    if observation.job:
        label += f", {observation.job.root.label}"
    if stable_s:
        label += f", {observation.phase} for {units.duration(stable_s)}"
    else:
        workload = Workload(workload.kind, workload.family, workload.precision, workload.batch)
        notes.append("The job had no stable phase on a GPU of its own, so its load is not used.")
    if observation.server:  # the name of an inference server, such as vLLM
        notes.append(f"{observation.server} reserves its memory up front. Give what it needs with --memory-mib.")
    # A GPU that stays idle under a steady load is not part of the work. Without such a load, it may be a hung rank.
    return JobDescription(
        workload,
        card=observation.card,
        gpus=len(observation.working if stable_s else observation.tracks),
        price=observation.tracks[0].price,
        available_bytes=observation.available_bytes,
        stable_s=stable_s,
        label=label,
        simulated=observation.origin.simulated,
        notes=tuple(notes),
    )


class _StablePhase(NamedTuple):
    """A period in which a job has its GPUs to itself, and its utilization stays about the same."""

    start_s: float
    util_pct: float


class _JobTracker:
    """Follows one job through a recording, to find its longest period of steady load and its peak memory."""

    def __init__(self) -> None:
        self._at_longest_phase = JobDescription()
        self._peak_bytes = 0.0
        self._phase: _StablePhase | None = None

    def add(self, observation: Observation) -> None:
        """Take the job's next readings, and keep its description if they extend its longest period of steady load.

        A period ends when another job shares a GPU, or the load is not steady (`settled`). A new one begins when the
        utilization has moved by more than SAME_LOAD_PCT.
        """
        util_pct = observation.util_pct or 0
        shares_a_gpu = any(len(track.tenants) > 1 for track in observation.tracks)
        if shares_a_gpu or not observation.settled:
            self._phase = None
        elif self._phase is None or abs(util_pct - self._phase.util_pct) > SAME_LOAD_PCT:
            self._phase = _StablePhase(observation.time_s - observation.window_s, util_pct)
        stable_s = observation.time_s - self._phase.start_s if self._phase else 0
        if stable_s >= self._at_longest_phase.stable_s:
            self._at_longest_phase = _describe(observation, stable_s)
        if not observation.server:  # an inference server's memory is what it reserved, not what it needs
            self._peak_bytes = max(self._peak_bytes, observation.memory_peak_bytes or 0)

    def description(self) -> JobDescription:
        """Return the job as it was at the end of its longest period of steady load, with its overall peak memory."""
        job = self._at_longest_phase
        return job._replace(workload=job.workload._replace(memory_bytes=self._peak_bytes or None))


def recorded_job(context: CommandContext) -> JobDescription:
    """Return the job in the recording whose load was steady for the most GPU-seconds. Raise GputopError if none ran."""
    trackers: defaultdict[str | int, _JobTracker] = defaultdict(_JobTracker)  # by job id, or without one by GPU index
    latest: list[Observation] = []

    def track_jobs(session: Session) -> None:
        """Give each busy job's latest readings to its tracker. This is called after each sample of the recording."""
        nonlocal latest
        if session.observations is latest:  # they are recomputed only after some samples
            return
        latest = session.observations
        for observation in latest:
            if observation.in_use and observation.phase != "idle":
                trackers[observation.job.id if observation.job else observation.tracks[0].index].add(observation)

    recording = recording_of(context)
    session = fold_recording(context, recording, track_jobs)
    if not trackers:
        raise _no_job_error(session)
    job = max((tracker.description() for tracker in trackers.values()), key=lambda job: job.stable_s * job.gpus)
    notes = [*recording.notes, *job.notes]
    if len(trackers) > 1:
        notes.append(f"The file has {len(trackers)} jobs or busy GPUs; -p PID or -o INDEX picks another.")
    return job._replace(notes=tuple(notes))


def _no_job_error(session: Session) -> GputopError:
    """Return the error for a recording in which no GPU is busy.

    If gputop's probe inside a job reported its batch size or precision, suggest the flags that give those.
    """
    jobs = (*session.jobs.values(), *session.ended_jobs.values())
    facts = next((job.steps.facts for job in jobs if job.steps), None)
    if facts is None:
        return GputopError("no-job", "No GPU is at work in this recording. Describe the job with flags instead.")
    flags = [f"--batch {facts.batch_size}"] if facts.batch_size else []
    if facts.precision in PRECISIONS:
        flags.append(f"--precision {facts.precision}")
    example = f", such as {' '.join(flags)}" if flags else ""
    problem = "The probed job in this recording ran on no GPU, so its speed says nothing about a card."
    return GputopError("no-job", f"{problem} Describe it with flags instead{example}.")
