"""Doctor's checks of the driver, of each GPU, and of the list of processes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from gputop import units
from gputop.advisor.advice import at_least
from gputop.advisor.rules.gpu_fault import lasting_faults
from gputop.advisor.session.hardware import shares_host_memory
from gputop.catalog import Catalog
from gputop.collectors.gpus.backend import GpuReader
from gputop.commands.doctor.check import Check, Status
from gputop.samples import Gpu, Sample

# These drivers return longer process entries than the binding expects, so only the first entry is read correctly.
DRIVERS_LISTING_ONE_PROCESS = r"535\.\d\d\."
HOPPER_CAPABILITY = 9

Unreadable = Mapping[str, str]  # for each reading of a GPU that failed, the cause
Remark = tuple[Status, str]  # a check's status and detail, before it has a topic


def driver_checks(sample: Sample, readers: Sequence[GpuReader], catalog: Catalog) -> Iterator[Check]:
    """Yield the checks of a working driver: its version, each GPU, and the processes on them."""
    host = sample.host
    yield Check("driver", "ok", f"{host.driver or 'unknown'}, for CUDA up to {host.cuda or 'unknown'}")
    unreadable_by_gpu = {index: dict(reader.problems) for index, reader in enumerate(readers)}
    yield from _gpu_checks(sample.gpus, unreadable_by_gpu, catalog)
    if forbidden := [index for index, reader in enumerate(readers) if reader.is_forbidden]:
        yield Check(f"GPU {units.index_ranges(forbidden)}", "note", "not shown: no permission to open it")
    if re.match(DRIVERS_LISTING_ONE_PROCESS, host.driver or ""):
        yield Check("driver", "note", "This driver may list only one process a GPU. 535.104 fixes that.")
    yield _process_check(sample, unreadable_by_gpu)


def _gpu_checks(gpus: Sequence[Gpu], unreadable_by_gpu: Mapping[int, Unreadable], catalog: Catalog) -> Iterator[Check]:
    """Yield the checks of all GPUs. GPUs with the same results are reported together."""
    indices_by_remarks: dict[tuple[Remark, ...], list[int]] = defaultdict(list)
    for gpu in gpus:
        remarks = tuple(_remarks_on(gpu, unreadable_by_gpu[gpu.device.index], catalog))
        indices_by_remarks[remarks].append(gpu.device.index)
    for remarks, indices in indices_by_remarks.items():
        for status, detail in remarks:
            yield Check(f"GPU {units.index_ranges(indices)}", status, detail)


def _remarks_on(gpu: Gpu, unreadable: Unreadable, catalog: Catalog) -> Iterator[Remark]:
    """Yield a status and a text for each thing to say about one GPU: its faults, then what can and cannot be read.

    `unreadable` has the cause of each driver call that failed on this GPU.
    """
    name = gpu.device.name or "an unnamed GPU"
    if gpu.reading is None and not gpu.health.recovery_action:
        yield "error", f"{name} cannot be read: {_why_no_reading(gpu, unreadable)}. See `dmesg`."
        return
    for fault in lasting_faults(gpu):
        singular_verb, _ = fault.verbs
        status: Status = "error" if at_least(fault.severity, "warning") else "warning"
        yield status, f"{name} {singular_verb} {fault.state}: {fault.evidence}. {fault.response.action}"
    if gpu.reading is None:
        return
    readable_count = sum(value is not None and value != () for value in (*gpu.reading, *gpu.health))
    summary = f"{name}: {readable_count} fields readable"
    if card := catalog.match(gpu.device):
        yield "ok", f"{summary}; {card.id} in the catalog"
    else:
        yield "ok", summary
        yield "note", "not in the catalog, so no peaks, price or choice of GPU: see `gputop catalog --help`"
    for limitation in _limitations(gpu, unreadable):
        yield "note", limitation


def _why_no_reading(gpu: Gpu, unreadable: Unreadable) -> str:
    """Return why nothing at all could be read from the GPU: a timeout, or the most common error of its calls."""
    if gpu.status == "stale":
        return "it gave no answer in time"
    causes = Counter(unreadable.values())
    return max(causes, key=causes.__getitem__, default="unknown error")


def _limitations(gpu: Gpu, unreadable: Unreadable) -> Iterator[str]:
    """Yield a note on each thing that gputop cannot see on a working GPU.

    `unreadable` has the cause of each reading that failed. Readings with the same cause share a note.
    """
    if gpu.health.mig_mode:
        yield f"split into {units.count(len(gpu.mig), 'MIG instance')}, which report no utilization"
    if shares_host_memory(gpu.device):
        yield "shares the host's memory, so `gputop pick --memory` goes by what the host has free"
    if "GPM counters" in unreadable:
        why = " (they need Hopper or later)" if (gpu.device.compute_capability or 0) < HOPPER_CAPABILITY else ""
        yield f"no GPM counters{why}, so advice on precision rests on what you state"
    readings_by_cause = defaultdict(list)
    for reading, cause in unreadable.items():
        readings_by_cause[cause].append(reading)
    for cause, readings in readings_by_cause.items():
        yield f"{cause[0].upper()}{cause[1:]}: {', '.join(readings)}"


def _process_check(sample: Sample, unreadable_by_gpu: Mapping[int, Unreadable]) -> Check:
    """Check that the processes on the GPUs can be listed, and that their pids are visible from this container.

    In a container the driver reports the host's pids, so gputop has to infer which local process is on which GPU.
    """
    unlisted = [
        gpu.device.index for gpu in sample.gpus if not _lists_processes(gpu, unreadable_by_gpu[gpu.device.index])
    ]
    if unlisted:
        return Check("processes", "warning", f"those on GPU {units.index_ranges(unlisted)} could not be checked")
    invisible_count = sum(process.command is None for process in sample.processes)
    all_pids = {placement.pid for placement in sample.placements}
    inferred_pids = {
        placement.pid for placement in sample.placements if placement.attribution in ("inferred", "candidate")
    }
    if not invisible_count and not inferred_pids:
        return Check("processes", "ok", f"{len(all_pids)} on the GPUs, all visible")
    detail = (
        f"the driver's pids are not this container's: {len(inferred_pids)} placed by inference, "
        f"{invisible_count} not visible. A container started with --pid=host sees them exactly."
    )
    return Check("processes", "note", detail)


def _lists_processes(gpu: Gpu, unreadable: Unreadable) -> bool:
    """Return whether the driver lists this GPU's processes. With MIG, it lists them for each instance instead."""
    if gpu.reading is None:
        return False
    return bool(gpu.mig) or "compute processes" not in unreadable
