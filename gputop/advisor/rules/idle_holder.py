"""Memory held on a GPU that does nothing: the GPU is paid for, and nobody else can use it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.observation import Observation
from gputop.advisor.rules.cost import describe_cost
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.commandline import inference_server, is_interactive
from gputop.privacy.command_summary import shared_form
from gputop.samples import Process
from gputop.units import GIB, MIB, duration, gpus_are, size

RULE = "idle-holder"
IDLE_S = 250  # longer than a slow save or a start-up
CPU_BUSY_IDLE_S = 900  # a process that uses the CPU may be compiling, or preparing its data
SERVER_IDLE_S = 1800  # waiting for requests is what a server does
RECENT_CPU_S = 50  # a process uses the CPU if it did so this recently
NOTICED_S = 10  # a shorter idle time is not mentioned
OVER_LONGEST_PAUSE = 1.5  # the idle time must also be this many times the job's longest pause so far
HELD_BYTES = 250 * MIB  # about a CUDA context
UNATTRIBUTED_BYTES, DESKTOP_BYTES = GIB, 5 * GIB // 2  # in a log, less may be the driver's reserve, or a desktop


class IdleGpus(NamedTuple):
    """GPUs that are idle with memory in use, and what is known of the jobs that hold it."""

    tracks: Sequence[GpuTrack]
    jobs: Sequence[Job]
    since_s: float
    server: str | None  # the engine, if a holder is an inference server
    works_elsewhere: bool  # the job has other GPUs that are not idle
    uses_cpu: bool

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(track.index for track in self.tracks)


def idle_holder(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report GPUs that have held memory without working for too long. Until then, say that they are being watched."""
    if "hang" in earlier or any(track.activity.state == "waiting" for track in observation.ranks):
        return None
    idle = _find_idle_gpus(observation)
    if idle is None or (idle_s := observation.time_s - idle.since_s) < NOTICED_S:
        return None
    usual_limit_s, excuse = _allowance(idle)
    longest_pause_s = max((pause.length_s for track in idle.tracks for pause in track.activity.pauses), default=0)
    limit_s = max(usual_limit_s, OVER_LONGEST_PAUSE * longest_pause_s)
    if idle_s < limit_s:
        title = f"Idle with memory held: {excuse}"
        return Advice(RULE, "info", title, gpus=idle.gpus, waiting=not idle.server, decides_at_s=idle.since_s + limit_s)
    return _advice(observation, idle, idle_s)


def _find_idle_gpus(observation: Observation) -> IdleGpus | None:
    """Return the observed GPUs that are idle with memory in use, or None if there are none.

    If no job is known, as in a log, more must be in use: a little may be the driver's reserve, or a desktop's.
    """
    jobs = _holding_jobs(observation)
    if jobs:
        least_bytes = HELD_BYTES
    else:
        least_bytes = DESKTOP_BYTES if observation.card and observation.card.desktop else UNATTRIBUTED_BYTES
    tracks = [track for track in observation.tracks if _is_idle_with_memory(track, least_bytes)]
    if not tracks:
        return None
    works_elsewhere = len(tracks) < len(observation.tracks)
    used_cpu = any(observation.time_s - (job.awake_at_s or 0) < RECENT_CPU_S for job in jobs)
    return IdleGpus(
        tracks,
        jobs,
        since_s=max(track.activity.idle_since_s or 0 for track in tracks),
        server=next(filter(None, (job.from_commands(inference_server) for job in jobs)), None),
        works_elsewhere=works_elsewhere,
        uses_cpu=used_cpu and not works_elsewhere,
    )


def _holding_jobs(observation: Observation) -> list[Job]:
    """Return the jobs that may hold the memory: the observed one, or those that share the GPU. A log has none."""
    if observation.job:
        return [observation.job]
    return [job for job in observation.neighbours if job.id in observation.tracks[0].tenants]


def _is_idle_with_memory(track: GpuTrack, least_bytes: int) -> bool:
    if track.gpu.status != "ok" or track.activity.idle_since_s is None or track.only_graphics:
        return False
    codes_video = track.gpu.health.encoder_pct or track.gpu.health.decoder_pct  # which utilization does not count
    return (track.last_reading.memory_used_bytes or 0) >= least_bytes and not codes_video


def _allowance(idle: IdleGpus) -> tuple[float, str]:
    """Return how many seconds these GPUs may idle before that is reported, and the reason to give until then."""
    if idle.server:
        return SERVER_IDLE_S, f"{idle.server} waits for requests"
    if idle.uses_cpu:
        return CPU_BUSY_IDLE_S, "its process uses the CPU"
    return IDLE_S, "too early to judge"


def _advice(observation: Observation, idle: IdleGpus, idle_s: float) -> Advice:
    """Return the advice for GPUs that have been idle for too long.

    It is a warning if a known process is idle with nothing to explain that, or after a very long time unless the holder
    is an inference server.
    """
    is_explained = idle.server or idle.uses_cpu or idle.works_elsewhere
    is_asleep = any(job.pids for job in idle.jobs) and not is_explained
    is_very_long = idle_s >= SERVER_IDLE_S and not idle.server
    held_bytes = sum(track.last_reading.memory_used_bytes or 0 for track in idle.tracks)
    subject = f"{gpus_are(idle.gpus)} idle" if idle.works_elsewhere else "Idle"
    return Advice(
        RULE,
        "warning" if is_asleep or is_very_long else "suggestion",
        f"{subject} for {duration(idle_s)}, with {size(held_bytes)} held",
        (describe_cost(observation, idle.tracks, idle_s), *(_describe_holder(job.root) for job in idle.jobs[:3])),
        _action(idle),
        _visible_devices(observation, idle.tracks) if idle.works_elsewhere else None,
        confidence="high" if is_asleep else "medium",
        gpus=idle.gpus,
        title_names_gpus=idle.works_elsewhere,
    )


def _describe_holder(process: Process) -> str:
    """Return a line of evidence with a process, its user, and as much of its command as may be shared."""
    who = f"{process.label} of {process.user}" if process.user else process.label
    command = shared_form(process.command) or process.traits or "not visible here"
    return f"{who}: {command}" if process.known_pid else f"held by {who}"


def _action(idle: IdleGpus) -> str:
    """Return what to do, which depends on the kind of process that holds the memory."""
    if idle.server:
        return f"{idle.server} has had no requests. Stop it until it is needed."
    if idle.works_elsewhere:
        return "The job works on its other GPUs only. Hide these from it, or spread the work over them."
    if idle.uses_cpu:
        return "The job works on the CPU only. Do that part on a machine without a GPU, or before it takes one."
    if any(job.from_commands(is_interactive) for job in idle.jobs):
        return "Save what you need and shut the notebook's kernel down, then release the machine."
    if not any(job.pids for job in idle.jobs):
        return "Unless it is a server waiting for requests, end the process that holds it: it has finished or is stuck."
    return "It has finished or is stuck. End it, unless it is a server waiting for requests."


def _visible_devices(observation: Observation, idle: Sequence[GpuTrack]) -> str:
    """Return the environment variables that hide the idle GPUs from the job."""
    used = ",".join(str(track.index) for track in observation.tracks if track not in idle)
    return f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={used}"
