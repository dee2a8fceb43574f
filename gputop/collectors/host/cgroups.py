"""What a process's control groups say: its container, its Slurm job, its CPU quota and the OOM killer's toll."""

import os
import re
import time
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gputop.collectors.host.procfs import read_whole

MOUNT = Path("/sys/fs/cgroup")
VMSTAT = Path("/proc/vmstat")


class Cgroups(NamedTuple):
    container: str | None = None
    slurm_job: str | None = None
    quota_cores: float | None = None
    quota_folder: Path | None = None

    def periods(self) -> tuple[int, int] | None:
        """How many of the quota's periods have passed, and in how many it ran out."""
        text = _text(self.quota_folder / "cpu.stat") if self.quota_folder else ""
        counts = re.search(r"nr_periods (\d+)\nnr_throttled (\d+)", text)
        return (int(counts[1]), int(counts[2])) if counts else None


def read_cgroups(pid: int) -> Cgroups:
    return _shared_cgroups(read_whole(f"/proc/{pid}/cgroup"), int(time.monotonic()))


@lru_cache(maxsize=32)
def _shared_cgroups(listing: bytes, _second: int) -> Cgroups:
    """Processes that are found together are mostly in the same groups. A later one may meet another quota."""
    return parse_cgroups(os.fsdecode(listing), MOUNT)


def parse_cgroups(text: str, mount: Path) -> Cgroups:
    slurm_job = re.search(r"slurm.*/job_(\d+)", text)
    quotas = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)$", text, re.MULTILINE):
        for group in (Path(path), *Path(path).parents):  # a limit anywhere above binds too
            if not controllers:
                quotas[mount / group] = _text(mount / group / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                folder = mount / "cpu" / group
                quotas[folder] = [_text(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
    cores = [
        (int(q[0]) / int(q[1]), folder) for folder, q in quotas.items() if len(q) == 2 and all(map(str.isdigit, q))
    ]
    return Cgroups(_container(text), slurm_job and slurm_job[1], *min(cores, default=(None, None)))


def _container(text: str) -> str | None:
    """Return the short id of the innermost container. A path has two ids where containers nest, as in kind."""
    ids_by_line = (re.findall(r"[/-]([0-9a-f]{64})(?:\.scope)?(?=/|$)", line) for line in text.splitlines())
    ids: list[str] = max(ids_by_line, key=len, default=[])
    return ids[-1][:12] if ids else None


def oom_counters(text: str, mount: Path) -> list[Path]:
    """The best first. In a Slurm job or a container its own, as the host's would count the neighbours' kills too."""
    jobs = re.findall(r"^0::/(.*slurm.*/(?:job_\d+|s[0-9A-Z]{13}))", text, re.MULTILINE)  # the second from Slurm 26.05
    paths = [mount / job / "memory.events" for job in jobs]
    paths.append(mount / "memory.events")  # the host's root group has none, and a container's has
    for group in re.findall(r"^\d+:memory:/(.+)$", text, re.MULTILINE):
        if not (mount / "memory" / group).exists():  # version 1, with the container's group mounted as the root
            paths.append(mount / "memory/memory.oom_control")
    return [*paths, VMSTAT]


class OomKills:
    def __init__(self) -> None:
        counters = oom_counters(_text(Path("/proc/self/cgroup")), MOUNT)
        self._path = next((path for path in counters if _oom_kills(path) is not None), VMSTAT)
        self._kills = _oom_kills(self._path)

    def any_new(self) -> bool:
        """Since the last call."""
        before, self._kills = self._kills, _oom_kills(self._path)
        return before is not None and self._kills is not None and self._kills > before


def _oom_kills(path: Path) -> int | None:
    found = re.search(r"\noom_kill (\d+)", "\n" + _text(path))
    return int(found[1]) if found else None


def _text(path: Path) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError:
        return ""
