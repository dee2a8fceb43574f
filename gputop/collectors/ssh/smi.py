"""Read the CSV that nvidia-smi streams from a host that has no gputop."""

from datetime import datetime, timezone

from gputop import recovery
from gputop.collectors.jobs.process_list import ProcessList
from gputop.collectors.logs.cells import LOST, REQUIRES_RESET, Column, Row, integer_column, record, row_of, text_column
from gputop.collectors.logs.columns import COLUMNS, column_of, name_and_unit
from gputop.collectors.logs.records import MAX_COMMAND_CHARS, MAX_GPUS, MAX_PROCESSES, PID, PROCESS_MEMORY
from gputop.privacy.redact import mask_command, printable
from gputop.samples import Device, Gpu, Health, Host, Placement, Process, Reading, Sample, Usage

# The fields to ask nvidia-smi for. feed.sh drops those that the driver does not know.
FIELDS = (
    "timestamp,index,uuid,name,pci.bus_id,pci.device_id,driver_version,utilization.gpu,utilization.memory,memory.used,"
    "memory.free,memory.total,power.draw,enforced.power.limit,power.default_limit,temperature.gpu,temperature.memory,"
    "fan.speed,pstate,clocks.sm,clocks.mem,clocks.max.sm,clocks.max.mem,clocks_event_reasons.active,"
    "clocks_throttle_reasons.active,pcie.link.gen.current,pcie.link.gen.max,pcie.link.width.current,"
    "pcie.link.width.max,ecc.errors.corrected.volatile.total,ecc.errors.uncorrected.volatile.total,mig.mode.current,"
    "compute_cap,gpu_recovery_action"
)
# The cells of a "#gputop process" line, which the command follows.
_PROCESS_COLUMNS = (
    COLUMNS["uuid"],
    PID,
    PROCESS_MEMORY,
    text_column("slurm_job"),
    integer_column("age_s"),
    text_column("user"),
)


