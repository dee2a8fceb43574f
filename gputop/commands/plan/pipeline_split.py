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
    """The best case for a pipeline stage on one kind of machine, used to prune the search. Times are for each token."""

    layer_s: float
    transfer_s: float
    output_s: float
    layers_in_memory: int  # the most that it holds, if it is neither first nor last and keeps one micro-batch

    def most_layers(self, limit_s: float) -> float:
        """Return the most layers that this pipeline stage can both hold in memory and compute in `limit_s` a token."""
        return min((limit_s - self.transfer_s) // self.layer_s, self.layers_in_memory)


CANNOT_RUN = StageBound(layer_s=inf, transfer_s=0, output_s=inf, layers_in_memory=0)


def may_beat(bounds: Sequence[StageBound], mix: NodeMix, limit_s: float, layers: float, has_last: bool = True) -> bool:
    """Say whether, in the best case, a pipeline could run all its `layers` within `limit_s` for each token.

    This cheap test prunes the search. `mix` lists the pipeline's machines as pairs: the index of a kind of machine, and
    its number of stages. `bounds` has each kind's best-case times and capacity, by the same index. With `has_last`, one
    of the stages must also compute the output and the loss, and so has time for fewer layers.
    """
    layers_left = layers
    for index, stages in mix:
        bound = bounds[index]
        layers_in_time = (limit_s - bound.transfer_s) // bound.layer_s  # most_layers(), inlined in this hot loop
        if layers_in_time < 1:
            return False
        layers_left -= stages * (layers_in_time if layers_in_time < bound.layers_in_memory else bound.layers_in_memory)
    if layers_left > 0 or not has_last:
        return layers_left <= 0
    for index, _ in mix:  # try each kind of machine as the last stage; -layers_left is the room to spare
        bound = bounds[index]
        as_last_stage = bound.most_layers(limit_s - bound.output_s)
        if as_last_stage >= 1 and layers_left + bound.most_layers(limit_s) - as_last_stage <= 0:
            return True
    return False


class RecipeCosts:
    """Caches the memory and the times of one set of job settings on each kind of machine.

    They are the same for any number of pipeline stages, so the search computes them only once.
    """

    def __init__(self, recipe: Recipe, nodes: Sequence[Node], speed_model: SpeedModel) -> None:
        self.recipe, self.nodes, self.speed_model = recipe, nodes, speed_model
        self.capacity = LayerCapacity(speed_model.shape, recipe)
        self.block_times = cache(self._block_times)

    def _block_times(self, index: int) -> BlockTimes | None:
        """Return the times of a layer, the embedding and the output on the kind of machine `self.nodes[index]`.

        Return None if it has too little memory, or if a tensor-parallel group would span two machines.
        """
        node = self.nodes[index]
        has_room = self.capacity.holds_one_layer if self.recipe.pipeline > 1 else self.capacity.holds_whole_model
        if tensor_groups_fit(node, self.recipe) and has_room(capacity_bytes(node.card)):
            return self.speed_model.block_times(node, self.recipe)
        return None


class PipelineSplitter:
    """Finds the fastest order of machines, and split of layers, for one set of settings and number of stages.

    A kind of machine (a node) is given by its index in the search space's list.
    """

    def __init__(self, costs: RecipeCosts, depth: int, indexes: Sequence[int]) -> None:
        """Prepare a pipeline of `depth` stages, on the kinds of machine that have these `indexes` in `costs.nodes`.

        For each that can run the job, work out a stage's time and its best case (`bounds`), which prunes the search.
        """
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
        """Return a stage's best case on the kind of machine `index`: its times for each token, and its most layers.

        The pipeline is taken to span several machines. Memory is best for a middle stage with one micro-batch.
        """
        if index not in self._stage_times:
            return CANNOT_RUN
        time, tokens, layers = self._stage_times[index], self._step_tokens, self._layers
        if self.recipe.pipeline > 1:
            layers = self._capacity.most_layers(self._usable_bytes[index], first=False, last=False, in_flight=1)
        return StageBound(time.layer_s / tokens, time.transfer_s / tokens, time.output_s / tokens, layers)

    @cached_property
    def _positions(self) -> list[tuple[bool, bool, int]]:
        """Return, for each stage, whether it is the first, whether it is the last, and its micro-batches in flight."""
        depth = self.recipe.pipeline
        stages = (
            stage_at(position, depth, layers=0, accumulation=self.recipe.accumulation) for position in range(depth)
        )
        return [(stage.first, stage.last, stage.in_flight) for stage in stages]

    def _is_one_machine(self, mix: NodeMix) -> bool:
        """Say whether the whole pipeline lies within a single machine that can run the job.

        `mix` has a pair for each kind of machine that is used: its index, and its number of stages.
        """
        if len(mix) > 1:
            return False
        index, stages = mix[0]
        width = self.recipe.data * self.recipe.tensor
        return index in self._stage_times and self._nodes[index].machines(stages, width) == 1

    def fastest_layout(self, mix: NodeMix, limit_s: float) -> tuple[float, Layout] | None:
        """Return the time for each token and the layout of the fastest pipeline on these machines.

        `mix` has a pair for each kind of machine: its index, and its number of stages. Return None if no order of the
        stages and split of the layers is faster than `limit_s` for each token.
        """
        times = self._stage_times
        if self._is_one_machine(mix):  # it needs no network, so it may beat the best-case `bounds`, which assume one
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
        """Return each stage's kind of machine, in an order that can run all the layers within `step_s`, or None.

        `mix` has a pair for each kind: its index, and its number of stages. The order matters, as the first and last
        stages have extra work, and earlier stages keep more micro-batches. Stages of one kind are always next to each
        other.
        """

        @cache
        def layers_taken(index: int, start: int, stages: int) -> float:
            """Return the most layers that `stages` pipeline stages on machines of the kind `index` can run in all.

            They begin at the position `start`. Return -inf if one of them has no time or no memory for any layer.
            """
            time, total = times[index], 0
            for first, last, in_flight in self._positions[start : start + stages]:
                layers_in_time = int((step_s - time.without_layers_s(first, last)) / time.layer_s)
                if layers_in_time < 1:
                    return -inf
                layers_in_memory = self._capacity.most_layers(self._usable_bytes[index], first, last, in_flight)
                if not layers_in_memory:
                    return -inf
                total += min(layers_in_time, layers_in_memory)
            return total

        @cache
        def best_order(unplaced: NodeMix, start: int) -> tuple[float, tuple[int, ...]]:
            """Order the `unplaced` kinds of machine, from the pipeline position `start` on, to run the most layers.

            Return that number of layers, and the kind of machine of each stage.
            """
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
        """Split the layers among the pipeline's stages, and return the time of a step and each stage's layers.

        `order` has each stage's kind of machine, as a key of `times`. Every stage begins with one layer. Each further
        layer goes to the stage that has memory for it and would finish it soonest.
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
