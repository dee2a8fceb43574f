"""What the page says of a probed job: its speed and cost, where a step's time goes, its set-up and its ranks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.progress import StepHistory, StepTotals, all_ranks_factor
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, Step, StepLog, pace_of
from gputop.advisor.session.throughput import Throughput, throughput
from gputop.commands.report.advice import MOST_CHARACTERS
from gputop.commands.report.charts import HEADROOM, HOVER_SPOTS, LANE_PX, Axis, Chart, Metric, plot_of
from gputop.commands.report.series import Bucket, Spread
from gputop.commands.report.tables import Figure, Slice, Table, table_of
from gputop.render.job_settings import LABELS, in_words, measured_settings
from gputop.render.lines import cut
from gputop.render.steps import earlier_model_in_words
from gputop.units import small_dollars

MOST_PROBED = 10
NOTABLE_WAIT_PCT = 5  # less is not worth a chart
PAUSE_S = 2  # a longer one breaks the line
_PARTS = {
    "data_wait": "waiting for the loader's next batch",
    "forward": "the model's forward pass",
    "backward": "gradients, and their exchange among ranks",
    "optimizer": "updating the weights",
    "other": "the rest: the loss, copies, logging, waiting for the device",
}
_PEAKS = {"allocated": "allocated_peak_bytes", "reserved": "reserved_peak_bytes", "on the host": "rss_peak_bytes"}


class Probed(NamedTuple):
    title: str
    command: str | None  # where the page has several jobs
    figures: list[Figure]
    slices: list[Slice]  # one for each row of `parts`
    parts: Table
    hint: str | None
    setup: dict[str, str]
    ranks: Table


def _name(part: str) -> str:
    return part.replace("_", " ").capitalize()


def _unit(step: Step) -> str:
    return "tokens" if step.tokens else "samples" if step.samples else "steps"


def _figures(session: Session, ranks: Sequence[Rank], step: Step, found: Throughput) -> Iterator[Figure]:
    facts, unit = ranks[0].facts, _unit(step)
    rate = found.tokens_per_s or found.samples_per_s or 1 / step.step_s
    samples = f", {units.large(found.samples_per_s)} samples" if found.tokens_per_s and found.samples_per_s else ""
    here = " on this host" * (len(ranks) < (facts.world_size or 1))
    yield Figure("Throughput", units.large(rate), f"{unit} a second{samples}{here}, between pauses")
    timed = units.count(step.steps, "timed pass" if facts.workload == "infer" else "timed step")
    yield Figure("Step time", units.short_time(step.step_s), f"the mean of {timed}")
    if found.tflops:
        done = f"~{units.flops(found.tflops)}"
        each = " a process" * (len(ranks) > 1)
        if found.mfu_pct:
            peak = f"{done}{each}; the peak is {found.peak_tflops:,g} TFLOPS in {facts.precision}"
            yield Figure("MFU", f"~{units.percent(found.mfu_pct)}", peak)
        else:
            yield Figure("Arithmetic", done, f"counted operations{each}; no MFU for this device")
    if (usd := found.usd_per_million_tokens or found.usd_per_million_samples) and session.billing == "rented":
        basis = f"at {'list' if found.at_list_price else 'your'} price, with pauses"
        yield Figure(f"A million {unit}", "~" * found.at_list_price + small_dollars(usd), basis)


def _parts(step: Step | None) -> tuple[list[Slice], Table]:
    slices, rows, left = [], [], 0.0
    for part, meaning in _PARTS.items():
        if step and (pct := step.pct(part_s := getattr(step, f"{part}_s"))) is not None:
            slices.append(Slice(part, round(left, 2), round(pct, 2)))
            rows.append([_name(part), units.percent(pct), units.short_time(part_s), meaning])
            left += pct
    return slices, table_of({"Part": "text", "Share": "number", "Time": "number", "Meaning": "aside"}, rows)


def _setup(session: Session, job: Job, log: StepLog, step: Step | None) -> dict[str, str]:
    facts = log.facts
    known = measured_settings(facts)
    if facts.trainable_parameters == facts.parameters:
        known.pop("trainable_parameters", None)
    paused_s = (step.paused_s or 0) * step.steps if step else 0
    peaks = (f"{units.size(peak)} {name}" for name, count in _PEAKS.items() if (peak := log.most(count)))
    more = {
        "Peak memory": ", ".join(peaks),
        "Out of memory": (errors := log.total("out_of_memory_errors")) and units.count(errors, "time"),
        "Pauses": paused_s and f"{units.short_time(paused_s)} in all",
        "FLOPs": facts.flops_unknown_reason and f"unknown: {facts.flops_unknown_reason}",
        "Probe": facts.fault and f"switched off: {facts.fault}",
        "Model": (facts.model_number or 1) > 1 and f"number {facts.model_number}, the job's latest",
    }
    for ranks in log.earlier_models():
        more[f"Earlier model {ranks[0].facts.model_number}"] = earlier_model_in_words(session, job, ranks)
    named = {label: in_words(name, known[name]) for name, label in LABELS.items() if name in known}
    return {label: cut(str(text), MOST_CHARACTERS) for label, text in (named | more).items() if text}


def _ranks(ranks: Sequence[Rank]) -> Table:
    rows = [
        [
            rank.name,
            f"{rank.counts.steps:,}",
            units.short_time(step and step.step_s),
            *(units.percent(step and step.pct(getattr(step, f"{part}_s"))) for part in _PARTS),
        ]
        for rank in ranks
        for step in [rank.step]
        if len(ranks) > 1
    ]
    return table_of({"Process": "text"} | dict.fromkeys(("Steps", "Step time", *map(_name, _PARTS)), "number"), rows)


def probed(session: Session, job: Job, log: StepLog, command: str | None) -> Probed:
    """`command` is the job's as the page may show it, or None if the page has no other job."""
    ranks = log.overall()
    step = pace.step if (pace := pace_of(ranks)) else None
    on_host = "Times are the host's. It runs ahead of the GPU, so the GPU's work shows where the host waits for it."
    few = f"The probe saw {units.count(ranks[0].counts.steps, 'step')}: too few to time."
    return Probed(
        "Steps" if command is None else f"Steps of pid {job.root.pid}",
        command,
        list(_figures(session, ranks, step, throughput(session, job, ranks))) if step else [],
        *_parts(step),
        few if not step else on_host if log.facts.device == "cuda" else None,
        _setup(session, job, log, step),
        _ranks(ranks),
    )


