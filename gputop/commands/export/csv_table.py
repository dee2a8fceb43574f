"""Samples as CSV: a row for each GPU in each sample, and for each probed job on none. nvidia-smi's names are used."""

import csv
import re
from collections.abc import Callable, Iterable
from datetime import datetime, timedelta, timezone
from functools import lru_cache
from itertools import starmap
from typing import Any, TextIO

from gputop.advisor.session.steps import StepTiming, step_between
from gputop.privacy.command_summary import shared_form
from gputop.privacy.redact import printable
from gputop.samples import Gpu, Health, Origin, Probe, ProbeCounts, Process, Reading, Sample
from gputop.units import MIB

# Where a spreadsheet could begin a cell with a formula: at the start, or after what another locale splits on.
_BEFORE_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"]*[-=+@＝＋－＠])')
_NO_READING, _NO_HEALTH = Reading(), Health()


@lru_cache(1024)
def text_cell(text: str) -> str:
    """Tabs and line ends are spelled out, and an apostrophe makes text of what would be a formula."""
    return _BEFORE_FORMULA.sub("'", printable(text))


def _number(value: float) -> float:
    return int(value) if value == int(value) else round(value, 4)


def _mib(value_bytes: int) -> float:
    return _number(value_bytes / MIB)


def _fraction(pct: float) -> float:
    return _number(pct / 100)


Columns = dict[str, tuple[str, Callable[[Any], Any]]]  # by heading: the field, and how a known value is written
_DEVICE: Columns = {
    "index": ("index", int),
    "name": ("name", text_cell),
    "uuid": ("uuid", text_cell),
    "pci.bus_id": ("bus_id", text_cell),
    "memory.total [MiB]": ("memory_total_bytes", _mib),
    "power.default_limit [W]": ("default_power_limit_w", _number),
    "clocks.max.sm [MHz]": ("max_sm_clock_mhz", _number),
    "pcie.link.gen.max": ("max_pcie_gen", int),
    "pcie.link.width.max": ("max_pcie_width", int),
}
_READING: Columns = {
    "utilization.gpu [%]": ("util_pct", _number),
    "utilization.gpu.mean [%]": ("mean_util_pct", _number),
    "utilization.memory [%]": ("memory_bus_pct", _number),
    "memory.used [MiB]": ("memory_used_bytes", _mib),
    "memory.free [MiB]": ("memory_free_bytes", _mib),
    "power.draw [W]": ("power_w", _number),
    "energy [J]": ("energy_j", _number),
    "temperature.gpu": ("temperature_c", _number),
    "clocks.current.sm [MHz]": ("sm_clock_mhz", _number),
    "clocks_event_reasons.active": ("throttle_mask", "0x{:016X}".format),
    "sm_active": ("sm_active_pct", _fraction),
    "tensor_active": ("tensor_pct", _fraction),
    "dram_active": ("dram_pct", _fraction),
    "pcie.rx [MiB/s]": ("pcie_rx_mibs", _number),
    "pcie.tx [MiB/s]": ("pcie_tx_mibs", _number),
    "nvlink.rx [MiB/s]": ("nvlink_rx_mibs", _number),
    "nvlink.tx [MiB/s]": ("nvlink_tx_mibs", _number),
}
_HEALTH: Columns = {
    "power.limit [W]": ("power_limit_w", _number),
    "pstate": ("pstate", "P{}".format),
    "clocks.current.memory [MHz]": ("memory_clock_mhz", _number),
    "temperature.memory": ("memory_temperature_c", _number),
    "fan.speed [%]": ("fan_pct", _number),
    "pcie.link.gen.current": ("pcie_gen", int),
    "pcie.link.width.current": ("pcie_width", int),
    "ecc.errors.corrected.volatile.total": ("ecc_corrected", int),
    "ecc.errors.uncorrected.volatile.total": ("ecc_uncorrected", int),
    "mig.mode.current": ("mig_mode", lambda on: "Enabled" if on else "Disabled"),
}
_HOST: Columns = {"driver_version": ("driver", text_cell), "host": ("name", text_cell)}
_OF_JOBS = {"jobs": "job", "pids": "known_pid", "users": "user"}
_OF_STEPS = ("steps", "step_time [ms]", "data_wait [%]", "samples [1/s]", "tokens [1/s]")
_HEADINGS = (
    "timestamp",
    "elapsed [s]",
    *_DEVICE,
    *_READING,
    *_HEALTH,
    "status",
    "events",
    "simulated",
    "clock_assumed",
    *_HOST,
    *_OF_JOBS,
    "commands",
    *_OF_STEPS,
)
_GPU_CELLS = _HEADINGS.index("events") - _HEADINGS.index("index")
_IDENTIFYING = ("uuid", "pci.bus_id", "host", "users", "commands")


