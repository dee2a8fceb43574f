"""What takes two readings: energy, the driver's sub-second samples, GPM counters and NVLink traffic."""

import time
from typing import Any

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import Calls
from gputop.collectors.gpus.nvidia.fields import call, field_value, member
from gputop.plausible import plausible, range_of

GPM_METRICS = {
    "sm_active_pct": 2,
    "occupancy_pct": 3,
    "tensor_pct": 5,
    "dram_pct": 10,
    "fp64_pct": 11,
    "fp32_pct": 12,
    "fp16_pct": 13,
    "pcie_tx_mibs": 20,
    "pcie_rx_mibs": 21,
    "nvlink_rx_mibs": 60,
    "nvlink_tx_mibs": 61,
}
GPM_MIN_SPACING_S = 0.11  # the driver wants its two samples more than 100 ms apart
ALL_LINKS = 0xFFFFFFFF
NVLINK_KIB = {
    "nvlink_tx_mibs": field_value(nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ALL_LINKS),
    "nvlink_rx_mibs": field_value(nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ALL_LINKS),
}
ENERGY_J = call("TotalEnergyConsumption", then=lambda millijoules: millijoules // 1000)
MAX_SAMPLES_PER_READING = 120


def _rounded_rate(mibs: float) -> int:
    """Counters are noisy, and further digits only make snapshots larger."""
    return round(float(f"{mibs:.3g}"))


class Rates:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._totals: dict[str, tuple[float, int]] = {}
        self._newest_sample_us: int | None = None
        self._gpm_request: Any = None
        self._gpm_metrics: list[tuple[str, Any, float]] = []  # each with its place in the request, and its limit
        self._gpm_samples: list[Any] = []
        self._gpm_sampled_at: float | None = None

    def read(self, handle: Any) -> dict[str, Any]:
        values: dict[str, Any] = self._calls.ask("GPM counters", handle, self._gpm) or {}
        values["util_samples_pct"] = self._calls.ask("util_samples_pct", handle, self._util_samples) or ()
        energy = self._growth("energy_j", self._calls.ask("energy_j", handle, ENERGY_J))
        if energy and (not energy[0] or plausible("power_w", energy[0] / energy[1])):
            values["energy_j"] = energy[0]
        for name, way in NVLINK_KIB.items():
            traffic = None if name in values else self._growth(name, self._calls.ask(name, handle, way))
            if traffic and plausible(name, mibs := traffic[0] / 1024 / traffic[1]):
                values[name] = _rounded_rate(mibs)
        return values

    def _growth(self, name: str, total: int | None) -> tuple[int, float] | None:
        """How much a counter grew, and in how many seconds. One that fell was reset."""
        before, now = self._totals.pop(name, None), time.monotonic()
        if total is None:
            return None
        self._totals[name] = now, total
        return (total - before[1], now - before[0]) if before and total >= before[1] else None

    def _util_samples(self, handle: Any) -> tuple[int, ...]:
        since_us, latest_us = self._newest_sample_us, (time.time() + 1) * 1e6
        if since_us and since_us > latest_us:  # the clock was set back
            since_us = None
        self._newest_sample_us = since_us or 0
        _, entries = nv.nvmlDeviceGetSamples(handle, nv.NVML_GPU_UTILIZATION_SAMPLES, since_us or 0)
        if since_us is None:  # the first call brings the whole buffer, from before this session
            stamps = (member(entry, "timeStamp") for entry in entries)
            self._newest_sample_us = max((stamp for stamp in stamps if stamp < latest_us), default=0)
            return ()
        samples = sorted((member(entry, "timeStamp"), member(entry, "sampleValue").uiVal) for entry in entries)
        samples = [(stamp, value) for stamp, value in samples if since_us < stamp < latest_us and value <= 100]
        if samples:
            self._newest_sample_us = samples[-1][0]
        return tuple(value for _, value in samples[-MAX_SAMPLES_PER_READING:])

    def _gpm(self, handle: Any) -> dict[str, float]:
        if self._gpm_request is None:
            self._prepare_gpm(handle)
        before, now = self._gpm_sampled_at, time.monotonic()
        if before is not None and now - before < GPM_MIN_SPACING_S:
            return {}
        self._gpm_sampled_at = None
        self._gpm_samples.reverse()
        nv.nvmlGpmSampleGet(handle, self._gpm_samples[1])
        self._gpm_sampled_at = now
        if before is None:
            return {}
        self._gpm_request.sample1, self._gpm_request.sample2 = self._gpm_samples
        nv.nvmlGpmMetricsGet(self._gpm_request)
        return {
            name: round(value, 1) if name.endswith("_pct") else _rounded_rate(value)
            for name, metric, most in self._gpm_metrics
            if not member(metric, "nvmlReturn") and 0 <= (value := member(metric, "value")) <= most
        }

    def _prepare_gpm(self, handle: Any) -> None:
        if not nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise nv.NVMLError(nv.NVML_ERROR_NOT_SUPPORTED)
        self._gpm_samples = self._gpm_samples or [nv.nvmlGpmSampleAlloc(), nv.nvmlGpmSampleAlloc()]
        request = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(GPM_METRICS))
        for metric, metric_id in zip(request.metrics, GPM_METRICS.values()):
            metric.metricId = metric_id
        self._gpm_metrics = [(name, metric, range_of(name)[1]) for name, metric in zip(GPM_METRICS, request.metrics)]
        self._gpm_request = request
