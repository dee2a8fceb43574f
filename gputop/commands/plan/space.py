"""Which layouts are considered: the degrees, micro-batches and shardings, and how many stages of each node."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf
from typing import NamedTuple

from gputop.commands.plan.nodes import BOARD_GPUS, Node
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.shape import Shape

MOST_STAGES = 16  # the deepest pipelines in use
MOST_KINDS = 4  # of node in one pipeline
LARGEST_BATCH = 512
BATCH_TOLERANCE = 0.1  # a global batch that nobody asked for may be off by this, so that 3 or 24 GPUs can share it
SHARDINGS = ("ddp", "zero1", "zero2", "zero3")
PIPELINE_SHARDINGS = ("ddp", "zero1")  # the others would exchange for every micro-batch, and no trainer offers that


class Pins(NamedTuple):
    """What the user has settled. None is searched."""

    gpus: int | None = None
    batch: int | None = None
    accumulation: int | None = None
    tensor: int | None = None
    pipeline: int | None = None
    sharding: str | None = None
    checkpointing: bool | None = None


class Space(NamedTuple):
    job: Recipe  # its mode, precision, length and so on; not its batch or its degrees
    nodes: tuple[Node, ...]
    global_batch: int
    exact_batch: bool = False
    pins: Pins = Pins()
    most_gpus: float = inf
    rented_sizes: bool = False  # 1, 2 or 4 GPUs, or whole boards, and all of one kind
    in_dollars: bool = True  # or else in GPU-hours
    most_usd_per_hour: float = inf

    def per_hour(self, node: Node, stages: int, width: int) -> float:
        if not self.in_dollars:
            return stages * width
        assert node.price
        return node.price.usd_per_hour * node.paid_gpus(stages, width)

    def allows(self, gpus: int) -> bool:
        if self.pins.gpus:
            return gpus == self.pins.gpus
        is_let = BOARD_GPUS % gpus == 0 or gpus % BOARD_GPUS == 0
        return gpus <= self.most_gpus and (is_let or not self.rented_sizes)

    def may_mix(self, mix: Sequence[tuple[int, int]], most: Sequence[int], to_come: int) -> bool:
        """Many kinds have too many mixes to try, so more than two of them are then each used in full."""
        few = len(self.nodes) <= MOST_KINDS or len(mix) + to_come <= 2
        return few or all(stages == most[index] for index, stages in mix)

    def widths(self) -> range:
        """How many GPUs a stage may have."""
        return range(1, int(min(max(node.gpus * node.copies for node in self.nodes), self.most_gpus)) + 1)

    def depths(self, shape: Shape, width: int) -> list[int]:
        counts = sorted(node.most_stages(width) for node in self.nodes)
        most = min(shape.layers, sum(counts[-1 if self.rented_sizes else -MOST_KINDS :]))
        depths = [self.pins.pipeline] if self.pins.pipeline else range(1, MOST_STAGES + 1)
        return [depth for depth in depths if depth <= most and self.allows(depth * width)]

    def recipes(self, shape: Shape, width: int, pipelined: bool) -> Iterator[Recipe]:
        """The simplest first. `pipeline` is 1 or 2, and stands for any depth."""
        pins = self.pins
        for tensor in [pins.tensor] if pins.tensor else _tensor_degrees(shape, self.job):
            data, rest = divmod(width, tensor)
            if rest:
                continue
            shardings: tuple[str, ...] = ("ddp",) if data == 1 else PIPELINE_SHARDINGS if pipelined else SHARDINGS
            if pins.sharding and data > 1:
                shardings = tuple(each for each in shardings if each == pins.sharding)
            switches = (False, True) if pins.checkpointing is None else (pins.checkpointing,)
            for sharding, checkpointing, (batch, passes) in product(shardings, switches, self.batches(data)):
                yield self.job._replace(
                    batch=batch,
                    accumulation=passes,
                    checkpointing=checkpointing,
                    data=data,
                    tensor=tensor,
                    pipeline=1 + pipelined,
                    sharding=sharding,
                )

    def batches(self, data: int) -> Iterator[tuple[int, int]]:
        """Micro-batches, each with how many make a step: powers of two, and whatever divides a replica's share."""
        pins, wanted = self.pins, self.global_batch
        sizes = (n for n in range(1, LARGEST_BATCH + 1) if n.bit_count() == 1 or wanted % (n * data) == 0)
        is_free = not self.exact_batch and (pins.accumulation or (pins.batch and pins.gpus))
        for batch in [pins.batch] if pins.batch else sizes:
            passes = pins.accumulation or max(round(wanted / data / batch), 1)
            if is_free or abs(batch * passes * data - wanted) <= BATCH_TOLERANCE * wanted * (not self.exact_batch):
                yield batch, passes


def _tensor_degrees(shape: Shape, job: Recipe) -> list[int]:
    """4-bit weights are packed, and cannot be split."""
    degrees = range(1, 1 + (1 if job.mode == "qlora" else BOARD_GPUS))
    return [n for n in degrees if shape.heads % n == 0 and shape.kv_heads % n == 0]


def takes_tensor(node: Node, recipe: Recipe) -> bool:
    """GPUs that share a layer are in one machine."""
    return recipe.data * recipe.tensor <= node.gpus or node.gpus % recipe.tensor == 0
