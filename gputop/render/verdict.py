"""The one sentence under the title."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gputop import units
from gputop.advisor.observation import joint_phase
from gputop.advisor.session.phases import STABLE
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.render.advice import SYMBOLS, is_worth_showing, merged
from gputop.render.lines import Line
from gputop.samples import FAULT_SLOWDOWN, THERMAL_SLOWDOWN

if TYPE_CHECKING:
    from gputop.advisor.serving.log import ServerLog


def verdict(session: Session, tracks: Sequence[GpuTrack]) -> Line:
    if (host := session.host).status != "ok":  # what it last showed may no longer hold
        silent = f" for {units.duration(session.time_s - tracks[0].read_at_s)}" if tracks else ""
        return [("▲ ", "warning"), (f"{host.status.capitalize()}{silent}. {host.reason or ''}".strip(), "warning")]
    advice = _advice(session, tracks)
    urgent = advice if advice and advice[0] in ("critical", "warning") else None
    role, text = urgent or _trouble(session, tracks) or advice or _phase(session, tracks)
    return [(f"{SYMBOLS.get(role, '●')} ", role), (text, role if role in ("critical", "warning") else "")]


def _subject(tracks: Sequence[GpuTrack], verb: str = "is", plural: str = "are") -> str:
    return units.gpus_are((track.index for track in tracks), verb, plural)


def _servers(session: Session, tracks: Sequence[GpuTrack]) -> "list[ServerLog]":
    if not session.servers or len(tracks) == len(session.tracks):
        return session.shown_servers()
    return list(dict.fromkeys(track.server for track in tracks if track.server))


def _trouble(session: Session, tracks: Sequence[GpuTrack]) -> tuple[str, str] | None:
    """What shows at this instant, before a rule has seen enough of it."""
    if stale := [track for track in tracks if track.gpu.status == "stale" and not track.host.may_omit_gpus]:
        silent = units.duration(session.time_s - stale[0].read_at_s)
        return "warning", f"{_subject(stale, 'has', 'have')} not answered for {silent}"
    if log := next((log for log in _servers(session, tracks) if log.reason), None):
        return "warning", f"{log.name} has not answered for {units.duration(session.time_s - log.read_at_s)}"
    for reasons, cause in ((THERMAL_SLOWDOWN, "heat"), (FAULT_SLOWDOWN, "a hardware brake")):
        if slowed := [track for track in tracks if (track.last_reading.throttle_mask or 0) & reasons]:
            reading = slowed[0].last_reading
            figures = f"{units.number(reading.temperature_c, ' °C')}, {units.number(reading.sm_clock_mhz, ' MHz')}"
            return "warning", f"{_subject(slowed)} slowed by {cause}: {figures}"
    if stalled := [track for track in tracks if track.phase.name == "stalled" and not track.server]:
        return "info", f"{_subject(stalled)} waiting: 100% utilization at low power, as during a checkpoint"
    return None


def _advice(session: Session, tracks: Sequence[GpuTrack]) -> tuple[str, str] | None:
    indices = {track.index for track in tracks}
    for finding in merged(filter(is_worth_showing, session.findings.current)):
        if not finding.gpus and (not indices or (finding.server and len(tracks) == len(session.tracks))):
            return finding.advice.severity, finding.advice.title
        if not indices.isdisjoint(finding.gpus):
            title, place = finding.advice.title, f"GPU {units.index_ranges(finding.gpus)}"
            if indices != set(finding.gpus) and not title.startswith("GPU"):
                title = title.replace("The GPU", place) if title.startswith("The GPU") else f"{place}: {title}"
            return finding.advice.severity, title
    return None


def _phase(session: Session, tracks: Sequence[GpuTrack]) -> tuple[str, str]:
    logs = _servers(session, tracks)
    if logs and all(track.server or track.phase.name == "idle" for track in tracks):
        from gputop.render.server import state_of

        return state_of(session, logs)
    if not tracks and (probed := [job for job in session.shown_jobs() if job.steps]):
        steady = all(session.phase_of(job) in STABLE for job in probed)
        return ("good", "Stepping, on no GPU") if steady else ("info", "Waiting for the job's first steps")
    if not tracks and any(job.steps for job in session.ended_jobs.values()):
        return "info", "The job has ended"
    if not tracks:
        pid = session.origin.attached_pid
        return "info", "No GPU to show" if pid is None else f"Process {pid} is not on a GPU yet: waiting for it"
    counts_readings = session.origin.interval_unknown
    idle = [track for track in tracks if track.phase.name == "idle"]
    busy = [track for track in tracks if track not in idle]
    held_bytes = sum(track.last_reading.memory_used_bytes or 0 for track in idle if track.tenants)
    resting = f"{_subject(idle)} idle" + (f", with {units.size(held_bytes)} held" if held_bytes else "") if idle else ""
    if not busy:
        quiet_s = session.time_s - max(track.phase_began_s for track in idle)
        return "info", resting + f": no work for {units.length(quiet_s, counts_readings)}" * (quiet_s >= 10)
    phase = joint_phase(busy)
    if phase == "unknown":
        return (
            "info",
            "Watching: advice needs about 15 s of steady work"
            if session.samples > 2
            else "Too little seen to advise on",
        )
    text = {"warming": "Warming up", "drifting": "The load is drifting", "erratic": "The load is erratic"}.get(
        phase, ""
    )
    if phase in STABLE:
        stable_s = session.time_s - max(track.phase_began_s for track in busy)
        text = f"{phase.capitalize()} for {units.length(stable_s, counts_readings)}"
        utils = [seen.util_pct for seen in session.observations if seen.tracks[0] in busy and seen.util_pct is not None]
        text += f" at {units.percent(sum(utils) / len(utils))} utilization" if utils else ""
    return "good" if phase in STABLE else "info", "; ".join(filter(None, (text, resting)))
