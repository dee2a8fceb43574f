"""Checkpoints and evaluations are a normal part of training, until they take a large share of the paid time."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from gputop.advisor.advice import Advice, Confidence, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.rules.cost import describe_cost
from gputop.advisor.session.activity import Pause
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import Estimate
from gputop.units import count, duration, percent

RULE = "pause-overhead"
FEW_READINGS = 4  # in a slow log, fewer low readings in a row may each have hit a gap by chance
NOTABLE_SHARE, WARNING_SHARE = 0.12, 0.2  # of the time
MAX_PAUSES = 40  # the latest ones are judged
# In a training loop, this share of the pauses lasts within a factor of their median, and comes within a share of the
# median period. A server's idle times do neither.
REGULAR_SHARE, LENGTH_FACTOR, PERIOD_TOLERANCE = 0.8, 2, 0.2
LEAST_SHARE_OF_LOW_TIME = 0.4  # pauses that make up less of the time at low load are only the longest of many gaps
RETRACTS_S = 300
MAX_GAIN = 10


class PauseAdvice(NamedTuple):
    """What to say about one kind of pause."""

    state: str  # follows "20% of the time is spent"
    action: str
    paste: str | None = None


_ADVICE_BY_KIND = {
    "waiting": PauseAdvice(
        "waiting for one rank, as in a checkpoint",
        "Save less often, and let every rank write its own shard in the background.",
        "torch.distributed.checkpoint.async_save(state_dict, checkpoint_id=path)",
    ),
    "resting": PauseAdvice(
        "paused, as for a checkpoint or between epochs",
        "Save less often or to a faster disk, and keep the loader's workers between epochs (persistent_workers=True).",
    ),
    "light": PauseAdvice(
        "at a light load, as in an evaluation",
        "Evaluate less often, on fewer samples, or with a larger batch under torch.inference_mode().",
    ),
}


class RecurringPauses(NamedTuple):
    """Two or more pauses of one GPU, and the share of its time that they take."""

    share: float
    pauses: Sequence[Pause]

    @property
    def kind(self) -> str:
        """The kind of pause that takes the most time."""
        return max(_ADVICE_BY_KIND, key=lambda kind: sum(pause.length_s for pause in self.pauses if pause.kind == kind))

    @property
    def length_s(self) -> float:
        """The median length of a pause."""
        return median(pause.length_s for pause in self.pauses)

    @property
    def periods_s(self) -> list[float]:
        """The times from the start of each pause to the start of the next."""
        return [later.start_s - pause.start_s for pause, later in pairwise(self.pauses)]

    @property
    def have_regular_length(self) -> bool:
        shortest_s, longest_s = self.length_s / LENGTH_FACTOR, self.length_s * LENGTH_FACTOR
        regular = sum(shortest_s <= pause.length_s <= longest_s for pause in self.pauses)
        return regular >= REGULAR_SHARE * len(self.pauses)

    @property
    def have_regular_period(self) -> bool:
        """Whether the pauses come on a schedule. Two pauses are too few to show that."""
        periods_s = self.periods_s
        usual_s = median(periods_s)
        on_time = sum(abs(period_s / usual_s - 1) <= PERIOD_TOLERANCE for period_s in periods_s)
        return len(periods_s) > 1 and on_time >= REGULAR_SHARE * len(periods_s)

    @property
    def summary(self) -> str:
        period = duration(median(self.periods_s))
        return f"{count(len(self.pauses), 'pause')} of about {duration(self.length_s)}, one every {period}"


def pause_overhead(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report recurring pauses, such as checkpoints or evaluations, that take a notable share of the job's time.

    If host-bound or input-starved explains them, earlier reports are withdrawn as false alarms (`retracts_s`).
    """
    if observation.server or observation.is_shared or observation.may_be_desktop:
        return None
    if first_actionable(earlier, "host-bound", "input-starved"):
        return Advice(RULE, "info", "What looked like pauses were long waits for the host", retracts_s=RETRACTS_S)
    recurring = _job_pauses(observation)
    if recurring is None:
        return None
    share = percent(100 * recurring.share)
    if recurring.share < NOTABLE_SHARE:
        return Advice(RULE, "info", f"Pauses take {share} of the time, which is usual", (recurring.summary,))
    looks_like_training = recurring.kind == "waiting" or (
        recurring.have_regular_length and recurring.have_regular_period
    )
    if observation.may_serve and not looks_like_training:
        title = f"It pauses for {share} of the time: to save, or as a server that lacks requests"
        return Advice(RULE, "info", title, (recurring.summary,))
    return _advice(observation, recurring)