def _stretches(strides: Sequence[StepTotals], field: str, factor: float, began_s: float) -> list[list[Bucket]]:
    """A stride counts for as many readings as it took milliseconds."""
    found: list[list[Bucket]] = []
    for stride in strides:
        value, weight = factor * stride.total(field) / stride.seconds, round(1000 * stride.seconds) or 1
        if not found or stride.total("paused_s") > PAUSE_S:
            found.append([])
        ends = began_s + max(stride.until_s - stride.seconds, stride.from_s), began_s + stride.until_s
        found[-1].append(Bucket(*ends, stride.seconds, {field: Spread(value, value, value * weight, weight)}))
    return found


def step_charts(progress: StepHistory, job: Job, axis: Axis, alone: bool) -> Iterator[Chart]:
    if not (strides := list(progress.strides(job))):
        return
    unit, whose = _unit(strides[-1].step), "" if alone else f" of pid {job.root.pid}"
    rate = Metric(unit, f"Throughput{whose}", "counter", units.large)
    wait = Metric("data_wait_s", f"Data wait{whose}", "warning", units.percent)
    for metric, factor in ((rate, all_ranks_factor(job, unit)), (wait, 100)):
        stretches = _stretches(strides, metric.field, factor, axis.began_s)
        peak = max(bucket.spreads[metric.field].most for stretch in stretches for bucket in stretch)
        if metric is rate or peak >= NOTABLE_WAIT_PCT:
            top = (HEADROOM * peak if metric is rate else max(peak, 100)) or 1
            scale = f"0 to {metric.words(top)} " + (f"{unit} a second" if metric is rate else "of a step")
            plot = plot_of(None, stretches, metric, top, axis, HOVER_SPOTS // 2)
            yield Chart(metric.title, metric.hue, scale, "mean", LANE_PX[1], [plot])
