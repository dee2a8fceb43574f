"""The places that a job writes to, each of which gives what is new since it was last read."""

import os
import re
import shutil
import stat
from collections import Counter
from typing import BinaryIO, NamedTuple, Protocol

from gputop.collectors.jobs.files import path_for
from gputop.collectors.jobs.proctree import LocalProcess

TAIL_BYTES = 2**16  # the most that is parsed at a time
HEADING_SEARCH_BYTES = 2**21  # how far before that the heading of the present epoch is looked for
CLOCK_SLACK_S = 2
PANE_HISTORY_LINES = 200
TMUX_TIMEOUT_S = 2


class Written(NamedTuple):
    """What a job has written since the last read."""

    data: bytes
    time_s: float  # of the last write
    follows_gap: bool = False  # something before it was skipped


class Output(Protocol):
    """A file or a tmux pane."""

    name: str
    is_own: bool  # all that it holds was written by this run of the job
    is_screen: bool  # it shows only the latest state of a progress bar

    def read(self, time_s: float) -> Written | None:
        """Return what is new, or None if nothing is. Raise OSError if the output cannot be read."""

    def close(self) -> None: ...


class LogFile:
    """A regular file, read from near its end. It stays open, so it can be read after the job has gone."""

    is_screen = False

    def __init__(self, file: BinaryIO, name: str, is_own: bool) -> None:
        self._file, self.name, self.is_own = file, name, is_own
        self._offset = 0
        self._read_at_s: float | None = None

    def read(self, time_s: float) -> Written | None:
        """Return the end of what has been appended. A file that was emptied is read from its start again."""
        status = os.fstat(self._file.fileno())
        previous_read_s, self._read_at_s = self._read_at_s, time_s
        if status.st_size == self._offset:
            return None
        start = max(self._offset if self._offset < status.st_size else 0, status.st_size - TAIL_BYTES)
        data = os.pread(self._file.fileno(), status.st_size - start, start)
        follows_gap, self._offset = start != self._offset, start + len(data)
        if follows_gap and start and not self.name.endswith(".wandb") and "tfevents" not in self.name:
            rest_of_cut_line = re.match(rb"[^\r\n]*", data)
            data = data[rest_of_cut_line.end() if rest_of_cut_line else 0 :]
            data = self._epoch_heading_before(start) + data if previous_read_s is None else data
        # A file server's clock may differ from this one, or it may update the time late.
        is_plausible = (previous_read_s or 0) - CLOCK_SLACK_S <= status.st_mtime <= time_s + CLOCK_SLACK_S
        return Written(data, status.st_mtime if is_plausible else time_s, follows_gap)

    def _epoch_heading_before(self, offset: int) -> bytes:
        """Return the last line like "Epoch 3/10" before an offset, since Keras prints that only once an epoch."""
        start = max(offset - HEADING_SEARCH_BYTES, 0)
        earlier = b"\n" + os.pread(self._file.fileno(), offset - start, start)
        heading = re.compile(rb"\nEpoch \d+/\d+\r?\n").match(earlier, max(earlier.rfind(b"\nEpoch "), 0))
        return heading[0] if heading else b""

    def close(self) -> None:
        self._file.close()


class TmuxPane:
    """The tmux pane in which a process runs. tmux is asked for its text, and the terminal itself is never opened."""

    name, is_own, is_screen = "tmux pane", False, True

    def __init__(self, process: LocalProcess, terminal: str) -> None:
        """Raise OSError unless the process was started in tmux. `terminal` is a path such as "/dev/pts/3"."""
        socket = process.environment.get("TMUX", "").rsplit(",", 2)[0]
        pane, tmux = process.environment.get("TMUX_PANE", ""), shutil.which("tmux")
        if not (tmux and socket and re.fullmatch(r"%\d+", pane)):
            raise FileNotFoundError
        self._owner, socket_status = os.stat(f"/proc/{process.pid}"), os.stat(path_for(process.pid, socket))
        # The socket is used by its plain path, which still leads to it once the process has gone.
        if not (stat.S_ISSOCK(socket_status.st_mode) and os.path.samestat(socket_status, os.stat(socket))):
            raise FileNotFoundError
        describe = ["display-message", "-p", "-t", pane, "#{pane_tty} #{alternate_on}"]
        capture = ["capture-pane", "-p", "-J", "-S", f"-{PANE_HISTORY_LINES}", "-t", pane]
        self._command = [tmux, "-u", "-S", socket, *describe, ";", *capture]
        self._terminal = terminal
        self._lines: list[bytes] | None = None

    def read(self, time_s: float) -> Written | None:
        """Return the lines that were not in the pane before."""
        description, *lines = self._run_tmux().rstrip().split(b"\n")
        if description != f"{self._terminal} 0".encode():
            raise FileNotFoundError  # the pane is another terminal's, or a full-screen program covers the job
        is_first, earlier, self._lines = self._lines is None, Counter(self._lines or ()), lines
        new_lines = []
        for line in lines:
            earlier[line] -= 1
            if earlier[line] < 0:
                new_lines.append(line + b"\n")
        written_s = min(os.stat(self._terminal).st_mtime, time_s) if is_first else time_s
        return Written(b"".join(new_lines)[-TAIL_BYTES:], written_s) if new_lines else None

    def _run_tmux(self) -> bytes:
        """Return tmux's output. It runs as the job's user, since a tmux server can make its client run commands."""
        import subprocess  # slow to import, and most jobs are not in tmux

        is_other_user = self._owner.st_uid != os.geteuid()
        try:
            return subprocess.run(
                self._command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=TMUX_TIMEOUT_S,
                check=True,
                cwd="/",
                env={},
                start_new_session=True,
                user=self._owner.st_uid if is_other_user else None,
                group=self._owner.st_gid if is_other_user else None,
                extra_groups=[] if is_other_user else None,
            ).stdout
        except subprocess.SubprocessError as error:
            raise OSError(str(error)) from error

    def close(self) -> None:
        pass
