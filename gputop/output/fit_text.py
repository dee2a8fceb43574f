"""What gputop fit found, as text: the verdict, the stacked bar, the cards, and what would make it fit."""

from typing import NamedTuple

from gputop import units
from gputop.advisor.fit.answer import Answer, OnCard
from gputop.advisor.fit.margin import capacity_bytes, peak_range
from gputop.advisor.fit.predictors import MAX_BATCH
from gputop.advisor.fit.recipe import Recipe
from gputop.draw.lines import Line, labelled, rule, stack
from gputop.output.fit_json import Subject
from gputop.output.terminal import PROSE_WIDTH, fact_lines, table, verdict_in_view
from gputop.redact import printable

CARDS_SHOWN = 5
FREED_SHARE = 0.01  # of the peak: fewer activations than this call for a word on where they went
_MODES = {"train": "full training", "lora": "LoRA", "qlora": "QLoRA", "infer": "inference"}


class Part(NamedTuple):
    title: str
    glyph: str  # where there is no colour to tell the parts apart
    style: str
    size_bytes: float
    about: str


def _weights_in_words(recipe: Recipe) -> str:
    if recipe.mode == "qlora":
        return "4-bit, with adapters in fp32"
    if recipe.mixed and recipe.data > 1 and recipe.sharding in ("zero1", "zero2"):
        return recipe.precision + "; the fp32 originals are with the optimizer state" * (recipe.mode == "train")
    if recipe.mixed:
        return f"fp32, cast to {recipe.precision} for each pass"
    learns = recipe.mode == "train" and recipe.precision in ("bf16", "fp16")
    return f"{recipe.precision} throughout; --mixed keeps them in fp32" if learns else recipe.precision


def _parts(subject: Subject, answer: Answer) -> list[Part]:
    memory, recipe = answer.memory, answer.recipe
    trained = (
        f"of {units.amount(subject.trainable_parameters)} parameters"
        + ", with the buckets that exchange them" * (recipe.data > 1)
    )
    early = memory.gradients_bytes < subject.trainable_parameters / recipe.gpus and not recipe.optimizer_in_backward
    tokens = units.count(recipe.batch * (recipe.seq_len + recipe.new_tokens), "token")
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
        Part("Weights", "▇", "memory", memory.weights_bytes, _weights_in_words(recipe)),
        *training * (recipe.mode != "infer"),
        Part("Activations", "┅", "util", memory.activations_bytes, activations),
        *[Part("KV cache", "•", "power", memory.kv_cache_bytes, f"for {tokens}")] * bool(memory.kv_cache_bytes),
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
    return "none" if not each.largest_batch else f"~{each.largest_batch:,}" + "+" * (each.largest_batch == MAX_BATCH)


def _verdict(answer: Answer, width: int) -> list[Line]:
    first, gpus, several = answer.cards[0], answer.recipe.gpus, len(answer.cards) > 1
    where = f"{gpus} × {first.card.label}" if gpus > 1 else f"the {first.card.label}"
    needs = f"~{units.size(answer.needed_bytes)}" + " each" * (gpus > 1)
    of = f"{needs} of ~{units.size(capacity_bytes(first.card))}"
    batch = f"batch {_batch(first)}"
    if first.verdict == "yes" and several and first.suits:
        some = f"{sum(each.suits for each in answer.cards)} of {len(answer.cards)} GPU types"
        text = f"Needs {needs}: fits {some}" + f"; cheapest, {where}" * bool(first.price)
    elif first.verdict == "yes":
        text = f"Fits {where}: needs {of}, with room up to {batch}"
    elif first.verdict == "tight":
        text = f"Tight on {where}: it may just fit, but needs {of} to be safe"
    else:
        text = f"Fits none of {len(answer.cards)} GPU types" if several else f"Does not fit {where}"
        text += f": needs {needs if several else of}" + f"; {batch} fits" * bool(first.largest_batch and not several)
    symbol = {"yes": ("● ", "good"), "tight": ("▲ ", "warning"), "no": ("✖ ", "critical")}[first.verdict]
    return labelled([symbol], text, width, "bold")


def _model_in_words(subject: Subject) -> str:
    shape = subject.shape
    words = f"{printable(subject.name)}, {units.amount(subject.parameters)} parameters"
    return words + (f", {units.amount(shape.active_parameters)} active" if shape and shape.experts > 1 else "")


def _job_in_words(subject: Subject, recipe: Recipe) -> str:
    tokens = "patches" if subject.shape and subject.shape.patch else "tokens"
    parts = (
        _MODES[recipe.mode],
        recipe.mode.endswith("lora") and f"rank {recipe.lora_rank} on {'+'.join(recipe.lora_targets)}",
        f"batch {recipe.batch:,}" + f" × {recipe.seq_len:,} {tokens}" * subject.reads_tokens,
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
        if each.suits and each.price and each.largest_batch > shown[-1].largest_batch:
            shown.append(each)
    if len(shown) > CARDS_SHOWN:
        return [shown[round(n * (len(shown) - 1) / (CARDS_SHOWN - 1))] for n in range(CARDS_SHOWN)]
    rest = [each for each in cards if each not in shown][: CARDS_SHOWN - len(shown)]
    return [each for each in cards if each in shown or each in rest]


def _cards(answer: Answer, width: int, every: bool) -> list[Line]:
    shown = answer.cards if every else _worth_showing(answer.cards)
    rows = [
        [
            each.card.id,
            f"no {each.lacks}" if each.lacks and each.verdict != "no" else each.verdict,
            f"~{units.size(capacity_bytes(each.card))}",
            _batch(each),
            each.price._replace(usd_per_hour=each.price.usd_per_hour * answer.recipe.gpus).in_a_column
            if each.price
            else units.UNKNOWN,
        ]
        for each in shown
    ]
    more = f"--all lists {len(answer.cards)}" * (len(shown) < len(answer.cards))
    cost = "$/h" + f" for {answer.recipe.gpus}" * (answer.recipe.gpus > 1)
    return [rule("GPUs", width, more), *table(("GPU", "Fits", "Usable", "Largest batch", cost), rows, left=2)]


def _changes(answer: Answer, width: int) -> list[Line]:
    if answer.cards[0].verdict == "yes":
        return []
    lines = [rule(f"To fit the {answer.cards[0].card.label}, add one of", width, "with its peak")]
    for change, memory in answer.changes:
        lines.append([(" ".join(change.flags(answer.recipe)), "code")])  # never wrapped, so that it can be pasted
        peak = "~" + units.size(memory.peak_bytes)
        lines += labelled([(f"{peak:>11}  ", "")], "; ".join(change.effects), width, "dim")
    return lines if answer.changes else labelled([], "No small set of changes is enough. It takes a larger GPU.", width)


def fit_lines(subject: Subject, answer: Answer, width: int, every_card: bool, solid: bool) -> list[Line]:
    """With `solid`, colour alone tells the parts of the bar apart."""
    width, parts = min(width, PROSE_WIDTH), _parts(subject, answer)
    lines = stack(
        [*_verdict(answer, width), *_facts(subject, answer, width)],
        [*_bar(parts, answer.cards[0], width, solid), *_legend(parts, width, solid)],
        _cards(answer, width, every_card) if len(answer.cards) > 1 else [],
        _changes(answer, width),
        fact_lines((("Note", printable(note)) for note in subject.notes), 7, width),
    ).lines
    return verdict_in_view(lines, _verdict(answer, width))
