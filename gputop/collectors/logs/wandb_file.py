"""Read a run's `.wandb` file, which is a series of protocol buffers in LevelDB's log format.

The wandb package decodes each record. Its reader of the log format is gone from recent versions, so that part is here.
"""

import json
import re
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gputop.collectors.logs.lines import Batch, Diagnostics, up_to_damage
from gputop.collectors.logs.records import LogFormat, RawSample
from gputop.collectors.logs.wandb_run import WandbRun
from gputop.errors import GputopError
from gputop.recording.recording import LogHints, PartialNote
from gputop.recording.source import Source

MAGIC = b":W&B\xe1\xbe"
FILE_HEADER_BYTES, BLOCK_BYTES = 7, 32768
MAX_RECORD_BYTES = 16 * 2**20  # a larger one holds a table or media, and nothing that is read here
MAX_NUMBER_CHARS = 40  # a longer value in the history is neither a step nor a time
_DAMAGED = PartialNote("A part of the W&B file was skipped. It is damaged, or needs a newer wandb package.")
_PIECE_HEADER = struct.Struct("<IHB")  # a checksum, a length, and which part of its record the piece is
_WHOLE, _FIRST, _LAST = 1, 2, 4


def run_file_in(folder: Path) -> Path:
    """Return the file with the readings in a run's folder, or in a `wandb` folder that has one run."""
    for pattern in ("*.wandb", "wandb-events.jsonl", "*run-*/*.wandb", "wandb/*run-*/*.wandb"):
        files = sorted(folder.glob(pattern))
        if len(files) == 1:
            return files[0]
        if files:
            raise GputopError("bad-file", f"{folder} has {len(files)} W&B runs. Give one, such as {files[-1]}.")
    raise GputopError("bad-file", f"{folder} is a folder, and not that of a W&B run. Give a file.")


class WandbFile(LogFormat):
    """The file in which W&B keeps all that a run logs, online or offline."""

    name = "wandb-run"
    signature = re.compile(":W&B")

    def __init__(self, source: Source, hints: LogHints, head: Sequence[Batch]) -> None:
        super().__init__(source, hints, head)
        try:
            from wandb.proto.wandb_internal_pb2 import Record
        except ImportError:
            problem = f"{source.name} is a W&B run, and reading it needs the wandb package."
            raise GputopError("missing-package", f"{problem} Install it beside gputop: pip install wandb") from None
        self._decode = Record.FromString

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample for each record of system metrics that has a GPU. The file is binary, so it has no lines."""
        run = WandbRun(self, diagnostics)
        for data in records_in(up_to_damage(self.source.chunks(), diagnostics), diagnostics):
            try:
                record = self._decode(data)
            except Exception:  # protobuf's DecodeError, which cannot be imported without wandb
                diagnostics.note(_DAMAGED)
                continue
            match record.WhichOneof("record_type"):
                case "stats":
                    time_s = record.stats.timestamp.seconds + record.stats.timestamp.nanos / 1e9
                    yield from run.raw_samples(time_s, {item.key: item.value_json for item in record.stats.item})
                case "history":
                    values = _values(item for item in record.history.item if len(item.value_json) < MAX_NUMBER_CHARS)
                    if (time_s := self.times.read(str(values.get("_timestamp")))) is not None:
                        run.add_history(time_s, values)
                case "run":
                    run.update_config(_values(record.run.config.update))
                case "config":
                    run.update_config(_values(record.config.update))
                case "environment":
                    _add_environment(run, record.environment)


def _values(items: Iterable[Any]) -> dict[str, Any]:
    """Return the values of a record's items by their keys. The parts of a nested key are joined with dots."""
    values = {}
    for item in items:
        with suppress(ValueError, RecursionError):
            values[item.key or ".".join(item.nested_key)] = json.loads(item.value_json)
    return values


def _add_environment(run: WandbRun, environment: Any) -> None:
    """Give the run its command line and its GPUs, which come in separate records."""
    if environment.program:
        run.set_command(environment.program, environment.args)
    if environment.gpu_nvidia:
        run.set_gpus((gpu.name, gpu.memory_total) for gpu in environment.gpu_nvidia)


def records_in(chunks: Iterable[bytes], diagnostics: Diagnostics) -> Iterator[bytes]:
    """Yield the records of a file. One that is damaged, or that the run is still writing, is left out."""
    record: bytes | None = None  # its pieces so far
    for number, block in enumerate(_blocks(chunks)):
        position = 0 if number else FILE_HEADER_BYTES
        while position + _PIECE_HEADER.size <= len(block):
            checksum, length, part = _PIECE_HEADER.unpack_from(block, position)
            position += _PIECE_HEADER.size + length
            piece = block[position - length : position]
            if checksum != zlib.crc32(bytes([part]) + piece):
                is_end_of_file = len(block) < BLOCK_BYTES and position > len(block)
                if not is_end_of_file:
                    diagnostics.note(_DAMAGED)
                record = None
                break  # the next block begins with a header again
            if part in (_WHOLE, _FIRST):
                record = piece
            elif record is not None:
                record = record + piece if len(record) < MAX_RECORD_BYTES else None
            if part in (_WHOLE, _LAST) and record is not None:
                yield record
                record = None


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cut a file's chunks into blocks of BLOCK_BYTES. The last may be shorter."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        while len(rest) >= BLOCK_BYTES:
            yield rest[:BLOCK_BYTES]
            rest = rest[BLOCK_BYTES:]
    yield rest
