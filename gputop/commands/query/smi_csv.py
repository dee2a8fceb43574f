"""A sample as nvidia-smi's `--query-gpu` and `--query-compute-apps` print it."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gputop.errors import GputopError
from gputop.privacy.redact import words_of
from gputop.samples import SMI_SLOWDOWNS, Gpu, Health, Placement, Process, Reading, Sample
from gputop.units import MIB
from gputop.yamlfile import did_you_mean

# What nvidia-smi prints for a missing value, by the status of the GPU.
MISSING_VALUE_TEXTS = {"ok": "[N/A]", "stale": "[Unknown Error]", "lost": "[GPU is lost]"}


class Row(NamedTuple):
    """What one line of the output is about: a GPU, or one process on a GPU."""

    sample: Sample
    gpu: Gpu
    placement: Placement | None = None
    process: Process | None = None

    @property
    def now(self) -> Reading:
        """The GPU's reading, with every field None if it did not answer."""
        return self.gpu.reading or Reading()

    @property
    def health(self) -> Health:
        """The GPU's health, with every field None if it did not answer."""
        return self.gpu.health if self.gpu.reading else Health()

    @property
    def reserved_bytes(self) -> int | None:
        """The memory that the driver keeps for itself: whatever is neither used nor free."""
        total, used, free = self.gpu.device.memory_total_bytes, self.now.memory_used_bytes, self.now.memory_free_bytes
        return None if total is None or used is None or free is None else total - used - free


class Field(NamedTuple):
    """One column that can be queried: how its value is read from a row, how it is written, and its unit."""

    read: Callable[[Row], Any]
    write: Callable[[Any], str] = str  # is given only a value that is not None
    unit: str = ""


def _whole(read: Callable[[Row], Any], unit: str = "") -> Field:
    """Return a field whose value is written as a whole number."""
    return Field(read, "{:.0f}".format, unit)


def _mib(read: Callable[[Row], Any]) -> Field:
    """Return a field whose value is read in bytes and written in MiB."""
    return Field(read, lambda size_bytes: f"{size_bytes / MIB:.0f}", "MiB")


def _watts(read: Callable[[Row], Any]) -> Field:
    """Return a field whose value is written in watts, with two decimals."""
    return Field(read, "{:.2f}".format, "W")


def _slowdown(bit: int) -> Field:
    """Return a field that says whether one bit of the throttle mask is set."""
    return Field(lambda row: row.now.throttle_mask, lambda mask: "Active" if mask & bit else "Not Active")


def _timestamp(time_s: float) -> str:
    """Write a Unix time in local time, as nvidia-smi does: "2026/01/31 14:05:09.123"."""
    seconds, milliseconds = divmod(round(time_s * 1000), 1000)
    return f"{time.strftime('%Y/%m/%d %H:%M:%S', time.localtime(seconds))}.{milliseconds:03}"


_TIMESTAMP = Field(lambda row: row.sample.time_s, _timestamp)
_NAME, _UUID = Field(lambda row: row.gpu.device.name), Field(lambda row: row.gpu.device.uuid)
_BUS_ID = Field(lambda row: row.gpu.device.bus_id)
_SM_CLOCK = _whole(lambda row: row.now.sm_clock_mhz, "MHz")
_MAX_SM_CLOCK = _whole(lambda row: row.gpu.device.max_sm_clock_mhz, "MHz")
_POWER_LIMIT = _watts(lambda row: row.health.power_limit_w)
_REASONS = {"active": Field(lambda row: row.now.throttle_mask, "0x{:016X}".format)} | {
    name: _slowdown(bit) for name, bit in SMI_SLOWDOWNS.items()
}
# Each key lists the names that select a field, separated by spaces. The first of them is its heading.
GPU_FIELDS = {
    "timestamp": _TIMESTAMP,
    "driver_version": Field(lambda row: row.sample.host.driver),
    "count": Field(lambda row: len(row.sample.gpus)),
    "index": Field(lambda row: row.gpu.device.index),
    "name gpu_name": _NAME,
    "uuid gpu_uuid": _UUID,
    "pci.bus_id gpu_bus_id": _BUS_ID,
    "pci.device_id": Field(lambda row: row.gpu.device.pci_device_id, lambda device: f"0x{device.upper()}10DE"),
    "compute_cap": Field(lambda row: row.gpu.device.compute_capability),
    "utilization.gpu": _whole(lambda row: row.now.util_pct, "%"),
    "utilization.memory": _whole(lambda row: row.now.memory_bus_pct, "%"),
    "utilization.encoder": _whole(lambda row: row.health.encoder_pct, "%"),
    "utilization.decoder": _whole(lambda row: row.health.decoder_pct, "%"),
    "memory.total": _mib(lambda row: row.gpu.device.memory_total_bytes),
    "memory.reserved": _mib(lambda row: row.reserved_bytes),
    "memory.used": _mib(lambda row: row.now.memory_used_bytes),
    "memory.free": _mib(lambda row: row.now.memory_free_bytes),
    "power.draw": _watts(lambda row: row.now.power_w),
    "power.limit": _POWER_LIMIT,
    "enforced.power.limit": _POWER_LIMIT,
    "power.default_limit": _watts(lambda row: row.gpu.device.default_power_limit_w),
    "temperature.gpu": _whole(lambda row: row.now.temperature_c),
    "temperature.memory": _whole(lambda row: row.health.memory_temperature_c),
    "fan.speed": _whole(lambda row: row.health.fan_pct, "%"),
    "pstate": Field(lambda row: row.health.pstate, "P{}".format),
    "clocks.current.sm clocks.sm": _SM_CLOCK,
    "clocks.current.graphics clocks.gr": _SM_CLOCK,
    "clocks.current.memory clocks.mem": _whole(lambda row: row.health.memory_clock_mhz, "MHz"),
    "clocks.max.sm": _MAX_SM_CLOCK,
    "clocks.max.graphics clocks.max.gr": _MAX_SM_CLOCK,
    "clocks.max.memory clocks.max.mem": _whole(lambda row: row.gpu.device.max_memory_clock_mhz, "MHz"),
    **{f"clocks_{word}_reasons.{name}": field for word in ("event", "throttle") for name, field in _REASONS.items()},
    "pcie.link.gen.current": Field(lambda row: row.health.pcie_gen),
    "pcie.link.gen.gpucurrent": Field(lambda row: row.health.pcie_gen),
    "pcie.link.gen.max": Field(lambda row: row.gpu.device.max_pcie_gen),
    "pcie.link.width.current": Field(lambda row: row.health.pcie_width),
    "pcie.link.width.max": Field(lambda row: row.gpu.device.max_pcie_width),
    "ecc.errors.corrected.volatile.total": Field(lambda row: row.health.ecc_corrected),
    "ecc.errors.uncorrected.volatile.total": Field(lambda row: row.health.ecc_uncorrected),
    "mig.mode.current": Field(lambda row: row.health.mig_mode, lambda on: "Enabled" if on else "Disabled"),
}
APP_FIELDS = {
    "timestamp": _TIMESTAMP,
    "gpu_name": _NAME,
    "gpu_bus_id": _BUS_ID,
    "gpu_uuid": _UUID,
    "pid": Field(lambda row: row.placement.pid if row.placement else None),
    "process_name name": Field(
        lambda row: row.process.command if row.process else None, lambda command: words_of(command)[0]
    ),
    "used_gpu_memory used_memory": _mib(lambda row: row.placement.memory_bytes if row.placement else None),
}


