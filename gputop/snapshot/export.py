"""Write a snapshot as the session goes, so that one that is killed still opens."""

import gzip
import hashlib
import os
import stat
import sys
import time
from itertools import count
from pathlib import Path
from typing import BinaryIO

from gputop.errors import GputopError
from gputop.samples import Origin, Sample
from gputop.snapshot.codec import Encoder, header_line, trailer_line

BLOCK_S = 60
FLUSH_EVERY_S = 4
COMPRESS_LEVEL = 6


def create_file(path: Path, overwrite: bool = False) -> BinaryIO:
    """Private to the user, as it holds other people's command lines."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if overwrite else 0), 0o600)
    except OSError as error:
        raise write_error(path, error) from None
    status = os.fstat(descriptor)
    if stat.S_ISREG(status.st_mode) and status.st_size:
        os.close(descriptor)
        raise GputopError("file-exists", f"{path} exists already. Choose another name, or give --force to replace it.")
    return os.fdopen(descriptor, "wb")


def new_snapshot_path() -> Path:
    """An empty file in the working folder, or in the home folder if that one is not the user's to write in."""
    folder = Path.cwd() if os.access(".", os.W_OK) else Path.home()
    stem = time.strftime("gputop-%Y%m%d-%H%M%S")
    paths = (folder / f"{stem}{f'-{n}' if n > 1 else ''}.jsonl.gz" for n in count(1))
    path = next(path for path in paths if not path.exists())
    create_file(path).close()
    return path


def write_error(path: Path, error: OSError) -> GputopError:
    return GputopError("cannot-write", f"Cannot write {path}: {error.strerror}.")


class Export:
    """To a file, each minute a gzip member of its own; or to standard output, as plain lines."""

    def __init__(self, path: Path | None, origin: Origin, overwrite: bool = False) -> None:
        self.path = path
        self.samples = 0
        self._file = create_file(path, overwrite) if path else sys.stdout.buffer
        self._member: gzip.GzipFile | None = None
        self._digest = hashlib.sha256()
        self._encoder = Encoder()
        self._block_ends_s = self._flush_due_s = 0.0
        try:
            self._write(header_line(origin))
            self._end_member()
        except OSError as error:
            raise (write_error(path, error) if path else error) from None

    def add(self, sample: Sample) -> None:
        if sample.time_s >= self._block_ends_s:
            self._end_member()
            self._encoder, self._block_ends_s = Encoder(), sample.time_s + BLOCK_S
        self._write(self._encoder.encode(sample))
        self.samples += 1
        if self.path is None or sample.time_s >= self._flush_due_s:
            self._flush_due_s = sample.time_s + FLUSH_EVERY_S
            (self._member or self._file).flush()

    def close(self) -> None:
        self._end_member()
        self._write(trailer_line(self.samples, self._digest.hexdigest()))
        self._end_member()
        if self.path:
            self._file.close()

    def _write(self, line: bytes) -> None:
        if self.path and self._member is None:
            self._member = gzip.GzipFile("", "wb", COMPRESS_LEVEL, self._file, mtime=0)
        self._digest.update(line)
        (self._member or self._file).write(line)

    def _end_member(self) -> None:
        if self._member:
            self._member.close()
            self._member = None
        self._file.flush()
