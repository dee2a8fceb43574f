"""Sum up one run for comparing. The summary is small, so the session can be freed before the other run is read."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.findings import Finding
from gputop.advisor.session.session import Session
from gputop.catalog import Price
from gputop.commands.diff.chosen_job import ChosenJob, choose_job, job_presence, load_series
from gputop.commands.diff.logged_speed import logged_speed
from gputop.commands.diff.metrics import LOAD_METRICS, MEMORY, POWER, UTIL, Metric
from gputop.commands.diff.settings import settings_without_probe
from gputop.commands.diff.speed import ProbedSpeed, measure_speed
from gputop.commands.diff.stable_phase import (
    MIN_CYCLES,
    MIN_PAUSE_S,
    MIN_SLOTS,
    MIN_STABLE_S,
    StablePhase,
    find_stable_phase,
    slot_length_s,
    working_span,
)
from gputop.commands.diff.timeline import Series, Timeline, known_values, series_of
from gputop.estimate.uncertainty import MeanEstimate, change_intervals, estimate_mean
from gputop.render.job_settings import Value, measured_settings
from gputop.samples import Origin

LATE_FINDING_S = 10  # a fault that ends a job is seen just after it
MAX_GAP_SHARE = 0.05  # a job with more of its time in gaps of the recording may have begun or ended in one
REPRESENTATIVE_SHARE = 2 / 3  # of a job's work: a shorter stable phase may not be the one that the other run shows
SHARED_GPU_SHARE = 0.1  # of the stable phase: with another job on a GPU for longer, the GPU counts as shared
PAUSE_LOAD_SHARE = 0.5  # of the usual load while busy: a slot with no more than this is a pause


class WholeJob(NamedTuple):
    """The totals of a job that began and ended within its file."""

    seconds: float
    energy_j: float | None


class ComparedRun(NamedTuple):
    """All that `gputop diff` keeps of one run."""

    origin: Origin
    duration_s: float  # of the whole file
    gpus: list[int]
    pid: int | None
    settings_without_probe: dict[str, Value]  # its set-up as seen from outside the job
    speed: ProbedSpeed | None  # None unless gputop's probe timed the job's steps, or the job logged them
    price: Price | None  # of all its GPUs
    worked_s: float  # from its first work to its last
    stretches: list[tuple[float, float]]  # the start and end of each part that is compared, since the file's start
    stable_s: float  # their total length
    cycle_count: int  # the whole cycles of a periodic load; 0 if the load is not periodic
    shared: bool  # another job used one of its GPUs
    stable_means: dict[Metric, MeanEstimate]  # of one GPU on average; empty without a stable phase
    means_between_pauses: dict[str, MeanEstimate]  # by metric name; empty if there are no pauses
    overall_means: dict[str, float]  # by metric name, over all of its work
    peak_bytes: float | None
    whole_job: WholeJob | None
    advice: dict[str, Advice]  # by rule
    fingerprint: int | None  # a hash of the readings, if there are enough to tell one run from another
    notes: tuple[str, ...]

    @property
    def settings(self) -> dict[str, Value]:
        """Its set-up. Values that gputop's probe measured inside the job replace those that were seen from outside."""
        if self.speed is None:
            return self.settings_without_probe
        return self.settings_without_probe | (self.speed.logged_settings or measured_settings(self.speed.facts))


def summarize_run(session: Session, timeline: Timeline, is_whole_job: bool = False) -> ComparedRun:
    """Sum up the busiest job of a run. `is_whole_job` says that the file's ends are the job's start and end."""
    chosen = choose_job(session, timeline.slots)
    job, readings = chosen.job, _JobReadings(timeline, chosen)
    price = _price(session, chosen.gpus)
    reports = list(timeline.steps.step_totals(job)) if job else []
    usd_per_hour = price.usd_per_hour if price else None
    speed = measure_speed(session, job, reports, usd_per_hour, readings.total_power()) if job else None
    if job and not speed:
        reports = timeline.logged_steps.step_totals(job)
        speed = logged_speed(job, reports, usd_per_hour, readings.total_power())
    if readings.working_span:
        advice = _advice_during(session, chosen, *readings.span_times_s())
    else:
        advice = _advice_during(session, chosen, 0, session.duration_s) if speed else {}
    has_enough_for_fingerprint = reports or (chosen.gpus and len(timeline.slots) * readings.slot_s >= MIN_STABLE_S)
    return ComparedRun(
        origin=session.origin,
        duration_s=session.duration_s,
        gpus=chosen.gpus,
        pid=job.root.known_pid if job else None,
        settings_without_probe=settings_without_probe(session, chosen, readings.power_limit_w()),
        speed=speed,
        price=price,
        worked_s=len(readings.working_span) * readings.slot_s,
        stretches=readings.stretches(),
        stable_s=len(readings.stable.positions) * readings.slot_s,
        cycle_count=len(readings.stable.cycles),
        shared=readings.is_shared(),
        stable_means=readings.stable_means(),
        means_between_pauses=readings.means_between_pauses(),
        overall_means=readings.overall_means(),
        peak_bytes=readings.peak_bytes(),
        whole_job=readings.whole_job(is_whole_job),
        advice=advice,
        fingerprint=hash((readings.slot_s, *map(tuple, readings.series.values()), *reports))
        if has_enough_for_fingerprint
        else None,
        notes=(*chosen.notes, *_notes(chosen, readings)),
    )


