"""A live session as Prometheus's metrics. docs/serve.md lists them; their names and labels are a public interface."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Metric, generate_latest

from gputop import __version__
from gputop.advisor.advice import at_least
from gputop.advisor.findings import PASSING_S
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.collectors.logs.dcgm import BY_METRIC
from gputop.collectors.prometheus import exposition
from gputop.collectors.prometheus.exposition import Figure
from gputop.commandline import traits
from gputop.privacy.redact import printable
from gputop.samples import Gpu, Sample, Status

Labels = Mapping[str, object]
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"  # OpenMetrics has no room for DCGM's counters' names
MOST_PROCESSES = 64  # each has up to 16 series
MOST_LABEL_CHARS = 128

_DCGM = {
    "DEV_GPU_UTIL": "Share of the time in which a kernel ran, in percent.",
    "DEV_MEM_COPY_UTIL": "Share of the time in which memory was read or written, in percent.",
    "DEV_ENC_UTIL": "Load of the video encoder, in percent.",
    "DEV_DEC_UTIL": "Load of the video decoder, in percent.",
    "DEV_FB_USED": "Memory in use, in MiB.",
    "DEV_FB_FREE": "Memory free, in MiB.",
    "DEV_FB_TOTAL": "Memory in all, in MiB.",
    "DEV_FB_RESERVED": "Memory that the driver keeps, in MiB.",
    "DEV_POWER_USAGE": "Power, in watts.",
    "DEV_ENFORCED_POWER_LIMIT": "The power limit that binds, in watts.",
    "DEV_POWER_MGMT_LIMIT_DEF": "The default power limit, in watts.",
    "DEV_TOTAL_ENERGY_CONSUMPTION": "Energy since gputop began, by the driver's counter, in mJ.",
    "DEV_GPU_TEMP": "Temperature, in Celsius.",
    "DEV_MEMORY_TEMP": "Temperature of the memory, in Celsius.",
    "DEV_SLOWDOWN_TEMP": "Temperature at which the GPU slows down, in Celsius.",
    "DEV_FAN_SPEED": "Fan speed, in percent.",
    "DEV_PSTATE": "Performance state; 0 is the highest.",
    "DEV_SM_CLOCK": "SM clock, in MHz.",
    "DEV_MEM_CLOCK": "Memory clock, in MHz.",
    "DEV_MAX_SM_CLOCK": "Highest SM clock, in MHz.",
    "DEV_MAX_MEM_CLOCK": "Highest memory clock, in MHz.",
    "DEV_CLOCKS_EVENT_REASONS": "What holds the clocks down, as NVML's bit mask.",
    "DEV_CLOCK_THROTTLE_REASONS": "What holds the clocks down, under the older name.",
    "DEV_ECC_SBE_VOL_TOTAL": "Corrected ECC errors since the driver was loaded.",
    "DEV_ECC_DBE_VOL_TOTAL": "Uncorrected ECC errors since the driver was loaded.",
    "DEV_ROW_REMAP_FAILURE": "1 if a bad row of memory could not be replaced.",
    "DEV_ROW_REMAP_PENDING": "1 if a bad row of memory waits for a reset.",
    "DEV_PCIE_REPLAY_COUNTER": "PCIe packets that were sent again.",
    "DEV_PCIE_LINK_GEN": "PCIe generation in use.",
    "DEV_PCIE_LINK_WIDTH": "PCIe lanes in use.",
    "DEV_PCIE_MAX_LINK_GEN": "Highest PCIe generation.",
    "DEV_PCIE_MAX_LINK_WIDTH": "Most PCIe lanes.",
    "DEV_MIG_MODE": "1 if MIG is on.",
    "DEV_XID_ERRORS": "The latest Xid since gputop began.",
    "PROF_SM_ACTIVE": "Share of cycles in which an SM had a warp, 0 to 1.",
    "PROF_SM_OCCUPANCY": "Share of the SMs' room for warps in use, 0 to 1.",
    "PROF_PIPE_TENSOR_ACTIVE": "Activity of the tensor cores, 0 to 1.",
    "PROF_DRAM_ACTIVE": "Activity of the memory interface, 0 to 1.",
    **{f"PROF_PIPE_FP{bits}_ACTIVE": f"Activity of the FP{bits} units, 0 to 1." for bits in (64, 32, 16)},
    "PROF_PCIE_RX_BYTES": "PCIe traffic to the GPU, in bytes a second.",
    "PROF_PCIE_TX_BYTES": "PCIe traffic from the GPU, in bytes a second.",
    "PROF_NVLINK_RX_BYTES": "NVLink traffic to the GPU, in bytes a second.",
    "PROF_NVLINK_TX_BYTES": "NVLink traffic from the GPU, in bytes a second.",
}
_DCGM_COUNTERS = ("DEV_TOTAL_ENERGY_CONSUMPTION", "DEV_ECC_SBE_VOL_TOTAL", "DEV_ECC_DBE_VOL_TOTAL")
_COUNTERS = {f"DCGM_FI_{name}" for name in (*_DCGM_COUNTERS, "DEV_PCIE_REPLAY_COUNTER")}
_ADDED_SUFFIX = re.compile(rb"^(# (?:HELP|TYPE) DCGM_FI_[A-Z_]+)_total ", re.MULTILINE)
_EFFECTS = {
    "speedup": (
        "gputop_advice_estimated_speedup_ratio",
        "Estimated speed after following the advice, over the present.",
    ),
    "time_to_full_s": ("gputop_advice_estimated_time_to_full_seconds", "Estimated time until memory runs out."),
}


class _Page:
    """A value that is not known makes no series, and a label that is not known is left out."""

    def __init__(self, common: Labels) -> None:
        self._common = common
        self._metrics: dict[str, Metric] = {}
        self._series: set[object] = set()

    def add(self, name: str, about: str, labels: Labels, value: float | None = 1) -> None:
        if value is None:
            return
        given = (pair for pair in {**labels, **self._common}.items() if pair[1] is not None)
        texts = {label: printable(str(text))[:MOST_LABEL_CHARS] for label, text in given}
        if name not in self._metrics:
            kind = "counter" if name.endswith("_total") or name in _COUNTERS else "gauge"
            self._metrics[name] = Metric(name.removesuffix("_total"), about, kind)
        if (series := (name, *texts.items())) not in self._series:  # twice would spoil the whole scrape
            self._series.add(series)
            self._metrics[name].add_sample(name, texts, round(float(value), 9))

    def add_figures(self, figures: Iterable[Figure], labels: Labels, record: object) -> None:
        for metric, field, about, unit in figures:
            self.add(metric, about, labels, None if (value := getattr(record, field)) is None else value * unit)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()

    def as_text(self) -> bytes:
        """The library heads every counter with _total, which dcgm-exporter's names lack."""
        registry = CollectorRegistry()
        registry.register(self)
        return _ADDED_SUFFIX.sub(rb"\1 ", generate_latest(registry))


