"""Read the indented text that `nvidia-smi -q` prints, once or with -l, and with any -d."""

import re
from collections.abc import Iterable, Iterator

from gputop.collectors.logs.cells import CELSIUS, LOST, RECOVERY_ACTION, Row, integer_column, text_column, value_or_none
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.lines import MAX_DEPTH, Batch, Diagnostics, is_blank
from gputop.collectors.logs.records import (
    MAX_GPUS,
    MAX_PROCESSES,
    PID,
    PROCESS_MEMORY,
    BuildersByHost,
    LogFormat,
    RawSample,
    RecordBuilder,
)

_LINK = "pci/gpu link info"
_SLOWDOWNS = {
    "applications clocks setting": "applications_clocks_setting",
    "sw power cap": "sw_power_cap",
    "hw slowdown": "hw_slowdown",
    "hw slowdown/hw thermal slowdown": "hw_thermal_slowdown",
    "hw slowdown/hw power brake slowdown": "hw_power_brake_slowdown",
    "sw thermal slowdown": "sw_thermal_slowdown",
}
# By the lower-case labels that lead to a value. Where several give one field, the first in the text wins.
_GPU = {
    "product name": COLUMNS["name"],
    "gpu uuid": COLUMNS["uuid"],
    "minor number": integer_column("minor"),
    "pci/device id": COLUMNS["pci.device_id"],
    "mig mode/current": COLUMNS["mig.mode.current"],
    "gpu recovery action": RECOVERY_ACTION,
    "fan speed": COLUMNS["fan.speed"],
    "performance state": COLUMNS["pstate"],
    **{f"utilization/{part}": COLUMNS[f"utilization.{part}"] for part in ("gpu", "memory", "encoder", "decoder")},
    **{f"fb memory usage/{part}": COLUMNS[f"memory.{part}"] for part in ("used", "free", "total")},
    **{
        f"{section}/{label}": COLUMNS[name]
        for section in ("gpu power readings", "power readings")  # since driver 535, and before
        for label, name in (
            ("power draw", "power.draw"),
            ("average power draw", "power.draw"),
            ("instantaneous power draw", "power.draw"),
            ("current power limit", "power.limit"),
            ("power limit", "power.limit"),
            ("default power limit", "power.default_limit"),
        )
    },
    "temperature/gpu current temp": COLUMNS["temperature.gpu"],
    "temperature/memory current temp": COLUMNS["temperature.memory"],
    "temperature/gpu slowdown temp": integer_column("slowdown_temperature_c", CELSIUS),
    "clocks/sm": COLUMNS["clocks.sm"],
    "clocks/memory": COLUMNS["clocks.mem"],
    "max clocks/sm": COLUMNS["clocks.max.sm"],
    "max clocks/memory": COLUMNS["clocks.max.mem"],
    **{
        f"clocks {word} reasons/{labels}": COLUMNS[f"clocks_event_reasons.{name}"]
        for word in ("event", "throttle")
        for labels, name in _SLOWDOWNS.items()
    },
    **{f"{_LINK}/pcie generation/{which}": COLUMNS[f"pcie.link.gen.{which}"] for which in ("current", "max")},
    **{f"{_LINK}/link width/{which}": COLUMNS[f"pcie.link.width.{which}"] for which in ("current", "max")},
    "pci/replays since reset": COLUMNS["pcie.replays"],
    "pci/rx throughput": COLUMNS["pcie.rx"],
    "pci/tx throughput": COLUMNS["pcie.tx"],
    "remapped rows/pending": COLUMNS["remapped_rows.pending"],
    "remapped rows/remapping failure occurred": COLUMNS["remapped_rows.failure"],
}
_PROCESS = {
    "processes/process id": PID,
    "processes/process id/type": text_column("type"),
    "processes/process id/name": text_column("argv", lambda name: (name,)),
    "processes/process id/used gpu memory": PROCESS_MEMORY,
}
_HOST = {"driver version": COLUMNS["driver_version"], "cuda version": text_column("cuda")}
_GPU_HEADING = re.compile(r"GPU ([0-9A-Fa-f]{4,8}:\w\w:\w\w\.\d)")


class Report:
    """What one run of the query says of the host, its GPUs and their processes."""

    def __init__(self, time_s: float | None) -> None:
        self.time_s = time_s
        self.host: Row = {}
        self.gpus: list[Row] = []
        self.processes: list[Row] = []

    def add(self, path: str, value: str) -> None:
        """Store a value of the latest GPU. `path` is its label after those of the sections that it is in."""
        if path == "processes/process id" and len(self.processes) < MAX_PROCESSES:
            self.processes.append({"gpu": len(self.gpus) - 1})
        if column := _GPU.get(path):
            row = self.gpus[-1]
            if LOST.search(value):
                row["status"] = "lost"
        elif (column := _PROCESS.get(path)) and self.processes:
            row = self.processes[-1]
        else:
            return
        if row.get(column.field) is None:
            row[column.field] = value_or_none(column, value)

    def raw_sample(self, builder: RecordBuilder) -> RawSample:
        """Return the report as a sample. The text has no indices, so the GPUs are numbered in their order."""
        return builder.raw_sample(self.time_s, builder.host(**self.host), dict(enumerate(self.gpus)), self.processes)


class NvidiaSmiQuery(LogFormat):
    """The format of `nvidia-smi -q`."""

    name = "nvidia-smi-query"
    signature = re.compile(r"=NVSMI LOG=|Attached GPUs {2,60}: \d")

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample for each report. A report begins at its timestamp."""
        builder = BuildersByHost(self, diagnostics).of(None)
        report = Report(None)
        for labels, value in _entries(batches, diagnostics):
            first_label = labels[0].lower()
            gpu_heading = _GPU_HEADING.fullmatch(labels[0])
            if first_label == "timestamp":
                if report.gpus:
                    yield report.raw_sample(builder)
                report = Report(self.times.read(value))
            elif column := _HOST.get(first_label):
                report.host[column.field] = value_or_none(column, value)
            elif gpu_heading and len(labels) > 1:
                report.add("/".join(labels[1:]).lower(), value)
            elif gpu_heading and len(report.gpus) <= MAX_GPUS:  # one over the limit makes the builder refuse the log
                report.gpus.append({"bus_id": gpu_heading[1]})
        if report.gpus:
            yield report.raw_sample(builder)


def _entries(batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[tuple[list[str], str]]:
    """Yield each line's label after those of the less indented lines above it, and its value, which may be empty."""
    labels_by_indent: dict[int, str] = {}
    for batch in batches:
        for number, line in enumerate(batch.lines, batch.first):
            label, _, value = line.rstrip(",;\t").strip('"').expandtabs(4).partition(" : ")
            if batch.is_unterminated and value.strip().replace(".", "").isdigit():  # it has lost its unit
                diagnostics.skip("cut short", number)
            elif not is_blank(label):
                indent = len(label) - len(label.lstrip())
                parents = [entry for entry in labels_by_indent.items() if entry[0] < indent][:MAX_DEPTH]
                labels_by_indent = dict([*parents, (indent, label.strip())])
                yield list(labels_by_indent.values()), value.strip()
