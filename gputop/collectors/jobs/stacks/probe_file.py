"""Read the stacks that gputop's probe samples inside a process, which takes no right to trace it."""

import json
import time
from typing import Any

from gputop.collectors.jobs.feed import default_feed_folder
from gputop.collectors.jobs.files import read_start
from gputop.collectors.jobs.proctree import LocalProcess
from gputop.collectors.jobs.stacks.places import Frame
from gputop.collectors.jobs.stacks.trace import Trace

MAX_FILE_BYTES = 2**22
MAX_SPANS = 1000  # in a trace of about a second
MAX_SPAN_MS = 10**7
MAX_AGE_S = 10  # older traces are of a probe that has stopped, or of an earlier process with the same pid


def read_probe_traces(rank: LocalProcess, of_worker: bool) -> list[Trace]:
    """Return the latest traces of a rank's main thread, or of one of its workers. They are oldest first."""
    folder = rank.environment.get("GPUTOP_FEED") or default_feed_folder()
    name = f"{rank.namespace_pid}.{'worker-' if of_worker else ''}stacks"
    try:
        traces = list(map(_parse_trace, json.loads(read_start(rank.pid, f"{folder}/{name}", MAX_FILE_BYTES))["traces"]))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        return []
    return [trace for trace in traces if abs(time.time() - trace.ended_s) <= MAX_AGE_S]


def _parse_trace(entry: dict[str, Any]) -> Trace:
    """Return the trace in one entry of the file. Each of its samples has its milliseconds, and indices of frames."""
    frames = [Frame(str(path), int(line) % 2**31, str(function)) for path, line, function in entry["frames"]]
    samples = entry["samples"][:MAX_SPANS]
    spans = [
        (tuple(frames[index] for index in indices), min(max(int(span_ms), 0), MAX_SPAN_MS))
        for span_ms, indices in samples
    ]
    return Trace(float(entry["started_s"]), len(spans), spans, bool(entry["model_ran"]))
