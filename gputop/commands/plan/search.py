"""The Pareto front of time against cost, exactly, without trying every split of the layers.

A mix of nodes has a price, and the front so far says how fast it must be to count at that price. Each stage can take
only so many layers in that time and in its memory. If those do not add up to the model, the mix is passed over.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from math import inf

from gputop.commands.plan.front import BETTER, Front, Point
from gputop.commands.plan.memory_fit import Room
from gputop.commands.plan.nodes import Layout, stage_at
from gputop.commands.plan.space import MOST_KINDS, Space, takes_tensor
from gputop.commands.plan.step import Costs, Predictor, StageTime
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.memory.recipe import Recipe

Mix = tuple[tuple[int, int], ...]  # nodes by their index, each with its number of stages
# Of a stage at best: a token's time in a layer, in handing over and in the output; and the most layers
Bound = tuple[float, float, float, int]


class Way:
    """A recipe, with what holds for it at any depth."""

    def __init__(self, recipe: Recipe, space: Space, predictor: Predictor) -> None:
        self.recipe, self.room = recipe, Room(predictor.shape, recipe)
        holds = self.room.holds_one if recipe.pipeline > 1 else self.room.holds_all

        @cache
        def costs(index: int) -> Costs | None:
            """None if that node cannot run it."""
            node = space.nodes[index]
            return (
                predictor.costs(node, recipe)
                if takes_tensor(node, recipe) and holds(capacity_bytes(node.card))
                else None
            )

        self.costs = costs


class Pipeline:
    """A recipe at one depth, on those of the nodes that can run it."""

    def __init__(self, way: Way, depth: int, indices: Sequence[int], space: Space, predictor: Predictor) -> None:
        self.recipe, self._layers = way.recipe._replace(pipeline=depth), predictor.shape.layers
        self._tokens = way.recipe.batch * way.recipe.accumulation * way.recipe.data * way.recipe.seq_len
        self._nodes, self._room, self._predictor = space.nodes, way.room, predictor
        self._costs = {index: costs for index in indices if (costs := way.costs(index))}
        self._usable = {index: capacity_bytes(space.nodes[index].card) for index in self._costs}
        self._times = {index: self._time(index, False) for index in self._costs}
        self.bounds: list[Bound] = [(inf, 0, inf, 0)] * len(space.nodes)
        for index, time in self._times.items():
            room = way.room.most_layers(self._usable[index], False, False, 1) if depth > 1 else self._layers
            tokens = self._tokens
            self.bounds[index] = time.layer_s / tokens, time.handover_s / tokens, time.last_s / tokens, room

    def _time(self, index: int, one_machine: bool) -> StageTime:
        return self._predictor.stage_time(self._nodes[index], self.recipe, one_machine, self._costs[index])

    @cached_property
    def _places(self) -> list[tuple[bool, bool, int]]:
        depth = self.recipe.pipeline
        return [stage_at(at, depth, 0, self.recipe.accumulation)[1:] for at in range(depth)]

    def fastest(self, mix: Mix, bar_s: float) -> tuple[float, Layout] | None:
        """The best order of the nodes and split of the layers, if a token then takes less than `bar_s`."""
        (index, stages), width, times = mix[0], self.recipe.data * self.recipe.tensor, self._times
        if len(mix) == 1 and index in times and self._nodes[index].machines(stages, width) == 1:
            times = {index: self._time(index, True)}
        elif not may_beat(self.bounds, mix, bar_s, self._layers):
            return None
        best = None
        while order := self._order(mix, times, bar_s * self._tokens):
            step_s, layers = self._split(order, times)
            best = step_s / self._tokens, Layout(self.recipe, tuple(self._nodes[index] for index in order), layers)
            bar_s = best[0] * BETTER
        return best

    def _order(self, mix: Mix, times: dict[int, StageTime], step_s: float) -> tuple[int, ...] | None:
        """The node of each stage, in an order that can take all the layers in that time. A node's stages adjoin."""

        @cache
        def taken(index: int, start: int, stages: int) -> float:
            time, total = times[index], 0
            for first, last, in_flight in self._places[start : start + stages]:
                layers = int((step_s - time.without_layers_s(first, last)) / time.layer_s)
                if layers < 1 or not (room := self._room.most_layers(self._usable[index], first, last, in_flight)):
                    return -inf
                total += min(layers, room)
            return total

        @cache
        def best(rest: Mix, start: int) -> tuple[float, tuple[int, ...]]:
            found: tuple[float, tuple[int, ...]] = (-inf if rest else 0), ()
            for at, (index, stages) in enumerate(rest):
                if (own := taken(index, start, stages)) > 0:
                    later, order = best(rest[:at] + rest[at + 1 :], start + stages)
                    if own + later > found[0]:
                        found = own + later, (index,) * stages + order
            return found

        layers, order = best(mix, 0)
        return order if layers >= self._layers else None

    def _split(self, order: Sequence[int], times: dict[int, StageTime]) -> tuple[float, tuple[int, ...]]:
        """Each layer in turn goes to the stage that will be done with it soonest."""
        layers = [1] * len(order)
        room = [self._room.most_layers(self._usable[index], *place) for index, place in zip(order, self._places)]

        def time_s(at: int, more: int = 0) -> float:
            time, (first, last, _) = times[order[at]], self._places[at]
            return time.layer_s * (layers[at] + more) + time.without_layers_s(first, last)

        waiting = sorted((time_s(at, 1), at) for at in range(len(order)) if room[at] > 1)
        for _ in range(self._layers - len(order)):
            _, at = heapq.heappop(waiting)
            layers[at] += 1
            if layers[at] < room[at]:
                heapq.heappush(waiting, (time_s(at, 1), at))
        return max(map(time_s, range(len(order)))), tuple(layers)


