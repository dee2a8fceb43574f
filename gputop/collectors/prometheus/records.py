"""One scrape as the records of a sample."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from gputop.collectors.logs.cells import Row, record
from gputop.collectors.logs.dcgm_rows import facts_of
from gputop.collectors.logs.sweeps import MAX_GPUS, Census
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.labels import Labels, Workload, text_of
from gputop.collectors.prometheus.scrapes import Scrape
from gputop.recording.snapshot.decoder import limits
from gputop.samples import Device, Gpu, Health, Host, HostLoad, MigInstance, Placement, Process, Reading, Status, Usage

_hints = cache(get_type_hints)
_RECORDS: tuple[tuple[Any, str | None, Labels, tuple[exposition.Figure, ...]], ...] = (
    (Host, exposition.HOST_INFO, exposition.HOST_LABELS, exposition.OF_HOST),
    (HostLoad, None, {}, exposition.OF_LOAD),
    (Device, exposition.GPU_INFO, exposition.GPU_LABELS | {"model": "name"}, exposition.OF_DEVICE),
    (Health, None, {}, exposition.OF_HEALTH),
    (Process, exposition.PROCESS_INFO, exposition.PROCESS_LABELS, exposition.OF_PROCESS),
    (Usage, None, {}, exposition.OF_USAGE),
    (Placement, exposition.PLACEMENT_INFO, exposition.PLACEMENT_LABELS, exposition.OF_PLACEMENT),
)
_INFOS = {info: (kind, labels) for kind, info, labels, _ in _RECORDS if info}
_KIND_OF = {figure.metric: kind for kind, _, _, figures in _RECORDS for figure in figures}


class Served(NamedTuple):
    """What `gputop serve` adds to DCGM's fields."""

    host: Row
    load: HostLoad
    census: Census


def gpu_of(row: Row) -> Gpu:
    device, mig = record(Device, row), tuple(MigInstance(**part) for part in row.get("mig", ())[:MAX_GPUS])
    if (status := row.get("status", "ok")) != "ok":
        return Gpu(device, status=status)
    return Gpu(device, record(Reading, row), record(Health, row), mig=mig)


def _typed(kind: Any, field: str, text: str, unit: float = 1) -> Any:
    """None for what that field cannot hold."""
    hint = _hints(kind)[field]
    if get_origin(hint) is Literal:
        return text if text in get_args(hint) else None
    if (wanted := (get_args(hint) or (hint,))[0]) is str:
        return text_of(text)
    try:
        value = round(float(text) / unit, 3)
    except ValueError:
        return None
    low, high = limits(field)
    return None if not (math.isfinite(value) and low <= value <= high) else round(value) if wanted is int else value


def read_served(series: Iterable[tuple[str, Labels, str]], rows: dict[int, Row]) -> Served:
    """Adds to the rows what is about GPUs."""
    found: dict[Any, dict[tuple[int | None, int | None], Row]] = defaultdict(lambda: defaultdict(dict))
    for metric, labels, text in series:
        pid, index = _typed(Placement, "pid", labels.get("pid", "")), _typed(Placement, "gpu", labels.get("gpu", ""))
        if metric == exposition.GPU_STATUS:
            is_it = text == "1" and labels.get("status") in get_args(Status)
            found[Device][None, index] |= {"status": labels["status"]} if is_it else {}
        elif metric in _INFOS:
            kind, fields = _INFOS[metric]
            row = found[kind][pid, index]
            row |= {field: _typed(kind, field, labels[label]) for label, field in fields.items() if label in labels}
            row |= facts_of(labels.items()) if kind is Device else {}
        else:
            kind, figure = _KIND_OF[metric], exposition.FIGURES[metric]
            found[kind][pid, index][figure.field] = _typed(kind, figure.field, text, figure.unit)
    for (_, index), row in (*found[Device].items(), *found[Health].items()):
        if index is not None and index < MAX_GPUS:
            rows.setdefault(index, {"index": index}).update(row)
    processes = [
        record(Process, row | {"pid": pid}) for (pid, _), row in found[Process].items() if pid and row.get("job")
    ]
    placed = {(pid, index): row for (pid, index), row in found[Placement].items() if index in rows}
    on_gpu, pids = {pid for pid, _ in placed}, {process.pid for process in processes}
    processes.sort(key=lambda process: (process.job, process.pid in on_gpu, process.pid))  # a launcher comes first
    census = Census(
        tuple(processes),
        tuple(record(Usage, found[Usage][process.pid, None] | {"pid": process.pid}) for process in processes),
        tuple(
            record(Placement, row | {"pid": pid, "gpu": index}) for (pid, index), row in placed.items() if pid in pids
        ),
    )
    return Served(found[Host][None, None], record(HostLoad, found[HostLoad][None, None]), census)


def labelled_census(scrape: Scrape, gpus: Mapping[int, Gpu], keys: Mapping[str, int]) -> Census:
    """A GPU's figures are a job's only if it has the GPU to itself. `keys` stand in for pids."""
    held = dict.fromkeys((workload.name, place) for workload, place in scrape.workloads)
    tenants, placements = Counter(place for _, place in held), []
    for name, (index, instance) in sorted(held, key=lambda each: (each[0], each[1][0])):
        gpu, memory_bytes, util_pct = gpus[index], None, None
        if tenants[index, instance] == 1 and instance is not None:
            memory_bytes = next((part.memory_used_bytes for part in gpu.mig if part.gpu_instance == instance), None)
        elif tenants[index, instance] == 1 and gpu.reading:
            memory_bytes, util_pct = gpu.reading.memory_used_bytes, gpu.reading.mean_util_pct
        placements.append(Placement(-keys[name], index, memory_bytes, util_pct, "compute", "scheduler", instance))
    workloads: dict[str, Workload] = {workload.name: workload for workload, _ in sorted(scrape.workloads, key=str)}
    processes = tuple(workload.as_process(keys[name]) for name, workload in workloads.items())
    return Census(processes, tuple(Usage(process.pid) for process in processes), tuple(placements))
