"""A live session as Prometheus metrics. Their names and labels are a public interface."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import get_args

from gputop import __version__, units
from gputop.advisor.advice import at_least
from gputop.advisor.findings import PASSING_S, Finding
from gputop.advisor.session.job import Job
from gputop.advisor.session.phases import PhaseName
from gputop.advisor.session.session import Session
from gputop.advisor.session.track import GpuTrack
from gputop.collectors.prometheus import exposition
from gputop.commandline import traits
from gputop.commands.serve.dcgm import add_dcgm_metrics
from gputop.commands.serve.page import Labels, MetricsPage, labels_from
from gputop.samples import Device, Process, Sample, Status, Usage

MAX_PROCESSES = 64  # each has up to 16 series
_EFFECT_METRICS = {  # the name and help text, by the key in an advice's `effect`
    "speedup": (
        "gputop_advice_estimated_speedup_ratio",
        "Estimated speed after following the advice, over the present.",
    ),
    "time_to_full_s": ("gputop_advice_estimated_time_to_full_seconds", "Estimated time until memory runs out."),
}


class Metrics:
    """Adds samples to a session, and writes its present state as metrics.

    The counters are kept here, because they must never fall and a session's own totals may be revised downwards.
    `reports_xids` tells whether Xid errors would be noticed on the GPU with an index; only then is a count of 0 given.
    """

    def __init__(self, session: Session, reports_xids: Callable[[int], bool] = lambda _index: True) -> None:
        self.session = session
        self._reports_xids = reports_xids
        self._sample = Sample(0, session.host)
        self._energy_j: dict[int, float] = defaultdict(float)
        self._busy_s: dict[int, float] = defaultdict(float)
        self._usd_by_gpu_and_phase: dict[tuple[int, PhaseName], float] = defaultdict(float)
        self._event_counts: Counter[tuple[str, int | None]] = Counter()  # by kind and GPU
        self._last_xid: dict[int | None, int | None] = {}

    def add(self, sample: Sample) -> None:
        """Add a sample to the session and to the counters."""
        watched_before_s = {track.index: track.watched_s for track in self.session.tracks}
        self.session.add(sample)
        self._sample = sample
        for track in self.session.tracks:
            self._advance_counters(track, max(track.watched_s - watched_before_s.get(track.index, 0), 0))
        for event in sample.events:
            self._event_counts[event.kind, event.gpu] += 1
            if event.kind == "xid":
                self._last_xid[event.gpu] = event.code

    def _advance_counters(self, track: GpuTrack, elapsed_s: float) -> None:
        """Add the energy, busy time and cost of a GPU's latest reading, which covers `elapsed_s` seconds."""
        index, reading = track.index, track.gpu.reading
        if reading and reading.energy_j is not None:
            self._energy_j[index] += reading.energy_j
        if reading and reading.mean_util_pct is not None:
            self._busy_s[index] += elapsed_s * reading.mean_util_pct / 100
        if track.price:
            self._usd_by_gpu_and_phase[index, track.phase.name] += track.price.usd_per_hour * elapsed_s / units.HOUR_S

    def as_text(self, is_current: bool = True) -> bytes:
        """Return the body of a scrape.

        `is_current` is false if the next sample is overdue. Every GPU is then published as stale, without readings.
        """
        session = self.session
        simulated = "true" if session.origin.simulated else None
        page = MetricsPage({"Hostname": session.host.name, exposition.SIMULATED: simulated})
        self._add_host(page)
        for track in session.tracks:
            _add_identity_and_status(page, track, track.gpu.status if is_current else "stale")
            self._add_cost_and_xids(page, track)
            if is_current and track.gpu.reading:
                self._add_readings(page, track)
        if is_current:
            page.add_figures(exposition.OF_LOAD, {}, session.load)
            published_jobs = self._add_processes_and_jobs(page)
            for finding in filter(_is_published, session.findings.current):
                _add_advice(page, finding, session.job(finding.job) if finding.job in published_jobs else None)
        return page.as_text()

    def _add_host(self, page: MetricsPage) -> None:
        """Add the host's versions and size, and its count of out-of-memory kills once there has been one."""
        host = self.session.host
        versions = {"version": __version__, **labels_from(exposition.HOST_LABELS, host)}
        page.add(exposition.HOST_INFO, "The versions of gputop and of CUDA.", versions)
        page.add_figures(exposition.OF_HOST, {}, host)
        if kills := self._event_counts["oom-kill", None]:
            page.add("gputop_host_oom_kills_total", "Processes that the kernel killed for lack of memory.", {}, kills)

    def _add_cost_and_xids(self, page: MetricsPage, track: GpuTrack) -> None:
        """Add a GPU's price, its cost in each phase of work (idle, steady...), and its count of Xid errors.

        Unlike its readings, these are published even while the GPU does not answer.
        """
        index, labels, price = track.index, _gpu_labels(track.gpu.device), track.price
        if price:
            price_labels = labels | {"source": "list" if price.is_list_price else "own"}
            help_text = "The price of the GPU; a list price is an estimate."
            page.add(exposition.PRICE, help_text, price_labels, price.usd_per_hour)
            help_text = "The price of the time that was spent in each phase."
            for phase in get_args(PhaseName):
                usd = self._usd_by_gpu_and_phase[index, phase]
                page.add("gputop_gpu_cost_dollars_total", help_text, price_labels | {"phase": phase}, usd)
        xid_count = self._event_counts["xid", index]
        if xid_count or self._reports_xids(index):
            page.add("gputop_gpu_xid_errors_total", "Xids that were seen.", labels, xid_count)

    def _add_readings(self, page: MetricsPage, track: GpuTrack) -> None:
        """Add a responding GPU's phase of work (idle, steady...), busy time, health and DCGM metrics."""
        index, labels = track.index, _gpu_labels(track.gpu.device)
        for phase in get_args(PhaseName):
            is_present = track.phase.name == phase
            page.add("gputop_gpu_phase", "1 for the present phase.", labels | {"phase": phase}, is_present)
        help_text = "Utilization summed over time, from all of the driver's samples."
        page.add("gputop_gpu_busy_seconds_total", help_text, labels, self._busy_s.get(index))
        page.add_figures(exposition.OF_HEALTH, labels, track.gpu.health)
        driver = self.session.host.driver
        add_dcgm_metrics(page, track.gpu, driver, self._energy_j.get(index), self._last_xid.get(index))

    def _processes_by_gpu_memory(self) -> list[tuple[Process, Usage]]:
        """Return the shown jobs' processes with their usage. Those that hold the most memory on one GPU come first."""
        sample, shown_jobs = self._sample, {job.id for job in self.session.shown_jobs()}
        most_bytes: dict[int, int] = defaultdict(int)  # by pid
        for placement in sample.placements:
            most_bytes[placement.pid] = max(most_bytes[placement.pid], placement.memory_bytes or 0)
        usages = {process: usage for process, usage in zip(sample.processes, sample.usage) if process.job in shown_jobs}
        return [(process, usages[process]) for process in sorted(usages, key=lambda process: -most_bytes[process.pid])]

    def _add_processes_and_jobs(self, page: MetricsPage) -> set[str]:
        """Add up to `MAX_PROCESSES` processes, where they run, and their jobs. Return the ids of those jobs."""
        processes = self._processes_by_gpu_memory()
        published = processes[:MAX_PROCESSES]
        omitted = len(processes) - len(published)
        page.add("gputop_processes_omitted", "Processes that are left out, to bound the series.", {}, omitted)
        for process, usage in published:
            _add_process(page, process, usage)
        job_ids_by_pid = {process.pid: process.job for process, _ in published}
        self._add_placements(page, job_ids_by_pid)
        for job_id in dict.fromkeys(job_ids_by_pid.values()):
            if job := self.session.job(job_id):
                labels = _job_labels(job)
                page.add("gputop_job_gpus", "GPUs that the job is on.", labels, len(job.gpus))
                page.add("gputop_job_phase", "The job's present phase.", labels | {"phase": self.session.phase_of(job)})
        return set(job_ids_by_pid.values())

    def _add_placements(self, page: MetricsPage, job_ids_by_pid: dict[int, str]) -> None:
        """Add which GPUs these processes are on, with their memory and utilization on each."""
        devices = {track.index: track.gpu.device for track in self.session.tracks}
        for placement in self._sample.placements:
            if placement.pid in job_ids_by_pid and placement.gpu in devices:
                labels = {"job_id": job_ids_by_pid[placement.pid], "pid": placement.pid}
                labels |= _gpu_labels(devices[placement.gpu])
                info_labels = labels | labels_from(exposition.PLACEMENT_LABELS, placement)
                page.add(exposition.PLACEMENT_INFO, "A process is on a GPU.", info_labels)
                page.add_figures(exposition.OF_PLACEMENT, labels, placement)


