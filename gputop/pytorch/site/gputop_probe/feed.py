"""Writes the process's report into the feed folder, from a thread of its own. Failing to is not the job's problem."""

from __future__ import annotations

import _thread
import contextlib
import json
import os
import re
import signal
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any

SCHEMA = "gputop.feed/1"
INTERVAL_S = 0.5
LAST_WRITE_S = 2  # how long a disk that hangs may hold up the job's exit
LEFT_OVER_S = 600  # a report this old has neither a writer nor a reader


class Feed:
    def __init__(self, folder: str, report: Callable[[bool], dict[str, Any] | None]) -> None:
        self._folder, self._report = folder, report
        self._ending = False
        self._wake, self._done = _thread.allocate_lock(), _thread.allocate_lock()
        self._done.acquire()
        try:
            # Not one of `threading`'s, so that a job that counts or joins its threads does not meet it.
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # Python is shutting down, or there are no threads to be had
            self._threaded = False
        else:
            self._threaded = True

    def hurry(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._wake.release()

    def end(self) -> None:
        self._ending = True
        if self._threaded:
            self.hurry()
            self._done.acquire(timeout=LAST_WRITE_S)
        else:
            self._write(True)

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they must interrupt the job's own threads
        try:
            with contextlib.suppress(OSError):
                self._sweep()
            ending = False
            while not ending:
                self._wake.acquire(timeout=INTERVAL_S)
                ending = self._ending
                self._write(ending)
        finally:
            self._done.release()

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """What is checked is what is written to, even if someone swaps the folder in between."""
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            status = os.fstat(folder)
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                raise PermissionError
            yield folder
        finally:
            os.close(folder)

    def _write(self, ended: bool) -> None:
        report, pid = self._report(ended), os.getpid()
        if report is None:
            return
        with contextlib.suppress(OSError, MemoryError), self._opened() as folder:
            draft = f"{pid}.gputop-draft"
            try:
                file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
                with open(file, "wb") as out:
                    out.write(json.dumps({"schema": SCHEMA, **report}).encode())
                os.replace(draft, f"{pid}.json", src_dir_fd=folder, dst_dir_fd=folder)
            except OSError:
                os.unlink(draft, dir_fd=folder)

    def _sweep(self) -> None:
        with self._opened() as folder:
            for name in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if _is_left_over(name, folder):
                        os.unlink(name, dir_fd=folder)


def _is_left_over(name: str, folder: int) -> bool:
    if not re.fullmatch(r"\d+\.(json|gputop-draft)", name):
        return False
    status = os.lstat(name, dir_fd=folder)
    if not stat.S_ISREG(status.st_mode) or time.time() - status.st_mtime < LEFT_OVER_S:
        return False
    with open(os.open(name, os.O_RDONLY, dir_fd=folder), "rb") as file:
        return name.endswith("draft") or SCHEMA.encode() in file.read(64)
