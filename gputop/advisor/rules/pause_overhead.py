"""Checkpoints and evaluations are part of training, until they take a large share of the paid time."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from gputop.advisor.advice import Advice, first_actionable
from gputop.advisor.observation import Observation
from gputop.advisor.rules.waste import burnt
from gputop.advisor.session.activity import Pause
from gputop.advisor.session.track import GpuTrack
from gputop.estimate.ranges import Estimate
from gputop.median import median
from gputop.units import count, duration, percent

RULE = "pause-overhead"
FEW_READINGS = 4  # in a slow log, fewer in a row may each have hit a gap by chance
NOTABLE_SHARE, WARNING_SHARE = 0.12, 0.2
CYCLES = 40
REGULAR = 2  # a loop's pauses mostly last within this factor of their usual length; a server's lulls do not
ON_TIME, MOST_OF_THE_REST = 0.2, 0.4
MISTAKEN_S = 300
MAX_GAIN = 10
_CAUSES = {
    "waiting": (
        "waiting for one rank, as in a checkpoint",
        "Save less often, and let every rank write its own shard in the background.",
        "torch.distributed.checkpoint.async_save(state_dict, checkpoint_id=path)",
    ),
    "resting": (
        "paused, as for a checkpoint or between epochs",
        "Save less often or to a faster disk, and keep the loader's workers between epochs (persistent_workers=True).",
        None,
    ),
    "light": (
        "at a light load, as in an evaluation",
        "Evaluate less often, on fewer samples, or with a larger batch under torch.inference_mode().",
        None,
    ),
}


class Cycles(NamedTuple):
    share: float
    pauses: Sequence[Pause]


def pause_overhead(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    if seen.server or seen.is_shared or seen.may_be_desktop:
        return None
    if first_actionable(earlier, "input-starved"):
        return Advice(RULE, "info", "What looked like pauses were its longest gaps", retracts_s=MISTAKEN_S)
    cycles = _job_cycles(seen)
    if cycles is None:
        return None
    share, pauses = cycles
    kind = max(_CAUSES, key=lambda name: sum(pause.length_s for pause in pauses if pause.kind == name))
    length_s = median(pause.length_s for pause in pauses)
    period_s = median(b.start_s - a.start_s for a, b in pairwise(pauses))
    evidence = [f"{count(len(pauses), 'pause')} of about {duration(length_s)}, one every {duration(period_s)}"]
    if share < NOTABLE_SHARE:
        return Advice(RULE, "info", f"Pauses take {percent(100 * share)} of the time, which is usual", tuple(evidence))
    usual = sum(length_s / REGULAR <= pause.length_s <= length_s * REGULAR for pause in pauses) >= 0.8 * len(pauses)
    if kind != "waiting" and seen.may_serve and not (usual and len(pauses) > 2 and _keeps_time(pauses)):
        title = f"It pauses for {percent(100 * share)} of the time: to save, or as a server that lacks requests"
        return Advice(RULE, "info", title, tuple(evidence))
    seen_well = len(pauses) > 2 or length_s >= FEW_READINGS * seen.tracks[0].history.interval_s
    evident = kind == "waiting" or (kind == "resting" and usual and seen_well and not seen.may_serve)
    if kind == "waiting":
        evidence.append("in them the other GPUs read 100% at low power, which is waiting and not work")
    if seen.job and (seen.job.wrote_at_s or 0) >= pauses[-1].start_s:
        evidence.append("the job wrote to storage in the last one")
    state, action, paste = _CAUSES[kind]
    bound = min(1 / (1 - min(share, 0.99)), MAX_GAIN)
    return Advice(
        RULE,
        "warning" if share >= WARNING_SHARE and evident else "suggestion",
        f"{percent(100 * share)} of the time is spent {state}",
        (*evidence, burnt(seen, seen.tracks, sum(pause.length_s for pause in pauses), share)),
        action + " A server may just lack requests." * (seen.job is None and kind != "waiting"),
        None if seen.is_other_program else paste,
        confidence="high" if evident and seen.job else "medium" if evident else "low",
        # Pauses that take a quarter as long, half as long, and no time.
        effect={"speedup": Estimate(min(1 / (1 - 0.75 * share), bound), 1 / (1 - 0.5 * share), bound)},
    )


def _keeps_time(pauses: Sequence[Pause]) -> bool:
    periods = [b.start_s - a.start_s for a, b in pairwise(pauses)]
    return sum(abs(period / median(periods) - 1) <= ON_TIME for period in periods) >= 0.8 * len(periods)


def _job_cycles(seen: Observation) -> Cycles | None:
    """The median rank's. A GPU in a log takes its lookalikes' only if they wait, which shows one job."""
    compiled_s = (seen.job and seen.job.compiled_at_s) or 0
    found = {track: _cycles(track, compiled_s, seen.time_s) for track in seen.ranks}
    waits: list[Cycles | None] = [cycles for cycles in found.values() if cycles and cycles.pauses[-1].kind == "waiting"]
    every = sorted(waits or [found[track] for track in seen.working], key=lambda cycles: cycles.share if cycles else 0)
    return every[len(every) // 2]


def _cycles(track: GpuTrack, since_s: float, time_s: float) -> Cycles | None:
    """Over whole cycles, so that the share does not swing with each pause; and over all the time, if that is less."""
    activity = track.activity
    pauses = [pause for pause in activity.pauses if pause.start_s > since_s][-CYCLES:]
    if len(pauses) < 2:
        return None
    low_s = (activity.low_since_s or time_s) - (activity.began_s or time_s) - activity.worked_s
    scattered = sum(pause.length_s for pause in activity.pauses) < MOST_OF_THE_REST * low_s
    if scattered and not since_s and len(pauses) < CYCLES:  # they are only the longest of a starved job's gaps
        return None
    first, *later = pauses
    cycles_s, paused_s = later[-1].end_s - first.end_s, sum(pause.length_s for pause in later)
    worked_until_s = activity.low_since_s or time_s
    cycles_s += max(worked_until_s - later[-1].end_s - (cycles_s - paused_s) / len(later), 0)
    began_s = max(activity.began_s or 0, since_s) if len(pauses) < CYCLES else first.start_s
    return Cycles(min(paused_s / cycles_s, (paused_s + first.length_s) / (later[-1].end_s - began_s)), pauses)
