"""Logs of `gpustat --json`, one document a line or as it prints them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gputop.collectors.logs.cells import MEMORY, Column, Row, integer_column, row_of, text_column
from gputop.collectors.logs.columns import COLUMNS
from gputop.collectors.logs.documents import Document, JsonFormat
from gputop.collectors.logs.lines import Batch, Diagnostics
from gputop.collectors.logs.records import MAX_GPUS, PID, PROCESS_MEMORY, BuildersByHost, RawSample

_GPU = {
    **{name: COLUMNS[name] for name in ("index", "uuid", "name", "temperature.gpu", "fan.speed", "utilization.gpu")},
    **{name: COLUMNS[name] for name in ("power.draw", "enforced.power.limit", "memory.used", "memory.total")},
    "utilization.enc": COLUMNS["utilization.encoder"],
    "utilization.dec": COLUMNS["utilization.decoder"],
}
_PROCESS = {
    "pid": PID,
    "username": text_column("user", lambda name: None if name == "?" else COLUMNS["name"].convert(name)),
    "gpu_memory_usage": PROCESS_MEMORY,
    "cpu_percent": Column("cpu", {"": 1}),
    "cpu_memory_usage": integer_column("rss_bytes", MEMORY).with_default_unit("bytes"),
}
_HOST = {"hostname": text_column("name"), "driver_version": COLUMNS["driver_version"]}
_NEW_DOCUMENT = re.compile(r'\{ ?"(?:hostname|driver_version|query_time|gpus)"')


def _row(entry: Mapping[str, Any], columns: Mapping[str, Column]) -> Row:
    """Read the keys of a JSON object that `columns` lists into a row."""
    return row_of((column, entry.get(key)) for key, column in columns.items())


def _objects(value: object) -> list[dict[str, Any]]:
    """Return the objects in a JSON list. Anything that is not a list has none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _argv(process: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the words of a process's command, or none if gpustat could not see it and wrote a question mark."""
    command = process.get("full_command") or process.get("command")
    items = command if isinstance(command, list) else [command]
    argv = tuple(item for item in items if isinstance(item, str))
    return () if argv == ("?",) else argv


class GpustatJson(JsonFormat):
    """The format of `gpustat --json`."""

    name = "gpustat-json"
    signature = re.compile(r'"query_time"|"utilization\.gpu" ?:')
    host_pattern = re.compile(r'"hostname" ?: ?"([^"]{0,300})"')

    def begins_document(self, line: str) -> bool:
        return bool(_NEW_DOCUMENT.match(line))

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        return self.parse_each(batches, diagnostics, self.raw_sample)

    def raw_sample(self, document: Document, builders: BuildersByHost) -> RawSample:
        """Parse one JSON document into a sample with the log's own timestamp. Raise ValueError if it lists no GPU."""
        content = json.loads(document.text)
        rows, processes = {}, []
        # One GPU over the limit is kept, so that the builder refuses the log instead of dropping GPUs silently.
        for position, gpu in enumerate(_objects(content.get("gpus"))[: MAX_GPUS + 1]):
            row = _row(gpu, _GPU)
            index = row["index"] if row.get("index") in range(MAX_GPUS) else position
            rows[index] = row
            processes += [
                _row(process, _PROCESS) | {"gpu": index, "argv": _argv(process)}
                for process in _objects(gpu.get("processes"))
            ]
        if not rows:
            raise ValueError("no GPU")
        host = _row(content, _HOST)
        builder = builders.of(host.pop("name", None))
        timestamp_s = self.times.read(str(content.get("query_time"))) or document.date_s
        return builder.raw_sample(timestamp_s, builder.host(**host), rows, processes)
