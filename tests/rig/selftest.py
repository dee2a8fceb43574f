"""Check the rig through pynvml: `python selftest.py`, with nvidia-ml-py installed.

A function marked with @under runs in a fresh interpreter, inside the rig, with NVML initialised.
"""

import contextlib
import ctypes
import json
import math
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pynvml as nv

RIG = [sys.executable, str(Path(__file__).with_name("rig"))]
GIB = 2**30
CHECKS = {}
gpu = nv.nvmlDeviceGetHandleByIndex


def under(*rig_args: str, init: bool = True):
    return lambda check: CHECKS.setdefault(check.__name__, (check, rig_args, init))


@contextlib.contextmanager
def fails(error: str):
    try:
        yield
    except getattr(nv, f"NVMLError_{error}"):
        return
    raise AssertionError(f"expected {error}")


def seconds(function, *args) -> float:
    began = time.monotonic()
    function(*args)
    return time.monotonic() - began


def pids(device) -> list[int]:
    return [process.pid for process in nv.nvmlDeviceGetComputeRunningProcesses(device)]


def gpm(device, ids: list[int], interval: float) -> list[float]:
    get = nv.c_nvmlGpmMetricsGet_t(version=nv.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(ids))
    get.sample1 = nv.nvmlGpmSampleGet(device, nv.nvmlGpmSampleAlloc())
    time.sleep(interval)
    get.sample2 = nv.nvmlGpmSampleGet(device, nv.nvmlGpmSampleAlloc())
    for metric, metric_id in zip(get.metrics, ids):
        metric.metricId = metric_id
    nv.nvmlGpmMetricsGet(get)
    assert not any(metric.nvmlReturn for metric in get.metrics[: len(ids)])
    return [metric.value for metric in get.metrics[: len(ids)]]


@under("h100x8-training", "--at", "20")
def identity_and_memory():
    d = gpu(3)
    assert nv.nvmlDeviceGetCount() == 8 and "H100" in nv.nvmlDeviceGetName(d)
    assert nv.nvmlDeviceGetArchitecture(d) == nv.NVML_DEVICE_ARCH_HOPPER
    assert nv.nvmlDeviceGetIndex(nv.nvmlDeviceGetHandleByUUID(nv.nvmlDeviceGetUUID(d))) == 3
    assert nv.nvmlDeviceGetIndex(nv.nvmlDeviceGetHandleByPciBusId(nv.nvmlDeviceGetPciInfo(d).busId)) == 3
    v1, v2 = nv.nvmlDeviceGetMemoryInfo(d), nv.nvmlDeviceGetMemoryInfo(d, nv.nvmlMemory_v2)
    assert v2.used == 70 * GIB and v1.used == v2.used + v2.reserved and v1.total == v1.used + v1.free
    with fails("InvalidArgument"):
        gpu(8)
    with fails("NotSupported"):
        nv.nvmlDeviceGetFanSpeed(d)
    with fails("NotSupported"):  # a generated stub
        nv.nvmlDeviceSetPowerManagementLimit(d, 300_000)
    nv.nvmlShutdown()
    with fails("Uninitialized"):
        nv.nvmlDeviceGetCount()


@under("h100x8-training", "--at", "20", "--speed", "5")
def rates_agree_with_counters():
    d, field = gpu(0), [(nv.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, 0xFFFFFFFF)]

    def counters():
        kib = nv.nvmlDeviceGetFieldValues(d, field)[0].value.ullVal
        return time.time(), nv.nvmlDeviceGetTotalEnergyConsumption(d) / 1000, kib / 1024

    before = counters()
    tensor, link = gpm(d, [nv.NVML_GPM_METRIC_ANY_TENSOR_UTIL, nv.NVML_GPM_METRIC_NVLINK_TOTAL_TX_PER_SEC], 1)
    elapsed, joules, mib = (b - a for a, b in zip(before, counters()))
    assert abs(tensor - 45) <= 2 and math.isclose(mib / elapsed, link, rel_tol=0.15)
    assert math.isclose(joules / elapsed, nv.nvmlDeviceGetPowerUsage(d) / 1000, rel_tol=0.1)
    assert seconds(nv.nvmlDeviceGetPcieThroughput, d, nv.NVML_PCIE_UTIL_RX_BYTES) >= 0.02


