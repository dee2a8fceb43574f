"""The backend for NVIDIA GPUs.

This module can be imported even where pynvml cannot, so it imports those that call NVML only once they are needed.
"""

from gputop.collectors.gpus.backend import Backend, GpuReader
from gputop.collectors.gpus.nvidia.binding import require_binding
from gputop.samples import Gpu


class NvidiaBackend(Backend):
    """NVIDIA's driver, through NVML."""

    maker = "NVIDIA"
    permission_hint = "Check the mode of /dev/nvidia0."

    def __init__(self) -> None:
        require_binding()
        from gputop.collectors.gpus.nvidia.driver import start_driver

        self.driver_version, self.cuda_version, self.gpu_count = start_driver()

    def make_reader(self, position: int, last_known: Gpu) -> GpuReader:
        """Return a reader for the GPU that NVML numbers `position`."""
        from gputop.collectors.gpus.nvidia.reader import NvidiaReader

        return NvidiaReader(position, last_known)

    def restart(self) -> None:
        """Restart NVML. If that fails, keep the versions and the GPU count from before."""
        from gputop.collectors.gpus.nvidia.driver import restart_driver

        if driver := restart_driver():
            self.driver_version, self.cuda_version, self.gpu_count = driver
