"""Predict the time of an optimizer step for a layout. The slowest stage of a pipeline sets the pace of all."""

from typing import NamedTuple

from gputop.commands.plan.communication_time import (
    BlockTime,
    data_parallel_time,
    pipeline_transfer_s,
    replica_interconnect,
    straggler_factor,
    tensor_parallel_s,
)
from gputop.commands.plan.layout import Layout, Node
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape
from gputop.estimate.training.coefficients import Coefficients
from gputop.estimate.training.compute_time import Block, embedding_block, gpu_rates, layer_block, output_block
from gputop.estimate.training.fitted import FITTED

PIPELINE_SLACK = 1.05  # assumed: stages wait for each other at every micro-batch, and not once a step
CALIBRATION_ROUNDS = 100  # a few are enough, unless communication takes nearly all of the step
CALIBRATION_TOLERANCE = 1e-5  # of the measured speed
HUGE_BATCH = 10**9  # at this size, launching kernels and reading weights cost next to nothing for each token
HUGE_BANDWIDTH = 1e12  # in GB/s or Gbit/s: a link so fast takes no time


class BlockTimes(NamedTuple):
    """The times of each part of a model, on one kind of machine with one set of job settings."""

    layer: BlockTime
    embedding: BlockTime
    output: BlockTime
    output_beside_embedding: BlockTime  # on a GPU that has both, and so holds a tied matrix only once


class StageTime(NamedTuple):
    """The parts of the time that a pipeline stage takes for one optimizer step."""

    layer_s: float  # for each of its layers
    transfer_s: float  # to and from its neighbours
    embedding_s: float  # if it is the first stage
    output_s: float  # if it is the last stage

    def without_layers_s(self, first: bool, last: bool) -> float:
        """Return the time of everything but the layers, for a stage that may be the first, the last or both."""
        return self.transfer_s + (self.embedding_s if first else 0) + (self.output_s if last else 0)


class SpeedModel(NamedTuple):
    """Predicts how fast one model trains on any layout of GPUs."""

    shape: Shape
    compute_factor: float = 1  # multiplies every compute time; calibration sets it from a real run
    coefficients: Coefficients = FITTED

    def block_times(self, node: Node, recipe: Recipe) -> BlockTimes:
        """Return the times of a layer, the embedding and the output on one kind of machine, with their communication.

        They are the same for any number of pipeline stages.
        """
        shape, kernels, communication = self.shape, self.coefficients.kernels, self.coefficients.communication
        rates = gpu_rates(node.card, recipe.precision, kernels)
        interconnect = replica_interconnect(node, recipe, communication)

        def time_of(block: Block, all_reduces_s: float = 0) -> BlockTime:
            """Return the time of one part of the model, after calibration and with its communication.

            `all_reduces_s` is the time of its tensor-parallel all-reduces, which calibration does not scale.
            """
            compute_s = block.compute_s * self.compute_factor + all_reduces_s
            scaled = Block(compute_s, block.parameters, block.trained_parameters, block.update_s * self.compute_factor)
            return data_parallel_time(scaled, recipe, interconnect, communication)

        all_reduces_s = tensor_parallel_s(shape.hidden, node, recipe, communication)
        return BlockTimes(
            layer=time_of(layer_block(shape, recipe, rates, kernels), all_reduces_s),
            embedding=time_of(embedding_block(shape, recipe, rates, kernels)),
            output=time_of(output_block(shape, recipe, rates, kernels, shares_embedding=False)),
            output_beside_embedding=time_of(output_block(shape, recipe, rates, kernels, shape.has_tied_output)),
        )

    def stage_time(self, node: Node, recipe: Recipe, on_one_machine: bool, blocks: BlockTimes) -> StageTime:
        """Return the parts of a pipeline stage's time for one optimizer step.

        `on_one_machine` says that all the stages are in one machine, so that no transfer uses the network.
        """
        communication, is_pipelined = self.coefficients.communication, recipe.pipeline > 1
        # While the pipeline fills and drains, a stage idles for one micro-batch of each other stage.
        time_slots = recipe.accumulation + recipe.pipeline - 1
        waiting_factor = straggler_factor(recipe.gpus, communication) * (PIPELINE_SLACK if is_pipelined else 1)
        transfer = BlockTime(pipeline_transfer_s(self.shape.hidden, node, recipe, on_one_machine, communication), 0)
        output = blocks.output if is_pipelined else blocks.output_beside_embedding
        parts = blocks.layer, transfer, blocks.embedding, output
        return StageTime(*[waiting_factor * (time_slots * part.per_micro_batch_s + part.per_step_s) for part in parts])

    def least_gpu_s_per_token(self, node: Node, job: Recipe) -> float:
        """Return a lower bound on the GPU-seconds that any layout spends on a token: the layers at a huge batch."""
        recipe, kernels = job._replace(batch=HUGE_BATCH, checkpointing=False, tensor=1), self.coefficients.kernels
        layer = layer_block(self.shape, recipe, gpu_rates(node.card, job.precision, kernels), kernels)
        return self.compute_factor * self.shape.layers * layer.compute_s / recipe.batch / recipe.seq_len

    def step_s(self, layout: Layout) -> float:
        """Return the time of one optimizer step, which is that of the slowest stage."""
        recipe, on_one_machine = layout.recipe, layout.machines == 1
        times = {
            node: self.stage_time(node, recipe, on_one_machine, self.block_times(node, recipe)) for node in layout.nodes
        }
        return max(
            times[node].layer_s * stage.layers + times[node].without_layers_s(stage.first, stage.last)
            for node, stage in zip(layout.nodes, layout.stages)
        )

    def tokens_per_s(self, layout: Layout) -> float:
        return layout.global_batch * layout.recipe.seq_len / self.step_s(layout)

    def communication_share(self, layout: Layout) -> float:
        """Return the share of a step that would be saved if every link had unlimited bandwidth."""
        ideal_nodes = tuple(
            node._replace(
                card=node.card._replace(nvlink_gbs=HUGE_BANDWIDTH), link="nvlink", network_gbits=HUGE_BANDWIDTH
            )
            for node in layout.nodes
        )
        return 1 - self.step_s(layout._replace(nodes=ideal_nodes)) / self.step_s(layout)

    def calibrated(self, layout: Layout, tokens_per_s: float) -> "SpeedModel":
        """Return a copy whose compute is scaled so that it predicts this measured speed. The links are not scaled."""
        model = self
        for _ in range(CALIBRATION_ROUNDS):
            predicted_over_measured = model.tokens_per_s(layout) / tokens_per_s
            if abs(predicted_over_measured - 1) < CALIBRATION_TOLERANCE:
                break
            model = model._replace(compute_factor=model.compute_factor * predicted_over_measured)
        return model
