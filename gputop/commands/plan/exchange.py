"""The time that GPUs spend exchanging gradients, weights and activations, over the links that they have."""

from math import inf, log2
from typing import NamedTuple

from gputop.commands.plan.compute import Block, weight_bytes
from gputop.commands.plan.nodes import Node
from gputop.commands.plan.parameters import Exchanges
from gputop.estimate.memory.quantization import NF4_BYTES
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import compute_bytes

# No run is held back by NVLink or a network for long enough to fit these.
NVLINK_SHARE = 0.75  # of one direction's rate
NETWORK_SHARE = 0.8
LOCAL_LATENCY_S, NETWORK_LATENCY_S = 10e-6, 30e-6  # of a collective, for each doubling of its GPUs
PCIE_3_BYTES_PER_S = 15.75e9  # of 16 lanes; each generation doubles it
NEWEST_HOST_PCIE = 5
BACKWARD_SHARE = 2 / 3  # of a micro-batch's compute: only then are there gradients to send


class Bus(NamedTuple):
    bytes_per_s: float  # out of each GPU
    latency_s: float = LOCAL_LATENCY_S

    def gather_s(self, size_bytes: float, gpus: int) -> float:
        """Of an all-gather or a reduce-scatter. An all-reduce is one of each."""
        return size_bytes * (gpus - 1) / gpus / self.bytes_per_s + self.latency_s * log2(gpus) * (size_bytes > 0)


class Cost(NamedTuple):
    each_s: float  # for each micro-batch
    once_s: float  # for each optimizer step


def link_between(node: Node, gpus: int) -> str:
    """A bridge joins only two."""
    if node.link == "bridge":
        return "nvlink" if gpus <= 2 else "host" if node.card.desktop else "pcie"
    return node.link


def local_bus(node: Node, gpus: int, x: Exchanges) -> Bus:
    link = link_between(node, gpus)
    if link == "nvlink":
        return Bus(1e9 * (node.card.nvlink_gbs or 0) / 2 * NVLINK_SHARE)
    share, crowding = (x.host, x.host_crowding) if link == "host" else (x.pcie, x.pcie_crowding)
    slot = PCIE_3_BYTES_PER_S * 2 ** (min(node.card.pcie_gen or 4, NEWEST_HOST_PCIE) - 3)
    return Bus(slot * share / max(gpus / 2, 1) ** crowding)


def _network_bus(node: Node, sharers: int) -> Bus:
    return Bus(1e9 * node.network_gbits / 8 * NETWORK_SHARE / sharers, NETWORK_LATENCY_S)


def data_bus(node: Node, recipe: Recipe, x: Exchanges) -> Bus:
    """Each tensor rank has a ring of its own, which is as fast as its slowest hop."""
    width = recipe.data * recipe.tensor
    if width <= node.gpus:
        return local_bus(node, width, x)
    inside = local_bus(node, node.gpus, x).bytes_per_s if node.gpus > recipe.tensor else inf
    between = _network_bus(node, recipe.tensor)
    return between._replace(bytes_per_s=min(inside, between.bytes_per_s))


def _activation_bytes(hidden: int, recipe: Recipe) -> int:
    return recipe.batch * recipe.seq_len * hidden * compute_bytes(recipe)


def tensor_s(hidden: int, node: Node, recipe: Recipe, x: Exchanges) -> float:
    """A layer has two all-reduces in each direction, and nothing to hide them behind."""
    gather_s = local_bus(node, recipe.tensor, x).gather_s(_activation_bytes(hidden, recipe), recipe.tensor)
    return (2 + recipe.checkpointing) * 2 * 2 * gather_s


def handover_s(hidden: int, node: Node, recipe: Recipe, one_machine: bool, x: Exchanges) -> float:
    """A stage passes its activations on, and their gradients back."""
    if recipe.pipeline == 1:
        return 0
    sharers = min(recipe.data * recipe.tensor, node.gpus)
    bus = local_bus(node, recipe.gpus, x) if one_machine else _network_bus(node, sharers)
    return 2 * (_activation_bytes(hidden, recipe) / recipe.tensor / bus.bytes_per_s + bus.latency_s)


def replicated(block: Block, recipe: Recipe, bus: Bus, x: Exchanges) -> Cost:
    """A block's compute and update, with the part of its data-parallel exchanges that they do not hide."""
    compute_s, gpus = block.compute_s, recipe.data
    if gpus == 1:
        return Cost(compute_s, block.update_s)

    def exposed_s(exchange_s: float, behind_s: float) -> float:
        norm = 1 + x.overlap
        return float((exchange_s**norm + behind_s**norm) ** (1 / norm) - behind_s)

    backward_s = BACKWARD_SHARE * compute_s
    if recipe.sharding == "ddp":
        reduce_s = 2 * bus.gather_s(block.trained * weight_bytes(recipe), gpus)
        return Cost(compute_s, block.update_s + exposed_s(reduce_s, backward_s))
    half_s, update_s = bus.gather_s(block.trained * compute_bytes(recipe), gpus), block.update_s / gpus
    if recipe.sharding == "zero1":
        return Cost(compute_s, update_s + exposed_s(half_s, backward_s) + half_s)
    if recipe.sharding == "zero2":
        return Cost(compute_s + exposed_s(half_s, backward_s), update_s + half_s)
    size = NF4_BYTES if recipe.mode == "qlora" else compute_bytes(recipe)
    return Cost(compute_s + exposed_s(2 * bus.gather_s(block.parameters * size, gpus) + half_s, compute_s), update_s)


def waiting(gpus: int, x: Exchanges) -> float:
    """A factor on the step: each ends when the slowest GPU does."""
    return 1 + x.waiting * log2(gpus)
