"""nvidia-smi's CSV as it is written, for a host that has no gputop."""

from datetime import datetime, timezone
from typing import Any

from gputop import recovery
from gputop.collectors.logs.cells import LOST, REQUIRES_RESET, Column, Row, record, row_of, whole, word
from gputop.collectors.logs.columns import COLUMNS, column_of, name_and_unit
from gputop.collectors.logs.sweeps import MAX_COMMAND_CHARS, MAX_GPUS, MAX_PROCESSES, PID, PROCESS_MEMORY
from gputop.privacy.redact import mask_command, printable
from gputop.samples import Device, Gpu, Health, Host, Placement, Process, Reading, Sample, Usage

# feed.sh drops those that the driver does not know.
FIELDS = (
    "timestamp,index,uuid,name,pci.bus_id,pci.device_id,driver_version,utilization.gpu,utilization.memory,memory.used,"
    "memory.free,memory.total,power.draw,enforced.power.limit,power.default_limit,temperature.gpu,temperature.memory,"
    "fan.speed,pstate,clocks.sm,clocks.mem,clocks.max.sm,clocks.max.mem,clocks_event_reasons.active,"
    "clocks_throttle_reasons.active,pcie.link.gen.current,pcie.link.gen.max,pcie.link.width.current,"
    "pcie.link.width.max,ecc.errors.corrected.volatile.total,ecc.errors.uncorrected.volatile.total,mig.mode.current,"
    "compute_cap,gpu_recovery_action"
)
_PROCESS = (COLUMNS["uuid"], PID, PROCESS_MEMORY, word("slurm_job"), whole("age_s"), word("user"))


def _time_s(stamp: str | None) -> float | None:
    try:
        return datetime.fromisoformat((stamp or "").replace("/", "-")).replace(tzinfo=timezone.utc).timestamp()
    except ValueError:
        return None


class SmiReader:
    """A sweep is given as its last GPU's row comes, or else as the next sweep begins."""

    def __init__(self) -> None:
        self._columns: list[Column | None] = []
        self._values: dict[int, Row] = {}  # by GPU, its last row
        self._swept: list[int] = []
        self._gpus: dict[int, Gpu] = {}
        self._listing: list[Row] = []
        self._listed: list[Row] = []
        self._processes: dict[int, Process] = {}
        self._census: tuple[Any, ...] | None = None

    def add_row(self, line: str, arrived_s: float) -> Sample | None:
        cells = line.split(", ")
        if any(name_and_unit(cell)[0] == "index" for cell in cells[:3] if not cell[:1].isdigit()):
            self._columns = list(map(column_of, cells))
            return None
        if len(cells) != len(self._columns):
            return None
        row = row_of((column, cell) for column, cell in zip(self._columns, cells) if column)
        if (index := row.get("index")) is None or index >= MAX_GPUS:
            return None
        row["is_lost"] = bool(LOST.search(line))
        if REQUIRES_RESET in line:
            row["recovery_action"] = row.get("recovery_action") or recovery.RESET
        sample = self.sweep(arrived_s) if index in self._swept else None
        self._swept.append(index)
        self._values[index] = row
        return sample or (self.sweep(arrived_s) if self._gpus and index >= max(self._gpus) else None)

    def sweep(self, arrived_s: float) -> Sample | None:
        """A GPU that has left the listing is lost."""
        if not self._swept:
            return None
        rows, self._swept = {index: self._values[index] for index in self._swept}, []
        for index in sorted({*self._gpus, *rows}):
            before, row = self._gpus.get(index), rows.get(index)
            if row is None or row["is_lost"]:
                device = before.device if before else record(Device, row or {})
                health = Health(recovery_action=row.get("recovery_action") if row else None)
                self._gpus[index] = Gpu(device, health=health, status="lost")
            else:
                device = before.device if before and before.status == "ok" else record(Device, row)
                self._gpus[index] = Gpu(device, record(Reading, row), record(Health, row))
        first = next(iter(rows.values()))
        time_s = _time_s(first.get("time_s")) or arrived_s
        self._census = self._census or self._take_census(time_s)
        gpus = tuple(self._gpus[index] for index in sorted(self._gpus))
        return Sample(time_s, Host(driver=first.get("driver")), gpus, *self._census)

    def add_process(self, line: str) -> None:
        *cells, facts = line[:MAX_COMMAND_CHARS].split(",", 4)
        age, user, *argv = facts.split() if len(facts.split()) > 2 else ("", "")
        if len(self._listing) < MAX_PROCESSES:
            self._listing.append(row_of(zip(_PROCESS, (*cells, age, user))) | {"argv": tuple(argv)})

    def end_listing(self) -> None:
        self._listed, self._listing, self._census = self._listing, [], None

    def _take_census(self, time_s: float) -> tuple[Any, ...]:
        """Who started whom is not known. Only the same whole command of the same user is taken for one job."""
        indices = {gpu.device.uuid: index for index, gpu in self._gpus.items() if gpu.device.uuid}
        rows = [row for row in self._listed if row.get("pid") and row.get("uuid") in indices]
        known, self._processes = self._processes, {}
        jobs: dict[object, str] = {}
        for row in sorted(rows, key=lambda row: (row["pid"] not in known, row["pid"])):
            pid, argv, user, age_s = row["pid"], row["argv"], row.get("user"), row.get("age_s")
            before = known.get(pid) or Process(
                pid, f"{pid}@smi", started_s=None if age_s is None else round(time_s - age_s)
            )
            job = jobs.setdefault((argv, user, row.get("slurm_job")) if len(argv) > 1 else pid, before.job)
            command = printable(mask_command(argv)) or None
            self._processes[pid] = before._replace(job=job, command=command, user=user, slurm_job=row.get("slurm_job"))
        placements = tuple(Placement(row["pid"], indices[row["uuid"]], row.get("memory_bytes")) for row in rows)
        return tuple(self._processes.values()), tuple(map(Usage, self._processes)), placements
