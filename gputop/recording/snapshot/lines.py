"""Read a snapshot's bytes as whole lines, and find where in the file a minute begins.

A gzip file is a series of members, each compressed by itself. A snapshot has one for each minute.
"""

import os
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

from gputop.recording.recording import GZIP_MAGIC, MAX_LINE_BYTES
from gputop.recording.snapshot.codec import FULL_LINE, is_intact

GZIP_WBITS = 31  # tells zlib to use the gzip container
MAX_EXPANSION = 200  # a recording shrinks 4 to 30 times, and a bomb up to 1,000 times
# Of a member, this much is buffered until its CRC is seen. No minute is larger, but a file gzipped anew may be.
MAX_BUFFERED_BYTES = 16 * 2**20
MINUTE_START = re.compile(
    re.escape(FULL_LINE)
    + rb'(?P<time>\d{1,11}(?:\.\d{1,20})?),(?P<source>(?:"header":\d{1,10},)?(?:"host":\{"name":"[^"]{0,255})?)'
)
_MEMBER_START = GZIP_MAGIC + b"\x08\0\0\0\0\0"  # deflate, with no file name and no time
_READ_BYTES = 2**15
_PIECE_BYTES = 2**18
_PEEK_BYTES = 1024
_MAX_FALSE_STARTS = 100  # eight bytes hardly match by chance, so a file with this many is not worth searching


class DamagedBytes(ValueError):
    """The file's bytes cannot be trusted from here on."""


class _Minute(NamedTuple):
    """A place in a snapshot at which reading can start: the line with a whole sample that opens each minute."""

    offset: int
    time_s: float
    snapshot_id: bytes  # its header's CRC and its host, which tell concatenated snapshots apart


class _Piece(NamedTuple):
    """Some of a snapshot's text, which may begin or end within a line."""

    text: bytes
    is_trusted: bool  # or else each of its lines must pass its own CRC


