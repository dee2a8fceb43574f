"""What a check such as `--fail-on warning` could not judge in a session. With any of it, the check may not pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from gputop.advisor.advice import Severity, at_least
from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.units import count, duration, index_ranges

LEAST_WATCHED_S = 20  # the quickest rules, those for throttling and memory growth, need this long
BUSY_SHARE = 0.25  # of the time. A GPU that worked for less, and rests at the end, had no load to judge
# Rules that wait to see whether trouble lasts, each with the severity that it may then give.
_SUSPICIONS: dict[str, Severity] = {
    "hang": "critical",
    "idle-holder": "warning",
    "thermal-throttle": "warning",
    "power-throttle": "warning",
}


def unjudged(sessions: Sequence[Session], floor: Severity) -> list[str]:
    """Return a sentence for each reason why advice as severe as `floor` may have been missed on these hosts."""
    if sessions[0].origin.interval_unknown:
        return ["The log has no timestamps, so hangs, leaks and idle spells cannot be timed. Give --interval S."]
    seen_users = {user for session in sessions for user in session.users_seen}
    if absent := [user for user in sessions[0].users if user not in seen_users]:
        return [f"No job of the user {user} was seen." for user in absent]
    if not any(session.shown_tracks or session.servers or _has_timed_steps(session) for session in sessions):
        return ["No GPU was seen in use by the job, and no probe timed enough of its steps."]
    reasons = []
    for session in sessions:
        gpus_by_reason: dict[str, list[int]] = defaultdict(list)
        for track in session.shown_tracks:
            if reason := next(_reasons(session, track, floor), None):
                gpus_by_reason[reason].append(track.index)
        host = f"{session.host.name}, " if len(sessions) > 1 else ""
        reasons += [f"{host}GPU {index_ranges(gpus)}: {reason}." for reason, gpus in gpus_by_reason.items()]
    return reasons


def _has_timed_steps(session: Session) -> bool:
    return any(job.steps and session.shows(job) and session.phase_of(job) == "steady" for job in session.all_jobs)


def _reasons(session: Session, track: GpuTrack, floor: Severity) -> Iterator[str]:
    """Yield why that GPU was not judged, the most basic reason first."""
    findings = [finding for finding in session.findings.all if track.index in finding.gpus]
    if track.gpu.status != "ok" and session.host.status == "ok" and not session.host.may_omit_gpus:
        yield "the driver gives no readings"
    if track.samples and not track.util_pct.count:
        yield "there are no readings of utilization"
    watched_s = track.shown_s if session.users else track.watched_s
    has_phase = any(name != "unknown" for name in (track.phase.name, *track.seconds_in))
    if watched_s < LEAST_WATCHED_S or not has_phase:
        yield f"{count(track.samples, 'reading')} over {duration(watched_s)} cannot show whether anything lasts"
    for finding in findings:
        if _is_open_suspicion(finding, track, floor):
            yield f"at the end, {finding.advice.rule} had not decided ({finding.advice.title})"
    was_explained = any(finding.advice.actionable for finding in findings)
    if floor != "critical" and _had_load(track) and not (track.was_settled or was_explained):
        yield "the load never had a stable phase, which the rules on starvation and sizing need"


def _is_open_suspicion(finding: Finding, track: GpuTrack, floor: Severity) -> bool:
    """A rest that is no longer than an earlier one, after which the work went on, is one more checkpoint."""
    advice, activity = finding.advice, track.activity
    if not (advice.waiting and finding.until_s is None and advice.rule in _SUSPICIONS):
        return False
    longest_pause_s = max((pause.length_s for pause in activity.pauses), default=0)
    is_routine = activity.quiet_since_s is not None and track.read_at_s - activity.quiet_since_s <= longest_pause_s
    return at_least(_SUSPICIONS[advice.rule], floor) and not is_routine


def _had_load(track: GpuTrack) -> bool:
    busy_s = sum(seconds for name, seconds in track.seconds_in.items() if name not in ("idle", "unknown"))
    return not track.only_graphics and (track.phase.name != "idle" or busy_s >= BUSY_SHARE * track.watched_s)
