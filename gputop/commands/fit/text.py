"""What gputop fit found, as text: the verdict, the stacked bar, the cards, and what would make it fit."""

from typing import NamedTuple

from gputop import units
from gputop.commands.fit.answer import Answer, OnCard, Unestimated, verdict_on
from gputop.commands.fit.json_result import Subject
from gputop.commands.fit.predictors import MAX_BATCH
from gputop.estimate.memory.job import flags_for, settings_in_words
from gputop.estimate.memory.margin import capacity_bytes, peak_range
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import quantization
from gputop.estimate.models.shape import Shape
from gputop.privacy.redact import printable
from gputop.render.lines import Line, labelled, rule, stack
from gputop.render.terminal import PROSE_WIDTH, fact_lines, table, verdict_in_view

CARDS_SHOWN = 5
FREED_SHARE = 0.01  # of the peak: fewer activations than this call for a word on where they went
SHRUNK_SHARE = 0.95  # of the cache at the peak: where a window keeps less than this, both figures are shown
_MODES = {"train": "full training", "lora": "LoRA", "qlora": "QLoRA", "infer": "inference"}
_SYMBOLS = {"yes": ("● ", "good"), "unknown": ("? ", "warning"), "tight": ("▲ ", "warning"), "no": ("✖ ", "critical")}
_VERDICTS = {"yes": "has room", "tight": "is tight", "no": "is too small"}


class Part(NamedTuple):
    title: str
    glyph: str  # where there is no colour to tell the parts apart
    style: str
    size_bytes: float
    about: str


def _weights_in_words(shape: Shape | None, recipe: Recipe) -> str:
    if packed := quantization(shape, recipe):
        words = packed.precision + (", with adapters in fp32" if recipe.mode != "infer" else "")
        if packed.is_bitsandbytes and packed.linear_bytes is None:
            return f"{words}; bitsandbytes does not quantize this model's layers"
        if packed.is_bitsandbytes and packed.expert_bytes is None and shape and shape.experts > 1:
            return f"{words}; bitsandbytes leaves the experts in 16 bits"
        return words
    if recipe.mixed and recipe.data > 1 and recipe.sharding in ("zero1", "zero2"):
        return recipe.precision + "; the fp32 originals are with the optimizer state" * (recipe.mode == "train")
    if recipe.mixed:
        return f"fp32, cast to {recipe.precision} for each pass"
    return recipe.precision


def _cache_in_words(subject: Subject, answer: Answer) -> str:
    recipe, kept_bytes = answer.recipe, subject.kept_cache_bytes
    length = (subject.shape and subject.shape.encoder_tokens) or recipe.seq_len
    words = f"for {units.count(recipe.batch * (length + recipe.new_tokens), 'token')}"
    if kept_bytes < SHRUNK_SHARE * answer.memory.kv_cache_bytes:
        return f"{words}, with the prompt read in one pass; the sliding window then keeps ~{units.size(kept_bytes)}"
    return words


def _parts(subject: Subject, answer: Answer) -> list[Part]:
    memory, recipe = answer.memory, answer.recipe
    trainable = subject.trainable_parameters or 0
    trained = f"of {units.amount(trainable)} parameters" + ", with the buckets that exchange them" * (recipe.data > 1)
    early = memory.gradients_bytes < trainable / recipe.gpus and not recipe.optimizer_in_backward
    cache = Part("KV cache", "•", "power", memory.kv_cache_bytes, _cache_in_words(subject, answer))
    overhead = "context" + ", NCCL" * (recipe.gpus > 1) + " and the allocator's slack"
    margin = answer.needed_bytes - memory.peak_bytes - answer.overhead_bytes
    late = memory.gradients_bytes and memory.activations_bytes < FREED_SHARE * memory.peak_bytes
    activations = "freed before the peak, which comes late in a step" if late else "with temporary tensors"
    training = [
        Part(
            "Gradients",
            "═",
            "memory-past",
            memory.gradients_bytes,
            "most are made after the peak" if early else trained,
        ),
        Part("Optimizer state", "◆", "power", memory.optimizer_bytes, _optimizer_in_words(answer)),
    ]
    return [
        Part("Weights", "▇", "memory", memory.weights_bytes, _weights_in_words(subject.shape, recipe)),
        *training * (recipe.mode != "infer"),
        Part("Activations", "┅", "util", memory.activations_bytes, activations),
        *[cache] * bool(memory.kv_cache_bytes),
        Part("CUDA overhead", "~", "dim", answer.overhead_bytes, overhead),
        Part("Margin", "─", "faint", margin, f"for the error of the {answer.method}"),
    ]


