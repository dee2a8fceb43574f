"""Write the result of `gputop fit` as text: the verdict, the memory bar, the cards, and what would make it fit."""

from collections.abc import Iterator

from gputop import units
from gputop.commands.fit.answer import CardVerdict, FitAnswer, ModelSummary, NoEstimate, verdict_on
from gputop.commands.fit.memory_bar import memory_bar_lines
from gputop.commands.fit.predictors import MAX_BATCH
from gputop.estimate.memory.job import flags_for, settings_in_words
from gputop.estimate.memory.margin import capacity_bytes, peak_range
from gputop.estimate.memory.recipe import Recipe
from gputop.privacy.redact import printable
from gputop.render.lines import Line, section_title, stack, wrap_beside_label
from gputop.render.table import text_table
from gputop.render.terminal import PROSE_WIDTH, fact_lines, verdict_in_view

CARDS_SHOWN = 5
LABEL_WIDTH = 7
_MODES = {"train": "full training", "lora": "LoRA", "qlora": "QLoRA", "infer": "inference"}
_SWITCHES = ("checkpointing", "chunked_loss", "fused_optimizer", "optimizer_in_backward")
_SYMBOLS = {"yes": ("● ", "good"), "unknown": ("? ", "warning"), "tight": ("▲ ", "warning"), "no": ("✖ ", "critical")}
_VERDICT_WORDS = {"yes": "has room", "tight": "is tight", "no": "is too small"}


def _largest_batch_text(verdict: CardVerdict) -> str:
    """Return the largest batch that fits a GPU, as in "~12". A plus sign marks the limit of the search, MAX_BATCH."""
    if verdict.largest_batch is None:
        return units.UNKNOWN
    if verdict.largest_batch == 0:
        return "none"
    return f"~{MAX_BATCH:,}+" if verdict.largest_batch == MAX_BATCH else f"~{verdict.largest_batch:,}"


def _gpus_text(verdict: CardVerdict, gpus: int) -> str:
    """Name the job's GPUs, as in "the L40S" or "8 × L40S"."""
    return f"{gpus} × {verdict.card.label}" if gpus > 1 else f"the {verdict.card.label}"


def _needed_text(answer: FitAnswer) -> str:
    """Write the memory that each GPU needs, as in "~20 GiB each".

    If the user left out a setting, and the job fits even with its heavier value, write "up to" that larger figure.
    """
    if answer.job.heavier and answer.cards[0].verdict == "yes":
        text = f"up to ~{units.size(answer.heaviest_needed_bytes)}"
    else:
        text = f"~{units.size(answer.needed_bytes)}"
    return f"{text} each" if answer.recipe.gpus > 1 else text


def _verdict_sentence(answer: FitAnswer) -> str:
    """Return the first line of the output: the verdict on the best card, or on all of them if several were tried."""
    best, card_count = answer.cards[0], len(answer.cards)
    gpus, needed = _gpus_text(best, answer.recipe.gpus), _needed_text(answer)
    needed_and_usable = f"{needed} of ~{units.size(capacity_bytes(best.card))}"
    if best.is_suitable and card_count > 1:
        suitable = sum(verdict.is_suitable for verdict in answer.cards)
        cheapest = f"; the cheapest is {gpus}" if best.price else ""
        return f"Needs {needed}: fits {suitable} of {card_count} GPU types{cheapest}"
    if best.verdict == "yes":
        return f"Fits {gpus}: needs {needed_and_usable}; the largest batch is {_largest_batch_text(best)}"
    if best.verdict == "unknown":
        return f"Unknown on {gpus}. {printable(best.reason or '')}"
    if best.verdict == "tight":
        return f"Tight on {gpus}: it may just fit, but needs {needed_and_usable} to be safe"
    if card_count > 1:
        return f"Fits none of {card_count} GPU types: needs {needed}"
    smaller_batch = f"; batch {_largest_batch_text(best)} fits" if best.largest_batch else ""
    return f"Does not fit {gpus}: needs {needed_and_usable}{smaller_batch}"


def _option_lines(flags: str, size_bytes: float, description: str, width: int) -> list[Line]:
    """Return flags on a line that is never wrapped, so that it can be pasted, with a size and a description below."""
    size = "~" + units.size(size_bytes)
    return [[(flags, "code")], *wrap_beside_label([(f"{size:>11}  ", "")], description, width, "dim")]


