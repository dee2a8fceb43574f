"""Read processes' files in /proc directly: psutil takes three times as long, and a busy host has hundreds."""

import os
import pwd
import time
from functools import cache, lru_cache
from typing import NamedTuple

TICKS_PER_S = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
CHUNK_BYTES = 2**15
# The positions of fields in /proc/PID/stat, counted from the one after the name. See proc(5).
_STATE, _PARENT_PID, _USER_TICKS, _SYSTEM_TICKS, _START_TICKS, _RSS_PAGES = 0, 1, 11, 12, 19, 21


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that give a process's load, and show whether a pid is still the same process."""

    name: str
    state: bytes  # R running, D waiting for storage, Z or X ended, ...
    parent_pid: int
    cpu_s: float
    start_ticks: int  # since the boot. With the pid, it identifies the process
    rss_bytes: int

    @property
    def started_s(self) -> float:
        """When the process started, in Unix time."""
        return round(boot_s() + self.start_ticks / TICKS_PER_S, 2)

    @property
    def has_ended(self) -> bool:
        """Whether the process is a zombie or dead."""
        return self.state in (b"Z", b"X")


def read_whole(path: str | os.PathLike[str]) -> bytes:
    """Return the contents of a file in /proc, or no bytes if its process has gone or this user may not read it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, CHUNK_BYTES)
            # A read that comes back short has reached the end, so most files need only one.
            while len(data) % CHUNK_BYTES == 0 and (more := os.read(descriptor, CHUNK_BYTES)):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def read_stat(pid: int) -> Stat | None:
    """Return a process's /proc/PID/stat, or None if it has gone or is hidden from this user."""
    # The line is "PID (NAME) FIELDS...". The name may hold anything, even brackets.
    pid_and_name, _, rest = read_whole(f"/proc/{pid}/stat").rpartition(b") ")
    if not pid_and_name:
        return None
    name = os.fsdecode(pid_and_name.partition(b"(")[2])
    fields = rest.split(None, _RSS_PAGES + 1)
    cpu_s = (int(fields[_USER_TICKS]) + int(fields[_SYSTEM_TICKS])) / TICKS_PER_S
    rss_bytes = int(fields[_RSS_PAGES]) * PAGE_BYTES
    return Stat(name, fields[_STATE], int(fields[_PARENT_PID]), cpu_s, int(fields[_START_TICKS]), rss_bytes)


def read_argv(pid: int) -> list[str]:
    """Return a process's command line. One that changed its title has a single string, which is split at spaces."""
    text = os.fsdecode(read_whole(f"/proc/{pid}/cmdline")).removesuffix("\0")
    return [word for word in text.split("\0" if "\0" in text else " ") if word]


def read_environment(pid: int) -> dict[str, str]:
    """Return the environment that a process started with, or an empty one if it cannot be read."""
    data = b"\0" + read_whole(f"/proc/{pid}/environ")
    # A process that changes its title overwrites this memory. What follows an empty entry is left over from that.
    text = os.fsdecode(data.partition(b"\0\0")[0])
    return dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry)


def read_uid(pid: int) -> int | None:
    """Return a process's effective user id, which is the one that `top` shows, or None if it has gone."""
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


@lru_cache(maxsize=256)
def user_name(uid: int) -> str:
    """Return a user's name, or the uid if it has none. This is cached, as a look-up may go to a directory server."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def own_user() -> str:
    """Return the name of the user who runs gputop, in the form that a Process record has it."""
    return user_name(os.geteuid())


def uptime_s() -> float:
    """Return the seconds since the boot. Unlike the monotonic clock, this counts time spent suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def boot_s() -> int:
    """Return the Unix time of the boot in whole seconds. It is cached, so that setting the clock changes no age."""
    return int(time.time() - uptime_s())


def clock_step_s() -> int:
    """Return by how many seconds the system clock has been set forward since `boot_s` was cached."""
    return int(time.time() - uptime_s()) - boot_s()
