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
from itertools import count
from pathlib import Path
from typing import BinaryIO

from gputop.errors import GputopError, write_error
from gputop.recording.recording import unknown_date_order, unknown_interval
from gputop.recording.snapshot.codec import FULL_LINE, Tally, header_line
from gputop.recording.snapshot.fleet import MAX_HOSTS, encoder_for
from gputop.recording.snapshot.members import GZIP_WBITS
from gputop.samples import Origin, Sample

FLUSH_WITHIN_S = 3.5  # so that a kill loses under 5 s, even when a wedged GPU makes the next tick a second late
COMPRESS_LEVEL = 6


def create_file(path: Path, overwrite: bool = False) -> BinaryIO:
    """Open a file that only this user can read, as it holds other people's command lines. A device stays as it is."""
    try:
        with contextlib.ExitStack() as on_error:
            file = on_error.enter_context(os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb"))
            if stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                _require_replaceable(path, status, overwrite)
                with contextlib.suppress(PermissionError):  # some mounts have no modes
                    os.fchmod(file.fileno(), 0o600)
                file.truncate(0)
            on_error.pop_all()
    except OSError as error:
        raise write_error(path, error) from None
    return file


def _require_replaceable(path: Path, status: os.stat_result, overwrite: bool) -> None:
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
def whole_or_not_at_all(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """An empty private file, which takes the place of `path` if all goes well. A device is written directly."""

    def check() -> None:
        if path.exists():
            _require_replaceable(path, path.stat(), overwrite)

    try:
        if path.exists() and not path.is_file():
            yield path
            return
        check()
        target = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(prefix=".gputop-", dir=target.parent) as folder, _removed_if_killed(folder):
            draft = Path(folder, target.name)
            draft.touch(0o600)
            yield draft
            check()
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
    """An empty file in the working folder, or in the home folder if that one is not the user's to write in."""
    folder = Path.cwd() if os.access(".", os.W_OK) else Path.home()
    stem = time.strftime("gputop-%Y%m%d-%H%M%S")
    paths = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.jsonl.gz" for n in count(1))
    path = next(path for path in paths if not path.exists())
    create_file(path).close()
    return path


class Export:
    """To a file, each minute a gzip member of its own; or to standard output, as plain lines."""

    def __init__(self, path: Path | None, origin: Origin, overwrite: bool = False) -> None:
        if origin.interval_unknown or origin.date_order_unknown:  # a guess would be stored as a fact
            raise unknown_interval("a snapshot") if origin.interval_unknown else unknown_date_order("a snapshot")
        self.path = path
        self._file = create_file(path, overwrite) if path else sys.stdout.buffer
        self._member: zlib._Compress | None = None
        header = header_line(origin)
        self._encoder, self._tally = encoder_for(origin, header), Tally(header)
        self._times_s: dict[str | None, float] = {}  # by host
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
        if len(self._times_s) >= MAX_HOSTS and sample.host.name not in self._times_s:  # or it could not be read
            raise OSError(errno.EFBIG, f"A recording holds at most {MAX_HOSTS:,} hosts")
        line = self._encoder.encode(sample)
        if line.startswith(FULL_LINE):
            self._end_member()
        self._write(line)
        self._tally.add(line)
        next_due_s = 2 * sample.time_s - self._times_s.get(sample.host.name, 0)
        self._times_s[sample.host.name] = sample.time_s
        if self._member is None or next_due_s - self._flushed_s > FLUSH_WITHIN_S:
            self._flushed_s = sample.time_s
            self._flush(zlib.Z_SYNC_FLUSH)

    def close(self) -> None:
        try:
            self._end_member()
            self._write(self._tally.trailer_line())
            self._end_member()
        finally:
            if self.path:
                self._file.close()

    def _write(self, line: bytes) -> None:
        if self.path and self._member is None:
            self._member = zlib.compressobj(COMPRESS_LEVEL, wbits=GZIP_WBITS)
        self._file.write(self._member.compress(line) if self._member else line)

    def _flush(self, mode: int) -> None:
        member = self._member
        if mode == zlib.Z_FINISH:
            self._member = None
        if member:
            self._file.write(member.flush(mode))
        self._file.flush()

    def _end_member(self) -> None:
        self._flush(zlib.Z_FINISH)