def _headings_and_fields(fields: dict[str, Field]) -> dict[str, tuple[str, Field]]:
    """Return each field with its heading, under every name that selects it."""
    by_name: dict[str, tuple[str, Field]] = {}
    for spellings, field in fields.items():
        names = spellings.split()
        by_name |= dict.fromkeys(names, (names[0], field))
    return by_name


def _unknown_field(name: str, known: dict[str, tuple[str, Field]]) -> GputopError:
    """Return the error for a name that is no field. It suggests a similar name, or else lists all the fields."""
    # The many clocks_event_reasons.NAME fields are listed once, as clocks_event_reasons.*
    headings = dict.fromkeys(re.sub("(?<=_reasons.).*", "*", heading) for heading, _ in known.values())
    hint = did_you_mean(name, known) or f" It has: {', '.join(headings)}"
    return GputopError("unknown-field", f"gputop has no field {name!r} to query.{hint}")


class Query:
    """The fields that were asked for, and how they are written."""

    def __init__(self, names: Sequence[str], of_apps: bool, with_units: bool) -> None:
        """Look the field names up: among those of processes if `of_apps`, and otherwise among those of GPUs."""
        known = _headings_and_fields(APP_FIELDS if of_apps else GPU_FIELDS)
        for name in names:
            if name not in known:
                raise _unknown_field(name, known)
        self._fields = [known[name] for name in names]
        self._of_apps, self._with_units = of_apps, with_units

    @property
    def header(self) -> str:
        """The header line, such as "index, memory.used [MiB]"."""
        return ", ".join(f"{heading} [{field.unit}]" if field.unit else heading for heading, field in self._fields)

    def rows(self, sample: Sample, gpus: Sequence[Gpu]) -> Iterator[str]:
        """Yield a line of CSV for each of these GPUs, or for each compute process on them."""
        rows = _process_rows(sample, gpus) if self._of_apps else (Row(sample, gpu) for gpu in gpus)
        for row in rows:
            yield ", ".join(self._cell(field, row) for _, field in self._fields)

    def _cell(self, field: Field, row: Row) -> str:
        """Write one field of one row. For a missing value, write nvidia-smi's text for the GPU's status."""
        if (value := field.read(row)) is None:
            needs_reset = row.gpu.status == "lost" and row.gpu.health.recovery_action
            return "[GPU requires reset]" if needs_reset else MISSING_VALUE_TEXTS[row.gpu.status]
        text = field.write(value).replace(",", "?")  # as nvidia-smi does: its cells are never quoted
        return f"{text} {field.unit}" if field.unit and self._with_units else text


def _process_rows(sample: Sample, gpus: Sequence[Gpu]) -> Iterator[Row]:
    """Yield a row for each compute process that the driver itself lists on these GPUs.

    Scripts may kill the pids in this output, so processes that gputop only infers to be on a GPU are left out.
    """
    processes = {process.pid: process for process in sample.processes}
    for gpu in gpus:
        for placement in sample.placements:
            is_listed_compute_process = placement.kind != "graphics" and placement.attribution == "driver"
            if placement.gpu == gpu.device.index and is_listed_compute_process:
                yield Row(sample, gpu, placement, processes.get(placement.pid))