def _most_layers(bound: Bound, bar_s: float) -> float:
    layer_s, handover_s, _, room = bound
    return min((bar_s - handover_s) // layer_s, room)


def may_beat(bounds: Sequence[Bound], mix: Mix, bar_s: float, layers: float, whole: bool = True) -> bool:
    """Were no stage the first, and each to keep one micro-batch. Of a `whole` pipeline, one stage is the last."""
    for index, stages in mix:
        layer_s, handover_s, _, room = bounds[index]  # as `_most_layers`, in the innermost loop
        if (most := (bar_s - handover_s) // layer_s) < 1:
            return False
        layers -= stages * (most if most < room else room)
    if layers > 0 or not whole:
        return layers <= 0
    for index, _ in mix:
        as_last = _most_layers(bounds[index], bar_s - bounds[index][2])
        if as_last >= 1 and layers + _most_layers(bounds[index], bar_s) - as_last <= 0:
            return True
    return False


def _hopeful(front: Front, space: Space, least_s: Sequence[float], depth: int, width: int) -> list[int]:
    """The nodes that can have such a stage; and if they are not mixed, that could then reach the front."""
    return [
        index
        for index, node in enumerate(space.nodes)
        if node.most_stages(width) >= (depth if space.rented_sizes else 1)
        and (not space.rented_sizes or least_s[index] / depth / width < front.bar_s(space.per_hour(node, depth, width)))
    ]


def _improve(front: Front, space: Space, pipelines: Sequence[Pipeline], width: int, kinds: int, layers: int) -> None:
    depth, nodes = pipelines[0].recipe.pipeline, space.nodes
    by_node = [list(zip(*(pipeline.bounds[index] for pipeline in pipelines))) for index in range(len(nodes))]
    at_best = [(min(layer), min(handover), min(last), max(room)) for layer, handover, last, room in by_node]
    most = [node.most_stages(width) * (room > 0) for node, (*_, room) in zip(nodes, at_best)]
    prices = [[space.per_hour(node, n, width) for n in range(min(top, depth) + 1)] for node, top in zip(nodes, most)]
    order = sorted((index for index, top in enumerate(most) if top), key=lambda index: at_best[index][0])
    stage_prices = [space.per_hour(nodes[index]._replace(paid_whole=False), 1, width) for index in order]
    cheapest = [min(stage_prices[at:]) for at in range(len(order))]

    def mixes(taken: Mix, per_hour: float, left: int, start: int) -> Iterator[tuple[Mix, float]]:
        """The ways to add `left` stages. It stops where the fastest of the nodes at the lowest price would not do."""
        for at, index in enumerate(order[start:], start):
            if taken:
                bar_s = front.bar_s(per_hour + left * cheapest[at])
                each = max(_most_layers(at_best[other], bar_s) for other in order[at:])
                if each < 1 or not may_beat(at_best, taken, bar_s, layers - left * each, whole=False):
                    return
            if most[index] >= left and space.may_mix((*taken, (index, left)), most, 0):
                yield (*taken, (index, left)), per_hour + prices[index][left]
            if more := kinds - len(taken) - 1:
                room = sum(sorted(most[other] for other in order[at + 1 :])[-more:])
                for own in range(min(most[index], left - 1), max(left - room, 1) - 1, -1):
                    if space.may_mix(longer := (*taken, (index, own)), most, 1):
                        yield from mixes(longer, per_hour + prices[index][own], left - own, at + 1)

    for mix, per_hour in mixes((), 0, depth, 0):
        bar_s = front.bar_s(per_hour)
        if per_hour > space.most_usd_per_hour or (len(mix) > 1 and not may_beat(at_best, mix, bar_s, layers)):
            continue
        for pipeline in pipelines:
            if found := pipeline.fastest(mix, bar_s):
                front.add(Point(found[0], per_hour, found[1]))
                bar_s = found[0] * BETTER


def search(
    space: Space, predictor: Predictor, show: Callable[[float], None] | None = None, any_will_do: bool = False
) -> list[Point]:
    """From the soonest to the cheapest. `show` is told the share that is done."""
    front, shape = Front(), predictor.shape
    ways = cache(lambda width, deep: [Way(recipe, space, predictor) for recipe in space.recipes(shape, width, deep)])
    least_s = [predictor.least_token_s(node, space.job) for node in space.nodes]
    sizes = sorted((depth, width) for width in space.widths() for depth in space.depths(shape, width))
    for done, (depth, width) in enumerate(sizes):
        indices = _hopeful(front, space, least_s, depth, width)
        able = [way for way in ways(width, depth > 1) if any(map(way.costs, indices))] if indices else []
        if pipelines := [Pipeline(way, depth, indices, space, predictor) for way in able]:
            _improve(front, space, pipelines, width, 1 if space.rented_sizes else MOST_KINDS, shape.layers)
        if any_will_do and front.points:
            break
        if show:
            show(done / len(sizes))
    return front.points
