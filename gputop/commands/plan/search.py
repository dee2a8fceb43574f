"""Search for the Pareto front of time against cost. The result is exact, though most layouts are never tried.

A mix of nodes has a price, and the front so far says how fast it must be to count at that price. Each stage can take
only so many layers in that time and in its memory. If those do not add up to the model, the mix is skipped.
"""

from bisect import bisect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from math import inf
from typing import NamedTuple

from gputop.commands.plan.layout import Layout
from gputop.commands.plan.pipeline_split import TIE_FACTOR, PipelineSplitter, RecipeCosts, StageBound, may_beat
from gputop.commands.plan.search_space import MOST_NODE_KINDS, NodeMix, SearchSpace
from gputop.commands.plan.step_time import SpeedModel

NO_LIMIT_S = 1e12  # a time that any layout beats; infinity cannot be divided into whole layers


class FrontPoint(NamedTuple):
    """A way to run the job that is on the Pareto front of time against cost, with its speed and its hourly price."""

    token_s: float  # the time for each token
    per_hour: float  # dollars, or GPUs where layouts are compared by GPU-hours
    layout: Layout

    @property
    def spend(self) -> float:
        """Return a figure that is proportional to the cost of a token: its time, times the hourly price."""
        return self.token_s * self.per_hour


class ParetoFront:
    """The layouts so far that no other beats in both time and cost."""

    def __init__(self) -> None:
        self.points: list[FrontPoint] = []  # from the fastest to the cheapest, and so by falling hourly price
        self._negated_prices: list[float] = []  # in rising order, for bisect

    def time_to_beat_s(self, per_hour: float) -> float:
        """Return the time for each token that a layout at this hourly price must be under to join the Pareto front."""
        index = bisect(self._negated_prices, -per_hour)
        # The points from `index` on have a lower hourly price, so it must be faster than they are. The points before
        # have a higher one, so it must cost less for each token. TIE_FACTOR, just under 1, keeps a tie out.
        to_be_faster_s = self.points[index].token_s if index < len(self.points) else NO_LIMIT_S
        to_be_cheaper_s = self.points[index - 1].spend / per_hour if index else inf
        return TIE_FACTOR * min(to_be_faster_s, to_be_cheaper_s)

    def add(self, new: FrontPoint) -> None:
        """Add a point to the Pareto front, and drop the points that are neither faster nor cheaper than it.

        TIE_FACTOR is just under 1, so that a difference as small as a rounding error does not keep a point.
        """
        kept = [
            old for old in self.points if old.token_s < new.token_s * TIE_FACTOR or old.spend < new.spend * TIE_FACTOR
        ]
        self.points = sorted([*kept, new], key=lambda point: point.token_s)
        self._negated_prices = [-point.per_hour for point in self.points]


def _best_of(bounds: Sequence[StageBound]) -> StageBound:
    """Combine several best cases for a pipeline stage into one that none of them can beat."""
    layer_s, transfer_s, output_s, layers_in_memory = zip(*bounds)
    return StageBound(min(layer_s), min(transfer_s), min(output_s), max(layers_in_memory))


