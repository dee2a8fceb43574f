"""Draw the stacked bar of `gputop fit`, which shows what takes the memory at the peak, and its legend."""

from typing import NamedTuple

from gputop import units
from gputop.commands.fit.answer import CardVerdict, FitAnswer, ModelSummary
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import weight_quantization
from gputop.estimate.models.shape import Shape
from gputop.render.lines import Line, wrap_beside_label

FREED_SHARE = 0.01  # of the peak: with fewer activations than this, the legend says that they were freed
SHRUNK_SHARE = 0.95  # of the cache at the peak: where a window keeps less than this, both figures are shown
ADAM_STEP_RATIO = 2.5  # Adam's state is twice as large as the gradients, and three times while its step copies them
SOLID_GLYPH = "▇"


class BarSegment(NamedTuple):
    """One use of memory, such as the weights: a part of the stacked bar, and a row of its legend."""

    title: str
    glyph: str  # drawn where there is no colour to tell the segments apart
    style: str
    size_bytes: float
    description: str


def _weights_text(shape: Shape | None, recipe: Recipe) -> str:
    """Say how the weights are stored, and which of them bitsandbytes cannot quantize."""
    method = weight_quantization(shape, recipe)
    if method is None:
        return _unquantized_weights_text(recipe)
    text = method.precision if recipe.mode == "infer" else f"{method.precision}, with adapters in fp32"
    if method.is_bitsandbytes and method.linear_bytes is None:
        return f"{text}; bitsandbytes does not quantize this model's layers"
    has_experts = shape and shape.experts > 1
    if method.is_bitsandbytes and has_experts and method.expert_bytes is None:
        return f"{text}; bitsandbytes leaves the experts in 16 bits"
    return text


def _unquantized_weights_text(recipe: Recipe) -> str:
    """Say what precision the weights have, and where mixed precision keeps their fp32 originals."""
    if recipe.mixed and recipe.zero_stage not in (1, 2):
        return f"fp32, cast to {recipe.precision} for each pass"
    if recipe.mixed and recipe.mode == "train":
        return f"{recipe.precision}; the fp32 originals count as optimizer state"
    return recipe.precision


def _gradients_text(summary: ModelSummary, answer: FitAnswer) -> str:
    """Say which gradients exist at the peak."""
    recipe, gradients_bytes = answer.recipe, answer.memory.gradients_bytes
    trainable = summary.trainable_parameters or 0
    most_are_missing = gradients_bytes < trainable / recipe.gpus  # under a byte for each trained parameter
    if most_are_missing and not recipe.optimizer_in_backward:
        if gradients_bytes:
            return "few at the peak, which comes early in the backward pass"
        return "none at the peak, which comes before the backward pass"
    text = f"of {units.amount(trainable)} parameters"
    return f"{text}, and the buffers that send them to other GPUs" if recipe.data > 1 else text


def _optimizer_text(answer: FitAnswer) -> str:
    """Name the optimizer, and say so if the peak comes during Adam's step, which makes a temporary copy."""
    memory, recipe = answer.memory, answer.recipe
    is_plain_adam = recipe.optimizer in ("adam", "adamw") and not recipe.optimizer_in_backward
    # Adam's state is twice as large as the gradients, and three times during its step. The threshold lies between.
    threshold_bytes = ADAM_STEP_RATIO * memory.gradients_bytes
    peaks_in_step = memory.optimizer_bytes > threshold_bytes and memory.activations_bytes < threshold_bytes
    if is_plain_adam and peaks_in_step and recipe.gpus == 1:  # sharding and buckets would change the ratio
        return f"{recipe.optimizer}, and the temporary copy that its step makes"
    return recipe.optimizer


def _activations_text(answer: FitAnswer) -> str:
    """Say what the activations include, or why there are next to none at the peak."""
    memory = answer.memory
    if memory.gradients_bytes and memory.activations_bytes < FREED_SHARE * memory.peak_bytes:
        return "freed before the peak, which comes late in a step"
    return "including temporary tensors"


