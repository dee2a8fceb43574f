"""Doctor's checks that the user's torch can run on this driver and these GPUs."""

import shutil
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputop.commands.doctor.check import Check
from gputop.commands.doctor.torch_build import TorchBuild, find_torch
from gputop.samples import Gpu, Sample


class _CudaVersion(NamedTuple):
    """A version such as 12.4, in a form that can be compared."""

    major: int
    minor: int = 0

    @classmethod
    def parse(cls, text: str) -> "_CudaVersion":
        return cls(*map(int, text.split(".")[:2]))


def torch_checks(named_python: str | None, sample: Sample | None) -> list[Check]:
    """Check the torch of the Python that --python names, or else of the one on PATH.

    `sample` is None if there is no driver.
    """
    python = named_python or shutil.which("python") or shutil.which("python3") or sys.executable
    try:
        build = find_torch(python)
    except OSError as error:
        return [Check("torch", "error" if named_python else "warning", f"cannot be imported by {python}: {error}")]
    if build is None:
        detail = f"not installed for {python}. gputop does not need it; --python PATH checks another."
        return [Check("torch", "note", detail)]
    name = f"{build.version} for {python}"
    if build.cuda is None:
        return [Check("torch", "warning" if sample else "note", f"{name} is a CPU build, and cannot use a GPU")]
    mismatches = torch_mismatches(build, sample.host.cuda, sample.gpus) if sample else ()
    return [Check("torch", "ok", f"{name}, built for CUDA {build.cuda}"), *mismatches]


def torch_mismatches(build: TorchBuild, driver_cuda: str | None, gpus: Sequence[Gpu]) -> Iterator[Check]:
    """Yield a check if the build needs a newer CUDA than the driver's, and for each GPU model that it cannot run on."""
    if build.cuda and driver_cuda:
        needed, offered = _CudaVersion.parse(build.cuda), _CudaVersion.parse(driver_cuda)
        problem = f"needs CUDA {build.cuda} and the driver offers {driver_cuda}"
        if needed.major > offered.major:
            yield Check("torch", "error", f"{problem}. Upgrade the driver, or install a build for the older CUDA.")
        elif needed > offered:
            yield Check("torch", "note", f"{problem}. That mostly works; kernels compiled at run time may not.")
    if not build.architectures:
        return
    gpu_sms = {round(gpu.device.compute_capability * 10) for gpu in gpus if gpu.device.compute_capability}
    for gpu_sm in sorted(gpu_sms):
        if not any(_runs_on(architecture, gpu_sm) for architecture in build.architectures):
            problem = f"has no kernels for sm_{gpu_sm}, only {', '.join(build.architectures)}"
            yield Check("torch", "error", f"{problem}. Install a build that has.")


def _runs_on(architecture: str, gpu_sm: int) -> bool:
    """Return whether code built for an architecture such as "sm_80" or "compute_90a" runs on a GPU such as sm 89.

    Machine code (sm_) runs on later GPUs of the same major version. PTX (compute_) runs on any later GPU.
    """
    kind, _, version = architecture.partition("_")
    built_sm = int(version.rstrip("af"))
    is_same_major = built_sm // 10 == gpu_sm // 10
    return built_sm <= gpu_sm and (kind == "compute" or is_same_major)
