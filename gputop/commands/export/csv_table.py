"""Samples as CSV: a row for each GPU in each sample, and for each probed job on none. nvidia-smi's names are used."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta, timezone
from functools import lru_cache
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
    """Make a text safe for a spreadsheet: spell out tabs and line ends, and put an apostrophe before a formula."""
    return _BEFORE_FORMULA.sub("'", printable(text))


def _number(value: float) -> float:
    """Return a number as it is written in a cell: a whole one without ".0", and any other with up to four decimals."""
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
_PROCESS_FIELDS = {"jobs": "job", "pids": "known_pid", "users": "user"}
_STEP_HEADINGS = ("steps", "step_time [ms]", "data_wait [%]", "samples [1/s]", "tokens [1/s]")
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
    *_PROCESS_FIELDS,
    "commands",
    *_STEP_HEADINGS,
)
_GPU_COLUMN_COUNT = _HEADINGS.index("events") - _HEADINGS.index("index")
_IDENTIFYING = ("uuid", "pci.bus_id", "host", "users", "commands")


def _cells(record: Any, columns: Columns) -> list[Any]:
    """Return a cell for each of these columns from the record's fields. An unknown value is None, written as empty."""
    return [None if (value := getattr(record, field)) is None else write(value) for field, write in columns.values()]


def _joined_cell(values: Iterable[Any]) -> str:
    """Join the distinct known values with " | " into one text cell."""
    return text_cell(" | ".join(dict.fromkeys(str(value) for value in values if value is not None)))


@lru_cache(1024)
def _job_cells(processes: tuple[Process, ...], full_commands: bool) -> list[str]:
    """Return the cells that list the jobs, pids, users and commands of these processes."""
    cells = [_joined_cell(getattr(process, field) for process in processes) for field in _PROCESS_FIELDS.values()]
    return [*cells, _joined_cell(shared_form(process.command, full_commands) for process in processes)]


def _events_cell(sample: Sample, index: int | None) -> str:
    """List the sample's events on the GPU with this index, and those on the whole host."""
    events = (event for event in sample.events if event.gpu in (None, index))
    return _joined_cell(event.kind if event.code is None else f"{event.kind} {event.code}" for event in events)


def _probed_jobs_without_gpu(sample: Sample) -> list[set[int]]:
    """Return the pids of each job that reports its steps through gputop's probe, but is on no GPU.

    Such a job gets a CSV row of its own.
    """
    if not sample.probes:
        return []
    job_by_pid = {process.pid: process.job for process in sample.processes}
    jobs_on_gpus = {job_by_pid.get(placement.pid) for placement in sample.placements}
    probed_jobs = dict.fromkeys(job_by_pid.get(probe.facts.pid) for probe in sample.probes)
    wanted = (job for job in probed_jobs if job is not None and job not in jobs_on_gpus)
    return [{pid for pid, its_job in job_by_pid.items() if its_job == job} for job in wanted]


def _hidden_headings(origin: Origin, anonymous: bool) -> set[str]:
    """Return the CSV columns to leave out.

    Those are the identifying ones if `anonymous`, and any times that are only assumed, since whoever reads the file
    would take them for real. `origin` describes the recording.
    """
    hidden = set(_IDENTIFYING) if anonymous else set()
    if origin.fleet:
        hidden.discard("host")  # an anonymous fleet's hosts are numbered, and its rows need that number
    if origin.clock_assumed:
        hidden.add("timestamp")
    if origin.interval_unknown:
        hidden.add("elapsed [s]")
    return hidden


def _gpu_cells(gpu: Gpu, sample: Sample) -> list[Any]:
    """Return a GPU's cells, from its index to its events. One that did not answer has no reading and no health."""
    return [
        *_cells(gpu.device, _DEVICE),
        *_cells(gpu.reading or _NO_READING, _READING),
        *_cells(gpu.health if gpu.reading else _NO_HEALTH, _HEALTH),
        gpu.status,
        _events_cell(sample, gpu.device.index),
    ]


