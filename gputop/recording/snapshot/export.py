"""Write a snapshot as the session goes, so that one that is killed still opens."""

import contextlib
import errno
import os
import shutil
import signal
import stat
import sys
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from gputop.errors import GputopError, write_error
from gputop.recording.recording import unknown_date_order, unknown_interval
from gputop.recording.snapshot.codec import FULL_LINE, Tally, header_line
from gputop.recording.snapshot.fleet import MAX_HOSTS, encoder_for
from gputop.recording.snapshot.lines import GZIP_WBITS
from gputop.samples import Origin, Sample

FLUSH_WITHIN_S = 3.5  # so that a kill loses under 5 s, even when a wedged GPU makes the next tick a second late
COMPRESS_LEVEL = 6


def create_file(path: Path, overwrite: bool = False) -> BinaryIO:
    """Open a file for writing that only this user can read, as it will hold other people's command lines.

    A file that has content is replaced only with `overwrite`. A device such as /dev/stdout is opened as it is.
    """
    try:
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb"))
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode):
                _require_replaceable(path, status, overwrite)
                with contextlib.suppress(PermissionError):  # some mounts have no modes
                    os.fchmod(file.fileno(), 0o600)
                file.truncate(0)
            on_error.pop_all()
    except OSError as error:
        raise write_error(path, error) from None
    return file


def _require_replaceable(path: Path, status: os.stat_result, overwrite: bool) -> None:
    """Raise GputopError if the file is another user's, or has content and `overwrite` is not set."""
    if status.st_uid != os.geteuid() and status.st_uid != _owner_of_new_files(path.resolve().parent):
        raise GputopError("cannot-write", f"{path} belongs to another user, who could read it. Choose another name.")
    if status.st_size and not overwrite:
        raise GputopError("file-exists", f"{path} exists already. Choose another name, or give --force to replace it.")


def _owner_of_new_files(folder: Path) -> int | None:
    """Return who would own a file made there. On a Windows share, or for root on NFS, it is not this user."""
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            return os.fstat(trial.fileno()).st_uid
    except OSError:
        return None


@contextlib.contextmanager
def atomic_write(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield an empty private file to write, which replaces `path` if no error occurs. A device is written directly."""

    def require_replaceable() -> None:
        if path.exists():
            _require_replaceable(path, path.stat(), overwrite)

    try:
        if path.exists() and not path.is_file():
            yield path
            return
        require_replaceable()
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".gputop-", dir=target.parent) as folder, _removed_if_killed(folder):
            draft = Path(folder, target.name)
            draft.touch(0o600)
            yield draft
            require_replaceable()  # again: the file may have been made meanwhile
            with draft.open("rb") as written:
                os.fsync(written.fileno())  # or a power cut could leave an empty file in the place of the old one
            draft.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise write_error(path, error) from None


@contextlib.contextmanager
def _removed_if_killed(folder: str) -> Iterator[None]:
    """Remove the folder before SIGTERM or a hang-up ends the process, since those run no `finally` block."""

    def remove_and_end(number: int, frame: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    with contextlib.ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, number, signal.signal(number, remove_and_end))
        yield


def new_snapshot_path() -> Path:
    """Create an empty file named after the time, and return its path. It goes in the working folder, or else home."""
    folder = Path.cwd() if os.access(".", os.W_OK) else Path.home()
    stem = time.strftime("gputop-%Y%m%d-%H%M%S")
    path, number = folder / f"{stem}.jsonl.gz", 1
    while path.exists():
        number += 1
        path = folder / f"{stem}-{number}.jsonl.gz"
    create_file(path).close()
    return path


class Export:
    """Writes a snapshot: to a file, with a gzip member for each minute, or with no path to stdout, as plain lines."""

    def __init__(self, path: Path | None, origin: Origin, overwrite: bool = False) -> None:
        """Create the file and write its header.

        A log whose interval or date order is unknown is refused, since in a snapshot the guessed times would look
        exact.
        """
        if origin.interval_unknown:
            raise unknown_interval("a snapshot")
        if origin.date_order_unknown:
            raise unknown_date_order("a snapshot")
        self.path = path
        self._file = create_file(path, overwrite) if path else sys.stdout.buffer
        self._compressor: zlib._Compress | None = None  # of the open gzip member
        header = header_line(origin)
        self._encoder, self._tally = encoder_for(origin, header), Tally(header)
        self._last_time_s_by_host: dict[str | None, float] = {}
        self._flushed_s = 0.0
        try:
            self._write(header)
            self._end_member()
        except OSError as error:
            raise (write_error(path, error) if path else error) from None

    @property
    def samples(self) -> int:
        return self._tally.samples

    def add(self, sample: Sample) -> None:
        """Write a sample, and flush if waiting for the next one would leave it unwritten for too long."""
        is_new_host = sample.host.name not in self._last_time_s_by_host
        if is_new_host and len(self._last_time_s_by_host) >= MAX_HOSTS:  # a reader would refuse the file
            raise OSError(errno.EFBIG, f"A recording holds at most {MAX_HOSTS:,} hosts")
        line = self._encoder.encode(sample)
        if line.startswith(FULL_LINE):  # each minute is a gzip member of its own, so that a reader can seek to it
            self._end_member()
        self._write(line)
        self._tally.add(line)
        interval_s = sample.time_s - self._last_time_s_by_host.get(sample.host.name, 0)
        self._last_time_s_by_host[sample.host.name] = sample.time_s
        next_sample_is_too_late = sample.time_s + interval_s - self._flushed_s > FLUSH_WITHIN_S
        if self._compressor is None or next_sample_is_too_late:  # standard output has no compressor
            self._flushed_s = sample.time_s
            self._flush(zlib.Z_SYNC_FLUSH)

    def close(self) -> None:
        """Write the last line, which holds the checksum, in a gzip member of its own, and close the file."""
        try:
            self._end_member()
            self._write(self._tally.trailer_line())
            self._end_member()
        finally:
            if self.path:
                self._file.close()

    def _write(self, line: bytes) -> None:
        """Write a line: to a file through the open gzip member or a new one, and to stdout as it is."""
        if self.path and self._compressor is None:
            self._compressor = zlib.compressobj(COMPRESS_LEVEL, wbits=GZIP_WBITS)
        self._file.write(self._compressor.compress(line) if self._compressor else line)

    def _flush(self, mode: int) -> None:
        """Hand all that is buffered to the system. The zlib mode Z_FINISH also ends the gzip member."""
        compressor = self._compressor
        if mode == zlib.Z_FINISH:  # first, so that a failed write does not leave a finished compressor in use
            self._compressor = None
        if compressor:
            self._file.write(compressor.flush(mode))
        self._file.flush()

    def _end_member(self) -> None:
        """Finish and flush the open gzip member, which is a part of the file that can be decompressed by itself."""
        self._flush(zlib.Z_FINISH)
