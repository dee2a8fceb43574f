"""A line of the user's code that keeps the GPU waiting, found by sampling the job's stacks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.host_cause import first_workers
from gputop.estimate.ranges import up_to
from gputop.samples.stacks import Activity, Place
from gputop.units import count, duration, percent

if TYPE_CHECKING:
    from gputop.advisor.session.place_times import LineShare, PlaceTimes
    from gputop.advisor.session.profile import Profile, ThreadProfile

RULE = "host-bound"
LEAST_SHARE, WARNING_SHARE = 0.12, 0.3  # of the time
LEAST_SHARE_ON_CPU = 0.15  # higher, since there it is only likely that a GPU would wait
LEAST_PLAIN_LOADING_SHARE_ON_CPU = 0.5  # a small model on the CPU spends less than this in any DataLoader
LEAST_PERIODS = 3  # that have both the line and the model's work. A single stall has two: where it begins and ends
NEARBY_LINES = 3  # lines of one function that are this close count as one stall, as those of a loop do
MAX_SPEEDUP = 4  # beyond this, something else is likely to become the limit first
CERTAIN_SAMPLES = 300
LOADER_ACTIVITIES = ("loading", "loader-wait")

_REMEDIES: dict[Activity, tuple[str, str]] = {  # the title and the action
    "saving": ("Save less often", "Save at longer intervals, or copy the state to the CPU and write it in a thread."),
    "evaluating": ("Evaluate less often", "Evaluate at longer intervals, or on fewer samples."),
    "loading": ("Load the data in workers", "Give the DataLoader workers, or do this work once before training."),
    "loader-wait": ("Make the data cheaper to load", "Do this work once before training, or add loader workers."),
    "sync": ("Read tensors less often", "Add the values up in a tensor, and read that only every so many steps."),
    "tensor": ("Move this work to the GPU", "Its tensors seem to be on the CPU. Move them, or do it less often."),
}
ENVIRONMENT_PACKAGES = ("gym.", "gymnasium.", "pettingzoo.", "dm_control.")  # of reinforcement learning
_ENVIRONMENT_REMEDY = ("Step the environments in parallel", "Run them in several processes, as AsyncVectorEnv does.")
_GENERAL_ACTION = (
    "Do it only every so many steps, or before training, or hand it to a DataLoader's workers or a thread."
)


class Stall(NamedTuple):
    """A line that holds up one rank, with those next to it."""

    place: Place
    share: float  # of all the time
    addresses: frozenset[str]
    pid: int
    times: "PlaceTimes"


def host_bound(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Name the line of the job's code for which the GPU waits longest, if that is long and recurs.

    A job on the CPU has no idle GPU to go by. There, any time outside the model is what would keep a GPU waiting.
    """
    job = observation.job
    if job is None or job.profile is None or observation.server or observation.may_serve:
        return None
    is_on_cpu = not job.gpus and (observation.probe is None or observation.probe.device in ("cpu", None))
    if not (is_on_cpu or observation.tracks):  # its GPU is shared or cannot be read
        return None
    stalls = [stall for pid, thread in job.profile.ranks.items() for stall in _stalls(pid, thread, is_on_cpu)]
    stalls = [stall for stall in stalls if not _is_left_to_input_starved(observation, job.profile, stall, is_on_cpu)]
    if not stalls:
        return None
    return _advice(observation, job.profile, max(stalls, key=lambda stall: stall.share), is_on_cpu)


def _stalls(pid: int, thread: "ThreadProfile", is_on_cpu: bool) -> Iterator[Stall]:
    """Yield the lines that have recently held up a rank for a notable share of its time, again and again."""
    times = thread.recent
    lines = times.host_lines() if is_on_cpu else times.waiting_lines()
    while lines:
        place = lines[0].place
        nearby = [line for line in lines if _is_nearby(place, line.place)]
        lines = [line for line in lines if line not in nearby]
        stall = Stall(place, sum(line.share for line in nearby), _addresses(nearby), pid, times)
        if stall.share >= (LEAST_SHARE_ON_CPU if is_on_cpu else LEAST_SHARE) and _recurs(stall, thread):
            yield stall


