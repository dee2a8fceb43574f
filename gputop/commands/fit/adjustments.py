"""List the ways to make a job take less memory, each with how invasive it is."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from gputop.estimate.memory.quantization import METHODS
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

DOUBLING_COST = 12  # twice the GPUs, or half the length, is worse than checkpointing and a chunked loss together
SHORTEST_SEQUENCE = 256  # a shorter sequence makes it another task
MOST_HALVINGS = 11  # of the sequence length
GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
NODE_GPUS = 8  # tensor parallelism stays inside a machine
_STRONGER_SHARDINGS = {"ddp": ("zero2", "fsdp"), "zero1": ("zero2", "fsdp"), "zero2": ("fsdp",)}


class Adjustment(NamedTuple):
    """One way to save memory, such as a smaller batch, in one or more strengths."""

    cost: int  # how invasive it is: 1 changes no result, 10 some numerics, 20 the bill, 30 and more the task
    effect: str  # what the user is told about it
    levels: Sequence[Any]  # a value for each strength, the mildest first
    fields_at: Callable[[Any], dict[str, Any]]  # the fields of the Recipe that one of those values sets
    group: str = ""  # two adjustments of one group are never combined
    level_cost: int = 0  # added for each level beyond the first

    def applied(self, recipe: Recipe, level: int) -> Recipe:
        """Return the job's settings with this adjustment made, at the strength `self.levels[level]`."""
        return recipe._replace(**self.fields_at(self.levels[level]))


def _switch(cost: int, effect: str, group: str = "", **fields: Any) -> Adjustment:
    """Return an on-or-off way to save memory, which gives the job's settings the values in `fields`.

    `cost` ranks how invasive it is, and `effect` describes it to the user. Two of one `group` are never combined.
    """
    return Adjustment(cost, effect, [None], lambda _: fields, group)


def _doublings(cost: int, effect: str, field: str, values: Iterable[int]) -> Adjustment:
    """Return a way to save memory that sets `field` to each of `values` in turn, each twice or half the last.

    `cost` ranks how invasive the first value is, and `effect` describes the adjustment to the user.
    """
    return Adjustment(cost, effect, list(values), lambda value: {field: value}, level_cost=DOUBLING_COST)