def _optimizer_in_words(answer: Answer) -> str:
    memory, recipe = answer.memory, answer.recipe
    stepping = memory.optimizer_bytes > 2.5 * memory.gradients_bytes > memory.activations_bytes and recipe.gpus == 1
    copies = stepping and recipe.optimizer in ("adam", "adamw") and not recipe.optimizer_in_backward
    return recipe.optimizer + ", and the copy that its step makes" * copies


def _bar(parts: list[Part], card: OnCard, width: int, solid: bool) -> list[Line]:
    """As long as the card's memory or the job's, whichever is larger. A mark shows where the card ends."""
    capacity, total = capacity_bytes(card.card), sum(part.size_bytes for part in parts)
    per_cell, bar, drawn, so_far = max(capacity, total) / width, Line(), 0, 0.0
    for part in parts:
        so_far += part.size_bytes
        length = round(so_far / per_cell) - drawn
        bar.append((("▇" if solid else part.glyph) * length, part.style))
        drawn += length
    edge = max(round(capacity / per_cell), 1)
    label = f"{card.card.label}, ~{units.size(capacity)} usable" + f", {card.price}" * bool(card.price)
    mark = f"{label} ↑".rjust(edge) if edge > width // 2 else " " * (edge - 1) + f"↑ {label}"
    return [[*bar, ("·" * (width - drawn), "faint")], [(mark, "dim")]]


def _legend(parts: list[Part], width: int, solid: bool) -> list[Line]:
    def label(part: Part) -> Line:
        amount = "~" + units.size(part.size_bytes) if part.size_bytes else "0"
        return [("▇" if solid else part.glyph, part.style), (f" {part.title:<16}{amount:>10}  ", "")]

    return [line for part in parts for line in labelled(label(part), part.about, width, "dim")]


def _batch(each: OnCard) -> str:
    if each.largest_batch is None:
        return units.UNKNOWN
    return "none" if not each.largest_batch else f"~{each.largest_batch:,}" + "+" * (each.largest_batch == MAX_BATCH)


def _where(first: OnCard, gpus: int) -> str:
    return f"{gpus} × {first.card.label}" if gpus > 1 else f"the {first.card.label}"


def _verdict(answer: Answer, width: int) -> list[Line]:
    first, gpus, several = answer.cards[0], answer.recipe.gpus, len(answer.cards) > 1
    where, needs = _where(first, gpus), f"~{units.size(answer.needed_bytes)}"
    if answer.job.heavier and first.verdict == "yes":
        needs = f"up to ~{units.size(answer.heaviest_needed_bytes)}"
    needs += " each" * (gpus > 1)
    of = f"{needs} of ~{units.size(capacity_bytes(first.card))}"
    batch = f"batch {_batch(first)}"
    if first.verdict == "yes" and several and first.suits:
        some = f"{sum(each.suits for each in answer.cards)} of {len(answer.cards)} GPU types"
        text = f"Needs {needs}: fits {some}" + f"; cheapest, {where}" * bool(first.price)
    elif first.verdict == "yes":
        text = f"Fits {where}: needs {of}, with room up to {batch}"
    elif first.verdict == "unknown":
        text = f"Unknown on {where}. {printable(first.reason or '')}"
    elif first.verdict == "tight":
        text = f"Tight on {where}: it may just fit, but needs {of} to be safe"
    else:
        text = f"Fits none of {len(answer.cards)} GPU types" if several else f"Does not fit {where}"
        text += f": needs {needs if several else of}" + f"; {batch} fits" * bool(first.largest_batch and not several)
    return labelled([_SYMBOLS[first.verdict]], text, width, "bold")


