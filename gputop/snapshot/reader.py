"""Read a snapshot, up to the damage if there is any."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gputop.errors import GputopError
from gputop.samples import Sample
from gputop.snapshot.codec import FULL_LINE, SCHEMA, TRAILER_LINE, Decoder
from gputop.snapshot.recording import MAX_LINE_BYTES, open_bytes

_MINUTE_START = re.compile(re.escape(FULL_LINE) + rb"(\d{1,11}(?:\.\d+)?),")
_DAMAGE = (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError, AttributeError, RecursionError)


def snapshot_header(path: Path) -> dict[str, Any] | None:
    """None if the file is something else."""
    with open_bytes(path) as file:
        try:
            header = json.loads(file.readline(MAX_LINE_BYTES))
            schema = header["schema"]
        except _DAMAGE:
            return None
    if schema == SCHEMA:
        return dict(header)
    if str(schema).startswith("gputop.snapshot/"):
        raise GputopError("newer-snapshot", f"{path} is {schema!r:.40}, and this gputop reads {SCHEMA}. Upgrade it.")
    raise GputopError("bad-file", f"{path} is {schema!r:.40}, not a snapshot. `gputop --export FILE` records one.")


def _minute_start_s(line: bytes) -> float | None:
    found = _MINUTE_START.match(line)
    return float(found[1]) if found else None


class Snapshot:
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        self.notes: list[str] = []
        try:
            self.origin = Decoder(header).origin
        except _DAMAGE as error:
            raise GputopError("bad-file", f"{path} has a damaged header: {error!r:.80}.") from None

    def samples(self, after_s: float = -1) -> Iterator[Sample]:
        decoder, time_s = Decoder(self._header), 0.0
        for number, line in self._lines_from(after_s):
            try:
                sample = decoder.decode(line)
                if sample.time_s < time_s:
                    raise ValueError("time runs backwards")
            except _DAMAGE as error:
                self.notes = [f"The snapshot is damaged at line {number:,} ({error!r:.80}); what precedes it is shown."]
                return
            time_s = sample.time_s
            if time_s > after_s:
                yield sample

    def end_s(self) -> float:
        starts = (_minute_start_s(line) for line in self._checked_lines())
        last_minute_s = max(filter(None, starts), default=0)
        return max((sample.time_s for sample in self.samples(last_minute_s)), default=last_minute_s)

    def _lines_from(self, after_s: float) -> Iterator[tuple[int, bytes]]:
        """Minutes that end before `after_s` are passed over without being parsed."""
        lines = enumerate(self._checked_lines(), start=2)
        minute: list[tuple[int, bytes]] = []
        for number, line in lines:
            start_s = _minute_start_s(line)
            if start_s is not None and start_s <= after_s:
                minute = []
            minute.append((number, line))
            if after_s < 0 or (start_s is not None and start_s > after_s):
                break
        yield from minute
        yield from lines

    def _checked_lines(self) -> Iterator[bytes]:
        problem = "it has no end mark, so it is still being written or was cut short"
        try:
            with open_bytes(self._path) as file:
                digest = hashlib.sha256(file.readline(MAX_LINE_BYTES))
                while (line := file.readline(MAX_LINE_BYTES)).endswith(b"\n"):
                    if line.startswith(TRAILER_LINE):
                        if json.loads(line)["sha256"] != digest.hexdigest():
                            self.notes = ["The snapshot does not match its checksum: it was changed or damaged."]
                        return
                    digest.update(line)
                    yield line
        except EOFError:
            pass
        except _DAMAGE as error:
            problem = f"it is damaged ({error})"
        self.notes = [f"The snapshot was read as far as it goes: {problem}."]
