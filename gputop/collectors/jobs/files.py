"""Open a running job's files from outside, without disturbing the job and without blocking."""

import contextlib
import os
import re
import stat
from typing import BinaryIO

from gputop.collectors.host.procfs import read_uid, read_whole


def path_for(pid: int, path: str) -> str:
    """Return the path by which gputop reaches a file that a process calls `path`, even inside a container."""
    return f"/proc/{pid}/root{path}" if os.path.isabs(path) else f"/proc/{pid}/cwd/{path}"


def open_regular_file(pid: int, path: str) -> BinaryIO | None:
    """Open a file for reading on behalf of the process `pid`. `path` comes from `path_for`, or is in /proc/PID/fd.

    Return None if it is missing, is no regular file, or may not be read by this user or by the process's. A pipe, a
    terminal or a device is never opened, since even that can change what its other users see.
    """
    try:
        handle = os.open(path, os.O_PATH)  # only names the file, so that what is checked is also what is opened
    except (OSError, ValueError):
        return None
    try:
        status = os.fstat(handle)
        if stat.S_ISREG(status.st_mode) and _process_may_read(pid, status):
            return open(f"/proc/self/fd/{handle}", "rb", buffering=0)
        return None
    except OSError:
        return None
    finally:
        os.close(handle)


def read_start(pid: int, path: str, max_bytes: int) -> bytes:
    """Return the start of the regular file that a process calls `path`, or no bytes if it cannot be read."""
    file = open_regular_file(pid, path_for(pid, path))
    if file is None:
        return b""
    with file, contextlib.suppress(OSError):
        return file.read(max_bytes)
    return b""


def _process_may_read(pid: int, status: os.stat_result) -> bool:
    """Return whether the user of a process may read a file. Without this, a job could make root read any file."""
    uid = read_uid(pid)
    if uid in (0, os.geteuid(), status.st_uid) or status.st_mode & stat.S_IROTH:
        return True
    id_lines = re.findall(rb"^(?:Gid|Groups):(.*)$", read_whole(f"/proc/{pid}/status"), re.MULTILINE)
    group_ids = {int(word) for line in id_lines for word in line.split()}
    return bool(status.st_mode & stat.S_IRGRP) and status.st_gid in group_ids
