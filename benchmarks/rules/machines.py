"""The cards that sessions run on. What the catalog lacks is a typical figure, not a measurement."""

from functools import cache
from typing import NamedTuple

from gputop.catalog import Card, Catalog
from scripts.simulate import Model

catalog = cache(Catalog)

# By catalog id: MiB; watts when empty, and with a context but no work; the highest clock; NVLinks up.
_FIGURES = {
    "b200": (183359, 145, 235, 1965, 18),
    "h200-sxm-141gb": (143771, 76, 120, 1980, 18),
    "h100-sxm5-80gb": (81559, 71, 120, 1980, 18),
    "h100-pcie-80gb": (81559, 48, 80, 1755, 0),  # it has ports for a bridge, and no bridge
    "a100-sxm4-80gb": (81920, 62, 82, 1410, 12),
    "a100-sxm4-40gb": (40960, 52, 68, 1410, 12),
    "a100-pcie-80gb": (81920, 43, 64, 1410, 0),
    "l40s": (46068, 33, 82, 2520, None),
    "l4": (23034, 16, 28, 2040, None),
    "a10": (23028, 16, 56, 1695, None),
    "t4": (15360, 10, 27, 1590, None),
    "v100-sxm2-32gb": (32768, 41, 57, 1530, 6),
    "rtx-a6000": (49140, 22, 72, 2100, 0),
    "rtx-5090": (32607, 18, 70, 3090, None),
    "rtx-4090": (24564, 21, 62, 3105, None),
    "rtx-3090": (24576, 24, 108, 2100, 0),
    "rtx-3060": (12288, 13, 40, 2100, None),
}
ALL = tuple(_FIGURES)
FLAGSHIPS = ("b200", "h200-sxm-141gb", "h100-sxm5-80gb", "a100-sxm4-80gb")
OUTCLASSED = ("h100-pcie-80gb", "a100-sxm4-40gb", "l4", "a10", "t4", "v100-sxm2-32gb")
GEFORCE = ("rtx-5090", "rtx-4090", "rtx-3090", "rtx-3060")
NVLINKED = tuple(card_id for card_id, figures in _FIGURES.items() if figures[-1])
WITH_ECC = tuple(card_id for card_id in ALL if card_id not in GEFORCE)
REMAPPING = tuple(card_id for card_id in WITH_ECC if card_id not in ("t4", "v100-sxm2-32gb"))


class Machine(NamedTuple):
    """A model of GPU, with the figures that its simulation needs."""

    card: Card
    model: Model
    holding_w: float
    nvlinks: int | None

    @property
    def half(self) -> str:
        """The 16-bit precision that a job would use on it."""
        return "bf16" if self.model.compute_capability >= 8 else "fp16"

    @property
    def power_window_s(self) -> float:
        """The time over which its power is averaged: 1 s after the A100, and almost none up to it."""
        return 1 if self.model.compute_capability > 8 else 0.02

    def has_counters(self, live: bool) -> bool:
        """Return whether it gives counters. Live, that needs Hopper. In a log, DCGM reads any data-centre card."""
        return self.model.counters if live else not self.card.desktop


@cache
def machine(card_id: str) -> Machine:
    card = catalog().cards[card_id]
    total_mib, idle_w, holding_w, clock_mhz, nvlinks = _FIGURES[card_id]
    assert card.compute_capability and card.tdp_w
    gpm = card.compute_capability >= 9 and not card.desktop
    model = Model(
        card.names[0], card.pci_ids[0], card.compute_capability, total_mib, idle_w, card.tdp_w, clock_mhz, gpm
    )
    return Machine(card, model, holding_w, nvlinks)
