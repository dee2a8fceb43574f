"""The machines that a plan may use, and a way to lay a job out on them."""

from collections import Counter
from math import ceil
from typing import NamedTuple

from gputop.catalog import Card, Price
from gputop.estimate.memory.recipe import Recipe, Stage

LINKS = ("nvlink", "bridge", "pcie", "host")  # "host" is PCIe without peer-to-peer transfers
BOARD_GPUS = 8
ETHERNET_GBITS = 25
CLUSTER_GBITS = ((9.0, 3200), (8.0, 1600))  # by compute capability: one adapter of its time for each GPU of a board


class Node(NamedTuple):
    """One or more machines that are alike."""

    card: Card
    gpus: int  # in each
    copies: int = 1
    link: str = "pcie"
    network_gbits: float = ETHERNET_GBITS  # of one machine
    price: Price | None = None  # of one GPU
    paid_whole: bool = False  # its idle GPUs are paid for too

    def most_stages(self, width: int) -> int:
        """A stage of `width` GPUs lies within one machine, or fills several."""
        if width <= self.gpus:
            return self.copies * (self.gpus // width)
        return 0 if width % self.gpus else self.copies * self.gpus // width

    def machines(self, stages: int, width: int) -> int:
        return ceil(stages / (self.gpus // width)) if width <= self.gpus else stages * width // self.gpus

    def paid_gpus(self, stages: int, width: int) -> int:
        return self.machines(stages, width) * self.gpus if self.paid_whole else stages * width


def usual_link(card: Card) -> str:
    """A bridge is an extra, which few hosts have."""
    if card.nvlink_gbs and not card.needs_nvlink_bridge:
        return "nvlink"
    return "host" if card.desktop else "pcie"


def cluster_gbits(card: Card) -> float | None:
    """Only boards of recent cards are let as clusters, with a network that is built for training."""
    fast = (gbits for capability, gbits in CLUSTER_GBITS if (card.compute_capability or 0) >= capability)
    return next(fast, None) if usual_link(card) == "nvlink" else None


def usual_node(card: Card, gpus: int) -> Node:
    """Enough machines for that many GPUs, as they are rented."""
    size = next(size for size in range(BOARD_GPUS, 0, -1) if gpus % size == 0 or gpus < size == BOARD_GPUS)
    return Node(card, size, ceil(gpus / size), usual_link(card), cluster_gbits(card) or ETHERNET_GBITS)


def stage_at(position: int, stages: int, layers: int, accumulation: int) -> Stage:
    """In the one-forward-one-backward schedule, a stage keeps a micro-batch for itself and each stage after it."""
    return Stage(layers, position == 0, position == stages - 1, min(stages - position, accumulation))


class Layout(NamedTuple):
    """Each stage of the pipeline runs on `data` × `tensor` GPUs of one kind of node."""

    recipe: Recipe
    nodes: tuple[Node, ...]  # one for each stage, in order
    layers: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.recipe.data * self.recipe.tensor

    @property
    def stages(self) -> list[Stage]:
        return [stage_at(at, len(self.layers), n, self.recipe.accumulation) for at, n in enumerate(self.layers)]

    @property
    def stages_by_node(self) -> dict[Node, int]:
        return Counter(self.nodes)

    @property
    def machines(self) -> int:
        return sum(node.machines(stages, self.width) for node, stages in self.stages_by_node.items())

    @property
    def global_batch(self) -> int:
        return self.recipe.batch * self.recipe.accumulation * self.recipe.data

    @property
    def usd_per_hour(self) -> float | None:
        paid = [(node.price, node.paid_gpus(stages, self.width)) for node, stages in self.stages_by_node.items()]
        return sum(price.usd_per_hour * gpus for price, gpus in paid if price) if all(p for p, _ in paid) else None
