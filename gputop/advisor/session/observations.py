"""Divide a host into observations: the jobs, GPUs and servers that the rules judge one at a time."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from gputop.advisor.observation import Observation, Surroundings
from gputop.advisor.session.job import Job
from gputop.advisor.session.ranks import likely_ranks
from gputop.advisor.session.state import HostState
from gputop.advisor.session.track import EMPTY_BYTES, GpuTrack
from gputop.advisor.session.unseen_work import works_between_readings

ENDING_SHOWN_S = 600  # the death of a job stays among the current advice for this long


def observe(state: HostState) -> list[Observation]:
    """Return the things that the rules judge one at a time, each as an `Observation`.

    There is one for each job that has GPUs to itself, and one for each other GPU. A job with gputop's probe inside it,
    or an inference server, gets one without GPUs if it has none to itself. So does an attached job that is on no GPU,
    one whose loss is NaN, and one that has just ended.
    """
    local_servers_without_job = (log.name for log in state.servers.values() if log.facts.is_local and not log.facts.job)
    ended_jobs = list(state.ended_jobs.values())
    surroundings = Surroundings(
        state.host, state.tracks, list(state.recent_loads), ended_jobs, next(local_servers_without_job, None)
    )
    groups = _group_by_job(state.tracks)
    observations = list(_observe_gpus(state, groups, surroundings))
    without_gpus = partial(
        Observation,
        state.time_s,
        tracks=[],
        ranks=[],
        in_use=True,
        neighbours=[],
        surroundings=surroundings,
        origin=state.origin,
        config=state.config,
        catalog=state.catalog,
    )
    for job in state.shown_jobs():
        is_attached_without_gpu = job.id in state.attached and not job.gpus
        has_nan_loss = job.progress and job.progress.record.nan_since_step is not None
        if (job.steps or job.server or is_attached_without_gpu or has_nan_loss) and job.id not in groups:
            observations.append(without_gpus(job=job, server_log=job.server))
    for job in ended_jobs:
        if job.ending and state.time_s - (job.ended_s or 0) <= ENDING_SHOWN_S and state.shows(job):
            observations.append(without_gpus(job=job))
    for log in state.servers.values():
        if log.facts.job not in state.jobs:
            observations.append(without_gpus(job=None, server_log=log))
    return observations


def _group_by_job(tracks: list[GpuTrack]) -> dict[str | int, list[GpuTrack]]:
    """Group GPUs under the id of the one job that uses them. A free or shared GPU stands alone under its index."""
    groups: dict[str | int, list[GpuTrack]] = defaultdict(list)
    for track in tracks:
        key = next(iter(track.tenants)) if len(track.tenants) == 1 else track.index
        groups[key].append(track)
    return groups


def _observe_gpus(
    state: HostState, groups: dict[str | int, list[GpuTrack]], surroundings: Surroundings
) -> Iterator[Observation]:
    """Yield an observation of each group of GPUs, except those that the -p or -u filter hides.

    A group's key is the id of the job that owns its GPUs, or the index of a single free or shared GPU. A single GPU
    whose command is unknown is also given the GPUs that look like ranks of the same job.
    """
    jobs_by_gpu = _jobs_by_gpu(state)
    possible_ranks = tracks_without_known_command(state)
    context = surroundings, state.origin, state.config, state.catalog
    for key, tracks in groups.items():
        jobs = {job_id: job for track in tracks for job_id, job in jobs_by_gpu[track.index].items()}
        owner = jobs.pop(key, None) if isinstance(key, str) else None
        neighbours = list(jobs.values())
        if _is_hidden(state, [owner] if owner else neighbours):
            continue
        first = tracks[0]
        ranks = likely_ranks(first, possible_ranks) if len(tracks) == 1 and first in possible_ranks else tracks
        server = owner.server if owner else None
        yield Observation(state.time_s, tracks, ranks, _is_in_use(first), owner, neighbours, *context, server)


def _is_hidden(state: HostState, jobs: list[Job]) -> bool:
    """Return whether -p or -u is in force and shows none of these jobs."""
    return bool(state.users or state.origin.attached_pid) and not any(map(state.shows, jobs))


def _jobs_by_gpu(state: HostState) -> dict[int, dict[str, Job]]:
    """Return the jobs that have a process on each GPU, by the GPU's index and then the job's id."""
    jobs_by_gpu: dict[int, dict[str, Job]] = defaultdict(dict)
    for job in state.jobs.values():
        for placed in job.placements:
            jobs_by_gpu[placed.gpu][job.id] = job
    return jobs_by_gpu


def tracks_without_known_command(state: HostState) -> list[GpuTrack]:
    """Return the unshared GPUs for which no process tree tells whether they work together, as in a log."""
    known_job_ids = {job.id for job in state.jobs.values() if job.root.command and not state.origin.log_format}
    return [track for track in state.tracks if len(track.tenants) <= 1 and known_job_ids.isdisjoint(track.tenants)]


def _is_in_use(track: GpuTrack) -> bool:
    """Return whether a job uses the GPU, or may have been using it when it was lost.

    Logs list no processes, nor do some drivers in a container. So a GPU with no known job also counts, unless it is
    idle, holds almost no memory, or only draws graphics.
    """
    if track.tenants or track.gpu.status == "lost":
        return True
    used_bytes = track.last_reading.memory_used_bytes
    is_empty = used_bytes is not None and used_bytes < EMPTY_BYTES
    if track.only_graphics or is_empty:
        return False
    return track.phase.name != "idle" or works_between_readings(track)