def _gpu_labels(device: Device) -> dict[str, object]:
    return {"gpu": device.index, "UUID": device.uuid}


def _job_labels(job: Job) -> dict[str, object]:
    return {"job_id": job.id, "user": job.root.user, "slurm_job": job.slurm_job}


def _add_identity_and_status(page: MetricsPage, track: GpuTrack, status: Status) -> None:
    """Add what a GPU is, and a series for each possible status that is 1 for the present one."""
    device = track.gpu.device
    labels = _gpu_labels(device)
    model = {"model": device.name, "catalog_id": track.card.id if track.card else None}
    page.add(exposition.GPU_INFO, "What the GPU is.", labels | model | labels_from(exposition.GPU_LABELS, device))
    page.add_figures(exposition.OF_DEVICE, labels, device)
    help_text = "1 for the present status. Only a GPU that is ok has readings."
    for possible in get_args(Status):
        page.add(exposition.GPU_STATUS, help_text, labels | {"status": possible}, status == possible)


def _add_process(page: MetricsPage, process: Process, usage: Usage) -> None:
    """Add a process's identity and its use of the host.

    Its command line may hold secrets, so only its `traits` are published: a few fixed words, its precision and its
    batch size.
    """
    labels = {"job_id": process.job, "pid": process.pid}
    with_traits = process._replace(traits=traits(process.command) if process.command else None)
    info_labels = labels | labels_from(exposition.PROCESS_LABELS, with_traits)
    page.add(exposition.PROCESS_INFO, "A process on a GPU, or its launcher.", info_labels)
    page.add_figures(exposition.OF_PROCESS, labels, process)
    page.add_figures(exposition.OF_USAGE, labels, usage)


def _is_published(finding: Finding) -> bool:
    """Return whether a rule's advice gets a metric.

    It must call for an action. A warning or worse is published at once, and a mere suggestion only once it has held for
    PASSING_S, since a shorter one is about a passing state.
    """
    advice = finding.advice
    return advice.actionable and (at_least(advice.severity, "warning") or finding.held_s >= PASSING_S)


def _add_advice(page: MetricsPage, finding: Finding, job: Job | None) -> None:
    """Add a series for a piece of advice, and one for each of its predicted effects, for each GPU that it is about.

    The title is not a label, because the numbers in it change and each change would start a new series.
    """
    advice = finding.advice
    labels_by_gpu: Sequence[Labels] = [_gpu_labels(device) for device in finding.devices] or [{}]
    for gpu_labels in labels_by_gpu:
        labels = {**gpu_labels, **(_job_labels(job) if job else {}), "rule": advice.rule, "severity": advice.severity}
        page.add("gputop_advice", "Advice that holds now, for each GPU that it is about.", labels)
        for effect, (name, help_text) in _EFFECT_METRICS.items():
            if effect in advice.effect:
                page.add(name, help_text, labels, advice.effect[effect].value)