def _both_ways(answer: Answer, width: int) -> list[Line]:
    """Show what the job needs with each value of the settings that the user left open."""
    job, card = answer.job, answer.cards[0].card
    if not job.heavier:
        return []
    lines = [rule("You did not say which of these", width, "with what it needs")]
    ways = (
        (job.recipe, answer.memory, answer.needed_bytes),
        (job.heavier, answer.heaviest_memory, answer.heaviest_needed_bytes),
    )
    for recipe, memory, needed_bytes in ways:
        verdict = _VERDICTS[verdict_on(card, memory, answer.method, recipe.gpus)]
        about = settings_in_words(recipe, job.open_settings) + (", as drawn above" if recipe == job.recipe else "")
        lines.append([(flags_for(recipe, job.open_settings), "code")])
        needs = "~" + units.size(needed_bytes)
        lines += labelled([(f"{needs:>11}  ", "")], f"{about}: the {card.label} {verdict}", width, "dim")
    return lines


def _model_in_words(subject: Subject) -> str:
    shape = subject.shape
    count = units.amount(subject.parameters) if subject.parameters else "an unknown number of"
    words = f"{printable(subject.name)}, {count} parameters"
    return words + (f", {units.amount(shape.active_parameters)} active" if shape and shape.experts > 1 else "")


def _job_in_words(subject: Subject, recipe: Recipe) -> str:
    tokens = "patches" if subject.shape and subject.shape.patch else "tokens"
    frames = subject.shape and subject.shape.encoder_tokens
    parts = (
        _MODES[recipe.mode],
        recipe.mode.endswith("lora") and f"rank {recipe.lora_rank} on {'+'.join(recipe.lora_targets)}",
        f"batch {recipe.batch:,}" + f" × {recipe.seq_len:,} {tokens}" * subject.reads_tokens,
        frames and f"{frames:,} frames for the encoder",
        recipe.images and f"{units.count(recipe.images, 'image')} a sample",
        recipe.new_tokens and f"{recipe.new_tokens:,} new",
        recipe.accumulation > 1 and f"{recipe.accumulation} passes a step",
        *(name.replace("_", " ") for name, value in recipe._asdict().items() if value is True and name != "mixed"),
        subject.shape and f"{recipe.attention} attention",
        recipe.data > 1 and f"{recipe.sharding} over {recipe.data}",
        recipe.tensor > 1 and f"tensor {recipe.tensor}",
        recipe.pipeline > 1 and f"pipeline {recipe.pipeline}",
    )
    return ", ".join(str(part) for part in parts if part)


def _facts(subject: Subject, answer: Answer, width: int) -> list[Line]:
    peak = peak_range(answer.memory, answer.method)
    how = "by trace" if subject.traced else "by formula"
    rows = {
        "Model": _model_in_words(subject),
        "Job": _job_in_words(subject, answer.recipe),
        "Peak": f"~{units.size(peak.value)} ({units.size(peak.low)} to {units.size(peak.high)}) in tensors, {how}",
    }
    if subject.traced:
        rows["Traced"] = printable(subject.traced)
    return fact_lines(rows.items(), 7, width)


def _worth_showing(cards: list[OnCard]) -> list[OnCard]:
    """The cheapest that fits, and then each that is the cheapest way to a larger batch."""
    shown = cards[:1]
    for each in cards:
        if each.suits and each.price and (each.largest_batch or 0) > (shown[-1].largest_batch or 0):
            shown.append(each)
    if len(shown) > CARDS_SHOWN:
        return [shown[round(n * (len(shown) - 1) / (CARDS_SHOWN - 1))] for n in range(CARDS_SHOWN)]
    rest = [each for each in cards if each not in shown][: CARDS_SHOWN - len(shown)]
    return [each for each in cards if each in shown or each in rest]


