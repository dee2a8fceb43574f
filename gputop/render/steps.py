"""What the probe sees in a job: where a step's time goes, its throughput and its set-up."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, Step, StepLog, pace_of
from gputop.advisor.session.throughput import Throughput, throughput
from gputop.render.lines import Line, labelled, rule, width_of
from gputop.render.meters import sparkline
from gputop.samples import ProbeFacts

LABEL_WIDTH, MAX_BAR = 13, 96
# Each part has a stroke of its own, for terminals without colour.
PARTS = (
    ("data wait", "data_wait_s", "╍", "warning"),
    ("forward", "forward_s", "━", "util"),
    ("backward", "backward_s", "═", "memory"),
    ("optimizer", "optimizer_s", "┅", "power"),
    ("other", "other_s", "·", "dim"),
)
NOTABLE_PAUSE_SHARE = 0.01


def _label(text: str) -> Line:
    return [(f" {text}".ljust(LABEL_WIDTH), "")]


def _bar(step: Step, width: int) -> Line:
    parts = [getattr(step, field) or 0 for _, field, _, _ in PARTS]
    edges = [round(width * done_s / sum(parts)) for done_s in accumulate(parts, initial=0)]
    return [(char * (end - start), role) for (_, _, char, role), (start, end) in zip(PARTS, pairwise(edges))]


def _legend(step: Step, width: int) -> list[Line]:
    """Under the bar if it fits there, and else from the margin."""
    entries: list[Line] = [
        [(char, role), (f" {name} ", "dim"), (f"{units.percent(pct)}  ", "bold")]
        for name, field, char, role in PARTS
        if (pct := step.pct(getattr(step, field))) is not None
    ]
    indent = _label("") if LABEL_WIDTH + sum(map(width_of, entries)) <= width + 2 else [(" ", "")]
    lines = [[*indent]]
    for entry in entries:
        if width_of(lines[-1] + entry) > width + 2:
            lines.append([*indent])
        lines[-1] += entry
    return lines


def _rates(found: Throughput, ranks: Sequence[Rank]) -> str:
    rates = {"samples": found.samples_per_s, "tokens": found.tokens_per_s}
    words = ", ".join(f"{units.large(rate)} {unit}/s" for unit, rate in rates.items() if rate)
    world_size = ranks[0].facts.world_size or 1
    return f"{words}, from {len(ranks)} of {world_size} ranks" if words and len(ranks) < world_size else words


def _arithmetic(found: Throughput, facts: ProbeFacts) -> str:
    if not found.tflops:
        return f"FLOPs unknown: {facts.flops_unknown_reason}" if facts.flops_unknown_reason else ""
    rate = f"~{units.flops(found.tflops)}" + " a process" * ((facts.world_size or 1) > 1)
    if found.mfu_pct is None:
        return rate
    return f"~{units.percent(found.mfu_pct)} MFU: {rate}, of {found.peak_tflops:,g} in {facts.precision}"


def _cost(found: Throughput) -> str:
    costs = {"tokens": found.usd_per_million_tokens, "samples": found.usd_per_million_samples}
    unit, usd = next(((unit, usd) for unit, usd in costs.items() if usd), ("", None))
    amount = units.dollars(usd) if not usd or usd >= 0.1 else f"${usd:.{2 + len(str(int(0.1 / usd)))}f}"
    return f"{amount} a million {unit}" + " ~list" * found.at_list_price if usd else ""


def _setup(facts: ProbeFacts) -> str:
    shape = " × ".join(map(str, facts.batch_shape or filter(None, [facts.batch_size])))
    accumulates, ranks = (facts.accumulation_steps or 1) > 1, facts.world_size or 1
    words = (
        shape and f"batch {shape}" + f", {facts.accumulation_steps} to a step" * accumulates,
        facts.precision and facts.precision + " by autocast" * bool(facts.autocast),
        facts.workers is not None and units.count(facts.workers, "loader worker"),
        ranks > 1 and units.count(ranks, "rank"),
        facts.compiled and "compiled",
        facts.device == "cuda" and facts.cudnn_benchmark and "cudnn.benchmark",
        facts.device and facts.device != "cuda" and f"on the {facts.device.upper()}",
    )
    return ", ".join(word for word in words if isinstance(word, str) and word)


def _model(facts: ProbeFacts) -> str:
    if not facts.parameters:
        return ""
    trained = facts.trainable_parameters
    part = f", {units.large(trained)} trained" if trained and trained < facts.parameters else ""
    sizes = {"weights": facts.parameter_bytes, "gradients": facts.gradient_bytes, "optimizer": facts.optimizer_bytes}
    held = ", ".join(f"{name} {units.size(size)}" for name, size in sizes.items() if size)
    return f"{units.large(facts.parameters)} parameters{part}" + f"; {held}" * bool(held)


def _memory(log: StepLog) -> str:
    peaks = {"allocated": "allocated_peak_bytes", "reserved": "reserved_peak_bytes", "on the host": "rss_peak_bytes"}
    words = [f"{units.size(peak)} {name}" for name, count in peaks.items() if (peak := log.most(count))]
    if words and log.facts.earlier_models:
        words[-1] += " (with any of its models)"
    trouble = {"failed first try": "allocator_retries", "out-of-memory error": "out_of_memory_errors"}
    return ", ".join(words + [units.count(n, noun) for noun, count in trouble.items() if (n := log.total(count))])


def _timing(log: StepLog, ranks: Sequence[Rank], step: Step, width: int, live: bool) -> list[Line]:
    bar_width = min(max(width - LABEL_WIDTH, 1), MAX_BAR)
    # On a GPU the host runs ahead, so the parts of a step are the host's time in them and not the GPU's.
    label = "Host time" if log.facts.device == "cuda" else "Step"
    lines = [[*_label(label), *_bar(step, bar_width)], *_legend(step, width)]
    if len(ranks) > 1 and live:
        lines += [[*_label(f" {rank.name}"), *_bar(rank.step, bar_width)] for rank in ranks if rank.step]
    if live and len(times := log.step_times_s(max(bar_width - 22, 0))) > 1:
        span = f"  {units.short_time(min(times))} to {units.short_time(max(times))}"
        lines.append([*_label("Step time"), (sparkline(times, max(times)), "counter"), (span, "dim")])
    return lines


def earlier_model_in_words(session: Session, job: Job, ranks: Sequence[Rank]) -> str:
    """Describe a model that the job had before its latest: its steps, throughput, set-up and size."""
    facts, pace, found = ranks[0].facts, pace_of(ranks), throughput(session, job, ranks)
    steps = _steps_done(ranks[0]) + (f" of {units.short_time(pace.step.step_s)}" if pace else "")
    return "; ".join(
        filter(None, (steps, _rates(found, ranks), _arithmetic(found, facts), _setup(facts), _model(facts)))
    )


def _steps_done(rank: Rank) -> str:
    return units.count(rank.counts.steps, "pass" if rank.facts.workload == "infer" else "step")


def _earlier_models(session: Session, job: Job, log: StepLog, width: int) -> list[Line]:
    models = log.earlier_models()
    if not models:
        return []
    in_all = (log.facts.model_number or 1) - 1
    lines = [rule("Earlier models", width, f"the last {len(models)} of {in_all}" if len(models) < in_all else "")]
    for ranks in models:
        label = _label(f"Model {ranks[0].facts.model_number}")
        lines += labelled(label, earlier_model_in_words(session, job, ranks), width)
    return lines


def steps_pane(session: Session, job: Job, width: int, live: bool = True, brief: bool = False) -> list[Line]:
    """`live` shows the last minute, with each rank, rather than the whole run with its earlier models.

    `brief` keeps to the main lines.
    """
    if (log := job.steps) is None:
        return []
    ranks = log.recent() if live else log.overall()
    facts, pace, found = ranks[0].facts, pace_of(ranks), throughput(session, job, ranks)
    done = _steps_done(ranks[0]) + (f" of model {facts.model_number}" if (facts.model_number or 1) > 1 else "")
    each = f"{units.short_time(pace.step.step_s)} each" if pace else ""
    lines = [rule("Steps", width, f"{done}, from the probe", value=each)]
    lines += _timing(log, ranks, pace.step, width, live and not brief) if pace else []
    paused = (pace.step.paused_s or 0) / (pace.step.step_s + (pace.step.paused_s or 0)) if pace else 0
    rows = {
        "Throughput": _rates(found, ranks) if pace else "too few steps to time",
        "Arithmetic": _arithmetic(found, facts),
        "Cost": _cost(found),
        "Pauses": f"{units.percent(100 * paused)} of the time, outside the steps" * (paused >= NOTABLE_PAUSE_SHARE),
        "Set-up": _setup(facts),
        "Model": "" if brief else _model(facts),
        "Peak memory": "" if brief else _memory(log),
        "Probe": f"switched off: {facts.fault}" if facts.fault else "",
    }
    lines += [line for name, text in rows.items() if text for line in labelled(_label(name), text, width)]
    return lines if live else lines + _earlier_models(session, job, log, width)
