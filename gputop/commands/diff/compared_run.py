"""One run, summed up for comparing. It is small, so the session and its trace can go before the other run is read."""

from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

from gputop.advisor.advice import Advice
from gputop.advisor.session.session import Session
from gputop.catalog import Price
from gputop.commands.diff import stretch
from gputop.commands.diff.chosen_job import ChosenJob, Series, holding, series, subject_of, work
from gputop.commands.diff.metrics import MEMORY, METRICS, POWER, UTIL, Metric
from gputop.commands.diff.settings import settings_of
from gputop.commands.diff.speed import Speed, speed_of
from gputop.commands.diff.stretch import MIN_S, MIN_SLOTS, known_in
from gputop.commands.diff.trace import Slot, Trace
from gputop.estimate.uncertainty import Level, intervals, level_of
from gputop.render.job_settings import Value, measured_settings
from gputop.samples import Origin

LATE_FINDING_S = 10  # a fault that ends a job is seen just after it
HOLE_SHARE = 0.05  # a job with more of its time in holes in the readings may have begun or ended in one
REPRESENTATIVE_SHARE = 2 / 3  # of a job's work: a shorter stable phase may not be the one that the other run shows
SHARED_SHARE = 0.1  # of the stretch
AT_WORK_SHARE = 0.5  # of the usual load while there is any


class Whole(NamedTuple):
    """A job that began and ended within its file."""

    seconds: float
    energy_j: float | None


class ComparedRun(NamedTuple):
    origin: Origin
    duration_s: float
    gpus: list[int]
    pid: int | None
    stated: dict[str, Value]  # its set-up as seen from outside
    speed: Speed | None  # if it has a probe
    price: Price | None  # of all its GPUs
    worked_s: float  # from its first work to its last
    stretches: list[tuple[float, float]]  # what is compared, in seconds since the file's start
    stable_s: float
    cycles: int
    shared: bool
    levels: dict[Metric, Level]  # of one GPU on average; empty without a stable phase
    at_work: dict[str, Level]  # by name, between pauses; empty if there are none
    overall: dict[str, float]  # the means over all of its work
    peak_bytes: float | None
    whole: Whole | None
    advice: dict[str, Advice]  # by rule
    fingerprint: int | None  # of the readings, where there are enough to tell one run from another
    notes: tuple[str, ...]

    @property
    def settings(self) -> dict[str, Value]:
        return self.stated | (measured_settings(self.speed.facts) if self.speed else {})


def _width(level: Level) -> float:
    return intervals(level, level, UTIL.risk)[0].high


def _level(values: Series, kept: list[int], cycles: list[list[int]]) -> Level:
    """Whole cycles are each one observation, which takes their swing out of the noise."""
    plain = level_of(known_in(values, kept))
    parts = [part for cycle in cycles if (part := known_in(values, cycle))]
    if len(parts) < stretch.MIN_CYCLES:
        return plain
    length = fmean(map(len, parts))
    mean = fmean(map(sum, parts)) / length
    cyclic = level_of([mean + (sum(part) - mean * len(part)) / length for part in parts])
    return min(plain, cyclic, key=_width)


def _at_work(values: dict[Metric, Series], load: Series, kept: list[int]) -> dict[str, Level]:
    floor = AT_WORK_SHARE * median(filter(None, known_in(load, kept))) if any(known_in(load, kept)) else 0
    busy = [at for at in kept if (load[at] or 0) > floor]
    known = {metric.name: known_in(values[metric], busy) for metric in (UTIL, POWER) if len(busy) < len(kept)}
    return {name: level_of(each) for name, each in known.items() if len(each) >= MIN_SLOTS}


def _stretches(slots: Sequence[Slot], kept: list[int], slot_s: float) -> list[tuple[float, float]]:
    """A few missing readings do not divide one."""
    found: list[tuple[float, float]] = []
    for before, at in zip([None, *kept], kept):
        goes_on = before is not None and (at - before - 1) * slot_s < stretch.MIN_REST_S
        found.append((found.pop()[0] if goes_on else slots[at].from_s, slots[at].until_s))
    return found


def _held(present: Sequence[bool | None], span: range, is_whole: bool) -> range | None:
    """From when the job took its GPUs until it gave them back. `is_whole` lets the file's ends stand for those."""
    first = next((at + 1 for at in range(span.start, -1, -1) if present[at] is False), 0 if is_whole else None)
    last = len(present) - 1 if is_whole else None
    stop = next((at for at in range(span.stop, len(present)) if present[at] is False), last)
    return None if first is None or stop is None else range(first, stop)


