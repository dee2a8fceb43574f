"""gputop catalog: list every GPU, show one, or compare several."""

import argparse
from collections.abc import Callable
from typing import Any

from gputop import units
from gputop.catalog import Card, Catalog
from gputop.cli.setup import CommandContext, print_json
from gputop.render.lines import Line, labelled, stack
from gputop.render.terminal import fact_lines, print_lines, table, text_width

SHARED_FLAGS = ()

MAX_COMPARED = 6
_SPECIFICATIONS = {
    "Architecture": "architecture",
    "Compute capability": "compute_capability",
    "SMs": "sms",
    "Memory, GB": "memory_gb",
    "Bandwidth, GB/s": "bandwidth_gbs",
    "Power, W": "tdp_w",
    "fp32, TFLOPS": "fp32_tflops",
    "tf32, TFLOPS": "tf32_tflops",
    "fp16, TFLOPS": "fp16_tflops",
    "bf16, TFLOPS": "bf16_tflops",
    "fp8, TFLOPS": "fp8_tflops",
    "int8, TOPS": "int8_tops",
    "Best published matmul": "measured_matmul_tflops",
    "NVLink, GB/s": "nvlink_gbs",
    "PCIe generation": "pcie_gen",
    "MIG": "mig",
    "Peaks are": "basis",
}
_LISTED = {
    "GB": "memory_gb",
    "GB/s": "bandwidth_gbs",
    "fp32": "fp32_tflops",
    "fp16": "fp16_tflops",
    "bf16": "bf16_tflops",
    "fp8": "fp8_tflops",
    "W": "tdp_w",
}
_LEGEND = "Peaks are dense TFLOPS. ~ marks the median on-demand list price; – is unknown or unsupported."
_HELP = """To add a GPU, or your own prices, write gpus.yaml or prices.yaml in the folder that `gputop doctor`
names (~/.config/gputop):

  my-card:                          # gpus.yaml
    names: [NVIDIA RTX 2000 Ada Generation]
    memory_gb: 16
    bandwidth_gbs: 224
    fp32_tflops: 12

  h100-sxm5-80gb: 2.49              # prices.yaml, in dollars an hour
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _HELP
    parser.add_argument("names", metavar="NAME", nargs="*", help="an id, a name, or a word such as h100")


def run(args: argparse.Namespace) -> int:
    setup = CommandContext.of(args)
    catalog, width = setup.catalog, text_width()
    names = [name for word in args.names for name in word.split(",") if name.strip()]
    cards = list(dict.fromkeys(card for name in names for card in catalog.search(name))) or list(catalog.cards.values())
    if args.json:
        print_json({"schema": "gputop.catalog/1", "gpus": [_entry(card, catalog) for card in cards]})
        return 0
    parts = [_listing(cards, catalog)] if len(cards) > MAX_COMPARED else [_comparison(cards, catalog)]
    if len(cards) == 1:
        parts += _details(cards[0], catalog, width)
    print_lines(stack(*parts, labelled([], _LEGEND, width, "dim")).lines, setup.look)
    return 0


def _entry(card: Card, catalog: Catalog) -> dict[str, Any]:
    price = catalog.price(card)
    return card._asdict() | {
        "usd_per_hour": price and price.usd_per_hour,
        "price_source": price and price.source,
        "price_date": price and price.date,
        "offers": [offer._asdict() for offer in catalog.offers.get(card.id, ())],
    }


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return units.UNKNOWN if value is None else f"{value:,}" if isinstance(value, int | float) else str(value)


def _price(card: Card, catalog: Catalog) -> str:
    price = catalog.price(card)
    return price.in_a_column if price else units.UNKNOWN


def _listing(cards: list[Card], catalog: Catalog) -> list[Line]:
    rows = [
        [card.id, *(units.number(getattr(card, key)) for key in _LISTED.values()), _price(card, catalog)]
        for card in cards
    ]
    return table(["Id", *_LISTED, "$/h"], rows)


def _comparison(cards: list[Card], catalog: Catalog) -> list[Line]:
    def row(title: str, cell: Callable[[Card], str]) -> list[str]:
        return [title, *map(cell, cards)]

    rows = [row("Id", lambda card: card.id)]
    rows += [[title, *(_shown(getattr(card, key)) for card in cards)] for title, key in _SPECIFICATIONS.items()]
    rows.append(row("Price, $/h", lambda card: _price(card, catalog)))
    rows.append(row("Price date", lambda card: _shown((price := catalog.price(card)) and price.date)))
    return table(row("", lambda card: card.label), rows)


def _details(card: Card, catalog: Catalog, width: int) -> list[list[Line]]:
    offers = [[o.provider, o.tier, str(o.date), f"{o.usd_per_hour:.2f}"] for o in catalog.offers.get(card.id, ())]
    price_sources = dict.fromkeys(o.source.partition(" (")[0] for o in catalog.offers.get(card.id, ()) if o.source)
    facts = {"Driver's name": card.names, "PCI id": card.pci_ids, "Sources": (*card.sources, *price_sources)}
    return [
        table(["Provider", "Tier", "Date", "$/h"], offers, left=3) if offers else [],
        fact_lines(((title, ", ".join(values)) for title, values in facts.items()), 15, width),
    ]
