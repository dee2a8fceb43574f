"""What every source yields: one frozen `Sample` per host per tick.

Unknown is None. Values are rounded where they are collected, so a snapshot gives back exactly what was seen.
Snapshots store these field names, so add fields with a default, and never rename one.
"""

from collections.abc import Container, Iterable
from typing import Any, Literal, NamedTuple

from gputop.samples.progress import JobProgress
from gputop.samples.settings import JobSettings
from gputop.samples.stacks import JobStacks

Status = Literal["ok", "stale", "lost"]
HostStatus = Literal["ok", "connecting", "stale", "lost"]

THROTTLE_REASONS = {  # by their bit in `Reading.throttle_mask`
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "power_brake",
    0x100: "display_clocks",
    0x200: "board_limit",
    0x400: "reliability",
}  # without 0x1, which only says that the GPU is idle
SMI_SLOWDOWNS = {  # the same bits, by the names that nvidia-smi prints
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
THERMAL_SLOWDOWN = 0x20 | 0x40
POWER_CAP, POWER_BRAKE = 0x4, 0x8 | 0x80
FAULT_SLOWDOWN = THERMAL_SLOWDOWN | POWER_BRAKE  # the power cap is normal under load, and these are not
DESKTOP_APP_BYTES = 2**30  # browsers and compositors open a small compute context too


def throttle_names(mask: int) -> list[str]:
    """Return the names of the throttle reasons whose bits are set in `mask`."""
    return [name for bit, name in THROTTLE_REASONS.items() if mask & bit]


class Origin(NamedTuple):
    """Where a series of samples comes from, and what the user stated about the job. It never changes in a series."""

    simulated: bool = False
    clock_assumed: bool = False  # the source had no timestamps, so gputop made up the times
    about: str | None = None  # a description of the session, for the user to read
    attached_pid: int | None = None
    usd_per_hour: float | None = None
    batch_size: int | None = None
    precision: str | None = None
    log_format: str | None = None  # set if the samples were read from another tool's log
    recorded_by: str | None = None  # the version of gputop that recorded it, if not this one
    fleet: bool = False  # the samples of several hosts are interleaved, each host's in order
    interval_unknown: bool = False  # a log with no clock and no --interval: its times count readings, not seconds
    date_order_unknown: bool = False  # a log whose dates may be day first or month first, and no --date-order


class Host(NamedTuple):
    """The identity of a machine and, for a remote one, the state of the connection to it."""

    name: str | None = None
    driver: str | None = None
    cuda: str | None = None
    cpus: int | None = None
    memory_total_bytes: int | None = None
    utc_offset_s: int = 0
    slurm_job: str | None = None  # the allocation that gputop itself ran in, or that --slurm-job named
    status: HostStatus = "ok"  # of the connection; always ok for the local machine
    reason: str | None = None  # why the status is not ok, for the user to read
    via: str | None = None  # how a remote host is read: ssh, ssh+nvidia-smi, srun, prometheus
    slurm_ends_s: float | None = None  # when `slurm_job` reaches its time limit
    simulated: bool = False  # in a fleet, whose origin may be written before this host has answered
    work_has_left: bool = False  # it is not ok only because the watched job or pods no longer run there
    has_other_gpus: bool = False  # the watched job is on none of its GPUs, so those are left out of the sample
    rented_from: str | None = None  # the provider, if the host shows that it is rented by the hour

    @property
    def may_omit_gpus(self) -> bool:
        """Whether a healthy GPU can vanish from the samples, as when it stops matching a Prometheus selector."""
        return self.via == "prometheus"


class HostLoad(NamedTuple):
    """A host's CPU, memory, disk and network use at one tick."""

    cpu_pct: float | None = None
    iowait_pct: float | None = None
    memory_used_bytes: int | None = None
    disk_read_mibs: float | None = None
    disk_write_mibs: float | None = None
    net_rx_mibs: float | None = None
    net_tx_mibs: float | None = None


class Device(NamedTuple):
    """A GPU's identity."""

    index: int  # type: ignore[assignment]
    uuid: str | None = None
    name: str | None = None
    pci_device_id: str | None = None
    bus_id: str | None = None
    minor: int | None = None
    memory_total_bytes: int | None = None
    compute_capability: float | None = None
    max_sm_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    max_pcie_gen: int | None = None
    max_pcie_width: int | None = None
    slowdown_temperature_c: int | None = None
    virtual: bool | None = None
    default_power_limit_w: float | None = None
    unified_memory: bool | None = None  # it has no memory of its own and uses the host's, as GB10 and Jetson do
    c2c: bool | None = None  # NVLink-C2C joins it to the CPU, so that its PCIe link carries no data


class Reading(NamedTuple):
    """A GPU's load at one tick."""

    util_pct: float | None = None
    util_samples_pct: tuple[int, ...] = ()  # the driver's own samples since the last reading
    memory_bus_pct: float | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    power_w: float | None = None
    energy_j: float | None = None  # since the last reading
    temperature_c: float | None = None
    sm_clock_mhz: float | None = None
    throttle_mask: int | None = None
    pcie_rx_mibs: float | None = None
    pcie_tx_mibs: float | None = None
    nvlink_rx_mibs: float | None = None
    nvlink_tx_mibs: float | None = None
    sm_active_pct: float | None = None
    occupancy_pct: float | None = None
    tensor_pct: float | None = None
    dram_pct: float | None = None
    fp64_pct: float | None = None
    fp32_pct: float | None = None
    fp16_pct: float | None = None
    util_samples_age_ms: int | None = None  # how long before this reading the last of `util_samples_pct` ended

    @property
    def mean_util_pct(self) -> float | None:
        """The mean of the driver's own utilization samples, or `util_pct` if there are none.

        The samples cover the whole interval, while `util_pct` may cover only a sixth of it.
        """
        samples = self.util_samples_pct
        return sum(samples) / len(samples) if samples else self.util_pct


class Health(NamedTuple):
    """A GPU's settings, link state and error counts. They change seldom, so they are read less often than its load."""

    power_limit_w: float | None = None
    pstate: int | None = None
    memory_clock_mhz: float | None = None
    memory_temperature_c: float | None = None
    fan_pct: float | None = None
    encoder_pct: float | None = None
    decoder_pct: float | None = None
    pcie_gen: int | None = None
    pcie_width: int | None = None
    pcie_replays: int | None = None
    nvlinks: int | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    mig_mode: bool | None = None
    recovery_action: str | None = None  # what the driver says that the GPU needs, such as a reset


class MigInstance(NamedTuple):
    """One slice of a GPU in Multi-Instance GPU mode."""

    gpu_instance: int
    compute_instance: int | None = None
    uuid: str | None = None
    profile: str | None = None
    sms: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None


class Gpu(NamedTuple):
    """One GPU at one tick. It has a reading only while its status is ok."""

    device: Device
    reading: Reading | None = None
    health: Health = Health()
    status: Status = "ok"
    mig: tuple[MigInstance, ...] = ()


class Process(NamedTuple):
    """The fixed facts of a process on a GPU, or of its launcher. Dataloader workers count as part of their parent."""

    pid: int
    job: str
    command: str | None = None  # masked; None where the pid is not visible from here
    user: str | None = None
    started_s: float | None = None
    ancestors: tuple[int, ...] = ()  # the parent first
    worker_pids: tuple[int, ...] = ()
    rank: int | None = None
    container: str | None = None
    slurm_job: str | None = None
    git_commit: str | None = None  # checked out in its job's working folder when the job was first seen
    group: str | None = None  # processes with the same one, on whichever hosts, are one job
    name: str | None = None  # for a job known only from a scheduler's labels, whose `pid` is a made-up negative number
    traits: str | None = None  # stands in for a private command, as "python-program training batch_size=32"

    @property
    def known_pid(self) -> int | None:
        """The real pid, or None for a job that is known only from a scheduler's labels."""
        return self.pid if self.pid >= 0 else None

    @property
    def label(self) -> str:
        """A short name for use in a sentence: "pid 123", or the job's name if there is no real pid."""
        return f"pid {self.pid}" if self.pid >= 0 else self.name or self.job


class Usage(NamedTuple):
    """The CPU, memory and disk use of a process and its workers. 100% is one core."""

    pid: int
    cpu_pct: float | None = None
    rss_bytes: int | None = None
    workers: int | None = None  # its child processes; only the dataloader's, if those can be told apart
    workers_cpu_pct: float | None = None
    busy_workers: int | None = None  # workers that use most of a core, or would if one were free
    cores: float | None = None  # what its affinity and CPU quota allow
    quota_cores: float | None = None  # the quota alone, where there is one
    throttled_pct: float | None = None  # the share of the cgroup's periods in which the CPU quota ran out
    blocked: int | None = None  # how many of these processes are in uninterruptible sleep, waiting for storage
    write_mibs: float | None = None  # by the process itself
    compiler_cpu_pct: float | None = None  # of its children that are compilers, which are not counted as workers


class Placement(NamedTuple):
    """One process's use of one GPU.

    `attribution` says how gputop knows that the process is on that GPU: from the driver, by inference, from its own
    probe inside the process, or from a scheduler. A "candidate" is a guess among several processes.
    """

    pid: int
    gpu: int
    memory_bytes: int | None = None
    util_pct: float | None = None
    kind: Literal["compute", "graphics", "compute+graphics", "mps"] = "compute"
    attribution: Literal["driver", "inferred", "candidate", "probe", "scheduler"] = "driver"
    gpu_instance: int | None = None

    @property
    def only_draws(self) -> bool:
        """Whether the process only renders graphics, as a desktop or a browser does."""
        is_small = (self.memory_bytes or 0) < DESKTOP_APP_BYTES
        return self.kind == "graphics" or (self.kind == "compute+graphics" and is_small)


class EarlierModel(NamedTuple):
    """The set-up and step timings of a model that a process ran before it moved on to another model.

    The fields are those of ProbeFacts and ProbeCounts. Snapshots store them by position, so new ones go at the end.
    """

    model_number: int
    steps: int = 0
    timed_steps: int = 0
    timed_s: float | None = None
    data_wait_s: float | None = None
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    paused_s: float | None = None
    samples: int | None = None
    tokens: int | None = None
    workload: str | None = None
    device: str | None = None
    batch_size: int | None = None
    batch_shape: tuple[int, ...] = ()
    accumulation_steps: int | None = None
    workers: int | None = None
    precision: str | None = None
    autocast: bool | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    flops_per_step: float | None = None
    flops_unknown_reason: str | None = None


class ProbeFacts(NamedTuple):
    """A PyTorch process's set-up, as reported by the probe: gputop's code that runs inside the process.

    If the process has run several models in turn, this describes the latest.
    """

    pid: int
    torch: str | None = None
    device: str | None = None  # its kind: cuda, cpu
    gpu_uuid: str | None = None
    rank: int | None = None
    world_size: int | None = None
    workload: str | None = None  # train or infer
    batch_size: int | None = None  # what one forward pass takes
    batch_shape: tuple[int, ...] = ()
    accumulation_steps: int | None = None
    workers: int | None = None  # of the DataLoader that feeds the steps; unknown if none does
    pin_memory: bool | None = None
    persistent_workers: bool | None = None
    precision: str | None = None  # of the matrix products: fp64, fp32, tf32, fp16, bf16...
    parameter_dtype: str | None = None
    autocast: bool | None = None
    tf32: bool | None = None  # allowed in matrix products
    cudnn_benchmark: bool | None = None
    compiled: bool | None = None
    optimizer: str | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    parameter_bytes: int | None = None
    gradient_bytes: int | None = None
    optimizer_bytes: int | None = None
    flops_per_step: float | None = None  # in this process
    threads: int | None = None  # that torch computes on
    fault: str | None = None  # why the probe switched itself off
    flops_unknown_reason: str | None = None
    model_number: int | None = None  # among the models that the process has taken steps with in turn, from 1
    earlier_models: tuple[EarlierModel, ...] = ()  # the last few of those, oldest first


class ProbeCounts(NamedTuple):
    """The running totals of the probe, which is gputop's code that times steps inside a PyTorch process.

    A step is an optimizer step, or one pass of an inference loop. The first steps are warm-up and are not timed. The
    fields from `timed_s` to `tokens` are sums over the timed steps.
    """

    steps: int = 0
    timed_steps: int = 0
    timed_s: float | None = None
    data_wait_s: float | None = None
    epoch_wait_s: float | None = None  # the part of `data_wait_s` spent waiting for a loader's first batch
    forward_s: float | None = None
    backward_s: float | None = None
    optimizer_s: float | None = None
    cpu_s: float | None = None  # of all the process's threads, without its workers
    data_cpu_s: float | None = None  # the CPU time that the training thread uses while it fetches a batch
    samples: int | None = None
    tokens: int | None = None
    paused_s: float | None = None  # the time between timed steps, as for evaluation or saving
    allocated_peak_bytes: int | None = None
    reserved_peak_bytes: int | None = None
    rss_peak_bytes: int | None = None
    allocator_retries: int | None = None
    out_of_memory_errors: int | None = None
    ended: bool = False  # this is its last report
    mask_tokens: int | None = None  # in the attention masks of a sample of the batches
    padding_tokens: int | None = None  # those of them that are padding
    excess_padding_tokens: int | None = None  # the padding that lies beyond the longest sequence of its batch


class Probe(NamedTuple):
    """The latest report from gputop's probe, the code that it runs inside a PyTorch process to time its steps."""

    facts: ProbeFacts
    counts: ProbeCounts = ProbeCounts()

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether this report is from one of `pids`. `jobs` is there to match `Server.belongs_to`."""
        return self.facts.pid in pids


class ServerFacts(NamedTuple):
    """What an inference server's metrics say of its set-up."""

    url: str  # without credentials
    engine: str  # vLLM or SGLang
    model: str | None = None
    job: str | None = None  # the id of the job that runs the server, if that is certain
    is_local: bool = False  # it may be on this host's GPUs, even if its job is not known
    replicas: int | None = None  # engines, each with a cache and a queue of its own
    kv_cache_tokens: int | None = None  # of one replica
    kv_cache_dtype: str | None = None
    kv_cache_bytes: int | None = None  # on one GPU
    weights_bytes: int | None = None  # on one GPU
    memory_share_pct: float | None = None  # the share of a GPU's memory that it is told to reserve
    context_tokens: int | None = None
    first_token_edges_us: tuple[int, ...] = ()  # a histogram's upper bucket edges, without the last, infinite one
    token_gap_edges_us: tuple[int, ...] = ()
    prompt_edges_tokens: tuple[int, ...] = ()


class ServerCounts(NamedTuple):
    """One reading of an inference server's metrics. The fields from `preemptions` on are totals since it started."""

    read_s: float | None = None
    reason: str | None = None  # why there is no reading
    asleep: bool = False
    kv_cache_pct: float | None = None  # of the fullest replica
    running: int | None = None
    waiting: int | None = None
    preemptions: int | None = None
    requests: int | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    first_tokens: tuple[int, ...] = ()  # this and the next two are histograms: a count per bucket, not cumulative
    token_gaps: tuple[int, ...] = ()
    prompts: tuple[int, ...] = ()


class Server(NamedTuple):
    """An inference server's set-up and its latest metrics."""

    facts: ServerFacts
    counts: ServerCounts = ServerCounts()

    def belongs_to(self, pids: Container[int], jobs: Container[str]) -> bool:
        """Return whether to keep this server when a sample is filtered to `jobs`. One of no known job is kept."""
        return self.facts.job is None or self.facts.job in jobs


class Event(NamedTuple):
    """An error that the driver or the kernel reported since the last sample."""

    kind: str  # "xid", or "oom-kill": the kernel killed a process because the host ran out of memory
    gpu: int | None = None
    code: int | None = None


class Sample(NamedTuple):
    """Everything that was read from one host at one tick."""

    time_s: float
    host: Host
    gpus: tuple[Gpu, ...] = ()
    processes: tuple[Process, ...] = ()
    usage: tuple[Usage, ...] = ()  # one for each process, in the same order
    placements: tuple[Placement, ...] = ()
    load: HostLoad = HostLoad()
    events: tuple[Event, ...] = ()
    # Each field from here on is a kind of evidence, with a file in advisor/evidence/.
    probes: tuple[Probe, ...] = ()  # each is of one of the processes
    servers: tuple[Server, ...] = ()
    settings: tuple[JobSettings, ...] = ()
    progress: tuple[JobProgress, ...] = ()
    stacks: tuple[JobStacks, ...] = ()

    def on_gpus(self, indices: frozenset[int], with_jobs: Iterable[str] = ()) -> "Sample":
        """Return a copy with only the GPUs at `indices` and the jobs on them.

        The jobs whose ids are in `with_jobs` are kept too, provided that they are on no GPU at all.
        """
        placements = tuple(placed for placed in self.placements if placed.gpu in indices)
        jobs = self._jobs_with(placements)
        if with_jobs:
            jobs |= set(with_jobs) - self._jobs_with(self.placements)
        return self._with_only_jobs(jobs)._replace(
            gpus=tuple(gpu for gpu in self.gpus if gpu.device.index in indices),
            placements=placements,
            events=tuple(event for event in self.events if event.gpu is None or event.gpu in indices),
        )

    def _with_only_jobs(self, jobs: set[str]) -> "Sample":
        """Return a copy with only those jobs' processes, their use of the host, and the evidence on them."""
        pids = {process.pid for process in self.processes if process.job in jobs}
        evidence: dict[str, Any] = {
            field: tuple(record for record in records if record.belongs_to(pids, jobs))
            for field in EVIDENCE_FIELDS
            if (records := getattr(self, field))
        }
        return self._replace(
            processes=tuple(process for process in self.processes if process.pid in pids),
            usage=tuple(usage for usage in self.usage if usage.pid in pids),
            **evidence,
        )

    def _jobs_with(self, placements: Iterable[Placement]) -> set[str]:
        """Return the ids of the jobs that have any of those placements."""
        pids = {placed.pid for placed in placements}
        return {process.job for process in self.processes if process.pid in pids}

    def without_gpus(self) -> "Sample":
        """Return a copy with only the host's own figures, and how its jobs ended. It marks the end of a watched job."""
        events = tuple(event for event in self.events if event.gpu is None)
        return Sample(self.time_s, self.host, load=self.load, events=events, progress=self.progress)

    def jobs_of(self, pid: int) -> set[str]:
        """Return the ids of the jobs that `pid` is part of or, if it is a wrapper script, that it started."""
        own = {process.job for process in self.processes if pid == process.pid or pid in process.worker_pids}
        return own or {process.job for process in self.processes if pid in process.ancestors}


EVIDENCE_FIELDS = Sample._fields[Sample._fields.index("probes") :]
