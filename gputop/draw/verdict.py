"""The one sentence under the title."""

from collections.abc import Sequence

from gputop import units
from gputop.advisor.observation import joint_phase
from gputop.advisor.phases import STABLE
from gputop.advisor.session import Session
from gputop.advisor.track import Track
from gputop.draw.advice import SYMBOLS, is_news, merged
from gputop.draw.lines import Line
from gputop.samples import FAULT_SLOWDOWN, THERMAL_SLOWDOWN

XID_NEWS_S = 600


def verdict(session: Session, tracks: Sequence[Track]) -> Line:
    role, text = hardware_trouble(session, tracks) or _advice(session, tracks) or _phase(session, tracks)
    return [(f"{SYMBOLS.get(role, '●')} ", role), (text, role if role in ("critical", "warning") else "")]


def _subject(tracks: Sequence[Track], verb: str = "is", plural: str = "are") -> str:
    indices = units.index_ranges([track.index for track in tracks])
    return f"GPU {indices} {verb}" if len(tracks) == 1 else f"GPUs {indices} {plural}"


def hardware_trouble(session: Session, tracks: Sequence[Track]) -> tuple[str, str] | None:
    indices = {track.index for track in tracks}
    xid = ""
    for time_s, event in session.events:
        if event.gpu in indices and session.time_s - time_s < XID_NEWS_S:
            xid = f"GPU {event.gpu} reported Xid {event.code} at {units.clock(time_s, session.host.utc_offset_s)}"
    if lost := [track for track in tracks if track.gpu.status == "lost"]:
        return "critical", f"{_subject(lost)} lost. " + (xid or "See `dmesg`")
    if stale := [track for track in tracks if track.gpu.status == "stale"]:
        return (
            "warning",
            f"{_subject(stale, 'has', 'have')} not answered for {units.duration(session.time_s - stale[0].read_at_s)}",
        )
    if xid:
        return "warning", xid
    for reasons, cause in ((THERMAL_SLOWDOWN, "heat"), (FAULT_SLOWDOWN, "a hardware brake")):
        if slowed := [track for track in tracks if (track.last_reading.throttle_mask or 0) & reasons]:
            reading = slowed[0].last_reading
            figures = f"{units.number(reading.temperature_c, ' °C')}, {units.number(reading.sm_clock_mhz, ' MHz')}"
            return "warning", f"{_subject(slowed)} slowed by {cause}: {figures}"
    if stalled := [track for track in tracks if track.phase.name == "stalled"]:
        return "warning", f"{_subject(stalled)} stalled: 100% utilization at low power, as when waiting for a rank"
    return None


def _advice(session: Session, tracks: Sequence[Track]) -> tuple[str, str] | None:
    indices = {track.index for track in tracks}
    for finding in merged(filter(is_news, session.findings.current)):
        if not indices.isdisjoint(finding.gpus):
            title, place = finding.advice.title, f"GPU {units.index_ranges(finding.gpus)}"
            if indices != set(finding.gpus):
                title = title.replace("The GPU", place) if title.startswith("The GPU") else f"{place}: {title}"
            return finding.advice.severity, title
    return None


def _phase(session: Session, tracks: Sequence[Track]) -> tuple[str, str]:
    if not tracks:
        pid = session.origin.attached_pid
        return "info", "No GPU to show" if pid is None else f"Process {pid} is not on a GPU yet: waiting for it"
    idle = [track for track in tracks if track.phase.name == "idle"]
    busy = [track for track in tracks if track not in idle]
    held_bytes = sum(track.last_reading.memory_used_bytes or 0 for track in idle if track.tenants)
    resting = f"{_subject(idle)} idle" + (f", with {units.size(held_bytes)} held" if held_bytes else "") if idle else ""
    if not busy:
        quiet_s = session.time_s - max(track.phase_began_s for track in idle)
        return "info", resting + f": no work for {units.duration(quiet_s)}" * (quiet_s >= 10)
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
        text = f"{phase.capitalize()} for {units.duration(session.time_s - max(track.phase_began_s for track in busy))}"
        utils = [seen.util_pct for seen in session.observations if seen.tracks[0] in busy and seen.util_pct is not None]
        text += f" at {units.percent(sum(utils) / len(utils))} utilization" if utils else ""
    return "good" if phase in STABLE else "info", "; ".join(filter(None, (text, resting)))
