"""One run of a command under its warden, with a private folder for its output and its probes' reports."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

import psutil

from gputop.children import reaper
from gputop.collectors.jobs.feed import read_feed
from gputop.errors import GputopError
from gputop.pytorch.inject import SITE, with_probe
from gputop.samples import Probe

LOG_TAIL_BYTES = 2**18  # holds the tracebacks of eight ranks, and their launcher's
KILLED_WITHIN_S = 20  # a process that is stuck in the driver cannot be killed; its warden goes on waiting for it
NEW_PEAK = 1.002  # finding what processes share walks their page tables, so it is done only for this much more
POLL_S = 0.02


class Child:
    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._folder = folder
        with (folder / "log").open("wb") as log:
            self._warden = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, folder, *_keeping_probe(command)],
                env={"PYTHONUNBUFFERED": "1"} | with_probe(os.environ, folder),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,  # so the terminal's Ctrl-C reaches gputop alone
            )
        self._root = psutil.Process(self._warden.pid)
        self._seen: set[int] = set()
        self._sharers: set[psutil.Process] = set()
        self._shared_bytes = self._peak_bytes = 0
        self.status: int | None = None

    @property
    def has_ended(self) -> bool:
        return self._warden.poll() is not None

    def probes(self) -> list[Probe]:
        return read_feed(self._folder)

    def log(self) -> str:
        with contextlib.suppress(OSError), (self._folder / "log").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - LOG_TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
        return ""

    def _processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return self._root.children(recursive=True)
        return []

    def runs_torch_unprobed(self) -> bool:
        """A probe says nothing before the first step, so its silence alone could be a slow start."""
        verdicts = []
        for process in self._processes():
            with contextlib.suppress(OSError, psutil.Error):
                if b"libtorch" in Path(f"/proc/{process.pid}/maps").read_bytes():
                    verdicts.append(_drops_probe(process.cmdline(), process.environ()))
        return bool(verdicts) and all(verdicts)

    def host_peak_bytes(self) -> int:
        """The most so far: the peaks of its processes, with the pages that they share counted once."""
        processes = self._processes()
        # Until it has run its own program, a new process shows all its parent's memory.
        lasting, self._seen = [each for each in processes if each.pid in self._seen], {each.pid for each in processes}
        peaks = _peaks(lasting)
        if peaks.keys() != self._sharers:
            self._sharers, self._shared_bytes = set(peaks), 0
        if sum(peaks.values()) - self._shared_bytes > NEW_PEAK * self._peak_bytes:
            with contextlib.suppress(psutil.Error):
                shared_bytes = _counted_twice(list(peaks))
                if _peaks(list(peaks)).keys() == peaks.keys():  # one that ended meanwhile seemed to share nothing
                    self._shared_bytes = shared_bytes
                    self._peak_bytes = max(self._peak_bytes, sum(peaks.values()) - shared_bytes)
        return self._peak_bytes

    def end(self, grace_s: float, hurried: Callable[[], bool] = lambda: False) -> None:
        """First as Ctrl-C would, so that the script removes its temporary files and closes its trackers."""
        assert self._warden.stdin and self._warden.stdout
        if self._warden.stdin.closed:
            return
        for order, wait_s in ((reaper.INTERRUPT, grace_s), (reaper.KILL, KILLED_WITHIN_S)):
            with contextlib.suppress(OSError):
                self._warden.stdin.write(order)
            until = time.monotonic() + wait_s
            while not self.has_ended and time.monotonic() < until and not (order == reaper.INTERRUPT and hurried()):
                time.sleep(POLL_S)
        with self._warden.stdin, self._warden.stdout as said:
            if self.has_ended:
                self.status = int(said.read() or self._warden.returncode)


def _drops_probe(argv: Sequence[str], environment: dict[str, str]) -> bool:
    """An environment with no PATH may only have been overwritten by setproctitle."""
    flags = takewhile(lambda word: re.fullmatch("-[a-zA-Z]+", word), argv[1:])
    kept = str(SITE) in environment.get("PYTHONPATH", "") and "GPUTOP_FEED" in environment
    return any(set(flag) & set("IES") for flag in flags) or ("PATH" in environment and not kept)


def _keeping_probe(command: Sequence[str]) -> list[str]:
    """`env PYTHONPATH=src python ...` would drop it."""
    return [
        word.replace("=", f"={SITE}{os.pathsep}", 1) if command[0] == "env" and word.startswith("PYTHONPATH=") else word
        for word in command
    ]


def _peaks(processes: Sequence[psutil.Process]) -> dict[psutil.Process, int]:
    """In bytes, of those that still have memory."""
    peaks = {}
    for process in processes:
        with contextlib.suppress(OSError):
            if sizes := re.findall(rb"Vm(?:HWM|RSS):\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_bytes()):
                peaks[process] = 1024 * max(map(int, sizes))
    return peaks


def _counted_twice(processes: Sequence[psutil.Process]) -> int:
    """Proportional sizes would give part of the libraries to other jobs, so the largest process counts in full."""
    if len(processes) < 2:
        return 0
    largest, *others = sizes = sorted((each.memory_full_info() for each in processes), key=lambda size: -size.rss)
    once = max(sum(size.pss for size in sizes), largest.rss + sum(size.uss for size in others))
    return int(sum(size.rss for size in sizes) - once)


@contextlib.contextmanager
def started(command: Sequence[str]) -> Iterator[Child]:
    with contextlib.ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gputop-tune-", ignore_cleanup_errors=True))
            child = Child(command, Path(folder).absolute())
        except OSError as error:
            raise GputopError("cannot-run", f"Cannot start a trial: {error}.") from None
        stack.callback(child.end, 0)
        yield child
