"""One row a field: its name, and the calls that give it, newest first. The table that it is in sets its cadence."""

from collections.abc import Callable, Iterable
from typing import Any

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import OUT_OF_RANGE, Calls, Garbage
from gputop.plausible import plausible, range_of
from gputop.recovery import action_of_number

Way = Callable[[Any], Any]
_ALL_ONES = frozenset({-1, 2**32 - 1, 2**64 - 1})  # "not available", in each width
RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, a name that nvidia-ml-py 12.560 lacks
member = object.__getattribute__  # of a struct. pynvml's own way, which also decodes text, takes ten times as long


class Field:
    """With several names, the calls give a tuple."""

    def __init__(self, names: str, *ways: Way) -> None:
        self.topic, self.ways = names.replace(" ", ", "), ways
        self.ranges = [(name, *range_of(name)) for name in names.split()]


def checked(answer: Any) -> Any:
    """Before it is converted: a counter has no range to be out of, and a flag would be true."""
    kind = type(answer)
    if kind is int:
        if answer in _ALL_ONES:
            raise Garbage
    elif (kind is tuple or kind is list) and answer and type(answer[0]) is int and not _ALL_ONES.isdisjoint(answer):
        raise Garbage
    return answer


def call(function: str, *args: object, then: Way | None = None) -> Way:
    """nvmlDeviceGet`function`, looked up late because an old binding may lack it."""
    name = f"nvmlDeviceGet{function}"
    if then is None:
        return lambda handle: checked(getattr(nv, name)(handle, *args))
    return lambda handle: then(checked(getattr(nv, name)(handle, *args)))


def field_value(field_id: int, scope: int = 0) -> Way:
    def read(handle: Any) -> int:
        (entry,) = nv.nvmlDeviceGetFieldValues(handle, [(field_id, scope)])
        if entry.nvmlReturn:  # the call succeeds even when its entries fail
            raise nv.NVMLError(entry.nvmlReturn)
        narrow = entry.valueType == nv.NVML_VALUE_TYPE_UNSIGNED_INT
        return int(checked(entry.value.uiVal if narrow else entry.value.ullVal))

    return read


def _watts(milliwatts: int) -> float:
    return round(milliwatts / 1000, 1)


def _mibs(kib_per_s: int) -> int:
    return round(kib_per_s / 1024)


def _busy_shares(rates: Any) -> tuple[int, int]:
    return member(rates, "gpu"), member(rates, "memory")


def _memory(info: Any) -> tuple[int | None, int | None, int]:
    used, free, total = member(info, "used"), member(info, "free"), member(info, "total")
    is_sound = max(used, free) <= total and plausible("memory_total_bytes", total)
    return (used, free, total) if is_sound else (None, None, total)


def _active_nvlinks(handle: Any) -> int:
    links = min(field_value(nv.NVML_FI_DEV_NVLINK_LINK_COUNT)(handle), nv.NVML_NVLINK_MAX_LINKS)
    return sum(checked(nv.nvmlDeviceGetNvLinkState(handle, link)) == nv.NVML_FEATURE_ENABLED for link in range(links))


def _recovery_action(handle: Any) -> str | None:
    return action_of_number(field_value(RECOVERY_ACTION_FIELD)(handle))


UUID = Field("uuid", call("UUID"))
NAME = Field("name", call("Name"))
# Version 1 counts the driver's reserve as used, and so disagrees with nvidia-smi.
MEMORY = Field(
    "memory_used_bytes memory_free_bytes memory_total_bytes",
    call("MemoryInfo", nv.nvmlMemory_v2, then=_memory),
    call("MemoryInfo", then=_memory),
)

