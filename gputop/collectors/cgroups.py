"""What a process's control groups say: its container, its Slurm job and its CPU quota."""

import re
from pathlib import Path
from typing import NamedTuple

MOUNT = Path("/sys/fs/cgroup")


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
    return parse_cgroups(_text(Path(f"/proc/{pid}/cgroup")), MOUNT)


def parse_cgroups(text: str, mount: Path) -> Cgroups:
    container = re.search(r"[/-]([0-9a-f]{64})(?:\.scope)?(?:/|$)", text, re.MULTILINE)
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
    return Cgroups(container and container[1][:12], slurm_job and slurm_job[1], *min(cores, default=(None, None)))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
