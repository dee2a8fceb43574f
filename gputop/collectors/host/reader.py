"""Read the host's CPU, memory, disk and network load."""

import os
import socket
import time

import psutil

from gputop.privacy.redact import printable
from gputop.samples import Host, HostLoad
from gputop.units import MIB

MEMORY_STEP_BYTES = 16 * MIB  # memory in use is rounded down to this, so that it changes in fewer samples
# Providers that rent out GeForce cards, each with a variable that it sets in its containers.
PROVIDER_VARIABLES = {
    "RunPod": "RUNPOD_POD_ID",
    "Vast.ai": "VAST_CONTAINERLABEL",
    "SaladCloud": "SALAD_MACHINE_ID",
    "AutoDL": "AutoDLContainerUUID",
}
# A shell over SSH may lack the container's variables, but these files are there too.
PROVIDER_FILES = {"RunPod": "/etc/rp_environment", "Vast.ai": "~/.vast_containerlabel"}


def _provider() -> str | None:
    """Return the provider from which this host is rented, if the host shows it."""
    by_variable = (name for name, variable in PROVIDER_VARIABLES.items() if os.environ.get(variable))
    by_file = (name for name, path in PROVIDER_FILES.items() if os.path.exists(os.path.expanduser(path)))
    return next(by_variable, None) or next(by_file, None)


class HostReader:
    """Reads the host's fixed facts once, and its load on request."""

    def __init__(self) -> None:
        self._host = Host(
            name=printable(socket.gethostname()),
            cpus=psutil.cpu_count(),
            memory_total_bytes=psutil.virtual_memory().total,
            slurm_job=printable(os.environ.get("SLURM_JOB_ID", "")) or None,
            rented_from=_provider(),
        )
        self._totals: dict[str, float] = {}  # as last read
        self._totals_read_at = 0.0

    def describe(self, time_s: float, driver: str | None, cuda: str | None) -> Host:
        """Return the Host record for a sample. It is the same object until the UTC offset or the driver changes."""
        host, offset_s = self._host, time.localtime(time_s).tm_gmtoff
        if (offset_s, driver, cuda) != (host.utc_offset_s, host.driver, host.cuda):
            self._host = host._replace(utc_offset_s=offset_s, driver=driver, cuda=cuda)
        return self._host

    def read_load(self) -> HostLoad:
        """Return the memory in use, and the CPU, disk and network load since the last call, if there was one."""
        now, totals = time.monotonic(), _read_totals()
        previous, span_s = self._totals, now - self._totals_read_at
        self._totals, self._totals_read_at = totals, now
        # A total that fell was reset, and its rate is unknown.
        increases = {name: totals[name] - previous[name] for name in totals.keys() & previous.keys()}
        increases = {name: increase for name, increase in increases.items() if increase >= 0}
        rates: dict[str, float] = {}
        # Each total has the name of the field that it gives: bytes become MiB/s, and CPU seconds a share of all cores.
        if all_cores_s := increases.pop("cpu_s", 0):
            for name, increase in increases.items():
                is_bytes = name.endswith("_mibs")
                rates[name] = round(increase / MIB / span_s, 1) if is_bytes else round(100 * increase / all_cores_s)
        memory = psutil.virtual_memory()
        used_bytes = (memory.total - memory.available) // MEMORY_STEP_BYTES * MEMORY_STEP_BYTES
        return HostLoad(memory_used_bytes=used_bytes, **rates)


def _read_totals() -> dict[str, float]:
    """Return running totals of CPU seconds and of bytes, each under the name of the HostLoad field that it gives.

    "cpu_s" is the time of all cores, busy or not, by which the other CPU totals are divided.
    """
    cpu = psutil.cpu_times()
    cpu_s = sum(cpu) - cpu.guest - cpu.guest_nice  # guest time is counted in user time already
    totals = {"cpu_s": cpu_s, "cpu_pct": cpu_s - cpu.idle - cpu.iowait, "iowait_pct": cpu.iowait}
    try:
        if disk := psutil.disk_io_counters(nowrap=False):
            totals |= {"disk_read_mibs": disk.read_bytes, "disk_write_mibs": disk.write_bytes}
        links = [link for name, link in psutil.net_io_counters(pernic=True, nowrap=False).items() if name != "lo"]
    except (OSError, NotImplementedError):  # sandboxes such as gVisor leave these files out
        return totals
    totals["net_rx_mibs"] = sum(link.bytes_recv for link in links)
    totals["net_tx_mibs"] = sum(link.bytes_sent for link in links)
    return totals
