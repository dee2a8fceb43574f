"""Start NVML, or say why it cannot be started."""

import contextlib
from typing import NamedTuple

import pynvml as nv

from gputop.collectors.gpus.nvidia.calls import NvmlCaller, describe_error
from gputop.collectors.gpus.nvidia.fields import reject_all_ones
from gputop.errors import SourceError

_DEMO = "`gputop --demo` plays a simulated session."
_WHERE_TO_LOOK = "See what `nvidia-smi` and `dmesg` say."
MAX_GPUS = 256  # a higher count is a fault of the driver
_START_FAILURES = {  # by NVML's error: the code and the message of the SourceError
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


class DriverInfo(NamedTuple):
    """What NVML says of the driver."""

    version: str | None
    cuda_version: str | None
    gpu_count: int


def start_driver() -> DriverInfo:
    """Start NVML, or raise a SourceError that says why it cannot be used.

    NVML is not shut down when gputop ends: that too can hang, and the exit of the process releases it.
    """
    try:
        nv.nvmlInit()
        gpu_count = nv.nvmlDeviceGetCount()
    except nv.NVMLError as error:
        unknown_failure = "driver-error", f"The NVIDIA driver did not start: {describe_error(error)}. {_WHERE_TO_LOOK}"
        raise SourceError(*_START_FAILURES.get(error.value, unknown_failure)) from None
    if gpu_count > MAX_GPUS:
        raise SourceError("driver-error", f"The NVIDIA driver counts {gpu_count:,} GPUs. {_WHERE_TO_LOOK}")
    if not gpu_count:
        raise SourceError("no-gpu", f"The NVIDIA driver is loaded but shows no GPU. Is one allocated to you? {_DEMO}")
    caller = NvmlCaller()
    version = caller.read("driver", None, lambda _: nv.nvmlSystemGetDriverVersion())
    cuda = caller.read("cuda", None, lambda _: reject_all_ones(nv.nvmlSystemGetCudaDriverVersion_v2()))
    cuda_version = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None  # NVML writes 12.4 as 12040
    return DriverInfo(version, cuda_version, gpu_count)


def restart_driver() -> DriverInfo | None:
    """Shut NVML down and start it again, to reach a reloaded driver. Return None if it does not start.

    No other NVML call may be under way.
    """
    with contextlib.suppress(nv.NVMLError):
        nv.nvmlShutdown()
    try:
        return start_driver()
    except SourceError:
        return None
