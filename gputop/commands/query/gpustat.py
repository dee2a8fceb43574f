"""A sample as `gpustat --json` prints it."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from gputop.privacy.redact import words_of
from gputop.samples import Gpu, Health, Placement, Reading, Sample
from gputop.units import MIB

NOT_SEEN = "?"


def gpustat_report(sample: Sample, gpus: Sequence[Gpu]) -> dict[str, Any]:
    return {
        "hostname": sample.host.name,
        "driver_version": sample.host.driver,
        "query_time": datetime.fromtimestamp(sample.time_s).isoformat(timespec="microseconds"),
        "gpus": [_gpu(gpu, sample) for gpu in gpus],
    }


def _whole(value: float | None, per: int = 1) -> int | None:
    return None if value is None else int(value // per)


def _gpu(gpu: Gpu, sample: Sample) -> dict[str, Any]:
    device, now, health = gpu.device, gpu.reading or Reading(), gpu.health if gpu.reading else Health()
    here = (each for each in sample.placements if each.gpu == device.index and each.attribution == "driver")
    return {
        "index": device.index,
        "uuid": device.uuid,
        "name": device.name,
        "temperature.gpu": _whole(now.temperature_c),
        "fan.speed": _whole(health.fan_pct),
        "utilization.gpu": _whole(now.util_pct),
        "utilization.enc": _whole(health.encoder_pct),
        "utilization.dec": _whole(health.decoder_pct),
        "power.draw": _whole(now.power_w),
        "enforced.power.limit": _whole(health.power_limit_w),
        "memory.used": _whole(now.memory_used_bytes, MIB),
        "memory.total": _whole(device.memory_total_bytes, MIB),
        "processes": [_process(placed, sample) for placed in here] if gpu.reading else None,
    }


def _process(placed: Placement, sample: Sample) -> dict[str, Any]:
    process, usage = next(pair for pair in zip(sample.processes, sample.usage) if pair[0].pid == placed.pid)
    words = words_of(process.command or NOT_SEEN)
    return {
        "username": process.user or NOT_SEEN,
        "command": words[0].rpartition("/")[2],
        "full_command": words,
        "gpu_memory_usage": _whole(placed.memory_bytes, MIB),
        "cpu_percent": usage.cpu_pct,
        "cpu_memory_usage": usage.rss_bytes,
        "pid": placed.pid,
    }
