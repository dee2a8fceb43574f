"""A recording without what tells whose it is. Only the fields that are listed here are kept."""

from collections import defaultdict
from functools import lru_cache
from typing import Any, TypeVar

from gputop import commandline
from gputop.samples import (
    Device,
    EarlierModel,
    Event,
    Gpu,
    Health,
    Host,
    HostLoad,
    MigInstance,
    Origin,
    Placement,
    Probe,
    ProbeCounts,
    ProbeFacts,
    Process,
    Reading,
    Sample,
    Server,
    ServerCounts,
    ServerFacts,
    Usage,
)

R = TypeVar("R")
HIDDEN = "anonymous"
_KEPT_NAMES: dict[Any, str] = {
    Origin: """simulated clock_assumed attached_pid usd_per_hour batch_size precision log_format recorded_by fleet
        interval_unknown date_order_unknown""",
    Sample: "time_s",
    Host: "driver cuda cpus memory_total_bytes status via slurm_ends_s simulated",
    HostLoad: "cpu_pct iowait_pct memory_used_bytes disk_read_mibs disk_write_mibs net_rx_mibs net_tx_mibs",
    Gpu: "status",
    Device: """index name pci_device_id memory_total_bytes compute_capability max_sm_clock_mhz max_memory_clock_mhz
        max_pcie_gen max_pcie_width slowdown_temperature_c virtual default_power_limit_w unified_memory c2c""",
    Reading: """util_pct util_samples_pct memory_bus_pct memory_used_bytes memory_free_bytes power_w energy_j
        temperature_c sm_clock_mhz throttle_mask pcie_rx_mibs pcie_tx_mibs nvlink_rx_mibs nvlink_tx_mibs sm_active_pct
        occupancy_pct tensor_pct dram_pct fp64_pct fp32_pct fp16_pct""",
    Health: """power_limit_w pstate memory_clock_mhz memory_temperature_c fan_pct encoder_pct decoder_pct pcie_gen
        pcie_width pcie_replays nvlinks ecc_corrected ecc_uncorrected remap_pending remap_failed mig_mode
        recovery_action""",
    MigInstance: "gpu_instance compute_instance profile sms memory_used_bytes memory_total_bytes",
    Process: "pid started_s ancestors worker_pids rank",
    Usage: """pid cpu_pct rss_bytes workers workers_cpu_pct busy_workers cores quota_cores throttled_pct blocked
        write_mibs compiler_cpu_pct""",
    Placement: "pid gpu memory_bytes util_pct kind attribution gpu_instance",
    Event: "kind gpu code",
    ProbeFacts: """pid torch device rank world_size workload batch_size batch_shape accumulation_steps workers
        pin_memory persistent_workers precision parameter_dtype autocast tf32 cudnn_benchmark compiled parameters
        trainable_parameters parameter_bytes gradient_bytes optimizer_bytes flops_per_step threads model_number""",
    EarlierModel: """model_number steps timed_steps timed_s data_wait_s forward_s backward_s optimizer_s paused_s
        samples tokens workload device batch_size batch_shape accumulation_steps workers precision autocast parameters
        trainable_parameters flops_per_step""",
    ProbeCounts: """steps timed_steps timed_s data_wait_s epoch_wait_s forward_s backward_s optimizer_s cpu_s data_cpu_s
        samples tokens paused_s allocated_peak_bytes reserved_peak_bytes rss_peak_bytes allocator_retries
        out_of_memory_errors ended""",
    ServerFacts: """engine is_local replicas kv_cache_tokens kv_cache_dtype kv_cache_bytes weights_bytes
        memory_share_pct context_tokens first_token_edges_us token_gap_edges_us prompt_edges_tokens""",
    ServerCounts: """read_s asleep kv_cache_pct running waiting preemptions requests prompt_tokens output_tokens
        first_tokens token_gaps prompts""",
}
KEPT = {kind: frozenset(names.split()) for kind, names in _KEPT_NAMES.items()}
_OPTIONS = (commandline.workers_option, commandline.batch_option, commandline.accumulation_option)


