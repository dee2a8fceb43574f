"""The coefficients of the speed model that are fitted to published runs. fitted.py has their values."""

from collections.abc import Mapping
from typing import NamedTuple


class KernelCoefficients(NamedTuple):
    """How near one GPU's kernels come to its peak rates."""

    matmul_share: float  # the share of the peak that a large matrix product reaches, with power to spare
    watts_per_tflop: float  # an Ampere card with fewer watts than this for each peak TFLOPS is held back by power
    power_exponent: float  # its rate is then proportional to its watts raised to this power
    generation_gain: float  # each generation gets this many times the work from a watt
    fp8_share: float  # the share of fp8's doubled peak that is left after scaling and casting
    softmax_tflops_per_sm_ghz: float  # fused attention is limited by its softmax, not by the tensor cores
    activation_moves: float  # how often a pass over a layer reads or writes its activations, outside matrix products
    logit_moves: float  # how often the logits are read or written, forward and backward together
    launch_ms: float  # the CPU's time to launch the kernels of one pass over a layer


class CommunicationCoefficients(NamedTuple):
    """How well GPUs communicate. "host" is PCIe without peer-to-peer transfers."""

    pcie_share: float  # the share of the slot's rate that a collective reaches between two cards
    host_share: float
    pcie_crowding: float  # that share is divided by the number of pairs of cards raised to this power
    host_crowding: float
    overlap: float  # of communication with compute: at 0 their times add up, and at infinity only the longer counts
    straggler_share: float  # the share of a step lost to the slowest GPU, for each doubling of their number


class Spread(NamedTuple):
    """How far a range reaches below and above a predicted speed, as natural logarithms of the ratios."""

    slower: float
    faster: float


class Coefficients(NamedTuple):
    """All the coefficients of the speed model that are fitted to published training runs."""

    kernels: KernelCoefficients
    communication: CommunicationCoefficients
    spreads: Mapping[str, Spread]  # the ranges of its errors on held-out runs, by their cause, such as "pcie"