def _cells(record: Any, columns: Columns) -> list[Any]:
    return [None if (value := getattr(record, field)) is None else write(value) for field, write in columns.values()]


def _joined(values: Iterable[Any]) -> str:
    return text_cell(" | ".join(dict.fromkeys(str(value) for value in values if value is not None)))


@lru_cache(1024)
def _job_cells(processes: tuple[Process, ...], full_commands: bool) -> list[str]:
    cells = [_joined(getattr(process, field) for process in processes) for field in _OF_JOBS.values()]
    return [*cells, _joined(shared_form(process.command, full_commands) for process in processes)]


def _events(sample: Sample, index: int | None) -> str:
    events = (event for event in sample.events if event.gpu in (None, index))
    return _joined(event.kind if event.code is None else f"{event.kind} {event.code}" for event in events)


def _probed_off_gpu(sample: Sample) -> list[set[int]]:
    """The pids of each such job."""
    if not sample.probes:
        return []
    job_of = {process.pid: process.job for process in sample.processes}
    placed = {job_of.get(placed.pid) for placed in sample.placements}
    jobs = dict.fromkeys(job_of.get(probe.facts.pid) for probe in sample.probes)
    return [{pid for pid in job_of if job_of[pid] == job} for job in jobs if job is not None and job not in placed]


class Table:
    def __init__(self, file: TextIO, origin: Origin, anonymous: bool = False, full_commands: bool = False) -> None:
        """A time that is not known gets no column, since it would read back as a real one."""
        self._full_commands = full_commands
        self._origin, self._writer = origin, csv.writer(file, lineterminator="\n")
        left_out = {*_IDENTIFYING * anonymous, *("timestamp",) * origin.clock_assumed}
        left_out |= {"elapsed [s]"} if origin.interval_unknown else set()
        left_out -= {"host"} if origin.fleet else set()  # they are numbered then
        self._shown = [at for at, heading in enumerate(_HEADINGS) if heading not in left_out]
        self._flags = [str(flag).lower() for flag in (origin.simulated, origin.clock_assumed)]
        self._began_s: float | None = None
        self._counts: dict[str | None, dict[int, ProbeCounts]] = {}  # by host and pid
        self._write(_HEADINGS)

    def add(self, sample: Sample) -> None:
        if self._began_s is None:
            self._began_s = sample.time_s
        times = self._timestamp(sample), _number(round(sample.time_s - self._began_s, 3))
        for gpu in sample.gpus:
            pids = {placed.pid for placed in sample.placements if placed.gpu == gpu.device.index}
            self._write([*times, *self._gpu_cells(gpu, sample), *self._work_cells(pids, sample)])
        for pids in _probed_off_gpu(sample):
            events = _events(sample, None)
            self._write([*times, *[None] * _GPU_CELLS, events, *self._work_cells(pids, sample)])
        self._counts[sample.host.name] = {probe.facts.pid: probe.counts for probe in sample.probes}

    def _write(self, cells: Any) -> None:
        self._writer.writerow([cells[at] for at in self._shown])

    def _timestamp(self, sample: Sample) -> str:
        """In the host's own time. A log seldom says which zone that is."""
        offset_s = sample.host.utc_offset_s
        moment = datetime.fromtimestamp(round(sample.time_s, 3), timezone(timedelta(seconds=offset_s)))
        has_zone = offset_s or not self._origin.log_format
        return (moment if has_zone else moment.replace(tzinfo=None)).isoformat(timespec="milliseconds")

    def _gpu_cells(self, gpu: Gpu, sample: Sample) -> list[Any]:
        return [
            *_cells(gpu.device, _DEVICE),
            *_cells(gpu.reading or _NO_READING, _READING),
            *_cells(gpu.health if gpu.reading else _NO_HEALTH, _HEALTH),
            gpu.status,
            _events(sample, gpu.device.index),
        ]

    def _work_cells(self, pids: set[int], sample: Sample) -> list[Any]:
        return [
            *self._flags,
            *_cells(sample.host, _HOST),
            *_job_cells(tuple(process for process in sample.processes if process.pid in pids), self._full_commands),
            *self._step_cells(sample.host.name, [probe for probe in sample.probes if probe.facts.pid in pids]),
        ]

    def _step_cells(self, host: str | None, probes: list[Probe]) -> list[Any]:
        """Of the steps that have ended since the sample before."""
        before = self._counts.get(host, {})
        known = ((before[facts.pid], counts) for facts, counts in probes if facts.pid in before)
        steps, done = [*filter(None, starmap(step_between, known))], max((p.counts.steps for p in probes), default=None)
        if not steps:
            return [done, *[None] * (len(_OF_STEPS) - 1)]
        step = (pace := StepTiming(steps)).step
        figures = 1000 * step.step_s, step.pct(step.data_wait_s), pace.per_s("samples"), pace.per_s("tokens")
        return [done, *(figure and _number(figure) for figure in figures)]
