"""Learn the exit status of a process that is not gputop's child, without tracing it."""

import contextlib
import fcntl
import os
import struct

from gputop.collectors.host.procfs import read_stat, read_whole
from gputop.collectors.jobs.proctree import LocalProcess

# From linux/pidfd.h. Since Linux 6.15, a pidfd keeps the status after the process's parent has collected it.
PIDFD_GET_INFO, PIDFD_INFO_EXIT = 0xC040FF0B, 0x8
_PIDFD_INFO = struct.Struct("=Q52xi")  # the mask of the fields that are wanted or given, and the status


def has_ended(process: LocalProcess) -> bool:
    """Return whether a process has gone or is a zombie. This changes nothing, so any thread may call it."""
    stat = read_stat(process.pid)
    return stat is None or stat.has_ended or stat.start_ticks != process.stat.start_ticks


class ExitWatch:
    """Watches one process until it ends."""

    def __init__(self, process: LocalProcess) -> None:
        self.process = process
        self.ended_s: float | None = None
        self.status: int | None = None  # negative for a signal
        self._pidfd = None
        with contextlib.suppress(OSError, AttributeError):  # an old kernel, or a Python that was built for one
            self._pidfd = open(os.pidfd_open(process.pid), "rb", buffering=0)  # noqa: SIM115

    def poll(self, time_s: float) -> None:
        """Note if the process has ended, and with what status if that can be learned."""
        if self.ended_s is None and has_ended(self.process):
            self.ended_s = time_s
            wait_status = self._status_of_zombie()
            wait_status = self._status_from_pidfd() if wait_status is None else wait_status
            with contextlib.suppress(ValueError):
                self.status = None if wait_status is None else os.waitstatus_to_exitcode(wait_status)
            self.close()

    def _status_of_zombie(self) -> int | None:
        """Return the last field of /proc/PID/stat. The kernel shows other users 0 there, so 0 needs the right."""
        pid, stat = self.process.pid, read_stat(self.process.pid)
        fields = read_whole(f"/proc/{pid}/stat").split()
        if not fields or stat is None or stat.start_ticks != self.process.stat.start_ticks:
            return None
        owner = read_whole(f"/proc/{pid}/status").partition(b"\nUid:")[2].split()[:1]
        return int(fields[-1]) or (0 if owner == [b"%d" % os.geteuid()] else None)

    def _status_from_pidfd(self) -> int | None:
        if self._pidfd is None:
            return None
        try:
            mask, status = _PIDFD_INFO.unpack(
                fcntl.ioctl(self._pidfd, PIDFD_GET_INFO, _PIDFD_INFO.pack(PIDFD_INFO_EXIT, 0))
            )
        except OSError:
            return None
        return int(status) if mask & PIDFD_INFO_EXIT else None

    def close(self) -> None:
        if self._pidfd:
            self._pidfd.close()
