"""The shape of everything that is fitted. The values are in fitted.py."""

from collections.abc import Mapping
from typing import NamedTuple


class Kernels(NamedTuple):
    """What one GPU achieves."""

    matrix: float  # the share of the peak that a large product reaches, with power to spare
    watts_per_tflop: float  # an Ampere card with fewer for each TFLOPS of its peak slows down
    power_exponent: float  # and its rate then goes with them to this power
    generation: float  # each generation gets this much more from a watt
    fp8: float  # what is left of the doubled peak after scaling and casting
    attention: float  # TFLOPS for each SM and GHz: softmax, not the tensor cores, bounds a fused kernel
    traffic: float  # how often a pass over a layer moves its activations, outside its matrix products
    logits: float  # the same of the logits, in a whole step
    launch_ms: float  # the host's time for one pass over a layer


class Exchanges(NamedTuple):
    """What GPUs achieve together."""

    pcie: float  # the share of the slot's rate that a collective reaches between two cards
    host: float  # the same without peer-to-peer transfers
    pcie_crowding: float  # each falls with the number of pairs to this power
    host_crowding: float
    overlap: float  # of an exchange and the compute that could hide it: 0 adds them, and infinity takes the longer
    waiting: float  # the share of a step lost to the slowest GPU, for each doubling of their number


class Spread(NamedTuple):
    """How far a range reaches from the speed, in logarithms. It is fitted to held-out errors."""

    slower: float
    faster: float


class Fit(NamedTuple):
    kernels: Kernels
    exchanges: Exchanges
    spreads: Mapping[str, Spread]