class Metrics:
    """Counters are kept here, since a session's own totals may be revised downwards."""

    def __init__(self, session: Session, hears_xids: Callable[[int], bool] = lambda _index: True) -> None:
        self.session, self._sample, self._hears_xids = session, Sample(0, session.host), hears_xids
        self._energy_j: dict[int, float] = defaultdict(float)
        self._busy_s: dict[int, float] = defaultdict(float)
        self._usd: dict[tuple[int, PhaseName], float] = defaultdict(float)
        self._events: Counter[tuple[str, int | None]] = Counter()
        self._last_xid: dict[int | None, int | None] = {}

    def add(self, sample: Sample) -> None:
        watched_s = {track.index: track.watched_s for track in self.session.tracks}
        self.session.add(sample)
        self._sample = sample
        for track in self.session.tracks:
            index, reading = track.index, track.gpu.reading
            step_s = max(track.watched_s - watched_s.get(index, 0), 0)
            if reading and reading.energy_j is not None:
                self._energy_j[index] += reading.energy_j
            if reading and (util_pct := reading.mean_util_pct) is not None:
                self._busy_s[index] += step_s * util_pct / 100
            if track.price:
                self._usd[index, track.phase.name] += track.price.usd_per_hour * step_s / 3600
        self._events.update((event.kind, event.gpu) for event in sample.events)
        self._last_xid |= {event.gpu: event.code for event in sample.events if event.kind == "xid"}

    def as_text(self, is_current: bool = True) -> bytes:
        """Where the last sample is too old to stand for the present, every GPU is stale."""
        session, host = self.session, self.session.host
        page = _Page({"Hostname": host.name, exposition.SIMULATED: "true" if session.origin.simulated else None})
        about = {"version": __version__, **_labels(exposition.HOST_LABELS, host)}
        page.add(exposition.HOST_INFO, "The versions of gputop and of CUDA.", about)
        page.add_figures(exposition.OF_HOST, {}, host)
        killed = self._events["oom-kill", None]
        page.add(
            "gputop_host_oom_kills_total", "Times that the kernel killed for want of host memory.", {}, killed or None
        )
        for track in session.tracks:
            self._add_gpu(page, track, track.gpu if is_current else track.gpu._replace(reading=None, status="stale"))
        if is_current:
            page.add_figures(exposition.OF_LOAD, {}, session.load)
            self._add_advice(page, self._add_jobs(page))
        return page.as_text()

    def _add_gpu(self, page: _Page, track: GpuTrack, gpu: Gpu) -> None:
        device, index, labels = gpu.device, track.index, _gpu_labels(track)
        facts = {"model": device.name, "catalog_id": track.card and track.card.id}
        page.add(exposition.GPU_INFO, "What the GPU is.", labels | facts | _labels(exposition.GPU_LABELS, device))
        page.add_figures(exposition.OF_DEVICE, labels, device)
        for status in get_args(Status):
            about = "1 for the present status. Only a GPU that is ok has readings."
            page.add(exposition.GPU_STATUS, about, labels | {"status": status}, gpu.status == status)
        if track.price:
            priced = labels | {"source": "list" if track.price.is_list_price else "own"}
            page.add(
                exposition.PRICE, "The price of the GPU; a list price is an estimate.", priced, track.price.usd_per_hour
            )
            for phase in get_args(PhaseName):
                about = "The price of the time that was spent in each phase."
                page.add("gputop_gpu_cost_dollars_total", about, priced | {"phase": phase}, self._usd[index, phase])
        if (xids := self._events["xid", index]) or self._hears_xids(index):
            page.add("gputop_gpu_xid_errors_total", "Xids that were seen.", labels, xids)
        if gpu.reading is None:
            return
        for phase in get_args(PhaseName):
            page.add(
                "gputop_gpu_phase", "1 for the present phase.", labels | {"phase": phase}, track.phase.name == phase
            )
        about = "Utilization summed over time, from all of the driver's samples."
        page.add("gputop_gpu_busy_seconds_total", about, labels, self._busy_s.get(index))
        page.add_figures(exposition.OF_HEALTH, labels, gpu.health)
        self._add_dcgm(page, track, gpu.reading._asdict() | gpu.health._asdict() | device._asdict())

    def _add_dcgm(self, page: _Page, track: GpuTrack, row: dict[str, Any]) -> None:
        """As there, memory under MIG is that of each instance."""
        device, index = track.gpu.device, track.index
        labels = _gpu_labels(track) | {
            "pci_bus_id": device.bus_id,
            "device": None if device.minor is None else f"nvidia{device.minor}",
            "modelName": device.name,
            "DCGM_FI_DRIVER_VERSION": self.session.host.driver,
        }
        row |= {"energy_total_j": self._energy_j.get(index), "last_xid": self._last_xid.get(index)}
        if None not in (sizes := [row[f"memory_{part}_bytes"] for part in ("total", "used", "free")]):
            row["memory_reserved_bytes"] = max(sizes[0] - sizes[1] - sizes[2], 0)
        instances = []
        for part in track.gpu.mig:
            total, used = part.memory_total_bytes, part.memory_used_bytes
            free = {"memory_free_bytes": None if total is None or used is None else total - used}
            instances.append(
                (labels | {"GPU_I_PROFILE": part.profile, "GPU_I_ID": part.gpu_instance}, part._asdict() | free)
            )
        for name, about in _DCGM.items():
            column = BY_METRIC[metric := f"DCGM_FI_{name}"]
            unit = column.units.get("", next(iter(column.units.values()))) if column.units else 1
            for whose, values in instances if instances and "_FB_" in name else [(labels, row)]:
                page.add(metric, about, whose, None if (value := values.get(column.field)) is None else value / unit)

    def _add_jobs(self, page: _Page) -> set[str]:
        """The processes that hold most, and their launchers. Returns the jobs that have series."""
        sample, tracks = self._sample, {track.index: track for track in self.session.tracks}
        shown = {job.id for job in self.session.shown_jobs()}
        held = {
            placed.pid: placed.memory_bytes or 0
            for placed in sorted(sample.placements, key=lambda p: p.memory_bytes or 0)
        }
        wanted = [pair for pair in zip(sample.processes, sample.usage) if pair[0].job in shown]
        kept = sorted(wanted, key=lambda pair: -held.get(pair[0].pid, 0))[:MOST_PROCESSES]
        page.add(
            "gputop_processes_omitted", "Processes that are left out, to bound the series.", {}, len(wanted) - len(kept)
        )
        jobs = {process.pid: process.job for process, _ in kept}
        for process, usage in kept:
            labels = {"job_id": process.job, "pid": process.pid}
            told = _labels(
                exposition.PROCESS_LABELS, process._replace(traits=process.command and traits(process.command))
            )
            page.add(exposition.PROCESS_INFO, "A process on a GPU, or its launcher.", labels | told)
            page.add_figures(exposition.OF_PROCESS, labels, process)
            page.add_figures(exposition.OF_USAGE, labels, usage)
        for placed in sample.placements:
            if placed.pid in jobs and placed.gpu in tracks:
                labels = {"job_id": jobs[placed.pid], "pid": placed.pid, **_gpu_labels(tracks[placed.gpu])}
                page.add(
                    exposition.PLACEMENT_INFO,
                    "A process is on a GPU.",
                    labels | _labels(exposition.PLACEMENT_LABELS, placed),
                )
                page.add_figures(exposition.OF_PLACEMENT, labels, placed)
        for job in filter(None, map(self.session.job, dict.fromkeys(jobs.values()))):
            labels = {"job_id": job.id, "user": job.root.user, "slurm_job": job.slurm_job}
            page.add("gputop_job_gpus", "GPUs that the job is on.", labels, len(job.gpus))
            page.add("gputop_job_phase", "The job's present phase.", labels | {"phase": self.session.phase_of(job)})
        return set(jobs.values())

    def _add_advice(self, page: _Page, jobs: set[str]) -> None:
        """Titles have figures in them, so each would be a new series. `gputop advise` gives the words."""
        for finding in self.session.findings.current:
            advice, job = finding.advice, self.session.job(finding.job if finding.job in jobs else None)
            whose = {"job_id": job.id, "user": job.root.user, "slurm_job": job.slurm_job} if job else {}
            gpus: Sequence[Labels] = [{"gpu": device.index, "UUID": device.uuid} for device in finding.devices] or [{}]
            has_lasted = finding.held_s >= PASSING_S or at_least(advice.severity, "warning")  # as a report keeps it
            for gpu in gpus if advice.actionable and has_lasted else ():
                labels = {**gpu, **whose, "rule": advice.rule, "severity": advice.severity}
                page.add("gputop_advice", "Advice that holds now, for each GPU that it is about.", labels)
                for name in _EFFECTS.keys() & advice.effect.keys():
                    page.add(*_EFFECTS[name], labels, advice.effect[name].value)


def _gpu_labels(track: GpuTrack) -> dict[str, object]:
    return {"gpu": track.index, "UUID": track.gpu.device.uuid}


def _labels(fields: Mapping[str, str], record: object) -> dict[str, object]:
    return {label: getattr(record, field) for label, field in fields.items()}
