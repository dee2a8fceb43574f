"""Choose the GPU that `gputop bench` measures. CUDA is then given its UUID, so that torch and gputop mean the same."""

import os
from typing import NamedTuple

from gputop import units
from gputop.collectors.gpus import busy
from gputop.errors import GputopError, usage_error
from gputop.samples import Gpu, MigInstance, Placement, Sample
from gputop.visible_gpus import visible_gpus


class Target(NamedTuple):
    """The GPU to measure, and the MIG instance on it if it is in MIG mode."""

    gpu: Gpu
    instance: MigInstance | None = None

    @property
    def gpu_index(self) -> int:
        return self.gpu.device.index

    @property
    def uuid(self) -> str | None:
        return (self.instance or self.gpu.device).uuid

    def processes(self, sample: Sample) -> list[Placement]:
        """Return the processes that compute on it."""
        return busy.compute_processes(sample, self.gpu_index, self.instance)

    def why_busy(self, sample: Sample) -> str | None:
        """Return the sign that a job is using it, or None if it is free."""
        return busy.why_busy(sample, self.gpu_index, self.instance)

    def has_several_processes(self, sample: Sample) -> bool:
        """Return whether more than one process computes on it.

        In a container one process may be listed twice: by the driver under the host's pid, and under its own.
        """
        processes = self.processes(sample)
        listed_by_driver = sum(process.attribution == "driver" for process in processes)
        return max(listed_by_driver, len(processes) - listed_by_driver) > 1


class _CudaDevices:
    """The GPUs as CUDA numbers them, which depends on CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER."""

    def __init__(self, sample: Sample) -> None:
        self._gpus = sample.gpus
        self._cuda_visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        # nvidia-smi's index for each of CUDA's devices; None if all are visible, or if their order is not known.
        self._visible_indices = self.indices_of(self._cuda_visible_devices)
        if self._cuda_visible_devices is None:
            self._entries = [str(gpu.device.index) for gpu in sample.gpus]
        else:
            self._entries = [entry.strip() for entry in self._cuda_visible_devices.split(",")]

    def indices_of(self, names: str | None) -> list[int] | None:
        """Return nvidia-smi's indices for a value of CUDA_VISIBLE_DEVICES, or None if they cannot be told."""
        return visible_gpus(self._gpus, names, os.environ.get("CUDA_DEVICE_ORDER"))

    def entry_for(self, index: int) -> str:
        """Return the entry of CUDA_VISIBLE_DEVICES that names the GPU with this nvidia-smi index, or ""."""
        if self._visible_indices and index in self._visible_indices:
            return self._entries[self._visible_indices.index(index)]
        return ""

    def resolve(self, device: str) -> tuple[int, str]:
        """Return nvidia-smi's index for "cuda" or "cuda:N", and the entry of CUDA_VISIBLE_DEVICES that names it."""
        position = int(device.partition(":")[2] or 0)
        any_gpu_will_do = device == "cuda" and self._cuda_visible_devices is None
        visible = self._visible_indices if any_gpu_will_do else self.indices_of(",".join(self._entries))
        if visible is None:
            raise usage_error("CUDA numbers different models in an order of its own. Name one with -o INDEX.")
        if position >= len(visible):
            hint = f"CUDA sees {units.count(len(visible), 'GPU')}"
            if self._cuda_visible_devices is not None:
                hint += f", with CUDA_VISIBLE_DEVICES={self._cuda_visible_devices!r}"
            raise _no_such_gpu(f"cuda:{position}", hint)
        return visible[position], self._entries[position]

    def check_visible(self, index: int) -> None:
        """Raise a usage error if CUDA_VISIBLE_DEVICES is known to leave out the GPU with this nvidia-smi index."""
        if self._visible_indices is not None and index not in self._visible_indices:
            setting = f"CUDA_VISIBLE_DEVICES={self._cuda_visible_devices!r}"
            raise usage_error(f"GPU {index} is not in {setting}, so it may be someone else's.")


def choose_target(sample: Sample, device: str, index: int | None) -> Target:
    """Return the GPU with this nvidia-smi `index`, or else the `device`, which is "cuda", "cuda:N" or a UUID."""
    gpus, cuda = {gpu.device.index: gpu for gpu in sample.gpus}, _CudaDevices(sample)
    if index is not None:
        if index not in gpus:
            raise _no_such_gpu(f"GPU {index}", f"The indices here are {units.index_ranges(list(gpus))}")
        name = cuda.entry_for(index)
    elif device.startswith("cuda"):
        index, name = cuda.resolve(device)
    elif indices := cuda.indices_of(device):
        index, name = indices[0], device
    else:
        raise _no_such_gpu(f"GPU with the id {device}", "`nvidia-smi -L` lists the ids")
    cuda.check_visible(index)
    return Target(gpus[index], _mig_instance(gpus[index], name))


def _no_such_gpu(what: str, hint: str) -> GputopError:
    return GputopError("no-such-gpu", f"There is no {what}. {hint}.")


def _mig_instance(gpu: Gpu, name: str) -> MigInstance | None:
    """Return the MIG instance with this name, or else the first, as CUDA would. Return None outside MIG mode."""
    if not gpu.health.mig_mode or gpu.device.virtual:
        return None
    if not gpu.mig:
        raise GputopError("no-such-gpu", f"GPU {gpu.device.index} is in MIG mode, and has no instance to run on.")
    if name.startswith("MIG-"):
        for instance in gpu.mig:
            # Old drivers name an instance MIG-GPU-uuid/instance/part.
            if (instance.uuid or "").startswith(name) or f"/{instance.gpu_instance}/" in name:
                return instance
    return gpu.mig[0]
