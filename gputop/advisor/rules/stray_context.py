"""Ranks that hold memory on a GPU which is not theirs, most often a CUDA context or a checkpoint on GPU 0."""

from collections import Counter
from collections.abc import Mapping, Sequence

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import EMPTY_BYTES
from gputop.samples import Placement
from gputop.units import GIB, count, index_ranges, size

RULE = "stray-context"
LEAST_WATCHED_S = 15
CONTEXT_BYTES = 1.5 * GIB  # no CUDA context is larger
MOST_SHARE_OF_OWN = 0.5  # of a rank's memory on its own GPU: more on another is a part of its model
WORKING_PCT = 5  # a rank that uses a GPU this much computes there
ACTION = (
    'Call torch.cuda.set_device(local_rank) before any other use of CUDA, and load checkpoints with map_location="cpu".'
)


def stray_context(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report the memory that a job's ranks hold on GPUs where they do not compute."""
    job = observation.job
    if job is None or len(job.placements) <= len({placed.pid for placed in job.placements}):
        return None
    if observation.watched_s < LEAST_WATCHED_S or observation.is_not_python or observation.phase == "warming":
        return None
    placements = [placed for placed in job.placements if placed.attribution == "driver" and placed.memory_bytes]
    ranks_on_gpu = Counter(placed.gpu for placed in placements)
    # A rank's own GPU is the one where it holds most. Between equals, it is the one with the fewest other ranks.
    own_last = sorted(placements, key=lambda placed: (placed.memory_bytes, -ranks_on_gpu[placed.gpu]))
    own_by_pid = {placed.pid: placed for placed in own_last}
    own_gpus = {placed.gpu for placed in own_by_pid.values()}
    strays = [
        placed for placed in placements if ranks_on_gpu[placed.gpu] > 1 and _is_stray(placed, own_by_pid[placed.pid])
    ]
    if not strays or len(own_gpus) < 2:
        return None
    gpus, held_bytes = sorted({placed.gpu for placed in strays}), [placed.memory_bytes or 0 for placed in strays]
    is_observed = {track.index for track in observation.tracks}.issuperset(gpus)
    idle_gpus = {track.index for track in observation.tracks if track.activity.idle_since_s is not None}
    return Advice(
        RULE,
        "suggestion",
        f"Free the {size(sum(held_bytes))} on GPU {index_ranges(gpus)} held by {_name_ranks(job, strays)}",
        (f"{count(len(strays), 'context')} of up to {size(max(held_bytes))}, from ranks that work on another GPU",),
        ACTION,
        confidence="high",
        gpus=tuple(gpus) if is_observed else (),
        title_names_gpus=True,
        silences=("idle-holder",) if idle_gpus.issubset(set(gpus) - own_gpus) else (),
    )


def _is_stray(placed: Placement, own: Placement) -> bool:
    """Return whether a rank only holds memory on this GPU. `own` is its use of its own GPU."""
    if placed is own or (placed.util_pct or 0) >= WORKING_PCT:
        return False
    return EMPTY_BYTES <= (placed.memory_bytes or 0) <= max(CONTEXT_BYTES, MOST_SHARE_OF_OWN * (own.memory_bytes or 0))


def _name_ranks(job: Job, strays: Sequence[Placement]) -> str:
    """Return the holders by their ranks, such as "ranks 1-3", or by their pids if a rank is unknown."""
    pids = {placed.pid for placed in strays}
    ranks = [process.rank for process in job.processes if process.pid in pids and process.rank is not None]
    plural = "s" if len(pids) > 1 else ""
    if len(ranks) == len(pids):
        return f"rank{plural} {index_ranges(sorted(ranks))}"
    return f"pid{plural} {', '.join(map(str, sorted(pids)))}"
