"""Memory held on a GPU that does nothing: the GPU is paid for, and nobody else can use it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.advisor.advice import Advice, Resumed, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.rules.cost import describe_cost, rent_text
from gputop.advisor.session.activity import LONG_IDLE_S, IdleSpell
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.advisor.session.unseen_work import works_between_readings
from gputop.commandline import inference_server, is_interactive
from gputop.privacy.command_summary import shared_form
from gputop.samples import Process
from gputop.units import GIB, MIB, clock, duration, gpus_are, percent, size

RULE = "idle-holder"
CPU_BUSY_IDLE_S = 900  # a process that uses the CPU may be compiling, or preparing its data
SERVER_IDLE_S = 1800  # waiting for requests is what a server does
UNUSED_S = 6 * 3600  # a spell this long stays a warning even if work follows it
RECENT_CPU_S = 50  # a process uses the CPU if it did so this recently
NOTICED_S = 10  # a shorter idle time is not mentioned
OVER_LONGEST_PAUSE = 1.5  # the idle time must also be this many times the job's longest pause so far
HELD_BYTES = 250 * MIB  # about a CUDA context
UNATTRIBUTED_BYTES, DESKTOP_BYTES = GIB, 5 * GIB // 2  # in a log, less may be the driver's reserve, or a desktop
SPELLS_LISTED = 3


class IdleGpus(NamedTuple):
    """GPUs that are idle with memory in use, and what is known of the jobs that hold it."""

    tracks: Sequence[GpuTrack]
    jobs: Sequence[Job]
    since_s: float
    server: str | None  # the engine, if a holder is an inference server
    works_elsewhere: bool  # the job has other GPUs that are not idle
    uses_cpu: bool

    @property
    def is_listed(self) -> bool:
        """Whether the driver or gputop's probe says who holds the memory, so that this is not only inferred."""
        return any(placed.attribution in ("driver", "probe") for job in self.jobs for placed in job.placements)

    @property
    def gpus(self) -> tuple[int, ...]:
        return tuple(track.index for track in self.tracks)