def _cache_text(summary: ModelSummary, answer: FitAnswer) -> str:
    """Say how many tokens the KV cache holds, and how much of it a sliding window keeps after the prompt."""
    recipe, final_bytes = answer.recipe, summary.final_cache_bytes
    encoder_tokens = summary.shape.encoder_tokens if summary.shape else None
    tokens = recipe.batch * ((encoder_tokens or recipe.seq_len) + recipe.new_tokens)
    text = f"for {units.count(tokens, 'token')}"
    if final_bytes < SHRUNK_SHARE * answer.memory.kv_cache_bytes:
        return f"{text}, with the prompt read in one pass; the sliding window then keeps ~{units.size(final_bytes)}"
    return text


def _segments(summary: ModelSummary, answer: FitAnswer) -> list[BarSegment]:
    """Return the uses of memory that add up to what the job needs, in the order in which they are drawn."""
    memory, recipe = answer.memory, answer.recipe
    segments = [BarSegment("Weights", "▇", "memory", memory.weights_bytes, _weights_text(summary.shape, recipe))]
    if recipe.mode != "infer":
        segments += [
            BarSegment("Gradients", "═", "memory-past", memory.gradients_bytes, _gradients_text(summary, answer)),
            BarSegment("Optimizer state", "◆", "power", memory.optimizer_bytes, _optimizer_text(answer)),
        ]
    segments.append(BarSegment("Activations", "┅", "util", memory.activations_bytes, _activations_text(answer)))
    if memory.kv_cache_bytes:
        segments.append(BarSegment("KV cache", "•", "power", memory.kv_cache_bytes, _cache_text(summary, answer)))
    runtime = "the CUDA context, NCCL" if recipe.gpus > 1 else "the CUDA context"
    margin_bytes = answer.needed_bytes - memory.peak_bytes - answer.overhead_bytes
    return [
        *segments,
        BarSegment("CUDA overhead", "~", "dim", answer.overhead_bytes, f"{runtime} and reserved, unused memory"),
        BarSegment("Margin", "─", "faint", margin_bytes, f"in case the {answer.method} underestimates"),
    ]


def _bar(segments: list[BarSegment], verdict: CardVerdict, width: int) -> list[Line]:
    """Return the bar, scaled to the larger of the card and the job, and a line that marks where the card ends."""
    usable_bytes = capacity_bytes(verdict.card)
    bytes_per_cell = max(usable_bytes, sum(segment.size_bytes for segment in segments)) / width
    bar, drawn_cells, drawn_bytes = Line(), 0, 0.0
    for segment in segments:
        drawn_bytes += segment.size_bytes
        end_cell = round(drawn_bytes / bytes_per_cell)
        bar.append((segment.glyph * (end_cell - drawn_cells), segment.style))
        drawn_cells = end_cell
    bar.append(("·" * (width - drawn_cells), "faint"))

    label = f"{verdict.card.label}, ~{units.size(usable_bytes)} usable"
    if verdict.price:
        label += f", {verdict.price}"
    card_end = max(round(usable_bytes / bytes_per_cell), 1)
    marker = f"{label} ↑".rjust(card_end) if card_end > width // 2 else " " * (card_end - 1) + f"↑ {label}"
    return [bar, [(marker, "dim")]]


def _legend_lines(segment: BarSegment, width: int) -> list[Line]:
    size = "~" + units.size(segment.size_bytes) if segment.size_bytes else "0"
    label = [(segment.glyph, segment.style), (f" {segment.title:<16}{size:>10}  ", "")]
    return wrap_beside_label(label, segment.description, width, "dim")


def memory_bar_lines(summary: ModelSummary, answer: FitAnswer, width: int, solid: bool) -> list[Line]:
    """Return the bar for the best card, and its legend. With `solid`, colour alone tells the segments apart."""
    segments = _segments(summary, answer)
    if solid:
        segments = [segment._replace(glyph=SOLID_GLYPH) for segment in segments]
    legend = [line for segment in segments for line in _legend_lines(segment, width)]
    return [*_bar(segments, answer.cards[0], width), *legend]
