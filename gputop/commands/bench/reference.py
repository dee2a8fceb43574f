"""What a card should reach. The floors are low on purpose: a healthy card must never fall under one."""

from typing import NamedTuple

from gputop.advisor.session.hardware import Link
from gputop.catalog import Card
from gputop.commands.bench.results import TESTS, Measurement
from gputop.units import MIB

OF_PUBLISHED = 0.7  # that is the best shape's best moment; a square product at the power limit gives a fifth less
OF_GEFORCE_PEAK = 0.65  # the halved rate of fp32 accumulation is easy to feed: public results are 95% and more
OF_PEAK = 0.35  # at their default power limit, cards such as the L40S and the H100 PCIe hold about half
OF_SLOT_POWERED_PEAK, SLOT_W = 0.2, 75  # a T4 or an L4 falls to half its boost clock, or less
OF_BANDWIDTH = 0.5  # a copy gives 75 to 90%, and one name can cover a board with two thirds of the bus
SUSTAINED_ALLOWANCE = 0.85  # a warm chip leaks more, and so clocks lower at the same power
IDLE_POWER_SHARE = 0.2  # of the default limit: what buys no speed


class Reference(NamedTuple):
    peak: float | None = None
    published: float | None = None
    floor: float | None = None  # None: it is shown and not judged


def power_share(limit_w: float | None, default_w: float | None, card: Card | None) -> float:
    """The least share of its speed that a card keeps under this limit. Real cards keep more."""
    full_w = max(default_w or 0, (card and card.tdp_w) or 0)
    if not (limit_w and full_w):
        return 1
    return min(max(limit_w / full_w - IDLE_POWER_SHARE, 0) / (1 - IDLE_POWER_SHARE), 1)


def _matmul(card: Card, precision: str) -> Reference:
    """Only the precision that the card is built for is judged: the others depend too much on the library."""
    peak = getattr(card, f"{precision}_tflops", None)
    if not peak or precision not in (("fp16", "bf16") if card.has_tensor_cores else ("fp32",)):
        return Reference(peak)
    if card.has_tensor_cores and (published := card.measured_matmul_tflops):  # for bf16, which has fp16's peak
        return Reference(peak, published if precision == "bf16" else None, OF_PUBLISHED * published)
    if card.tdp_w and card.tdp_w <= SLOT_W:
        return Reference(peak, None, OF_SLOT_POWERED_PEAK * peak)
    is_geforce = card.has_tensor_cores and "GeForce" in card.names[0]
    return Reference(peak, None, (OF_GEFORCE_PEAK if is_geforce else OF_PEAK) * peak)


def reference_for(measurement: Measurement, card: Card | None, link: Link | None, share: float) -> Reference:
    """`share` is `power_share`'s. Transfers and latency depend on the host as much as on the card."""
    test = measurement.test
    if test.startswith("transfer"):
        peak = link and link.mibs * MIB / 1e9
        return Reference(peak if peak and measurement.value <= peak else None)  # a Grace host has a faster way
    if card is None or TESTS[test].unit == "ms":
        return Reference()
    if test == "memory":
        found = Reference(card.bandwidth_gbs, None, card.bandwidth_gbs and OF_BANDWIDTH * card.bandwidth_gbs)
    else:
        found = _matmul(card, measurement.precision)
    allowance = share * (SUSTAINED_ALLOWANCE if test == "sustained" else 1)
    return found._replace(floor=allowance * found.floor if found.floor and allowance else None)