IDENTITY = (
    UUID,
    NAME,
    Field(
        "pci_device_id bus_id", call("PciInfo", then=lambda pci: (f"{checked(pci.pciDeviceId) >> 16:04x}", pci.busId))
    ),
    Field("minor", call("MinorNumber")),
    Field("compute_capability", call("CudaComputeCapability", then=lambda cc: float(f"{cc[0]}.{cc[1]}"))),
    Field("max_sm_clock_mhz", call("MaxClockInfo", nv.NVML_CLOCK_SM)),
    Field("max_memory_clock_mhz", call("MaxClockInfo", nv.NVML_CLOCK_MEM)),
    Field("max_pcie_gen", call("MaxPcieLinkGeneration")),
    Field("max_pcie_width", call("MaxPcieLinkWidth")),
    Field("slowdown_temperature_c", call("TemperatureThreshold", nv.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)),
    Field("default_power_limit_w", call("PowerManagementDefaultLimit", then=_watts)),
    Field("virtual", call("VirtualizationMode", then=lambda mode: mode == nv.NVML_GPU_VIRTUALIZATION_MODE_VGPU)),
    Field("c2c", call("C2cModeInfoV", then=lambda info: bool(checked(info.isC2cEnabled)))),
)

LOAD = (
    Field(
        "util_pct memory_bus_pct",
        call("UtilizationRates", then=_busy_shares),
    ),
    MEMORY,
    Field("power_w", call("PowerUsage", then=_watts)),
    Field("temperature_c", call("TemperatureV", nv.NVML_TEMPERATURE_GPU), call("Temperature", nv.NVML_TEMPERATURE_GPU)),
    Field("sm_clock_mhz", call("ClockInfo", nv.NVML_CLOCK_SM)),
    Field("throttle_mask", call("CurrentClocksEventReasons"), call("CurrentClocksThrottleReasons")),
)

HEALTH = (
    Field("power_limit_w", call("EnforcedPowerLimit", then=_watts), call("PowerManagementLimit", then=_watts)),
    Field("pstate", call("PerformanceState")),
    Field("memory_clock_mhz", call("ClockInfo", nv.NVML_CLOCK_MEM)),
    Field("memory_temperature_c", field_value(nv.NVML_FI_DEV_MEMORY_TEMP)),
    Field("fan_pct", call("FanSpeed")),
    Field("encoder_pct", call("EncoderUtilization", then=lambda answer: answer[0])),
    Field("decoder_pct", call("DecoderUtilization", then=lambda answer: answer[0])),
    Field("pcie_gen", call("CurrPcieLinkGeneration")),
    Field("pcie_width", call("CurrPcieLinkWidth")),
    Field("pcie_replays", call("PcieReplayCounter")),
    Field("nvlinks", _active_nvlinks),
    Field("ecc_corrected", call("TotalEccErrors", nv.NVML_MEMORY_ERROR_TYPE_CORRECTED, nv.NVML_VOLATILE_ECC)),
    Field("ecc_uncorrected", call("TotalEccErrors", nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC)),
    Field("remap_pending remap_failed", call("RemappedRows", then=lambda rows: (bool(rows[2]), bool(rows[3])))),
    Field("mig_mode", call("MigMode", then=lambda modes: bool(modes[0]))),
    Field("recovery_action", _recovery_action),
)

# Each of these blocks for 20 ms, so they are read with the health fields, and only where GPM does not give them.
PCIE_TRAFFIC = (
    Field("pcie_rx_mibs", call("PcieThroughput", nv.NVML_PCIE_UTIL_RX_BYTES, then=_mibs)),
    Field("pcie_tx_mibs", call("PcieThroughput", nv.NVML_PCIE_UTIL_TX_BYTES, then=_mibs)),
)

MIG_INSTANCE = (
    UUID,
    MEMORY,
    Field("profile", call("Name", then=lambda name: name.rpartition("MIG ")[2])),
    Field("gpu_instance", call("GpuInstanceId")),
    Field("compute_instance", call("ComputeInstanceId")),
    Field("sms", call("Attributes", then=lambda attributes: checked(attributes.multiprocessorCount))),
)


def read_fields(calls: Calls, handle: Any, fields: Iterable[Field]) -> dict[str, Any]:
    """The values that could be read and make sense."""
    values = {}
    for field in fields:
        answer = calls.ask(field.topic, handle, *field.ways)
        if answer is None:
            continue
        for (name, low, high), value in zip(field.ranges, answer if len(field.ranges) > 1 else (answer,)):
            if type(value) is str or (value is not None and low <= value <= high):
                values[name] = value
            else:
                calls.problems[field.topic] = OUT_OF_RANGE
    return values