def _is_nearby(place: Place, other: Place) -> bool:
    """Return whether two places are close together in one function, and do the same kind of work."""
    return place.is_in_same_function(other) and abs(place.line - other.line) <= NEARBY_LINES


def _addresses(lines: Sequence["LineShare"]) -> frozenset[str]:
    return frozenset(line.place.address for line in lines)


def _recurs(stall: Stall, thread: "ThreadProfile") -> bool:
    """Return whether a stall alternates with the model's work, as against being one long preparation or ending."""
    periods = (period for period in thread.periods if period.has_work)
    with_stall = [
        period for period in periods if any(place.address in stall.addresses for place in period.times.seconds)
    ]
    return len(with_stall) >= LEAST_PERIODS


def _worker_line(profile: "Profile", stall: Stall) -> "LineShare | None":
    """Return the line in which the DataLoader's workers spend most of their time, if the stall is a wait for them."""
    lines = profile.workers.recent.host_lines() if stall.place.activity == "loader-wait" else []
    return lines[0] if lines else None


def _is_left_to_input_starved(observation: Observation, profile: "Profile", stall: Stall, is_on_cpu: bool) -> bool:
    """Return whether a stall is in a DataLoader with no line to mend, and is small or has been timed by the probe."""
    worker_line = _worker_line(profile, stall)
    is_plain_loading = stall.place.call == "DataLoader" and (worker_line is None or worker_line.place.is_library)
    is_small = is_on_cpu and stall.share < LEAST_PLAIN_LOADING_SHARE_ON_CPU
    return is_plain_loading and (is_small or observation.probe is not None)


def _advice(observation: Observation, profile: "Profile", stall: Stall, is_on_cpu: bool) -> Advice:
    """Return the advice on a stall. For a wait for a DataLoader's workers, it names their line."""
    worker_line = _worker_line(profile, stall)
    place = worker_line.place if worker_line else stall.place
    is_the_loop = place.function in ("<module>", "main", "train", "training_step")
    what = place.call or ("this line" if is_the_loop else place.function)
    title, action = _REMEDIES.get(stall.place.activity, (f"Run {what} less often, or faster", _GENERAL_ACTION))
    if what.startswith(ENVIRONMENT_PACKAGES):
        title, action = _ENVIRONMENT_REMEDY
    has_no_workers = stall.place.activity == "loading" and observation.settings.value("workers") == 0
    evidence = [_stall_evidence(observation, stall, is_on_cpu)]
    if worker_line:
        evidence.append(f"the loader's workers spend {percent(100 * worker_line.share)} of their time in {place.label}")
    evidence.append(f"{count(stall.times.samples, 'sample')} of its stack over {duration(stall.times.sampled_s)}")
    return Advice(
        RULE,
        "warning" if stall.share >= WARNING_SHARE and not is_on_cpu else "suggestion",
        f"{title}: {place.address}",
        tuple(evidence),
        action,
        first_workers(observation)[1] if has_no_workers else None,
        confidence="high" if stall.times.samples >= CERTAIN_SAMPLES and not is_on_cpu else "medium",
        grade="job",
        suggest={"file": place.file, "line": place.line},
        effect={"speedup": up_to(1 / max(1 - stall.share, 1 / MAX_SPEEDUP))},
        silences=() if _is_loader_slow(observation, stall) else ("input-starved",),
    )


def _is_loader_slow(observation: Observation, stall: Stall) -> bool:
    """Return whether the job waits for its DataLoader, so that input-starved can add how many workers it needs."""
    step = observation.step
    is_timed_as_slow = step is not None and (step.data_wait_s or 0) >= LEAST_SHARE * step.step_s
    return is_timed_as_slow or stall.place.activity in LOADER_ACTIVITIES


def _stall_evidence(observation: Observation, stall: Stall, is_on_cpu: bool) -> str:
    """Return a line that says how much of the time a stall takes, and in which rank if the job has several."""
    processes = observation.job.processes if observation.job else []
    rank = next((process.rank for process in processes if process.pid == stall.pid), None)
    thread, share = "the main thread" if rank is None else f"rank {rank}", percent(100 * stall.share)
    if is_on_cpu:
        return f"{thread} spends {share} of its time outside the model, in {stall.place.label}; a GPU would wait for it"
    return f"for {share} of the time the GPU waits while {thread} is in {stall.place.label}"
