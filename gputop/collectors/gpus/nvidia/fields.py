"""Tables of the fields that are read from NVML, with the calls that give each one."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import OUT_OF_RANGE, InvalidValue, NvmlCaller
from gputop.plausible import plausible, range_of
from gputop.recovery import action_of_number

Getter = Callable[[Any], Any]  # takes a device's handle, calls NVML, and returns a value
_ALL_ONES = frozenset({-1, 2**32 - 1, 2**64 - 1})  # NVML's "not available", in each width of integer
RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, a name that nvidia-ml-py 12.560 lacks
# Reads a member of one of NVML's structs. pynvml's own attribute access also decodes text, and is ten times slower.
struct_member = object.__getattribute__


class Field:
    """One or more fields of a sample's records, and the alternative NVML calls that give them, the newest first.

    `names` is separated by spaces. With several names, each getter returns a tuple of as many values.
    """

    def __init__(self, names: str, *getters: Getter) -> None:
        self.topic = names.replace(" ", ", ")
        self.getters = getters
        self.ranges = [(name, *range_of(name)) for name in names.split()]  # with the lowest and highest valid value


def read_fields(caller: NvmlCaller, handle: Any, fields: Iterable[Field]) -> dict[str, Any]:
    """Read the fields of a device through NVML, and return by name the values that could be read and are in range.

    One call may give several values, and `field.ranges` has the name and the valid range of each.
    """
    values = {}
    for field in fields:
        result = caller.read(field.topic, handle, *field.getters)
        if result is None:
            continue
        results = result if len(field.ranges) > 1 else (result,)
        for (name, low, high), value in zip(field.ranges, results):
            if type(value) is str or (value is not None and low <= value <= high):
                values[name] = value
            else:
                caller.problems[field.topic] = OUT_OF_RANGE
    return values


def reject_all_ones(result: Any) -> Any:
    """Return an NVML result unchanged, but raise InvalidValue if it is or holds an integer with every bit set.

    A later range check would miss these: a counter has no upper limit, and a flag would just become true.
    """
    result_type = type(result)
    if result_type is int:
        if result in _ALL_ONES:
            raise InvalidValue
    elif result_type is tuple or result_type is list:
        holds_integers = len(result) > 0 and type(result[0]) is int
        if holds_integers and not _ALL_ONES.isdisjoint(result):
            raise InvalidValue
    return result


def latest_valid_timestamp_us() -> float:
    """Return the Unix time, in microseconds, after which a timestamp of NVML's cannot be true: a second from now."""
    return (time.time() + 1) * 1e6


def device_getter(suffix: str, *args: object, convert: Callable[[Any], Any] | None = None) -> Getter:
    """Return a getter that calls nvmlDeviceGet<suffix>(handle, *args), and passes the result through `convert`.

    The function is looked up at each call, because an old pynvml may lack it.
    """
    name = f"nvmlDeviceGet{suffix}"
    if convert is None:
        return lambda handle: reject_all_ones(getattr(nv, name)(handle, *args))
    return lambda handle: convert(reject_all_ones(getattr(nv, name)(handle, *args)))


def field_value_getter(field_id: int, scope: int = 0) -> Getter:
    """Return a getter for one of the NVML_FI_ integers that nvmlDeviceGetFieldValues gives."""

    def read_field_value(handle: Any) -> int:
        (entry,) = nv.nvmlDeviceGetFieldValues(handle, [(field_id, scope)])
        if entry.nvmlReturn:  # the call succeeds even when its entries fail
            raise nv.NVMLError(entry.nvmlReturn)
        is_32_bit = entry.valueType == nv.NVML_VALUE_TYPE_UNSIGNED_INT
        return int(reject_all_ones(entry.value.uiVal if is_32_bit else entry.value.ullVal))

    return read_field_value


def _watts(milliwatts: int) -> float:
    return round(milliwatts / 1000, 1)


def _mibs(kib_per_s: int) -> int:
    """Convert KiB/s to whole MiB/s."""
    return round(kib_per_s / 1024)


def _utilization(rates: Any) -> tuple[int, int]:
    """Return the percent of time for which the GPU, and its memory bus, were busy."""
    return struct_member(rates, "gpu"), struct_member(rates, "memory")


def _memory(info: Any) -> tuple[int | None, int | None, int]:
    """Return the used, free and total bytes. The first two are None if the figures contradict each other."""
    used, free, total = struct_member(info, "used"), struct_member(info, "free"), struct_member(info, "total")
    is_consistent = max(used, free) <= total and plausible("memory_total_bytes", total)
    return (used, free, total) if is_consistent else (None, None, total)


def _pci_ids(pci: Any) -> tuple[str, str]:
    """Return the PCI device id in hex, and the bus id. NVML packs the device id above the 16 bits of the vendor's."""
    return f"{reject_all_ones(pci.pciDeviceId) >> 16:04x}", pci.busId


def _compute_capability(version: tuple[int, int]) -> float:
    major, minor = version
    return float(f"{major}.{minor}")


def _without_period(result: tuple[int, int]) -> int:
    """Return the percentage from NVML's pair of a video engine's utilization and its sampling period."""
    util_pct, _period_us = result
    return util_pct


def _remap_flags(remapped_rows: tuple[int, int, int, int]) -> tuple[bool, bool]:
    """Return whether a remapping of memory rows is pending, and whether one has failed."""
    _corrected, _uncorrected, is_pending, has_failed = remapped_rows
    return bool(is_pending), bool(has_failed)


def _current_mig_mode(modes: tuple[int, int]) -> bool:
    current, _pending = modes
    return bool(current)


