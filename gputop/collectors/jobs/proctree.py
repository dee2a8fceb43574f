"""The local process tree. A process's fixed facts are read once, and only when something asks for them."""

import contextlib
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from pathlib import Path

from gputop.collectors.host.cgroups import Cgroups, read_cgroups
from gputop.collectors.host.procfs import Stat, read_argv, read_environment, read_stat, read_uid, read_whole, user_name
from gputop.units import MIB

HUNGRY_READINGS = 2
FRESH_S = 0.5  # what was read this lately is of the same scan
PID_REUSE_S = 20  # between scans closer than this, a pid that is in both and is not watched is the same process
_WRITTEN = re.compile(rb"wchar: (\d+)")


class LocalProcess:
    """A fact is None or empty for a process that has just ended, is a zombie, or is another user's."""

    def __init__(self, pid: int, stat: Stat) -> None:
        self.pid, self.stat, self.read_at_s = pid, stat, time.monotonic()
        self.name, self.parent_pid, self.started_s = stat.name, stat.parent_pid, stat.started_s
        self._before: dict[str, tuple[float, float]] = {}
        self._states = deque([b""] * HUNGRY_READINGS, HUNGRY_READINGS)  # at each reading of its CPU time

    def refresh(self) -> bool:
        """Whether its pid is still its own."""
        stat = read_stat(self.pid)
        if stat is None or stat.start_ticks != self.stat.start_ticks:
            return False
        self.stat, self.read_at_s = stat, time.monotonic()
        return True

    @cached_property
    def argv(self) -> list[str]:
        argv = read_argv(self.pid)
        return argv if any(map(str.strip, argv)) else [f"[{self.name}]", *["<defunct>"] * self.stat.has_ended]

    @cached_property
    def environment(self) -> dict[str, str]:
        return read_environment(self.pid)

    @property
    def user(self) -> str | None:
        uid = read_uid(self.pid)
        return None if uid is None else user_name(uid)

    @cached_property
    def own_pid(self) -> int:
        """What it takes its pid to be: another number, if it is in a container below this one."""
        found = re.search(rb"^NSpid:.*\b(\d+)$", read_whole(f"/proc/{self.pid}/status"), re.MULTILINE)
        return int(found[1]) if found else self.pid

    @cached_property
    def cgroups(self) -> Cgroups:
        return read_cgroups(self.pid)

    @cached_property
    def cores(self) -> float | None:
        with contextlib.suppress(OSError):
            affinity = len(os.sched_getaffinity(self.pid))
            return min(affinity, self.cgroups.quota_cores or affinity)
        return self.cgroups.quota_cores

    def _rate(self, name: str, total: float, per: float) -> float | None:
        """How much `total` grew for each unit that `per` did, since the last call."""
        before, self._before[name] = self._before.get(name), (total, per)
        return max(total - before[0], 0) / (per - before[1]) if before and per > before[1] else None

    def cpu_pct(self) -> int | None:
        """Between the last two scans that watched it."""
        self._states.append(self.stat.state)
        share = self._rate("cpu", self.stat.cpu_s, self.read_at_s)
        return None if share is None else round(100 * share)

    @property
    def blocked(self) -> bool:
        return self._states[-1] == b"D"

    @property
    def hungry(self) -> bool:
        """Always ready to run, however little of a core it is given."""
        return self._states.count(b"R") == HUNGRY_READINGS

    def write_mibs(self) -> float | None:
        """To any file: the count of bytes sent to a disk misses some network file systems."""
        written = _WRITTEN.search(read_whole(f"/proc/{self.pid}/io"))
        rate = self._rate("write", int(written[1]) / MIB, time.monotonic()) if written else None
        return None if rate is None else round(rate, 1)

    def throttled_pct(self) -> int | None:
        periods = self.cgroups.read_quota_periods()
        share = self._rate("quota", periods[1], periods[0]) if periods else None
        return None if share is None else min(round(100 * share), 100)

    def rss_bytes(self) -> int | None:
        return None if self.stat.has_ended else self.stat.rss_bytes >> 20 << 20

    def has_ended(self) -> bool:
        return not self.refresh() or self.stat.has_ended

    def is_python(self) -> bool:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/exe").readlink().name.startswith(("python", "pypy"))
        return False

    def forget(self) -> None:
        """What was read of it before it replaced its program, as a shell does with its last command."""
        if time.monotonic() - self.read_at_s > FRESH_S:
            self.refresh()
        self.name = self.stat.name
        for fact in ("argv", "environment"):
            vars(self).pop(fact, None)


def own_cores() -> float:
    stat = read_stat(os.getpid())
    return (stat and LocalProcess(os.getpid(), stat).cores) or 1


class ProcessTree:
    def __init__(self) -> None:
        self.by_pid: dict[int, LocalProcess] = {}
        self._children: dict[int, list[LocalProcess]] = {}
        self._names: list[str] = []
        self._pids: set[int] = set()
        self._scanned_at = 0.0

    def scan(self, watched: Collection[int] = ()) -> bool:
        """New processes are opened, and the `watched` are read again. Whether their families may have changed."""
        names, now = os.listdir("/proc"), time.monotonic()
        pids = self._pids if names == self._names else set(map(int, filter(str.isdigit, names)))
        checked = self.by_pid.keys() if now - self._scanned_at > PID_REUSE_S else self.by_pid.keys() & watched
        gone = (self._pids - pids) | {pid for pid in checked if not self.by_pid[pid].refresh()}
        new = pids - (self._pids - gone)
        self._names, self._pids, self._scanned_at = names, pids, now
        if not gone and not new:
            return False
        orphans = {child.pid for pid in gone for child in self._children.get(pid, ())}
        for pid in gone | orphans:
            self.by_pid.pop(pid, None)
        for pid in new | orphans:
            if stat := read_stat(pid):
                self.by_pid[pid] = LocalProcess(pid, stat)
        self._children = defaultdict(list)
        for process in self.by_pid.values():
            self._children[process.parent_pid].append(process)
        parents = {self.by_pid[pid].parent_pid for pid in (new | orphans) & self.by_pid.keys()}
        adopted = [self.by_pid[pid] for pid in orphans & self.by_pid.keys()]
        moved = {each.pid for orphan in adopted for each in (orphan, *self.descendants(orphan, lambda _: False))}
        return not (gone | new | parents | moved).isdisjoint(watched)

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
