"""Simulated readings, written as each tool writes its log. For the tests, the fuzzer and the benchmarks."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

BEGAN = datetime(2026, 3, 14, 23, 59, 50)
NAME, TOTAL_MIB, LIMIT_W = "NVIDIA A100-SXM4-80GB", 81920, 400
COMMAND = ["python", "train.py", "--token", "hunter2", "--batch-size", "64"]


class Load(NamedTuple):
    util_pct: int
    memory_mib: int
    power_w: float
    temperature_c: int


Sweeps = Iterable[Sequence[Load]]  # one a second


def noisy(seconds: int, gpus: int, steps_a_watt: int = 1) -> Iterator[list[Load]]:
    between = random.Random(0).randint
    for _ in range(seconds):
        yield [
            Load(
                between(85, 100),
                30_000 + gpu,
                between(280 * steps_a_watt, 390 * steps_a_watt) / steps_a_watt,
                between(60, 63),
            )
            for gpu in range(gpus)
        ]


def _timed(sweeps: Sweeps) -> Iterator[tuple[datetime, Sequence[Load]]]:
    return ((BEGAN + timedelta(seconds=second), loads) for second, loads in enumerate(sweeps))


def query_csv(sweeps: Sweeps) -> Iterator[str]:
    yield (
        "timestamp, index, name, utilization.gpu [%], utilization.memory [%], memory.used [MiB], memory.total [MiB], "
        "power.draw [W], power.limit [W], temperature.gpu"
    )
    for when, loads in _timed(sweeps):
        stamp = f"{when:%Y/%m/%d %H:%M:%S}"
        for gpu, (util, memory, power, temperature) in enumerate(loads):
            yield (
                f"{stamp}.{gpu:03}, {gpu}, {NAME}, {util} %, {util // 2} %, {memory} MiB, {TOTAL_MIB} MiB, "
                f"{power:.2f} W, {LIMIT_W:.2f} W, {temperature}"
            )


def dmon(sweeps: Sweeps) -> Iterator[str]:
    for second, (when, loads) in enumerate(_timed(sweeps)):
        if second % 10 == 0:
            yield "#Date       Time        gpu    pwr  gtemp  mtemp     sm    mem  pviol  tviol     fb    smutil "
            yield "#YYYYMMDD   HH:MM:SS    Idx      W      C      C      %      %      %   bool     MB     GPM:% "
        for gpu, (util, memory, power, temperature) in enumerate(loads):
            cells = (gpu, round(power), temperature, "-", util, util // 2, 0, 0, memory, util // 3)
            yield f" {when:%Y%m%d   %H:%M:%S}" + "".join(f"{cell:>7}" for cell in cells) + " "


def dcgmi(sweeps: Sweeps) -> Iterator[str]:
    yield "#Entity   GPUTL   FBUSD   POWER      TMPTR   SMACT   "
    yield "ID                         W          C              "
    for _, loads in _timed(sweeps):
        for gpu, (util, memory, power, temperature) in enumerate(loads):
            yield f"GPU {gpu:<6}{util:<8}{memory:<8}{power:<11.3f}{temperature:<8}{util / 200:<8.3f}"


def exporter(sweeps: Sweeps) -> Iterator[str]:
    for when, loads in _timed(sweeps):
        yield f"{when:%a %b %d %H:%M:%S UTC %Y}"
        for metric, values in zip(("GPU_UTIL", "FB_USED", "POWER_USAGE", "GPU_TEMP"), zip(*loads)):
            yield f"# TYPE DCGM_FI_DEV_{metric} gauge"
            for gpu, value in enumerate(values):
                labels = f'gpu="{gpu}",UUID="GPU-{gpu:08x}",device="nvidia{gpu}",modelName="{NAME}",Hostname="node1"'
                yield f"DCGM_FI_DEV_{metric}{{{labels}}} {value}"


def table(sweeps: Sweeps) -> Iterator[str]:
    border = "+" + "-" * 41 + "+" + "-" * 24 + "+" + "-" * 22 + "+"
    for when, loads in _timed(sweeps):
        yield from (f"{when:%a %b %e %H:%M:%S %Y}       ", "+" + "-" * 89 + "+")
        yield "| NVIDIA-SMI 570.86.15              Driver Version: 570.86.15      CUDA Version: 12.8     |"
        yield "| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |"
        yield "| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |"
        for gpu, (util, memory, power, temperature) in enumerate(loads):
            yield f"|{gpu:>4}  {NAME:<31}On  |   00000000:{gpu + 1:02X}:00.0 Off |                    0 |"
            yield (
                f"| N/A {temperature:>4}C    P0 {power:>14.0f}W /  {LIMIT_W}W |{memory:>8}MiB /  {TOTAL_MIB}MiB |"
                f"{util:>7}%      Default |"
            )
            yield from (f"|{'':41}|{'':24}|{'Disabled':>21} |", border)
        yield from ("", border, f"| {'Processes:':<88}|", "|" + "=" * 89 + "|")
        for gpu, load in enumerate(loads):
            yield f"|{gpu:>5}   N/A  N/A {4000 + gpu:>15}      C   {COMMAND[0]:<35}{load.memory_mib:>8}MiB |"
        yield "+" + "-" * 89 + "+"


def xml(sweeps: Sweeps) -> Iterator[str]:
    for when, loads in _timed(sweeps):
        yield from ('<?xml version="1.0" ?>', '<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">')
        yield from ("<nvidia_smi_log>", f"\t<timestamp>{when:%a %b %e %H:%M:%S %Y}</timestamp>")
        for gpu, (util, memory, power, temperature) in enumerate(loads):
            yield f'\t<gpu id="00000000:{gpu + 1:02X}:00.0"><product_name>{NAME}</product_name>'
            yield f"\t\t<fb_memory_usage><total>{TOTAL_MIB} MiB</total><used>{memory} MiB</used></fb_memory_usage>"
            yield f"\t\t<utilization><gpu_util>{util} %</gpu_util></utilization>"
            yield f"\t\t<temperature><gpu_temp>{temperature} C</gpu_temp></temperature>"
            yield f"\t\t<gpu_power_readings><power_draw>{power:.2f} W</power_draw></gpu_power_readings>"
            yield f"\t\t<processes><process_info><pid>{4000 + gpu}</pid><type>C</type>"
            yield f"\t\t\t<process_name>{' '.join(COMMAND)}</process_name><used_memory>{memory} MiB</used_memory>"
            yield from ("\t\t</process_info></processes>", "\t</gpu>")
        yield from ("</nvidia_smi_log>", "")


def gpustat(sweeps: Sweeps, indent: int | None = None) -> Iterator[str]:
    for when, loads in _timed(sweeps):
        gpus = [
            {
                **{"index": gpu, "uuid": f"GPU-{gpu:08x}", "name": NAME, "temperature.gpu": temperature},
                **{
                    "fan.speed": None,
                    "utilization.gpu": util,
                    "power.draw": round(power),
                    "enforced.power.limit": LIMIT_W,
                },
                **{"memory.used": memory, "memory.total": TOTAL_MIB},
                "processes": [
                    {"username": "user1", "full_command": COMMAND, "gpu_memory_usage": memory, "pid": 4000 + gpu}
                ],
            }
            for gpu, (util, memory, power, temperature) in enumerate(loads)
        ]
        document = {"hostname": "node1", "driver_version": "570.86.15", "query_time": when.isoformat(), "gpus": gpus}
        yield from json.dumps(document, indent=indent).split("\n")


WRITERS: dict[str, Callable[[Sweeps], Iterator[str]]] = {
    "nvidia-smi-csv": query_csv,
    "nvidia-smi-dmon": dmon,
    "nvidia-smi-table": table,
    "nvidia-smi-xml": xml,
    "dcgmi-dmon": dcgmi,
    "dcgm-exporter": exporter,
    "gpustat-json": gpustat,
}


def text_of(lines: Iterable[str]) -> str:
    return "".join(line + "\n" for line in lines)
