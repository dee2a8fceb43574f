"""Find the fastest way to put a pipeline's stages on a given mix of machines, and to split the layers among them."""

import heapq
from collections.abc import Sequence
from functools import cache, cached_property
from math import inf
from typing import NamedTuple

from gputop.commands.plan.layout import Layout, Node, stage_at
from gputop.commands.plan.memory_fit import LayerCapacity
from gputop.commands.plan.search_space import NodeMix, tensor_groups_fit
from gputop.commands.plan.step_time import BlockTimes, SpeedModel, StageTime
from gputop.estimate.memory.margin import capacity_bytes
from gputop.estimate.memory.recipe import Recipe

TIE_FACTOR = 1 - 1e-9  # to count as better, a time or cost must be under this share of another: ties keep the first


class StageBound(NamedTuple):
    """The best case for a stage on one kind of node. The times are for each token."""

    layer_s: float
    transfer_s: float
    output_s: float
    layers_in_memory: int  # the most that it holds, if it is neither first nor last and keeps one micro-batch

    def most_layers(self, limit_s: float) -> float:
        """Return the most layers that such a stage can hold, and compute in `limit_s` for each token."""
        return min((limit_s - self.transfer_s) // self.layer_s, self.layers_in_memory)


CANNOT_RUN = StageBound(layer_s=inf, transfer_s=0, output_s=inf, layers_in_memory=0)


def may_beat(bounds: Sequence[StageBound], mix: NodeMix, limit_s: float, layers: float, has_last: bool = True) -> bool:
    """Say whether, in the best case, the mix's stages could take all the `layers` in `limit_s` for each token.

    `bounds` is indexed like the nodes. With `has_last`, one of the stages must also compute the output.
    """
    layers_left = layers
    for index, stages in mix:
        bound = bounds[index]
        in_time = (limit_s - bound.transfer_s) // bound.layer_s  # StageBound.most_layers, inlined in this hot loop
        if in_time < 1:
            return False
        layers_left -= stages * (in_time if in_time < bound.layers_in_memory else bound.layers_in_memory)
    if layers_left > 0 or not has_last:
        return layers_left <= 0
    for index, _ in mix:
        bound = bounds[index]
        as_last_stage = bound.most_layers(limit_s - bound.output_s)
        if as_last_stage >= 1 and layers_left + bound.most_layers(limit_s) - as_last_stage <= 0:
            return True
    return False


class RecipeCosts:
    """Caches one recipe's memory and block times on each node, which are the same for any depth of pipeline."""

    def __init__(self, recipe: Recipe, nodes: Sequence[Node], speed_model: SpeedModel) -> None:
        self.recipe, self.nodes, self.speed_model = recipe, nodes, speed_model
        self.capacity = LayerCapacity(speed_model.shape, recipe)
        self.block_times = cache(self._block_times)

    def _block_times(self, index: int) -> BlockTimes | None:
        """Return the block times on the node with this index, or None if that node cannot run the recipe."""
        node = self.nodes[index]
        has_room = self.capacity.holds_one_layer if self.recipe.pipeline > 1 else self.capacity.holds_whole_model
        if tensor_groups_fit(node, self.recipe) and has_room(capacity_bytes(node.card)):
            return self.speed_model.block_times(node, self.recipe)
        return None


class PipelineSplitter:
    """Lays out one recipe at one depth of pipeline. Nodes are given by their index in the search space."""

    def __init__(self, costs: RecipeCosts, depth: int, indexes: Sequence[int]) -> None:
        """Work out the stage time and the best case on each of the nodes in `indexes` that can run the recipe."""
        self.recipe = recipe = costs.recipe._replace(pipeline=depth)
        self._nodes, self._capacity, self._speed_model = costs.nodes, costs.capacity, costs.speed_model
        self._layers = costs.speed_model.shape.layers
        self._step_tokens = recipe.batch * recipe.accumulation * recipe.data * recipe.seq_len
        self._block_times = {index: times for index in indexes if (times := costs.block_times(index))}
        self._usable_bytes = {index: capacity_bytes(self._nodes[index].card) for index in self._block_times}
        self._stage_times = {index: self._stage_time(index, on_one_machine=False) for index in self._block_times}
        self.bounds = [self._bound(index) for index in range(len(self._nodes))]

    def _stage_time(self, index: int, on_one_machine: bool) -> StageTime:
        return self._speed_model.stage_time(self._nodes[index], self.recipe, on_one_machine, self._block_times[index])

    def _bound(self, index: int) -> StageBound:
        """Return the best case for a stage on this node, in a pipeline that spans several machines."""
        if index not in self._stage_times:
            return CANNOT_RUN
        time, tokens, layers = self._stage_times[index], self._step_tokens, self._layers
        if self.recipe.pipeline > 1:
            layers = self._capacity.most_layers(self._usable_bytes[index], False, False, 1)
        return StageBound(time.layer_s / tokens, time.transfer_s / tokens, time.output_s / tokens, layers)

    @cached_property
    def _positions(self) -> list[tuple[bool, bool, int]]:
        """Return, for each stage, whether it is the first, whether it is the last, and its micro-batches in flight."""
        depth = self.recipe.pipeline
        stages = (stage_at(position, depth, 0, self.recipe.accumulation) for position in range(depth))
        return [(stage.first, stage.last, stage.in_flight) for stage in stages]

    def _is_one_machine(self, mix: NodeMix) -> bool:
        """Say whether all the stages of the mix lie within a single machine that can run the recipe."""
        if len(mix) > 1:
            return False
        index, stages = mix[0]
        width = self.recipe.data * self.recipe.tensor
        return index in self._stage_times and self._nodes[index].machines(stages, width) == 1

    def fastest_layout(self, mix: NodeMix, limit_s: float) -> tuple[float, Layout] | None:
        """Return the mix's fastest layout and its time for each token, or None if that is not under `limit_s`."""
        times = self._stage_times
        if self._is_one_machine(mix):  # its transfers avoid the network, so the bounds do not hold
            times = {index: self._stage_time(index, on_one_machine=True) for index, _ in mix}
        elif not may_beat(self.bounds, mix, limit_s, self._layers):
            return None
        best = None
        # Each order that is found tightens the limit, until no order can meet it.
        while order := self._order_within(mix, times, limit_s * self._step_tokens):
            step_s, layers = self._split_layers(order, times)
            token_s = step_s / self._step_tokens
            best = token_s, Layout(self.recipe, tuple(self._nodes[index] for index in order), layers)
            limit_s = token_s * TIE_FACTOR
        return best

    def _order_within(self, mix: NodeMix, times: dict[int, StageTime], step_s: float) -> tuple[int, ...] | None:
        """Return the node of each stage, in an order that can take all the layers within `step_s`, or None.

        The stages on one kind of node are always next to each other.
        """

        @cache
        def layers_taken(index: int, start: int, stages: int) -> float:
            """Return the layers that a node's stages can take from this position on, or -inf if one can take none."""
            time, total = times[index], 0
            for first, last, in_flight in self._positions[start : start + stages]:
                in_time = int((step_s - time.without_layers_s(first, last)) / time.layer_s)
                if in_time < 1:
                    return -inf
                if not (in_memory := self._capacity.most_layers(self._usable_bytes[index], first, last, in_flight)):
                    return -inf
                total += min(in_time, in_memory)
            return total

        @cache
        def best_order(unplaced: NodeMix, start: int) -> tuple[float, tuple[int, ...]]:
            """Return the most layers that the unplaced nodes can take from this position on, and their order."""
            if not unplaced:
                return 0, ()
            most_layers, order = -inf, tuple[int, ...]()
            for choice, (index, stages) in enumerate(unplaced):
                if (own_layers := layers_taken(index, start, stages)) > 0:
                    later_layers, later_order = best_order(unplaced[:choice] + unplaced[choice + 1 :], start + stages)
                    if own_layers + later_layers > most_layers:
                        most_layers, order = own_layers + later_layers, (index,) * stages + later_order
            return most_layers, order

        layers, order = best_order(mix, 0)
        return order if layers >= self._layers else None

    def _split_layers(self, order: Sequence[int], times: dict[int, StageTime]) -> tuple[float, tuple[int, ...]]:
        """Split the layers among the stages, and return the time of a step and each stage's layers.

        Every stage begins with one layer. Each further layer goes to the stage that would finish it soonest.
        """
        stages = range(len(order))
        layers = [1] * len(order)
        most_layers = [
            self._capacity.most_layers(self._usable_bytes[index], *position)
            for index, position in zip(order, self._positions)
        ]

        def stage_s(stage: int, extra_layers: int = 0) -> float:
            time, (first, last, _) = times[order[stage]], self._positions[stage]
            return time.layer_s * (layers[stage] + extra_layers) + time.without_layers_s(first, last)

        stages_with_room = sorted((stage_s(stage, 1), stage) for stage in stages if most_layers[stage] > 1)  # a heap
        for _ in range(self._layers - len(order)):
            _, stage = heapq.heappop(stages_with_room)
            layers[stage] += 1
            if layers[stage] < most_layers[stage]:
                heapq.heappush(stages_with_room, (stage_s(stage, 1), stage))
        return max(map(stage_s, stages)), tuple(layers)
