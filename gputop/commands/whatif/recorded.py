"""The job in a snapshot or a log, as `gputop whatif` needs it described."""

from typing import NamedTuple

from gputop import units
from gputop.advisor.observation import Observation
from gputop.advisor.session.session import Session
from gputop.catalog import Card, Price
from gputop.cli.folding import fold_recording
from gputop.cli.recordings import recording_of
from gputop.cli.setup import CommandContext
from gputop.commandline import PRECISIONS
from gputop.errors import GputopError
from gputop.estimate.speed import Workload

SAME_LOAD_PCT = 15  # a job whose utilization has moved further is in another phase, such as an evaluation


class Described(NamedTuple):
    work: Workload = Workload()
    card: Card | None = None
    gpus: int = 1
    price: Price | None = None
    available_bytes: float | None = None
    stable_s: float = 0
    about: str = ""
    simulated: bool = False
    notes: tuple[str, ...] = ()


def _describe(seen: Observation, stable_s: float) -> Described:
    work, notes = seen.workload._replace(starved=seen.gaps is not None), []
    about = f"GPU {units.index_ranges([track.index for track in seen.tracks])}"
    about += f", {seen.job.root.label}" if seen.job else ""
    if stable_s:
        about += f", {seen.phase} for {units.duration(stable_s)}"
    else:
        work = Workload(work.kind, work.family, work.precision, work.batch)
        notes.append("The job had no stable phase on a GPU of its own, so its load is not used.")
    if seen.server:
        notes.append(f"{seen.server} reserves its memory up front; --memory-mib gives what it needs.")
    hardware = seen.card, len(seen.working), seen.tracks[0].price, seen.available_bytes
    return Described(work, *hardware, stable_s, about, seen.origin.simulated, tuple(notes))


class _Followed:
    """One job at the end of its longest stable phase, with the most memory that it ever held."""

    def __init__(self) -> None:
        self._best = Described()
        self._peak_bytes = 0.0
        self._phase: tuple[float, float] | None = None  # when the present one began, and its utilization

    def add(self, seen: Observation) -> None:
        util_pct = seen.util_pct or 0
        if not seen.settled or any(len(track.tenants) > 1 for track in seen.tracks):
            self._phase = None
        elif self._phase is None or abs(util_pct - self._phase[1]) > SAME_LOAD_PCT:
            self._phase = seen.time_s - seen.window_s, util_pct
        stable_s = seen.time_s - self._phase[0] if self._phase else 0
        if stable_s >= self._best.stable_s:
            self._best = _describe(seen, stable_s)
        if not seen.server:
            self._peak_bytes = max(self._peak_bytes, seen.memory_peak_bytes or 0)

    @property
    def described(self) -> Described:
        return self._best._replace(work=self._best.work._replace(memory_bytes=self._peak_bytes or None))


def recorded_job(setup: CommandContext) -> Described:
    """Of several, the one that was stable for the most GPU-time."""
    jobs: dict[str | int, _Followed] = {}
    observed: list[Observation] = []

    def watch(session: Session) -> None:
        nonlocal observed
        if session.observations is not observed:
            observed = session.observations
            for seen in (seen for seen in observed if seen.in_use and seen.phase != "idle"):
                jobs.setdefault(seen.job.id if seen.job else seen.tracks[0].index, _Followed()).add(seen)

    recording = recording_of(setup)
    session = fold_recording(setup, recording, watch)
    probed = [job.steps.facts for job in (*session.jobs.values(), *session.ended_jobs.values()) if job.steps]
    if not jobs and probed:
        facts, what = probed[0], "The probed job in this recording ran on no GPU, so its speed says nothing of a card."
        flags = {"--batch": facts.batch_size, "--precision": facts.precision in PRECISIONS and facts.precision}
        known = " ".join(f"{flag} {value}" for flag, value in flags.items() if value)
        raise GputopError("no-job", f"{what} Describe it with flags instead{f', such as {known}' * bool(known)}.")
    if not jobs:
        raise GputopError("no-job", "No GPU is at work in this recording. Describe the job with flags instead.")
    job = max((each.described for each in jobs.values()), key=lambda job: job.stable_s * job.gpus)
    choice = [f"The file has {len(jobs)} jobs or busy GPUs; -p PID or -o INDEX picks another."] * (len(jobs) > 1)
    return job._replace(notes=(*recording.notes, *job.notes, *choice))
