"""Read the system metrics of Weights & Biases from JSON events, or from a CSV export of its API or of a chart."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gputop.collectors.jobs.progress.event_files import WANDB_STEP_KEYS
from gputop.collectors.logs.cells import integer_column, looks_cut, value_or_none
from gputop.collectors.logs.documents import JsonFormat
from gputop.collectors.logs.lines import Batch, Diagnostics, is_blank
from gputop.collectors.logs.records import LogFormat, RawSample
from gputop.collectors.logs.rows import Cells, Split, splitter
from gputop.collectors.logs.wandb_run import WandbRun
from gputop.privacy.redact import printable

# The API's keys and the charts' axes. The first of them that is there gives the time.
_TIME_KEYS = ("_timestamp", "Wall Time", "_runtime", "Relative Time (Wall)", "Relative Time (Process)")
_STEP_KEYS = [key for key in WANDB_STEP_KEYS if key != "_step"]  # among system metrics, that one counts the rows
_MILLIONS = re.compile(r" *\d{1,3}([,. ])\d{3}(?:\1\d{3})+(?:[.,]\d+)? *")  # bytes or a time, from a spreadsheet
_STEP = integer_column("step")
_GPU_METRIC = r"system(?:\.|\\?/)gpu\.(?:process\.)?\d{1,3}\.\w+"


def _time_s(log: LogFormat, event: Mapping[str, Any]) -> float | None:
    """Return an event's time, as Unix time or else in seconds from the start of the run."""
    return next((log.times.read(str(event[key])) for key in _TIME_KEYS if key in event), None)


def _raw_samples(run: WandbRun, time_s: float | None, event: Mapping[str, Any]) -> list[RawSample]:
    """Give the run any step in an event, and return the event's samples."""
    if time_s is not None:
        run.add_history(time_s, {key: value_or_none(_STEP, str(event[key])) for key in _STEP_KEYS if key in event})
    return run.raw_samples(time_s, event)


def _without_thousands_marks(cell: str) -> str:
    grouped = _MILLIONS.fullmatch(cell)
    return cell.replace(grouped[1], "") if grouped else cell


class WandbEvents(JsonFormat):
    """W&B's events as JSON objects, as in wandb-events.jsonl or from `run.history(stream="events")`."""

    name = "wandb-events"
    signature = re.compile(rf'"{_GPU_METRIC}[^"]{{0,100}}" ?: ?[-\dNn"]')

    def begins_document(self, line: str) -> bool:
        return line.startswith('{"')

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample for each event that has a GPU. Other events are of the CPU, the disks and the network."""
        run = WandbRun(self, diagnostics)
        for document in self.documents(batches, diagnostics):
            try:
                event = json.loads(document.text)
            except ValueError:
                diagnostics.skip("of documents that are damaged", document.number, document.line_count)
            else:
                yield from _raw_samples(run, _time_s(self, event), event)


class WandbCsv(LogFormat):
    """W&B's system metrics with a column for each. A chart's export has them once for each run, as `RUN - KEY`."""

    name = "wandb-csv"
    signature = re.compile(rf'(?m){_GPU_METRIC}(?:/l:[^",;\n]{{1,100}})?"? ?(?:[,;\t]|$)')

    def raw_samples(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[RawSample]:
        """Yield a sample for each row and run that has a GPU. Several runs are read as so many hosts."""
        runs: dict[str, WandbRun] = {}
        for events_by_run in self._rows(batches, diagnostics):
            shared = events_by_run[""]  # the columns without a run's name, which include the time
            for name, event in events_by_run.items():
                if name not in runs:
                    runs[name] = WandbRun(self, diagnostics, printable(name)[:100] or None)
                yield from _raw_samples(runs[name], _time_s(self, shared), event)

    def _rows(self, batches: Iterable[Batch], diagnostics: Diagnostics) -> Iterator[dict[str, dict[str, str]]]:
        """Yield each row's cells by the name of their run and then by their key."""
        split: Split = str.split
        headings: Cells = []
        last_cell = ""  # of the previous row
        for batch in batches:
            for number, line in enumerate(batch.lines, batch.first):
                if "system" in line and self.signature.search(line):
                    split = splitter(max(",;\t", key=line.count))
                    headings = [heading.strip() for heading in split(line)]
                elif is_blank(line):
                    continue
                elif len(cells := split(line)) != len(headings):
                    diagnostics.skip("that do not match the header", number)
                elif batch.is_unterminated and last_cell and looks_cut(cells[-1], [last_cell]) and line[-1] != '"':
                    diagnostics.skip("cut short", number)
                else:
                    last_cell = cells[-1]
                    events_by_run: dict[str, dict[str, str]] = defaultdict(dict)
                    for heading, cell in zip(headings, cells):
                        name, _, key = heading.rpartition(" - ")
                        events_by_run[name][key] = _without_thousands_marks(cell)
                    yield events_by_run
