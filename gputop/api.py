"""The Python API for reading this machine and snapshots. Import these names from `gputop` itself."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from gputop.advisor.advice import Severity
from gputop.collectors.poller_thread import PollerThreads, run_without_event_loop
from gputop.errors import GputopError, usage_error
from gputop.estimate.ranges import Estimate
from gputop.samples import Sample

if TYPE_CHECKING:
    from gputop.collectors.live import LiveCollector


@cache
def _reader_thread() -> PollerThreads:
    """Return the one thread that takes all readings, so that callers on several threads take turns."""
    return PollerThreads("api")


@cache
def _collector() -> "LiveCollector":
    """Return the one object that reads this machine's GPUs and processes. The first call initializes NVML."""
    from gputop.collectors.live import LiveCollector

    return run_without_event_loop(LiveCollector.start())


# A forked child has none of its parent's threads, so it must start its own.
os.register_at_fork(after_in_child=_reader_thread.cache_clear)
os.register_at_fork(after_in_child=_collector.cache_clear)


def read() -> Sample:
    """Return a sample of this machine now. Rates and CPU shares are since the last call, and None at the first."""

    def take_sample() -> Sample:
        return run_without_event_loop(_collector().sample(with_processes=True))

    return _reader_thread().run(take_sample).result()


@dataclass(frozen=True)
class Advice:
    """One piece of advice, with the fields of an item in the JSON report's `advice`."""

    rule: str
    severity: Severity
    title: str
    evidence: list[str]
    action: str | None
    confidence: str | None
    suggest: Mapping[str, str | float]
    effect: Mapping[str, Estimate]
    host: str | None
    job: str | None
    gpus: list[int]
    from_s: float
    until_s: float | None


class Snapshot:
    """A snapshot, or another tool's log. Each iteration reads the samples from the file, and keeps none in memory."""

    def __init__(self, path: str | os.PathLike[str], usd_per_hour: float | None = None) -> None:
        """Open the file. `usd_per_hour` replaces the price of one GPU that the file may record."""
        from gputop.collectors.files import open_recording

        if usd_per_hour is not None and not 0 < usd_per_hour < float("inf"):
            raise usage_error(f"usd_per_hour must be a number above 0, not {usd_per_hour!r}.")
        self._recording = open_recording(Path(path))
        origin = self._recording.origin
        self._origin = origin._replace(usd_per_hour=usd_per_hour or origin.usd_per_hour)
        self.simulated: bool = origin.simulated

    def __iter__(self) -> Iterator[Sample]:
        return self._recording.samples()

    @property
    def notes(self) -> list[str]:
        """Sentences on what was skipped, assumed or damaged. They are complete once the whole file has been read."""
        return list(self._recording.notes)

    def report(self) -> dict[str, Any]:
        """Return the JSON report on the recording, as a new dictionary.

        It is what `gputop advise FILE --json` prints.
        """
        return cast("dict[str, Any]", json.loads(self._report_json))

    def advice(self) -> list[Advice]:
        """Return the advice on the whole recording, the most severe first."""
        return list(map(_advice_from_json, self.report()["advice"]))

    @cached_property
    def _report_json(self) -> str:
        """The report on the whole file. It is cached as text, so that a caller who edits a result cannot change it."""
        from gputop.advisor.fleet.fleet import Fleet
        from gputop.advisor.session.session import Session
        from gputop.catalog import Catalog
        from gputop.config import config_folder, load_config
        from gputop.render.json_report.fleet import fleet_report
        from gputop.render.json_report.host import report

        catalog = Catalog(config_folder())
        session_class = Fleet if self._origin.fleet else Session
        session = session_class(self._origin, load_config(catalog), catalog)
        for sample in self:
            session.add(sample)
        if not session.samples:
            raise GputopError("bad-file", " ".join(["The file holds no samples.", *self.notes]))
        if isinstance(session, Session):
            return json.dumps(report(session, self.notes))
        return json.dumps(fleet_report(session, self.notes))


def _advice_from_json(item: dict[str, Any]) -> Advice:
    """Return an item of the JSON report's `advice` as an `Advice`, without the keys for which that has no field."""
    values = {field.name: item[field.name] for field in fields(Advice)}
    values["effect"] = {name: Estimate(**estimate) for name, estimate in item["effect"].items()}
    return Advice(**values)


def open_snapshot(path: str | os.PathLike[str], *, usd_per_hour: float | None = None) -> Snapshot:
    """Open a snapshot or another tool's log. `usd_per_hour` is what one GPU costs you, like --price."""
    return Snapshot(path, usd_per_hour)
