"""Turn what a run of Weights & Biases logged into samples, from whichever kind of file it was read.

W&B's system metrics cover every GPU of the node. It repeats those of the GPUs that the run's process uses under
`gpu.process.N`.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from gputop.collectors.jobs.progress.event_files import WANDB_STEP_KEYS
from gputop.collectors.jobs.progress.rate import RateMeter
from gputop.collectors.logs.cells import PERCENT, WATTS, BoundedCache, Column, Row, row_of
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.lines import MAX_RECORD_CHARS, Diagnostics
from gputop.collectors.logs.records import (
    MAX_COMMAND_CHARS,
    NO_PROCESSES,
    BuildersByHost,
    LogFormat,
    ProcessRecords,
    RawSample,
)
from gputop.privacy.redact import mask_command, printable
from gputop.samples import Placement, Process, Usage
from gputop.samples.progress import OPTIMIZER_STEPS, JobProgress
from gputop.samples.settings import JobSettings
from gputop.settings.resolve import read_settings
from gputop.settings.sources import Invocation, SavedConfig
from gputop.units import MIB

_GPU_KEY = re.compile(r"(?:system[./])?gpu\.(process\.)?(\d{1,3})\.(\w+)(?:/l:(.{1,100}))?")  # a label names a node
_COUNTERS = {
    "smActive": "sm_active",
    "smOccupancy": "sm_occupancy",
    "dramActive": "dram_active",
    **{f"pipe{pipe}Active": f"{pipe.lower()}_active" for pipe in ("Tensor", "Fp64", "Fp32", "Fp16")},
}
_METRICS = {
    "gpu": COLUMNS["utilization.gpu"],
    "memory": COLUMNS["utilization.memory"],  # the memory bus, and not the memory in use
    "memoryAllocatedBytes": COLUMNS["memory.used"].with_default_unit("bytes"),
    "memoryAllocated": Column("memory_used_pct", PERCENT),
    "temp": COLUMNS["temperature.gpu"],
    "powerWatts": COLUMNS["power.draw"],
    "powerPercent": Column("power_limit_share", {"": 1}),  # it may pass 100
    "enforcedPowerLimitWatts": Column("power_limit_w", WATTS),
    "energyJoules": Column("energy_total_j", {"j": 1}),
    "smClock": COLUMNS["clocks.sm"],
    "memoryClock": COLUMNS["clocks.mem"],
    "fanSpeed": COLUMNS["fan.speed"],
    **{
        f"{link}{way}Bytes": COLUMNS[f"{link}.{way.lower()}"].with_default_unit("b/s")
        for link in ("pcie", "nvlink")
        for way in ("Rx", "Tx")
    },
    **{metric: COLUMNS[name].with_default_unit("%") for metric, name in _COUNTERS.items()},
}
_OPTIMIZER_STEP_KEYS = ("train/global_step", "trainer/global_step")  # of Transformers and of Lightning
_WORLD_SIZE_KEYS = ("world_size", "ddp_world_size", "distributed_world_size", "nproc_per_node")
_JOB_ID, _NO_PID = "run@wandb", -1
MIN_DIVISOR_PCT = 10  # a percentage is read to two decimals, so a smaller one gives too rough a total
_WHOLE_NODE = (
    "W&B records all the GPUs of the node. The run's settings and steps are applied only to those that W&B saw its "
    "process on, which may leave out its other ranks."
)
_NO_MEMORY_SIZE = "The file gives the memory in use only as a percentage. With --gpu ID it is read too."
_NOMINAL_MEMORY_SIZE = "The file gives the memory in use as a percentage, which is taken of the GPU's nominal size."
_METADATA = "wandb-metadata.json"
_TOTAL_BYTES = COLUMNS["memory.total"].with_default_unit("bytes")


class WandbRun:
    """What one run has logged so far, during one pass over its file."""

    def __init__(self, log: LogFormat, diagnostics: Diagnostics, name: str | None = None) -> None:
        """`name` tells the run from others in the same file, and takes the place of a host's name."""
        self._builders, self._diagnostics, self._name = BuildersByHost(log, diagnostics), diagnostics, name
        self._keys = BoundedCache(_GPU_KEY.fullmatch)
        self._devices: list[Row] = []  # the name and the memory of each GPU, if the file has them
        self._argv: tuple[str, ...] = ()
        self._command: str | None = None  # masked
        self._config: dict[str, Any] = {}
        self._settings: JobSettings | None = None  # worked out again after a change of the command or the config
        self._steps = LoggedSteps()
        self._stated_total_bytes = log.hints.gpu_memory_bytes
        path = Path(log.source.name)
        if path.suffix == ".wandb" or path.name == "wandb-events.jsonl":  # W&B's own names, so it is in a run's folder
            self._read_metadata(path.parent)

    def set_command(self, program: str, arguments: Iterable[str]) -> None:
        """Store the run's command line. W&B gives the program as the path of a script, or as `-m MODULE`."""
        argv = ("python", *(program.split() if program.startswith("-m ") else [program]), *arguments)
        if sum(map(len, argv)) <= MAX_COMMAND_CHARS:
            self._argv, self._command, self._settings = argv, mask_command(argv), None

    def set_gpus(self, names_and_bytes: Iterable[tuple[object, object]]) -> None:
        """Store the name and the total memory of each of the node's GPUs, in the order of their indices."""
        self._devices = [row_of(zip((COLUMNS["name"], _TOTAL_BYTES), facts)) for facts in names_and_bytes]

    def _read_metadata(self, folder: Path) -> None:
        """Take the command and the GPUs from the wandb-metadata.json of the run in that folder, if it has one."""
        paths = filter(os.path.isfile, (folder / "files" / _METADATA, folder / _METADATA))
        with suppress(StopIteration, OSError, ValueError, RecursionError, TypeError, AttributeError):  # any other form
            with next(paths).open("rb") as file:
                metadata = json.loads(file.read(MAX_RECORD_CHARS))
            gpus = metadata.get("gpu_nvidia") or metadata.get("gpu_devices") or ()
            self.set_gpus((gpu.get("name"), gpu.get("memoryTotal") or gpu.get("memory_total")) for gpu in gpus)
            self.set_command(metadata.get("program"), metadata.get("args") or ())

    def update_config(self, values: Mapping[str, Any]) -> None:
        """Add to the run's config. Its keys are paths with dots, if they are nested."""
        self._config |= {key: value for key, value in values.items() if not key.startswith("_wandb")}
        self._settings = None

    def add_history(self, time_s: float, values: Mapping[str, Any]) -> None:
        """Take the step from the values that the run logged at that time."""
        self._steps.add(time_s, values)

    def raw_samples(self, time_s: float | None, metrics: Mapping[str, Any]) -> list[RawSample]:
        """Return a sample for each node that has a GPU among these system metrics."""
        cells: dict[str | None, dict[int, list[tuple[Column, Any]]]] = defaultdict(lambda: defaultdict(list))
        own_gpus: dict[str | None, set[int]] = defaultdict(set)
        for key, value in metrics.items():
            if (parts := self._keys[key]) and parts[3] in _METRICS and _is_given(value):
                is_of_process, index, metric, node = parts.groups()
                cells[node][int(index)].append((_METRICS[metric], value))
                if is_of_process:
                    own_gpus[node].add(int(index))
        samples = []
        for node, cells_by_gpu in cells.items():
            rows = {index: self._row(index, row_of(gpu_cells)) for index, gpu_cells in cells_by_gpu.items()}
            builder = self._builders.of(printable(node) if node else self._name)
            _, host, gpus, _ = builder.raw_sample(time_s, builder.host(), rows)
            samples.append((time_s, host, gpus, self._job_records(own_gpus[node], set(rows))))
        return samples

    def _row(self, index: int, row: Row) -> Row:
        """Complete a GPU's row with the figures that W&B gives only as percentages, and drop ambiguous counters."""
        row |= self._devices[index] if index < len(self._devices) else {}
        used_bytes, used_pct = row.get("memory_used_bytes"), row.get("memory_used_pct")
        total_bytes = row.get("memory_total_bytes")
        if used_bytes is None and used_pct is not None:
            if not total_bytes:
                total_bytes = row["memory_total_bytes"] = self._stated_total_bytes
                self._diagnostics.note(_NOMINAL_MEMORY_SIZE if total_bytes else _NO_MEMORY_SIZE)
            row["memory_used_bytes"] = total_bytes and round(total_bytes * used_pct / 100)
        elif not total_bytes and used_bytes and (used_pct or 0) >= MIN_DIVISOR_PCT:
            row["memory_total_bytes"] = round(100 * used_bytes / row["memory_used_pct"] / MIB) * MIB
        if not row.get("power_limit_w") and row.get("power_w") and row.get("power_limit_share", 0):
            row["power_limit_w"] = round(100 * row["power_w"] / row["power_limit_share"])
        if 0 < (row.get("sm_active_pct") or 0) <= 1:  # it may be a fraction, as W&B gives when it reads DCGM
            row |= dict.fromkeys(COLUMNS[name].field for name in _COUNTERS.values())
        return row

    def _job_records(self, own_gpus: set[int], all_gpus: set[int]) -> ProcessRecords:
        """Return the run as a job on `own_gpus`, which W&B saw its process on.

        The job is on all the node's GPUs if there is only one, or if its config says that it has as many ranks.
        """
        progress = self._steps.progress()
        if not (own_gpus or self._config or self._argv or progress):
            return NO_PROCESSES
        processes = [Process(_NO_PID, _JOB_ID, self._command, name="the W&B run")]
        if len(all_gpus) > 1 and self._world_size >= len(all_gpus):
            processes = [processes[0]._replace(pid=_NO_PID - rank, rank=rank) for rank in range(len(all_gpus))]
            pairs = zip(processes, sorted(all_gpus))
            placements = [Placement(process.pid, index, attribution="inferred") for process, index in pairs]
        elif len(all_gpus) == 1 and not own_gpus:
            placements = [Placement(_NO_PID, index, attribution="inferred") for index in all_gpus]
        else:
            placements = [Placement(_NO_PID, index) for index in sorted(own_gpus)]
        if len(placements) < len(all_gpus):
            self._diagnostics.note(_WHOLE_NODE)
        return ProcessRecords(
            tuple(processes),
            tuple(Usage(process.pid) for process in processes),
            tuple(placements),
            settings=(self._read_settings(),) if self._config or self._argv else (),
            progress=progress,
        )

    @property
    def _world_size(self) -> float:
        """The number of the run's ranks if its config states that, or else 0."""
        return next(filter(_is_number, map(self._config.get, _WORLD_SIZE_KEYS)), 0) or 0

    def _read_settings(self) -> JobSettings:
        """Return the settings that gputop knows among the run's command line and config."""
        if self._settings is None:
            config = SavedConfig("W&B's log", "W&B config", json.dumps(self._config, indent=0, ensure_ascii=False))
            self._settings = read_settings(_JOB_ID, Invocation([self._argv], saved_configs=[config]))
        return self._settings


