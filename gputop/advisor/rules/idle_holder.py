"""Memory held on a GPU that does nothing: the card is paid for, and nobody else can use it."""

from collections.abc import Mapping, Sequence

from gputop.advisor.advice import Advice, Severity
from gputop.advisor.observation import Observation
from gputop.advisor.rules.waste import burnt
from gputop.advisor.session.job import Job
from gputop.advisor.session.track import GpuTrack
from gputop.commandline import inference_server, is_interactive
from gputop.privacy.command_summary import shared_form
from gputop.samples import Process
from gputop.units import GIB, MIB, duration, gpus_are, size

RULE = "idle-holder"
IDLE_S = 250  # longer than a slow save or a start-up
AWAKE_IDLE_S = 900  # a process that uses the CPU may be compiling, or preparing its data
SERVER_IDLE_S = 1800  # waiting for requests is what a server does
NOTICED_S = 10
OVER_LONGEST_PAUSE = 1.5
HELD_BYTES = 250 * MIB  # about a CUDA context
UNATTRIBUTED_BYTES, DESKTOP_BYTES = GIB, 5 * GIB // 2  # in a log, less may be the driver's reserve, or a desktop


def idle_holder(seen: Observation, earlier: Mapping[str, Advice]) -> Advice | None:
    jobs = [seen.job] if seen.job else [job for job in seen.neighbours if job.id in seen.tracks[0].tenants]
    least_bytes = HELD_BYTES if jobs else DESKTOP_BYTES if seen.card and seen.card.desktop else UNATTRIBUTED_BYTES
    idle = [track for track in seen.tracks if _holds_idly(track, least_bytes)]
    if not idle or "hang" in earlier or any(track.activity.state == "waiting" for track in seen.ranks):
        return None
    since_s = max(track.activity.idle_since_s or 0 for track in idle)
    idle_s, held_bytes = seen.time_s - since_s, sum(track.last_reading.memory_used_bytes or 0 for track in idle)
    if idle_s < NOTICED_S:
        return None

    server = next(filter(None, (job.from_commands(inference_server) for job in jobs)), None)
    partly = len(idle) < len(seen.tracks)
    awake = not partly and any(seen.time_s - (job.awake_at_s or 0) < IDLE_S / 5 for job in jobs)
    longest_s = max((pause.length_s for track in idle for pause in track.activity.pauses), default=0)
    limit_s = max(SERVER_IDLE_S if server else AWAKE_IDLE_S if awake else IDLE_S, OVER_LONGEST_PAUSE * longest_s)
    gpus = tuple(track.index for track in idle)
    if idle_s < limit_s:
        doing = (
            f"{server} waits for requests" if server else "its process uses the CPU" if awake else "too early to judge"
        )
        title = f"Idle with memory held: {doing}"
        return Advice(RULE, "info", title, gpus=gpus, waiting=not server, decides_at_s=since_s + limit_s)

    asleep = any(job.pids for job in jobs) and not (server or awake or partly)
    severity: Severity = "warning" if asleep or (idle_s >= SERVER_IDLE_S and not server) else "suggestion"
    return Advice(
        RULE,
        severity,
        f"{f'{gpus_are(gpus)} idle' if partly else 'Idle'} for {duration(idle_s)}, with {size(held_bytes)} held",
        (burnt(seen, idle, idle_s), *(_holder(job.root) for job in jobs[:3])),
        _action(jobs, server, awake, partly),
        _visible_devices(seen, idle) if partly else None,
        confidence="high" if asleep else "medium",
        gpus=gpus,
        title_names_gpus=partly,
    )


def _holder(root: Process) -> str:
    who = f"{root.label} of {root.user}" if root.user else root.label
    command = shared_form(root.command) or root.traits or "not visible here"
    return f"{who}: {command}" if root.known_pid else f"held by {who}"


def _holds_idly(track: GpuTrack, least_bytes: int) -> bool:
    holds = (track.last_reading.memory_used_bytes or 0) >= least_bytes and not track.only_graphics
    video = track.gpu.health.encoder_pct or track.gpu.health.decoder_pct  # which utilization does not count
    return track.gpu.status == "ok" and holds and not video and track.activity.idle_since_s is not None


def _action(jobs: Sequence[Job], server: str | None, awake: bool, partly: bool) -> str:
    if server:
        return f"{server} has had no requests. Stop it until it is needed."
    if partly:
        return "The job works on its other GPUs only. Hide these from it, or spread the work over them."
    if awake:
        return "The job works on the CPU only. Do that part on a machine without a GPU, or before it takes one."
    if any(job.from_commands(is_interactive) for job in jobs):
        return "Save what you need and shut the notebook's kernel down, then release the machine."
    if not any(job.pids for job in jobs):
        return "Unless it is a server waiting for requests, end the process that holds it: it has finished or is stuck."
    return "It has finished or is stuck. End it, unless it is a server waiting for requests."


def _visible_devices(seen: Observation, idle: Sequence[GpuTrack]) -> str:
    used = ",".join(str(track.index) for track in seen.tracks if track not in idle)
    return f"CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={used}"
