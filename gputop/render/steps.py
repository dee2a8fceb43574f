"""The pane for a probed job: where the time of a training step goes, and the job's throughput and setup."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from gputop import units
from gputop.advisor.session.job import Job
from gputop.advisor.session.session import Session
from gputop.advisor.session.steps import Rank, Step, StepLog, timing_of
from gputop.advisor.session.throughput import Throughput, throughput
from gputop.render.lines import Line, section_title, width_of, wrap_beside_label
from gputop.render.meters import sparkline
from gputop.samples import ProbeFacts

LABEL_WIDTH, MAX_BAR_WIDTH = 13, 96
RANGE_WIDTH = len("  0.42 ms to 21.3 ms  ")  # beside the sparkline of step times
NOTABLE_PAUSE_SHARE = 0.01


class StepPart(NamedTuple):
    """One part of a training step, and how it is drawn. Each has its own character, for terminals without colour."""

    name: str
    field: str  # of a `Step`
    char: str
    style: str


STEP_PARTS = (
    StepPart("data wait", "data_wait_s", "╍", "warning"),
    StepPart("forward", "forward_s", "━", "util"),
    StepPart("backward", "backward_s", "═", "memory"),
    StepPart("optimizer", "optimizer_s", "┅", "power"),
    StepPart("other", "other_s", "·", "dim"),
)


def row_label(text: str) -> Line:
    """Return the label at the start of a row in the pane of a job's steps or of a server."""
    return [(f" {text}".ljust(LABEL_WIDTH), "")]


def labelled_rows(rows: Iterable[tuple[str, str]], width: int) -> list[Line]:
    """Return each (label, text) pair with the text wrapped beside the label. A pair with no text is left out."""
    return [line for label, text in rows if text for line in wrap_beside_label(row_label(label), text, width)]


def _stacked_bar(step: Step, width: int) -> Line:
    """Return a bar of `width` cells, divided among a step's data wait, forward, backward and so on by their times."""
    times_s = [getattr(step, part.field) or 0 for part in STEP_PARTS]
    edges = [round(width * so_far_s / sum(times_s)) for so_far_s in accumulate(times_s, initial=0)]
    return [(part.char * (end - start), part.style) for part, (start, end) in zip(STEP_PARTS, pairwise(edges))]


def _legend(step: Step, width: int) -> list[Line]:
    """Return the name and share of each part of a training step, such as "forward 30%".

    They are indented to stand under the step's bar if they fit on one line, and otherwise wrap from the margin.
    """
    gap = "  "
    entries: list[Line] = [
        [(part.char, part.style), (f" {part.name} ", "dim"), (units.percent(pct) + gap, "bold")]
        for part in STEP_PARTS
        if (pct := step.pct(getattr(step, part.field))) is not None
    ]
    room = width + len(gap)  # the gap after a line's last entry may hang over the edge
    indent = row_label("") if LABEL_WIDTH + sum(map(width_of, entries)) <= room else [(" ", "")]
    lines = [[*indent]]
    for entry in entries:
        if width_of(lines[-1] + entry) > room:
            lines.append([*indent])
        lines[-1] += entry
    return lines


def _throughput_text(rates: Throughput, ranks: Sequence[Rank]) -> str:
    """Write the samples and tokens a second, and how many ranks they cover if that is not all."""
    per_s = {"samples": rates.samples_per_s, "tokens": rates.tokens_per_s}
    text = ", ".join(f"{units.large(rate)} {unit}/s" for unit, rate in per_s.items() if rate)
    world_size = ranks[0].facts.world_size or 1
    return f"{text}, from {len(ranks)} of {world_size} ranks" if text and len(ranks) < world_size else text


def _flops_text(rates: Throughput, facts: ProbeFacts) -> str:
    """Write the job's FLOPS and its model FLOPs utilization (MFU), or why they are unknown."""
    if not rates.tflops:
        return f"FLOPs unknown: {facts.flops_unknown_reason}" if facts.flops_unknown_reason else ""
    flops = f"~{units.flops(rates.tflops)}"
    if (facts.world_size or 1) > 1:
        flops += " per process"
    if rates.mfu_pct is None:
        return flops
    return f"~{units.percent(rates.mfu_pct)} MFU: {flops}, of a peak of {rates.peak_tflops:,g} in {facts.precision}"


