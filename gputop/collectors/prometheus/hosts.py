"""Scrapes as samples: one stream for each host, however many Prometheuses scrape it, and however they fail."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median

from gputop.collectors.fleet_source import unheard
from gputop.collectors.logs.cells import Row, record
from gputop.collectors.logs.dcgm_rows import new_xids, rows_of
from gputop.collectors.prometheus.labels import Target, text_of
from gputop.collectors.prometheus.records import gpu_of, labelled_census, read_served
from gputop.collectors.prometheus.scrapes import Scrape
from gputop.plausible import plausible
from gputop.samples import Gpu, Host, HostLoad, HostStatus, Sample

VIA, VIA_SERVE = "prometheus", "prometheus+gputop"
TICK_S = 0.001
STALE_SCRAPES, LEAST_STALE_S = 3, 4
LOST_S = 300  # after that; as long as Prometheus itself holds on to a series
TAKE_OVER_SCRAPES = 1.5  # of silence, after which another scraper of the same host is followed
COLLECTS_EVERY_S = 30  # dcgm-exporter's default. Scraped more often, it gives the same values again
STUCK_S = 120
INTERVALS_KEPT = 5


class Stream:
    """Of one host."""

    def __init__(self, name: str, interval_s: float, say: Callable[[str], None]) -> None:
        self.name, self._say = name, say
        self.last = Sample(-math.inf, Host(name))  # as it was given out
        self.heard_s = self._changed_s = -math.inf
        self.series = 0  # in the last scrape
        self._target: Target = ()
        self._intervals: deque[float] = deque(maxlen=INTERVALS_KEPT)
        self.interval_s = interval_s
        self._values: object = None
        self._gpus: dict[int, Gpu] = {}
        self._energy_j: dict[int, tuple[float, float]] = {}  # when the counter was read, and at what
        self._xids: dict[int, int] = {}
        self._keys: dict[str, int] = {}
        self._last_key = 0

    def take(self, scrape: Scrape) -> Sample | None:
        """None if it holds no news."""
        time_s, is_served = scrape.time_s, bool(scrape.served)
        if time_s <= max(self.heard_s, self.last.time_s):
            return None
        if scrape.target != self._target:
            is_better = is_served and self.last.host.via != VIA_SERVE
            if not is_better and time_s - self.heard_s <= TAKE_OVER_SCRAPES * self.interval_s:
                return None
            if scrape.target[1:2] != self._target[1:2]:  # another exporter, which counts from another start
                self._energy_j.clear()
        elif self.last.host.status == "ok" or not self._intervals:
            self._intervals.append(time_s - self.heard_s)
            self.interval_s = median(self._intervals)
        self._target, self.heard_s, self.series = scrape.target, time_s, len(scrape.cells)
        rows = rows_of(scrape.cells)
        if self._is_repeat(scrape, rows):
            return None
        served = read_served(scrape.served, rows) if is_served else None
        gpus = {index: self._gpu(row, time_s, scrape.util_samples.get(index, ())) for index, row in rows.items()}
        self._gpus = {index: Gpu(gpu.device, status="stale") for index, gpu in self._gpus.items()} | gpus
        facts = {
            "name": self.name,
            "driver": next(filter(None, (row.get("driver") for row in rows.values())), None),
            "utc_offset_s": time.localtime(time_s).tm_gmtoff,
            "via": VIA_SERVE if served else VIA,
            "simulated": scrape.target[2] != "",
        }
        census = served.census if served else labelled_census(scrape, gpus, self._keys_of(scrape))
        self.last = Sample(
            time_s,
            record(Host, served.host | facts if served else facts),
            tuple(self._gpus[index] for index in sorted(self._gpus)),
            *census[:3],
            served.load if served else HostLoad(),
            tuple(new_xids(rows, self._xids, lambda note: self._say(f"{self.name}: {note.replace('log', 'period')}"))),
        )
        return self.last

    def _is_repeat(self, scrape: Scrape, rows: dict[int, Row]) -> bool:
        """A GPU that is read again has used energy meanwhile, however idle it is."""
        values = [text for *_, text in scrape.cells], scrape.workloads.keys()
        if values != self._values or not any(row.get("energy_total_j") for row in rows.values()):
            self._values, self._changed_s = values, scrape.time_s
            return False
        if scrape.time_s - self._changed_s >= STUCK_S:
            self._say(f"The exporter on {self.name} may be stuck: for minutes not even its energy counter moved.")
        return self.last.host.status == "ok" and scrape.time_s - self.last.time_s < COLLECTS_EVERY_S

    def _gpu(self, row: Row, time_s: float, util_samples: tuple[int, ...]) -> Gpu:
        """Energy is unknown across a reset of the counter, and while that stands still and then catches up."""
        index, total_j = row["index"], row.get("energy_total_j")
        before_s, before_j = self._energy_j.get(index, (time_s - 1, math.inf))
        if row.get("status", "ok") == "ok":
            self._energy_j[index] = time_s, total_j if total_j and total_j != before_j else math.inf
        if total_j and plausible("power_w", (total_j - before_j) / (time_s - before_s)):
            row["energy_j"] = round(total_j - before_j, 2)
        gpu, known = gpu_of(row | {"util_samples_pct": util_samples}), self._gpus.get(index)
        if known and known.device.uuid == gpu.device.uuid:  # what is first known stands, as the same object
            news = {
                name: value
                for name, value in gpu.device._asdict().items()
                if getattr(known.device, name) is None is not value
            }
            return gpu._replace(device=known.device._replace(**news) if news else known.device)
        return gpu

    def _keys_of(self, scrape: Scrape) -> dict[str, int]:
        names = sorted({workload.name for workload, _ in scrape.workloads})
        for name in (name for name in names if name not in self._keys):
            self._last_key = self._keys[name] = self._last_key + 1
        self._keys = {name: self._keys[name] for name in names}
        return self._keys

    @property
    def patience_s(self) -> float:
        return max(STALE_SCRAPES * self.interval_s, LEAST_STALE_S)

    def mark(self, time_s: float, status: HostStatus, reason: str) -> Sample:
        """The jobs of a lost host are taken to have ended."""
        last = self.last._replace(processes=(), usage=(), placements=()) if status == "lost" else self.last
        self.last = unheard(last, round(max(time_s, last.time_s + TICK_S), 3), status, reason)
        return self.last


class Hosts:
    def __init__(self, interval_s: float, name: str | None, say: Callable[[str], None], why: str | None = None) -> None:
        """`interval_s` is assumed until a host shows its own. With a `name`, all that comes is of that host."""
        self._interval_s, self._name, self._say = interval_s, name, say
        self.why_silent = why or "Prometheus has no samples of it"
        self.streams: dict[str, Stream] = {}
        self._names: dict[Target, str] = {}
        self._cards: dict[str, tuple[set[str], float]] = {}  # by host: its GPUs' UUIDs, and when they were last seen

    def stream_of(self, scrape: Scrape) -> Stream:
        name = self._names[scrape.target]
        return self.streams.get(name) or self.streams.setdefault(name, Stream(name, self._interval_s, self._say))

    def meet(self, scrapes: Sequence[Scrape]) -> None:
        """Names their hosts. Exporters that give one name for different cards at the same time are different hosts."""
        seen: dict[Target, tuple[Scrape, float]] = {}
        for scrape in scrapes:
            seen[scrape.target] = seen.get(scrape.target, (scrape, 0))[0], scrape.time_s
        for target, (first, last_s) in sorted(
            seen.items(), key=lambda each: (each[0] not in self._names, each[1][0].time_s)
        ):
            uuids = {uuid for _, _, facts, _ in first.cells if (uuid := facts.get("uuid"))}
            name = self._names.get(target) or self._name or target[0]
            others, others_s = self._cards.get(name, (uuids, -math.inf))
            if (
                target not in self._names
                and uuids
                and others
                and uuids.isdisjoint(others)
                and first.time_s <= others_s + self._interval_s
            ):
                name, others_s = f"{name}@{text_of(target[1])}", -math.inf
            self._names[target], self._cards[name] = name, (uuids, max(last_s, others_s))

    def samples(self, scrapes: Iterable[Scrape]) -> Iterator[Sample]:
        """Of a past period, with a mark wherever a host fell silent."""
        looked_s = -math.inf
        for scrape in scrapes:
            if scrape.time_s > looked_s + self._interval_s / 2:
                yield from self.silences(looked_s := scrape.time_s)
            if sample := self.stream_of(scrape).take(scrape):
                yield sample

    def silences(self, time_s: float) -> list[Sample]:
        """The changes of status that were due before then."""
        marks = []
        for stream in self.streams.values():
            stale_s = stream.heard_s + stream.patience_s
            if stream.last.host.status == "ok" and stale_s + TICK_S < time_s:
                marks.append(stream.mark(stale_s, "stale", self.why_silent))
            if stream.last.host.status == "stale" and stale_s + LOST_S + TICK_S < time_s:
                marks.append(stream.mark(stale_s + LOST_S, "lost", self.why_silent))
        return sorted(marks, key=lambda sample: sample.time_s)