def _active_nvlinks(handle: Any) -> int:
    """Return how many of the GPU's NVLinks are up."""
    link_count = min(field_value_getter(nv.NVML_FI_DEV_NVLINK_LINK_COUNT)(handle), nv.NVML_NVLINK_MAX_LINKS)
    states = [reject_all_ones(nv.nvmlDeviceGetNvLinkState(handle, link)) for link in range(link_count)]
    return states.count(nv.NVML_FEATURE_ENABLED)


def _recovery_action(handle: Any) -> str | None:
    """Return what the driver says that the GPU needs, such as a reset, or None if it needs nothing."""
    return action_of_number(field_value_getter(RECOVERY_ACTION_FIELD)(handle))


UUID = Field("uuid", device_getter("UUID"))
NAME = Field("name", device_getter("Name"))
# Version 1 counts the driver's reserve as used, and so disagrees with nvidia-smi.
MEMORY = Field(
    "memory_used_bytes memory_free_bytes memory_total_bytes",
    device_getter("MemoryInfo", nv.nvmlMemory_v2, convert=_memory),
    device_getter("MemoryInfo", convert=_memory),
)

# Read once.
IDENTITY = (
    UUID,
    NAME,
    Field("pci_device_id bus_id", device_getter("PciInfo", convert=_pci_ids)),
    Field("minor", device_getter("MinorNumber")),
    Field("compute_capability", device_getter("CudaComputeCapability", convert=_compute_capability)),
    Field("max_sm_clock_mhz", device_getter("MaxClockInfo", nv.NVML_CLOCK_SM)),
    Field("max_memory_clock_mhz", device_getter("MaxClockInfo", nv.NVML_CLOCK_MEM)),
    Field("max_pcie_gen", device_getter("MaxPcieLinkGeneration")),
    Field("max_pcie_width", device_getter("MaxPcieLinkWidth")),
    Field("slowdown_temperature_c", device_getter("TemperatureThreshold", nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)),
    Field("default_power_limit_w", device_getter("PowerManagementDefaultLimit", convert=_watts)),
    Field(
        "virtual",
        device_getter("VirtualizationMode", convert=lambda mode: mode == nv.NVML_GPU_VIRTUALIZATION_MODE_VGPU),
    ),
    Field("c2c", device_getter("C2cModeInfoV", convert=lambda info: bool(reject_all_ones(info.isC2cEnabled)))),
)

# Read at every poll.
LOAD = (
    Field("util_pct memory_bus_pct", device_getter("UtilizationRates", convert=_utilization)),
    MEMORY,
    Field("power_w", device_getter("PowerUsage", convert=_watts)),
    Field(
        "temperature_c",
        device_getter("TemperatureV", nv.NVML_TEMPERATURE_GPU),
        device_getter("Temperature", nv.NVML_TEMPERATURE_GPU),
    ),
    Field("sm_clock_mhz", device_getter("ClockInfo", nv.NVML_CLOCK_SM)),
    Field("throttle_mask", device_getter("CurrentClocksEventReasons"), device_getter("CurrentClocksThrottleReasons")),
)

# Read every few seconds.
HEALTH = (
    Field(
        "power_limit_w",
        device_getter("EnforcedPowerLimit", convert=_watts),
        device_getter("PowerManagementLimit", convert=_watts),
    ),
    Field("pstate", device_getter("PerformanceState")),
    Field("memory_clock_mhz", device_getter("ClockInfo", nv.NVML_CLOCK_MEM)),
    Field("memory_temperature_c", field_value_getter(nv.NVML_FI_DEV_MEMORY_TEMP)),
    Field("fan_pct", device_getter("FanSpeed")),
    Field("encoder_pct", device_getter("EncoderUtilization", convert=_without_period)),
    Field("decoder_pct", device_getter("DecoderUtilization", convert=_without_period)),
    Field("pcie_gen", device_getter("CurrPcieLinkGeneration")),
    Field("pcie_width", device_getter("CurrPcieLinkWidth")),
    Field("pcie_replays", device_getter("PcieReplayCounter")),
    Field("nvlinks", _active_nvlinks),
    Field("ecc_corrected", device_getter("TotalEccErrors", nv.NVML_MEMORY_ERROR_TYPE_CORRECTED, nv.NVML_VOLATILE_ECC)),
    Field(
        "ecc_uncorrected", device_getter("TotalEccErrors", nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC)
    ),
    Field("remap_pending remap_failed", device_getter("RemappedRows", convert=_remap_flags)),
    Field("mig_mode", device_getter("MigMode", convert=_current_mig_mode)),
    Field("recovery_action", _recovery_action),
)

# Each of these blocks for 20 ms, so they are read with the health fields, and only where GPM does not give them.
PCIE_TRAFFIC = (
    Field("pcie_rx_mibs", device_getter("PcieThroughput", nv.NVML_PCIE_UTIL_RX_BYTES, convert=_mibs)),
    Field("pcie_tx_mibs", device_getter("PcieThroughput", nv.NVML_PCIE_UTIL_TX_BYTES, convert=_mibs)),
)

MIG_INSTANCE = (
    UUID,
    MEMORY,
    Field("profile", device_getter("Name", convert=lambda name: name.rpartition("MIG ")[2])),
    Field("gpu_instance", device_getter("GpuInstanceId")),
    Field("compute_instance", device_getter("ComputeInstanceId")),
    Field(
        "sms", device_getter("Attributes", convert=lambda attributes: reject_all_ones(attributes.multiprocessorCount))
    ),
)