def _cost_text(rates: Throughput) -> str:
    """Write the cost of a million tokens, or else of a million samples, or nothing if no price is known."""
    usd = rates.usd_per_million_tokens or rates.usd_per_million_samples
    if not usd:
        return ""
    unit = "tokens" if rates.usd_per_million_tokens else "samples"
    if usd >= 0.1:
        amount = units.dollars(usd)
    else:
        zeros_after_point = len(str(int(0.1 / usd)))
        amount = f"${usd:.{zeros_after_point + 2}f}"  # two significant digits
    return f"{amount} a million {unit} ~list" if rates.at_list_price else f"{amount} a million {unit}"


def _batch_text(facts: ProbeFacts) -> str:
    """Write the batch's shape or size, and how many batches are accumulated into one optimizer step."""
    shape = " × ".join(map(str, facts.batch_shape)) or facts.batch_size
    if not shape:
        return ""
    if (facts.accumulation_steps or 1) > 1:
        return f"batch {shape}, {facts.accumulation_steps} batches a step"
    return f"batch {shape}"


def _setup_text(facts: ProbeFacts) -> str:
    """List the job's settings that bear on its speed, such as "batch 32 × 512, bf16 by autocast, 4 loader workers"."""
    settings = [_batch_text(facts)]
    if facts.precision:
        settings.append(f"{facts.precision} by autocast" if facts.autocast else facts.precision)
    if facts.workers is not None:
        settings.append(units.count(facts.workers, "loader worker"))
    if facts.world_size and facts.world_size > 1:
        settings.append(units.count(facts.world_size, "rank"))
    if facts.compiled:
        settings.append("compiled")
    if facts.device == "cuda":
        if facts.cudnn_benchmark:
            settings.append("cudnn.benchmark")
    elif facts.device:
        settings.append(f"on the {facts.device.upper()}")
    return ", ".join(filter(None, settings))


def _model_text(facts: ProbeFacts) -> str:
    """Write the model's number of parameters, and the memory of its weights, gradients and optimizer."""
    if not facts.parameters:
        return ""
    text = f"{units.large(facts.parameters)} parameters"
    if facts.trainable_parameters and facts.trainable_parameters < facts.parameters:
        text += f", {units.large(facts.trainable_parameters)} trained"
    sizes = {"weights": facts.parameter_bytes, "gradients": facts.gradient_bytes, "optimizer": facts.optimizer_bytes}
    memory = ", ".join(f"{name} {units.size(size)}" for name, size in sizes.items() if size)
    return f"{text}; {memory}" if memory else text


def memory_peaks_text(log: StepLog) -> str:
    """Write the most memory that any rank has used, such as "9.0 GiB allocated, 9.5 GiB reserved"."""
    fields = {"allocated": "allocated_peak_bytes", "reserved": "reserved_peak_bytes", "on the host": "rss_peak_bytes"}
    return ", ".join(f"{units.size(peak)} {name}" for name, field in fields.items() if (peak := log.most(field)))


def _memory_text(log: StepLog) -> str:
    """Write the job's peaks of memory, and how often an allocation had to be retried or failed."""
    peaks = memory_peaks_text(log)
    if peaks and log.facts.earlier_models:
        peaks += " (over all its models)"
    fields = {"retried allocation": "allocator_retries", "out-of-memory error": "out_of_memory_errors"}
    failures = [units.count(total, noun) for noun, field in fields.items() if (total := log.total(field))]
    return ", ".join(filter(None, (peaks, *failures)))


def _pauses_text(step: Step) -> str:
    """Write the share of the time that passes between steps, or nothing if it is negligible."""
    paused_s = step.paused_s or 0
    share = paused_s / (step.step_s + paused_s)
    return f"{units.percent(100 * share)} of the time, outside the steps" if share >= NOTABLE_PAUSE_SHARE else ""


