"""Start NVML, or say why it cannot be started."""

import contextlib

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import Calls, describe
from gputop.collectors.gpus.nvidia.fields import checked
from gputop.collectors.gpus.nvidia.polls import Driver
from gputop.errors import SourceError

_DEMO = "`gputop --demo` plays a simulated session."
_WHERE_TO_LOOK = "See what `nvidia-smi` and `dmesg` say."
MOST_GPUS = 256
_START_FAILURES = {
    nv.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "no-driver",
        "No NVIDIA driver: libnvidia-ml.so.1 was not found. Install the driver, or start the container with "
        f"--gpus all. {_DEMO}",
    ),
    nv.NVML_ERROR_DRIVER_NOT_LOADED: (
        "no-driver",
        f"No NVIDIA driver is loaded. Load it with `sudo modprobe nvidia`, or reboot. {_DEMO}",
    ),
    nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "driver-mismatch",
        "NVIDIA driver/library version mismatch: the driver was upgraded while the old kernel module was loaded. "
        "Reboot, or reload the nvidia modules.",
    ),
    nv.NVML_ERROR_NO_PERMISSION: (
        "no-permission",
        "No permission to talk to the NVIDIA driver. Check the owner and mode of /dev/nvidiactl.",
    ),
}


def start_driver() -> Driver:
    """NVML is not shut down at the end: that too can hang, and the process's exit releases it."""
    try:
        nv.nvmlInit()
        gpus = nv.nvmlDeviceGetCount()
    except nv.NVMLError as error:
        other = "driver-error", f"The NVIDIA driver did not start: {describe(error)}. {_WHERE_TO_LOOK}"
        raise SourceError(*_START_FAILURES.get(error.value, other)) from None
    if gpus > MOST_GPUS:
        raise SourceError("driver-error", f"The NVIDIA driver counts {gpus:,} GPUs. {_WHERE_TO_LOOK}")
    if not gpus:
        raise SourceError("no-gpu", f"The NVIDIA driver is loaded but shows no GPU. Is one allocated to you? {_DEMO}")
    calls = Calls()
    version = calls.ask("driver", None, lambda _: nv.nvmlSystemGetDriverVersion())
    cuda = calls.ask("cuda", None, lambda _: checked(nv.nvmlSystemGetCudaDriverVersion_v2()))
    return Driver(version, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None, gpus)


def restart_driver() -> Driver | None:
    """After a reload, what NVML had open is the old driver's. No other call may be under way."""
    with contextlib.suppress(nv.NVMLError):
        nv.nvmlShutdown()
    try:
        return start_driver()
    except SourceError:
        return None
