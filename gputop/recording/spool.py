"""The monitor's whole session, kept compressed in private temporary files so that `s` can save all of it."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from gputop.errors import write_error
from gputop.recording.snapshot.codec import FULL_LINE, Tally, header_line
from gputop.recording.snapshot.export import COMPRESS_LEVEL, create_file
from gputop.recording.snapshot.fleet import encoder_for
from gputop.recording.snapshot.members import GZIP_WBITS
from gputop.samples import Origin, Sample

CHUNK_BYTES = 2**16
FILES = 8  # the budget is split over this many, since only a whole file can be dropped


class Part(NamedTuple):
    """Whole minutes, each a gzip member. They need no index, which would grow all week."""

    file: IO[bytes]  # deleted once nothing refers to it
    size: int
    began_s: float

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, CHUNK_BYTES):
            yield os.pread(self.file.fileno(), min(CHUNK_BYTES, self.size - offset), offset)


class Saved(NamedTuple):
    span_s: float
    dropped_s: float  # from the start of the session


def _unpacked(chunks: Iterable[bytes]) -> Iterator[bytes]:
    member = zlib.decompressobj(GZIP_WBITS)
    for chunk in chunks:
        while chunk:
            yield member.decompress(chunk)
            chunk = member.unused_data
            if member.eof:
                member = zlib.decompressobj(GZIP_WBITS)


class Spool:
    def __init__(self, origin: Origin, budget_bytes: float) -> None:
        self._header, self._budget_bytes = header_line(origin), budget_bytes
        self._parts: list[Part] = []
        self._encoder = encoder_for(origin, self._header)
        self._lines: list[bytes] = []
        self._packed: list[bytes] = []  # as they come: a fleet's minute at once would hold the keys up
        self._packer = zlib.compressobj()
        self._began_s: float | None = None
        self._block_began_s = self._time_s = 0.0

    def add(self, sample: Sample) -> None:
        line = self._encoder.encode(sample)
        if line.startswith(FULL_LINE) and self._lines:
            try:
                self._store(b"".join([*self._packed, self._packer.flush()]))
            except OSError:  # no room: start afresh, which frees some, and let `s` say what is missing
                self._parts = []
            self._lines = []
        if not self._lines:
            self._block_began_s, self._packed = sample.time_s, []
            self._packer = zlib.compressobj(COMPRESS_LEVEL, wbits=GZIP_WBITS)
        if self._began_s is None:
            self._began_s = sample.time_s
        self._time_s = sample.time_s
        self._lines.append(line)
        self._packed.append(self._packer.compress(line))

    def _store(self, member: bytes) -> None:
        if not self._parts or self._parts[-1].size >= self._budget_bytes / FILES:
            self._parts.append(Part(tempfile.TemporaryFile(), 0, self._block_began_s))  # noqa: SIM115
        last = self._parts[-1]
        last.file.write(member)
        last.file.flush()
        self._parts[-1] = last._replace(size=last.size + len(member))
        while sum(part.size for part in self._parts) > self._budget_bytes:
            del self._parts[0]

    def saver(self) -> Callable[[Path], Saved]:
        """A function that saves the session as it is now. It may run in another thread while samples keep coming."""
        parts, present = list(self._parts), b"".join(self._lines)
        kept_from_s = parts[0].began_s if parts else self._block_began_s
        saved = Saved(self._time_s - kept_from_s, 0 if self._began_s is None else kept_from_s - self._began_s)

        def save(path: Path) -> Saved:
            tally = Tally(self._header)
            try:
                with create_file(path) as file:
                    file.write(gzip.compress(self._header, mtime=0))
                    for part in parts:
                        file.writelines(part.chunks())
                        for lines in _unpacked(part.chunks()):
                            tally.add(lines, lines.count(b"\n"))
                    tally.add(present, present.count(b"\n"))
                    file.write(gzip.compress(present, COMPRESS_LEVEL, mtime=0))
                    file.write(gzip.compress(tally.trailer_line(), mtime=0))
            except OSError as error:
                raise write_error(path, error) from None
            return saved

        return save