def _gradient_accumulation(recipe: Recipe) -> Adjustment:
    """Return the way to save memory that splits the batch evenly into more and more accumulated passes."""
    batch = recipe.batch
    small_divisors = [n for n in range(1, math.isqrt(batch) + 1) if batch % n == 0]
    splits = sorted({*small_divisors, *(batch // n for n in small_divisors)} - {1})

    def fields_at(passes: int) -> dict[str, int]:
        return {"batch": batch // passes, "accumulation": recipe.accumulation * passes}

    return Adjustment(cost=2, effect="the same batch, in several smaller passes", levels=splits, fields_at=fields_at)


def _training_adjustments(recipe: Recipe, half: str) -> Iterator[Adjustment]:
    """Yield the ways to save memory in training any model. `half` is the GPU's 16-bit precision.

    Each gives a rank of how invasive it is, its text for the user, a group of which only one is used, and its settings.
    """
    is_32_bit = recipe.precision in ("fp32", "tf32")
    if not recipe.optimizer_in_backward:
        yield _gradient_accumulation(recipe)
    if is_32_bit:
        yield _switch(6, "autocast, usually faster too", "precision", precision=half, mixed=True)
    if half == "bf16" and (recipe.mixed or is_32_bit):
        yield _switch(14, "bf16 weights can lose small updates", "precision", precision=half, mixed=False)
    if recipe.optimizer in ("adam", "adamw"):
        yield _switch(1, "the same update, with fused=True", "optimizer", fused_optimizer=True)
        yield _switch(10, "8-bit optimizer state, from bitsandbytes", "optimizer", optimizer="adamw8bit")
        yield _switch(25, "another optimizer, which needs tuning again", "optimizer", optimizer="adafactor")


def _transformer_training_adjustments(shape: Shape, recipe: Recipe) -> Iterator[Adjustment]:
    """Yield the ways to save memory in training that apply only to a transformer.

    Each begins with a rank of how invasive it is, and its text for the user. Two of one group are never combined.
    """
    yield _switch(4, "~30% more compute", checkpointing=True)
    if shape.labels is None and recipe.optimizer != "none":
        yield _switch(5, "the same loss, computed in pieces", chunked_loss=True)
    if recipe.data > 1:
        shardings = _STRONGER_SHARDINGS.get(recipe.sharding, ())
        yield Adjustment(3, "more traffic between GPUs", shardings, lambda kind: {"sharding": kind}, group="gpus")
    counts = [count for count in GPU_COUNTS if count > recipe.data]
    yield Adjustment(
        20,
        "more GPUs",
        counts,
        lambda count: {"data": count, "sharding": "fsdp"},
        group="gpus",
        level_cost=DOUBLING_COST,
    )
    if recipe.mode == "train":
        yield _switch(30, "trains adapters only", group="mode", mode="lora", mixed=False)
    qlora_cost = 36 if recipe.mode == "train" else 16
    yield _switch(qlora_cost, "trains adapters on a 4-bit model", group="mode", mode="qlora", mixed=False)


def _inference_adjustments(recipe: Recipe, half: str) -> Iterator[Adjustment]:
    """Yield the ways to save memory in inference with any model. `half` is the GPU's 16-bit precision.

    Each begins with a rank of how invasive it is, and its text for the user.
    """
    yield Adjustment(2, "fewer samples at once", range(recipe.batch - 1, 0, -1), lambda batch: {"batch": batch})
    if recipe.precision in ("fp32", "tf32") or recipe.mixed:
        yield _switch(3, "16-bit weights, usually faster too", group="precision", precision=half, mixed=False)


def _transformer_inference_adjustments(shape: Shape, recipe: Recipe) -> Iterator[Adjustment]:
    """Yield the ways to save memory in inference that apply only to a transformer.

    Each begins with a rank of how invasive it is, and its text for the user. Two of one group are never combined.
    """
    if recipe.precision not in METHODS:  # the weights are not quantized yet
        yield _switch(10, "loses little accuracy", group="precision", precision="int8", mixed=False)
    if recipe.precision not in ("int4", "nf4"):
        effect = "a GPTQ or AWQ checkpoint, which loses some accuracy"
        yield _switch(16, effect, group="precision", precision="int4", mixed=False)
    tensor_degrees = (n for n in GPU_COUNTS if recipe.tensor < n <= NODE_GPUS and shape.heads % n == 0)
    yield _doublings(20, "more GPUs, each with part of every layer", "tensor", tensor_degrees)
    depths = (n for n in GPU_COUNTS if recipe.pipeline < n <= shape.layers)
    yield _doublings(21, "more GPUs, each with some layers", "pipeline", depths)


def _attention_and_input_adjustments(shape: Shape, recipe: Recipe) -> Iterator[Adjustment]:
    """Yield the ways to save memory by changing a transformer's attention or inputs, in training or inference.

    Each begins with a rank of how invasive it is, and its text for the user.
    """
    needs_window_mask = shape.window and recipe.seq_len >= shape.window
    if recipe.attention == "eager" and shape.fused_attention:
        yield _switch(1, "the same result, and faster", attention=shape.fused_attention)
    elif recipe.attention == "sdpa" and needs_window_mask:
        yield _switch(1, "the same result, without a mask for the window", attention="flash")
    if recipe.images and not recipe.image_size:
        yield _switch(35, "text alone", images=0)
    if not shape.patch:
        lengths = (recipe.seq_len // 2**halvings for halvings in range(1, MOST_HALVINGS + 1))
        yield _doublings(40, "shorter sequences", "seq_len", (n for n in lengths if n >= SHORTEST_SEQUENCE))


def adjustments_for(shape: Shape | None, recipe: Recipe, half: str) -> list[Adjustment]:
    """Return every way to save memory that the job does not use yet. `half` is the GPU's 16-bit precision.

    `shape` has the dimensions of a transformer, and is None for any other model.
    """
    is_inference = recipe.mode == "infer"
    options = list(_inference_adjustments(recipe, half) if is_inference else _training_adjustments(recipe, half))
    if shape:
        if is_inference:
            options += _transformer_inference_adjustments(shape, recipe)
        else:
            options += _transformer_training_adjustments(shape, recipe)
        options += _attention_and_input_adjustments(shape, recipe)
    return [option for option in options if option.levels and option.applied(recipe, 0) != recipe]
