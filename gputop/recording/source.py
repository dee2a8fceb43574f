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
_STRETCH_BYTES = 2**12
_WINDOW_BYTES = 2**15  # gzip looks back this far, so a log that packs so well has a timestamp in any such piece


class Damaged(Exception):
    """The bytes end here, though the file does not."""


class Source:
    """A pipe is copied into a private temporary file, as far as it is read."""

    def __init__(self, path: Path) -> None:
        self.name = "Standard input" if str(path) == "-" else str(path)
        self.is_live = False
        self.share: float | None = None  # how far the latest `chunks` has come
        self._path = path
        self._pipe: BufferedIOBase | None = None
        self._is_no_bomb = False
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
        self._pipe, self._copy = pipe, tempfile.TemporaryFile()  # noqa: SIM115
        atexit.register(self._copy.close)
        self._path = Path(f"/proc/self/fd/{self._copy.fileno()}")  # it has no name, so no kill can leave it behind
        lines, deadline = self._pull().count(b"\n"), time.monotonic() + LIVE_AFTER_S
        while self._pipe and self._copy.tell() < HEAD_BYTES and not self.is_live:
            lines += self._pull().count(b"\n")
            self.is_live = bool(self._pipe) and time.monotonic() > deadline and lines >= LIVE_HEAD_LINES

    def _pull(self) -> bytes:
        """Ctrl-C ends the input, as it ends the tool that writes it, and what has come is still read."""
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
        while self._pull():
            pass
        return self._path

    def first_bytes(self) -> bytes:
        try:
            with self._path.open("rb") as file:
                return (gzip.GzipFile(fileobj=file) if self._gzipped else file).read1(CHUNK_BYTES)
        except (OSError, EOFError, zlib.error):
            return b""

    def size_bytes(self) -> int:
        """Unpacked. A gzip file's is known only by unpacking it."""
        return sum(map(len, self.chunks())) if self._gzipped else self.whole_file().stat().st_size

    def chunks(self, start: int = 0, wait: bool = True) -> Iterator[bytes]:
        """Without `wait`, only what a live pipe has brought so far."""
        try:
            with (self.whole_file() if self._gzipped else self._path).open("rb") as file:
                size = max(self._path.stat().st_size, 1)
                for chunk in self._unpacked(file, start) if self._gzipped else self._plain(file, start, wait):
                    self.share = None if self._pipe else min(file.tell() / size, 1)
                    yield chunk
        except EOFError:
            raise Damaged("its gzip data is cut short") from None
        except (gzip.BadGzipFile, zlib.error):
            raise Damaged("its gzip data is damaged") from None
        except OSError as error:
            raise self._unreadable(error) from None

    def _plain(self, file: BinaryIO, start: int, wait: bool) -> Iterator[bytes]:
        file.seek(start)
        while (chunk := file.read(CHUNK_BYTES)) or ((wait or not self.is_live) and self._pull()):
            if chunk:
                yield chunk

    def _unpacked(self, file: BinaryIO, start: int) -> Iterator[bytes]:
        for stretch in _stretches(file):
            ends_a_line = b"\n" in stretch or b"\r" in stretch  # one that does not meets the limit on lines sooner
            if not self._is_no_bomb and ends_a_line and _is_dense(stretch):
                self._refuse_bomb()
            yield from (stretch[at : at + CHUNK_BYTES] for at in range(max(start, 0), len(stretch), CHUNK_BYTES))
            start -= len(stretch)

    def _refuse_bomb(self) -> None:
        """Looks ahead, since unpacking is a hundred times as fast as parsing."""
        size = lines = 0
        with self._path.open("rb") as file, suppress(EOFError, gzip.BadGzipFile, zlib.error):
            for stretch in filter(_is_dense, _stretches(file)):
                size, lines = size + len(stretch), lines + (b"\n" in stretch and stretch.count(b"\n"))
                if size > BOMB_BYTES or lines > BOMB_LINES:
                    raise GputopError(
                        "too-large",
                        f"{self.name} looks like a gzip bomb: over {BOMB_BYTES >> 20} MiB or {BOMB_LINES:,} lines of "
                        f"it are packed over {REPEATING_BOMB_RATIO} to 1. If it is a real log, unpack it first.",
                    )
        self._is_no_bomb = True


def _is_dense(stretch: bytes) -> bool:
    ratio = len(stretch) / _STRETCH_BYTES
    return ratio > BOMB_RATIO or (ratio > REPEATING_BOMB_RATIO and stretch[-_WINDOW_BYTES:] in stretch[:-1])


def _stretches(file: BinaryIO) -> Iterator[bytes]:
    """What each few KiB of a gzip file unpack to, up to any damage."""
    sips: Any = SimpleNamespace(read=lambda size: file.read(min(size, _STRETCH_BYTES // 2)))
    unpacker, end = gzip.GzipFile(fileobj=sips, mode="rb"), _STRETCH_BYTES
    held: list[bytes] = []
    try:
        while chunk := unpacker.read1(HEAD_BYTES):
            if file.tell() > end:
                yield b"".join(held)
                held, end = [], file.tell() + _STRETCH_BYTES - 1
            held.append(chunk)
    except (EOFError, gzip.BadGzipFile, zlib.error):
        yield b"".join(held)
        raise
    yield b"".join(held)