class LineReader:
    """One pass over the lines of an open snapshot, gzipped or plain. `offset` is how far into the file it has come."""

    def __init__(self, file: BinaryIO, has_line_crcs: bool) -> None:
        self._descriptor, self._has_line_crcs = file.fileno(), has_line_crcs
        self.size = os.fstat(self._descriptor).st_size
        self.offset = 0
        self._allowed_bytes = MAX_LINE_BYTES  # how much more text may come out before the file counts as a gzip bomb
        self._is_gzipped = self._read(0, len(GZIP_MAGIC)) == GZIP_MAGIC
        self.is_cut = False  # the file ended within a member or a line
        self.is_suspect = False  # lines were given out from a member that then failed its CRC

    def seek(self, time_s: float) -> float | None:
        """Move to the snapshot's last minute that begins by `time_s`, and return its time, or None if there is none.

        Reading can start only where a minute begins. The search bisects the file's bytes. If several snapshots were
        concatenated out of order, it stays within the first.
        """
        best, end = self._first_minute_in(0, self.size), self.size
        if best is None or best.time_s > time_s:
            return None
        start = best.offset + 1
        while start < end:
            middle = (start + end) // 2
            minute = self._first_minute_in(middle, end)
            if minute and minute.snapshot_id == best.snapshot_id and best.time_s < minute.time_s <= time_s:
                best, start = minute, minute.offset + 1
            else:
                end = middle
        self.offset = best.offset
        return best.time_s

    def blocks(self) -> Iterator[bytes]:
        """Yield the text from `offset` on, in blocks of whole lines. Raise DamagedBytes where it cannot be trusted.

        Text that gzip's CRC does not vouch for is checked against each line's own CRC. An unfinished last line sets
        `is_cut`.
        """
        partial_line = bytearray()
        for text, is_trusted in self._gzip_pieces() if self._is_gzipped else self._plain_pieces():
            finished, newline, unfinished = text.rpartition(b"\n")
            block = b""
            if newline:
                block, partial_line = b"".join((partial_line, finished, newline)), bytearray()
            partial_line += unfinished
            if len(partial_line) > MAX_LINE_BYTES or block.find(b"\n") >= MAX_LINE_BYTES:
                raise DamagedBytes(f"a line is longer than {MAX_LINE_BYTES // 2**20} MiB")
            if is_trusted:
                yield block
            else:
                yield from _checked_lines(block)
        is_trailer = partial_line.endswith(b"}") and b'"sha256"' in partial_line
        if is_trailer and not self._is_gzipped:  # an editor removed the last newline
            yield bytes(partial_line + b"\n")
        elif partial_line.strip():
            self.is_cut = True

    def _read(self, offset: int, size: int = _READ_BYTES) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def _plain_pieces(self) -> Iterator[_Piece]:
        """Yield the rest of an uncompressed file."""
        while text := self._read(self.offset, _PIECE_BYTES):
            self.offset += len(text)
            yield _Piece(text, is_trusted=True)

    def _gzip_pieces(self) -> Iterator[_Piece]:
        """Yield the text of each remaining gzip member. Stop at a truncated one, even if the file has grown since."""
        while not self.is_cut and self._read(self.offset, 1):
            yield from self._member_pieces()

    def _member_pieces(self) -> Iterator[_Piece]:
        """Yield the next gzip member's text. It is buffered first, so that gzip's CRC can tell whether to trust it.

        Text from a corrupt or truncated member is marked as untrusted, so that each line's own CRC is checked. A member
        too large to buffer is yielded before its CRC is known, and sets `is_suspect` if that then fails.
        """
        texts = self._decompress_member()
        buffered, buffered_bytes = [], 0
        try:
            for text in texts:
                buffered.append(text)
                buffered_bytes += len(text)
                if buffered_bytes > MAX_BUFFERED_BYTES:
                    break
        except zlib.error:
            if self._has_line_crcs:  # which can save the lines before the damage
                yield from (_Piece(text, is_trusted=False) for text in buffered)
            raise DamagedBytes("its compressed data is corrupt") from None
        needs_line_crcs = self.is_cut and self._has_line_crcs  # a member that is cut has no CRC of its own
        try:
            yield from (_Piece(text, is_trusted=not needs_line_crcs) for text in chain(buffered, texts))
        except zlib.error:
            self.is_suspect = True
            raise DamagedBytes("its compressed data is corrupt") from None

    def _decompress_member(self) -> Iterator[bytes]:
        """Yield the text of the gzip member at `offset`. Set `is_cut` if the file ends first. Refuse a gzip bomb."""
        decompressor = zlib.decompressobj(GZIP_WBITS)
        while not decompressor.eof:
            data, state_before = self._read(self.offset), decompressor.copy()
            try:
                text = decompressor.decompress(data, _PIECE_BYTES)
            except zlib.error:  # the call's output is lost, so repeat it byte by byte to get what precedes the damage
                yield from (state_before.decompress(data[index : index + 1]) for index in range(len(data)))
                raise
            used_bytes = len(data) - len(decompressor.unused_data if decompressor.eof else decompressor.unconsumed_tail)
            self.offset += used_bytes
            # Each compressed byte earns `MAX_EXPANSION` bytes of text, and only so much of that can be saved up.
            self._allowed_bytes = min(self._allowed_bytes + used_bytes * MAX_EXPANSION - len(text), MAX_LINE_BYTES)
            if self._allowed_bytes < 0:
                raise DamagedBytes(f"it expands over {MAX_EXPANSION} times, as a gzip bomb does")
            if not (data or text or decompressor.eof):
                self.is_cut = True
                return
            yield text

    def _first_minute_in(self, start: int, end: int) -> _Minute | None:
        """Return the first place between those offsets at which a minute of the snapshot begins, or None.

        In a gzip file each minute is a member of its own, so this searches for a member's first bytes and checks the
        text there.
        """
        marker = _MEMBER_START if self._is_gzipped else FULL_LINE
        false_starts = 0
        while start < end and false_starts < _MAX_FALSE_STARTS:
            distance = self._read(start, _READ_BYTES + len(marker)).find(marker)
            if distance < 0:
                start += _READ_BYTES
                continue
            offset = start + distance
            if offset < end and (match := MINUTE_START.match(self._peek(offset))):
                return _Minute(offset, float(match["time"]), match["source"])
            start, false_starts = offset + 1, false_starts + 1
        return None

    def _peek(self, offset: int) -> bytes:
        """Return the first few hundred bytes of text at that offset, or nothing if no gzip member begins there."""
        data = self._read(offset, _PEEK_BYTES)
        try:
            return zlib.decompressobj(GZIP_WBITS).decompress(data, _PEEK_BYTES // 2) if self._is_gzipped else data
        except zlib.error:
            return b""


def _checked_lines(block: bytes) -> Iterator[bytes]:
    """Yield the block's lines, and raise DamagedBytes at the first that fails its own CRC."""
    for line in block.splitlines(keepends=True):
        if not is_intact(line):
            raise DamagedBytes("a line fails its CRC")
        yield line
