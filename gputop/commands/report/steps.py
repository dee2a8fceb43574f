"""What the page says of a probed job: its speed and cost, where a step's time goes, its setup and its ranks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.step_history import StepHistory, StepTotals, all_ranks_factor
from gputop.advisor.session.steps import Rank, Step, StepLog, timing_of
from gputop.advisor.session.throughput import Throughput, throughput
from gputop.commands.report.advice import MAX_TEXT_CHARS
from gputop.commands.report.charts import HEADROOM, Chart, ChartMetric, peak_of, single_plot_chart
from gputop.commands.report.series import Bucket, Stats
from gputop.commands.report.tables import BarSegment, ColumnKind, Figure, Table, bar_segments, table_of
from gputop.commands.report.time_axis import TimeAxis
from gputop.render.job_settings import LABELS, in_words, measured_settings
from gputop.render.lines import truncate
from gputop.render.steps import earlier_model_in_words, memory_peaks_text

NOTABLE_WAIT_PCT = 5  # less is not worth a chart
LINE_BREAK_PAUSE_S = 2  # a longer pause breaks the line of a chart
_PART_MEANINGS = {
    "data_wait": "waiting for the loader's next batch",
    "forward": "the model's forward pass",
    "backward": "gradients, and their exchange among ranks",
    "optimizer": "updating the weights",
    "other": "the rest: the loss, copies, logging, waiting for the device",
}
_HOST_TIME_HINT = "Times are the host's. It runs ahead of the GPU, so the GPU's work shows where the host waits for it."


class Workload(NamedTuple):
    """The part of the page on one inference server, or on one job whose steps were timed."""

    title: str
    figures: list[Figure]
    throughput: str | None  # for the overview of several runs, such as "77.3k tokens/s"
    hint: str | None
    setup: dict[str, str]
    command: str | None = None  # given where the page has several jobs
    parts: Table = Table()  # of a step
    segments: Sequence[BarSegment] = ()  # one for each row of `parts`
    ranks: Table = Table()
    lines: Table = Table()  # of its code, from its stacks


def cost_figure(name: str, usd: float, at_list_price: bool, basis: str) -> Figure:
    """Return the figure for the cost of some work. At list price it is marked as an estimate."""
    amount = units.small_dollars(usd)
    return Figure(name, f"~{amount}" if at_list_price else amount, basis)


def _part_name(part: str) -> str:
    return part.replace("_", " ").capitalize()


def _part_s(step: Step, part: str) -> float | None:
    """Return the time that a step spends in one of its parts, such as "forward"."""
    seconds: float | None = getattr(step, f"{part}_s")
    return seconds


def _work_unit(step: Step) -> str:
    """Return the finest unit in which a job's work is known: "tokens", "samples" or "steps"."""
    if step.tokens:
        return "tokens"
    return "samples" if step.samples else "steps"


def _throughput_figure(ranks: Sequence[Rank], step: Step, rates: Throughput) -> Figure:
    """Return the job's work a second, in the finest unit that is known."""
    basis = f"{_work_unit(step)} a second"
    if rates.tokens_per_s and rates.samples_per_s:
        basis += f", {units.large(rates.samples_per_s)} samples"
    if len(ranks) < (ranks[0].facts.world_size or 1):
        basis += " on this host"
    per_s = rates.tokens_per_s or rates.samples_per_s or 1 / step.step_s
    return Figure("Throughput", units.large(per_s), f"{basis}, between pauses")


def _compute_figure(ranks: Sequence[Rank], tflops: float, rates: Throughput) -> Figure:
    """Return the job's model FLOPs utilization (MFU), or only its FLOPS if the device's peak is unknown."""
    flops = f"~{units.flops(tflops)}"
    per_process = " per process" if len(ranks) > 1 else ""
    if not rates.mfu_pct:
        return Figure("Compute", flops, f"counted operations{per_process}; no MFU for this device")
    basis = f"{flops}{per_process}; the peak is {rates.peak_tflops:,g} TFLOPS in {ranks[0].facts.precision}"
    return Figure("MFU", f"~{units.percent(rates.mfu_pct)}", basis)


def _other_figures(session: Session, ranks: Sequence[Rank], step: Step, rates: Throughput) -> Iterator[Figure]:
    """Yield the figures that follow the throughput: the step time and, where they are known, compute and cost."""
    timed = units.count(step.steps, "timed pass" if ranks[0].facts.workload == "infer" else "timed step")
    yield Figure("Step time", units.short_time(step.step_s), f"the mean of {timed}")
    if rates.tflops:
        yield _compute_figure(ranks, rates.tflops, rates)
    usd = rates.usd_per_million_tokens or rates.usd_per_million_samples
    if usd and session.billing == "rented":
        basis = f"at {'list' if rates.at_list_price else 'your'} price, with pauses"
        yield cost_figure(f"A million {_work_unit(step)}", usd, rates.at_list_price, basis)


def _parts_table_and_bar(step: Step) -> tuple[Table, list[BarSegment]]:
    """Return where a step's time goes: a row and a segment of the bar for each part that was timed."""
    shares = {part: pct for part in _PART_MEANINGS if (pct := step.pct(_part_s(step, part))) is not None}
    rows = [
        [_part_name(part), units.percent(pct), units.short_time(_part_s(step, part)), _PART_MEANINGS[part]]
        for part, pct in shares.items()
    ]
    table = table_of({"Part": "text", "Share": "number", "Time": "number", "Meaning": "aside"}, rows)
    return table, bar_segments(shares.items())


