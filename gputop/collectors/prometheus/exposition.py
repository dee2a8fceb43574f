"""The metrics that `gputop serve` publishes besides DCGM's. `--prometheus` reads them back by the same tables."""

from typing import NamedTuple

from gputop.units import MIB


class FieldGauge(NamedTuple):
    """A gauge that holds one numeric field of a sample's record."""

    metric: str
    field: str  # in gputop.samples
    about: str  # the metric's help text
    unit: float = 1  # the metric's value is the field's multiplied by this


HOST_INFO, GPU_INFO, GPU_STATUS = "gputop_host_info", "gputop_gpu_info", "gputop_gpu_status"
PROCESS_INFO, PLACEMENT_INFO = "gputop_process_info", "gputop_process_gpu_info"
PRICE = "gputop_gpu_price_dollars_per_hour"
SIMULATED = "simulated"  # a label, on every series or on none

# The labels of the info metrics, with the field of each. Prometheus has its own `job`, and Kubernetes `container`.
HOST_LABELS = {"cuda": "cuda"}
GPU_LABELS = {"pci_device_id": "pci_device_id", "compute_capability": "compute_capability"}
PROCESS_LABELS = {name: name for name in ("user", "traits", "rank", "slurm_job")} | {
    "job_id": "job",
    "job_group": "group",
    "container_id": "container",
}
PLACEMENT_LABELS = {"kind": "kind", "attribution": "attribution", "gpu_instance": "gpu_instance"}

# The gauges for the fields of each record: Host, HostLoad, Device, Health, Process, Usage and Placement.
OF_HOST = (
    FieldGauge("gputop_host_cpus", "cpus", "Logical cores of the host."),
    FieldGauge("gputop_host_memory_size_bytes", "memory_total_bytes", "Memory of the host."),
)
OF_LOAD = (
    FieldGauge("gputop_host_cpu_ratio", "cpu_pct", "Share of all cores in use.", 0.01),
    FieldGauge("gputop_host_iowait_ratio", "iowait_pct", "Share of all cores that wait for storage.", 0.01),
    FieldGauge("gputop_host_memory_used_bytes", "memory_used_bytes", "Host memory in use."),
    FieldGauge("gputop_host_disk_read_bytes_per_second", "disk_read_mibs", "Reads from local disks.", MIB),
    FieldGauge("gputop_host_disk_write_bytes_per_second", "disk_write_mibs", "Writes to local disks.", MIB),
    FieldGauge("gputop_host_network_receive_bytes_per_second", "net_rx_mibs", "Network traffic in.", MIB),
    FieldGauge("gputop_host_network_transmit_bytes_per_second", "net_tx_mibs", "Network traffic out.", MIB),
)
OF_DEVICE = (FieldGauge("gputop_gpu_memory_size_bytes", "memory_total_bytes", "Memory of the whole GPU, MIG or not."),)
OF_HEALTH = (FieldGauge("gputop_gpu_nvlinks", "nvlinks", "NVLinks that are up."),)
OF_PROCESS = (FieldGauge("gputop_process_start_time_seconds", "started_s", "When the process began, in Unix time."),)
OF_USAGE = (
    FieldGauge("gputop_process_cpu_cores", "cpu_pct", "Cores that the process itself uses.", 0.01),
    FieldGauge("gputop_process_resident_bytes", "rss_bytes", "Host memory of the process and its workers."),
    FieldGauge("gputop_process_workers", "workers", "Its loader workers."),
    FieldGauge("gputop_process_workers_cpu_cores", "workers_cpu_pct", "Cores that its workers use.", 0.01),
    FieldGauge("gputop_process_workers_busy", "busy_workers", "Workers that take most of a core, or would."),
    FieldGauge("gputop_process_allowed_cores", "cores", "Cores that its affinity and CPU quota allow."),
    FieldGauge("gputop_process_quota_cores", "quota_cores", "Its CPU quota."),
    FieldGauge("gputop_process_throttled_ratio", "throttled_pct", "Share of the quota's periods that ran out.", 0.01),
    FieldGauge("gputop_process_blocked", "blocked", "Of it and its workers, those that wait for storage."),
    FieldGauge("gputop_process_write_bytes_per_second", "write_mibs", "What it writes.", MIB),
    FieldGauge("gputop_process_compiler_cpu_cores", "compiler_cpu_pct", "Cores that its compilers use.", 0.01),
)
OF_PLACEMENT = (
    FieldGauge("gputop_process_gpu_memory_bytes", "memory_bytes", "What the process holds on the GPU."),
    FieldGauge("gputop_process_gpu_util_ratio", "util_pct", "Its part in the GPU's utilization.", 0.01),
)
FIGURES = {
    figure.metric: figure
    for table in (OF_HOST, OF_LOAD, OF_DEVICE, OF_HEALTH, OF_PROCESS, OF_USAGE, OF_PLACEMENT)
    for figure in table
}
# The names of all the metrics that `--prometheus` reads.
READ_BACK = (HOST_INFO, GPU_INFO, GPU_STATUS, PROCESS_INFO, PLACEMENT_INFO, *FIGURES)