@under("h100x8-training", "--at", "20")
def processes_are_real():
    (pid,) = pids(gpu(5))
    assert b"\0RANK=5\0" in Path(f"/proc/{pid}/environ").read_bytes()
    parent = Path(f"/proc/{pid}/stat").read_text().split()[3]
    assert "torch.distributed.run" in Path(f"/proc/{parent}/cmdline").read_text()
    (sample,) = nv.nvmlDeviceGetProcessUtilization(gpu(5), 0)
    assert sample.pid == pid and sample.smUtil > 90
    count = ctypes.c_uint(0)
    code = nv.nvmlLib.nvmlDeviceGetComputeRunningProcesses_v2(gpu(5), ctypes.byref(count), None)
    assert (code, count.value) == (nv.NVML_ERROR_INSUFFICIENT_SIZE, 1)
    os.kill(pid, signal.SIGTERM)
    time.sleep(0.5)
    assert not pids(gpu(5)) and nv.nvmlDeviceGetMemoryInfo(gpu(5), nv.nvmlMemory_v2).used == 0


@under("h100x8-straggler", "--at", "20")
def straggler():
    reasons = [nv.nvmlDeviceGetCurrentClocksEventReasons(gpu(i)) for i in (4, 5)]
    held = [nv.nvmlDeviceGetViolationStatus(gpu(i), nv.NVML_PERF_POLICY_THERMAL).violationTime for i in (4, 5)]
    assert reasons == [0, nv.nvmlClocksEventReasonSwThermalSlowdown] and held[0] == 0 and held[1] >= 10e9
    assert nv.nvmlDeviceGetClockInfo(gpu(5), nv.NVML_CLOCK_SM) < 1300


@under("a100-starved", "--at", "60")
def square_wave():
    _, samples = nv.nvmlDeviceGetSamples(gpu(0), nv.NVML_GPU_UTILIZATION_SAMPLES, 0)
    values = [sample.sampleValue.uiVal for sample in samples]
    assert 30 < sum(values) / len(values) < 39 and min(values) == 0 and max(values) > 95
    with fails("NotFound"):
        nv.nvmlDeviceGetSamples(gpu(0), nv.NVML_GPU_UTILIZATION_SAMPLES, samples[-1].timeStamp + 10**7)
    assert not nv.nvmlGpmQueryDeviceSupport(gpu(0)).isSupportedDevice


@under("h100-fp32-oversized")
def fp32():
    tensor, pipe = gpm(gpu(0), [nv.NVML_GPM_METRIC_ANY_TENSOR_UTIL, nv.NVML_GPM_METRIC_FP32_UTIL], 0.3)
    assert tensor < 1 and pipe > 50 and nv.nvmlDeviceGetUtilizationRates(gpu(0)).gpu == 100


@under("rtx4090-leak", "--at", "250", "--speed", "10")
def leak_then_exit():
    (pid,), used = pids(gpu(0)), nv.nvmlDeviceGetMemoryInfo(gpu(0)).used
    time.sleep(0.5)
    assert nv.nvmlDeviceGetMemoryInfo(gpu(0)).used - used >= 199 * 2**20
    time.sleep(4)
    assert not pids(gpu(0)) and not Path(f"/proc/{pid}").exists()
    assert len(nv.nvmlDeviceGetGraphicsRunningProcesses(gpu(0))) == 1


@under("a100-mig")
def mig():
    instance = nv.nvmlDeviceGetMigDeviceHandleByIndex(gpu(0), 1)
    assert nv.nvmlDeviceGetMigMode(gpu(0)) == [1, 1] and nv.nvmlDeviceGetMaxMigDeviceCount(gpu(0)) == 7
    assert (
        nv.nvmlDeviceGetGpuInstanceId(instance) == 3 and nv.nvmlDeviceGetAttributes(instance).gpuInstanceSliceCount == 2
    )
    assert len(pids(instance)) == 1
    assert [p.gpuInstanceId for p in nv.nvmlDeviceGetComputeRunningProcesses(gpu(0))] == [2, 3]
    with fails("NotFound"):
        nv.nvmlDeviceGetMigDeviceHandleByIndex(gpu(0), 3)
    for device in gpu(0), instance:
        with fails("NotSupported"):
            nv.nvmlDeviceGetUtilizationRates(device)