def _advice(observation: Observation, recurring: RecurringPauses) -> Advice:
    """Return the advice to shorten the pauses. It is a warning only if they are long and clearly overhead."""
    job, share, kind = observation.job, recurring.share, recurring.kind
    evidence = [recurring.summary]
    if kind == "waiting":
        evidence.append("during them the other GPUs read 100% at low power, which is waiting and not work")
    if job and (job.wrote_at_s or 0) >= recurring.pauses[-1].start_s:
        evidence.append("the job wrote to storage in the last one")
    paused_s = sum(pause.length_s for pause in recurring.pauses)
    evidence.append(describe_cost(observation, observation.tracks, paused_s, share))
    state, action, paste = _ADVICE_BY_KIND[kind]
    if job is None and kind != "waiting":
        action += " A server may just lack requests."
    is_clear = _is_clearly_overhead(observation, recurring)
    confidence: Confidence = "low"
    if is_clear:
        confidence = "high" if job else "medium"
    return Advice(
        RULE,
        "warning" if share >= WARNING_SHARE and is_clear else "suggestion",
        f"{percent(100 * share)} of the time is spent {state}",
        tuple(evidence),
        action,
        None if observation.is_not_python else paste,
        confidence=confidence,
        effect={"speedup": _speedup(share)},
    )


def _is_clearly_overhead(observation: Observation, recurring: RecurringPauses) -> bool:
    """Return whether the pauses are surely lost time.

    Waiting for another rank is, and a light load is not, since it may be a useful evaluation. Idle pauses are if they
    have a regular length, are too many or too long to be chance readings, and the job cannot be a server.
    """
    if recurring.kind != "resting":
        return recurring.kind == "waiting"
    is_long = recurring.length_s >= FEW_READINGS * observation.tracks[0].history.interval_s
    is_well_seen = len(recurring.pauses) > 2 or is_long
    return recurring.have_regular_length and is_well_seen and not observation.may_serve


def _speedup(share: float) -> Estimate:
    """Return the speedup from shortening pauses that take `share` of the time.

    The likely value cuts them to a quarter, the low one to a half, and the high one to nothing.
    """
    best = min(1 / (1 - min(share, 0.99)), MAX_GAIN)
    return Estimate(min(1 / (1 - 0.75 * share), best), 1 / (1 - 0.5 * share), best)


def _job_pauses(observation: Observation) -> RecurringPauses | None:
    """Return the recurring pauses of the job's median rank by time paused, since the job last compiled.

    If some ranks spend their pauses waiting for another rank, only those count. In a log, which lists no jobs, that
    waiting is also what shows that the GPUs share a job.
    """
    compiled_at_s = (observation.job.compiled_at_s if observation.job else None) or 0
    by_rank = {track: _gpu_pauses(track, compiled_at_s, observation.time_s) for track in observation.ranks}
    candidates: list[RecurringPauses | None] = [
        recurring for recurring in by_rank.values() if recurring and recurring.pauses[-1].kind == "waiting"
    ]
    candidates = candidates or [by_rank[track] for track in observation.working]
    candidates.sort(key=lambda recurring: recurring.share if recurring else 0)
    return candidates[len(candidates) // 2]


def _gpu_pauses(track: GpuTrack, since_s: float, time_s: float) -> RecurringPauses | None:
    """Return a GPU's latest pauses after `since_s`, with the share of the time that they take.

    Return None if there are fewer than two. With a `since_s` of 0, also return None if they make up little of the GPU's
    time at low load: they are then only the longest of many gaps between steps.
    """
    activity = track.activity
    pauses = [pause for pause in activity.pauses if pause.start_s > since_s][-MAX_PAUSES:]
    if len(pauses) < 2:
        return None
    worked_until_s = activity.low_since_s or time_s
    if len(pauses) == MAX_PAUSES:  # earlier ones may have been left out, so the period begins with the first of these
        return RecurringPauses(_paused_share(pauses, pauses[0].start_s, worked_until_s), pauses)
    low_load_s = worked_until_s - (activity.began_s or time_s) - activity.worked_s
    if not since_s and sum(pause.length_s for pause in activity.pauses) < LEAST_SHARE_OF_LOW_TIME * low_load_s:
        return None
    return RecurringPauses(_paused_share(pauses, max(activity.began_s or 0, since_s), worked_until_s), pauses)


def _paused_share(pauses: Sequence[Pause], began_s: float, worked_until_s: float) -> float:
    """Return the share of the time that the pauses take.

    It is measured over whole cycles, each from the end of one pause to the end of the next, so that it does not swing
    with each pause. It is capped by their share of all the time since the work began at `began_s`.
    """
    first, *later = pauses
    last_end_s = later[-1].end_s
    cycles_s, paused_s = last_end_s - first.end_s, sum(pause.length_s for pause in later)
    usual_work_s = (cycles_s - paused_s) / len(later)
    overdue_s = max(worked_until_s - last_end_s - usual_work_s, 0)  # work beyond the time when the next pause was due
    return min(paused_s / (cycles_s + overdue_s), (paused_s + first.length_s) / (last_end_s - began_s))
