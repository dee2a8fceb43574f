"""Why a trial ended by itself, from its exit status and its output."""

import re
import signal

from gputop.privacy.redact import mask_text, printable

TAIL_LINES, LINE_CHARS = 15, 300
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # as a shell passes it on, too
_OUT_OF_MEMORY = {
    r"(?:CUDA|HIP) out of memory|(?:CUDA error|Cuda failure|CUDA_ERROR)\b.{0,30}out of memory|OutOfMemoryError"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation": "CUDA ran out",
    r"CU[A-Z]+_\w*ALLOC(?:ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate"
    r"|Unable to find a valid cuDNN algorithm": "a CUDA library could not allocate",
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory|MemoryError(?::|$)|std::bad_alloc"
    r"|(?:\[Errno 12\]|RuntimeError: .*) Cannot allocate memory": "the host could not allocate",
    r"insufficient shared memory \(shm\)|out of shared memory": "shared memory ran out",
    r"is killed by signal: Killed|Signal 9 \(SIGKILL\) received|with (?:signal |<Signals\.)SIGKILL"
    r"|Detected \d+ oom.kill": "one of its processes was killed, as by the kernel",
}
_ERROR = re.compile(r"^(?:\[\w+\]: ?)?((?:[\w.]*(?:Error|Exception)\b|.{1,80}: error:).*)", re.MULTILINE)
_ECHO = re.compile(r"ChildFailedError|CalledProcessError|Connection (?:closed|reset) by peer")  # of another's error
_CHAINED = re.compile(r"above exception|\[rank\d+\]")
_TERMINAL_CODES = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def _shown(line: str) -> str:
    return printable(mask_text(line.expandtabs()[: 4 * LINE_CHARS]))[:LINE_CHARS]


def _plain(log: str) -> str:
    """A progress bar's line, as it last stood."""
    return "\n".join(line.rstrip().rpartition("\r")[2] for line in _TERMINAL_CODES.sub("", log).split("\n"))


def _last_error(log: str) -> re.Match[str] | None:
    return next((found for found in reversed(list(_ERROR.finditer(log))) if not _ECHO.search(found[1])), None)


def out_of_memory(status: int | None, log: str) -> str | None:
    """How, if it ran out. What comes before the last error may be mere advice, unless it is a cause or a rank's."""
    if status in KILLED:
        return "killed, as by the kernel"
    log = _plain(log)
    if (error := _last_error(log)) and not _CHAINED.search(log, 0, error.start()):
        log = log[error.start() :]
    return next((how for pattern, how in _OUT_OF_MEMORY.items() if re.search(pattern, log, re.MULTILINE)), None)


def crash_cause(status: int, log: str) -> str:
    ending = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    error = _last_error(_plain(log))
    return f"{ending}: {_shown(error[1])}" if error else ending


def tail(log: str) -> tuple[str, ...]:
    """Up to the script's own error, where a launcher's long report follows it."""
    log = _plain(log)
    if (error := _last_error(log)) and _ECHO.search(log, error.end()):
        log = log[: error.end()]
    return tuple(map(_shown, [line for line in log.split("\n") if line.strip()][-TAIL_LINES:]))
