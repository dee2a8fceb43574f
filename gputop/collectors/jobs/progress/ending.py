"""Tell how a job ended, from the last lines of its output and from its processes' exit statuses."""

import re
import signal
from collections.abc import Sequence
from typing import NamedTuple

from gputop.privacy.redact import mask_text, printable

MAX_ERROR_CHARS = 200
ADVANCES_TO_OUTLIVE = 2  # a progress bar is drawn once more as it closes, which may show one new step
FATAL_WITHIN_S = 60  # a job that lived this long after an exception did not die of it
JUST_BEFORE_S = 15

_TRACEBACK = "Traceback (most recent call last)"
_RANK_PREFIX = re.compile(r"(?:\[(?:rank|default) ?\d+\]: ?|\d+: )*")  # from PyTorch, torchrun --tee and srun --label
_EXCEPTION = re.compile(r"(?:\w+\.)*_?[A-Z][A-Z0-9]*[a-z]\w*(?::(?: |$)|$)")
_NOT_FATAL = re.compile(r"Exception (?:ignored|in thread)|--- Logging error ---")  # the line before such a traceback
_BY_CHOICE = re.compile(r"KeyboardInterrupt|SignalException: .*signal: (?:2|15)\b|SIGTERMException")
# What a launcher or another rank raises after one rank has failed.
_CONSEQUENCE = re.compile(
    r"ChildFailedError|ProcessRaisedException|ProcessExitedException|CalledProcessError|BrokenPipeError|EOFError"
    r"|(?:closed|reset) by peer|remote process exited|ncclRemoteError|communicator was aborted"
)
_SIGNS = {  # lines that tell of an ending, in the order in which they overrule each other
    "time-limit": r"CANCELLED AT \S+ DUE TO TIME LIMIT",
    "preempted": r"CANCELLED AT \S+ DUE TO PREEMPTION",
    "node-failure": r"CANCELLED AT \S+ DUE TO NODE FAILURE",
    "out-of-memory": r"Detected \d+ oom[-_]kill event",
    "cancelled": r"CANCELLED AT|Detected KeyboardInterrupt|Received (?:Signals\.)?(?:SIGTERM|SIGINT|15|2)\b|\^C"
    r"|(?:^|\d )Terminated\b",
    "killed": r"(?:^|\d |\]|\d\]\+ +)Killed(?: |$)|exitcode: -9\b|signal SIGKILL$|<Signals.SIGKILL",
    "crashed": r"Segmentation fault|Bus error|Illegal instruction|Aborted +\(core dumped\)|Fatal Python error"
    r"|exitcode: -(?:4|6|7|11)\b",
    "finished": r"(?i:train_runtime|fit` stopped|early[ _-]?stop|stopping early|epochs completed"
    r"|training (?:is |has )?(?:complete|finished|done|ended)|(?:finished|done|end of) training"
    r"|^\W*(?:all )?(?:done|finished)\W*$)",
}
_ANY_SIGN = re.compile("|".join(f"({pattern})" for pattern in _SIGNS.values()))
_SCHEDULER_ENDINGS = ("time-limit", "preempted", "node-failure", "out-of-memory")
_CHOSEN_STATUSES = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT, 128 + signal.SIGTERM)


class Raised(NamedTuple):
    """An exception at the end of a traceback."""

    line: str
    time_s: float
    advances: int  # how many new steps the output had shown before it


