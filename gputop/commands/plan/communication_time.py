"""Predict how long GPUs spend sending each other gradients, weights and activations, over the links that they have."""

from math import inf, log2
from typing import NamedTuple

from gputop.commands.plan.layout import Node
from gputop.estimate.memory.quantization import NF4_BYTES
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import matmul_element_bytes, stored_bytes
from gputop.estimate.training.coefficients import CommunicationCoefficients
from gputop.estimate.training.compute_time import Block, forward_passes

# These are assumed: no published run is limited by NVLink or a network for long enough to fit them.
NVLINK_SHARE = 0.75  # of one direction's rate
NETWORK_SHARE = 0.8
LOCAL_LATENCY_S, NETWORK_LATENCY_S = 10e-6, 30e-6  # of a collective, for each doubling of its GPUs
PCIE_3_BYTES_PER_S = 15.75e9  # of 16 lanes; each generation doubles it
USUAL_PCIE, NEWEST_HOST_PCIE = 4, 5  # generations: where the catalog has none, and the most that hosts offer
BACKWARD_SHARE = 2 / 3  # of a micro-batch's compute: only then are there gradients to send


class Interconnect(NamedTuple):
    """The bandwidth and latency that a group of GPUs has for a collective."""

    bytes_per_s: float  # out of each GPU
    latency_s: float = LOCAL_LATENCY_S

    def all_gather_s(self, size_bytes: float, gpus: int) -> float:
        """Return the time of a ring all-gather. A reduce-scatter takes as long, and an all-reduce is one of each."""
        if not size_bytes:
            return 0
        return size_bytes * (gpus - 1) / gpus / self.bytes_per_s + self.latency_s * log2(gpus)


class BlockTime(NamedTuple):
    """The time that a part of the model adds to an optimizer step."""

    per_micro_batch_s: float
    per_step_s: float


def link_between(node: Node, gpus: int) -> str:
    """Return the link that this many GPUs of a machine use: "nvlink", "pcie", or "host" (PCIe without peer-to-peer).

    An NVLink bridge joins only two GPUs, so more than two communicate over PCIe.
    """
    if node.link != "bridge":
        return node.link
    if gpus <= 2:
        return "nvlink"
    return "host" if node.card.desktop else "pcie"


def _local_interconnect(node: Node, gpus: int, fitted: CommunicationCoefficients) -> Interconnect:
    """Return the interconnect between this many GPUs within one machine."""
    link = link_between(node, gpus)
    if link == "nvlink":
        one_direction_bytes_per_s = 1e9 * (node.card.nvlink_gbs or 0) / 2
        return Interconnect(one_direction_bytes_per_s * NVLINK_SHARE)
    # Two GPUs reach a fitted share of the PCIe slot's rate. With more pairs of GPUs it falls, by a fitted exponent.
    share, crowding = fitted.pcie_share, fitted.pcie_crowding
    if link == "host":  # PCIe without peer-to-peer transfers
        share, crowding = fitted.host_share, fitted.host_crowding
    generation = min(node.card.pcie_gen or USUAL_PCIE, NEWEST_HOST_PCIE)
    slot_bytes_per_s, pairs = PCIE_3_BYTES_PER_S * 2 ** (generation - 3), max(gpus / 2, 1)
    return Interconnect(slot_bytes_per_s * share / pairs**crowding)


def _network_interconnect(node: Node, streams: int) -> Interconnect:
    """Return the interconnect between machines, for each of this many streams that share a machine's network."""
    return Interconnect(1e9 * node.network_gbits / 8 * NETWORK_SHARE / streams, NETWORK_LATENCY_S)


def replica_interconnect(node: Node, recipe: Recipe, fitted: CommunicationCoefficients) -> Interconnect:
    """Return the interconnect between data-parallel replicas.

    Each tensor-parallel rank has a ring of its own, which is as fast as its slowest hop.
    """
    stage_gpus = recipe.data * recipe.tensor
    if stage_gpus <= node.gpus:
        return _local_interconnect(node, stage_gpus, fitted)
    has_local_hops = node.gpus > recipe.tensor
    local_bytes_per_s = _local_interconnect(node, node.gpus, fitted).bytes_per_s if has_local_hops else inf
    network = _network_interconnect(node, recipe.tensor)
    return network._replace(bytes_per_s=min(local_bytes_per_s, network.bytes_per_s))


