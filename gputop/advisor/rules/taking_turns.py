"""One process that spreads a model's layers over several GPUs, so that only one of them works at a time."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.session.history import window_start
from gputop.advisor.session.track import GpuTrack
from gputop.commandline import splits_layers
from gputop.units import count, percent, size

RULE = "taking-turns"
WINDOW_S, WINDOW_READINGS = 60, 12
LEAST_WATCHED_S = 20
WORKING_PCT = 4  # a GPU below this only holds a context or a few layers
# Of the sum of the GPUs' utilization. Copies between them overlap a little with the work, and the host takes some time.
LEAST_SUM_PCT, MOST_SUM_PCT = 75, 115
LEAST_SUM_IF_STATED_PCT = 30  # where the job is known to split its layers
TOGETHER_PCT, MOST_TOGETHER_SHARE = 150, 0.1  # a reading whose sum is higher shows GPUs that work at the same time
MOST_SHARE_OF_ONE = 0.85  # of the sum: beyond it, the job really works on one GPU
FITTING_SHARE = 0.9  # of a GPU's memory
LAYER_SPLITTING_SERVERS = ("Ollama", "llama.cpp")


def taking_turns(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report one process on several GPUs whose utilization adds up to that of one."""
    job = observation.job
    if job is None or len(observation.tracks) < 2 or observation.watched_s < LEAST_WATCHED_S:
        return None
    if len({placed.pid for placed in job.placements}) != 1 or not job.pids:  # a scheduler's label is not a process
        return None
    is_stated = bool(job.from_commands(splits_layers)) or observation.server in LAYER_SPLITTING_SERVERS
    if not is_stated and (observation.server or observation.may_serve):  # it may have a model on each GPU
        return None
    utils_by_track = _recent_utilization(observation)
    if len(utils_by_track) < 2 or not _are_taking_turns(list(utils_by_track.values()), is_stated):
        return None
    return _advice(observation, utils_by_track, is_stated)


def _recent_utilization(observation: Observation) -> dict[GpuTrack, Sequence[float]]:
    """Return the latest readings of each GPU that works. It is empty until every GPU has enough of them."""
    utils_by_track = {}
    for track in observation.tracks:
        times = track.history.times
        if track.gpu.status != "ok" or not times:
            return {}
        start_s = max(times[window_start(times, WINDOW_S, WINDOW_READINGS)], track.since_s)
        utils_pct = track.history.since("util_pct", start_s)
        if len(utils_pct) < WINDOW_READINGS:
            return {}
        if fmean(utils_pct) >= WORKING_PCT:
            utils_by_track[track] = utils_pct
    return utils_by_track


def _are_taking_turns(utils_by_gpu: Sequence[Sequence[float]], is_stated: bool) -> bool:
    """Return whether the GPUs together are about as busy as one, and are hardly ever seen to work at the same time."""
    sums_pct = [sum(reading) for reading in zip(*map(reversed, utils_by_gpu))]
    sum_pct = fmean(sums_pct)
    if not (LEAST_SUM_IF_STATED_PCT if is_stated else LEAST_SUM_PCT) <= sum_pct <= MOST_SUM_PCT:
        return False
    if max(map(fmean, utils_by_gpu)) > MOST_SHARE_OF_ONE * sum_pct:
        return False
    return sum(each_pct > TOGETHER_PCT for each_pct in sums_pct) <= MOST_TOGETHER_SHARE * len(sums_pct)


def _advice(observation: Observation, utils_by_track: Mapping[GpuTrack, Sequence[float]], is_stated: bool) -> Advice:
    """Return the advice for GPUs that take turns, which depends on whether the job would fit on one."""
    gpus, sum_pct = count(len(utils_by_track), "GPU"), sum(map(fmean, utils_by_track.values()))
    evidence = [f"one process is on {gpus}, whose utilization adds up to {percent(sum_pct)}"]
    held_bytes = sum(
        (track.memory_peak_bytes or 0) - observation.held_by_others_bytes(track) for track in utils_by_track
    )
    room_bytes, fits_one = observation.available_bytes, False
    if held_bytes > 0 and room_bytes:
        fits_one = held_bytes <= FITTING_SHARE * room_bytes
        verdict = "fits" if fits_one else "does not safely fit"
        evidence.append(f"its {size(held_bytes)} in all {verdict} on one GPU of {size(room_bytes)}")
    if not is_stated:
        evidence.append("DataParallel would look the same, if its GPUs all wait for the one process")
    if observation.server:
        parallel = "serve it with tensor parallelism, as vLLM and SGLang can"
    else:
        parallel = "start a process for each GPU, with " + ("DDP" if fits_one else "FSDP or tensor parallelism")
    action = f"To use all of them at once, {parallel}."
    first = min(track.index for track in utils_by_track)
    return Advice(
        RULE,
        "suggestion",
        f"{'Run it on one GPU' if fits_one else 'Split the model another way'}: its {gpus} "
        f"{'take' if is_stated else 'seem to take'} turns",
        tuple(evidence),
        f"One GPU should be about as fast. {action}" if fits_one else action,
        f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={first}" if fits_one else None,
        confidence="high" if is_stated else "medium",
        suggest={"gpus": 1} if fits_one else {},
    )
