"""What a check such as `--fail-on warning` could not judge in a session. With any of it, the check may not pass."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from gputop.advisor.advice import Severity, at_least
from gputop.advisor.findings import Finding
from gputop.advisor.session.activity import MIN_LEVEL_PCT
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import BREAK_MIN_S, GpuTrack
from gputop.rule_list import RULES
from gputop.units import count, duration, index_ranges

LEAST_WATCHED_S = 20  # the quickest rules, those for throttling and memory growth, need this long
BUSY_SHARE = 0.25  # of the time. A GPU that worked for less, and rests at the end, had no load to judge


def unjudged(sessions: Sequence[Session], least_severity: Severity) -> list[str]:
    """Return a sentence for each reason why advice of at least that severity may have been missed on these hosts.

    A check such as `--fail-on warning` may pass only if there is none.
    """
    if sessions[0].origin.interval_unknown:
        return ["The log has no timestamps, so hangs, leaks and idle spells cannot be timed. Give --interval S."]
    absent_users = [user for user in sessions[0].users if not any(user in session.users_seen for session in sessions)]
    if absent_users:
        return [f"No job of the user {user} was seen." for user in absent_users]
    if not any(map(_has_anything_to_judge, sessions)):
        return ["No GPU was seen in use by the job, and no probe timed enough of its steps."]
    sentences = []
    for session in sessions:
        host = f"{session.host.name}, " if len(sessions) > 1 else ""
        sentences += [host + sentence for sentence in _unjudged_gpus(session, least_severity)]
    return sentences


def _unjudged_gpus(session: Session, least_severity: Severity) -> list[str]:
    """Return a sentence for each reason why GPUs of one host were not judged, naming those GPUs."""
    gpus_by_reason: dict[str, list[int]] = defaultdict(list)
    for track in session.shown_tracks:
        if reason := _reading_problem(session, track) or _advice_problem(session, track, least_severity):
            gpus_by_reason[reason].append(track.index)
    return [f"GPU {index_ranges(gpus)}: {reason}." for reason, gpus in gpus_by_reason.items()]


def _has_anything_to_judge(session: Session) -> bool:
    """Return whether the session has a GPU, an inference server, or a job with enough timed steps to judge."""
    if session.shown_tracks or session.servers:
        return True
    return any(job.steps and session.shows(job) and session.phase_of(job) == "steady" for job in session.all_jobs)


def _reading_problem(session: Session, track: GpuTrack) -> str | None:
    """Return why the GPU's readings are too few to judge it by, or None if they suffice."""
    if track.gpu.status != "ok" and session.host.status == "ok" and not session.host.may_omit_gpus:
        return "the driver gives no readings"
    if track.samples and not track.util_pct.count:
        return "there are no readings of utilization"
    watched_s = track.shown_s if session.users else track.watched_s
    has_phase = any(name != "unknown" for name in (track.phase.name, *track.seconds_in))
    if watched_s < LEAST_WATCHED_S or not has_phase:
        return f"{count(track.samples, 'reading')} over {duration(watched_s)} cannot show whether anything lasts"
    return None


def _advice_problem(session: Session, track: GpuTrack, least_severity: Severity) -> str | None:
    """Return why the rules may have missed a problem of at least that severity on the GPU, or else None.

    Either a rule was still undecided at the end, or the load was never stable and no advice explains why. The rules
    that need a stable load never report anything critical.
    """
    findings = [finding for finding in session.findings.all if track.index in finding.gpus]
    for finding in findings:
        if _is_open_suspicion(finding, track, least_severity):
            return f"it ended too early to rule out {finding.advice.rule} ({finding.advice.title})"
    was_explained = any(finding.advice.actionable for finding in findings)
    if least_severity != "critical" and _had_load(track) and not (track.was_settled or was_explained):
        return "the load never had a stable phase, which the rules on starvation and sizing need"
    return None


def _is_open_suspicion(finding: Finding, track: GpuTrack, least_severity: Severity) -> bool:
    """Return whether the finding's rule still waits to see if a problem of at least that severity lasts.

    A stop that is no longer than an earlier pause does not count, since it is likely one more checkpoint.
    """
    advice, activity = finding.advice, track.activity
    severity = RULES[advice.rule].severity_if_it_lasts
    if not (severity and advice.waiting and finding.until_s is None):
        return False
    longest_pause_s = max((pause.length_s for pause in activity.pauses), default=0)
    is_routine = activity.quiet_since_s is not None and track.read_at_s - activity.quiet_since_s <= longest_pause_s
    return at_least(severity, least_severity) and not is_routine


def _had_load(track: GpuTrack) -> bool:
    """Return whether the GPU computes now, or did so for a notable share of the session."""
    in_busy_phases_s = sum(seconds for name, seconds in track.seconds_in.items() if name not in ("idle", "unknown"))
    # Work that lasts only a few readings of a sparse log gets no phase of its own, so the readings are counted too.
    busy_s = max(in_busy_phases_s, _seconds_of_busy_readings(track))
    return not track.only_graphics and (track.phase.name != "idle" or busy_s >= BUSY_SHARE * track.watched_s)


def _seconds_of_busy_readings(track: GpuTrack) -> float:
    """Return the time that the GPU's recent readings show it at work. A break in the readings counts only briefly."""
    times_s, utils_pct = track.history.times, track.history.columns["util_pct"]
    return sum(
        min(later_s - earlier_s, BREAK_MIN_S)
        for (earlier_s, later_s), util_pct in zip(pairwise(times_s), utils_pct[1:])
        if util_pct >= MIN_LEVEL_PCT
    )
