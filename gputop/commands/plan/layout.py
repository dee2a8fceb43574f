"""Describe the machines that a plan may use, and one way to lay a job out on them."""

from collections import Counter
from math import ceil
from typing import NamedTuple

from gputop.catalog import Card, Price
from gputop.estimate.memory.recipe import Recipe, Stage

LINKS = ("nvlink", "bridge", "pcie", "host")  # "host" is PCIe without peer-to-peer transfers
BOARD_GPUS = 8  # in a machine as clouds rent it
ETHERNET_GBITS = 25  # assumed, for a machine whose network is not known
# From each compute capability on, a cluster's Gbit/s for each machine: one adapter of that era for each GPU.
CLUSTER_GBITS = ((9.0, 3200), (8.0, 1600))


class Node(NamedTuple):
    """A kind of machine, and how many of that kind there are."""

    card: Card
    gpus: int  # in each machine
    copies: int = 1  # the number of such machines
    link: str = "pcie"  # between the GPUs of one machine
    network_gbits: float = ETHERNET_GBITS  # of one machine
    price: Price | None = None  # of one GPU
    paid_whole: bool = False  # its idle GPUs are paid for too

    def most_stages(self, width: int) -> int:
        """Return how many pipeline stages of `width` GPUs can run on all `copies` of this machine.

        A stage must lie within one machine, or fill several machines exactly.
        """
        if width <= self.gpus:
            return self.copies * (self.gpus // width)
        return 0 if width % self.gpus else self.copies * self.gpus // width

    def machines(self, stages: int, width: int) -> int:
        """Return how many of these machines it takes to run this many pipeline stages of `width` GPUs each."""
        if width <= self.gpus:
            return ceil(stages / (self.gpus // width))
        return stages * width // self.gpus

    def paid_gpus(self, stages: int, width: int) -> int:
        """Return how many GPUs are paid for, to run this many pipeline stages of `width` GPUs each.

        In a machine that is rented whole, the idle GPUs are paid for too.
        """
        return self.machines(stages, width) * self.gpus if self.paid_whole else stages * width


def usual_link(card: Card) -> str:
    """Return the usual link between such GPUs in a machine: "nvlink", "pcie", or "host" (PCIe without peer-to-peer).

    A PCIe card that needs a bridge for NVLink is taken to have none, as few machines do.
    """
    if card.nvlink_gbs and not card.needs_nvlink_bridge:
        return "nvlink"
    return "host" if card.desktop else "pcie"


def resolved_link(card: Card, link: str | None) -> str:
    """Return the link that the user gave, or else the usual one. On a PCIe card, "nvlink" means a bridge."""
    if link == "nvlink" and card.needs_nvlink_bridge:
        return "bridge"
    return link or usual_link(card)


def link_problem(card: Card, link: str | None) -> str | None:
    """Return the end of an error message if the card cannot have this link, or None if it can."""
    if link in ("nvlink", "bridge") and not card.nvlink_gbs:
        return f"the {card.label} has no NVLink. Its link is {usual_link(card)}."
    return None


def cluster_gbits(card: Card) -> float | None:
    """Return each machine's network speed, in Gbit/s, in a rented training cluster of this GPU.

    Return None if it is not rented in clusters. Only recent GPUs with built-in NVLink are.
    """
    if usual_link(card) != "nvlink":
        return None
    return next((gbits for capability, gbits in CLUSTER_GBITS if (card.compute_capability or 0) >= capability), None)


def usual_node(card: Card, gpus: int) -> Node:
    """Return the machines that a cloud would rent out for this many GPUs.

    That is one machine of BOARD_GPUS (8) GPUs, or for more GPUs several equal machines, as large as divides the number.
    """
    size = BOARD_GPUS
    if gpus > BOARD_GPUS:
        size = max(divisor for divisor in range(1, BOARD_GPUS + 1) if gpus % divisor == 0)
    return Node(card, size, ceil(gpus / size), usual_link(card), cluster_gbits(card) or ETHERNET_GBITS)


def stage_at(position: int, depth: int, layers: int, accumulation: int) -> Stage:
    """Return the stage at a position, counted from 0, in a pipeline of `depth` stages.

    In the one-forward-one-backward schedule, a stage keeps one micro-batch for itself and one for each later stage.
    """
    return Stage(layers, first=position == 0, last=position == depth - 1, in_flight=min(depth - position, accumulation))


class Layout(NamedTuple):
    """One way to run a job: its settings, and the kind of machine and the number of layers of each pipeline stage."""

    recipe: Recipe
    nodes: tuple[Node, ...]  # one for each stage, in order
    layers: tuple[int, ...]  # of each stage

    @property
    def width(self) -> int:
        """Return the number of GPUs in each stage."""
        return self.recipe.data * self.recipe.tensor

    @property
    def stages(self) -> list[Stage]:
        depth, accumulation = len(self.layers), self.recipe.accumulation
        return [stage_at(position, depth, layers, accumulation) for position, layers in enumerate(self.layers)]

    @property
    def stages_by_node(self) -> dict[Node, int]:
        """Return how many stages run on each kind of node."""
        return Counter(self.nodes)

    @property
    def machines(self) -> int:
        """Return the number of machines that the layout uses."""
        return sum(node.machines(stages, self.width) for node, stages in self.stages_by_node.items())

    @property
    def global_batch(self) -> int:
        """Return the samples in one optimizer step, over all replicas."""
        return self.recipe.batch * self.recipe.accumulation * self.recipe.data

    @property
    def usd_per_hour(self) -> float | None:
        """Return the hourly price of the whole layout, or None if any of its nodes has no price."""
        total = 0.0
        for node, stages in self.stages_by_node.items():
            if node.price is None:
                return None
            total += node.price.usd_per_hour * node.paid_gpus(stages, self.width)
        return total
