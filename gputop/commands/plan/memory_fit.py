"""What fits on a card, by the formula and the margin of `gputop fit`."""

from functools import cache

from gputop.commands.plan.nodes import Layout
from gputop.estimate.memory.formula import formula
from gputop.estimate.memory.margin import capacity_bytes, needed_bytes
from gputop.estimate.memory.recipe import Recipe, Stage
from gputop.estimate.models.shape import Shape


def stage_bytes(shape: Shape, recipe: Recipe, stage: Stage) -> float:
    """What a card must have usable. Training in fp8 keeps its weights in 16 bits."""
    stored = recipe._replace(precision="bf16") if recipe.precision == "fp8" else recipe
    return needed_bytes(formula(shape, stored, stage), "formula", recipe.gpus)


def layout_bytes(shape: Shape, layout: Layout) -> list[float]:
    return [stage_bytes(shape, layout.recipe, stage) for stage in layout.stages]


def fits(shape: Shape, layout: Layout) -> bool:
    return all(needed <= capacity_bytes(node.card) for needed, node in zip(layout_bytes(shape, layout), layout.nodes))


class Room:
    """The most layers that a stage holds in one recipe, for any depth of pipeline. Answers are kept."""

    def __init__(self, shape: Shape, recipe: Recipe) -> None:
        @cache
        def needed(layers: int, first: bool, last: bool, in_flight: int) -> float:
            return stage_bytes(shape, recipe, Stage(layers, first, last, in_flight))

        @cache
        def most_layers(usable_bytes: float, first: bool, last: bool, in_flight: int) -> int:
            """Memory is nearly a straight line in the layers, so the search starts on that line."""
            if (whole := needed(shape.layers, first, last, in_flight)) <= usable_bytes:
                return shape.layers
            if (one := needed(1, first, last, in_flight)) > usable_bytes:
                return 0
            layers = 1 + int((shape.layers - 1) * (usable_bytes - one) / (whole - one))
            while needed(layers, first, last, in_flight) > usable_bytes:
                layers -= 1
            while needed(layers + 1, first, last, in_flight) <= usable_bytes:
                layers += 1
            return layers

        self.most_layers, self._needed, self._layers = most_layers, needed, shape.layers

    def holds_all(self, usable_bytes: float) -> bool:
        return self._needed(self._layers, True, True, 1) <= usable_bytes

    def holds_one(self, usable_bytes: float) -> bool:
        return self._needed(1, False, False, 1) <= usable_bytes
