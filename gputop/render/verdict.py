"""The verdict: the one sentence under the title that says the most important thing about the GPUs in view."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gputop import units
from gputop.advisor.findings import Finding
from gputop.advisor.observation import joint_phase
from gputop.advisor.session.phases import STABLE
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import SYMBOLS, is_worth_showing, merge_alike
from gputop.render.lines import Line
from gputop.rule_list import RULES
from gputop.samples import FAULT_SLOWDOWN, THERMAL_SLOWDOWN

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog

MIN_IDLE_TIME_SHOWN_S = 10
HEALTHY_UTIL_PCT = 80  # below this, something holds the GPU back even if no rule can say what
MAX_SAMPLES_OF_ONE_FRAME = 2  # as `gputop -1` prints
UNSTABLE_PHASE_TEXTS = {"warming": "Warming up", "drifting": "The load is drifting", "erratic": "The load is erratic"}


class Verdict(NamedTuple):
    """The one-sentence status under the title. `level` is a severity or "good", and sets its symbol and colour."""

    level: str
    text: str

    @property
    def is_urgent(self) -> bool:
        return self.level in ("critical", "warning")


def verdict(session: Session, tracks: Sequence[GpuTrack]) -> Line:
    """Return the status line under the title: a symbol, and the most important thing to say about these GPUs."""
    result = _most_important(session, tracks)
    symbol = SYMBOLS.get(result.level, "●")
    return [(f"{symbol} ", result.level), (result.text, result.level if result.is_urgent else "")]


def healthy_gpus(session: Session) -> list[int]:
    """Return the GPUs that were kept busy while they worked, were judged, and never had a problem in this session."""
    findings = session.findings.all
    problems = list(filter(is_worth_showing, findings))
    troubled = {gpu for problem in problems for gpu in _gpus_affected(session, problem)}
    # Rules that need a steady load run only once those that look for faults have found none.
    judged = {
        gpu
        for finding in findings
        if "steady load" in RULES[finding.advice.rule].needs and not finding.advice.waiting
        for gpu in finding.gpus
    }
    return [track.index for track in session.shown_tracks if track.index in judged - troubled and _works_well(track)]


def _gpus_affected(session: Session, problem: Finding) -> Sequence[int]:
    """Return the GPUs of the job that has a problem. Where those are unknown, any that may be waiting for it count."""
    job = session.job(problem.job)
    if job and job.gpus:
        return [*job.gpus, *problem.gpus]
    may_hold_up_others = not problem.gpus or RULES[problem.advice.rule].waits_at_full_utilization
    return [track.index for track in session.tracks] if may_hold_up_others else problem.gpus


def _works_well(track: GpuTrack) -> bool:
    """Return whether a GPU is kept busy. If its clock shows, but not what that should be, the clock may be locked."""
    is_clock_in_doubt = track.last_reading.sm_clock_mhz and not track.hardware.rated_clock_mhz
    return (track.busy.util_pct.value or 0) >= HEALTHY_UTIL_PCT and not is_clock_in_doubt


def _most_important(session: Session, tracks: Sequence[GpuTrack]) -> Verdict:
    """Return the most important thing to say about these GPUs.

    That is the first that applies of: the host does not answer, there is urgent advice, a GPU or server does not
    answer, a GPU is throttled or stalled right now, there is other advice, or else what the GPUs are doing.
    """
    host = session.host
    if host.status != "ok":  # what it last showed may no longer hold
        silent = f" for {units.duration(session.time_s - tracks[0].read_at_s)}" if tracks else ""
        return Verdict("warning", f"{host.status.capitalize()}{silent}. {host.reason or ''}".strip())
    advice = _top_advice(session, tracks)
    if advice and advice.is_urgent:
        return advice
    return _not_answering(session, tracks) or _slowed_or_waiting(tracks) or advice or _activity(session, tracks)


def _gpus_are(tracks: Sequence[GpuTrack], verb: str = "is", plural: str = "are") -> str:
    """Write the start of a sentence about these GPUs: "GPU 3 is" or "GPUs 0-2 are"."""
    return units.gpus_are((track.index for track in tracks), verb, plural)


def _servers_in_view(session: Session, tracks: Sequence[GpuTrack]) -> "list[ServerLog]":
    """Return the inference servers on these GPUs. With every GPU in view, those on no known GPU count too."""
    if not session.servers or len(tracks) == len(session.tracks):
        return session.shown_servers()
    return list(dict.fromkeys(track.server for track in tracks if track.server))


def _not_answering(session: Session, tracks: Sequence[GpuTrack]) -> Verdict | None:
    """Return a warning if a GPU or a server has stopped answering."""
    # With some sources, such as Prometheus, a healthy GPU may drop out of the samples. That is no fault.
    stale = [track for track in tracks if track.gpu.status == "stale" and not track.host.may_omit_gpus]
    if stale:
        silent = units.duration(session.time_s - stale[0].read_at_s)
        return Verdict("warning", f"{_gpus_are(stale, 'has', 'have')} not answered for {silent}")
    for log in _servers_in_view(session, tracks):
        if log.reason:
            silent = units.duration(session.time_s - log.read_at_s)
            return Verdict("warning", f"{log.name} has not answered for {silent}")
    return None


def _slowed_or_waiting(tracks: Sequence[GpuTrack]) -> Verdict | None:
    """Report throttling or a stall that shows at this instant, before a rule has seen enough of it to advise."""
    for reason_bits, cause in ((THERMAL_SLOWDOWN, "heat"), (FAULT_SLOWDOWN, "a hardware brake")):
        slowed = [track for track in tracks if (track.last_reading.throttle_mask or 0) & reason_bits]
        if slowed:
            reading = slowed[0].last_reading
            figures = f"{units.number(reading.temperature_c, ' °C')}, {units.number(reading.sm_clock_mhz, ' MHz')}"
            return Verdict("warning", f"{_gpus_are(slowed)} slowed by {cause}: {figures}")
    # A GPU is "stalled" when it shows full utilization at low power. Inference servers are exempt.
    stalled = [track for track in tracks if track.phase.name == "stalled" and not track.server]
    if stalled:
        return Verdict("info", f"{_gpus_are(stalled)} waiting: 100% utilization at low power, as during a checkpoint")
    return None


def _top_advice(session: Session, tracks: Sequence[GpuTrack]) -> Verdict | None:
    """Return the title of the most severe current finding that concerns what is in view."""
    indices = {track.index for track in tracks}
    shows_whole_host = len(tracks) == len(session.tracks)
    for finding in merge_alike(filter(is_worth_showing, session.findings.current)):
        advice = finding.advice
        if not finding.gpus:  # it is about a job on the CPU or one that died, or a server whose GPUs are unknown
            if not indices or ((finding.server or advice.grade == "job") and shows_whole_host):
                return Verdict(advice.severity, advice.title)
        elif indices == set(finding.gpus):
            return Verdict(advice.severity, advice.title)
        elif not indices.isdisjoint(finding.gpus):
            return Verdict(advice.severity, advice.title_at(f"GPU {units.index_ranges(finding.gpus)}"))
    return None


def _activity(session: Session, tracks: Sequence[GpuTrack]) -> Verdict:
    """Say what the GPUs or servers are doing, for when there is nothing to warn of or advise."""
    servers = _servers_in_view(session, tracks)
    if servers and all(track.server or track.phase.name == "idle" for track in tracks):
        return _server_activity(session, servers)
    if not tracks:
        return _activity_without_gpus(session)
    idle = [track for track in tracks if track.phase.name == "idle"]
    busy = [track for track in tracks if track.phase.name != "idle"]
    if busy:
        return _busy_activity(session, busy, idle)
    text = _idle_text(idle)
    idle_s = session.time_s - max(track.phase_began_s for track in idle)
    if idle_s >= MIN_IDLE_TIME_SHOWN_S:
        text += f": no work for {units.length(idle_s, session.origin.interval_unknown)}"
    return Verdict("info", text)


def _server_activity(session: Session, servers: "list[ServerLog]") -> Verdict:
    """Say whether the servers are serving or waiting for requests, unless one seems to be stuck."""
    from gputop.render.server import serving_summary  # only a session with servers pays for this import

    for finding in session.findings.current:
        # A confirmed hang was reported before this function was reached, so this one is only suspected.
        if finding.server and finding.advice.rule == "hang":
            return Verdict("info", finding.advice.title)
    subject = f"{servers[0].name} is" if len(servers) == 1 else f"{len(servers)} servers are"
    if serving := serving_summary(servers):
        return Verdict("good", f"{subject} {serving}")
    return Verdict("info", f"{subject} waiting for requests")


def _activity_without_gpus(session: Session) -> Verdict:
    """Say what a job on the CPU is doing, if gputop is timing its steps, or else why there is no GPU to show."""
    timed_jobs = [job for job in session.shown_jobs() if job.steps]
    if timed_jobs:
        if all(session.phase_of(job) in STABLE for job in timed_jobs):
            return Verdict("good", "The job is running steps, without a GPU")
        return Verdict("info", "Waiting for the job's first steps")
    if any(job.steps for job in session.ended_jobs.values()):
        return Verdict("info", "The job has ended")
    pid = session.origin.attached_pid
    return Verdict("info", "No GPU to show" if pid is None else f"Process {pid} is not on a GPU yet: waiting for it")


def _idle_text(idle: Sequence[GpuTrack]) -> str:
    """Write which GPUs are idle, and how much memory their jobs still hold."""
    idle_with_jobs = [track for track in idle if track.tenants]
    held_bytes = sum(track.last_reading.memory_used_bytes or 0 for track in idle_with_jobs)
    text = f"{_gpus_are(idle)} idle"
    return f"{text}, with {units.size(held_bytes)} held" if held_bytes else text


def _busy_activity(session: Session, busy: Sequence[GpuTrack], idle: Sequence[GpuTrack]) -> Verdict:
    """Describe the busy GPUs' load, such as "Steady for 2 min" or "Warming up", and then say which others are idle."""
    phase = joint_phase(busy)
    if phase == "unknown":
        if session.samples <= MAX_SAMPLES_OF_ONE_FRAME:
            return Verdict("info", "Too few readings to give advice")
        return Verdict("info", "Watching: advice needs about 15 s of steady work")
    parts = [_stable_text(session, busy, phase) if phase in STABLE else UNSTABLE_PHASE_TEXTS.get(phase)]
    if idle:
        parts.append(_idle_text(idle))
    text = "; ".join(filter(None, parts))
    if phase in STABLE and {track.index for track in busy} <= set(healthy_gpus(session)):
        text = f"Healthy. {text}"
    return Verdict("good" if phase in STABLE else "info", text)


def _stable_text(session: Session, busy: Sequence[GpuTrack], phase: str) -> str:
    """Write how long the load has been steady or periodic, such as "Steady for 2 min at 97% utilization"."""
    stable_s = session.time_s - max(track.phase_began_s for track in busy)
    text = f"{phase.capitalize()} for {units.length(stable_s, session.origin.interval_unknown)}"
    # An observation summarizes the recent readings of one job's GPUs.
    utils_pct = [
        observation.util_pct
        for observation in session.observations
        if observation.tracks[0] in busy and observation.util_pct is not None
    ]
    return f"{text} at {units.percent(sum(utils_pct) / len(utils_pct))} utilization" if utils_pct else text
