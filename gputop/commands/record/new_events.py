"""Turn a session's marks into journal entries: each event once, and a burst of like events as one entry."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gputop.advisor.advice import Severity, at_least
from gputop.advisor.findings import PASSING_S, Finding
from gputop.advisor.session.marks import Mark, all_marks
from gputop.advisor.session.session import Session
from gputop.privacy.command_summary import shared_form
from gputop.recording.recorder.journal import Entry

REPEAT_WINDOW_S = 300  # after an entry, like events are only counted for this long, and then make one entry together
STALE_S = 3600  # a mark that first appears this late is old: it was uncovered when the session forgot an old job
MAX_TEXT_CHARS = 500  # a command line can be a megabyte


class _RepeatWindow(NamedTuple):
    """The time after a journal entry in which similar events are only counted, unless they are more severe."""

    until_s: float
    severity: Severity
    latest_repeat: Entry | None = None  # its `repeats` counts those before it


class NewEvents:
    """Finds the events of a session that have not been reported yet."""

    def __init__(self, session: Session, full_commands: bool = False) -> None:
        self._session = session
        self._full_commands = full_commands
        self._reported_marks: set[Hashable] = set()
        self._repeat_windows: dict[Hashable, _RepeatWindow] = {}

    def take(self, flush: bool = False) -> list[Entry]:
        """Return a journal entry for each event since the last call.

        Repeats of a recent event are held back, and returned as one entry when their time window ends, or at once with
        `flush`.
        """
        entries = [entry for entry in self._unreported_entries() if not self._hold_if_repeat(entry)]
        now_s = self._session.time_s
        for key, window in list(self._repeat_windows.items()):
            if flush or window.until_s <= now_s:
                del self._repeat_windows[key]
                if window.latest_repeat:
                    entries.append(window.latest_repeat)
                    self._repeat_windows[key] = _RepeatWindow(now_s + REPEAT_WINDOW_S, window.severity)
        return entries

    def _unreported_entries(self) -> Iterator[Entry]:
        """Yield a journal entry for each event on the session's timeline (a "mark") that has not been reported before.

        A suggestion that may yet be withdrawn waits for a later call. An event that is not advice is dropped if it is
        already STALE_S old when it first appears.
        """
        session = self._session
        findings = _findings_by_mark(session)
        # The set is rebuilt each time, so that it holds only the marks that the session still remembers.
        reported_before, self._reported_marks = self._reported_marks, set()
        for mark in all_marks(session):
            finding = findings.get((mark.rule, mark.job, mark.gpus, mark.time_s))
            key = _identity_of(mark)
            is_new = key not in reported_before and key not in self._reported_marks
            if is_new and finding and _may_be_withdrawn(finding):
                continue
            self._reported_marks.add(key)
            if is_new and (finding or session.time_s - mark.time_s < STALE_S):
                yield self._entry_for(mark, finding)

    def _hold_if_repeat(self, entry: Entry) -> bool:
        """If the entry repeats a recent one, count it and return True. Otherwise start a window for its repeats."""
        if entry.kind in ("job-start", "job-end"):
            return False
        xid_title = entry.title if entry.kind == "xid" else None  # different Xids are not repeats of each other
        key = entry.kind, entry.rule, entry.job, entry.gpus, xid_title
        window = self._repeat_windows.get(key)
        if window and at_least(window.severity, entry.severity):
            repeats = window.latest_repeat.repeats + 1 if window.latest_repeat else 0
            self._repeat_windows[key] = window._replace(latest_repeat=entry._replace(repeats=repeats))
            return True
        self._repeat_windows[key] = _RepeatWindow(self._session.time_s + REPEAT_WINDOW_S, entry.severity)
        return False

    def _entry_for(self, mark: Mark, finding: Finding | None) -> Entry:
        """Return the journal entry for an event on the timeline, with its job's details and any advice behind it."""
        session = self._session
        uuids = {track.index: track.gpu.device.uuid for track in session.tracks}
        entry = Entry(
            mark.time_s,
            mark.kind,
            mark.severity,
            mark.text[:MAX_TEXT_CHARS],
            session.host.name,
            session.host.utc_offset_s,
            mark.rule,
            gpus=mark.gpus,
            gpu_uuids=tuple(map(uuids.get, mark.gpus)),
            job=mark.job,
            simulated=session.origin.simulated,
        )
        if finding:
            is_too_late_to_act = mark.kind == "out-of-memory"
            action = None if is_too_late_to_act else finding.advice.whole_action
            entry = entry._replace(evidence=finding.advice.evidence, action=action)
        if job := session.job(mark.job):
            command = shared_form(job.root.command, self._full_commands)
            if command:
                command = command[:MAX_TEXT_CHARS]
            entry = entry._replace(user=job.root.user, command=command, slurm_job=job.slurm_job)
        return entry


def _identity_of(mark: Mark) -> Hashable:
    """Return a key for an event on the timeline that stays the same while its job or advice spreads to more GPUs."""
    xid_text = mark.text if mark.kind == "xid" else None  # one GPU can report several Xids at once
    return mark.kind, mark.rule, mark.job or mark.gpus[:1], mark.time_s, xid_text


def _findings_by_mark(session: Session) -> dict[Hashable, Finding]:
    """Return the session's findings (advice, with when it held), keyed so that a timeline event can look up its own.

    The key is the event's rule, job, GPUs and time. A finding has an event at each onset: when it began or got worse.
    """
    findings: dict[Hashable, Finding] = {}
    for finding in session.findings.all:
        rule = finding.advice.rule
        for onset in finding.onsets:
            findings[rule, finding.job, onset.gpus, onset.time_s] = finding
        # A finding whose job died as it predicted also has an event at its end.
        findings[rule, finding.job, tuple(finding.gpus), finding.until_s] = finding
    return findings


def _may_be_withdrawn(finding: Finding) -> bool:
    """Return whether this advice is a suggestion so new that the session would forget it if it ended now.

    Such advice is not written to the journal yet, because a journal entry cannot be taken back.
    """
    return finding.advice.severity == "suggestion" and finding.until_s is None and finding.held_s < PASSING_S
