"""The time of an optimizer step. The slowest stage of a pipeline sets the pace of all."""

from typing import NamedTuple

from gputop.commands.plan import compute
from gputop.commands.plan.exchange import Cost, data_bus, handover_s, replicated, tensor_s, waiting
from gputop.commands.plan.fitted import FITTED
from gputop.commands.plan.nodes import Layout, Node
from gputop.commands.plan.parameters import Fit
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

PIPELINE_SLACK = 1.05  # assumed: stages wait for each other at every micro-batch, and not once a step
CALIBRATION_ROUNDS = 100  # a few are enough, unless the exchanges take nearly all of the step


class Costs(NamedTuple):
    layer: Cost
    embedding: Cost
    output: Cost
    shared_output: Cost  # on the GPU that has the embedding too


class StageTime(NamedTuple):
    """A step takes a stage this long, in parts that add up."""

    layer_s: float
    handover_s: float
    first_s: float
    last_s: float

    def without_layers_s(self, first: bool, last: bool) -> float:
        return self.handover_s + first * self.first_s + last * self.last_s


class Predictor(NamedTuple):
    shape: Shape
    slowness: float = 1  # a factor on the compute, from a real run
    fit: Fit = FITTED

    def costs(self, node: Node, recipe: Recipe) -> Costs:
        """They are the same for any depth of pipeline."""
        shape, k, x = self.shape, self.fit.kernels, self.fit.exchanges
        rate, bus = compute.rates(node.card, recipe.precision, k), data_bus(node, recipe, x)

        def cost(block: compute.Block, more_s: float = 0) -> Cost:
            compute_s, update_s = block.compute_s * self.slowness + more_s, block.update_s * self.slowness
            return replicated(compute.Block(compute_s, block.parameters, block.trained, update_s), recipe, bus, x)

        return Costs(
            cost(compute.layer(shape, recipe, rate, k), tensor_s(shape.hidden, node, recipe, x)),
            cost(compute.embedding(shape, recipe, rate, k)),
            *(cost(compute.output(shape, recipe, rate, k, shares)) for shares in (False, shape.tied)),
        )

    def stage_time(self, node: Node, recipe: Recipe, one_machine: bool, costs: Costs) -> StageTime:
        """While the pipeline fills and drains, a stage idles for one turn of each other stage."""
        x = self.fit.exchanges
        turns = recipe.accumulation + recipe.pipeline - 1
        factor = waiting(recipe.gpus, x) * (PIPELINE_SLACK if recipe.pipeline > 1 else 1)
        handover = Cost(handover_s(self.shape.hidden, node, recipe, one_machine, x), 0)
        parts = costs.layer, handover, costs.embedding, costs.output if recipe.pipeline > 1 else costs.shared_output
        return StageTime(*[factor * (turns * each_s + once_s) for each_s, once_s in parts])

    def least_token_s(self, node: Node, job: Recipe) -> float:
        """No layout spends less GPU time on a token: this is of the layers alone, at an endless batch."""
        recipe, k = job._replace(batch=10**9, checkpointing=False, tensor=1), self.fit.kernels
        layer = compute.layer(self.shape, recipe, compute.rates(node.card, job.precision, k), k)
        return self.slowness * self.shape.layers * layer.compute_s / recipe.batch / recipe.seq_len

    def step_s(self, layout: Layout) -> float:
        recipe, alone = layout.recipe, layout.machines == 1
        times = {node: self.stage_time(node, recipe, alone, self.costs(node, recipe)) for node in layout.nodes}
        return max(
            times[node].layer_s * stage.layers + times[node].without_layers_s(stage.first, stage.last)
            for node, stage in zip(layout.nodes, layout.stages)
        )

    def tokens_per_s(self, layout: Layout) -> float:
        return layout.global_batch * layout.recipe.seq_len / self.step_s(layout)

    def exchange_share(self, layout: Layout) -> float:
        """Of a step: what it would save if moving data between GPUs took no time."""
        free = {
            node: node._replace(card=node.card._replace(nvlink_gbs=1e12), link="nvlink", network_gbits=1e12)
            for node in layout.nodes
        }
        return 1 - self.step_s(layout._replace(nodes=tuple(map(free.__getitem__, layout.nodes)))) / self.step_s(layout)

    def calibrated(self, layout: Layout, tokens_per_s: float) -> "Predictor":
        """The compute is scaled until that layout is predicted to run as it did. The links stay as they are."""
        found = self
        for _ in range(CALIBRATION_ROUNDS):
            if abs((ratio := found.tokens_per_s(layout) / tokens_per_s) - 1) < 1e-5:
                break
            found = found._replace(slowness=found.slowness * ratio)
        return found
