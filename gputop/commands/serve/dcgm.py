"""A GPU's readings under dcgm-exporter's metric names and labels, so that dashboards made for it work."""

from typing import Any

from gputop.collectors.logs.dcgm import BY_METRIC
from gputop.commands.serve.page import Labels, MetricsPage
from gputop.samples import Gpu, MigInstance, Reading

# By the metric's name after "DCGM_FI_".
_HELP_TEXTS = {
    "DEV_GPU_UTIL": "Share of the time in which a kernel ran, in percent.",
    "DEV_MEM_COPY_UTIL": "Share of the time in which memory was read or written, in percent.",
    "DEV_ENC_UTIL": "Load of the video encoder, in percent.",
    "DEV_DEC_UTIL": "Load of the video decoder, in percent.",
    "DEV_FB_USED": "Memory in use, in MiB.",
    "DEV_FB_FREE": "Memory free, in MiB.",
    "DEV_FB_TOTAL": "Memory in all, in MiB.",
    "DEV_FB_RESERVED": "Memory that the driver keeps, in MiB.",
    "DEV_POWER_USAGE": "Power, in watts.",
    "DEV_ENFORCED_POWER_LIMIT": "The power limit that binds, in watts.",
    "DEV_POWER_MGMT_LIMIT_DEF": "The default power limit, in watts.",
    "DEV_TOTAL_ENERGY_CONSUMPTION": "Energy since gputop began, by the driver's counter, in mJ.",
    "DEV_GPU_TEMP": "Temperature, in Celsius.",
    "DEV_MEMORY_TEMP": "Temperature of the memory, in Celsius.",
    "DEV_SLOWDOWN_TEMP": "Temperature at which the GPU slows down, in Celsius.",
    "DEV_FAN_SPEED": "Fan speed, in percent.",
    "DEV_PSTATE": "Performance state; 0 is the highest.",
    "DEV_SM_CLOCK": "SM clock, in MHz.",
    "DEV_MEM_CLOCK": "Memory clock, in MHz.",
    "DEV_MAX_SM_CLOCK": "Highest SM clock, in MHz.",
    "DEV_MAX_MEM_CLOCK": "Highest memory clock, in MHz.",
    "DEV_CLOCKS_EVENT_REASONS": "What holds the clocks down, as NVML's bit mask.",
    "DEV_CLOCK_THROTTLE_REASONS": "What holds the clocks down, under the older name.",
    "DEV_ECC_SBE_VOL_TOTAL": "Corrected ECC errors since the driver was loaded.",
    "DEV_ECC_DBE_VOL_TOTAL": "Uncorrected ECC errors since the driver was loaded.",
    "DEV_ROW_REMAP_FAILURE": "1 if a bad row of memory could not be replaced.",
    "DEV_ROW_REMAP_PENDING": "1 if a bad row of memory waits for a reset.",
    "DEV_PCIE_REPLAY_COUNTER": "PCIe packets that were sent again.",
    "DEV_PCIE_LINK_GEN": "PCIe generation in use.",
    "DEV_PCIE_LINK_WIDTH": "PCIe lanes in use.",
    "DEV_PCIE_MAX_LINK_GEN": "Highest PCIe generation.",
    "DEV_PCIE_MAX_LINK_WIDTH": "Most PCIe lanes.",
    "DEV_MIG_MODE": "1 if MIG is on.",
    "DEV_XID_ERRORS": "The latest Xid since gputop began.",
    "PROF_SM_ACTIVE": "Share of cycles in which an SM had a warp, 0 to 1.",
    "PROF_SM_OCCUPANCY": "Share of the SMs' room for warps in use, 0 to 1.",
    "PROF_PIPE_TENSOR_ACTIVE": "Activity of the tensor cores, 0 to 1.",
    "PROF_DRAM_ACTIVE": "Activity of the memory interface, 0 to 1.",
    **{f"PROF_PIPE_FP{bits}_ACTIVE": f"Activity of the FP{bits} units, 0 to 1." for bits in (64, 32, 16)},
    "PROF_PCIE_RX_BYTES": "PCIe traffic to the GPU, in bytes a second.",
    "PROF_PCIE_TX_BYTES": "PCIe traffic from the GPU, in bytes a second.",
    "PROF_NVLINK_RX_BYTES": "NVLink traffic to the GPU, in bytes a second.",
    "PROF_NVLINK_TX_BYTES": "NVLink traffic from the GPU, in bytes a second.",
}
_COUNTERS = (
    "DEV_TOTAL_ENERGY_CONSUMPTION",
    "DEV_ECC_SBE_VOL_TOTAL",
    "DEV_ECC_DBE_VOL_TOTAL",
    "DEV_PCIE_REPLAY_COUNTER",
)
_PER_MIG_INSTANCE = ("DEV_FB_USED", "DEV_FB_FREE", "DEV_FB_TOTAL", "DEV_FB_RESERVED")

Values = dict[str, Any]  # by the names of the fields of a sample's records


def _gpu_values(gpu: Gpu) -> Values:
    """Return a GPU's reading, health and identity in one dictionary, with the memory that the driver reserves."""
    reading = gpu.reading or Reading()
    values = reading._asdict() | gpu.health._asdict() | gpu.device._asdict()
    total, used, free = gpu.device.memory_total_bytes, reading.memory_used_bytes, reading.memory_free_bytes
    if total is not None and used is not None and free is not None:
        values["memory_reserved_bytes"] = max(total - used - free, 0)
    return values


def _instance_values(instance: MigInstance) -> Values:
    """Return a MIG instance's fields, with its free memory."""
    total, used = instance.memory_total_bytes, instance.memory_used_bytes
    return instance._asdict() | {"memory_free_bytes": None if total is None or used is None else total - used}


def _add_metric(page: MetricsPage, short_name: str, labels: Labels, values: Values) -> None:
    """Add one series of a DCGM metric, unless its value is unknown.

    BY_METRIC, the table for reading DCGM's logs, names the field and has the factors from DCGM's units to gputop's.
    Dividing by the factor converts back.
    """
    name = f"DCGM_FI_{short_name}"
    column = BY_METRIC[name]
    value = values.get(column.field)
    if value is None:
        return
    if column.units:  # the factor for a value written with no unit, or else for the metric's only unit
        value /= column.units.get("", next(iter(column.units.values())))
    page.add(name, _HELP_TEXTS[short_name], labels, value, is_counter=short_name in _COUNTERS)


def add_dcgm_metrics(
    page: MetricsPage, gpu: Gpu, driver: str | None, energy_total_j: float | None, last_xid: int | None
) -> None:
    """Add a GPU's DCGM metrics. As in dcgm-exporter, memory under MIG is given for each instance instead."""
    device = gpu.device
    labels = {
        "gpu": device.index,
        "UUID": device.uuid,
        "pci_bus_id": device.bus_id,
        "device": None if device.minor is None else f"nvidia{device.minor}",
        "modelName": device.name,
        "DCGM_FI_DRIVER_VERSION": driver,
    }
    values = _gpu_values(gpu) | {"energy_total_j": energy_total_j, "last_xid": last_xid}
    for short_name in _HELP_TEXTS:
        if gpu.mig and short_name in _PER_MIG_INSTANCE:
            for instance in gpu.mig:
                instance_labels = labels | {"GPU_I_PROFILE": instance.profile, "GPU_I_ID": instance.gpu_instance}
                _add_metric(page, short_name, instance_labels, _instance_values(instance))
        else:
            _add_metric(page, short_name, labels, values)
