"""Writes the process's report into the feed folder from a background thread. A failed write is ignored."""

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
STALE_AFTER_S = 600  # a report this old has neither a writer nor a reader, and is deleted


class Feed:
    """A background thread that writes this process's report to `<pid>.json` every `INTERVAL_S`, for gputop to read."""

    def __init__(self, folder: str, make_report: Callable[[bool], dict[str, Any] | None]) -> None:
        """Start the thread. `make_report(ended)` returns the report, or None to skip a write."""
        self._folder, self._make_report = folder, make_report
        self._ending = False
        self._wake, self._done = _thread.allocate_lock(), _thread.allocate_lock()
        self._done.acquire()
        try:
            # A raw thread is invisible to `threading`, so a job that counts or joins its threads is unaffected.
            _thread.start_new_thread(self._run, ())
        except RuntimeError:  # Python is shutting down, or there are no threads to be had
            self._threaded = False
        else:
            self._threaded = True

    def write_soon(self) -> None:
        """Wake the thread, so that it writes a report now."""
        with contextlib.suppress(RuntimeError):
            self._wake.release()

    def end(self) -> None:
        """Write the final report, waiting at most `LAST_WRITE_S` for the thread to do so."""
        self._ending = True
        if self._threaded:
            self.write_soon()
            self._done.acquire(timeout=LAST_WRITE_S)
        else:
            self._write(ended=True)

    def _run(self) -> None:
        """Delete stale reports, then write a report at each interval until `end` is called."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # signals must go to the job's threads
        try:
            with contextlib.suppress(OSError):
                self._delete_stale_reports()
            ending = False
            while not ending:
                self._wake.acquire(timeout=INTERVAL_S)
                ending = self._ending
                self._write(ending)
        finally:
            self._done.release()

    def _write(self, ended: bool) -> None:
        """Replace this process's report."""
        report = self._make_report(ended)
        if report is not None:
            with contextlib.suppress(MemoryError):
                write_file(self._folder, f"{os.getpid()}.json", json.dumps({"schema": SCHEMA, **report}))

    def _delete_stale_reports(self) -> None:
        """Delete the reports and drafts that dead processes left in the folder."""
        with _open_folder(self._folder) as folder:
            for name in os.listdir(folder):
                with contextlib.suppress(OSError):
                    if _is_stale_report(name, folder):
                        os.unlink(name, dir_fd=folder)


@contextlib.contextmanager
def _open_folder(path: str) -> Iterator[int]:
    """Yield a descriptor of the folder for reports, after checking that only this user can access it.

    Writing through the descriptor is safe even if someone swaps the folder after the check.
    """
    folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        status = os.fstat(folder)
        if status.st_uid != os.getuid() or status.st_mode & 0o077:
            raise PermissionError
        yield folder
    finally:
        os.close(folder)


def write_file(folder_path: str, name: str, text: str) -> None:
    """Replace a file in the folder for reports atomically, by writing a draft and renaming it."""
    with contextlib.suppress(OSError), _open_folder(folder_path) as folder:
        draft = f"{_thread.get_native_id()}.gputop-draft"
        try:
            file = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            with open(file, "wb") as out:
                out.write(text.encode())
            os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            os.unlink(draft, dir_fd=folder)


def _is_stale_report(name: str, folder: int) -> bool:
    """Say whether a file is a probe's report or draft that has not been written for a long time."""
    if not re.fullmatch(r"\d+\.(json|stacks|worker-stacks|gputop-draft)", name):
        return False
    status = os.lstat(name, dir_fd=folder)
    if not stat.S_ISREG(status.st_mode) or time.time() - status.st_mtime < STALE_AFTER_S:
        return False
    with open(os.open(name, os.O_RDONLY, dir_fd=folder), "rb") as file:
        return name.endswith("draft") or SCHEMA.encode() in file.read(64)
