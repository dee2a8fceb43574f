"""A sample as `gpustat --json` prints it."""

import os
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from gputop.privacy.redact import words_of
from gputop.samples import Gpu, Health, Placement, Reading, Sample
from gputop.units import MIB

UNKNOWN = "?"


def gpustat_report(sample: Sample, gpus: Sequence[Gpu]) -> dict[str, Any]:
    """Return what `gpustat --json` would print for these GPUs of the sample."""
    return {
        "hostname": sample.host.name,
        "driver_version": sample.host.driver,
        "query_time": datetime.fromtimestamp(sample.time_s).isoformat(timespec="microseconds"),
        "gpus": [_gpu(gpu, sample) for gpu in gpus],
    }


def _whole(value: float | None, unit: int = 1) -> int | None:
    """Return the value in whole multiples of `unit`, rounded down as gpustat does. None stays None."""
    return None if value is None else int(value // unit)


def _gpu(gpu: Gpu, sample: Sample) -> dict[str, Any]:
    """Describe one GPU under gpustat's keys. One that did not answer has null for its readings and processes."""
    device, reading = gpu.device, gpu.reading or Reading()
    health = gpu.health if gpu.reading else Health()
    listed_by_driver = [
        placement
        for placement in sample.placements
        if placement.gpu == device.index and placement.attribution == "driver"
    ]
    return {
        "index": device.index,
        "uuid": device.uuid,
        "name": device.name,
        "temperature.gpu": _whole(reading.temperature_c),
        "fan.speed": _whole(health.fan_pct),
        "utilization.gpu": _whole(reading.util_pct),
        "utilization.enc": _whole(health.encoder_pct),
        "utilization.dec": _whole(health.decoder_pct),
        "power.draw": _whole(reading.power_w),
        "enforced.power.limit": _whole(health.power_limit_w),
        "memory.used": _whole(reading.memory_used_bytes, MIB),
        "memory.total": _whole(device.memory_total_bytes, MIB),
        "processes": [_process(placement, sample) for placement in listed_by_driver] if gpu.reading else None,
    }


def _process(placement: Placement, sample: Sample) -> dict[str, Any]:
    """Describe one process on one GPU under gpustat's keys. As in gpustat, an unknown user or command is "?"."""
    position = [process.pid for process in sample.processes].index(placement.pid)
    process, usage = sample.processes[position], sample.usage[position]
    words = words_of(process.command or UNKNOWN)
    return {
        "username": process.user or UNKNOWN,
        "command": os.path.basename(words[0]),
        "full_command": words,
        "gpu_memory_usage": _whole(placement.memory_bytes, MIB),
        "cpu_percent": usage.cpu_pct,
        "cpu_memory_usage": usage.rss_bytes,
        "pid": placement.pid,
    }
