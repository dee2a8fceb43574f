"""Write the --export snapshot of `gputop run` from a thread, so that a stalled file cannot hold up the summary."""

from collections import deque
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from gputop.collectors import poller_thread
from gputop.errors import write_error
from gputop.recording.snapshot.export import Export
from gputop.samples import Origin, Sample

MAX_BACKLOG = 600  # samples that may wait for a slow disk or pipe
FLUSH_TIMEOUT_S = 3


class BackgroundExport:
    """A snapshot whose writes never block or raise. After the first failure it stops, and `problem` says why."""

    def __init__(self, path: Path, origin: Origin, overwrite: bool) -> None:
        self.problem: str | None = None
        self._path, self._thread = path, poller_thread.PollerThreads("export")
        self._export = self._thread.run(lambda: Export(path, origin, overwrite))
        self._writes: deque[Future[Any]] = deque([self._export])  # not yet known to have succeeded, oldest first

    def add(self, sample: Sample) -> None:
        """Queue a sample to be written."""
        self._check_writes(MAX_BACKLOG)
        if not self.problem:
            self._writes.append(self._thread.run(lambda: self._export.result().add(sample)))

    def close(self) -> None:
        """Finish the file, and wait a few seconds at most for the queued writes."""
        if not self.problem:
            self._writes.append(self._thread.run(lambda: self._export.result().close()))
            wait(self._writes, FLUSH_TIMEOUT_S)
            self._check_writes(max_backlog=0)

    def _check_writes(self, max_backlog: int) -> None:
        """Set `problem` if a write has failed, or if more than `max_backlog` are still waiting."""
        while self._writes and self._writes[0].done():
            if error := self._writes.popleft().exception():
                cause = write_error(self._path, error) if isinstance(error, OSError) else error
                self.problem = self.problem or f"{cause} The recording is incomplete."
        if len(self._writes) > max_backlog:
            self.problem = self.problem or f"{self._path} takes no more data. The recording is incomplete."
