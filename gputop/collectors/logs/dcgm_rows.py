"""Turn one scrape of dcgm-exporter into a row for each GPU, whether it comes from a file or from Prometheus."""

import re
from collections.abc import Callable, Iterable, Iterator

from gputop.collectors.logs.cells import MAX_CELL_CHARS, Column, Row, integer_column, row_of, text_column, value_or_none
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.dcgm import ENGINE_ACTIVE
from gputop.collectors.logs.records import GPU_INSTANCE
from gputop.samples import Event

Cell = tuple[str, Column, Row, str]  # a metric, its column, the facts in its labels, and its value
_LABELS = {
    "gpu": COLUMNS["index"],
    "uuid": COLUMNS["uuid"],
    "modelname": COLUMNS["name"],
    "pci_bus_id": COLUMNS["pci.bus_id"],
    "hostname": COLUMNS["hostname"],
    "dcgm_fi_driver_version": COLUMNS["driver_version"],
    "dcgm_fi_system_driver_version": COLUMNS["driver_version"],
    "gpu_i_id": GPU_INSTANCE,
    "gpu_i_profile": text_column("profile"),
    "err_code": integer_column("last_xid"),
}
_INSTANCE_FIELDS = ("gpu_instance", "profile", "memory_used_bytes", "memory_total_bytes")
_MEMORY_PARTS = ("memory_used_bytes", "memory_free_bytes", "memory_reserved_bytes")


def facts_of(labels: Iterable[tuple[str, str]]) -> Row:
    """Read a series' labels into a row with its host, GPU and MIG instance. Other labels are ignored."""
    return row_of((_LABELS[name.lower()], value) for name, value in labels if name.lower() in _LABELS)


def rows_of(cells: Iterable[Cell]) -> dict[int, Row]:
    """Group one scrape's values into a row of fields for each GPU index, with its MIG instances in the "mig" list.

    Each cell has a DCGM metric's name, the column that parses it, what its labels say of the GPU, and its value.
    """
    rows: dict[int, Row] = {}
    instances: dict[tuple[int, int], Row] = {}
    for metric, column, facts, text in cells:
        index, instance_id = facts["index"], facts.get("gpu_instance")
        row = rows.get(index) or rows.setdefault(index, dict(facts))
        if instance_id is not None:
            row["mig_mode"] = True
            new_instance = {"gpu_instance": instance_id, "profile": facts.get("profile")}
            instance = instances.setdefault((index, instance_id), new_instance)
            if "_PROF_" in metric or "_FB_" in metric:  # activity and memory; power and heat are the whole GPU's
                row = instance
        field = "engine_active_pct" if column is ENGINE_ACTIVE else column.field
        if row.get(field) is None:
            row[field] = value_or_none(column, text[: MAX_CELL_CHARS + 1])
    for row in (*rows.values(), *instances.values()):
        _fill_total_memory(row)
    for (index, _), instance in instances.items():
        rows[index].setdefault("mig", []).append({field: instance.get(field) for field in _INSTANCE_FIELDS})
    for index, row in rows.items():
        _fill_memory_used_by_instances(row)
        _fill_utilization(row, [instance for (gpu, _), instance in instances.items() if gpu == index])
    return rows


def _fill_utilization(row: Row, instances: list[Row]) -> None:
    """If a GPU's row has no real utilization, set it to the engine activity of the GPU or of its MIG instances.

    Under MIG the driver measures neither utilization nor the memory bus, and some exporters write 0 for both.
    """
    if row.get("mig_mode"):
        row["util_pct"] = row["memory_bus_pct"] = None
    if row.get("util_pct") is None:
        measured = [part for part in instances or [row] if part.get("engine_active_pct") is not None]
        active_pct = sum(part["engine_active_pct"] * _compute_slices(part) for part in measured)
        row["util_pct"] = round(active_pct / sum(map(_compute_slices, measured)), 2) if measured else None


def _compute_slices(instance: Row) -> int:
    """Return the size of a MIG instance, which is 3 for the profile 3g.40gb, or 1 if its profile is unknown."""
    size = re.search(r"([1-9])g\.", instance.get("profile") or "")
    return int(size[1]) if size else 1


def _fill_total_memory(row: Row) -> None:
    """If the row lacks its total memory, set that to used + free + reserved, when all three are known."""
    sizes = [row.get(field) for field in _MEMORY_PARTS]
    if row.get("memory_total_bytes") is None and None not in sizes:
        row["memory_total_bytes"] = sum(filter(None, sizes)) or None


def _fill_memory_used_by_instances(row: Row) -> None:
    """If a GPU's row lacks its used memory, set that to the sum over its MIG instances, when all are known."""
    used = [instance["memory_used_bytes"] for instance in row.get("mig", ())]
    if used and None not in used and row.get("memory_used_bytes") is None:
        row["memory_used_bytes"] = sum(used)


def new_xids(rows: dict[int, Row], last_codes: dict[int, int], note: Callable[[str], object]) -> Iterator[Event]:
    """Yield an event for each GPU whose Xid code differs from the one in `last_codes`, and update `last_codes`.

    DCGM keeps reporting a GPU's latest Xid, so a code that is there from the start gets a note and no event.
    """
    for index, row in rows.items():
        code = row.get("last_xid")
        if code is None:
            last_codes.setdefault(index, 0)
            continue
        if code and index not in last_codes:
            note(f"GPU {index} had reported Xid {code} at some time before these readings.")
        elif code and code != last_codes[index]:
            yield Event("xid", index, code)
        last_codes[index] = code