class LastWords:
    """The exceptions, and the other signs of an ending, in one of a job's outputs."""

    def __init__(self) -> None:
        self._raised: dict[str, Raised] = {}  # the latest of each rank, by the prefix of its lines
        self._signs: dict[str, int] = {}  # by the ending that each tells of: the advances before it
        self._open_tracebacks: dict[str, bool] = {}  # by prefix: whether it can be fatal
        self._previous_line = ""
        self._advances = 0

    def add(self, line: str, time_s: float) -> bool:
        """Take the next line. Return whether it is part of a traceback, and so must not be read as a step."""
        previous_line, self._previous_line = self._previous_line, line
        if _TRACEBACK not in line and not self._open_tracebacks:
            return False
        prefix = match[0] if (match := _RANK_PREFIX.match(line)) else ""
        text = line[len(prefix) :]
        if _TRACEBACK in line:
            self._open_tracebacks[prefix] = not _NOT_FATAL.search(previous_line)
            if after_bar := re.search(r"(\[rank\d+\]: )Traceback", text):
                self._open_tracebacks[after_bar[1]] = self._open_tracebacks.pop(prefix)
            return False
        if prefix in self._open_tracebacks and _EXCEPTION.match(text):
            if self._open_tracebacks.pop(prefix):
                self._keep(prefix, Raised(text.strip(), time_s, self._advances))
            return True
        return prefix in self._open_tracebacks and text.startswith(("  ", "│"))

    def _keep(self, prefix: str, raised: Raised) -> None:
        """Keep a rank's latest exception, unless it only follows from the one before."""
        earlier = self._raised.get(prefix)
        if earlier is None or self._was_outlived(earlier.advances) or not _CONSEQUENCE.search(raised.line):
            self._raised[prefix] = raised
        self._signs.pop("finished", None)

    def look_for_sign(self, text: str) -> None:
        """Note if the text tells of an ending, as "Killed" does."""
        if sign := _ANY_SIGN.search(text):
            self._signs[list(_SIGNS)[(sign.lastindex or 1) - 1]] = self._advances

    def note_advance(self) -> None:
        """Record that the job took a step, and so has outlived what it wrote before."""
        self._advances += 1

    def _was_outlived(self, advances_then: int) -> bool:
        return self._advances - advances_then >= ADVANCES_TO_OUTLIVE

    @property
    def signs(self) -> set[str]:
        """The endings that the lines since the last steps tell of."""
        return {ending for ending, advances in self._signs.items() if not self._was_outlived(advances)}

    def exceptions(self, ended_s: float, has_failed: bool) -> list[str]:
        """Return the exceptions that the job may have died of. `has_failed` says that its exit status shows an error.

        Steps may follow a fatal exception, since Python writes its buffered output last.
        """
        fatal = []
        for raised in self._raised.values():
            before_end_s = ended_s - raised.time_s
            if self._was_outlived(raised.advances) or "finished" in self.signs:
                is_fatal = has_failed and before_end_s <= JUST_BEFORE_S
            else:
                is_fatal = has_failed or before_end_s <= FATAL_WITHIN_S
            if is_fatal:
                fatal.append(raised.line)
        return fatal


def judge_ending(
    outputs: Sequence[LastWords], statuses: Sequence[int], reached_total: bool | None, ended_s: float
) -> tuple[str, str | None]:
    """Return how a job ended, as one of `ENDINGS`, and its masked error line or the name of its signal.

    `statuses` are the known exit statuses of its ranks, negative for a signal. `reached_total` says whether it took
    its last step, and is None if that is unknown.
    """
    signs = {sign for output in outputs for sign in output.signs}
    if by_scheduler := next((ending for ending in _SCHEDULER_ENDINGS if ending in signs), None):
        return by_scheduler, None
    if statuses and not any(statuses):  # Lightning exits with 0 on SIGTERM
        return "cancelled" if "cancelled" in signs else "finished", None
    has_failed = any(status > 0 or status == -signal.SIGABRT for status in statuses)
    exceptions = [line for output in outputs for line in output.exceptions(ended_s, has_failed)]
    if any(map(_BY_CHOICE.search, exceptions)):
        return "cancelled", None
    if statuses and not has_failed:  # a signal ended it, whatever it wrote before
        exceptions = []
    if cause := next((line for line in exceptions if not _CONSEQUENCE.search(line)), None):
        return "exception", _masked(cause)
    if by_signal := _ending_by_signal(statuses, signs):
        return by_signal
    if exceptions:
        return "exception", _masked(exceptions[0])
    if has_failed:
        return "failed", f"exit status {max(statuses)}"
    if reached_total or "finished" in signs:
        return "finished", None
    return "unknown" if reached_total is None else "stopped-short", None


def _ending_by_signal(statuses: Sequence[int], signs: set[str]) -> tuple[str, str | None] | None:
    """Return the ending of a job that a signal stopped. A launcher sends SIGTERM to the ranks that are left."""
    unchosen = [-status for status in statuses if status < 0 and status not in _CHOSEN_STATUSES]
    if "cancelled" in signs and not (unchosen or "killed" in signs):
        return "cancelled", None
    if signal.SIGKILL in unchosen or (not unchosen and "killed" in signs):
        return "killed", None
    if unchosen or "crashed" in signs:
        return "crashed", signal.strsignal(unchosen[0]) if unchosen else None
    has_own_error = any(status > 0 and status not in _CHOSEN_STATUSES for status in statuses)
    return ("cancelled", None) if set(statuses) & set(_CHOSEN_STATUSES) and not has_own_error else None


def _masked(line: str) -> str:
    """Return an error line that is safe to store: printable, without secrets, and short."""
    masked = printable(mask_text(line))
    return masked if len(masked) <= MAX_ERROR_CHARS else masked[: MAX_ERROR_CHARS - 1] + "…"
