"""Turns a GPU's entry in the catalog, and a precision, into the numbers that the roofline model reads."""

from bisect import bisect
from functools import lru_cache
from typing import NamedTuple

from gputop.catalog import Card

# Rates are relative to this card's, which also stands in where the card is unknown.
REFERENCE = Card(
    "reference",
    "A100 SXM 80GB",
    (),
    80,
    compute_capability=8.0,
    sms=108,
    boost_mhz=1410,
    bandwidth_gbs=2039,
    tdp_w=400,
    fp32_tflops=19.5,
    tf32_tflops=156,
    fp16_tflops=312,
    bf16_tflops=312,
)
REFERENCE_FP32_TFLOPS, REFERENCE_FP16_TFLOPS, REFERENCE_BANDWIDTH_GBS = 19.5, 312, 2039
REFERENCE_W_PER_SM_GHZ = 400 / 108 / 1.41
UNKNOWN_WATTS = 0.75  # of the reference's, for a card without a TDP
GENERATIONS = (7.0, 8.0, 8.9)  # the first compute capability of Volta, Ampere and Ada
FP32_TFLOPS_PER_SM_GHZ = 0.256  # 128 lanes, as on every card since the A100
HBM_CAPABILITIES = (6.0, 7.0, 8.0, 9.0, 10.0, 10.3)
SLICE_BANDWIDTH_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}  # NVIDIA's MIG profiles, by sevenths of the SMs
WEIGHT_HALVINGS = {"fp8": 1, "int8": 1, "int4": 2}  # of the bytes of a 16-bit weight
UNKNOWN_NARROWNESS = 0.5  # the chance that a job of unknown precision runs in 16 bits or fewer


class Machine(NamedTuple):
    """A GPU that runs in one precision. Its rates are relative to those of the `REFERENCE` card."""

    lanes: float  # the fp32 peak rate
    bandwidth: float
    watts: float  # TDP for each SM and GHz: a card with too few watts cannot hold its boost clock
    fp32_rate: float  # the matrix rates, over the reference's fp16 rate
    tf32_rate: float
    narrow_rate: float  # in 16 bits or fewer
    generation: float  # -2 for Pascal, 0 for Ampere, 1 for Ada and later
    sm_share: float  # of the card, in a MIG slice
    bandwidth_share: float
    # The rest are flags, 1 or 0, unless a comment says otherwise. The model uses them as exponents and weights.
    large_cache: float  # the tenfold L2 of Ada and of Blackwell's GDDR cards
    inline_ecc: float  # server cards with GDDR spend bandwidth on ECC
    shared_lanes: float  # half of the fp32 lanes also do the integer work
    no_tensor_cores: float
    strict: float  # it runs in plain fp32
    narrow: float  # it runs in 16 bits or fewer; a half where the precision is unknown
    halvings: float  # 0 to 2: how often a generating LLM's weights were halved from 16 bits
    fp8: float


def supports(card: Card, precision: str) -> bool:
    """Return whether a card can run in a precision. Every card computes in fp32, and stores fp16 or integer weights."""
    return precision not in ("tf32", "bf16", "fp8") or bool(getattr(card, f"{precision}_tflops"))


@lru_cache(maxsize=1024)
def machine(card: Card, precision: str | None, generates: bool, sevenths: int = 7) -> Machine | None:
    """Return the roofline model's numbers for a GPU in one precision, or None if the catalog lacks its peak rates.

    `generates` says that the job is an LLM that generates text. `sevenths` is the size of a MIG slice, in sevenths of
    the SMs. Rates are relative to a reference card, the A100. A GPU that lacks the precision runs the nearest that it
    has.
    """
    if not (card.fp32_tflops and card.bandwidth_gbs):
        return None
    capability = _compute_capability(card)
    has_hbm = capability in HBM_CAPABILITIES
    is_server_card = not any(brand in card.label.upper() for brand in ("RTX", "GTX"))
    return Machine(
        lanes=card.fp32_tflops / REFERENCE_FP32_TFLOPS,
        bandwidth=card.bandwidth_gbs / REFERENCE_BANDWIDTH_GBS,
        watts=_relative_watts(card, card.fp32_tflops),
        fp32_rate=card.fp32_tflops / REFERENCE_FP16_TFLOPS,
        tf32_rate=(card.tf32_tflops or 0) / REFERENCE_FP16_TFLOPS,
        narrow_rate=(_narrow_tflops(card, precision, generates) or card.fp32_tflops) / REFERENCE_FP16_TFLOPS,
        generation=bisect(GENERATIONS, capability) - 2,  # counted from Ampere, which is 0
        sm_share=sevenths / 7,
        bandwidth_share=SLICE_BANDWIDTH_EIGHTHS.get(sevenths, 8 * sevenths / 7) / 8,
        large_cache=capability >= 8.9 and not has_hbm,  # GDDR cards since Ada have a much larger L2
        inline_ecc=is_server_card and not has_hbm,  # ECC takes some of the bandwidth of GDDR memory
        shared_lanes=capability > 8 and not has_hbm,  # half of the fp32 lanes also do the integer work
        no_tensor_cores=not (card.fp16_tflops or card.bf16_tflops),
        strict=precision == "fp32",
        narrow=_chance_of_16_bits_or_fewer(precision, generates),
        halvings=WEIGHT_HALVINGS.get(precision or "", 0) if generates else 0,  # of the weights' size, from 16 bits
        fp8=precision == "fp8" and bool(card.fp8_tflops),
    )


def _relative_watts(card: Card, fp32_tflops: float) -> float:
    """Return the card's TDP for each SM and GHz, relative to the reference card's."""
    if not card.tdp_w:
        return UNKNOWN_WATTS
    sm_ghz = card.sms * card.boost_mhz / 1000 if card.sms and card.boost_mhz else fp32_tflops / FP32_TFLOPS_PER_SM_GHZ
    return card.tdp_w / sm_ghz / REFERENCE_W_PER_SM_GHZ


def _compute_capability(card: Card) -> float:
    """Return the card's compute capability, or if the catalog has none, the one that its precisions suggest."""
    if card.compute_capability:
        return card.compute_capability
    if card.fp8_tflops:
        return 8.9
    return 8.6 if card.bf16_tflops else 7.5


def _narrow_tflops(card: Card, precision: str | None, generates: bool) -> float | None:
    """Return the card's peak matrix rate in 16 bits or fewer, or None if it has no such arithmetic.

    `generates` says that the job is an LLM that generates text, which is modelled on llama.cpp.
    """
    if precision == "fp8" and card.fp8_tflops:
        return card.fp8_tflops
    if generates and precision in ("fp16", "int8", "int4") and card.fp16_tflops:
        return card.fp16_acc16_tflops or card.fp16_tflops  # llama.cpp accumulates in fp16; PyTorch does not
    return card.fp16_tflops or card.bf16_tflops


def _chance_of_16_bits_or_fewer(precision: str | None, generates: bool) -> float:
    """Return 1 for a precision of 16 bits or fewer, and 0 for one of 32 bits.

    An unknown precision gives a half, except in an LLM that `generates` text, which is taken to use 16 bits or fewer.
    """
    if precision is None:
        return 1 if generates else UNKNOWN_NARROWNESS
    return 0 if precision in ("fp32", "tf32") else 1
