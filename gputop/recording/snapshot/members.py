"""A snapshot's bytes: runs of whole lines from any minute on, and where in the file a minute is."""

import os
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO, NamedTuple

from gputop.recording.recording import MAX_LINE_BYTES
from gputop.recording.snapshot.codec import FULL_LINE, is_intact

GZIP_WBITS = 31
MAX_EXPANSION = 200  # a recording shrinks 4 to 30 times, and a bomb up to 1,000 times
HELD_BYTES = 16 * 2**20  # of a member, until its CRC is seen. No minute is larger, but a file gzipped anew may be
MINUTE_START = re.compile(
    re.escape(FULL_LINE) + rb'(\d{1,11}(?:\.\d{1,20})?),((?:"header":\d{1,10},)?(?:"host":\{"name":"[^"]{0,255})?)'
)
_MEMBER_START = b"\x1f\x8b\x08\0\0\0\0\0"  # deflate, with no file name and no time
_READ_BYTES = 2**15
_PIECE_BYTES = 2**18
_PROBE_BYTES = 1024
_FALSE_STARTS = 100  # eight bytes hardly match by chance, so a file with this many is not worth searching


class Damage(ValueError):
    """The bytes from here on cannot be trusted."""


class Minute(NamedTuple):
    offset: int
    time_s: float
    source: bytes  # its header's CRC and its host


class Members:
    """One pass over an open file. `offset` is how far it has come."""

    def __init__(self, file: BinaryIO, has_line_crcs: bool) -> None:
        self._descriptor, self._has_line_crcs = file.fileno(), has_line_crcs
        self.size = os.fstat(self._descriptor).st_size
        self.offset = self._allowed_bytes = 0
        self.gzipped = self._read(0, 2) == _MEMBER_START[:2]
        self.is_cut = False  # it ended within a member or a line
        self.is_suspect = False  # lines were given out from a member that then failed its CRC

    def seek(self, time_s: float) -> float | None:
        """To the last minute that begins by then. Files that were joined out of order count up to the joint."""
        best, end = self._minute_from(0, self.size), self.size
        if best is None or best.time_s > time_s:
            return None
        start = best.offset + 1
        while start < end:
            middle = (start + end) // 2
            found = self._minute_from(middle, end)
            if found and found.source == best.source and best.time_s < found.time_s <= time_s:
                best, start = found, found.offset + 1
            else:
                end = middle
        self.offset = best.offset
        return best.time_s

    def runs(self) -> Iterator[bytes]:
        self._allowed_bytes = MAX_LINE_BYTES
        rest = bytearray()
        for piece, is_sound in self._members() if self.gzipped else self._plain():
            ended, newline, begun = piece.rpartition(b"\n")
            run = b""
            if newline:
                run, rest = b"".join((rest, ended, newline)), bytearray()
            rest += begun
            if len(rest) > MAX_LINE_BYTES or (len(run) > MAX_LINE_BYTES and b"\n" not in run[:MAX_LINE_BYTES]):
                raise Damage(f"a line is longer than {MAX_LINE_BYTES >> 20} MiB")
            if is_sound:
                yield run
                continue
            for line in run.splitlines(keepends=True):
                if not is_intact(line):
                    raise Damage("a line fails its CRC")
                yield line
        if rest.endswith(b"}") and not self.gzipped and b'"sha256"' in rest:  # an editor took the last newline
            yield bytes(rest + b"\n")
        elif rest.strip():
            self.is_cut = True

    def _read(self, offset: int, size: int = _READ_BYTES) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def _plain(self) -> Iterator[tuple[bytes, bool]]:
        while piece := self._read(self.offset, _PIECE_BYTES):
            self.offset += len(piece)
            yield piece, True

    def _members(self) -> Iterator[tuple[bytes, bool]]:
        """Pieces of text, and whether each can be taken as it is. Otherwise its lines must vouch for themselves."""
        while self._read(self.offset, 1):
            pieces, held, held_bytes = self._inflate(), [], 0
            try:
                for piece in pieces:
                    held.append(piece)
                    if (held_bytes := held_bytes + len(piece)) > HELD_BYTES:
                        break
            except zlib.error:
                yield from ((piece, False) for piece in held if self._has_line_crcs)
                raise Damage("its compressed data is corrupt") from None
            is_sound = not (self.is_cut and self._has_line_crcs)
            try:
                yield from ((piece, is_sound) for piece in chain(held, pieces))
            except zlib.error:
                self.is_suspect = True
                raise Damage("its compressed data is corrupt") from None
            if self.is_cut:  # a writer may have added to it since, but the member cannot be taken up again
                return

    def _inflate(self) -> Iterator[bytes]:
        """One member."""
        member = zlib.decompressobj(GZIP_WBITS)
        while not member.eof:
            data, before = self._read(self.offset), member.copy()
            try:
                piece = member.decompress(data, _PIECE_BYTES)
            except zlib.error:  # which takes with it what the call had inflated: go over that again in small steps
                yield from (before.decompress(data[at : at + 1]) for at in range(len(data)))
                raise
            used = len(data) - len(member.unused_data if member.eof else member.unconsumed_tail)
            self.offset += used
            self._allowed_bytes = min(self._allowed_bytes + used * MAX_EXPANSION - len(piece), MAX_LINE_BYTES)
            if self._allowed_bytes < 0:
                raise Damage(f"it expands over {MAX_EXPANSION} times, as a gzip bomb does")
            if not (data or piece or member.eof):
                self.is_cut = True
                return
            yield piece

    def _minute_from(self, start: int, end: int) -> Minute | None:
        """The first that begins in that range."""
        mark, false_starts = _MEMBER_START if self.gzipped else FULL_LINE, 0
        while start < end and false_starts < _FALSE_STARTS:
            at = self._read(start, _READ_BYTES + len(mark)).find(mark)
            if at < 0:
                start += _READ_BYTES
            elif start + at < end and (found := MINUTE_START.match(self._text_at(start + at))):
                return Minute(start + at, float(found[1]), found[2])
            else:
                start, false_starts = start + at + 1, false_starts + 1
        return None

    def _text_at(self, offset: int) -> bytes:
        data = self._read(offset, _PROBE_BYTES)
        try:
            return zlib.decompressobj(GZIP_WBITS).decompress(data, _PROBE_BYTES // 2) if self.gzipped else data
        except zlib.error:
            return b""