def _open_settings_lines(answer: FitAnswer, width: int) -> list[Line]:
    """Show the memory needed with the lighter and the heavier value of each setting that the user did not give."""
    job, card = answer.job, answer.cards[0].card
    if not job.heavier:
        return []
    lines = [section_title("You did not say which of these you use", width, "memory needed")]
    for recipe, memory, needed_bytes, remark in (
        (job.recipe, answer.memory, answer.needed_bytes, ", as drawn above"),
        (job.heavier, answer.heaviest_memory, answer.heaviest_needed_bytes, ""),
    ):
        verdict = _VERDICT_WORDS[verdict_on(card, memory, answer.method, recipe.gpus)]
        description = f"{settings_in_words(recipe, job.open_settings)}{remark}: the {card.label} {verdict}"
        lines += _option_lines(flags_for(recipe, job.open_settings), needed_bytes, description, width)
    return lines


def _model_text(summary: ModelSummary) -> str:
    """Describe the model, as in "8x7b, 46.7B parameters, 12.9B active"."""
    count = units.amount(summary.parameters) if summary.parameters else "an unknown number of"
    text = f"{printable(summary.name)}, {count} parameters"
    if summary.shape and summary.shape.experts > 1:
        text += f", {units.amount(summary.shape.active_parameters)} active"
    return text


def _input_phrases(summary: ModelSummary, recipe: Recipe) -> Iterator[str]:
    """Yield the phrases that describe a batch, such as "batch 4 × 2,048 tokens"."""
    shape = summary.shape
    if summary.reads_tokens:
        yield f"batch {recipe.batch:,} × {recipe.seq_len:,} {'patches' if shape and shape.patch else 'tokens'}"
    else:
        yield f"batch {recipe.batch:,}"
    if shape and shape.encoder_tokens:
        yield f"{shape.encoder_tokens:,} frames for the encoder"
    if recipe.images:
        yield f"{units.count(recipe.images, 'image')} a sample"
    if recipe.new_tokens:
        yield units.count(recipe.new_tokens, "new token")
    if recipe.accumulation > 1:
        yield f"{recipe.accumulation} passes a step"


def _job_text(summary: ModelSummary, recipe: Recipe) -> str:
    """Describe the job's mode, batch, options and parallelism in one line."""
    phrases = [_MODES[recipe.mode]]
    if recipe.mode in ("lora", "qlora"):
        phrases.append(f"rank {recipe.lora_rank} on {'+'.join(recipe.lora_targets)}")
    phrases += _input_phrases(summary, recipe)
    phrases += [name.replace("_", " ") for name in _SWITCHES if getattr(recipe, name)]
    if summary.shape:
        phrases.append(f"{recipe.attention} attention")
    if recipe.data > 1:
        phrases.append(f"{recipe.sharding} over {recipe.data} replicas")
    if recipe.tensor > 1:
        phrases.append(f"tensor-parallel size {recipe.tensor}")
    if recipe.pipeline > 1:
        phrases.append(f"{recipe.pipeline} pipeline stages")
    return ", ".join(phrases)


def _summary_lines(summary: ModelSummary, answer: FitAnswer, width: int) -> list[Line]:
    """Return the labelled lines under the verdict: the model, the job, the peak and what was traced."""
    peak = peak_range(answer.memory, answer.method)
    peak_text = f"~{units.size(peak.value)} ({units.size(peak.low)} to {units.size(peak.high)})"
    rows = {
        "Model": _model_text(summary),
        "Job": _job_text(summary, answer.recipe),
        "Peak": f"{peak_text} in tensors, by {answer.method}",
        "Traced": printable(summary.traced or ""),
    }
    return fact_lines(rows.items(), LABEL_WIDTH, width)


def _cards_worth_showing(verdicts: list[CardVerdict]) -> list[CardVerdict]:
    """Choose CARDS_SHOWN rows for the table of GPUs. `verdicts` has those that fit first, from the cheapest.

    Take the first, and then each that allows a larger batch than all cheaper ones. If those are too many, they are
    thinned evenly. If they are too few, the next best GPUs fill the table.
    """
    chosen = verdicts[:1]
    for verdict in verdicts:
        allows_larger_batch = (verdict.largest_batch or 0) > (chosen[-1].largest_batch or 0)
        if verdict.is_suitable and verdict.price and allows_larger_batch:
            chosen.append(verdict)
    if len(chosen) > CARDS_SHOWN:
        return [chosen[round(row * (len(chosen) - 1) / (CARDS_SHOWN - 1))] for row in range(CARDS_SHOWN)]
    chosen += [verdict for verdict in verdicts if verdict not in chosen][: CARDS_SHOWN - len(chosen)]
    return sorted(chosen, key=verdicts.index)


def _card_row(verdict: CardVerdict, gpus: int) -> list[str]:
    """Return the cells of one card in the table. The price is for all the job's GPUs."""
    lacks_only_precision = verdict.missing_precision and verdict.verdict != "no"
    fits = f"no {verdict.missing_precision}" if lacks_only_precision else verdict.verdict
    price = units.UNKNOWN
    if verdict.price:
        price = verdict.price._replace(usd_per_hour=verdict.price.usd_per_hour * gpus).table_text
    return [verdict.card.id, fits, f"~{units.size(capacity_bytes(verdict.card))}", _largest_batch_text(verdict), price]