def _activation_bytes(hidden: int, recipe: Recipe) -> int:
    """Return the bytes that one micro-batch passes from a layer to the next."""
    return recipe.batch * recipe.seq_len * hidden * matmul_element_bytes(recipe)


def tensor_parallel_s(hidden: int, node: Node, recipe: Recipe, fitted: CommunicationCoefficients) -> float:
    """Return the time of one layer's tensor-parallel all-reduces on a micro-batch. No compute can hide them."""
    interconnect = _local_interconnect(node, recipe.tensor, fitted)
    all_reduce_s = 2 * interconnect.all_gather_s(_activation_bytes(hidden, recipe), recipe.tensor)
    all_reduces = 2 * (forward_passes(recipe) + 1)  # for attention and for the MLP, in each pass forward and backward
    return all_reduces * all_reduce_s


def pipeline_transfer_s(
    hidden: int, node: Node, recipe: Recipe, on_one_machine: bool, fitted: CommunicationCoefficients
) -> float:
    """Return the time that a pipeline stage takes to pass a micro-batch's activations on, and their gradients back."""
    if recipe.pipeline == 1:
        return 0
    if on_one_machine:
        interconnect = _local_interconnect(node, recipe.gpus, fitted)
    else:
        interconnect = _network_interconnect(node, streams=min(recipe.data * recipe.tensor, node.gpus))
    return 2 * (_activation_bytes(hidden, recipe) / recipe.tensor / interconnect.bytes_per_s + interconnect.latency_s)


def _exposed_s(communication_s: float, compute_s: float, overlap: float) -> float:
    """Return the time that communication adds to a step when it runs at the same time as compute.

    Together they take the p-norm of their times, with p = 1 + `overlap`. At 0 they add up, and at a large `overlap`
    only the longer one counts.
    """
    power = 1 + overlap
    return float((communication_s**power + compute_s**power) ** (1 / power) - compute_s)


def data_parallel_time(
    block: Block, recipe: Recipe, interconnect: Interconnect, fitted: CommunicationCoefficients
) -> BlockTime:
    """Return the time that one part of the model, such as a layer, takes for each micro-batch and once a step.

    That is its compute and its optimizer update, plus the communication between data-parallel replicas that the compute
    does not hide.
    """
    compute_s, replicas = block.compute_s, recipe.data
    if replicas == 1:
        return BlockTime(compute_s, block.update_s)
    backward_s = BACKWARD_SHARE * compute_s
    if recipe.zero_stage == 0:  # the gradients are all-reduced during the last backward pass
        all_reduce_s = 2 * interconnect.all_gather_s(block.trained_parameters * stored_bytes(recipe), replicas)
        return BlockTime(compute_s, block.update_s + _exposed_s(all_reduce_s, backward_s, fitted.overlap))

    # ZeRO scatters the gradients, updates one shard on each replica, and gathers the weights again.
    scatter_s = gather_s = interconnect.all_gather_s(block.trained_parameters * matmul_element_bytes(recipe), replicas)
    update_s = block.update_s / replicas
    if recipe.zero_stage == 1:  # it scatters once a step
        return BlockTime(compute_s, update_s + _exposed_s(scatter_s, backward_s, fitted.overlap) + gather_s)
    if recipe.zero_stage == 2:  # it scatters for each micro-batch
        return BlockTime(compute_s + _exposed_s(scatter_s, backward_s, fitted.overlap), update_s + gather_s)
    # ZeRO 3 also gathers every weight, trained or not, for the forward pass and again for the backward pass.
    bytes_per_weight = NF4_BYTES if recipe.mode == "qlora" else matmul_element_bytes(recipe)
    gather_s = interconnect.all_gather_s(block.parameters * bytes_per_weight, replicas)
    return BlockTime(compute_s + _exposed_s(2 * gather_s + scatter_s, compute_s, fitted.overlap), update_s)


def straggler_factor(gpus: int, fitted: CommunicationCoefficients) -> float:
    """Return how many times longer a step takes because it ends only when the slowest GPU is done."""
    return 1 + fitted.straggler_share * log2(gpus)
