"""Act on one running process for the user: read its environment, or send it a signal."""

import signal

import psutil

from gputop.collectors.host.procfs import read_stat
from gputop.errors import GputopError
from gputop.privacy.redact import mask_environment
from gputop.samples import Process


def is_alive(pid: int) -> bool:
    """Return whether a process exists and is not a zombie."""
    stat = read_stat(pid)
    return not stat.has_ended if stat else psutil.pid_exists(pid)  # /proc may hide other users' processes


def _open_process(process: Process) -> psutil.Process:
    """Return psutil's handle of a process from a sample. Raise if it has ended, even if its pid has been reused."""
    if process.started_s is None:
        raise GputopError("not-visible", f"{process.pid} is a pid of the host, and means nothing in this container.")
    handle, stat = psutil.Process(process.pid), read_stat(process.pid)
    if stat is None or stat.started_s != process.started_s:
        raise psutil.NoSuchProcess(process.pid)
    return handle


def _user_error(error: psutil.Error, process: Process) -> GputopError:
    """Return the message for a psutil error: the process is another user's, or it has ended."""
    if isinstance(error, psutil.AccessDenied):
        return GputopError("no-permission", f"Process {process.pid} belongs to {process.user or 'another user'}.")
    return GputopError("no-such-process", f"Process {process.pid} has ended.")


def read_environment(process: Process) -> dict[str, str]:
    """Return a process's environment with the secrets masked, or raise a GputopError that says why not."""
    try:
        return mask_environment(_open_process(process).environ())
    except psutil.Error as error:
        raise _user_error(error, process) from None


def send_signal(process: Process, number: signal.Signals) -> None:
    """Send a signal to a process, or raise a GputopError that says why not."""
    try:
        _open_process(process).send_signal(number)
    except psutil.Error as error:
        raise _user_error(error, process) from None
