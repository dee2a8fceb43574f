"""What a process's control groups say: its container, its Slurm job and its CPU quota."""

import re
from pathlib import Path
from typing import NamedTuple

MOUNT = Path("/sys/fs/cgroup")


class Cgroups(NamedTuple):
    container: str | None = None
    slurm_job: str | None = None
    quota_cores: float | None = None


def read_cgroups(pid: int) -> Cgroups:
    return parse_cgroups(_text(Path(f"/proc/{pid}/cgroup")), MOUNT)


def parse_cgroups(text: str, mount: Path) -> Cgroups:
    container = re.search(r"[/-]([0-9a-f]{64})(?:\.scope)?(?:/|$)", text, re.MULTILINE)
    slurm_job = re.search(r"slurm.*/job_(\d+)", text)
    quotas = []
    for controllers, path in re.findall(r"^\d+:([^:\n]*):/(.*)$", text, re.MULTILINE):
        for group in (Path(path), *Path(path).parents):  # a limit anywhere above binds too
            if not controllers:
                quotas.append(_text(mount / group / "cpu.max").split())
            elif "cpu" in controllers.split(","):
                quotas.append([_text(mount / "cpu" / group / f"cpu.cfs_{part}_us") for part in ("quota", "period")])
    cores = [int(quota[0]) / int(quota[1]) for quota in quotas if len(quota) == 2 and all(map(str.isdigit, quota))]
    return Cgroups(container and container[1][:12], slurm_job and slurm_job[1], min(cores, default=None))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
