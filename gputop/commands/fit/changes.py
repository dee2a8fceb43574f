"""The smallest changes that would make a job fit."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from gputop.estimate.memory.job import TrainingJob, changed_settings, flags_for
from gputop.estimate.memory.quantization import METHODS
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

Test = Callable[[Recipe], bool]
MOST_COMBINED = 4
TRIES = 3
DOUBLING_COST = 12  # twice the GPUs, or half the length, is worse than checkpointing and a chunked loss together
SHORTEST_SEQUENCE = 256  # a shorter one is another task
GPU_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
NODE_GPUS = 8  # tensor parallelism stays inside a node


class Lever(NamedTuple):
    cost: int  # how invasive it is: 1 changes no result, 10 some numerics, 20 the bill, 30 and more the task
    effect: str
    settings: Sequence[Any]  # the mildest first
    applied: Callable[[Recipe, Any], Recipe]
    group: str = ""  # two of one group never go together
    step_cost: int = 0  # of each setting beyond the first


class Change(NamedTuple):
    recipe: Recipe
    effects: tuple[str, ...]

    def flags(self, job: TrainingJob) -> str:
        """Return what to add to the command, which settles its open settings too. A later flag overrides an earlier."""
        before, after = job.recipe, self.recipe
        names = {*changed_settings(before, after), *job.open_settings} - {"data"}
        if after.gpus != before.gpus:
            names |= {"gpus", *(name for name in ("tensor", "pipeline") if getattr(after, name) > 1)}
        return flags_for(after, (name for name in ("gpus", *Recipe._fields) if name in names))


def _set(cost: int, effect: str, group: str = "", **fields: Any) -> Lever:
    return Lever(cost, effect, [fields], lambda recipe, given: recipe._replace(**given), group)


def _accumulated(recipe: Recipe, batch: int) -> Recipe:
    return recipe._replace(batch=batch, accumulation=recipe.accumulation * recipe.batch // batch)


def _training_levers(shape: Shape | None, recipe: Recipe, half: str) -> Iterator[Lever]:
    small = [n for n in range(1, math.isqrt(recipe.batch) + 1) if recipe.batch % n == 0]
    divisors = sorted({*small, *(recipe.batch // n for n in small)}, reverse=True)[1:]
    yield Lever(2, "smaller passes add up to the batch", [] if recipe.optimizer_in_backward else divisors, _accumulated)
    if recipe.precision in ("fp32", "tf32"):
        yield _set(6, "autocast, usually faster too", "precision", precision=half, mixed=True)
    if half == "bf16" and (recipe.mixed or recipe.precision in ("fp32", "tf32")):
        yield _set(14, "bf16 weights can lose small updates", "precision", precision=half, mixed=False)
    if recipe.optimizer in ("adam", "adamw"):
        yield _set(1, "the same update, with fused=True", "optimizer", fused_optimizer=True)
        yield _set(10, "8-bit moments, from bitsandbytes", "optimizer", optimizer="adamw8bit")
        yield _set(25, "another optimizer, to be tuned anew", "optimizer", optimizer="adafactor")
    if shape is None:
        return
    yield _set(4, "~30% more compute", checkpointing=True)
    if shape.labels is None and recipe.optimizer != "none":
        yield _set(5, "the same loss, computed in pieces", chunked_loss=True)
    if recipe.data > 1:
        stronger = {"ddp": ["zero2", "fsdp"], "zero1": ["zero2", "fsdp"], "zero2": ["fsdp"]}.get(recipe.sharding, [])
        yield Lever(3, "more traffic between GPUs", stronger, lambda r, kind: r._replace(sharding=kind), "gpus")
    more = [n for n in GPU_COUNTS if n > recipe.data]
    yield Lever(20, "more GPUs", more, lambda r, n: r._replace(data=n, sharding="fsdp"), "gpus", DOUBLING_COST)
    if recipe.mode == "train":
        yield _set(30, "trains adapters only", "mode", mode="lora", mixed=False)
    yield _set(36 if recipe.mode == "train" else 16, "adapters on a 4-bit model", "mode", mode="qlora", mixed=False)


def _inference_levers(shape: Shape | None, recipe: Recipe, half: str) -> Iterator[Lever]:
    yield Lever(2, "fewer at once", range(recipe.batch - 1, 0, -1), lambda r, batch: r._replace(batch=batch))
    if recipe.precision in ("fp32", "tf32") or recipe.mixed:
        yield _set(3, "16-bit weights, usually faster too", "precision", precision=half, mixed=False)
    if shape is None:
        return
    if recipe.precision not in METHODS:
        yield _set(10, "loses little accuracy", "precision", precision="int8", mixed=False)
    if recipe.precision not in ("int4", "nf4"):
        effect = "a GPTQ or AWQ checkpoint, which loses some accuracy"
        yield _set(16, effect, "precision", precision="int4", mixed=False)
    wider = [n for n in GPU_COUNTS if recipe.tensor < n <= NODE_GPUS and shape.heads % n == 0]
    yield Lever(
        20, "more GPUs, each with part of every layer", wider, lambda r, n: r._replace(tensor=n), "", DOUBLING_COST
    )
    deeper = [n for n in GPU_COUNTS if recipe.pipeline < n <= shape.layers]
    yield Lever(21, "more GPUs, each with some layers", deeper, lambda r, n: r._replace(pipeline=n), "", DOUBLING_COST)


def levers(shape: Shape | None, recipe: Recipe, half: str) -> list[Lever]:
    """`half` is the 16-bit precision that the card has."""
    found = list((_inference_levers if recipe.mode == "infer" else _training_levers)(shape, recipe, half))
    if shape and shape.fused_attention and recipe.attention == "eager":
        found.append(_set(1, "the same result, and faster", attention=shape.fused_attention))
    elif shape and shape.window and recipe.attention == "sdpa" and recipe.seq_len >= shape.window:
        found.append(_set(1, "the same result, without a mask for the window", attention="flash"))
    if recipe.images and not recipe.image_size:
        found.append(_set(35, "text alone", images=0))
    if shape and not shape.patch:
        shorter = [recipe.seq_len >> n for n in range(1, 12) if recipe.seq_len >> n >= SHORTEST_SEQUENCE]
        found.append(
            Lever(40, "shorter sequences", shorter, lambda r, length: r._replace(seq_len=length), "", DOUBLING_COST)
        )
    return [each for each in found if each.settings and each.applied(recipe, each.settings[0]) != recipe]


def _applied(chosen: Sequence[Lever], recipe: Recipe, steps: Iterable[int] = itertools.repeat(-1)) -> Recipe:
    """Without `steps`, every lever is at its limit."""
    for lever, step in zip(chosen, steps):
        recipe = lever.applied(recipe, lever.settings[step])
    return recipe


def _mildest(chosen: Sequence[Lever], recipe: Recipe, fits: Test) -> tuple[int, Recipe] | None:
    """With its cost. Each lever is eased from its limit as far as it goes, the most invasive first."""
    if not fits(_applied(chosen, recipe)):
        return None
    steps = [len(lever.settings) - 1 for lever in chosen]

    def fits_at(at: int, step: int) -> bool:
        return fits(_applied(chosen, recipe, [*steps[:at], step, *steps[at + 1 :]]))

    for at in reversed(range(len(chosen))):
        steps[at] = bisect.bisect_left(range(steps[at]), True, key=partial(fits_at, at))
    cost = sum(lever.cost + lever.step_cost * step for lever, step in zip(chosen, steps))
    return cost, _applied(chosen, recipe, steps)


def _cheapest(sets: Sequence[Sequence[Lever]], recipe: Recipe, fits: Test) -> tuple[Sequence[Lever], Recipe] | None:
    best, least = None, math.inf
    for base, chosen in sorted(((sum(lever.cost for lever in each), each) for each in sets), key=lambda pair: pair[0]):
        if base < least and (found := _mildest(chosen, recipe, fits)) and found[0] < least:
            least, best = found[0], (chosen, found[1])
    return best


def _compatible(chosen: Sequence[Lever]) -> bool:
    groups = [lever.group for lever in chosen if lever.group]
    return len(set(groups)) == len(groups)


def changes(available: Sequence[Lever], recipe: Recipe, may_fit: Test, fits: Test) -> Iterator[Change]:
    """The least invasive first. Each brings in a new lever, without which its others would not be enough.

    `may_fit` is quick and guides the search. `fits` confirms a change, and where it does not, `may_fit` has learnt.
    """
    ordered = sorted(available, key=lambda lever: lever.cost)
    for at, strongest in enumerate(ordered):
        helpers = (each for size in range(MOST_COMBINED) for each in itertools.combinations(ordered[:at], size))
        sets = [
            (*each, strongest)
            for each in helpers
            if _compatible((*each, strongest)) and not (each and may_fit(_applied(each, recipe)))
        ]
        for _ in range(TRIES):
            if not (found := _cheapest(sets, recipe, may_fit)):
                break
            if fits(found[1]):
                yield Change(found[1], tuple(lever.effect for lever in reversed(found[0])))
                break
