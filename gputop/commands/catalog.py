"""gputop catalog: list every GPU, show one, or compare several."""

import argparse
from typing import Any

from gputop import units
from gputop.catalog import Card, Catalog
from gputop.cli.context import CommandContext, print_json
from gputop.render.lines import Line, stack, wrap_beside_label
from gputop.render.table import text_table
from gputop.render.terminal import fact_lines, print_lines, text_width

SHARED_FLAGS = ()
EXAMPLES = """\
  gputop catalog             list every GPU, with its peaks and price
  gputop catalog l40s        show one in full, with its offers and sources
  gputop catalog a100 h100   compare several"""

MAX_COMPARED = 6  # more cards than this are listed in rows, not compared in columns
FACT_LABEL_WIDTH = 15
_COMPARED_FIELDS = {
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
_LISTED_FIELDS = {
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
    """Print the cards that the names match, or all of them: one in full, a few side by side, or many as a list."""
    context = CommandContext.of(args)
    catalog, width = context.catalog, text_width()
    cards = _matching_cards(catalog, args.names)
    if args.json:
        print_json({"schema": "gputop.catalog/1", "gpus": [_card_json(card, catalog) for card in cards]})
        return 0
    parts = [_listing(cards, catalog) if len(cards) > MAX_COMPARED else _comparison(cards, catalog)]
    if len(cards) == 1:
        parts += [_offers_table(cards[0], catalog), _identity_and_sources(cards[0], catalog, width)]
    print_lines(stack(*parts, wrap_beside_label([], _LEGEND, width, "dim")).lines, context.appearance)
    return 0


def _matching_cards(catalog: Catalog, arguments: list[str]) -> list[Card]:
    """Return each card that one of the names matches, or all if none is given. Commas separate names too."""
    names = [name for argument in arguments for name in argument.split(",") if name.strip()]
    matches = dict.fromkeys(card for name in names for card in catalog.search(name))
    return list(matches or catalog.cards.values())


def _card_json(card: Card, catalog: Catalog) -> dict[str, Any]:
    """Describe a card with its price and the offers behind that."""
    price = catalog.price(card)
    return card._asdict() | {
        "usd_per_hour": price.usd_per_hour if price else None,
        "price_source": price.source if price else None,
        "price_date": price.date if price else None,
        "offers": [offer._asdict() for offer in catalog.offers.get(card.id, ())],
    }


def _value_text(value: object) -> str:
    """Write one of a card's specifications for a table."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}"
    return units.UNKNOWN if value is None else str(value)


def _price_text(card: Card, catalog: Catalog) -> str:
    price = catalog.price(card)
    return price.table_text if price else units.UNKNOWN


def _listing(cards: list[Card], catalog: Catalog) -> list[Line]:
    """Return a table with a row for each card: its id, its main figures and its price."""
    rows = [
        [card.id, *(units.number(getattr(card, key)) for key in _LISTED_FIELDS.values()), _price_text(card, catalog)]
        for card in cards
    ]
    return text_table(["Id", *_LISTED_FIELDS, "$/h"], rows)


def _comparison(cards: list[Card], catalog: Catalog) -> list[Line]:
    """Return a table with a column for each card, and a row for each specification and for the price."""
    rows = [["Id", *(card.id for card in cards)]]
    rows += [[title, *(_value_text(getattr(card, key)) for card in cards)] for title, key in _COMPARED_FIELDS.items()]
    rows.append(["Price, $/h", *(_price_text(card, catalog) for card in cards)])
    prices = map(catalog.price, cards)
    rows.append(["Price date", *(_value_text(price.date if price else None) for price in prices)])
    return text_table(["", *(card.label for card in cards)], rows)


def _offers_table(card: Card, catalog: Catalog) -> list[Line]:
    """Return a table of the providers' prices for a card, or no lines if there are none."""
    offers = catalog.offers.get(card.id, ())
    rows = [[offer.provider, offer.tier, str(offer.date), f"{offer.usd_per_hour:.2f}"] for offer in offers]
    return text_table(["Provider", "Tier", "Date", "$/h"], rows, left=3) if rows else []


def _identity_and_sources(card: Card, catalog: Catalog, width: int) -> list[Line]:
    """Return the names and PCI ids by which a card is recognized, and the sources of its figures and prices."""
    offers = catalog.offers.get(card.id, ())
    # Drop the remark in brackets that may end an offer's source, so that offers from one source list it once.
    price_sources = dict.fromkeys(offer.source.partition(" (")[0] for offer in offers if offer.source)
    facts = {"Driver's name": card.names, "PCI id": card.pci_ids, "Sources": (*card.sources, *price_sources)}
    return fact_lines(((title, ", ".join(values)) for title, values in facts.items()), FACT_LABEL_WIDTH, width)
