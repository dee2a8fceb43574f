"""The local process tree. A process's fixed facts are read once, and only when something asks for them."""

import contextlib
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Collection, Container, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from gputop.collectors.host.cgroups import Cgroups, read_cgroups
from gputop.collectors.host.procfs import Stat, read_argv, read_environment, read_stat, read_uid, read_whole, user_name
from gputop.units import MIB

LOADER_WORKER_NAME = "pt_data_worker"  # what PyTorch calls a DataLoader's worker process
STATES_KEPT = 2  # a process that was runnable at this many readings in a row wants more CPU
STAT_IS_FRESH_S = 0.5  # what was read more recently than this is from the current scan
PID_REUSE_S = 20  # between scans closer than this, a pid is assumed not to have been reused, unless it is watched
_BYTES_WRITTEN = re.compile(rb"wchar: (\d+)")


class LocalProcess:
    """A process in /proc. A fact is None or empty if the process has just ended, is a zombie, or is another user's."""

    def __init__(self, pid: int, stat: Stat) -> None:
        self.pid, self.stat = pid, stat
        self.name, self.parent_pid, self.started_s = stat.name, stat.parent_pid, stat.started_s
        self._stat_read_at = time.monotonic()
        self._previous_counts: dict[str, tuple[float, float]] = {}  # for `_rate`
        self._recent_states = deque([b""] * STATES_KEPT, STATES_KEPT)  # one for each call of `cpu_pct`

    def refresh(self) -> bool:
        """Read `stat` again. Return False, and keep the old one, if the process has gone or its pid is reused."""
        stat = read_stat(self.pid)
        if stat is None or stat.start_ticks != self.stat.start_ticks:
            return False
        self.stat, self._stat_read_at = stat, time.monotonic()
        return True

    @cached_property
    def argv(self) -> list[str]:
        """The command line, or where there is none, the name in brackets as `ps` shows it."""
        argv = read_argv(self.pid)
        if any(word.strip() for word in argv):
            return argv
        return [f"[{self.name}]", "<defunct>"] if self.stat.has_ended else [f"[{self.name}]"]

    @cached_property
    def environment(self) -> dict[str, str]:
        return read_environment(self.pid)

    @property
    def user(self) -> str | None:
        uid = read_uid(self.pid)
        return None if uid is None else user_name(uid)

    @cached_property
    def namespace_pid(self) -> int:
        """The pid by which the process knows itself. It differs from `pid` if it is in a container below this one."""
        match = re.search(rb"^NSpid:.*\b(\d+)$", read_whole(f"/proc/{self.pid}/status"), re.MULTILINE)
        return int(match[1]) if match else self.pid

    @cached_property
    def cgroups(self) -> Cgroups:
        return read_cgroups(self.pid)

    @cached_property
    def cores(self) -> float | None:
        """How many cores the process may use, given its affinity and its CPU quota."""
        with contextlib.suppress(OSError):
            affinity = len(os.sched_getaffinity(self.pid))
            return min(affinity, self.cgroups.quota_cores or affinity)
        return self.cgroups.quota_cores

    def _rate(self, name: str, numerator: float, denominator: float) -> float | None:
        """Divide the growth of one counter by that of another, since the last call with this name.

        Return None at the first call, or if the denominator has not grown.
        """
        previous = self._previous_counts.get(name)
        self._previous_counts[name] = numerator, denominator
        if previous is None:
            return None
        previous_numerator, previous_denominator = previous
        if denominator <= previous_denominator:
            return None
        return max(numerator - previous_numerator, 0) / (denominator - previous_denominator)

    def cpu_pct(self) -> int | None:
        """Return the CPU use since the last call, where 100 is one core. This also notes the process's state."""
        self._recent_states.append(self.stat.state)
        cores_used = self._rate("cpu", self.stat.cpu_s, self._stat_read_at)
        return None if cores_used is None else round(100 * cores_used)

    @property
    def is_blocked(self) -> bool:
        """Whether the process was in uninterruptible sleep, usually waiting for storage, at the last `cpu_pct`."""
        return self._recent_states[-1] == b"D"

    @property
    def always_runnable(self) -> bool:
        """Whether the process was running or waiting for a core at each recent reading, however little CPU it got."""
        return self._recent_states.count(b"R") == STATES_KEPT

    def write_mibs(self) -> float | None:
        """Return the MiB/s written since the last call, to any file: counting only disks would miss network storage."""
        match = _BYTES_WRITTEN.search(read_whole(f"/proc/{self.pid}/io"))
        rate = self._rate("write", int(match[1]) / MIB, time.monotonic()) if match else None
        return None if rate is None else round(rate, 1)

    def throttled_pct(self) -> int | None:
        """Return the percentage of the CPU quota's periods, since the last call, in which the quota ran out."""
        periods = self.cgroups.read_quota_periods()
        share = self._rate("quota", periods.throttled, periods.total) if periods else None
        return None if share is None else min(round(100 * share), 100)

    def rss_bytes(self) -> int | None:
        """Return the resident memory, rounded down to whole MiB, or None for a zombie."""
        return None if self.stat.has_ended else self.stat.rss_bytes // MIB * MIB

    def has_ended(self) -> bool:
        """Check now whether the process has gone or become a zombie."""
        return not self.refresh() or self.stat.has_ended

    def is_python(self) -> bool:
        """Return whether the process's executable is a Python interpreter. It is False if that cannot be seen."""
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/exe").readlink().name.startswith(("python", "pypy"))
        return False

    def forget_cached_command(self) -> None:
        """Drop the cached name, command line and environment, which are out of date if the process has called exec."""
        if time.monotonic() - self._stat_read_at > STAT_IS_FRESH_S:
            self.refresh()
        self.name = self.stat.name
        for cached_name in ("argv", "environment"):
            vars(self).pop(cached_name, None)


