"""gputop from Python. Import these names from `gputop` itself; docs/scripts.md describes them."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from gputop.advisor.advice import Severity
from gputop.collectors.poller_thread import PollerThreads, without_loop
from gputop.errors import GputopError
from gputop.estimate.ranges import Estimate
from gputop.samples import Sample

if TYPE_CHECKING:
    from gputop.collectors.live import LiveCollector


@cache
def _lane() -> PollerThreads:
    """Callers on several threads take turns."""
    return PollerThreads("api")


@cache
def _collector() -> "LiveCollector":
    from gputop.collectors.live import LiveCollector

    return without_loop(LiveCollector.start())


for _kept in _lane, _collector:
    os.register_at_fork(after_in_child=_kept.cache_clear)  # their threads are the parent's


def read() -> Sample:
    """This machine now. Rates and CPU shares are since the call before, and None at the first."""
    return _lane().run(lambda: without_loop(_collector().sample(with_processes=True))).result()


@dataclass(frozen=True)
class Advice:
    """One item of the JSON report's `advice`."""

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
    """A snapshot or another tool's log. Iterating reads its samples afresh, and holds none of them."""

    def __init__(self, path: str | os.PathLike[str], usd_per_hour: float | None = None) -> None:
        from gputop.collectors.files import open_recording

        if usd_per_hour is not None and not 0 < usd_per_hour < float("inf"):
            raise GputopError("usage", f"usd_per_hour must be a number above 0, not {usd_per_hour!r}.")
        self._recording = open_recording(Path(path))
        origin = self._recording.origin
        self._origin = origin._replace(usd_per_hour=usd_per_hour or origin.usd_per_hour)
        self.simulated: bool = origin.simulated

    def __iter__(self) -> Iterator[Sample]:
        return self._recording.samples()

    @property
    def notes(self) -> list[str]:
        """What was skipped, assumed or damaged. Complete once the file has been read to its end."""
        return list(self._recording.notes)

    def report(self) -> dict[str, Any]:
        """What `gputop advise FILE --no-skim --json` prints."""
        return cast("dict[str, Any]", json.loads(self._report))

    def advice(self) -> list[Advice]:
        """Of the whole recording, the most severe first."""
        return list(map(_advice, self.report()["advice"]))

    @cached_property
    def _report(self) -> str:
        from gputop.advisor.fleet.fleet import Fleet
        from gputop.advisor.session.session import Session
        from gputop.catalog import Catalog
        from gputop.config import config_folder, load_config
        from gputop.render.json_report.fleet import fleet_report
        from gputop.render.json_report.host import report

        catalog = Catalog(config_folder())
        fold = (Fleet if self._origin.fleet else Session)(self._origin, load_config(catalog), catalog)
        for sample in self:
            fold.add(sample)
        if not fold.samples:
            raise GputopError("bad-file", " ".join(["The file holds no samples.", *self.notes]))
        return json.dumps(report(fold, self.notes) if isinstance(fold, Session) else fleet_report(fold, self.notes))


def _advice(item: dict[str, Any]) -> Advice:
    item["effect"] = {name: Estimate(**ends) for name, ends in item["effect"].items()}
    return Advice(**{field.name: item[field.name] for field in fields(Advice)})


def open_snapshot(path: str | os.PathLike[str], *, usd_per_hour: float | None = None) -> Snapshot:
    """`usd_per_hour` is what one GPU costs you, as --price."""
    return Snapshot(path, usd_per_hour)
