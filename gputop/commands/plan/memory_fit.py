"""Decide what fits on a card, by the formula and the margin of `gputop fit`."""

from functools import cache

from gputop.commands.plan.layout import Layout
from gputop.estimate.memory.formula import peak_by_formula
from gputop.estimate.memory.margin import capacity_bytes, needed_bytes
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.models.shape import Shape


def stage_bytes(shape: Shape, recipe: Recipe, stage: Stage) -> float:
    """Return the usable memory that each GPU of a stage needs, with the overhead and the margin."""
    if recipe.precision == "fp8":  # training in fp8 keeps its weights in 16 bits
        recipe = recipe._replace(precision="bf16")
    return needed_bytes(peak_by_formula(shape, recipe, stage), "formula", recipe.gpus)


def layout_bytes(shape: Shape, layout: Layout) -> list[float]:
    """Return the usable memory that a GPU needs in each of the layout's stages."""
    return [stage_bytes(shape, layout.recipe, stage) for stage in layout.stages]


def fits(shape: Shape, layout: Layout) -> bool:
    """Say whether every stage of the layout fits in the memory of its card."""
    return all(needed <= capacity_bytes(node.card) for needed, node in zip(layout_bytes(shape, layout), layout.nodes))


class LayerCapacity:
    """Works out, and caches, how many layers a pipeline stage can hold in memory with one set of job settings."""

    def __init__(self, shape: Shape, recipe: Recipe) -> None:
        self._shape, self._recipe = shape, recipe
        self._needed_bytes = cache(self._compute_needed_bytes)
        self.most_layers = cache(self._compute_most_layers)

    def _compute_needed_bytes(self, layers: int, first: bool, last: bool, in_flight: int) -> float:
        return stage_bytes(self._shape, self._recipe, Stage(layers, first, last, in_flight))

    def _compute_most_layers(self, usable_bytes: float, first: bool, last: bool, in_flight: int) -> int:
        """Return the most layers of a pipeline stage that fit in `usable_bytes`.

        `first` and `last` give its place in the pipeline, and `in_flight` the micro-batches whose activations it keeps.
        """
        position, all_layers = (first, last, in_flight), self._shape.layers
        if (all_layers_bytes := self._needed_bytes(all_layers, *position)) <= usable_bytes:
            return all_layers
        if (one_layer_bytes := self._needed_bytes(1, *position)) > usable_bytes:
            return 0
        # Memory is nearly linear in the layers, so interpolation comes within a layer or two of the answer.
        layers = 1 + int((all_layers - 1) * (usable_bytes - one_layer_bytes) / (all_layers_bytes - one_layer_bytes))
        while self._needed_bytes(layers, *position) > usable_bytes:
            layers -= 1
        while self._needed_bytes(layers + 1, *position) <= usable_bytes:
            layers += 1
        return layers

    def holds_whole_model(self, usable_bytes: float) -> bool:
        """Say whether the whole model fits in `usable_bytes`, as a single stage that is both the first and the last."""
        first, last, in_flight = True, True, 1  # passed by position, as keywords would make another key in the cache
        return self._needed_bytes(self._shape.layers, first, last, in_flight) <= usable_bytes

    def holds_one_layer(self, usable_bytes: float) -> bool:
        """Say whether the smallest pipeline stage fits: one layer, neither first nor last, with one micro-batch."""
        layers, first, last, in_flight = 1, False, False, 1
        return self._needed_bytes(layers, first, last, in_flight) <= usable_bytes
