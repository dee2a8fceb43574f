"""One scrape of dcgm-exporter as a row for each GPU, whether it comes from a file or from Prometheus."""

from collections.abc import Callable, Iterable, Iterator

from gputop.collectors.logs.cells import MAX_CELL_CHARS, Column, Row, row_of, value_or_none, whole, word
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.sweeps import GPU_INSTANCE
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
    "gpu_i_profile": word("profile"),
    "err_code": whole("last_xid"),
}
_MEMORY_PARTS = ("memory_used_bytes", "memory_free_bytes", "memory_reserved_bytes")


def facts_of(labels: Iterable[tuple[str, str]]) -> Row:
    return row_of((_LABELS[name.lower()], value) for name, value in labels if name.lower() in _LABELS)


def rows_of(cells: Iterable[Cell]) -> dict[int, Row]:
    """With MIG, power and temperature are the whole GPU's, and memory and activity an instance's."""
    rows: dict[int, Row] = {}
    instances: dict[tuple[int, int], Row] = {}
    for metric, column, facts, text in cells:
        index, instance = facts["index"], facts.get("gpu_instance")
        row = rows.get(index) or rows.setdefault(index, dict(facts))
        if instance is not None:
            row["mig_mode"] = True
            part = instances.setdefault((index, instance), {"gpu_instance": instance, "profile": facts.get("profile")})
            row = part if "_PROF_" in metric or "_FB_" in metric else row
        if row.get(column.field) is None:
            row[column.field] = value_or_none(column, text[: MAX_CELL_CHARS + 1])
    for row in (*rows.values(), *instances.values()):
        if row.get("memory_total_bytes") is None and None not in (sizes := [row.get(field) for field in _MEMORY_PARTS]):
            row["memory_total_bytes"] = sum(filter(None, sizes)) or None
    for (index, _), part in instances.items():
        kept = ("gpu_instance", "profile", "memory_used_bytes", "memory_total_bytes")
        rows[index].setdefault("mig", []).append({field: part.get(field) for field in kept})
    for row in rows.values():
        used = [part["memory_used_bytes"] for part in row.get("mig", ())]
        if used and None not in used and row.get("memory_used_bytes") is None:
            row["memory_used_bytes"] = sum(used)
    return rows


def new_xids(rows: dict[int, Row], last: dict[int, int], say: Callable[[str], object]) -> Iterator[Event]:
    """The metric holds the latest Xid for good, so only a change is an event."""
    for index, row in rows.items():
        code = row.get("last_xid")
        if code is None:
            last.setdefault(index, 0)
            continue
        if code and index not in last:
            say(f"GPU {index} had reported Xid {code} at some time before the log began.")
        elif code and code != last[index]:
            yield Event("xid", index, code)
        last[index] = code
