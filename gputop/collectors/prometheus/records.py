"""Turn the values in one scrape into the records of a sample."""

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from gputop.collectors.jobs.process_list import ProcessList
from gputop.collectors.logs.cells import Row, record
from gputop.collectors.logs.dcgm_rows import facts_of
from gputop.collectors.logs.records import MAX_GPUS
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.labels import Labels, label_text
from gputop.collectors.prometheus.scrapes import GpuOrMig, Scrape
from gputop.recording.snapshot.decoder import limits
from gputop.samples import Device, Gpu, Health, Host, HostLoad, MigInstance, Placement, Process, Reading, Status, Usage

_type_hints = cache(get_type_hints)
# For each info metric: the record that it describes, and the field that each of its labels fills.
_INFO_METRICS: dict[str, tuple[type, Labels]] = {
    exposition.HOST_INFO: (Host, exposition.HOST_LABELS),
    exposition.GPU_INFO: (Device, exposition.GPU_LABELS | {"model": "name"}),
    exposition.PROCESS_INFO: (Process, exposition.PROCESS_LABELS),
    exposition.PLACEMENT_INFO: (Placement, exposition.PLACEMENT_LABELS),
}
_GAUGES = {
    Host: exposition.OF_HOST,
    HostLoad: exposition.OF_LOAD,
    Device: exposition.OF_DEVICE,
    Health: exposition.OF_HEALTH,
    Process: exposition.OF_PROCESS,
    Usage: exposition.OF_USAGE,
    Placement: exposition.OF_PLACEMENT,
}
_RECORD_OF_GAUGE: dict[str, type] = {gauge.metric: kind for kind, gauges in _GAUGES.items() for gauge in gauges}

# The fields read so far: by the type of record, and then by the pid and GPU index, each None if it does not apply.
_FieldsByRecord = dict[type, dict[tuple[int | None, int | None], Row]]


class GputopExtras(NamedTuple):
    """What a scrape of `gputop serve` has besides DCGM's metrics."""

    host: Row
    load: HostLoad
    listing: ProcessList


class _WorkloadOnGpu(NamedTuple):
    """A workload's name, and a GPU or MIG instance that it is on."""

    name: str
    gpu_or_mig: GpuOrMig


def gpu_of(row: Row) -> Gpu:
    """Build a Gpu from a row of field values. Unless the row's status is ok, only the GPU's identity is kept."""
    device = record(Device, row)
    if (status := row.get("status", "ok")) != "ok":
        return Gpu(device, status=status)
    mig = tuple(MigInstance(**fields) for fields in row.get("mig", ())[:MAX_GPUS])
    return Gpu(device, record(Reading, row), record(Health, row), mig=mig)


def read_gputop_series(series: Iterable[tuple[str, Labels, str]], gpu_rows: dict[int, Row]) -> GputopExtras:
    """Return the host and the processes in the series of `gputop serve`, and add their GPU fields to `gpu_rows`."""
    fields = _collect_fields(series)  # by record type, and then by (pid, GPU index), each None if it does not apply
    for (_, index), row in (*fields[Device].items(), *fields[Health].items()):
        if index is not None and index < MAX_GPUS:
            gpu_rows.setdefault(index, {"index": index}).update(row)
    load = record(HostLoad, fields[HostLoad][None, None])
    return GputopExtras(fields[Host][None, None], load, _process_list(fields, gpu_rows))


def _collect_fields(series: Iterable[tuple[str, Labels, str]]) -> _FieldsByRecord:
    """Parse the series of `gputop serve`, each a metric with its labels and value, into the fields of records.

    The result is keyed by the record's type, and then by (pid, GPU index), each None if it does not apply.
    """
    fields: _FieldsByRecord = defaultdict(lambda: defaultdict(dict))
    for metric, labels, text in series:
        pid = _parse_field(Placement, "pid", labels.get("pid", ""))
        index = _parse_field(Placement, "gpu", labels.get("gpu", ""))
        if metric == exposition.GPU_STATUS:  # there is a series for each status, and the current one has the value 1
            row = fields[Device][None, index]
            if text == "1" and labels.get("status") in get_args(Status):
                row["status"] = labels["status"]
        elif metric in _INFO_METRICS:
            record_type, field_of_label = _INFO_METRICS[metric]
            row = fields[record_type][pid, index]
            for label in field_of_label.keys() & labels.keys():
                row[field_of_label[label]] = _parse_field(record_type, field_of_label[label], labels[label])
            if record_type is Device:
                row |= facts_of(labels.items())
        else:
            record_type, gauge = _RECORD_OF_GAUGE[metric], exposition.FIGURES[metric]
            fields[record_type][pid, index][gauge.field] = _parse_field(record_type, gauge.field, text, gauge.unit)
    return fields