class CsvWriter:
    """Writes a heading row at once, and then rows for each sample that it is given."""

    def __init__(self, file: TextIO, origin: Origin, anonymous: bool = False, full_commands: bool = False) -> None:
        self._origin, self._full_commands = origin, full_commands
        self._writer = csv.writer(file, lineterminator="\n")
        hidden = _hidden_headings(origin, anonymous)
        self._shown_positions = [position for position, heading in enumerate(_HEADINGS) if heading not in hidden]
        self._origin_cells = [str(flag).lower() for flag in (origin.simulated, origin.clock_assumed)]
        self._began_s: float | None = None
        self._previous_counts: dict[str | None, dict[int, ProbeCounts]] = {}  # by host and pid
        self._write_row(_HEADINGS)

    def add(self, sample: Sample) -> None:
        """Write a row for each GPU of the sample, and one for each job that reports training steps but is on no GPU."""
        if self._began_s is None:
            self._began_s = sample.time_s
        times = self._timestamp(sample), _number(round(sample.time_s - self._began_s, 3))
        for gpu in sample.gpus:
            pids = {placement.pid for placement in sample.placements if placement.gpu == gpu.device.index}
            self._write_row([*times, *_gpu_cells(gpu, sample), *self._host_and_job_cells(pids, sample)])
        for pids in _probed_jobs_without_gpu(sample):
            no_gpu = [None] * _GPU_COLUMN_COUNT
            self._write_row([*times, *no_gpu, _events_cell(sample, None), *self._host_and_job_cells(pids, sample)])
        self._previous_counts[sample.host.name] = {probe.facts.pid: probe.counts for probe in sample.probes}

    def _write_row(self, cells: Sequence[Any]) -> None:
        """Write a row that has a cell for each of `_HEADINGS`, leaving out the hidden columns."""
        self._writer.writerow([cells[position] for position in self._shown_positions])

    def _timestamp(self, sample: Sample) -> str:
        """Write a sample's time in the host's zone, in ISO 8601. A log that names no zone gets no offset."""
        offset_s = sample.host.utc_offset_s
        moment = datetime.fromtimestamp(round(sample.time_s, 3), timezone(timedelta(seconds=offset_s)))
        if self._origin.log_format and not offset_s:
            moment = moment.replace(tzinfo=None)
        return moment.isoformat(timespec="milliseconds")

    def _host_and_job_cells(self, pids: set[int], sample: Sample) -> list[Any]:
        """Return a row's last cells: "simulated" and "clock_assumed", the host, and the jobs and steps of `pids`."""
        return [
            *self._origin_cells,
            *_cells(sample.host, _HOST),
            *_job_cells(tuple(process for process in sample.processes if process.pid in pids), self._full_commands),
            *self._step_cells(sample.host.name, [probe for probe in sample.probes if probe.facts.pid in pids]),
        ]

    def _step_cells(self, host: str | None, probes: list[Probe]) -> list[Any]:
        """Return the cells under `_STEP_HEADINGS`, from the step reports (`probes`) of a row's processes.

        They are the count of training steps so far, and the timing of those since the host's previous sample.
        """
        steps_done = max((probe.counts.steps for probe in probes), default=None)
        previous = self._previous_counts.get(host, {})
        since_previous = (
            step_between(previous[facts.pid], counts) for facts, counts in probes if facts.pid in previous
        )
        steps = [step for step in since_previous if step]
        if not steps:
            return [steps_done] + [None] * (len(_STEP_HEADINGS) - 1)
        timing = StepTiming(steps)
        step = timing.step
        figures = 1000 * step.step_s, step.pct(step.data_wait_s), timing.per_s("samples"), timing.per_s("tokens")
        return [steps_done, *(None if figure is None else _number(figure) for figure in figures)]
