"""Define which layouts the search considers: their parallelism, micro-batches, sharding and mixes of nodes."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from typing import NamedTuple

from gputop.commands.plan.layout import BOARD_GPUS, Node
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

MOST_STAGES = 16  # the deepest pipelines in use
MOST_NODE_KINDS = 4  # in one pipeline
LARGEST_MICRO_BATCH = 512
BATCH_TOLERANCE = 0.1  # a default global batch may be off by this share, so that 3 or 24 GPUs can divide it
SHARDINGS = ("ddp", "zero1", "zero2", "zero3")
PIPELINE_SHARDINGS = ("ddp", "zero1")  # the others would communicate for every micro-batch, and no trainer offers that

NodeMix = tuple[tuple[int, int], ...]  # pairs of a node's index in the search space and its number of stages


class FixedSettings(NamedTuple):
    """The settings that the user's flags fix. The search chooses each that is None."""

    gpus: int | None = None
    batch: int | None = None
    accumulation: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    sharding: str | None = None
    checkpointing: bool | None = None

    @property
    def checkpointing_choices(self) -> tuple[bool, ...]:
        """Return the values of checkpointing to try, off first."""
        return (False, True) if self.checkpointing is None else (self.checkpointing,)


class SearchSpace(NamedTuple):
    """A job, the machines that it may use, and the limits on its layout.

    A layout's depth is its number of pipeline stages, and its width is the number of GPUs in each stage.
    """

    job: Recipe  # its mode, precision, sequence length and so on; the search sets its batch and its parallelism
    nodes: tuple[Node, ...]
    global_batch: int
    exact_batch: bool = False  # the user gave the global batch
    fixed: FixedSettings = FixedSettings()
    most_gpus: float = inf
    rented_sizes: bool = False  # only as clouds rent them: 1, 2 or 4 GPUs, or whole boards, and all of one kind
    in_dollars: bool = True  # or else layouts are compared by GPU-hours
    most_usd_per_hour: float = inf

    def per_hour(self, node: Node, stages: int, width: int) -> float:
        """Return the hourly price of `stages` pipeline stages of `width` GPUs each, on one kind of machine.

        Where plans are compared by GPU-hours and not in dollars, the price is the number of GPUs.
        """
        if not self.in_dollars:
            return stages * width
        assert node.price
        return node.price.usd_per_hour * node.paid_gpus(stages, width)

    def allows_gpus(self, gpus: int) -> bool:
        """Say whether a layout may have this many GPUs in all."""
        if self.fixed.gpus:
            return gpus == self.fixed.gpus
        can_be_rented = BOARD_GPUS % gpus == 0 or gpus % BOARD_GPUS == 0  # 1, 2 or 4 GPUs, or whole 8-GPU machines
        return gpus <= self.most_gpus and (can_be_rented or not self.rented_sizes)

    def allows_mix(self, mix: NodeMix, most_stages: Sequence[int], kinds_to_come: int) -> bool:
        """Say whether the search tries this mix of machines, which will get at least `kinds_to_come` more kinds.

        `mix` has a pair for each kind of machine: its index, and its number of pipeline stages. An inventory of many
        kinds has too many mixes to try them all. There, a mix of three or more kinds must run as many stages on each
        kind as it can, which is its entry in `most_stages`.
        """
        if len(self.nodes) <= MOST_NODE_KINDS or len(mix) + kinds_to_come <= 2:
            return True
        return all(stages == most_stages[index] for index, stages in mix)

    def widths(self) -> range:
        """Return the numbers of GPUs that a pipeline stage may have. Its GPUs are all in one kind of machine."""
        return range(1, int(min(max(node.gpus * node.copies for node in self.nodes), self.most_gpus)) + 1)

    def depths(self, shape: Shape, width: int) -> list[int]:
        """Return the numbers of stages that a pipeline may have, if each stage has `width` GPUs."""
        kinds = 1 if self.rented_sizes else MOST_NODE_KINDS
        available_stages = sum(sorted(node.most_stages(width) for node in self.nodes)[-kinds:])
        deepest = min(shape.layers, available_stages)
        depths = [self.fixed.pipeline] if self.fixed.pipeline else range(1, MOST_STAGES + 1)
        return [depth for depth in depths if depth <= deepest and self.allows_gpus(depth * width)]

    def recipes(self, shape: Shape, width: int, pipelined: bool) -> Iterator[Recipe]:
        """Yield every set of job settings to try for pipeline stages of `width` GPUs, the simplest first.

        If `pipelined`, their `pipeline` is 2, as a placeholder for any number of stages above one.
        """
        for tensor in [self.fixed.tensor] if self.fixed.tensor else _tensor_parallel_sizes(shape, self.job):
            replicas, left_over = divmod(width, tensor)
            if left_over:
                continue
            for sharding, checkpointing, (batch, accumulation) in product(
                self._shardings(replicas, pipelined), self.fixed.checkpointing_choices, self.batches(replicas)
            ):
                yield self.job._replace(
                    batch=batch,
                    accumulation=accumulation,
                    checkpointing=checkpointing,
                    data=replicas,
                    tensor=tensor,
                    pipeline=2 if pipelined else 1,
                    sharding=sharding,
                )

    def _shardings(self, replicas: int, pipelined: bool) -> list[str]:
        """Return the kinds of sharding to try. A single replica has nothing to shard across."""
        if replicas == 1:
            return ["ddp"]
        possible = PIPELINE_SHARDINGS if pipelined else SHARDINGS
        return [sharding for sharding in possible if not self.fixed.sharding or sharding == self.fixed.sharding]

    def batches(self, replicas: int) -> Iterator[tuple[int, int]]:
        """Yield each micro-batch and number of accumulation steps that make the global batch on this many replicas.

        The micro-batches tried are the powers of two, and whatever divides one replica's share.
        """
        fixed, wanted = self.fixed, self.global_batch
        sizes = (n for n in range(1, LARGEST_MICRO_BATCH + 1) if n.bit_count() == 1 or wanted % (n * replicas) == 0)
        tolerance = BATCH_TOLERANCE * wanted
        if self.exact_batch:
            tolerance = 0
        elif fixed.accumulation or (fixed.batch and fixed.gpus):  # the user's flags outrank the default global batch
            tolerance = inf
        for batch in [fixed.batch] if fixed.batch else sizes:
            accumulation = fixed.accumulation or max(round(wanted / replicas / batch), 1)
            if abs(batch * accumulation * replicas - wanted) <= tolerance:
                yield batch, accumulation


def _tensor_parallel_sizes(shape: Shape, job: Recipe) -> list[int]:
    """Return the possible tensor-parallel sizes: those, up to one machine's GPUs, that divide the model's heads."""
    if job.mode == "qlora":  # 4-bit weights are packed, and cannot be split
        return [1]
    return [size for size in range(1, BOARD_GPUS + 1) if shape.heads % size == 0 and shape.kv_heads % size == 0]


def tensor_groups_fit(node: Node, recipe: Recipe) -> bool:
    """Say whether each group of GPUs that share a layer lies within one machine."""
    return recipe.data * recipe.tensor <= node.gpus or node.gpus % recipe.tensor == 0
