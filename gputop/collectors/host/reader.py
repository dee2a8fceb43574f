"""The host's CPU, memory and I/O."""

import os
import socket
import time

import psutil

from gputop.privacy.redact import printable
from gputop.samples import Host, HostLoad
from gputop.units import MIB


class HostReader:
    def __init__(self) -> None:
        self._host = Host(
            name=printable(socket.gethostname()),
            cpus=psutil.cpu_count(),
            memory_total_bytes=psutil.virtual_memory().total,
            slurm_job=printable(os.environ.get("SLURM_JOB_ID", "")) or None,
        )
        self._before: tuple[float, dict[str, float]] | None = None

    def describe(self, time_s: float, driver: str | None, cuda: str | None) -> Host:
        """The same object, until summer time begins or ends, or the driver is reloaded."""
        host, offset_s = self._host, time.localtime(time_s).tm_gmtoff
        if (offset_s, driver, cuda) != (host.utc_offset_s, host.driver, host.cuda):
            self._host = host._replace(utc_offset_s=offset_s, driver=driver, cuda=cuda)
        return self._host

    def read_load(self) -> HostLoad:
        now, totals = time.monotonic(), _totals()
        before, self._before = self._before, (now, totals)
        memory = psutil.virtual_memory()
        used_bytes = (memory.total - memory.available) // (16 * MIB) * 16 * MIB
        if before is None:
            return HostLoad(memory_used_bytes=used_bytes)
        grown = {key: total - before[1][key] for key, total in totals.items() if total >= before[1].get(key, total + 1)}
        cpu_s = grown.pop("cpu_s", 0)
        rates = {
            key: round(amount / MIB / (now - before[0]), 1) if key.endswith("_mibs") else round(100 * amount / cpu_s)
            for key, amount in grown.items()
            if cpu_s
        }
        return HostLoad(**rates)._replace(memory_used_bytes=used_bytes)  # type: ignore[arg-type]


def _totals() -> dict[str, float]:
    """Running totals, under the names of the rates that they give."""
    cpu = psutil.cpu_times()
    cpu_s = sum(cpu) - cpu.guest - cpu.guest_nice  # guest time is counted in user time already
    totals = {"cpu_s": cpu_s, "cpu_pct": cpu_s - cpu.idle - cpu.iowait, "iowait_pct": cpu.iowait}
    try:
        if disk := psutil.disk_io_counters(nowrap=False):
            totals |= {"disk_read_mibs": disk.read_bytes, "disk_write_mibs": disk.write_bytes}
        links = [link for name, link in psutil.net_io_counters(pernic=True, nowrap=False).items() if name != "lo"]
    except (OSError, NotImplementedError):  # sandboxes such as gVisor leave these files out
        return totals
    return totals | {"net_rx_mibs": sum(n.bytes_recv for n in links), "net_tx_mibs": sum(n.bytes_sent for n in links)}