def _card_table(verdicts: list[CardVerdict], gpus: int, width: int, every_card: bool) -> list[Line]:
    """Return the table that compares the cards, or nothing if only one was tried."""
    if len(verdicts) == 1:
        return []
    shown = verdicts if every_card else _cards_worth_showing(verdicts)
    hint = f"--all lists {len(verdicts)}" if len(shown) < len(verdicts) else ""
    headings = ("GPU", "Fits", "Usable", "Largest batch", f"$/h for {gpus}" if gpus > 1 else "$/h")
    return [
        section_title("GPUs", width, hint),
        *text_table(headings, [_card_row(verdict, gpus) for verdict in shown], left=2),
    ]


def _change_lines(answer: FitAnswer, width: int) -> list[Line]:
    """List the changes that would make the job fit the best card, if it does not fit already."""
    best = answer.cards[0]
    is_unreliable = best.largest_batch is None  # the estimate is not trusted on this GPU, so no change was sought
    if best.verdict == "yes" or is_unreliable:
        return []
    if not answer.changes:
        return wrap_beside_label([], "No small set of changes is enough. It takes a larger GPU.", width)
    lines = [section_title(f"To fit the {best.card.label}, add one of", width, "peak, before overhead and margin")]
    for change, memory in answer.changes:
        lines += _option_lines(change.flags(answer.job), memory.peak_bytes, "; ".join(change.effects), width)
    return lines


def _note_lines(summary: ModelSummary, width: int) -> list[Line]:
    return fact_lines((("Note", printable(note)) for note in summary.notes), LABEL_WIDTH, width)


def fit_lines(summary: ModelSummary, answer: FitAnswer, width: int, every_card: bool, solid_bar: bool) -> list[Line]:
    """Return the whole text for an estimated job. With `solid_bar`, colour alone tells the bar's parts apart."""
    width = min(width, PROSE_WIDTH)
    verdict = wrap_beside_label([_SYMBOLS[answer.cards[0].verdict]], _verdict_sentence(answer), width, "bold")
    lines = stack(
        [*verdict, *_summary_lines(summary, answer, width)],
        memory_bar_lines(summary, answer, width, solid_bar),
        _open_settings_lines(answer, width),
        _card_table(answer.cards, answer.recipe.gpus, width, every_card),
        _change_lines(answer, width),
        _note_lines(summary, width),
    ).lines
    return verdict_in_view(lines, verdict)


def _lower_bound_text(recipe: Recipe, size_bytes: float) -> str:
    """Describe the least memory that the job takes, as in "its weights alone take ~46.6 GiB"."""
    parts = "weights, gradients and optimizer state" if recipe.mode == "train" else "weights"
    text = f"its {parts} alone take ~{units.size(size_bytes)}"
    return f"{text} a GPU" if recipe.gpus > 1 else text


def _no_estimate_sentence(answer: NoEstimate) -> str:
    """Return the first line of the output for a job whose peak is unknown."""
    best, recipe, has_several_cards = answer.cards[0], answer.job.recipe, len(answer.cards) > 1
    gpus = _gpus_text(best, recipe.gpus)
    if answer.lower_bound is None or best.verdict != "no":
        verdict = "Unknown" if has_several_cards else f"Unknown on {gpus}"
        return f"{verdict}: the peak cannot be estimated"
    lower_bound = _lower_bound_text(recipe, answer.lower_bound.peak_bytes)
    if has_several_cards:
        return f"Does not fit any of {len(answer.cards)} GPU types: {lower_bound}"
    return f"Does not fit {gpus}: {lower_bound}, of ~{units.size(capacity_bytes(best.card))}"


def no_estimate_lines(summary: ModelSummary, answer: NoEstimate, width: int, every_card: bool) -> list[Line]:
    """Return the whole text for a job whose peak is unknown: why it is, and which cards are too small in any case."""
    width, recipe = min(width, PROSE_WIDTH), answer.job.recipe
    rows = {"Model": _model_text(summary), "Job": _job_text(summary, recipe)}
    if answer.lower_bound:
        rows["Peak"] = f"unknown; {_lower_bound_text(recipe, answer.lower_bound.peak_bytes)}"
    rows["Why"] = printable(answer.reason)
    verdict = wrap_beside_label([_SYMBOLS[answer.cards[0].verdict]], _no_estimate_sentence(answer), width, "bold")
    return stack(
        [*verdict, *fact_lines(rows.items(), LABEL_WIDTH, width)],
        _card_table(answer.cards, recipe.gpus, width, every_card) if answer.lower_bound else [],
        _note_lines(summary, width),
    ).lines
