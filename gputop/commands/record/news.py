"""Which of a session's marks are news, with what is known about each."""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gputop.advisor.advice import Severity, at_least
from gputop.advisor.findings import PASSING_S, Finding
from gputop.advisor.session.marks import Mark, all_marks
from gputop.advisor.session.session import Session
from gputop.privacy.command_summary import shared_form
from gputop.recording.recorder.journal import Entry

QUIET_S = 300  # after an entry, its like are counted for this long, and then make one entry between them
STALE_S = 3600  # a mark that turns up this late was uncovered as the session forgot an old job
TEXT_CHARS = 500  # a command line can be a megabyte
_OF_JOBS = ("job-start", "job-end")


class _Quiet(NamedTuple):
    until_s: float
    severity: Severity
    held: Entry | None = None  # the latest that was left out


class News:
    def __init__(self, session: Session, full_commands: bool = False) -> None:
        self._session, self._full_commands = session, full_commands
        self._told: set[Hashable] = set()
        self._quiet: dict[Hashable, _Quiet] = {}

    def take(self, last: bool = False) -> list[Entry]:
        """What has happened since the last call. The `last` call holds nothing back."""
        entries = [entry for entry in self._fresh() if not self._held_back(entry)]
        for like, quiet in list(self._quiet.items()):
            if last or quiet.until_s <= self._session.time_s:
                del self._quiet[like]
                if quiet.held:
                    entries.append(quiet.held)
                    self._quiet[like] = _Quiet(self._session.time_s + QUIET_S, quiet.severity)
        return entries

    def _fresh(self) -> Iterator[Entry]:
        """Yield an entry for each mark that has not been told before."""
        session, before, self._told = self._session, self._told, set()
        findings = {(f.advice.rule, f.job, *place): f for f in session.findings.all for place in _gpus_and_times(f)}
        for mark in all_marks(session):
            finding = findings.get((mark.rule or "", mark.job, mark.gpus, mark.time_s))
            words = mark.text if mark.kind == "xid" else None
            key = mark.kind, mark.rule, mark.job or mark.gpus[:1], mark.time_s, words
            is_new = key not in before and key not in self._told
            if is_new and finding and _may_pass(finding):
                continue
            self._told.add(key)
            if is_new and (finding or session.time_s - mark.time_s < STALE_S):
                yield self._entry(mark, finding)

    def _held_back(self, entry: Entry) -> bool:
        if entry.kind in _OF_JOBS:
            return False
        like = entry.kind, entry.rule, entry.job, entry.gpus, entry.title if entry.kind == "xid" else None
        quiet = self._quiet.get(like)
        if quiet and at_least(quiet.severity, entry.severity):
            repeats = quiet.held.repeats + 1 if quiet.held else 0
            self._quiet[like] = quiet._replace(held=entry._replace(repeats=repeats))
            return True
        self._quiet[like] = _Quiet(self._session.time_s + QUIET_S, entry.severity)
        return False

    def _entry(self, mark: Mark, finding: Finding | None) -> Entry:
        session = self._session
        uuids = {track.index: track.gpu.device.uuid for track in session.tracks}
        entry = Entry(
            mark.time_s,
            mark.kind,
            mark.severity,
            mark.text[:TEXT_CHARS],
            session.host.name,
            session.host.utc_offset_s,
            mark.rule,
            gpus=mark.gpus,
            gpu_uuids=tuple(map(uuids.get, mark.gpus)),
            job=mark.job,
            simulated=session.origin.simulated,
        )
        if finding:
            action = "\n".join(filter(None, (finding.advice.action, finding.advice.paste)))
            too_late = mark.kind == "out-of-memory"
            entry = entry._replace(evidence=finding.advice.evidence, action=None if too_late else action or None)
        if job := session.job(mark.job):
            command = shared_form(job.root.command, self._full_commands)
            entry = entry._replace(
                user=job.root.user, command=command and command[:TEXT_CHARS], slurm_job=job.slurm_job
            )
        return entry


def _gpus_and_times(finding: Finding) -> list[tuple[tuple[int, ...], float | None]]:
    """Return the GPUs and the time of each mark that it may have."""
    return [*((onset.gpus, onset.time_s) for onset in finding.onsets), (tuple(finding.gpus), finding.until_s)]


def _may_pass(finding: Finding) -> bool:
    """The session forgets a suggestion that is soon over, and a journal cannot."""
    return finding.advice.severity == "suggestion" and finding.until_s is None and finding.held_s < PASSING_S