def _parse_field(record_type: Any, field: str, text: str, unit: float = 1) -> Any:
    """Convert text to the type of a record's field, dividing a number by `unit`. Return None if it does not fit."""
    hint = _type_hints(record_type)[field]
    if get_origin(hint) is Literal:
        return text if text in get_args(hint) else None
    field_type, *_ = get_args(hint) or (hint,)  # `int` from `int | None`
    if field_type is str:
        return label_text(text)
    try:
        value = round(float(text) / unit, 3)
    except ValueError:
        return None
    low, high = limits(field)
    if not (math.isfinite(value) and low <= value <= high):
        return None
    return round(value) if field_type is int else value


def _process_list(fields: _FieldsByRecord, gpu_indices: Container[int | None]) -> ProcessList:
    """Build the records of the processes, their use of the host and their use of the GPUs, from parsed metrics.

    `fields` is keyed by the record's type, and then by (pid, GPU index). Within each job, a process that is on no GPU,
    such as the launcher, comes first.
    """
    placement_rows = {(pid, index): row for (pid, index), row in fields[Placement].items() if index in gpu_indices}
    pids_on_gpus = {pid for pid, _ in placement_rows}
    processes = [
        record(Process, row | {"pid": pid}) for (pid, _), row in fields[Process].items() if pid and row.get("job")
    ]
    processes.sort(key=lambda process: (process.job, process.pid in pids_on_gpus, process.pid))
    usage = {
        process.pid: record(Usage, fields[Usage][process.pid, None] | {"pid": process.pid}) for process in processes
    }
    placements = [
        record(Placement, row | {"pid": pid, "gpu": index})
        for (pid, index), row in placement_rows.items()
        if pid in usage
    ]
    return ProcessList(tuple(processes), tuple(usage[process.pid] for process in processes), tuple(placements))


def processes_from_labels(scrape: Scrape, gpus: Mapping[int, Gpu], workload_ids: Mapping[str, int]) -> ProcessList:
    """Return a process for each pod or Slurm job in a scrape's labels. Its pid is the negative of its workload id."""
    on_gpus = dict.fromkeys(_WorkloadOnGpu(workload.name, gpu_or_mig) for workload, gpu_or_mig in scrape.workloads)
    workload_counts = Counter(on_gpu.gpu_or_mig for on_gpu in on_gpus)
    placements = []
    for name, gpu_or_mig in sorted(on_gpus, key=lambda on_gpu: (on_gpu.name, on_gpu.gpu_or_mig.gpu)):
        placement = Placement(
            -workload_ids[name], gpu_or_mig.gpu, attribution="scheduler", gpu_instance=gpu_or_mig.mig_instance
        )
        if workload_counts[gpu_or_mig] == 1:  # a shared GPU's figures belong to no single workload
            placement = _with_figures_of(gpus[gpu_or_mig.gpu], placement)
        placements.append(placement)
    workloads = {workload.name: workload for workload, _ in sorted(scrape.workloads, key=str)}
    processes = tuple(workload.as_process(workload_ids[name]) for name, workload in workloads.items())
    return ProcessList(processes, tuple(Usage(process.pid) for process in processes), tuple(placements))


def _with_figures_of(gpu: Gpu, placement: Placement) -> Placement:
    """Give a placement the memory of its MIG instance, or else the memory and utilization of the whole GPU."""
    if placement.gpu_instance is not None:
        used = (mig.memory_used_bytes for mig in gpu.mig if mig.gpu_instance == placement.gpu_instance)
        return placement._replace(memory_bytes=next(used, None))
    if gpu.reading:
        return placement._replace(memory_bytes=gpu.reading.memory_used_bytes, util_pct=gpu.reading.mean_util_pct)
    return placement
