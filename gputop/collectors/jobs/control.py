"""What the user can ask of one running process: its environment, or a signal."""

import signal

import psutil

from gputop.collectors.host.procfs import read_stat
from gputop.errors import GputopError
from gputop.privacy.redact import mask_environment
from gputop.samples import Process


def is_alive(pid: int) -> bool:
    stat = read_stat(pid)
    return not stat.has_ended if stat else psutil.pid_exists(pid)  # /proc may hide other users' processes


def _same_process(process: Process) -> psutil.Process:
    if process.started_s is None:
        raise GputopError("not-visible", f"{process.pid} is a pid of the host, and means nothing in this container.")
    found, stat = psutil.Process(process.pid), read_stat(process.pid)
    if stat is None or stat.started_s != process.started_s:  # the pid has been reused
        raise psutil.NoSuchProcess(process.pid)
    return found


def _explained(error: psutil.Error, process: Process) -> GputopError:
    if isinstance(error, psutil.AccessDenied):
        return GputopError("no-permission", f"Process {process.pid} belongs to {process.user or 'another user'}.")
    return GputopError("no-such-process", f"Process {process.pid} has ended.")


def read_environment(process: Process) -> dict[str, str]:
    try:
        return mask_environment(_same_process(process).environ())
    except psutil.Error as error:
        raise _explained(error, process) from None


def send_signal(process: Process, number: signal.Signals) -> None:
    try:
        _same_process(process).send_signal(number)
    except psutil.Error as error:
        raise _explained(error, process) from None
