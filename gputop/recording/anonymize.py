"""Remove from samples whatever tells whose they are. A field is kept only if it is listed as public."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, TypeVar

from gputop import commandline
from gputop.advisor.evidence import EVIDENCE_KINDS
from gputop.samples import (
    Device,
    Event,
    Gpu,
    Health,
    Host,
    HostLoad,
    MigInstance,
    Origin,
    Placement,
    Process,
    Reading,
    Sample,
    Usage,
)
from gputop.samples.settings import JobSettings
from gputop.settings.resolve import settings_in

Record = TypeVar("Record")
HIDDEN = "anonymous"
PROCESSES_CACHED = 4096
_PUBLIC_FIELDS: dict[Any, str] = {
    Origin: """simulated clock_assumed attached_pid usd_per_hour batch_size precision log_format recorded_by fleet
        interval_unknown date_order_unknown""",
    Sample: "time_s",
    Host: "driver cuda cpus memory_total_bytes status via slurm_ends_s simulated has_other_gpus rented_from",
    HostLoad: "cpu_pct iowait_pct memory_used_bytes disk_read_mibs disk_write_mibs net_rx_mibs net_tx_mibs",
    Gpu: "status",
    Device: """index name pci_device_id memory_total_bytes compute_capability max_sm_clock_mhz max_memory_clock_mhz
        max_pcie_gen max_pcie_width slowdown_temperature_c virtual default_power_limit_w unified_memory c2c""",
    Reading: """util_pct util_samples_pct memory_bus_pct memory_used_bytes memory_free_bytes power_w energy_j
        temperature_c sm_clock_mhz throttle_mask pcie_rx_mibs pcie_tx_mibs nvlink_rx_mibs nvlink_tx_mibs sm_active_pct
        occupancy_pct tensor_pct dram_pct fp64_pct fp32_pct fp16_pct util_samples_age_ms""",
    Health: """power_limit_w pstate memory_clock_mhz memory_temperature_c fan_pct encoder_pct decoder_pct pcie_gen
        pcie_width pcie_replays nvlinks ecc_corrected ecc_uncorrected remap_pending remap_failed mig_mode
        recovery_action""",
    MigInstance: "gpu_instance compute_instance profile sms memory_used_bytes memory_total_bytes",
    Process: "pid started_s ancestors worker_pids rank",
    Usage: """pid cpu_pct rss_bytes workers workers_cpu_pct busy_workers cores quota_cores throttled_pct blocked
        write_mibs compiler_cpu_pct""",
    Placement: "pid gpu memory_bytes util_pct kind attribution gpu_instance",
    Event: "kind gpu code",
    **{record_type: names for kind in EVIDENCE_KINDS for record_type, names in kind.public_fields.items()},
}
KEPT = {record_type: frozenset(names.split()) for record_type, names in _PUBLIC_FIELDS.items()}


def _keep_public(record: Record, **replacements: Any) -> Record:
    """Return a copy with only the record's public fields and `replacements`. The rest get their defaults."""
    record_type: Any = type(record)
    if len(KEPT[record_type]) == len(record_type._fields):  # every field is public, so none needs replacing
        return record
    copy: Record = record_type(**{name: getattr(record, name) for name in KEPT[record_type]}, **replacements)
    return copy


def anonymous_origin(origin: Origin) -> Origin:
    return _keep_public(origin)


def _anonymous_gpu(gpu: Gpu) -> Gpu:
    return _keep_public(
        gpu,
        device=_keep_public(gpu.device),
        reading=_keep_public(gpu.reading) if gpu.reading else None,
        health=_keep_public(gpu.health),
        mig=tuple(map(_keep_public, gpu.mig)),
    )


def _public_options(settings: JobSettings) -> list[str]:
    """Return options that give a command's precision, workers, batch and accumulation, and say nothing else."""
    words = [f"--precision {settings.value('precision')}"] if settings.get("precision") else []
    given = {option.setting: option.form for option in settings.options if option.is_given}
    for name in ("workers", "batch_size", "accumulation_steps"):
        if settings.get(name):
            option = given.get(name, "").rpartition(".")[2].replace("{}", str(settings.value(name)))  # without `data.`
            words.append(option if commandline.is_setting(option) else f"--{name} {settings.value(name)}")
    return words


class Anonymizer:
    """Anonymizes one recording. Hosts, jobs and programs are numbered, so that advice can still tell them apart."""

    keep_public = staticmethod(_keep_public)

    def __init__(self, fleet: bool = False) -> None:
        self._is_fleet = fleet
        self._numbers: dict[str, dict[str | None, int]] = defaultdict(dict)  # by category, and then by name
        self._cached_anonymous_process = lru_cache(PROCESSES_CACHED)(self._anonymous_process)

    def anonymous(self, sample: Sample) -> Sample:
        """Return a copy of the sample with its private fields dropped or replaced by aliases."""
        host = _keep_public(
            sample.host,
            name=self.alias("host", sample.host.name) if self._is_fleet else None,
            slurm_job=HIDDEN if sample.host.slurm_job else None,
        )
        return _keep_public(
            sample,
            host=host,
            gpus=tuple(map(_anonymous_gpu, sample.gpus)),
            processes=tuple(map(self._cached_anonymous_process, sample.processes)),
            usage=tuple(map(_keep_public, sample.usage)),
            placements=tuple(map(_keep_public, sample.placements)),
            load=_keep_public(sample.load),
            events=tuple(map(_keep_public, sample.events)),
            **{
                kind.field: tuple(kind.anonymize(record, self) for record in getattr(sample, kind.field))
                for kind in EVIDENCE_KINDS
            },
        )

    def alias(self, category: str, name: str | None) -> str:
        """Return a stand-in for a name, such as "job-2", which is the same throughout the recording."""
        return f"{category}-{self._number(category, name)}"

    def command(self, command: str) -> str:
        """Return an anonymous command line, with only the fixed words and numbers that gputop's advice rules look for.

        The program becomes a number, which is the same for commands that differ only in their batch size.
        """
        program_number = self._number("program", commandline.without_batch(command))
        separator = "::" if commandline.is_python(command) else "-"  # the rules take "::" for a Python process title
        words = [f"{HIDDEN}{separator}{program_number}", *commandline.kind_words(command)]
        words += _public_options(settings_in(command))
        if commandline.inference_server(command):
            words += commandline.server_options(command)
        return " ".join(words)

    def _number(self, category: str, name: str | None) -> int:
        """Return the name's number within its category, counting from 1 in order of first appearance."""
        numbers = self._numbers[category]
        return numbers.setdefault(name, len(numbers) + 1)

    def _anonymous_process(self, process: Process) -> Process:
        """Return a copy of the process with stand-ins for its job, command, Slurm job and group."""
        slurm_job = None
        if process.slurm_job:  # Slurm jobs need telling apart only in a recording of several hosts
            number = self._number("group", process.slurm_job)
            slurm_job = f"{HIDDEN}-{number}" if self._is_fleet else HIDDEN
        return _keep_public(
            process,
            job=self.alias("job", process.job),
            command=self.command(process.command) if process.command else process.command,
            # `traits` stands in for a withheld command. It is rebuilt, so that it holds only known words.
            traits=commandline.traits(process.traits) if process.traits else process.traits,
            slurm_job=slurm_job,
            group=self.alias("group", process.group) if process.group else None,
        )
