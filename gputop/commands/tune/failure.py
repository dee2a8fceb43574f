"""Work out why a trial ended by itself, from its exit status and its output."""

import re
import signal

from gputop.privacy.redact import mask_text, printable

TAIL_LINES, LINE_CHARS = 15, 300
KILLED_STATUSES = (-signal.SIGKILL, 128 + signal.SIGKILL)  # as a shell passes it on, too
# Patterns in the output, each with the cause that it shows.
_OUT_OF_MEMORY = {
    r"(?:CUDA|HIP) out of memory|(?:CUDA error|Cuda failure|CUDA_ERROR)\b.{0,30}out of memory|OutOfMemoryError"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation": "CUDA ran out",
    r"CU[A-Z]+_\w*ALLOC(?:ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate"
    r"|Unable to find a valid cuDNN algorithm": "a CUDA library could not allocate",
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|MemoryError(?::|$)|std::bad_alloc"
    r"|(?:\[Errno 12\]|RuntimeError: .*) Cannot allocate memory": "the host could not allocate",
    r"insufficient shared memory \(shm\)|out of shared memory": "shared memory ran out",
    r"is killed by signal: Killed|Signal 9 \(SIGKILL\) received|with (?:signal |<Signals\.)SIGKILL"
    r"|Detected \d+ oom.kill": "one of its processes was killed, probably by the kernel",
}
_ERROR = re.compile(r"^(?:\[\w+\]: ?)?((?:[\w.]*(?:Error|Exception)\b|.{1,80}: error:).*)", re.MULTILINE)
# Errors that only report another process's error.
_SECONDARY_ERROR = re.compile(r"ChildFailedError|CalledProcessError|Connection (?:closed|reset) by peer")
_CHAINED_OR_RANKED = re.compile(r"above exception|\[rank\d+\]")
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def _safe_to_show(line: str) -> str:
    """Return a line of output with secrets masked and control characters escaped, cut to LINE_CHARS."""
    # Mask before the final cut, so that a secret that straddles the cut is still recognised.
    return printable(mask_text(line.expandtabs()[: 4 * LINE_CHARS]))[:LINE_CHARS]


def _as_displayed(log: str) -> str:
    """Return the output without terminal codes, and with only the last state of each line that was redrawn."""
    return "\n".join(line.rstrip().rpartition("\r")[2] for line in _TERMINAL_CODES.sub("", log).split("\n"))


def _last_error(log: str) -> re.Match[str] | None:
    """Find the last error that is the script's own, and not a launcher's report of it. Group 1 is its text."""
    own_errors = [match for match in _ERROR.finditer(log) if not _SECONDARY_ERROR.search(match[1])]
    return own_errors[-1] if own_errors else None


def out_of_memory_cause(status: int | None, log: str) -> str | None:
    """Return how a trial ran out of memory, or None if its exit status and output do not show that it did.

    Output before the last error is ignored, since a mention of memory there may be only a warning. It is searched too
    if it has chained exceptions or lines from several ranks, where the real cause may come earlier.
    """
    if status in KILLED_STATUSES:
        return "killed, probably by the kernel"
    log = _as_displayed(log)
    error = _last_error(log)
    if error and not _CHAINED_OR_RANKED.search(log, 0, error.start()):
        log = log[error.start() :]
    return next((cause for pattern, cause in _OUT_OF_MEMORY.items() if re.search(pattern, log, re.MULTILINE)), None)


def crash_cause(status: int, log: str) -> str:
    """Return words such as "exit status 1: KeyError: 'lr'". A negative status is minus a signal's number."""
    ending = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    error = _last_error(_as_displayed(log))
    return f"{ending}: {_safe_to_show(error[1])}" if error else ending


def log_tail(log: str) -> tuple[str, ...]:
    """Return the last lines of a trial's output. If a launcher's report follows the script's error, stop before it."""
    log = _as_displayed(log)
    error = _last_error(log)
    if error and _SECONDARY_ERROR.search(log, error.end()):
        log = log[: error.end()]
    lines = [line for line in log.split("\n") if line.strip()]
    return tuple(map(_safe_to_show, lines[-TAIL_LINES:]))
