"""A card running in one precision, as the rates that the roofline reads. All come from the catalog."""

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
GENERATIONS = (7.0, 8.0, 8.9)  # the first compute capability of each
FP32_TFLOPS_PER_SM_GHZ = 0.256  # 128 lanes, as on every card since the A100
HBM_CAPABILITIES = (6.0, 7.0, 8.0, 9.0, 10.0, 10.3)
SLICE_BANDWIDTH_EIGHTHS = {1: 1, 2: 2, 3: 4, 4: 4, 7: 8}  # NVIDIA's MIG profiles, by sevenths of the SMs
WEIGHT_HALVINGS = {"fp8": 1, "int8": 1, "int4": 2}  # of the bytes of a 16-bit weight


class Machine(NamedTuple):
    lanes: float  # the fp32 peak
    bandwidth: float
    watts: float  # TDP for each SM and GHz: a card with few cannot hold its boost clock
    fp32_rate: float  # the matrix rates, over the reference's fp16 rate
    tf32_rate: float
    narrow_rate: float
    generation: float  # -2 for Pascal, 0 for Ampere, 1 for Ada and later
    sm_share: float  # of the card, in a MIG slice
    bandwidth_share: float
    # The rest are 1 or 0, unless said.
    large_cache: float  # the tenfold L2 of Ada and of Blackwell's GDDR cards
    inline_ecc: float  # server cards with GDDR spend bandwidth on ECC
    shared_lanes: float  # half of the fp32 lanes also do the integer work
    no_tensor_cores: float
    strict: float  # plain fp32
    narrow: float  # 16 bits or fewer; a half where the precision is unknown
    halvings: float  # 0 to 2: how often a generating LLM's weights were halved from 16 bits
    fp8: float


def supports(card: Card, precision: str) -> bool:
    """Whether it runs there at all. Every card computes in fp32, and stores fp16 or quantized weights."""
    return precision not in ("tf32", "bf16", "fp8") or bool(getattr(card, f"{precision}_tflops"))


@lru_cache(maxsize=1024)
def machine(card: Card, precision: str | None, generates: bool, sevenths: int = 7) -> Machine | None:
    """None where the catalog lacks the peaks. A card that lacks the precision runs the nearest that it has."""
    if not (card.fp32_tflops and card.bandwidth_gbs):
        return None
    sm_ghz = (card.sms or 0) * (card.boost_mhz or 0) / 1000 or card.fp32_tflops / FP32_TFLOPS_PER_SM_GHZ
    capability = card.compute_capability or (8.9 if card.fp8_tflops else 8.6 if card.bf16_tflops else 7.5)
    has_hbm = capability in HBM_CAPABILITIES
    narrow_tflops = card.fp16_tflops or card.bf16_tflops or card.fp32_tflops
    if precision == "fp8" and card.fp8_tflops:
        narrow_tflops = card.fp8_tflops
    elif generates and precision in ("fp16", "int8", "int4") and card.fp16_tflops:
        narrow_tflops = card.fp16_acc16_tflops or narrow_tflops  # llama.cpp accumulates in fp16; PyTorch does not
    return Machine(
        lanes=card.fp32_tflops / 19.5,
        bandwidth=card.bandwidth_gbs / 2039,
        watts=card.tdp_w / sm_ghz / (400 / 108 / 1.41) if card.tdp_w else 0.75,
        fp32_rate=card.fp32_tflops / 312,
        tf32_rate=(card.tf32_tflops or 0) / 312,
        narrow_rate=narrow_tflops / 312,
        generation=bisect(GENERATIONS, capability) - 2,
        sm_share=sevenths / 7,
        bandwidth_share=SLICE_BANDWIDTH_EIGHTHS.get(sevenths, 8 * sevenths / 7) / 8,
        large_cache=capability >= 8.9 and not has_hbm,
        inline_ecc=not has_hbm and not any(brand in card.label.upper() for brand in ("RTX", "GTX")),
        shared_lanes=capability > 8 and not has_hbm,
        no_tensor_cores=not (card.fp16_tflops or card.bf16_tflops),
        strict=precision == "fp32",
        narrow=(1 if generates else 0.5) if precision is None else precision not in ("fp32", "tf32"),
        halvings=WEIGHT_HALVINGS.get(precision or "", 0) * generates,
        fp8=precision == "fp8" and bool(card.fp8_tflops),
    )