@under("t4-container")
def old_driver():
    with fails("FunctionNotFound"):
        nv.nvmlDeviceGetMemoryInfo(gpu(0), nv.nvmlMemory_v2)
    with fails("FunctionNotFound"):
        nv.nvmlDeviceGetComputeRunningProcesses_v3(gpu(0))
    listed = nv.nvmlDeviceGetComputeRunningProcesses_v2(gpu(0))
    assert [p.usedGpuMemory for p in listed] == [9300 * 2**20, None]
    assert not any(Path(f"/proc/{p.pid}").exists() for p in listed)


@under("idle-holder")
def idle_holder():
    assert nv.nvmlDeviceGetComputeRunningProcesses(gpu(0))[0].usedGpuMemory == 30 * GIB
    with fails("NotFound"):
        nv.nvmlDeviceGetProcessUtilization(gpu(0), 0)


@under("gpu-lost", "--at", "17")
def xid_then_lost():
    lost, events = gpu(2), nv.nvmlEventSetCreate()
    nv.nvmlDeviceRegisterEvents(lost, nv.nvmlEventTypeXidCriticalError, events)
    event = nv.nvmlEventSetWait(events, 5000)
    assert (event.eventData, nv.nvmlDeviceGetIndex(event.device)) == (79, 2)
    with fails("Timeout"):
        nv.nvmlEventSetWait(events, 600)
    with fails("GpuIsLost"):
        nv.nvmlDeviceGetPowerUsage(lost)
    assert nv.nvmlDeviceGetUtilizationRates(gpu(1)).gpu == 100


@under("driver-hang", "--at", "20")
def hang():
    assert seconds(nv.nvmlDeviceGetPowerUsage, gpu(0)) < 1
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(
            [sys.executable, "-c", "from pynvml import *; nvmlInit(); nvmlDeviceGetHandleByIndex(1)"], timeout=2
        )
        raise AssertionError("the call returned")


@under("driver-mismatch", init=False)
def mismatch():
    with fails("LibRmVersionMismatch"):
        nv.nvmlInit()


@under("crowded")
def crowded():
    lines = [Path(f"/proc/{pid}/cmdline").read_bytes() for i in range(8) for pid in pids(gpu(i))]
    assert len(lines) == 200
    assert all(part in b"".join(lines) for part in (b"[/bold]", b"\x1b[2J", b"=1+1", b"\xff\xfe", b"--api-key="))


@under("h100x8-idle", init=False)
def launcher():
    assert subprocess.run([*RIG, "h100x8-idle", "--", "sh", "-c", "exit 7"]).returncode == 7
    with tempfile.NamedTemporaryFile() as calls:
        code = "import os, pynvml; pynvml.nvmlInit(); pynvml.nvmlDeviceGetCount(); os._exit(0)"
        subprocess.run([*RIG, "h100x8-idle", "--calls", calls.name, "--", sys.executable, "-c", code], check=True)
        assert json.load(calls) == {"nvmlInitWithFlags": 1, "nvmlDeviceGetCount_v2": 1}
    for number in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
        script = "echo $$ {pid:torchrun} {pid:rank7} {pid:rank7.worker1}; exec sleep 30"
        rig = subprocess.Popen([*RIG, "h100x8-training", "--", "sh", "-c", script], stdout=subprocess.PIPE)
        started = [Path("/proc", pid.decode()) for pid in rig.stdout.readline().split()]
        assert len(started) == 4 and all(path.exists() for path in started)
        rig.send_signal(number)
        assert rig.wait() == 128 + number and not any(path.exists() for path in started)


@under("h100x8-idle", init=False)
def killed_outright():
    script = "echo $$ {pid:job191}; exec sleep 30"
    rig = subprocess.Popen([*RIG, "crowded", "--", "sh", "-c", script], stdout=subprocess.PIPE)
    started = [os.pidfd_open(int(pid)) for pid in rig.stdout.readline().split()]
    rig.kill()
    assert len(started) == 2 and all(select.select([process], [], [], 5)[0] for process in started)


def main() -> int:
    if len(sys.argv) > 1:
        check, _, init = CHECKS[sys.argv[1]]
        if init:
            nv.nvmlInit()
        return check()
    failed = 0
    for name, (_, rig_args, _) in CHECKS.items():
        status = subprocess.run([*RIG, *rig_args, "--", sys.executable, __file__, name]).returncode
        print("FAIL" if status else "ok  ", name, flush=True)
        failed |= status != 0
    return failed


if __name__ == "__main__":
    sys.exit(main())