class SmiReader:
    """Gathers nvidia-smi's rows, one for each GPU, into samples."""

    def __init__(self) -> None:
        self._columns: list[Column | None] = []
        self._rows: dict[int, Row] = {}  # of the sample that is being read, by GPU index
        self._gpus: dict[int, Gpu] = {}  # every GPU seen so far, in its latest state
        self._arriving_process_rows: list[Row] = []
        self._process_rows: list[Row] = []  # the last complete list
        self._process_list: ProcessList | None = None  # built from those when a sample needs it
        self._processes: dict[int, Process] = {}

    def add_row(self, line: str, arrived_s: float) -> Sample | None:
        """Read one line of CSV, and return the sample that it completes, if any.

        A sample is complete at the row of the last known GPU, or else when a GPU's index comes round again.
        """
        row = self._parse_row(line)
        if row is None:
            return None
        index = row["index"]
        previous_sample = self.finish_sample(arrived_s) if index in self._rows else None
        self._rows[index] = row
        if previous_sample is None and self._gpus and index >= max(self._gpus):
            return self.finish_sample(arrived_s)
        return previous_sample

    def _parse_row(self, line: str) -> Row | None:
        """Return the values in a GPU's line, or None for any other line. A header line sets the columns."""
        cells = line.split(", ")
        names = [name_and_unit(cell)[0] for cell in cells[:3] if not cell[:1].isdigit()]
        if "index" in names:
            self._columns = list(map(column_of, cells))
            return None
        if len(cells) != len(self._columns):
            return None
        row = row_of((column, cell) for column, cell in zip(self._columns, cells) if column)
        if row.get("index") is None or row["index"] >= MAX_GPUS:
            return None
        row["is_lost"] = bool(LOST.search(line))
        if REQUIRES_RESET in line:
            row["recovery_action"] = row.get("recovery_action") or recovery.RESET
        return row

    def finish_sample(self, arrived_s: float) -> Sample | None:
        """Return the sample for the rows read since the last one, or None if there are none."""
        if not self._rows:
            return None
        rows, self._rows = self._rows, {}
        indices = sorted({*self._gpus, *rows})
        self._gpus = {index: _updated_gpu(self._gpus.get(index), rows.get(index, {})) for index in indices}
        first_row = next(iter(rows.values()))
        time_s = _parse_timestamp(first_row.get("time_s")) or arrived_s
        if self._process_list is None:
            self._process_list = self._build_process_list(time_s)
        processes, usage, placements, _ = self._process_list
        host = Host(driver=first_row.get("driver"))
        return Sample(time_s, host, tuple(self._gpus.values()), processes, usage, placements)

    def add_process(self, line: str) -> None:
        """Read one of feed.sh's process lines: "UUID,PID,MEMORY,SLURM_JOB,AGE USER COMMAND..."."""
        *cells, ps_output = line[:MAX_COMMAND_CHARS].split(",", 4)
        ps_words = ps_output.split()
        age, user, *argv = ps_words if len(ps_words) > 2 else ("", "")  # ps says nothing of a pid that it cannot see
        if len(self._arriving_process_rows) < MAX_PROCESSES:
            row = row_of(zip(_PROCESS_COLUMNS, (*cells, age, user)))
            self._arriving_process_rows.append(row | {"argv": tuple(argv)})

    def finish_process_list(self) -> None:
        """Replace the processes with those added since the last call."""
        self._process_rows, self._arriving_process_rows = self._arriving_process_rows, []
        self._process_list = None

    def _build_process_list(self, time_s: float) -> ProcessList:
        """Turn the process rows into records.

        Their parents are not known, so only processes with the same command, user and Slurm job are taken for one job.
        """
        index_by_uuid = {gpu.device.uuid: index for index, gpu in self._gpus.items() if gpu.device.uuid}
        rows = [row for row in self._process_rows if row.get("pid") and row.get("uuid") in index_by_uuid]
        known, self._processes = self._processes, {}
        job_ids: dict[object, str] = {}
        for row in sorted(rows, key=lambda row: (row["pid"] not in known, row["pid"])):  # so that a job keeps its id
            pid, argv, user, slurm_job = row["pid"], row["argv"], row.get("user"), row.get("slurm_job")
            process = known.get(pid) or _new_process(pid, row.get("age_s"), time_s)
            job_key = (argv, user, slurm_job) if len(argv) > 1 else pid  # a bare `python` is too common to group by
            job = job_ids.setdefault(job_key, process.job)
            command = printable(mask_command(argv)) or None
            self._processes[pid] = process._replace(job=job, command=command, user=user, slurm_job=slurm_job)
        placements = tuple(Placement(row["pid"], index_by_uuid[row["uuid"]], row.get("memory_bytes")) for row in rows)
        return ProcessList(tuple(self._processes.values()), tuple(map(Usage, self._processes)), placements)


def _new_process(pid: int, age_s: int | None, time_s: float) -> Process:
    """Return the record of a process that was `age_s` old at `time_s`, in a job of its own."""
    return Process(pid, f"{pid}@smi", started_s=None if age_s is None else round(time_s - age_s))


def _updated_gpu(previous: Gpu | None, row: Row) -> Gpu:
    """Return a GPU's new state from its row. It is lost if the row says so, or is empty because it was not listed."""
    if not row or row["is_lost"]:
        device = previous.device if previous else record(Device, row)
        return Gpu(device, health=Health(recovery_action=row.get("recovery_action")), status="lost")
    device = previous.device if previous and previous.status == "ok" else record(Device, row)
    return Gpu(device, record(Reading, row), record(Health, row))


def _parse_timestamp(text: str | None) -> float | None:
    """Return one of nvidia-smi's timestamps as Unix time, or None. feed.sh runs it in UTC."""
    try:
        return datetime.fromisoformat((text or "").replace("/", "-")).replace(tzinfo=timezone.utc).timestamp()
    except ValueError:
        return None
