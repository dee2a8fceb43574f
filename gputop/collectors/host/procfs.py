"""A process's files in /proc, read directly: psutil takes three times as long, and a crowded host has hundreds."""

import os
import pwd
import time
from functools import cache, lru_cache
from typing import NamedTuple

TICKS_PER_S, PAGE_BYTES = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
CHUNK_BYTES = 2**15


class Stat(NamedTuple):
    """One read gives a process's load, and shows that it is still the same process."""

    name: str
    state: bytes  # R running, D waiting for storage, Z or X ended, ...
    parent_pid: int
    cpu_s: float
    start_ticks: int  # since the boot. With the pid, it identifies the process
    rss_bytes: int

    @property
    def started_s(self) -> float:
        return round(boot_s() + self.start_ticks / TICKS_PER_S, 2)

    @property
    def has_ended(self) -> bool:
        return self.state in (b"Z", b"X")


def read_whole(path: str | os.PathLike[str]) -> bytes:
    """One of the kernel's files. It is empty if its process has gone, or is not this user's to look at."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.read(descriptor, CHUNK_BYTES)
            while len(data) % CHUNK_BYTES == 0 and (more := os.read(descriptor, CHUNK_BYTES)):
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def read_stat(pid: int) -> Stat | None:
    head, _, rest = read_whole(f"/proc/{pid}/stat").rpartition(b") ")  # the name may hold anything, brackets too
    if not head:
        return None
    at = rest.split(None, 22)
    cpu_s, rss_bytes = (int(at[11]) + int(at[12])) / TICKS_PER_S, int(at[21]) * PAGE_BYTES
    return Stat(os.fsdecode(head.partition(b"(")[2]), at[0], int(at[1]), cpu_s, int(at[19]), rss_bytes)


def read_argv(pid: int) -> list[str]:
    """A process that has retitled itself may have one word, with spaces in it."""
    text = os.fsdecode(read_whole(f"/proc/{pid}/cmdline")).removesuffix("\0")
    return [word for word in text.split("\0" if "\0" in text else " ") if word]


def read_environment(pid: int) -> dict[str, str]:
    """What follows an empty entry is left over from a title."""
    text = os.fsdecode((b"\0" + read_whole(f"/proc/{pid}/environ")).partition(b"\0\0")[0])
    return dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry)


def read_uid(pid: int) -> int | None:
    """The effective one, as `top` shows."""
    try:
        return os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return None


@lru_cache(maxsize=256)
def user_name(uid: int) -> str:
    """On a cluster each look-up may go to a directory server."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def own_user() -> str:
    """As the processes' users are named: by the uid, where that has no name."""
    return user_name(os.geteuid())


def uptime_s() -> float:
    """Unlike the monotonic clock, it counts the time for which the machine was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


@cache
def boot_s() -> int:
    """In whole seconds, as the kernel gives it. It is kept, so that setting the clock changes no process's age."""
    return int(time.time() - uptime_s())


def clock_step_s() -> int:
    """How far the clock has been set since."""
    return int(time.time() - uptime_s()) - boot_s()
