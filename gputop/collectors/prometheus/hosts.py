"""Turn scrapes into samples: one stream for each host, however many Prometheus servers scrape it."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from gputop.collectors.fleet_source import TIME_STEP_S, silent_sample, time_after
from gputop.collectors.logs.cells import Row, record
from gputop.collectors.logs.dcgm_rows import new_xids, rows_of
from gputop.collectors.prometheus.labels import Target, label_text
from gputop.collectors.prometheus.records import gpu_of, processes_from_labels, read_gputop_series
from gputop.collectors.prometheus.scrapes import Scrape
from gputop.plausible import plausible
from gputop.samples import Device, Gpu, Host, HostLoad, HostStatus, Sample

VIA_DCGM = "prometheus"
VIA_GPUTOP = "prometheus+gputop"  # the exporter is `gputop serve`, which gives processes too
STALE_AFTER_SCRAPES = 3
MIN_STALE_AFTER_S = 4
LOST_AFTER_S = 300  # of being stale; as long as Prometheus itself holds on to a series
SWITCH_AFTER_SCRAPES = 1.5  # of silence, after which another target for the same host is followed
DCGM_COLLECTS_EVERY_S = 30  # dcgm-exporter's default. Scraped more often, it gives the same values again
STUCK_AFTER_S = 120
INTERVALS_KEPT = 5
NO_SAMPLES = "Prometheus has no samples of it"
SILENT_OR_LEFT = "It is silent, or the selected work has left it."


class HostStream:
    """Turns one host's Prometheus scrapes into samples, and drops repeats.

    Several targets (an exporter, as one server scrapes it) may cover the host. Only one is followed at a time.
    """

    def __init__(self, name: str, interval_s: float, add_note: Callable[[str], None]) -> None:
        self.name = name
        self.interval_s = interval_s  # between scrapes; measured once there are two
        self.last = Sample(-math.inf, Host(name))  # the last sample that was returned
        self.scraped_s = -math.inf  # the time of the last scrape that was accepted
        self.series_count = 0  # in that scrape
        self._add_note = add_note
        self._target: Target | None = None
        self._recent_intervals: deque[float] = deque(maxlen=INTERVALS_KEPT)
        self._last_values: object = None
        self._values_changed_s = -math.inf
        self._gpus: dict[int, Gpu] = {}
        self._energy_totals: dict[int, tuple[float, float | None]] = {}  # by GPU: a time, and the joules by then
        self._last_xids: dict[int, int] = {}
        self._workload_ids: dict[str, int] = {}
        self._last_workload_id = 0

    @property
    def stale_after_s(self) -> float:
        """How long the host may go without a scrape before it counts as stale."""
        return max(STALE_AFTER_SCRAPES * self.interval_s, MIN_STALE_AFTER_S)

    def add(self, scrape: Scrape) -> Sample | None:
        """Return the sample for a scrape, or None if the scrape is old, a repeat, or from a target not followed."""
        if scrape.time_s <= max(self.scraped_s, self.last.time_s) or not self._follow_target(scrape):
            return None
        self.scraped_s, self.series_count = scrape.time_s, len(scrape.cells)
        rows = rows_of(scrape.cells)
        if self._is_repeat(scrape, rows):
            return None
        self.last = self._sample(scrape, rows)
        return self.last

    def mark_silent(self, time_s: float, status: HostStatus, reason: str, work_has_left: bool = False) -> Sample:
        """Return a sample which says that the host is stale or lost. A lost host's jobs are taken to have ended.

        `work_has_left` says that the silence may be because the selected pods or jobs no longer run on the host.
        """
        last = self.last._replace(processes=(), usage=(), placements=()) if status == "lost" else self.last
        self.last = silent_sample(last, time_after(last, time_s), status, reason, work_has_left)
        return self.last

    def _follow_target(self, scrape: Scrape) -> bool:
        """Return whether to use a scrape, and update which Prometheus target is followed and its scrape interval.

        Only one of a host's targets is followed. Another takes over if the current one has gone silent, or if the other
        is `gputop serve`, which also gives processes, and the current one is dcgm-exporter.
        """
        since_last_scrape_s = scrape.time_s - self.scraped_s
        if scrape.target == self._target:
            if self.last.host.status == "ok" or not self._recent_intervals:
                self._recent_intervals.append(since_last_scrape_s)
                self.interval_s = median(self._recent_intervals)
            return True
        is_richer_exporter = bool(scrape.gputop_series) and self.last.host.via != VIA_GPUTOP
        if not is_richer_exporter and since_last_scrape_s <= SWITCH_AFTER_SCRAPES * self.interval_s:
            return False
        if self._target and scrape.target.instance != self._target.instance:
            self._energy_totals.clear()  # another exporter counts from another start
        self._target = scrape.target
        return True

    def _is_repeat(self, scrape: Scrape, rows: dict[int, Row]) -> bool:
        """Return whether a scrape only repeats values that the exporter had cached, and should be dropped.

        Only an energy counter can show that: a GPU that is really read again has used energy, however idle it is. A
        repeat is still kept if the host was silent, or if no sample was made for DCGM_COLLECTS_EVERY_S.
        """
        values = [text for *_, text in scrape.cells], scrape.workloads.keys()
        if values != self._last_values or not any(row.get("energy_total_j") for row in rows.values()):
            self._last_values, self._values_changed_s = values, scrape.time_s
            return False
        if scrape.time_s - self._values_changed_s >= STUCK_AFTER_S:
            self._add_note(f"The exporter on {self.name} may be stuck: for minutes not even its energy counter moved.")
        return self.last.host.status == "ok" and scrape.time_s - self.last.time_s < DCGM_COLLECTS_EVERY_S

    def _sample(self, scrape: Scrape, rows: dict[int, Row]) -> Sample:
        """Build the sample for a scrape, given its values by GPU index. A known GPU that the scrape lacks is stale.

        Processes come from the metrics of `gputop serve` if there are any, or else from the pod and Slurm job labels.
        """
        extras = read_gputop_series(scrape.gputop_series, rows) if scrape.gputop_series else None
        gpus = {index: self._gpu(row, scrape.time_s, scrape.util_samples.get(index, ())) for index, row in rows.items()}
        self._gpus = {index: Gpu(gpu.device, status="stale") for index, gpu in self._gpus.items()} | gpus
        host = {
            "name": self.name,
            "driver": next(filter(None, (row.get("driver") for row in rows.values())), None),
            "utc_offset_s": time.localtime(scrape.time_s).tm_gmtoff,
            "via": VIA_GPUTOP if extras else VIA_DCGM,
            "simulated": scrape.target.simulated != "",
        }
        if extras:
            host, listing, load = extras.host | host, extras.listing, extras.load
        else:
            listing, load = processes_from_labels(scrape, gpus, self._number_workloads(scrape)), HostLoad()
        return Sample(
            scrape.time_s,
            record(Host, host),
            tuple(self._gpus[index] for index in sorted(self._gpus)),
            listing.processes,
            listing.usage,
            listing.placements,
            load,
            tuple(new_xids(rows, self._last_xids, lambda note: self._add_note(f"{self.name}: {note}"))),
        )

    def _gpu(self, row: Row, time_s: float, util_samples: tuple[int, ...]) -> Gpu:
        """Return the Gpu record for one row of a scrape."""
        if (energy_j := self._energy_used_j(row, time_s)) is not None:
            row["energy_j"] = energy_j
        if row.get("mig_mode"):  # an exporter's utilization is then always 0
            util_samples = ()
        gpu, known = gpu_of(row | {"util_samples_pct": util_samples}), self._gpus.get(row["index"])
        if known and known.device.uuid == gpu.device.uuid:
            return gpu._replace(device=_with_gaps_filled(known.device, gpu.device))
        return gpu

    def _energy_used_j(self, row: Row, time_s: float) -> float | None:
        """Return the joules that a GPU has used since its last row.

        That is unknown across a reset of the counter, and when the counter catches up after standing still.
        """
        index, total_j = row["index"], row.get("energy_total_j")
        previous_s, previous_j = self._energy_totals.get(index, (time_s, None))
        if row.get("status", "ok") == "ok":
            is_advancing = bool(total_j) and total_j != previous_j
            self._energy_totals[index] = time_s, total_j if is_advancing else None
        if not total_j or previous_j is None:
            return None
        used_j: float = total_j - previous_j
        return round(used_j, 2) if plausible("power_w", used_j / (time_s - previous_s)) else None

    def _number_workloads(self, scrape: Scrape) -> dict[str, int]:
        """Return a number for each pod or Slurm job in a scrape, to stand in for the pid, which is unknown.

        A name keeps its number for as long as it is in every scrape.
        """
        ids = {}
        for name in sorted({workload.name for workload, _ in scrape.workloads}):
            if name in self._workload_ids:
                ids[name] = self._workload_ids[name]
            else:
                self._last_workload_id += 1
                ids[name] = self._last_workload_id
        self._workload_ids = ids
        return ids


def _with_gaps_filled(known: Device, new: Device) -> Device:
    """Return `known` with its unknown fields taken from `new`. If there are none to take, it is the same object."""
    filled = {name: value for name, old, value in zip(Device._fields, known, new) if old is None and value is not None}
    return known._replace(**filled) if filled else known  # type: ignore[arg-type]


class _SeenGpus(NamedTuple):
    """The GPUs that were last seen under one host name."""

    uuids: set[str]
    time_s: float


class HostStreams:
    """Keeps a stream of samples for each host, and decides which host each Prometheus target belongs to."""

    def __init__(
        self, interval_s: float, only_host: str | None, add_note: Callable[[str], None], selects_work: bool = False
    ) -> None:
        """`interval_s` is the scrape interval to assume at first. `only_host`, if given, is every target's host name.

        `selects_work` says that the query matches certain pods or jobs, so that a host falls silent when they end.
        """
        self.streams: dict[str, HostStream] = {}  # by name
        self._interval_s, self._only_host, self._add_note = interval_s, only_host, add_note
        self._selects_work = selects_work
        self._names: dict[Target, str] = {}
        self._seen_gpus: dict[str, _SeenGpus] = {}  # by name

    def assign_names(self, scrapes: Sequence[Scrape]) -> None:
        """Decide which host each target belongs to. Call this before `stream_of` or `samples` gets these scrapes.

        Targets that report different GPUs under one name at the same time are different hosts. The later one's name
        gets its instance added.
        """
        first_scrapes: dict[Target, Scrape] = {}
        last_times_s: dict[Target, float] = {}
        for scrape in scrapes:
            first_scrapes.setdefault(scrape.target, scrape)
            last_times_s[scrape.target] = scrape.time_s
        known_first = sorted(first_scrapes.values(), key=lambda first: (first.target not in self._names, first.time_s))
        for first in known_first:
            self._assign_name(first, last_times_s[first.target])

    def _assign_name(self, first: Scrape, last_time_s: float) -> None:
        """Decide the host name of one Prometheus target, given its first scrape and the time of its last.

        If a new target reports other GPUs than were seen under its name at the same time, it is another host, and is
        named NAME@INSTANCE.
        """
        target = first.target
        uuids = {uuid for _, _, facts, _ in first.cells if (uuid := facts.get("uuid"))}
        name = self._names.get(target) or self._only_host or target.host
        seen = self._seen_gpus.get(name, _SeenGpus(set(), -math.inf))
        has_other_gpus = bool(uuids and seen.uuids) and uuids.isdisjoint(seen.uuids)
        is_at_same_time = first.time_s <= seen.time_s + self._interval_s
        if target not in self._names and has_other_gpus and is_at_same_time:
            name = f"{name}@{label_text(target.instance)}"
        else:
            last_time_s = max(last_time_s, seen.time_s)
        self._names[target] = name
        self._seen_gpus[name] = _SeenGpus(uuids, last_time_s)

    def stream_of(self, scrape: Scrape) -> HostStream:
        """Return the stream of the host that a scrape belongs to, creating it if need be."""
        name = self._names[scrape.target]
        if name not in self.streams:
            self.streams[name] = HostStream(name, self._interval_s, self._add_note)
        return self.streams[name]

    def samples(self, scrapes: Iterable[Scrape]) -> Iterator[Sample]:
        """Yield the samples for scrapes of a past period, with a stale or lost one wherever a host fell silent."""
        checked_s = -math.inf
        for scrape in scrapes:
            if scrape.time_s > checked_s + self._interval_s / 2:
                checked_s = scrape.time_s
                yield from self._silences_before(scrape.time_s)
            if sample := self.stream_of(scrape).add(scrape):
                yield sample

    def mark_no_samples(self, stream: HostStream, time_s: float, status: HostStatus) -> Sample:
        """Return a stale or lost sample for a host of which Prometheus has nothing new.

        If the query selects certain pods or jobs, the sample says that they may simply have left the host.
        """
        reason = SILENT_OR_LEFT if self._selects_work else NO_SAMPLES
        return stream.mark_silent(time_s, status, reason, work_has_left=self._selects_work)

    def _silences_before(self, time_s: float) -> list[Sample]:
        """Return a sample for each host that turned stale or lost before that time, in order of time."""
        samples = []
        for stream in self.streams.values():
            stale_s = stream.scraped_s + stream.stale_after_s
            lost_s = stale_s + LOST_AFTER_S
            if stream.last.host.status == "ok" and stale_s + TIME_STEP_S < time_s:
                samples.append(self.mark_no_samples(stream, stale_s, "stale"))
            if stream.last.host.status == "stale" and lost_s + TIME_STEP_S < time_s:
                samples.append(self.mark_no_samples(stream, lost_s, "lost"))
        return sorted(samples, key=lambda sample: sample.time_s)
