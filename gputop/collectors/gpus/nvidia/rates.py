"""The figures that take two readings: energy, the driver's sub-second samples, GPM counters and NVLink traffic.

GPM is NVML's GPU Performance Monitoring, which Hopper and later GPUs have.
"""

import time
from typing import Any, NamedTuple

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import NvmlCaller
from gputop.collectors.gpus.nvidia.fields import (
    device_getter,
    field_value_getter,
    latest_valid_timestamp_us,
    struct_member,
)
from gputop.plausible import plausible, range_of

GPM_METRIC_IDS = {  # by the field of Reading that each fills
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
NVLINK_KIB_GETTERS = {
    "nvlink_tx_mibs": field_value_getter(nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, ALL_LINKS),
    "nvlink_rx_mibs": field_value_getter(nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX, ALL_LINKS),
}
ENERGY_J_GETTER = device_getter("TotalEnergyConsumption", convert=lambda millijoules: millijoules // 1000)
MAX_SAMPLES_PER_READING = 120


class CounterIncrease(NamedTuple):
    """How much a counter grew between two polls."""

    amount: int
    span_s: float


class RateReader:
    """Reads one GPU's counters, and turns them into figures for the time since the previous poll."""

    def __init__(self, caller: NvmlCaller) -> None:
        self._caller = caller
        self._previous_totals: dict[str, tuple[float, int]] = {}  # by counter: when it was read, and its value
        self._newest_sample_us: int | None = None
        self._gpm_request: Any = None
        self._gpm_metrics: list[tuple[str, Any, float]] = []  # a field, its entry in the request, and its maximum
        self._gpm_buffers: list[Any] = []  # the older sample, and the newer
        self._gpm_sampled_at: float | None = None

    def read(self, handle: Any) -> dict[str, Any]:
        """Return the figures that cover the time since the previous poll, by their field names in Reading.

        They are the counters of GPM (NVML's GPU Performance Monitoring), the driver's sub-second utilization samples,
        the energy used and the NVLink traffic. One that is unreadable or implausible is left out.
        """
        values: dict[str, Any] = self._caller.read("GPM counters", handle, self._read_gpm) or {}
        values["util_samples_pct"] = self._caller.read("util_samples_pct", handle, self._read_util_samples) or ()
        if values["util_samples_pct"] and self._newest_sample_us:
            values["util_samples_age_ms"] = max(round(time.time() * 1000 - self._newest_sample_us / 1000), 0)
        energy = self._increase("energy_j", self._caller.read("energy_j", handle, ENERGY_J_GETTER))
        if energy and (energy.amount == 0 or plausible("power_w", energy.amount / energy.span_s)):
            values["energy_j"] = energy.amount
        for name, getter in NVLINK_KIB_GETTERS.items():
            if name in values:  # GPM gave it
                continue
            traffic_kib = self._increase(name, self._caller.read(name, handle, getter))
            if traffic_kib and plausible(name, rate_mibs := traffic_kib.amount / 1024 / traffic_kib.span_s):
                values[name] = _round_rate(rate_mibs)
        return values

    def _increase(self, counter: str, total: int | None) -> CounterIncrease | None:
        """Return how much a counter grew since the last call, or None if either value is unknown or it was reset."""
        previous, now = self._previous_totals.pop(counter, None), time.monotonic()
        if total is None:
            return None
        self._previous_totals[counter] = now, total
        if previous is None:
            return None
        previous_at, previous_total = previous
        return CounterIncrease(total - previous_total, now - previous_at) if total >= previous_total else None

    def _read_util_samples(self, handle: Any) -> tuple[int, ...]:
        """Return the utilization samples, in percent, that the driver took since the last call, oldest first."""
        since_us, latest_us = self._newest_sample_us, latest_valid_timestamp_us()
        if since_us and since_us > latest_us:  # the clock was set back
            since_us = None
        self._newest_sample_us = since_us or 0
        _, entries = nv.nvmlDeviceGetSamples(handle, nv.NVML_GPU_UTILIZATION_SAMPLES, since_us or 0)
        samples = _valid_samples(entries, since_us or 0, latest_us)
        if samples:
            self._newest_sample_us, _ = samples[-1]
        if since_us is None:  # the first call brings the whole buffer, from before this session
            return ()
        return tuple(util_pct for _, util_pct in samples[-MAX_SAMPLES_PER_READING:])

    def _read_gpm(self, handle: Any) -> dict[str, float]:
        """Take a sample of NVML's GPU Performance Monitoring (GPM), and return the metrics since the previous sample.

        The metrics are keyed by their field in Reading. There are none at the first call, or too soon after the last.
        """
        if self._gpm_request is None:
            self._prepare_gpm(handle)
        previous_at, now = self._gpm_sampled_at, time.monotonic()
        if previous_at is not None and now - previous_at < GPM_MIN_SPACING_S:
            return {}
        self._gpm_buffers.reverse()  # the new sample overwrites the older one
        older, newer = self._gpm_buffers
        self._gpm_sampled_at = None  # if the next call fails, there is no sample to compare with
        nv.nvmlGpmSampleGet(handle, newer)
        self._gpm_sampled_at = now
        if previous_at is None:
            return {}
        self._gpm_request.sample1, self._gpm_request.sample2 = older, newer
        nv.nvmlGpmMetricsGet(self._gpm_request)
        values = {}
        for name, metric, maximum in self._gpm_metrics:
            value = struct_member(metric, "value")
            if struct_member(metric, "nvmlReturn") == nv.NVML_SUCCESS and 0 <= value <= maximum:
                values[name] = round(value, 1) if name.endswith("_pct") else _round_rate(value)
        return values

    def _prepare_gpm(self, handle: Any) -> None:
        """Allocate the GPM sample buffers and the request for the metrics. Raise NVMLError if the GPU has no GPM."""
        if not nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise nv.NVMLError(nv.NVML_ERROR_NOT_SUPPORTED)
        self._gpm_buffers = self._gpm_buffers or [nv.nvmlGpmSampleAlloc(), nv.nvmlGpmSampleAlloc()]
        request = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(GPM_METRIC_IDS))
        for metric, (name, metric_id) in zip(request.metrics, GPM_METRIC_IDS.items()):
            metric.metricId = metric_id
            _, maximum = range_of(name)
            self._gpm_metrics.append((name, metric, maximum))
        self._gpm_request = request


def _valid_samples(entries: Any, after_us: int, before_us: float) -> list[tuple[int, int]]:
    """Return the time and percentage of each of NVML's utilization samples that is between the times, oldest first."""
    samples = sorted(
        (struct_member(entry, "timeStamp"), struct_member(entry, "sampleValue").uiVal) for entry in entries
    )
    return [(time_us, util_pct) for time_us, util_pct in samples if after_us < time_us < before_us and util_pct <= 100]


def _round_rate(rate_mibs: float) -> int:
    """Round a rate to three significant digits. Counters are noisy, and more digits only make snapshots larger."""
    return round(float(f"{rate_mibs:.3g}"))