def idle_holder(observation: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    """Report GPUs that have held memory without working for too long. Until then, say that they are being watched."""
    if "hang" in earlier or any(_has_just_waited(track) for track in observation.ranks):
        return None
    idle = _find_idle_gpus(observation)
    if idle is None:
        return _video_remark(observation)
    if (idle_s := observation.time_s - idle.since_s) < NOTICED_S:
        return None
    usual_limit_s, excuse = _allowance(idle)
    limit_s = max(usual_limit_s, OVER_LONGEST_PAUSE * _longest_pause_s(idle))
    if idle_s < limit_s:
        title = f"Idle with memory held: {excuse}"
        return Advice(RULE, "info", title, gpus=idle.gpus, waiting=not idle.server, decides_at_s=idle.since_s + limit_s)
    if any(track.activity.may_be_scatter for track in idle.tracks):
        title = "Idle with memory held: too few readings to tell that from gaps between steps"
        return Advice(RULE, "info", title, gpus=idle.gpus, waiting=True)
    return _advice(observation, idle, _idle_spells(observation, idle, usual_limit_s))


def _has_just_waited(track: GpuTrack) -> bool:
    """Return whether the GPU waits for another rank, or did so a moment ago. An idle rank is then saving or stuck."""
    return track.activity.waiting_share(track.read_at_s - NOTICED_S, reading_count=1) > 0


def _video_remark(observation: Observation) -> Advice | None:
    """Return a remark if a GPU's video encoder or decoder is busy, which its utilization does not show."""
    for track in observation.tracks:
        if track.codes_video:
            encoder, decoder = percent(track.gpu.health.encoder_pct), percent(track.gpu.health.decoder_pct)
            return Advice(RULE, "info", f"Not idle: it codes video, with encoder {encoder} and decoder {decoder}")
    return None


def _longest_pause_s(idle: IdleGpus) -> float:
    """Return the length of the job's longest pause. In a log, a long one cannot be told from an earlier idle spell."""
    pauses = (pause for track in idle.tracks for pause in track.activity.pauses)
    lengths_s = (pause.length_s for pause in pauses if idle.jobs or pause.length_s < LONG_IDLE_S)
    return max(lengths_s, default=0)


def _idle_spells(observation: Observation, idle: IdleGpus, least_s: float) -> list[IdleSpell]:
    """Return this job's idle spells of at least `least_s` with memory held, ending with the present one."""
    track = max(idle.tracks, key=lambda track: track.activity.idle_since_s or 0)
    least_bytes = _least_held_bytes(observation, idle.jobs)
    earlier = (spell for spell in track.activity.idle_spells if spell.held_bytes >= least_bytes)
    present = IdleSpell(idle.since_s, observation.time_s, track.last_reading.memory_used_bytes or 0)
    return [*(spell for spell in earlier if spell.length_s >= least_s), present]


def _least_held_bytes(observation: Observation, jobs: Sequence[Job]) -> int:
    """Return the memory that counts as held. If no job is known, a little may be the driver's or a desktop's."""
    if jobs:
        return HELD_BYTES
    return DESKTOP_BYTES if observation.card and observation.card.desktop else UNATTRIBUTED_BYTES


def _find_idle_gpus(observation: Observation) -> IdleGpus | None:
    """Return the observed GPUs that are idle with memory in use, or None if there are none."""
    jobs = _holding_jobs(observation)
    least_bytes = _least_held_bytes(observation, jobs)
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
    return (track.last_reading.memory_used_bytes or 0) >= least_bytes and not works_between_readings(track)


def _allowance(idle: IdleGpus) -> tuple[float, str]:
    """Return how many seconds these GPUs may idle before that is reported, and the reason to give until then."""
    if idle.server:
        return SERVER_IDLE_S, f"{idle.server} waits for requests"
    if idle.uses_cpu:
        return CPU_BUSY_IDLE_S, "its process uses the CPU"
    return LONG_IDLE_S, "too early to judge"


def _advice(observation: Observation, idle: IdleGpus, spells: Sequence[IdleSpell]) -> Advice:
    """Return the advice for GPUs that have been idle for too long, which adds up all of their idle spells.

    It is a warning if a known process is idle with nothing to explain that, or after a very long time unless the holder
    is an inference server. An unknown holder that goes back to work may be such a server.
    """
    is_explained = idle.server or idle.uses_cpu or idle.works_elsewhere
    is_asleep = any(job.pids for job in idle.jobs) and not is_explained
    is_very_long = spells[-1].length_s >= SERVER_IDLE_S and not idle.server
    held_bytes = sum(track.last_reading.memory_used_bytes or 0 for track in idle.tracks)
    subject = f"{gpus_are(idle.gpus)} idle" if idle.works_elsewhere else "Idle"
    idle_s = sum(spell.length_s for spell in spells)
    title = f"{subject} for {duration(idle_s)}{' in all' if len(spells) > 1 else ''}, with {size(held_bytes)} held"
    severity: Severity = "warning" if is_asleep or is_very_long else "suggestion"
    evidence = [describe_cost(observation, idle.tracks, idle_s), *(_describe_holder(job.root) for job in idle.jobs[:3])]
    if idle.jobs and not idle.is_listed and not observation.origin.log_format:
        evidence.append("the driver does not list these; they have the GPU's device file open")
    if len(spells) > 1:
        evidence.insert(0, _describe_spells(observation, idle, spells))
    return Advice(
        RULE,
        severity,
        title,
        tuple(evidence),
        _action(observation, idle),
        _paste(observation, idle),
        confidence="high" if is_asleep else "medium",
        gpus=idle.gpus,
        title_names_gpus=idle.works_elsewhere,
        if_resumed=Resumed(
            severity if idle.jobs or spells[-1].length_s >= UNUSED_S else "suggestion",
            title,
            "It then went back to work. Unless it is a server, free the GPU while the job has nothing for it to do.",
        ),
        sums_since_s=max(track.since_s for track in observation.tracks),
    )


def _describe_spells(observation: Observation, idle: IdleGpus, spells: Sequence[IdleSpell]) -> str:
    """Return a line of evidence with the length, the times and the cost of the longest idle spells."""
    offset_s = observation.surroundings.host.utc_offset_s
    longest = sorted(spells, key=lambda spell: -spell.length_s)[:SPELLS_LISTED]
    texts = []
    for spell in longest:
        times = f"{clock(spell.start_s, offset_s)} to {clock(spell.end_s, offset_s)}"
        rent = rent_text(observation, idle.tracks, spell.length_s)
        texts.append(
            f"{duration(spell.length_s)} ({times}, {rent})" if rent else f"{duration(spell.length_s)} ({times})"
        )
    return f"{len(spells)} spells{', the longest' if len(spells) > SPELLS_LISTED else ''}: {', '.join(texts)}"


def _describe_holder(process: Process) -> str:
    """Return a line of evidence with a process, its user, and as much of its command as may be shared."""
    who = f"{process.label} of {process.user}" if process.user else process.label
    command = shared_form(process.command) or process.traits or "not visible here"
    return f"{who}: {command}" if process.known_pid else f"held by {who}"


def _action(observation: Observation, idle: IdleGpus) -> str:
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
        if observation.origin.log_format:
            return "If its job is over, end it. A log cannot tell that from a server at rest, or from work on the CPU."
        return "Find the processes that have the device open, such as a killed job's workers, and end those left over."
    return "It has finished or is stuck. End it, unless it is a server waiting for requests."


def _paste(observation: Observation, idle: IdleGpus) -> str | None:
    """Return the setting that hides unused GPUs from the job, or the command that finds an unlisted holder."""
    if idle.works_elsewhere:
        return _visible_devices(observation, idle.tracks)
    if observation.origin.log_format or (idle.is_listed and any(job.pids for job in idle.jobs)):
        return None
    minor = idle.tracks[0].gpu.device.minor
    return f"sudo fuser -v /dev/nvidia{'*' if minor is None else minor}"


def _visible_devices(observation: Observation, idle: Sequence[GpuTrack]) -> str:
    """Return the environment variables that hide the idle GPUs from the job."""
    used = ",".join(str(track.index) for track in observation.tracks if track not in idle)
    return f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={used}"