class LoggedSteps:
    """A run's step and its rate, by the most telling of the counters that it logs."""

    def __init__(self) -> None:
        self._keys: tuple[str, ...] = (
            WANDB_STEP_KEYS  # the counter in use is the last, after those that would be better
        )
        self._meter = RateMeter()
        self._latest: JobProgress | None = None

    def add(self, time_s: float, values: Mapping[str, Any]) -> None:
        """Record the step among the values that were logged at that time, if it has moved."""
        key = next((key for key in self._keys if _is_number(values.get(key))), None)
        if key is None:
            return
        if key != self._keys[-1]:
            self._keys, self._meter, self._latest = self._keys[: self._keys.index(key) + 1], RateMeter(), None
        step, latest = int(values[key]), self._latest
        if latest and step == latest.step:
            return
        self._meter.add(time_s, step)
        gap_s = time_s - latest.stepped_at_s if latest and latest.stepped_at_s else 0
        self._latest = JobProgress(
            _JOB_ID,
            "W&B",
            step,
            counts=OPTIMIZER_STEPS if key in _OPTIMIZER_STEP_KEYS else None,
            stepped_at_s=round(time_s, 3),
            longest_gap_s=round(max(gap_s, latest.longest_gap_s or 0), 3) if latest else None,
        )

    def progress(self) -> tuple[JobProgress, ...]:
        """Return the record of the latest step with the recent rate, or nothing before the first step."""
        if self._latest is None:
            return ()
        if rate := self._meter.rate():
            steps_per_s = float(f"{rate.steps_per_s:.4g}")
            return (
                self._latest._replace(steps_per_s=steps_per_s, rate_error_pct=rate.error_pct, is_rate_measured=True),
            )
        return (self._latest,)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 2**53


def _is_given(value: object) -> bool:
    """Return whether a metric has a number. Tables fill the metrics that an event lacks with blanks or NaN."""
    return str(value).lstrip()[:1].isdigit()
