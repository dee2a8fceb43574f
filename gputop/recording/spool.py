"""The monitor's whole session, kept compressed in private temporary files so that `s` can save all of it."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple

from gputop.errors import write_error
from gputop.recording.snapshot.codec import FULL_LINE, Tally, header_line
from gputop.recording.snapshot.export import COMPRESS_LEVEL, create_file
from gputop.recording.snapshot.fleet import encoder_for
from gputop.recording.snapshot.lines import GZIP_WBITS
from gputop.samples import Origin, Sample

CHUNK_BYTES = 2**16
FILES = 8  # the budget is split over this many, since only a whole file can be dropped


class _SpoolFile(NamedTuple):
    """A temporary file of finished minutes, each a gzip member. They need no index, which would grow all week."""

    file: IO[bytes]  # deleted once nothing refers to it
    size_bytes: int
    began_s: float

    def chunks(self) -> Iterator[bytes]:
        """Yield the file's first `size_bytes` in pieces. Another thread may append to it meanwhile."""
        for offset in range(0, self.size_bytes, CHUNK_BYTES):
            yield os.pread(self.file.fileno(), min(CHUNK_BYTES, self.size_bytes - offset), offset)


class Saved(NamedTuple):
    """How much of a session went into a saved snapshot."""

    span_s: float
    dropped_s: float  # missing from the start of the session


class Spool:
    """Keeps the monitor's samples in temporary files, so that the user can save them. Over budget, the oldest go."""

    def __init__(self, origin: Origin, budget_bytes: float) -> None:
        self._header, self._budget_bytes = header_line(origin), budget_bytes
        self._files: list[_SpoolFile] = []
        self._encoder = encoder_for(origin, self._header)
        self._minute_lines: list[bytes] = []
        # Lines are compressed as they come, because a fleet's whole minute at once would delay key presses.
        self._minute_compressed: list[bytes] = []
        self._compressor = zlib.compressobj()
        self._began_s: float | None = None
        self._minute_began_s = self._time_s = 0.0

    def add(self, sample: Sample) -> None:
        """Add a sample to the current minute, which is in memory. If it opens a new minute, the last goes to disk."""
        line = self._encoder.encode(sample)
        if line.startswith(FULL_LINE) and self._minute_lines:
            try:
                self._store_minute(b"".join([*self._minute_compressed, self._compressor.flush()]))
            except OSError:  # the disk is full: drop the stored files to free it. Saving reports what is missing
                self._files = []
            self._minute_lines = []
        if not self._minute_lines:
            self._minute_began_s, self._minute_compressed = sample.time_s, []
            self._compressor = zlib.compressobj(COMPRESS_LEVEL, wbits=GZIP_WBITS)
        if self._began_s is None:
            self._began_s = sample.time_s
        self._time_s = sample.time_s
        self._minute_lines.append(line)
        self._minute_compressed.append(self._compressor.compress(line))

    def _store_minute(self, gzip_member: bytes) -> None:
        """Append a finished minute to the newest file, or to a new one, and drop the oldest files beyond the budget."""
        if not self._files or self._files[-1].size_bytes >= self._budget_bytes / FILES:
            self._files.append(_SpoolFile(tempfile.TemporaryFile(), 0, self._minute_began_s))  # noqa: SIM115
        newest = self._files[-1]
        newest.file.write(gzip_member)
        newest.file.flush()
        self._files[-1] = newest._replace(size_bytes=newest.size_bytes + len(gzip_member))
        while sum(file.size_bytes for file in self._files) > self._budget_bytes:
            del self._files[0]

    def saver(self) -> Callable[[Path], Saved]:
        """Return a function that saves the session as it is now. It may run in another thread while samples come."""
        files, last_lines = list(self._files), b"".join(self._minute_lines)
        kept_from_s = files[0].began_s if files else self._minute_began_s
        dropped_s = 0 if self._began_s is None else kept_from_s - self._began_s
        saved = Saved(self._time_s - kept_from_s, dropped_s)

        def save(path: Path) -> Saved:
            try:
                with create_file(path) as output:
                    _write_snapshot(output, self._header, files, last_lines)
            except OSError as error:
                raise write_error(path, error) from None
            return saved

        return save


def _write_snapshot(output: BinaryIO, header: bytes, files: Sequence[_SpoolFile], last_lines: bytes) -> None:
    """Write a whole snapshot: the header, the spooled minutes as they are, the unfinished minute, and the trailer."""
    tally = Tally(header)
    output.write(gzip.compress(header, mtime=0))
    for file in files:
        output.writelines(file.chunks())
        for lines in _decompress_members(file.chunks()):  # the trailer's checksum is of the uncompressed text
            tally.add(lines, lines.count(b"\n"))
    tally.add(last_lines, last_lines.count(b"\n"))
    output.write(gzip.compress(last_lines, COMPRESS_LEVEL, mtime=0))
    output.write(gzip.compress(tally.trailer_line(), mtime=0))


def _decompress_members(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the text of consecutive gzip members, which may begin and end anywhere in the chunks."""
    decompressor = zlib.decompressobj(GZIP_WBITS)
    for chunk in chunks:
        while chunk:
            yield decompressor.decompress(chunk)
            chunk = decompressor.unused_data
            if decompressor.eof:
                decompressor = zlib.decompressobj(GZIP_WBITS)