def _settings(log: StepLog) -> dict[str, str]:
    """Return the job's measured settings as texts by label."""
    settings = measured_settings(log.facts)
    if log.facts.trainable_parameters == log.facts.parameters:
        settings.pop("trainable_parameters", None)
    return {label: in_words(name, settings[name]) for name, label in LABELS.items() if name in settings}


def _setup(session: Session, job: Job, log: StepLog, step: Step | None) -> dict[str, str]:
    """Return the job's settings, peak memory, problems, and any models that it ran before its latest, by label.

    They come from gputop's probe inside the job.
    """
    facts = log.facts
    texts = _settings(log) | {"Peak memory": memory_peaks_text(log)}
    if errors := log.total("out_of_memory_errors"):
        texts["Out of memory"] = units.count(errors, "time")
    if step and step.paused_s:
        texts["Pauses"] = f"{units.short_time(step.paused_s * step.steps)} in all"
    if facts.flops_unknown_reason:
        texts["FLOPs"] = f"unknown: {facts.flops_unknown_reason}"
    if facts.fault:
        texts["Probe"] = f"switched off: {facts.fault}"
    if (facts.model_number or 1) > 1:
        texts["Model"] = f"number {facts.model_number}, the job's latest"
    for ranks in log.earlier_models():
        texts[f"Earlier model {ranks[0].facts.model_number}"] = earlier_model_in_words(session, job, ranks)
    return {label: truncate(text, MAX_TEXT_CHARS) for label, text in texts.items() if text}


def _rank_row(rank: Rank) -> list[str]:
    """Return a rank's name, its number of steps, its step time, and each part's share of that."""
    step = rank.step
    shares = [units.percent(step.pct(_part_s(step, part)) if step else None) for part in _PART_MEANINGS]
    return [rank.name, f"{rank.counts.steps:,}", units.short_time(step.step_s if step else None), *shares]


def _ranks_table(ranks: Sequence[Rank]) -> Table:
    """Return a table that compares the ranks. It is empty for a job with only one."""
    if len(ranks) == 1:
        return Table()
    columns: dict[str, ColumnKind] = {"Process": "text", "Steps": "number", "Step time": "number"}
    columns |= {_part_name(part): "number" for part in _PART_MEANINGS}
    return table_of(columns, [_rank_row(rank) for rank in ranks])


def probed_workload(session: Session, job: Job, log: StepLog, command: str | None) -> Workload:
    """Describe a job whose steps gputop's probe reported from inside it: its speed, step breakdown, set-up and ranks.

    `command` is the command line to show, or None if the page has no other job to tell it from.
    """
    ranks = log.overall()
    timing = timing_of(ranks)
    untimed = Workload(
        title="Steps" if command is None else f"Steps of pid {job.root.pid}",
        figures=[],
        throughput=None,
        hint=f"The probe saw {units.count(ranks[0].counts.steps, 'step')}: too few to time.",
        setup=_setup(session, job, log, timing.step if timing else None),
        command=command,
        ranks=_ranks_table(ranks),
    )
    if timing is None:
        return untimed
    step, rates = timing.step, throughput(session, job, ranks)
    speed = _throughput_figure(ranks, step, rates)
    parts, segments = _parts_table_and_bar(step)
    return untimed._replace(
        figures=[speed, *_other_figures(session, ranks, step, rates)],
        throughput=f"{speed.value} {_work_unit(step)}/s",
        hint=_HOST_TIME_HINT if log.facts.device == "cuda" else None,
        parts=parts,
        segments=segments,
    )


def _rate_stretches(periods: Sequence[StepTotals], field: str, factor: float, began_s: float) -> list[list[Bucket]]:
    """Return chart data for a rate over time: a bucket for each period of steps, in one list for each unbroken line.

    A bucket's value is `factor` times the period's total of `field` per second. A long pause breaks the line.
    """
    stretches: list[list[Bucket]] = []
    for period in periods:
        if not stretches or period.total("paused_s") > LINE_BREAK_PAUSE_S:
            stretches.append([])
        value = factor * period.total(field) / period.seconds
        weight = round(1000 * period.seconds) or 1  # in milliseconds, so that means are weighted by time
        first_s = began_s + max(period.until_s - period.seconds, period.from_s)
        stats = Stats(value, value, value * weight, weight)
        stretches[-1].append(Bucket(first_s, began_s + period.until_s, period.seconds, {field: stats}))
    return stretches


def step_charts(history: StepHistory, job: Job, axis: TimeAxis, is_only_job: bool) -> Iterator[Chart]:
    """Yield a chart of the job's throughput, and one of its wait for data if that was ever notable."""
    periods = list(history.step_totals(job))
    if not periods:
        return
    of_job = "" if is_only_job else f" of pid {job.root.pid}"

    unit = _work_unit(periods[-1].step)
    rate = ChartMetric(unit, f"Throughput{of_job}", "counter", units.large)
    stretches = _rate_stretches(periods, rate.field, all_ranks_factor(job, unit), axis.began_s)
    top = HEADROOM * peak_of(stretches, rate.field) or 1
    yield single_plot_chart(stretches, rate, top, f"0 to {units.large(top)} {unit} a second", axis)

    wait = ChartMetric("data_wait_s", f"Data wait{of_job}", "warning", units.percent)
    stretches = _rate_stretches(periods, wait.field, factor=100, began_s=axis.began_s)  # as a percentage
    peak_pct = peak_of(stretches, wait.field)
    if peak_pct >= NOTABLE_WAIT_PCT:
        top = max(peak_pct, 100)
        yield single_plot_chart(stretches, wait, top, f"0 to {units.percent(top)} of a step", axis)
