"""The speeds that a card should reach. The floors are low on purpose: a healthy card must never fall under one."""

from typing import NamedTuple

from gputop.advisor.session.hardware import Link
from gputop.catalog import Card
from gputop.commands.bench.results import TESTS, Measurement
from gputop.units import MIB

# The floors, as shares of a published measurement or of the datasheet's peak.
# A published figure is the best matrix shape at its best. A square matmul at the power limit gives a fifth less.
FLOOR_SHARE_OF_PUBLISHED = 0.7
FLOOR_SHARE_OF_GEFORCE_PEAK = 0.65  # fp32 accumulation halves their peak, and public results reach 95% of that
FLOOR_SHARE_OF_PEAK = 0.35  # at their default power limit, cards such as the L40S and the H100 PCIe hold about half
FLOOR_SHARE_OF_SLOT_POWERED_PEAK, PCIE_SLOT_POWER_W = 0.2, 75  # a T4 or an L4 falls to half its boost clock, or less
FLOOR_SHARE_OF_BANDWIDTH = 0.5  # a copy gives 75 to 90%, and one name can cover a board with two thirds of the bus

SUSTAINED_ALLOWANCE = 0.85  # a warm chip leaks more, and so clocks lower at the same power
IDLE_POWER_SHARE = 0.2  # of the default limit: the power that buys no speed


class Reference(NamedTuple):
    """What one test's value is compared with, in the test's unit."""

    peak: float | None = None  # from the datasheet
    published: float | None = None  # the best that has been measured and published
    floor: float | None = None  # a card under this is slow; with None, the test is shown and not judged


def speed_share_at_limit(limit_w: float | None, default_w: float | None, card: Card | None) -> float:
    """Return the least fraction of its full speed that a card should keep under this power limit.

    It assumes that speed is proportional to the power above idle. Real cards keep more.
    """
    tdp_w = card.tdp_w if card else None
    full_w = max(default_w or 0, tdp_w or 0)
    if not (limit_w and full_w):
        return 1
    return min(max(limit_w / full_w - IDLE_POWER_SHARE, 0) / (1 - IDLE_POWER_SHARE), 1)


def _matmul_reference(card: Card, precision: str) -> Reference:
    """Return the speeds that a matmul in this precision is compared with, in TFLOPS.

    The floor, under which the card counts as slow, is a share of a published measurement, or else of the datasheet's
    peak. Only the card's main precisions get one, since the speed of the others depends on the library.
    """
    peak = getattr(card, f"{precision}_tflops", None)
    main_precisions = ("fp16", "bf16") if card.has_tensor_cores else ("fp32",)
    if not peak or precision not in main_precisions:
        return Reference(peak)
    # The published figure is for bf16. fp16 has the same peak, so it gets the same floor.
    if card.has_tensor_cores and (published := card.measured_matmul_tflops):
        return Reference(peak, published if precision == "bf16" else None, FLOOR_SHARE_OF_PUBLISHED * published)
    if card.tdp_w and card.tdp_w <= PCIE_SLOT_POWER_W:
        return Reference(peak, floor=FLOOR_SHARE_OF_SLOT_POWERED_PEAK * peak)
    is_geforce = card.has_tensor_cores and "GeForce" in card.names[0]
    return Reference(peak, floor=(FLOOR_SHARE_OF_GEFORCE_PEAK if is_geforce else FLOOR_SHARE_OF_PEAK) * peak)


def _transfer_reference(measurement: Measurement, link: Link | None) -> Reference:
    """Return the PCIe link's rate as the peak, unless the copy beat it, as it can over a Grace host's faster link."""
    if link is None:
        return Reference()
    link_gbs = link.mibs * MIB / 1e9
    return Reference(link_gbs if measurement.value <= link_gbs else None)


def reference_for(measurement: Measurement, card: Card | None, link: Link | None, speed_share: float) -> Reference:
    """Return what a test is compared with: the peak, a published figure, and the floor under which the card is slow.

    The floor is scaled by `speed_share`, the fraction of its speed that the card keeps at its power limit. Transfers
    and latency get no floor, because they depend on the host as much as on the card.
    """
    test = measurement.test
    if test.startswith("transfer"):
        return _transfer_reference(measurement, link)
    if card is None or TESTS[test].unit == "ms":
        return Reference()
    if test == "memory":
        reference = Reference(card.bandwidth_gbs, floor=FLOOR_SHARE_OF_BANDWIDTH * (card.bandwidth_gbs or 0))
    else:
        reference = _matmul_reference(card, measurement.precision)
    allowance = speed_share * (SUSTAINED_ALLOWANCE if test == "sustained" else 1)
    return reference._replace(floor=allowance * (reference.floor or 0) or None)