class _MixSearch:
    """Searches the mixes of machines for one number of pipeline stages and of GPUs in each, by branch and bound.

    A mix is a tuple of pairs: the index of a kind of machine (a node), and the number of stages that run on that kind.
    Each layout that belongs on the Pareto front is added to it.
    """

    def __init__(
        self, front: ParetoFront, space: SearchSpace, splitters: Sequence[PipelineSplitter], width: int, layers: int
    ) -> None:
        """Tabulate, for each kind of machine (node), what the branch-and-bound search needs to prune by.

        That is a pipeline stage's best-case times, how many stages the machines can run, and the hourly price of each
        number of stages. `splitters` has one entry for each set of job settings to try, `width` is the GPUs in a stage,
        and `layers` is the model's number of layers.
        """
        self._front, self._space, self._splitters, self._layers = front, space, splitters, layers
        self._depth = splitters[0].recipe.pipeline
        self._most_kinds = 1 if space.rented_sizes else MOST_NODE_KINDS
        # The next three lists are indexed like the nodes.
        self._bounds = [_best_of(bounds) for bounds in zip(*(splitter.bounds for splitter in splitters))]
        self._most_stages = [
            node.most_stages(width) if bound.layers_in_memory else 0 for node, bound in zip(space.nodes, self._bounds)
        ]
        self._price_by_stages = [
            [space.per_hour(node, stages, width) for stages in range(min(most, self._depth) + 1)]
            for node, most in zip(space.nodes, self._most_stages)
        ]
        usable = (index for index, most in enumerate(self._most_stages) if most)
        self._fastest_first = sorted(usable, key=lambda index: self._bounds[index].layer_s)
        prices = [space.per_hour(space.nodes[i]._replace(paid_whole=False), 1, width) for i in self._fastest_first]
        # For each position in `_fastest_first`, the lowest price of a stage on that kind of machine or a slower one.
        self._cheapest_stage_from = [min(prices[rank:]) for rank in range(len(prices))]

    def run(self) -> None:
        """Try each mix of machines that can supply the stages, and add to the Pareto front the layouts that improve it.

        A mix has a pair for each kind of machine: its index, and its number of stages. Each splitter finds the fastest
        layout on it for one set of job settings.
        """
        for mix, per_hour in self._completions(mix=(), per_hour=0, stages_left=self._depth, first_rank=0):
            if per_hour > self._space.most_usd_per_hour:
                continue
            limit_s = self._front.time_to_beat_s(per_hour)
            # The best-case bounds assume a network. A mix of one kind may be a single machine, and so is not pruned.
            if len(mix) > 1 and not may_beat(self._bounds, mix, limit_s, self._layers):
                continue
            for splitter in self._splitters:
                if fastest := splitter.fastest_layout(mix, limit_s):
                    token_s, layout = fastest
                    self._front.add(FrontPoint(token_s, per_hour, layout))
                    limit_s = token_s * TIE_FACTOR

    def _is_hopeless(self, mix: NodeMix, per_hour: float, stages_left: int, rank: int) -> bool:
        """Say whether a partial pipeline cannot reach the Pareto front, however its `stages_left` stages are added.

        `mix` has its stages so far, as pairs of a kind of machine and a number, and `per_hour` their price. The rest
        must come from `self._fastest_first[rank:]`. Each is given the best speed and the lowest price of any of those
        kinds.
        """
        limit_s = self._front.time_to_beat_s(per_hour + stages_left * self._cheapest_stage_from[rank])
        layers_a_stage = max(self._bounds[index].most_layers(limit_s) for index in self._fastest_first[rank:])
        layers_left = self._layers - stages_left * layers_a_stage
        return layers_a_stage < 1 or not may_beat(self._bounds, mix, limit_s, layers_left, has_last=False)

    def _completions(
        self, mix: NodeMix, per_hour: float, stages_left: int, first_rank: int
    ) -> Iterator[tuple[NodeMix, float]]:
        """Yield each way to add `stages_left` stages to a partial pipeline, with the hourly price of the whole.

        `mix` has its stages so far, as pairs of the index of a kind of machine and a number of stages, and `per_hour`
        their price. Kinds are added in the order of `self._fastest_first`, from `first_rank` on, so that no mix comes
        twice.
        """
        most_stages, further_kinds = self._most_stages, self._most_kinds - len(mix) - 1
        for rank, index in enumerate(self._fastest_first[first_rank:], first_rank):
            if mix and self._is_hopeless(mix, per_hour, stages_left, rank):
                return
            # Either this kind of machine runs all the remaining stages,
            prices, whole_mix = self._price_by_stages[index], (*mix, (index, stages_left))
            if most_stages[index] >= stages_left and self._space.allows_mix(whole_mix, most_stages, kinds_to_come=0):
                yield whole_mix, per_hour + prices[stages_left]
            if not further_kinds:
                continue
            # or it runs some, and leaves no more than the slower kinds can run.
            slower_stages = sum(sorted(most_stages[i] for i in self._fastest_first[rank + 1 :])[-further_kinds:])
            fewest, most = max(stages_left - slower_stages, 1), min(most_stages[index], stages_left - 1)
            for stages in range(most, fewest - 1, -1):
                longer_mix = (*mix, (index, stages))
                if self._space.allows_mix(longer_mix, most_stages, kinds_to_come=1):
                    yield from self._completions(longer_mix, per_hour + prices[stages], stages_left - stages, rank + 1)


def _promising_nodes(
    front: ParetoFront, space: SearchSpace, least_gpu_s: Sequence[float], depth: int, width: int
) -> list[int]:
    """Return the indexes of the kinds of machine worth trying for `depth` pipeline stages of `width` GPUs each.

    The user's own machines can be mixed, so any that can run one stage is tried. Rented kinds are never mixed, so each
    must supply all the stages, and be able to reach the Pareto front. `least_gpu_s` has each kind's lower bound on the
    GPU-seconds for a token.
    """
    if not space.rented_sizes:
        return [index for index, node in enumerate(space.nodes) if node.most_stages(width)]
    return [
        index
        for index, node in enumerate(space.nodes)
        if node.most_stages(width) >= depth
        and least_gpu_s[index] / depth / width < front.time_to_beat_s(space.per_hour(node, depth, width))
    ]


def search(
    space: SearchSpace,
    speed_model: SpeedModel,
    show_progress: Callable[[float], None] | None = None,
    stop_at_first: bool = False,
) -> list[FrontPoint]:
    """Return the Pareto front of the ways to run the job, from the fastest to the cheapest, or [] if nothing fits.

    Every number of pipeline stages (`depth`) is tried with every number of GPUs in a stage (`width`). `show_progress`
    is called with the share that is done. With `stop_at_first`, the search ends once anything fits in memory.
    """
    front, shape = ParetoFront(), speed_model.shape

    @cache
    def recipe_costs(width: int, pipelined: bool) -> list[RecipeCosts]:
        """Return a cache of times and memory for each set of job settings that suits stages of `width` GPUs."""
        return [RecipeCosts(recipe, space.nodes, speed_model) for recipe in space.recipes(shape, width, pipelined)]

    least_gpu_s = [speed_model.least_gpu_s_per_token(node, space.job) for node in space.nodes]
    sizes = sorted((depth, width) for width in space.widths() for depth in space.depths(shape, width))
    for done, (depth, width) in enumerate(sizes):  # the simplest come first, and so win a tie
        if indexes := _promising_nodes(front, space, least_gpu_s, depth, width):
            candidates = recipe_costs(width, pipelined=depth > 1)
            # `block_times` is None for a kind of machine that cannot run those settings.
            runnable = [costs for costs in candidates if any(map(costs.block_times, indexes))]
            if runnable:
                splitters = [PipelineSplitter(costs, depth, indexes) for costs in runnable]
                _MixSearch(front, space, splitters, width, shape.layers).run()
        if stop_at_first and front.points:
            break
        if show_progress:
            show_progress(done / len(sizes))
    return front.points


def anything_fits(space: SearchSpace, speed_model: SpeedModel) -> bool:
    """Say whether the space has any layout that fits in memory and in the hourly budget."""
    return bool(search(space, speed_model, stop_at_first=True))