def _whole(slots: Sequence[Slot], held: range, power: Series, gpus: int, slot_s: float) -> Whole | None:
    seconds, watts = slots[held.stop].from_s - slots[held.start].from_s, known_in(power, held)
    if seconds > len(held) * slot_s / (1 - HOLE_SHARE):
        return None
    return Whole(seconds, fmean(watts) * gpus * seconds if watts else None)


def _advice(session: Session, subject: ChosenJob, from_s: float, until_s: float) -> dict[str, Advice]:
    """What was to be acted on while the job worked."""
    job_id, began_s = subject.job and subject.job.id, session.began_s
    return {
        finding.advice.rule: finding.advice
        for finding in reversed(session.findings.all)
        if finding.advice.actionable
        and (finding.job == job_id if job_id and finding.job else set(finding.gpus) & set(subject.gpus))
        and finding.from_s <= began_s + until_s + LATE_FINDING_S
        and (finding.until_s or session.time_s) >= began_s + from_s
    }


def _price(session: Session, gpus: list[int]) -> Price | None:
    prices = [track.price for track in session.tracks if track.index in gpus and track.price]
    if not gpus and session.origin.usd_per_hour:  # a job on no GPU pays for its host
        return Price(session.origin.usd_per_hour)
    if not prices or len(prices) < len(gpus):
        return None
    return Price(sum(price.usd_per_hour for price in prices), any(price.is_list_price for price in prices))


def run_of(session: Session, trace: Trace, is_whole: bool = False) -> ComparedRun:
    slots = trace.slots
    subject = subject_of(session, slots)
    gpus, job, slot_s = subject.gpus, subject.job, stretch.slot_length_s(slots)
    values = {metric: series(slots, gpus, metric) for metric in METRICS}
    load = work(slots, gpus)
    tenants = [{each for index in gpus if index in slot.gpus for each in slot.gpus[index].tenants} for slot in slots]
    present: Sequence[bool | None] = [job.id in each for each in tenants] if job else holding(slots, gpus, load)
    span = stretch.episode(slots, load, present, slot_s)
    held = _held(present, span, is_whole) if span else None
    loads = values[UTIL], values[POWER]
    kept = stretch.stable_part(stretch.without_lone_rests(span, load, slot_s), loads, values[MEMORY])
    if len(kept) < MIN_SLOTS or len(kept) * slot_s < MIN_S:
        kept = []
    cycles = max((stretch.cycles(kept, each) for each in loads), key=len) if kept else []
    if sum(map(len, cycles)) >= MIN_SLOTS:
        kept = [at for cycle in cycles for at in cycle]
    else:
        cycles = []
    peaks = (slots[at].gpus[index].peak_bytes for at in span for index in gpus if index in slots[at].gpus)
    shared = bool(job) and sum(len(tenants[at]) > 1 for at in kept) > SHARED_SHARE * len(kept)
    share = len(kept) / max(len(span), 1)
    fault = job and job.steps and job.steps.facts.fault
    notes = {
        f"The probe switched itself off: {fault}": bool(fault),
        "Another job used the same GPU, and the figures are those of both.": shared,
        f"The stable phase is only {share:.0%} of the job. --since and --until pick another part.": (
            0 < share < REPRESENTATIVE_SHARE
        ),
    }
    price, strides = _price(session, gpus), list(trace.progress.strides(job)) if job else []
    watts = [(slot.until_s, each * len(gpus)) for slot, each in zip(slots, values[POWER]) if each is not None]
    speed = speed_of(session, job, strides, price and price.usd_per_hour, watts) if job else None
    worked = (slots[span[0]].from_s, slots[span[-1]].until_s) if span else (0, session.duration_s) if speed else None
    long_enough = strides or (gpus and len(slots) * slot_s >= MIN_S)
    return ComparedRun(
        origin=session.origin,
        duration_s=session.duration_s,
        gpus=gpus,
        pid=job.root.known_pid if job else None,
        speed=speed,
        stated=settings_of(session, subject, slots[kept[len(kept) // 2] if kept else -1] if slots else None),
        price=price,
        worked_s=len(span) * slot_s,
        stretches=_stretches(slots, kept, slot_s),
        stable_s=len(kept) * slot_s,
        cycles=len(cycles),
        shared=shared,
        levels={m: _level(each, kept, cycles) for m, each in values.items() if len(known_in(each, kept)) >= MIN_SLOTS},
        at_work=_at_work(values, load, kept),
        overall={metric.name: fmean(known) for metric, each in values.items() if (known := known_in(each, span))},
        peak_bytes=max(filter(None, peaks), default=None),
        whole=_whole(slots, held, values[POWER], len(gpus), slot_s) if held else None,
        advice=_advice(session, subject, *worked) if worked else {},
        fingerprint=hash((slot_s, *map(tuple, values.values()), *strides)) if long_enough else None,
        notes=(*subject.notes, *(note for note, applies in notes.items() if applies)),
    )