def own_cores() -> float:
    """Return how many cores gputop's own process may use, or 1 if that is unknown."""
    stat = read_stat(os.getpid())
    cores = LocalProcess(os.getpid(), stat).cores if stat else None
    return cores or 1


class ProcessTree:
    """All the processes that are visible here, as of the last scan."""

    def __init__(self) -> None:
        self.by_pid: dict[int, LocalProcess] = {}
        self._children: dict[int, list[LocalProcess]] = {}  # by the parent's pid
        self._proc_entries: list[str] = []
        self._pids: set[int] = set()
        self._scanned_at = 0.0

    def scan(self, watched_pids: Collection[int] = ()) -> bool:
        """Add new processes, drop ended ones, and read the watched ones again.

        Return whether a watched process has started or ended, gained a child, or lost an ancestor.
        """
        entries, now = os.listdir("/proc"), time.monotonic()
        pids = self._pids if entries == self._proc_entries else set(map(int, filter(str.isdigit, entries)))
        any_may_be_reused = now - self._scanned_at > PID_REUSE_S
        to_refresh = self.by_pid.keys() if any_may_be_reused else self.by_pid.keys() & watched_pids
        ended = (self._pids - pids) | {pid for pid in to_refresh if not self.by_pid[pid].refresh()}
        started = pids - (self._pids - ended)  # a reused pid is both ended and started
        self._proc_entries, self._pids, self._scanned_at = entries, pids, now
        if not ended and not started:
            return False
        return not self._update(ended, started).isdisjoint(watched_pids)

    def _update(self, ended: set[int], started: set[int]) -> set[int]:
        """Remove the `ended` pids from the tree, add the `started` ones, and return the pids that this affects.

        Those are the pids themselves, the parents that gained a child, and the descendants of the ended processes.
        """
        orphans = {child.pid for pid in ended for child in self._children.get(pid, ())}
        for pid in ended | orphans:
            self.by_pid.pop(pid, None)
        affected = ended | started
        for pid in started | orphans:  # an orphan is read again to learn its new parent
            if stat := read_stat(pid):
                self.by_pid[pid] = LocalProcess(pid, stat)
                affected |= {pid, stat.parent_pid}
        self._children = defaultdict(list)
        for process in self.by_pid.values():
            self._children[process.parent_pid].append(process)
        for pid in orphans & self.by_pid.keys():
            affected.update(descendant.pid for descendant in self.descendants(self.by_pid[pid]))
        return affected

    def ancestors(self, process: LocalProcess) -> list[LocalProcess]:
        """Return a process's parent, grandparent and so on."""
        ancestors: list[LocalProcess] = []
        parent = self.by_pid.get(process.parent_pid)
        while parent and parent not in ancestors:  # reused pids can make a circle
            ancestors.append(parent)
            parent = self.by_pid.get(parent.parent_pid)
        return ancestors

    def children(self, process: LocalProcess) -> Sequence[LocalProcess]:
        return self._children.get(process.pid, ())

    def descendants(self, process: LocalProcess, stop_at: Container[int] = ()) -> Iterator[LocalProcess]:
        """Yield the processes below one, leaving out those whose pids are in `stop_at` and all below them."""
        for child in self.children(process):
            if child.pid not in stop_at:
                yield child
                yield from self.descendants(child, stop_at)

    def getenv(self, process: LocalProcess, name: str) -> str | None:
        """Return one of a process's environment variables.

        setproctitle wipes the environment in /proc. One without PATH is taken as wiped, and the parent's is used.
        """
        for source in (process, *self.ancestors(process)):
            if name in source.environment or "PATH" in source.environment:
                return source.environment.get(name)
        return None
