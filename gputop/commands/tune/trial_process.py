"""The processes of one trial, with a private folder for their output and their probes' reports."""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import psutil

from gputop.children.tree import ProcessTree
from gputop.collectors.jobs.feed import read_feed
from gputop.errors import GputopError
from gputop.pytorch.inject import SITE, with_probe
from gputop.samples import Probe

LOG_TAIL_BYTES = 2**18  # holds the tracebacks of eight ranks, and their launcher's
NEW_PEAK_FACTOR = 1.002  # finding what processes share walks their page tables, so it is done only for this much more


class TrialProcess:
    """One run of the user's command, with gputop's probe loaded into it to report its training steps."""

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._folder = folder
        environment = {"PYTHONUNBUFFERED": "1"} | with_probe(os.environ, folder)
        with (folder / "log").open("wb") as log:
            self.tree = ProcessTree(_keep_probe_on_path(command), folder, environment, log)
        self._root = psutil.Process(self.tree.pid)
        self._host_memory = _HostMemoryPeak()

    def probes(self) -> list[Probe]:
        """Return the latest step report that gputop's probe has written from each of the command's processes."""
        return read_feed(self._folder)

    def output(self) -> str:
        """Return the end of what the command has printed."""
        with contextlib.suppress(OSError), (self._folder / "log").open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
        return ""

    def _processes(self) -> list[psutil.Process]:
        """Return the command's process and its descendants, without the wrapper (`_root`) that started the command."""
        with contextlib.suppress(psutil.Error):
            return self._root.children(recursive=True)
        return []

    def runs_torch_without_probe(self) -> bool:
        """Return whether some processes have loaded PyTorch, and all of those were started without gputop's probe.

        The probe reports nothing before the first step, so a lack of reports alone could just be a slow start.
        """
        skips = []
        for process in self._processes():
            with contextlib.suppress(OSError, psutil.Error):
                if b"libtorch" in Path(f"/proc/{process.pid}/maps").read_bytes():
                    skips.append(_skips_probe(process.cmdline(), process.environ()))
        return bool(skips) and all(skips)

    def host_peak_bytes(self) -> int:
        """Measure the host memory of its processes, and return the peak so far."""
        return self._host_memory.update(self._processes())


class _HostMemoryPeak:
    """The peak host memory of a changing set of processes, with the pages that they share counted once."""

    def __init__(self) -> None:
        self._previous_pids: set[int] = set()
        self._measured_processes: set[psutil.Process] = set()  # those that `_shared_bytes` was measured for
        self._shared_bytes = 0
        self._peak_bytes = 0

    def update(self, processes: Sequence[psutil.Process]) -> int:
        """Measure the processes that exist now, and return the peak so far of their combined host memory.

        Finding the pages that they share is slow, so it is done only when the total may be a new peak.
        """
        # Skip processes that are new since the last call: between fork and exec, one shows all its parent's memory.
        peaks = _peak_bytes_by_process([process for process in processes if process.pid in self._previous_pids])
        self._previous_pids = {process.pid for process in processes}
        if peaks.keys() != self._measured_processes:
            self._measured_processes, self._shared_bytes = set(peaks), 0
        total_bytes = sum(peaks.values())
        if total_bytes - self._shared_bytes > NEW_PEAK_FACTOR * self._peak_bytes:
            with contextlib.suppress(psutil.Error):
                shared_bytes = _bytes_counted_twice(list(peaks))
                # Discard the result if a process ended meanwhile, since its shared pages would have been missed.
                if _peak_bytes_by_process(list(peaks)).keys() == peaks.keys():
                    self._shared_bytes = shared_bytes
                    self._peak_bytes = max(self._peak_bytes, total_bytes - shared_bytes)
        return self._peak_bytes


def _skips_probe(argv: Sequence[str], environment: dict[str, str]) -> bool:
    """Return whether a Python process was started in a way that keeps gputop's probe from loading into it.

    The probe is a sitecustomize module in SITE, which `python -I`, `-E` and `-S` ignore. It also needs SITE on
    PYTHONPATH, and GPUTOP_FEED to name the folder for its reports.
    """
    flags = takewhile(lambda word: re.fullmatch("-[a-zA-Z]+", word), argv[1:])
    if any(set(flag) & set("IES") for flag in flags):
        return True
    if "PATH" not in environment:  # setproctitle may have overwritten the environment, which then proves nothing
        return False
    return str(SITE) not in environment.get("PYTHONPATH", "") or "GPUTOP_FEED" not in environment


def _keep_probe_on_path(command: Sequence[str]) -> list[str]:
    """Return the command, with SITE added to any PYTHONPATH that it sets as in `env PYTHONPATH=src python ...`.

    SITE is the folder from which Python loads gputop's step-timing probe, so replacing PYTHONPATH would lose that.
    """
    if command[0] != "env":
        return list(command)
    return [
        word.replace("=", f"={SITE}{os.pathsep}", 1) if word.startswith("PYTHONPATH=") else word for word in command
    ]


def _peak_bytes_by_process(processes: Sequence[psutil.Process]) -> dict[psutil.Process, int]:
    """Return the peak resident memory of each process, without those that have ended."""
    peaks = {}
    for process in processes:
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_bytes()
            if sizes_kib := re.findall(rb"Vm(?:HWM|RSS):\s*(\d+) kB", status):
                peaks[process] = 1024 * max(map(int, sizes_kib))
    return peaks


def _bytes_counted_twice(processes: Sequence[psutil.Process]) -> int:
    """Return by how much the sum of the processes' resident sizes overstates their memory, because they share pages.

    Their true memory is the sum of their proportional sizes (PSS). PSS charges part of a shared library to other jobs
    that use it, so the largest process's RSS plus the others' private memory (USS) is taken if that is more.
    """
    if len(processes) < 2:
        return 0
    sizes = sorted((process.memory_full_info() for process in processes), key=lambda size: -size.rss)
    largest, *others = sizes
    true_bytes = max(sum(size.pss for size in sizes), largest.rss + sum(size.uss for size in others))
    return int(sum(size.rss for size in sizes) - true_bytes)


@contextlib.contextmanager
def start_trial(command: Sequence[str]) -> Iterator[TrialProcess]:
    """Start the command. At the end of the `with` block, kill what is left of it and remove its folder."""
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gputop-tune-", ignore_cleanup_errors=True))
            process = TrialProcess(command, Path(folder).absolute())
        except OSError as error:
            raise GputopError("cannot-run", f"Cannot start a trial: {error}.") from None
        stack.enter_context(process.tree)
        yield process
