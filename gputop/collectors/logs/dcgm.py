"""DCGM's fields, by the name that dcgm-exporter gives each and by `dcgmi dmon`'s short one."""

from dataclasses import replace

from gputop.collectors.logs.cells import CELSIUS, FRACTION, MEMORY, RECOVERY_ACTION, Column, integer_column
from gputop.collectors.logs.columns import column_of

# Where a log has several for one field, the first here wins.
_FIELDS = (
    ("DEV_NAME", "DVNAM", "name"),
    ("DEV_UUID", "UUID#", "uuid"),
    ("DEV_PCI_BUSID", "PCBID", "pci.bus_id"),
    ("DRIVER_VERSION", "DRVER", "driver_version"),
    ("DEV_GPU_UTIL", "GPUTL", "utilization.gpu"),
    ("DEV_MEM_COPY_UTIL", "MCUTL", "utilization.memory"),
    ("DEV_ENC_UTIL", "ECUTL", "utilization.encoder"),
    ("DEV_DEC_UTIL", "DCUTL", "utilization.decoder"),
    ("DEV_FB_USED", "FBUSD", "memory.used"),
    ("DEV_FB_FREE", "FBFRE", "memory.free"),
    ("DEV_FB_TOTAL", "FBTTL", "memory.total"),
    ("DEV_FB_RESERVED", "FBRSV", integer_column("memory_reserved_bytes", MEMORY)),
    ("DEV_POWER_USAGE", "POWER", "power.draw"),
    ("DEV_POWER_USAGE_INSTANT", "POWINST", "power.draw"),
    ("DEV_ENFORCED_POWER_LIMIT", "EPLMT", "power.limit"),
    ("DEV_POWER_MGMT_LIMIT", "PMLMT", "power.limit"),
    ("DEV_POWER_MGMT_LIMIT_DEF", "PMDEF", "power.default_limit"),
    ("DEV_TOTAL_ENERGY_CONSUMPTION", "TOTEC", Column("energy_total_j", {"mj": 0.001})),
    ("DEV_GPU_TEMP", "TMPTR", "temperature.gpu"),
    ("DEV_MEMORY_TEMP", "MMTMP", "temperature.memory"),
    ("DEV_SLOWDOWN_TEMP", "SDTMP", integer_column("slowdown_temperature_c", CELSIUS)),
    ("DEV_FAN_SPEED", "FANSP", "fan.speed"),
    ("DEV_PSTATE", "PSTAT", "pstate"),
    ("DEV_SM_CLOCK", "SMCLK", "clocks.sm"),
    ("DEV_MEM_CLOCK", "MMCLK", "clocks.mem"),
    ("DEV_MAX_SM_CLOCK", "SMMAX", "clocks.max.sm"),
    ("DEV_MAX_MEM_CLOCK", "MMMAX", "clocks.max.mem"),
    ("DEV_CLOCKS_EVENT_REASONS", "DVCCTR", "clocks_event_reasons.active"),
    ("DEV_CLOCK_THROTTLE_REASONS", "DVCCTR", "clocks_event_reasons.active"),
    ("DEV_ECC_SBE_VOL_TOTAL", "ESVTL", "ecc.errors.corrected.volatile.total"),
    ("DEV_ECC_DBE_VOL_TOTAL", "EDVTL", "ecc.errors.uncorrected.volatile.total"),
    ("DEV_ROW_REMAP_FAILURE", None, "remapped_rows.failure"),
    ("DEV_ROW_REMAP_PENDING", None, "remapped_rows.pending"),
    ("DEV_PCIE_REPLAY_COUNTER", "RPCTR", "pcie.replays"),
    ("DEV_PCIE_LINK_GEN", None, "pcie.link.gen.current"),
    ("DEV_PCIE_LINK_WIDTH", None, "pcie.link.width.current"),
    ("DEV_PCIE_MAX_LINK_GEN", None, "pcie.link.gen.max"),
    ("DEV_PCIE_MAX_LINK_WIDTH", None, "pcie.link.width.max"),
    ("DEV_MIG_MODE", None, "mig.mode.current"),
    ("DEV_XID_ERRORS", None, integer_column("last_xid")),
    ("DEV_GET_GPU_RECOVERY_ACTION", "GPURECOV", RECOVERY_ACTION),
    ("PROF_SM_ACTIVE", "SMACT", "sm_active"),
    ("PROF_SM_OCCUPANCY", "SMOCC", "sm_occupancy"),
    ("PROF_PIPE_TENSOR_ACTIVE", "TENSO", "tensor_active"),
    ("PROF_DRAM_ACTIVE", "DRAMA", "dram_active"),
    ("PROF_PIPE_FP64_ACTIVE", "FP64A", "fp64_active"),
    ("PROF_PIPE_FP32_ACTIVE", "FP32A", "fp32_active"),
    ("PROF_PIPE_FP16_ACTIVE", "FP16A", "fp16_active"),
    ("PROF_PCIE_RX_BYTES", "PCIRX", "pcie.rx [B/s]"),
    ("PROF_PCIE_TX_BYTES", "PCITX", "pcie.tx [B/s]"),
    ("PROF_NVLINK_RX_BYTES", "NVLRX", "nvlink.rx [B/s]"),
    ("PROF_NVLINK_TX_BYTES", "NVLTX", "nvlink.tx [B/s]"),
)
# DCGM 4.6 and dcgm-exporter 4.9 renamed these. The exporter gives each in the unit that its name ends with.
_RENAMED = {
    "DEV_NAME": "DEV_GPU_NAME",
    "DEV_UUID": "DEV_GPU_UUID",
    "DEV_PCI_BUSID": "DEV_PCI_BUS_ID",
    "DRIVER_VERSION": "SYSTEM_DRIVER_VERSION",
    "DEV_GPU_UTIL": "DEV_GPU_UTIL_RATIO",
    "DEV_MEM_COPY_UTIL": "DEV_MEMORY_UTIL_RATIO",
    "DEV_ENC_UTIL": "DEV_ENC_UTIL_RATIO",
    "DEV_DEC_UTIL": "DEV_DEC_UTIL_RATIO",
    "DEV_FB_USED": "DEV_FB_USED_BYTES",
    "DEV_FB_FREE": "DEV_FB_FREE_BYTES",
    "DEV_FB_TOTAL": "DEV_FB_CAPACITY_BYTES",
    "DEV_FB_RESERVED": "DEV_FB_RESERVED_BYTES",
    "DEV_POWER_USAGE": "DEV_BOARD_POWER_WATTS",
    "DEV_POWER_USAGE_INSTANT": "DEV_BOARD_POWER_RAW_WATTS",
    "DEV_ENFORCED_POWER_LIMIT": "DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS",
    "DEV_POWER_MGMT_LIMIT": "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS",
    "DEV_POWER_MGMT_LIMIT_DEF": "DEV_BOARD_POWER_LIMIT_DEFAULT_WATTS",
    "DEV_TOTAL_ENERGY_CONSUMPTION": "DEV_GPU_ENERGY_JOULES_TOTAL",
    "DEV_GPU_TEMP": "DEV_GPU_TEMP_CELSIUS",
    "DEV_MEMORY_TEMP": "DEV_MEMORY_TEMP_CELSIUS",
    "DEV_SLOWDOWN_TEMP": "DEV_GPU_TEMP_SLOWDOWN_CELSIUS",
    "DEV_PSTATE": "DEV_GPU_PSTATE",
    "DEV_SM_CLOCK": "DEV_SM_CLOCK_HERTZ",
    "DEV_MEM_CLOCK": "DEV_MEMORY_CLOCK_HERTZ",
    "DEV_ROW_REMAP_FAILURE": "DEV_ROW_REMAP_FAILED",
    "DEV_PCIE_REPLAY_COUNTER": "DEV_PCIE_REPLAY_TOTAL",
    "DEV_XID_ERRORS": "DEV_XID_ERROR",
    "DEV_GET_GPU_RECOVERY_ACTION": "DEV_GPU_RECOVERY_ACTION",
    "PROF_SM_ACTIVE": "PROF_SM_UTIL_RATIO",
    "PROF_SM_OCCUPANCY": "PROF_SM_OCCUPANCY_RATIO",
    "PROF_PIPE_TENSOR_ACTIVE": "PROF_TENSOR_UTIL_RATIO",
    "PROF_DRAM_ACTIVE": "PROF_DRAM_UTIL_RATIO",
    **{f"PROF_PIPE_FP{bits}_ACTIVE": f"PROF_FP{bits}_UTIL_RATIO" for bits in (64, 32, 16)},
}
_SCALES = {"_RATIO": 100, "_BYTES": 1, "_HERTZ": 1e-6, "_JOULES_TOTAL": 1}