class _JobReadings:
    """The readings of the chosen job's GPUs, as one value for each of the run's time slots.

    `working_span` has the indices of the slots from the job's first work to its last. `stable` is the longest steady
    part of that, which is what is compared.
    """

    def __init__(self, timeline: Timeline, chosen: ChosenJob) -> None:
        self._slots = slots = timeline.slots
        self._chosen = chosen
        self.slot_s = slot_length_s(slots)
        self.series = {metric: series_of(slots, chosen.gpus, metric) for metric in LOAD_METRICS}
        self._load = load_series(slots, chosen.gpus)
        self._is_present = job_presence(slots, chosen, self._load)
        self.working_span = working_span(slots, self._load, self._is_present, self.slot_s)
        signals = self.series[UTIL], self.series[POWER]
        self.stable = find_stable_phase(self.working_span, self._load, signals, self.series[MEMORY], self.slot_s)

    def span_times_s(self) -> tuple[float, float]:
        """Return the times of the job's first and last work. It must have done some."""
        return self._slots[self.working_span[0]].from_s, self._slots[self.working_span[-1]].until_s

    def total_power(self) -> list[tuple[float, float]]:
        """Return the end time of each time slot whose power is known, with the watts of all the job's GPUs."""
        gpu_count, pairs = len(self._chosen.gpus), zip(self._slots, self.series[POWER])
        return [(slot.until_s, power_w * gpu_count) for slot, power_w in pairs if power_w is not None]

    def power_limit_w(self) -> int | None:
        """Return the GPUs' lowest power limit. It can change, so it is taken from the middle of the stable phase."""
        if not self._slots:
            return None
        positions = self.stable.positions
        slot = self._slots[positions[len(positions) // 2] if positions else -1]
        limits_w = [gpu.power_limit_w for gpu in slot.on_gpus(self._chosen.gpus) if gpu.power_limit_w]
        return round(min(limits_w)) if limits_w else None

    def stretches(self) -> list[tuple[float, float]]:
        """Return the start and end time of each unbroken part of the job's stable phase.

        Parts that are less than MIN_PAUSE_S apart are joined. A position is the index of a time slot.
        """
        stretches: list[tuple[float, float]] = []
        previous = 0
        for position in self.stable.positions:
            from_s, until_s, _ = self._slots[position]
            if stretches and (position - previous - 1) * self.slot_s < MIN_PAUSE_S:
                from_s, _ = stretches.pop()
            stretches.append((from_s, until_s))
            previous = position
        return stretches

    def is_shared(self) -> bool:
        """Return whether another job was on the job's GPUs for a notable part of the stable phase."""
        if not self._chosen.job:
            return False
        shared_count = 0
        for position in self.stable.positions:
            job_ids = {job_id for gpu in self._slots[position].on_gpus(self._chosen.gpus) for job_id in gpu.job_ids}
            if len(job_ids) > 1:
                shared_count += 1
        return shared_count > SHARED_GPU_SHARE * len(self.stable.positions)

    def stable_means(self) -> dict[Metric, MeanEstimate]:
        """Return the mean over the stable phase of each metric that has enough readings in it."""
        return {
            metric: _stable_mean(series, self.stable)
            for metric, series in self.series.items()
            if len(known_values(series, self.stable.positions)) >= MIN_SLOTS
        }

    def means_between_pauses(self) -> dict[str, MeanEstimate]:
        """Return the mean utilization and power of the stable phase without its pauses, if it has any pauses."""
        positions = self.stable.positions
        busy_loads = [load for load in known_values(self._load, positions) if load]
        pause_level = PAUSE_LOAD_SHARE * median(busy_loads) if busy_loads else 0
        working = [position for position in positions if (self._load[position] or 0) > pause_level]
        if len(working) == len(positions):
            return {}
        by_name = {metric.name: known_values(self.series[metric], working) for metric in (UTIL, POWER)}
        return {name: estimate_mean(values) for name, values in by_name.items() if len(values) >= MIN_SLOTS}

    def overall_means(self) -> dict[str, float]:
        """Return each known metric's mean from the job's first work to its last, by name."""
        by_name = {metric.name: known_values(series, self.working_span) for metric, series in self.series.items()}
        return {name: fmean(values) for name, values in by_name.items() if values}

    def peak_bytes(self) -> float | None:
        """Return the most memory that any one of the job's GPUs held while the job worked."""
        peaks = (
            gpu.peak_bytes for position in self.working_span for gpu in self._slots[position].on_gpus(self._chosen.gpus)
        )
        return max(filter(None, peaks), default=None)

    def whole_job(self, file_is_whole_job: bool) -> WholeJob | None:
        """Return the job's duration and energy, or None unless the recording covers it from start to end."""
        lifetime = self._lifetime(file_is_whole_job)
        if not lifetime:
            return None
        seconds = self._slots[lifetime.stop].from_s - self._slots[lifetime.start].from_s
        recorded_s = len(lifetime) * self.slot_s
        has_large_gaps = seconds > recorded_s / (1 - MAX_GAP_SHARE)
        if has_large_gaps:
            return None
        powers_w = known_values(self.series[POWER], lifetime)
        return WholeJob(seconds, fmean(powers_w) * len(self._chosen.gpus) * seconds if powers_w else None)

    def _lifetime(self, file_is_whole_job: bool) -> range | None:
        """Return the indices of the time slots from when the job took its GPUs until it freed them, if both were seen.

        With `file_is_whole_job`, the start or the end of the file stands in for one that was not seen.
        """
        if not self.working_span:
            return None
        absences = [position for position, is_present in enumerate(self._is_present) if is_present is False]
        before = [position for position in absences if position < self.working_span.start]
        after = [position for position in absences if position >= self.working_span.stop]
        if not (file_is_whole_job or (before and after)):
            return None
        return range(before[-1] + 1 if before else 0, after[0] if after else len(self._slots) - 1)


def _stable_mean(series: Series, stable: StablePhase) -> MeanEstimate:
    """Estimate a metric's mean, with its uncertainty, over the steady part of a run.

    Each time slot is one observation. If the load is periodic, each whole cycle may be one instead, which removes the
    cycles' own swing from the noise. The more precise of the two estimates is returned.
    """
    by_slot = estimate_mean(known_values(series, stable.positions))
    cycles = [values for cycle in stable.cycles if (values := known_values(series, cycle))]
    if len(cycles) < MIN_CYCLES:
        return by_slot
    mean_length = fmean(map(len, cycles))
    mean = fmean(map(sum, cycles)) / mean_length
    # Each cycle's deviation is weighted by its length, so that these average to the overall mean.
    by_cycle = estimate_mean([mean + (sum(values) - mean * len(values)) / mean_length for values in cycles])
    return min(by_slot, by_cycle, key=_smallest_detectable_change)


def _smallest_detectable_change(mean: MeanEstimate) -> float:
    """Return the half-width of the interval for a difference between two means as noisy as this one."""
    difference, _ = change_intervals(mean, mean, UTIL.alpha)
    return difference.high


def _is_about(finding: Finding, chosen: ChosenJob) -> bool:
    """Return whether a piece of advice is about the chosen job or, where either has no job, about one of its GPUs."""
    if chosen.job and finding.job:
        return finding.job == chosen.job.id
    return not set(finding.gpus).isdisjoint(chosen.gpus)


def _advice_during(session: Session, chosen: ChosenJob, from_s: float, until_s: float) -> dict[str, Advice]:
    """Return each rule's most severe advice to act on about the job, between two times since the session's start."""
    start_s, end_s = session.began_s + from_s, session.began_s + until_s + LATE_FINDING_S
    advice_by_rule = {}
    for finding in reversed(session.findings.all):  # the most severe comes last, and so replaces the others
        overlaps = finding.from_s <= end_s and (finding.until_s or session.time_s) >= start_s
        if finding.advice.actionable and overlaps and _is_about(finding, chosen):
            advice_by_rule[finding.advice.rule] = finding.advice
    return advice_by_rule


def _price(session: Session, gpus: Sequence[int]) -> Price | None:
    """Return the hourly price of all these GPUs, or None if any has none. A job on no GPU gets the user's --price."""
    if not gpus and session.origin.usd_per_hour:
        return Price(session.origin.usd_per_hour)
    prices = [track.price for track in session.tracks if track.index in gpus and track.price]
    if not prices or len(prices) < len(gpus):
        return None
    return Price(sum(price.usd_per_hour for price in prices), any(price.is_list_price for price in prices))


def _notes(chosen: ChosenJob, readings: _JobReadings) -> Iterator[str]:
    """Yield the reasons why this run's figures may not stand for the job."""
    if chosen.job and chosen.job.steps and chosen.job.steps.facts.fault:
        yield f"The probe switched itself off: {chosen.job.steps.facts.fault}"
    if readings.is_shared():
        yield "Another job used the same GPU, and the figures are those of both."
    stable_share = len(readings.stable.positions) / max(len(readings.working_span), 1)
    if 0 < stable_share < REPRESENTATIVE_SHARE:
        yield f"The stable phase is only {stable_share:.0%} of the job. --since and --until pick another part."