def _kept(record: R, **stand_ins: Any) -> R:
    kind: Any = type(record)
    if len(KEPT[kind]) == len(kind._fields):
        return record
    return kind(**{name: getattr(record, name) for name in KEPT[kind]}, **stand_ins)  # type: ignore[no-any-return]


def anonymous_origin(origin: Origin) -> Origin:
    return _kept(origin)


def _anonymous_probe(probe: Probe) -> Probe:
    earlier_models = tuple(map(_kept, probe.facts.earlier_models))
    return Probe(_kept(probe.facts, earlier_models=earlier_models), _kept(probe.counts))


class Anonymizer:
    """Hosts, jobs and programs are numbered as they come, so that the rules can still tell them apart."""

    def __init__(self, fleet: bool = False) -> None:
        self._fleet = fleet
        self._hosts: dict[str | None, int] = defaultdict(lambda: len(self._hosts) + 1)
        self._jobs: dict[str, int] = defaultdict(lambda: len(self._jobs) + 1)
        self._groups: dict[str, int] = defaultdict(lambda: len(self._groups) + 1)
        self._programs: dict[str, int] = defaultdict(lambda: len(self._programs) + 1)
        self._servers: dict[str, int] = defaultdict(lambda: len(self._servers) + 1)
        self._process = lru_cache(4096)(self._anonymous_process)

    def anonymous(self, sample: Sample) -> Sample:
        name = f"host-{self._hosts[sample.host.name]}" if self._fleet else None
        return _kept(
            sample,
            host=_kept(sample.host, name=name, slurm_job=sample.host.slurm_job and HIDDEN),
            gpus=tuple(map(self._gpu, sample.gpus)),
            processes=tuple(map(self._process, sample.processes)),
            usage=tuple(map(_kept, sample.usage)),
            placements=tuple(map(_kept, sample.placements)),
            load=_kept(sample.load),
            events=tuple(map(_kept, sample.events)),
            probes=tuple(map(_anonymous_probe, sample.probes)),
            servers=tuple(map(self._server, sample.servers)),
        )

    def command(self, command: str) -> str:
        """Made of fixed words and of numbers alone."""
        program = self._programs[commandline.without_batch(command)]
        words = [f"{HIDDEN}{'::' if commandline.is_python(command) else '-'}{program}"]
        words += commandline.kind_words(command)
        if precision := commandline.stated_precision(command):
            words.append(f"--precision {precision}")
        options = filter(None, (option(command) for option in _OPTIONS))
        words += [f"{name.rpartition('.')[2]}{value}" for name, value in options]  # before a dot is the user's own word
        words += commandline.server_options(command) if commandline.inference_server(command) else ()
        return " ".join(words)

    def _anonymous_process(self, process: Process) -> Process:
        return _kept(
            process,
            job=f"job-{self._jobs[process.job]}",
            command=process.command and self.command(process.command),
            traits=process.traits and commandline.traits(process.traits),
            slurm_job=process.slurm_job and HIDDEN + f"-{self._groups[process.slurm_job]}" * self._fleet,
            group=process.group and f"group-{self._groups[process.group]}",
        )

    def _server(self, server: Server) -> Server:
        facts, counts = server
        job = facts.job and f"job-{self._jobs[facts.job]}"
        billions = commandline.billions_in_name(facts.model or "")
        model = f"{HIDDEN}-{billions:g}B" if billions else None
        return Server(_kept(facts, url=f"server-{self._servers[facts.url]}", job=job, model=model), _kept(counts))

    @staticmethod
    def _gpu(gpu: Gpu) -> Gpu:
        return _kept(
            gpu,
            device=_kept(gpu.device),
            reading=gpu.reading and _kept(gpu.reading),
            health=_kept(gpu.health),
            mig=tuple(map(_kept, gpu.mig)),
        )
