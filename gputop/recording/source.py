"""The bytes of a file, a pipe or standard input, unpacked if they are gzipped, as often as they are asked for."""

import atexit
import gzip
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedIOBase
from pathlib import Path
from types import SimpleNamespace
from typing import Any, BinaryIO, cast

from gputop.errors import GputopError
from gputop.recording.recording import GZIP_MAGIC

CHUNK_BYTES = 2**16
HEAD_BYTES = 2**20  # a log shows its format and its habits within this much
LIVE_AFTER_S = 3  # a pipe that takes longer to fill the head comes from a tool that is still watching
LIVE_HEAD_LINES = 4  # enough for two header lines and a reading
# A GPU at rest shrinks a log up to 215 times. With no clock the log repeats itself as a bomb does, but is smaller.
BOMB_RATIO = 250
REPEATING_BOMB_RATIO = 100  # what the quickest gzip makes of one row
BOMB_BYTES = 256 * 2**20
BOMB_LINES = 2_000_000
_BLOCK_BYTES = 2**12
_WINDOW_BYTES = 2**15  # gzip looks back this far, so a log that packs so well has a timestamp in any such piece


class Damaged(Exception):
    """The file is damaged at this point, and nothing after it can be read."""


class Source:
    """A file, a pipe or standard input ("-") that can be read repeatedly. A pipe is copied to a temporary file."""

    def __init__(self, path: Path) -> None:
        self.name = "Standard input" if str(path) == "-" else str(path)
        self.is_live = False  # it is a pipe from a tool that is still running, as `nvidia-smi -l` does
        self.share: float | None = None  # how far the latest `chunks` has come, from 0 to 1
        self._path = path
        self._pipe: BufferedIOBase | None = None
        self._passed_bomb_check = False
        try:
            if str(path) == "-":
                if sys.stdin is None or sys.stdin.isatty():
                    raise GputopError("usage", "- reads standard input, and nothing is piped into it.")
                self._copy_head(cast(BufferedIOBase, sys.stdin.buffer))
            elif path.is_dir():
                raise GputopError("bad-file", f"{path} is a folder. Give a file.")
            elif not path.is_file():
                self._copy_head(path.open("rb"))
            with self._path.open("rb") as file:
                self._gzipped = file.read(2) == GZIP_MAGIC
        except OSError as error:
            raise self._unreadable(error) from None

    def _unreadable(self, error: OSError) -> GputopError:
        return GputopError("cannot-read", f"Cannot read {self.name}: {error.strerror}.")

    def _copy_head(self, pipe: BufferedIOBase) -> None:
        """Copy the start of a pipe to a temporary file.

        If the data comes slowly, the tool that writes it is still sampling, so stop early and set `is_live`.
        """
        self._pipe, self._copy = pipe, tempfile.TemporaryFile()  # noqa: SIM115
        atexit.register(self._copy.close)
        self._path = Path(f"/proc/self/fd/{self._copy.fileno()}")  # it has no name, so no kill can leave it behind
        lines, deadline = self._copy_more().count(b"\n"), time.monotonic() + LIVE_AFTER_S
        while self._pipe and self._copy.tell() < HEAD_BYTES and not self.is_live:
            lines += self._copy_more().count(b"\n")
            self.is_live = bool(self._pipe) and time.monotonic() > deadline and lines >= LIVE_HEAD_LINES

    def _copy_more(self) -> bytes:
        """Copy the pipe's next chunk to the temporary file and return it. It is empty at the end, or without a pipe.

        Ctrl-C ends the input, as it ends the tool that writes it, and what has come is still read.
        """
        try:
            chunk = self._pipe.read1(CHUNK_BYTES) if self._pipe else b""
        except KeyboardInterrupt:
            chunk = b""
        if not chunk:
            self._pipe = None
            return b""
        try:
            self._copy.write(chunk)
            self._copy.flush()
        except OSError as error:
            problem = f"A pipe is copied to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR, or give a file."
            raise GputopError("cannot-read", problem) from None
        return chunk

    def whole_file(self) -> Path:
        """Return the path of a regular file with all the bytes. For a pipe, this waits for its end."""
        while self._copy_more():
            pass
        return self._path

    def first_bytes(self) -> bytes:
        """Return the first chunk of the unpacked bytes, or nothing if it cannot be read."""
        try:
            with self._path.open("rb") as file:
                return (gzip.GzipFile(fileobj=file) if self._gzipped else file).read1(CHUNK_BYTES)
        except (OSError, EOFError, zlib.error):
            return b""

    def size_bytes(self) -> int:
        """Return the unpacked size. For a gzip file this unpacks all of it."""
        return sum(map(len, self.chunks())) if self._gzipped else self.whole_file().stat().st_size

    def chunks(self, start: int = 0, wait: bool = True) -> Iterator[bytes]:
        """Yield the unpacked bytes from offset `start` on. Without `wait`, stop at what a live pipe has sent so far."""
        try:
            path = self.whole_file() if self._gzipped else self._path
            with path.open("rb") as file:
                size = max(path.stat().st_size, 1)
                chunks = self._gzip_chunks(file, start) if self._gzipped else self._plain_chunks(file, start, wait)
                for chunk in chunks:
                    self.share = None if self._pipe else min(file.tell() / size, 1)
                    yield chunk
        except EOFError:
            raise Damaged("its gzip data is cut short") from None
        except (gzip.BadGzipFile, zlib.error):
            raise Damaged("its gzip data is damaged") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def _plain_chunks(self, file: BinaryIO, start: int, wait: bool) -> Iterator[bytes]:
        """Yield an uncompressed file from `start` on. If it is the copy of a pipe, copy more at its end.

        With `wait` false, stop there instead if the pipe's writer is still sampling.
        """
        file.seek(start)
        may_wait = wait or not self.is_live
        while True:
            if chunk := file.read(CHUNK_BYTES):
                yield chunk
            elif not (may_wait and self._copy_more()):
                return

    def _gzip_chunks(self, file: BinaryIO, start: int) -> Iterator[bytes]:
        """Yield a gzip file's text from the unpacked offset `start` on. Raise GputopError if it is a gzip bomb."""
        for block in _gzip_blocks(file):
            # A bomb without line ends fails the limit on a line's length anyway.
            has_line_end = b"\n" in block or b"\r" in block
            if not self._passed_bomb_check and has_line_end and _is_packed_like_bomb(block):
                self._refuse_bomb()
            for offset in range(max(start, 0), len(block), CHUNK_BYTES):
                yield block[offset : offset + CHUNK_BYTES]
            start -= len(block)

    def _refuse_bomb(self) -> None:
        """Raise GputopError if too much of the file is packed like a gzip bomb.

        This unpacks the whole file ahead of the parser, which is a hundred times as fast as parsing it.
        """
        size = lines = 0
        with self._path.open("rb") as file, suppress(EOFError, gzip.BadGzipFile, zlib.error):
            for block in filter(_is_packed_like_bomb, _gzip_blocks(file)):
                size += len(block)
                if b"\n" in block:  # far quicker than counting, where there are none
                    lines += block.count(b"\n")
                if size > BOMB_BYTES or lines > BOMB_LINES:
                    raise GputopError(
                        "too-large",
                        f"{self.name} looks like a gzip bomb: over {BOMB_BYTES >> 20} MiB or {BOMB_LINES:,} lines of "
                        f"it are packed over {REPEATING_BOMB_RATIO} to 1. If it is a real log, unpack it first.",
                    )
        self._passed_bomb_check = True


def _is_packed_like_bomb(block: bytes) -> bool:
    """Return whether text that came from `_BLOCK_BYTES` of gzip data looks like part of a gzip bomb.

    It does if it was compressed more than any real log is, or was compressed a lot and repeats itself exactly.
    """
    ratio = len(block) / _BLOCK_BYTES
    return ratio > BOMB_RATIO or (ratio > REPEATING_BOMB_RATIO and block[-_WINDOW_BYTES:] in block[:-1])


def _gzip_blocks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the text that each `_BLOCK_BYTES` of a gzip file unpack to. The text before any damage is yielded too."""
    # With short reads, the file's position shows how much compressed data the text came from.
    short_reader: Any = SimpleNamespace(read=lambda size: file.read(min(size, _BLOCK_BYTES // 2)))
    unpacker, block_end = gzip.GzipFile(fileobj=short_reader, mode="rb"), _BLOCK_BYTES
    pieces: list[bytes] = []
    try:
        while chunk := unpacker.read1(HEAD_BYTES):
            if file.tell() > block_end:
                yield b"".join(pieces)
                pieces, block_end = [], file.tell() + _BLOCK_BYTES - 1
            pieces.append(chunk)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        yield b"".join(pieces)
        raise
    yield b"".join(pieces)
