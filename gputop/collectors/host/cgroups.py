"""Read control groups: a process's container, Slurm job and CPU quota, and the count of out-of-memory kills."""

import os
import re
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gputop.collectors.host.procfs import read_whole

MOUNT = Path("/sys/fs/cgroup")
VMSTAT = Path("/proc/vmstat")
SHORT_ID_CHARS = 12  # of a container's id, as Docker shows it


class QuotaPeriods(NamedTuple):
    """Running counts of the scheduler's periods under a CPU quota."""

    total: int
    throttled: int  # those in which the quota ran out


class Cgroups(NamedTuple):
    """What a process's control groups say about it."""

    container: str | None = None
    slurm_job: str | None = None
    quota_cores: float | None = None  # the tightest CPU quota that applies
    quota_folder: Path | None = None  # the group that sets that quota

    def read_quota_periods(self) -> QuotaPeriods | None:
        """Return the current counts of the CPU quota's periods, or None if there is no quota."""
        text = _read_text(self.quota_folder / "cpu.stat") if self.quota_folder else ""
        match = re.search(r"nr_periods (\d+)\nnr_throttled (\d+)", text)
        return QuotaPeriods(int(match[1]), int(match[2])) if match else None


def read_cgroups(pid: int) -> Cgroups:
    """Return a process's container, Slurm job and CPU quota."""
    return _parse_cached(read_whole(f"/proc/{pid}/cgroup"), int(time.monotonic()))


@lru_cache(maxsize=32)
def _parse_cached(listing: bytes, _second: int) -> Cgroups:
    """Parse /proc/PID/cgroup once for all the processes in the same groups.

    `_second` is only part of the cache's key. It makes an entry expire, since a group's quota can change.
    """
    return parse_cgroups(os.fsdecode(listing), MOUNT)


def parse_cgroups(listing: str, mount: Path) -> Cgroups:
    """Parse the text of /proc/PID/cgroup, and read the groups' CPU quotas from the file system at `mount`."""
    slurm_match = re.search(r"slurm.*/job_(\d+)", listing)
    quota_cores, quota_folder = min(_cpu_quotas(listing, mount), default=(None, None))
    return Cgroups(_container(listing), slurm_match[1] if slurm_match else None, quota_cores, quota_folder)


def _cpu_quotas(cgroup_file_text: str, mount: Path) -> list[tuple[float, Path]]:
    """Return each CPU quota, in cores, that is set on a listed group or on one above it, with that group's folder."""
    quotas = []
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)$", cgroup_file_text, re.MULTILINE):
        for group in (Path(path), *Path(path).parents):
            if not controllers:  # cgroup version 2
                folder = mount / group
                quota_us, _, period_us = _read_text(folder / "cpu.max").partition(" ")
            elif "cpu" in controllers.split(","):
                folder = mount / "cpu" / group
                quota_us, period_us = _read_text(folder / "cpu.cfs_quota_us"), _read_text(folder / "cpu.cfs_period_us")
            else:
                continue
            if quota_us.isdigit() and period_us.isdigit():  # no limit is written as "max" or "-1"
                quotas.append((int(quota_us) / int(period_us), folder))
    return quotas


def _container(cgroup_file_text: str) -> str | None:
    """Return the short id of the innermost container. Nested containers put several ids in a cgroup's path."""
    ids_by_line = (re.findall(r"[/-]([0-9a-f]{64})(?:\.scope)?(?=/|$)", line) for line in cgroup_file_text.splitlines())
    ids: list[str] = max(ids_by_line, key=len, default=[])
    return ids[-1][:SHORT_ID_CHARS] if ids else None


def oom_counters(cgroup_file_text: str, mount: Path) -> list[Path]:
    """Return the files that may count out-of-memory kills for the groups in /proc/PID/cgroup, the best first.

    A Slurm job's or a container's own counter is preferred, because the host's also counts the neighbours' kills.
    """
    # A job's group is job_ID, or from Slurm 26.05 on an "s" and 13 characters.
    job_groups = re.findall(r"^0::/(.*slurm.*/(?:job_\d+|s[0-9A-Z]{13}))", cgroup_file_text, re.MULTILINE)
    paths = [mount / group / "memory.events" for group in job_groups]
    paths.append(mount / "memory.events")  # a container's root group has this file, and the host's does not
    for group in re.findall(r"^\d+:memory:/(.+)$", cgroup_file_text, re.MULTILINE):
        if not (mount / "memory" / group).exists():  # version 1, with the container's group mounted as the root
            paths.append(mount / "memory/memory.oom_control")
    return [*paths, VMSTAT]


class OomKills:
    """Watches the kernel's count of processes that it killed for lack of memory."""

    def __init__(self) -> None:
        counters = oom_counters(_read_text(Path("/proc/self/cgroup")), MOUNT)
        self._path = next((path for path in counters if _read_oom_kills(path) is not None), VMSTAT)
        self._kills = _read_oom_kills(self._path)

    def any_new(self) -> bool:
        """Return whether the count has risen since the last call."""
        previous, self._kills = self._kills, _read_oom_kills(self._path)
        return previous is not None and self._kills is not None and self._kills > previous


def _read_oom_kills(path: Path) -> int | None:
    """Return the number on a file's `oom_kill` line, or None if it has none."""
    match = re.search(r"\noom_kill (\d+)", "\n" + _read_text(path))
    return int(match[1]) if match else None


def _read_text(path: Path) -> str:
    """Return a file's text without surrounding whitespace, or "" if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