def _timing_lines(log: StepLog, ranks: Sequence[Rank], step: Step, width: int, detailed: bool) -> list[Line]:
    """Return the bar of a step's parts with its legend. `detailed` adds a bar for each rank, and recent step times."""
    bar_width = min(max(width - LABEL_WIDTH, 1), MAX_BAR_WIDTH)
    # On a GPU the host runs ahead, so the parts of a step are the host's time in them and not the GPU's.
    label = "Host time" if log.facts.device == "cuda" else "Step"
    lines = [row_label(label) + _stacked_bar(step, bar_width), *_legend(step, width)]
    if not detailed:
        return lines
    if len(ranks) > 1:
        lines += [row_label(f" {rank.name}") + _stacked_bar(rank.step, bar_width) for rank in ranks if rank.step]
    times_s = log.step_times_s(max(bar_width - RANGE_WIDTH, 0))
    if len(times_s) > 1:
        time_range = f"  {units.short_time(min(times_s))} to {units.short_time(max(times_s))}"
        lines.append([*row_label("Step time"), (sparkline(times_s, max(times_s)), "counter"), (time_range, "dim")])
    return lines


def earlier_model_in_words(session: Session, job: Job, ranks: Sequence[Rank]) -> str:
    """Describe a model that the job ran before its current one: its steps, throughput, setup and size."""
    facts, timing, rates = ranks[0].facts, timing_of(ranks), throughput(session, job, ranks)
    steps = _step_count_text(ranks[0])
    if timing:
        steps += f" of {units.short_time(timing.step.step_s)}"
    parts = steps, _throughput_text(rates, ranks), _flops_text(rates, facts), _setup_text(facts), _model_text(facts)
    return "; ".join(filter(None, parts))


def _step_count_text(rank: Rank) -> str:
    """Write how many steps a rank has done. Those of inference are called passes."""
    return units.count(rank.counts.steps, "pass" if rank.facts.workload == "infer" else "step")


def _earlier_models_lines(session: Session, job: Job, log: StepLog, width: int) -> list[Line]:
    """Return a titled list of the models that the job ran before its latest, if there were any."""
    models = log.earlier_models()
    if not models:
        return []
    total = (log.facts.model_number or 1) - 1
    title = section_title("Earlier models", width, f"the last {len(models)} of {total}" if len(models) < total else "")
    rows = [(f"Model {ranks[0].facts.model_number}", earlier_model_in_words(session, job, ranks)) for ranks in models]
    return [title, *labelled_rows(rows, width)]


def _title(rank: Rank, step: Step | None, width: int) -> Line:
    """Return the pane's title, with the time of one step and the number done."""
    done = _step_count_text(rank)
    if (rank.facts.model_number or 1) > 1:
        done += f" of model {rank.facts.model_number}"
    step_time = f"{units.short_time(step.step_s)} each" if step else ""
    return section_title("Steps", width, f"{done}, from the probe", value=step_time)


def steps_pane(session: Session, job: Job, width: int, live: bool = True, brief: bool = False) -> list[Line]:
    """Return the pane on a job's training steps, or no lines if gputop's probe is not timing them inside the job.

    `live` shows the last minute, with each rank, rather than the whole run and any models that the job ran before.
    `brief` leaves out the ranks, the step times, the model's size and the peak memory.
    """
    log = job.steps
    if log is None:
        return []
    ranks = log.recent() if live else log.overall()
    facts, timing, rates = ranks[0].facts, timing_of(ranks), throughput(session, job, ranks)
    step = timing.step if timing else None
    lines = [_title(ranks[0], step, width)]
    if step:
        lines += _timing_lines(log, ranks, step, width, detailed=live and not brief)
    rows = [
        ("Throughput", _throughput_text(rates, ranks) if step else "too few steps to time"),
        ("Compute", _flops_text(rates, facts)),
        ("Cost", _cost_text(rates)),
        ("Pauses", _pauses_text(step) if step else ""),
        ("Set-up", _setup_text(facts)),
    ]
    if not brief:
        rows += [("Model", _model_text(facts)), ("Peak memory", _memory_text(log))]
    if facts.fault:  # an error made the probe stop
        rows.append(("Probe", f"switched off: {facts.fault}"))
    lines += labelled_rows(rows, width)
    return lines if live else lines + _earlier_models_lines(session, job, log, width)
