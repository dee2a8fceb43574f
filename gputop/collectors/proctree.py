"""The local process tree. A process's fixed facts are read once, and only when something asks for them."""

import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import psutil

from gputop.collectors.cgroups import Cgroups, read_cgroups
from gputop.units import MIB

T = TypeVar("T")
HUNGRY_READINGS = 2
PID_REUSE_S = 10  # between scans closer than this, a pid that is in both is the same process


def _readable(read: Callable[[], T]) -> T | None:
    """None for a process that has just ended, is a zombie, or is another user's."""
    try:
        return read()
    except (psutil.Error, OSError):
        return None


class LocalProcess:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._process = psutil.Process(pid)
        self.parent_pid = self._process.ppid()
        self._before: dict[str, tuple[float, float]] = {}
        self._states: deque[str | None] = deque(
            [None] * HUNGRY_READINGS, HUNGRY_READINGS
        )  # at each reading of its CPU time

    @cached_property
    def name(self) -> str:
        return _readable(self._process.name) or ""

    @cached_property
    def argv(self) -> list[str]:
        argv = _readable(self._process.cmdline) or []
        return [word for word in argv if word] if any(map(str.strip, argv)) else [f"[{self.name}]"]

    @cached_property
    def environment(self) -> dict[str, str]:
        return _readable(self._process.environ) or {}

    @cached_property
    def user(self) -> str | None:
        return _readable(self._process.username)

    @cached_property
    def started_s(self) -> float:
        return round(self._process.create_time(), 2)

    @cached_property
    def own_pid(self) -> int:
        """What it takes its pid to be: another number, if it is in a container below this one."""
        status = _readable(Path(f"/proc/{self.pid}/status").read_bytes) or b""
        found = re.search(rb"^NSpid:.*\b(\d+)$", status, re.MULTILINE)
        return int(found[1]) if found else self.pid

    @cached_property
    def cgroups(self) -> Cgroups:
        return read_cgroups(self.pid)

    @cached_property
    def cores(self) -> float | None:
        affinity = len(_readable(self._process.cpu_affinity) or ())
        return min((limit for limit in (affinity, self.cgroups.quota_cores) if limit), default=None)

    def _rate(self, name: str, total: float, per: float) -> float | None:
        """How much `total` grew for each unit that `per` did, since the last call."""
        before, self._before[name] = self._before.get(name), (total, per)
        return max(total - before[0], 0) / (per - before[1]) if before and per > before[1] else None

    def cpu_pct(self) -> int | None:
        with self._process.oneshot():  # one file holds both
            times = _readable(self._process.cpu_times)
            self._states.append(_readable(self._process.status))
        share = self._rate("cpu", times.user + times.system, time.monotonic()) if times else None
        return None if share is None else round(100 * share)

    @property
    def blocked(self) -> bool:
        return self._states[-1] == psutil.STATUS_DISK_SLEEP

    @property
    def hungry(self) -> bool:
        """Always ready to run, however little of a core it is given."""
        return all(state == psutil.STATUS_RUNNING for state in self._states)

    def write_mibs(self) -> float | None:
        """To any file: the count of bytes sent to a disk misses some network file systems."""
        io = _readable(self._process.io_counters) if hasattr(self._process, "io_counters") else None
        rate = self._rate("write", io.write_chars / MIB, time.monotonic()) if io else None
        return None if rate is None else round(rate, 1)

    def throttled_pct(self) -> int | None:
        periods = self.cgroups.periods()
        share = self._rate("quota", periods[1], periods[0]) if periods else None
        return None if share is None else min(round(100 * share), 100)

    def rss_bytes(self) -> int | None:
        memory = _readable(self._process.memory_info)
        return None if memory is None else memory.rss >> 20 << 20

    def is_running(self) -> bool:
        return self._process.is_running()

    def has_ended(self) -> bool:
        return _readable(self._process.status) in (None, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)

    def is_python(self) -> bool:
        return (_readable(Path(f"/proc/{self.pid}/exe").readlink) or Path()).name.startswith(("python", "pypy"))

    def forget(self) -> None:
        """What was read of it before it replaced its program, as a shell does with its last command."""
        for fact in ("name", "argv", "environment"):
            vars(self).pop(fact, None)


class ProcessTree:
    def __init__(self) -> None:
        self.by_pid: dict[int, LocalProcess] = {}
        self._children: dict[int, list[LocalProcess]] = {}
        self._pids: set[int] = set()
        self._scanned_at = 0.0

    def scan(self) -> bool:
        """Whether any process began or ended. Only new ones are opened."""
        pids, now = set(psutil.pids()), time.monotonic()
        gone = self._pids - pids
        if now - self._scanned_at > PID_REUSE_S:
            gone |= {pid for pid, process in self.by_pid.items() if not process.is_running()}
        new = pids - (self._pids - gone)
        self._pids, self._scanned_at = pids, now
        if not gone and not new:
            return False
        orphans = {child.pid for pid in gone for child in self._children.get(pid, ())}
        for pid in gone | orphans:
            self.by_pid.pop(pid, None)
        for pid in new | orphans:
            try:
                self.by_pid[pid] = LocalProcess(pid)
            except (psutil.Error, OSError):
                continue
        self._children = defaultdict(list)
        for process in self.by_pid.values():
            self._children[process.parent_pid].append(process)
        return True

    def ancestors(self, process: LocalProcess) -> list[LocalProcess]:
        """The parent first."""
        found: list[LocalProcess] = []
        while (parent := self.by_pid.get(process.parent_pid)) and parent not in found:
            found.append(process := parent)
        return found

    def descendants(self, process: LocalProcess, stop_at: Callable[[int], bool]) -> Iterator[LocalProcess]:
        for child in self._children.get(process.pid, ()):
            if not stop_at(child.pid):
                yield child
                yield from self.descendants(child, stop_at)

    def setting(self, process: LocalProcess, name: str) -> str | None:
        """An environment variable. setproctitle wipes a process's own, and then its ancestors' stand in."""
        for source in (process, *self.ancestors(process)):
            if name in source.environment or "PATH" in source.environment:
                return source.environment.get(name)
        return None