def _cards(cards: list[OnCard], gpus: int, width: int, every: bool) -> list[Line]:
    if len(cards) == 1:
        return []
    shown = cards if every else _worth_showing(cards)
    rows = [
        [
            each.card.id,
            f"no {each.lacks}" if each.lacks and each.verdict != "no" else each.verdict,
            f"~{units.size(capacity_bytes(each.card))}",
            _batch(each),
            each.price._replace(usd_per_hour=each.price.usd_per_hour * gpus).in_a_column
            if each.price
            else units.UNKNOWN,
        ]
        for each in shown
    ]
    more = f"--all lists {len(cards)}" * (len(shown) < len(cards))
    cost = "$/h" + f" for {gpus}" * (gpus > 1)
    return [rule("GPUs", width, more), *table(("GPU", "Fits", "Usable", "Largest batch", cost), rows, left=2)]


def _changes(answer: Answer, width: int) -> list[Line]:
    if answer.cards[0].verdict == "yes" or answer.cards[0].largest_batch is None:  # no change could be promised
        return []
    lines = [rule(f"To fit the {answer.cards[0].card.label}, add one of", width, "with its peak")]
    for change, memory in answer.changes:
        lines.append([(change.flags(answer.job), "code")])  # never wrapped, so that it can be pasted
        peak = "~" + units.size(memory.peak_bytes)
        lines += labelled([(f"{peak:>11}  ", "")], "; ".join(change.effects), width, "dim")
    return lines if answer.changes else labelled([], "No small set of changes is enough. It takes a larger GPU.", width)


def fit_lines(subject: Subject, answer: Answer, width: int, every_card: bool, solid: bool) -> list[Line]:
    """With `solid`, colour alone tells the parts of the bar apart."""
    width, parts = min(width, PROSE_WIDTH), _parts(subject, answer)
    lines = stack(
        [*_verdict(answer, width), *_facts(subject, answer, width)],
        [*_bar(parts, answer.cards[0], width, solid), *_legend(parts, width, solid)],
        _both_ways(answer, width),
        _cards(answer.cards, answer.recipe.gpus, width, every_card),
        _changes(answer, width),
        _notes(subject, width),
    ).lines
    return verdict_in_view(lines, _verdict(answer, width))


def _notes(subject: Subject, width: int) -> list[Line]:
    return fact_lines((("Note", printable(note)) for note in subject.notes), 7, width)


def unestimated_lines(subject: Subject, answer: Unestimated, width: int, every_card: bool) -> list[Line]:
    """Say why there is no peak, and which cards are too small whatever the peak is."""
    width, first, recipe = min(width, PROSE_WIDTH), answer.cards[0], answer.job.recipe
    several = len(answer.cards) > 1
    rows = {"Model": _model_in_words(subject), "Job": _job_in_words(subject, recipe)}
    text = "Unknown" + ("" if several else f" on {_where(first, recipe.gpus)}") + ": the peak cannot be estimated"
    if answer.least:
        what = "weights, gradients and optimizer state" if recipe.mode == "train" else "weights"
        least = f"its {what} alone take ~{units.size(answer.least.peak_bytes)}" + " a GPU" * (recipe.gpus > 1)
        rows["Peak"] = f"unknown; {least}"
        if first.verdict == "no":
            where = f"any of {len(answer.cards)} GPU types" if several else _where(first, recipe.gpus)
            text = f"Does not fit {where}: {least}" + (
                "" if several else f", of ~{units.size(capacity_bytes(first.card))}"
            )
    rows["Why"] = printable(answer.reason)
    return stack(
        [*labelled([_SYMBOLS[first.verdict]], text, width, "bold"), *fact_lines(rows.items(), 7, width)],
        _cards(answer.cards, recipe.gpus, width, every_card) if answer.least else [],
        _notes(subject, width),
    ).lines
