"""The list of GPU makers, and the start of their drivers."""

from typing import NamedTuple

from gputop.collectors.gpus.backend import Backend
from gputop.collectors.gpus.nvidia.backend import NvidiaBackend
from gputop.collectors.poller_thread import run_in_thread, wait
from gputop.errors import SourceError

# On a host with GPUs of several makers, they are numbered in this order.
BACKENDS: list[type[Backend]] = [
    NvidiaBackend,
]

START_TIMEOUT_S = 30  # without persistence mode, NVIDIA's driver takes several seconds to start on eight GPUs
ABSENT_CODES = ("no-driver", "no-gpu")  # errors which only mean that the host has no GPU of that maker


class Drivers(NamedTuple):
    """The backends that started, and the errors of those that are installed but did not start."""

    backends: tuple[Backend, ...] = ()
    failures: tuple[SourceError, ...] = ()


async def start_drivers() -> Drivers:
    """Start every maker's driver at once. If none starts, raise the SourceError that best explains why."""
    starts = [run_in_thread("driver", backend_class) for backend_class in BACKENDS]
    await wait(starts, START_TIMEOUT_S)
    backends: list[Backend] = []
    errors: list[SourceError] = []
    for backend_class, start in zip(BACKENDS, starts):
        if not start.done():
            message = f"The {backend_class.maker} driver gave no answer in {START_TIMEOUT_S} s. See `dmesg`."
            errors.append(SourceError("driver-hang", message))
            continue
        try:
            backends.append(start.result())
        except SourceError as error:
            errors.append(error)
    failures = [error for error in errors if error.code not in ABSENT_CODES]
    if not backends:
        raise (failures or errors)[0]
    return Drivers(tuple(backends), tuple(failures))


def maker_names() -> str:
    """Return the makers whose GPUs gputop can read, for a message: "NVIDIA", or "NVIDIA or AMD"."""
    return " or ".join(backend_class.maker for backend_class in BACKENDS)
