"""A sample as nvidia-smi's `--query-gpu` and `--query-compute-apps` print it."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.privacy.redact import words_of
from gputop.samples import SMI_SLOWDOWNS, Gpu, Health, Placement, Process, Reading, Sample
from gputop.units import MIB
from gputop.yamlfile import suggestion

ABSENT = {"ok": "[N/A]", "stale": "[Unknown Error]", "lost": "[GPU is lost]"}


class Subject(NamedTuple):
    sample: Sample
    gpu: Gpu
    placed: Placement | None = None
    process: Process | None = None

    @property
    def now(self) -> Reading:
        return self.gpu.reading or Reading()

    @property
    def health(self) -> Health:
        return self.gpu.health if self.gpu.reading else Health()

    @property
    def reserved_bytes(self) -> int | None:
        total, used, free = self.gpu.device.memory_total_bytes, self.now.memory_used_bytes, self.now.memory_free_bytes
        return None if total is None or used is None or free is None else total - used - free


class Field(NamedTuple):
    read: Callable[[Subject], Any]
    write: Callable[[Any], str] = str  # a value that is known
    unit: str = ""


def _whole(read: Callable[[Subject], Any], unit: str = "") -> Field:
    return Field(read, "{:.0f}".format, unit)


def _mib(read: Callable[[Subject], Any]) -> Field:
    return Field(read, lambda size_bytes: f"{size_bytes / MIB:.0f}", "MiB")


def _watts(read: Callable[[Subject], Any]) -> Field:
    return Field(read, "{:.2f}".format, "W")


def _slowdown(bit: int) -> Field:
    return Field(lambda of: of.now.throttle_mask, lambda mask: "Active" if mask & bit else "Not Active")


def _timestamp(time_s: float) -> str:
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    return f"{time.strftime('%Y/%m/%d %H:%M:%S', time.localtime(seconds))}.{milliseconds:03}"


_TIMESTAMP = Field(lambda of: of.sample.time_s, _timestamp)
_NAME, _UUID = Field(lambda of: of.gpu.device.name), Field(lambda of: of.gpu.device.uuid)
_BUS_ID = Field(lambda of: of.gpu.device.bus_id)
_SM_CLOCK = _whole(lambda of: of.now.sm_clock_mhz, "MHz")
_MAX_SM_CLOCK = _whole(lambda of: of.gpu.device.max_sm_clock_mhz, "MHz")
_POWER_LIMIT = _watts(lambda of: of.health.power_limit_w)
_REASONS = {"active": Field(lambda of: of.now.throttle_mask, "0x{:016X}".format)} | {
    name: _slowdown(bit) for name, bit in SMI_SLOWDOWNS.items()
}
# By its spellings. The first is its heading.
GPU_FIELDS = {
    "timestamp": _TIMESTAMP,
    "driver_version": Field(lambda of: of.sample.host.driver),
    "count": Field(lambda of: len(of.sample.gpus)),
    "index": Field(lambda of: of.gpu.device.index),
    "name gpu_name": _NAME,
    "uuid gpu_uuid": _UUID,
    "pci.bus_id gpu_bus_id": _BUS_ID,
    "pci.device_id": Field(lambda of: of.gpu.device.pci_device_id, lambda device: f"0x{device.upper()}10DE"),
    "compute_cap": Field(lambda of: of.gpu.device.compute_capability),
    "utilization.gpu": _whole(lambda of: of.now.util_pct, "%"),
    "utilization.memory": _whole(lambda of: of.now.memory_bus_pct, "%"),
    "utilization.encoder": _whole(lambda of: of.health.encoder_pct, "%"),
    "utilization.decoder": _whole(lambda of: of.health.decoder_pct, "%"),
    "memory.total": _mib(lambda of: of.gpu.device.memory_total_bytes),
    "memory.reserved": _mib(lambda of: of.reserved_bytes),
    "memory.used": _mib(lambda of: of.now.memory_used_bytes),
    "memory.free": _mib(lambda of: of.now.memory_free_bytes),
    "power.draw": _watts(lambda of: of.now.power_w),
    "power.limit": _POWER_LIMIT,
    "enforced.power.limit": _POWER_LIMIT,
    "power.default_limit": _watts(lambda of: of.gpu.device.default_power_limit_w),
    "temperature.gpu": _whole(lambda of: of.now.temperature_c),
    "temperature.memory": _whole(lambda of: of.health.memory_temperature_c),
    "fan.speed": _whole(lambda of: of.health.fan_pct, "%"),
    "pstate": Field(lambda of: of.health.pstate, "P{}".format),
    "clocks.current.sm clocks.sm": _SM_CLOCK,
    "clocks.current.graphics clocks.gr": _SM_CLOCK,
    "clocks.current.memory clocks.mem": _whole(lambda of: of.health.memory_clock_mhz, "MHz"),
    "clocks.max.sm": _MAX_SM_CLOCK,
    "clocks.max.graphics clocks.max.gr": _MAX_SM_CLOCK,
    "clocks.max.memory clocks.max.mem": _whole(lambda of: of.gpu.device.max_memory_clock_mhz, "MHz"),
    **{f"clocks_{word}_reasons.{name}": field for word in ("event", "throttle") for name, field in _REASONS.items()},
    "pcie.link.gen.current": Field(lambda of: of.health.pcie_gen),
    "pcie.link.gen.gpucurrent": Field(lambda of: of.health.pcie_gen),
    "pcie.link.gen.max": Field(lambda of: of.gpu.device.max_pcie_gen),
    "pcie.link.width.current": Field(lambda of: of.health.pcie_width),
    "pcie.link.width.max": Field(lambda of: of.gpu.device.max_pcie_width),
    "ecc.errors.corrected.volatile.total": Field(lambda of: of.health.ecc_corrected),
    "ecc.errors.uncorrected.volatile.total": Field(lambda of: of.health.ecc_uncorrected),
    "mig.mode.current": Field(lambda of: of.health.mig_mode, lambda on: "Enabled" if on else "Disabled"),
}
APP_FIELDS = {
    "timestamp": _TIMESTAMP,
    "gpu_name": _NAME,
    "gpu_bus_id": _BUS_ID,
    "gpu_uuid": _UUID,
    "pid": Field(lambda of: of.placed and of.placed.pid),
    "process_name name": Field(lambda of: of.process and of.process.command, lambda command: words_of(command)[0]),
    "used_gpu_memory used_memory": _mib(lambda of: of.placed and of.placed.memory_bytes),
}


class Query:
    def __init__(self, names: Sequence[str], of_apps: bool, with_units: bool) -> None:
        known = {
            name: (spellings.split()[0], field)
            for spellings, field in (APP_FIELDS if of_apps else GPU_FIELDS).items()
            for name in spellings.split()
        }
        for name in names:
            if name not in known:
                headings = dict.fromkeys(re.sub("(?<=_reasons.).*", "*", heading) for heading, _ in known.values())
                hint = suggestion(name, known) or f" It has: {', '.join(headings)}"
                raise GputopError("unknown-field", f"gputop has no field {name!r} to query.{hint}")
        self._fields, self._of_apps, self._with_units = [known[name] for name in names], of_apps, with_units

    @property
    def header(self) -> str:
        return ", ".join(f"{heading} [{field.unit}]" if field.unit else heading for heading, field in self._fields)

    def rows(self, sample: Sample, gpus: Sequence[Gpu]) -> Iterator[str]:
        for subject in _apps(sample, gpus) if self._of_apps else (Subject(sample, gpu) for gpu in gpus):
            yield ", ".join(self._cell(field, subject) for _, field in self._fields)

    def _cell(self, field: Field, subject: Subject) -> str:
        if (value := field.read(subject)) is None:
            needs_reset = subject.gpu.status == "lost" and subject.gpu.health.recovery_action
            return "[GPU requires reset]" if needs_reset else ABSENT[subject.gpu.status]
        text = field.write(value).replace(",", "?")  # as nvidia-smi does: its cells are never quoted
        return f"{text} {field.unit}" if field.unit and self._with_units else text


def _apps(sample: Sample, gpus: Sequence[Gpu]) -> Iterator[Subject]:
    """Only what the driver lists: scripts kill these pids, so an inferred one will not do."""
    processes = {process.pid: process for process in sample.processes}
    for gpu in gpus:
        for placed in sample.placements:
            if placed.gpu == gpu.device.index and placed.kind != "graphics" and placed.attribution == "driver":
                yield Subject(sample, gpu, placed, processes.get(placed.pid))
