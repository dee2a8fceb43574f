"""Sample a Python process from outside with py-spy, which only reads its memory and never pauses it."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections import Counter, defaultdict
from itertools import pairwise
from typing import Any

from gputop.children.process import ChildProcess
from gputop.collectors.host.procfs import read_uid, read_whole
from gputop.collectors.jobs.stacks.places import Frame, Stack
from gputop.collectors.jobs.stacks.trace import Trace
from gputop.samples.stacks import Refusal

CAP_SYS_PTRACE = 1 << 19
CONTAINER_MARKERS = ("/.dockerenv", "/run/.containerenv")
_SOURCE_PATH = re.compile(r"<[\w .-]+>|.*\.py|/.*|\./.*")
_DENIED = re.compile(rb"Permission denied|Operation not permitted", re.IGNORECASE)


class RefusedError(Exception):
    """A process's stacks cannot be read."""

    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


def find_py_spy() -> str | None:
    """Return the path of py-spy. It is installed with gputop, into a folder that under pipx is not on PATH."""
    user_scripts = sysconfig.get_path("scripts", "posix_user")
    folders = os.path.dirname(sys.executable), sysconfig.get_path("scripts"), user_scripts
    return shutil.which("py-spy", path=os.pathsep.join(folders)) or shutil.which("py-spy")


class Recording:
    """A run of py-spy, which samples a process at random intervals so that it cannot keep time with a step."""

    def __init__(self, pid: int, rate_hz: int, duration_s: int) -> None:
        """Start to record. Raise a RefusedError if py-spy cannot be started."""
        self._pid, self._samples = pid, rate_hz * duration_s
        options = f"--pid {pid} --rate {rate_hz} --duration {duration_s} --nonblocking --idle --threads"
        output = "--full-filenames --format chrometrace --output /dev/stderr"  # it prints messages on standard output
        argv = [find_py_spy() or "py-spy", "record", *options.split(), *output.split()]
        try:
            self.child = ChildProcess(
                argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env={}
            )
        except OSError:
            raise RefusedError("no-py-spy") from None
        self._started_s = time.time()

    def finish(self) -> Trace:
        """Wait for the end, and return the main thread's stacks. Raise a RefusedError if py-spy failed."""
        with self.child:
            _, output = self.child.communicate()
        try:
            events = json.loads(output)
        except ValueError:
            raise RefusedError(why_denied(self._pid) if _DENIED.search(output) else "unreadable") from None
        changes = _mend_torn_stacks(_main_thread_changes(events))
        spans = [(stack, end_ms - start_ms) for (start_ms, stack), (end_ms, _) in pairwise(changes.items())]
        return Trace(self._started_s + min(changes, default=0) / 1000, self._samples, spans)


def _main_thread_changes(events: list[dict[str, Any]]) -> dict[int, Stack]:
    """Return the main thread's stack at each millisecond at which it changed, from the events of a Chrome trace.

    An event begins or ends one frame. The outermost frame is py-spy's label for the thread.
    """
    events_by_thread = defaultdict(list)
    for event in events:
        events_by_thread[event["tid"]].append(event)
    threads = list(events_by_thread.values())
    main_threads = [thread for thread in threads if thread[0]["name"].endswith(": MainThread")]
    frames: list[Frame] = []
    changes = {}
    for event in (main_threads or threads or [[]])[-1]:  # py-spy lists the oldest thread last
        if event["ph"] == "B":
            function = event["name"].rpartition(".")[2]  # without its class, which only some versions give
            frames.append(Frame(event["args"]["filename"], max(event["args"]["line"] or 0, 0), function))
        else:
            frames.pop()
        changes[event["ts"] // 1000] = tuple(frames[1:])
    return changes


def _mend_torn_stacks(changes: dict[int, Stack]) -> dict[int, Stack]:
    """Return the changes with each torn stack completed, or left out if that is not possible.

    The process runs on while py-spy reads it, so a stack may lack its outer frames, or have other memory in their
    place. The outer frames are then taken from a whole stack that has the same function.
    """
    roots = Counter((stack[0].path, stack[0].function) for stack in changes.values() if stack)
    callers: dict[tuple[str, str], Stack] = dict.fromkeys((root for root, _ in roots.most_common(1)), ())
    mended = {}
    for time_ms, stack in changes.items():
        if not all(_SOURCE_PATH.fullmatch(frame.path) for frame in stack):
            continue
        if not stack:  # the trace's end
            mended[time_ms] = stack
        elif (outer_frames := callers.get((stack[0].path, stack[0].function))) is not None:
            mended[time_ms] = whole = outer_frames + stack
            for depth, frame in enumerate(whole):
                if (frame.path, frame.function) not in callers:
                    callers[frame.path, frame.function] = whole[:depth]
    return mended


def why_denied(pid: int) -> Refusal:
    """Return the reason why the kernel does not let gputop read a process's memory."""
    if os.geteuid() not in (0, _real_uid(pid)):
        return "other-user"
    return host_refusal() or ("container" if os.geteuid() == 0 else "protected")


def host_refusal() -> Refusal | None:
    """Return why this machine does not let gputop read even the processes of its own user, or None if it does."""
    scope = int(read_whole("/proc/sys/kernel/yama/ptrace_scope") or 0)
    capabilities = re.search(rb"^CapEff:\s*(\w+)", read_whole("/proc/self/status"), re.MULTILINE)
    may_trace = capabilities is not None and int(capabilities[1], 16) & CAP_SYS_PTRACE
    if scope == 3:
        return "yama-strict"
    if scope == 0 or may_trace:
        return None
    is_in_container = os.geteuid() == 0 or any(map(os.path.exists, CONTAINER_MARKERS))
    return "container" if is_in_container else "yama"


def _real_uid(pid: int) -> int | None:
    """Return the user who started a process. The owner of /proc/PID will not do: it is root for a protected one."""
    match = re.search(rb"^Uid:\s*(\d+)", read_whole(f"/proc/{pid}/status"), re.MULTILINE)
    return int(match[1]) if match else read_uid(pid)