def _renamed(column: Column, new_name: str) -> Column:
    """Return the column for a metric's new name, whose ending, such as _BYTES, may give it another unit."""
    scale = next((scale for ending, scale in _SCALES.items() if new_name.endswith(ending)), None)
    return replace(column, units={"": scale}) if scale else column


ENGINE_ACTIVE = Column("util_pct", FRACTION)  # GRACT, which can stand in for the utilization
BY_METRIC = {
    f"DCGM_FI_{metric}": column
    for metric, _, meaning in _FIELDS
    if (column := column_of(meaning) if isinstance(meaning, str) else meaning)
}
BY_METRIC |= {f"DCGM_FI_{new}": _renamed(BY_METRIC[f"DCGM_FI_{old}"], new) for old, new in _RENAMED.items()}
# Where two of these give the same field, the earlier is preferred.
DCGM_COLUMNS = BY_METRIC | {f"DCGM_FI_PROF_GR_ENGINE_{name}": ENGINE_ACTIVE for name in ("ACTIVE", "UTIL_RATIO")}
BY_SHORT_NAME = {short: BY_METRIC[f"DCGM_FI_{metric}"] for metric, short, _ in _FIELDS if short}


def metrics_of(*fields: str) -> list[str]:
    """Return the names of the DCGM metrics that give any of these fields of a sample."""
    return [metric for metric, column in BY_METRIC.items() if column.field in fields]
