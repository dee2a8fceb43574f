"""Find the machines that `gputop plan` may use, with their prices: an inventory's, or the catalog's as rented."""

import argparse
from math import inf
from typing import NamedTuple

from gputop.advisor.gpu_choice.pick import WELL_QUOTED_OFFERS
from gputop.catalog import Card, Catalog, Price
from gputop.cli.context import CommandContext
from gputop.commands.plan.flags import DEFAULT_MAX_GPUS
from gputop.commands.plan.inventory import read_inventory
from gputop.commands.plan.layout import (
    BOARD_GPUS,
    ETHERNET_GBITS,
    Node,
    cluster_gbits,
    link_problem,
    resolved_link,
    usual_node,
)
from gputop.errors import usage_error


class AvailableMachines(NamedTuple):
    """The machines that a plan may use, and how plans on them are compared."""

    nodes: tuple[Node, ...]
    most_gpus: float
    rented_sizes: bool  # only as clouds rent them: 1, 2 or 4 GPUs, or whole 8-GPU machines, and all of one kind
    in_dollars: bool  # plans are compared by their cost in dollars, and not by GPU-hours
    chosen_by_user: bool  # in the flags, an inventory or the config
    notes: tuple[str, ...]


def available_machines(context: CommandContext) -> AvailableMachines:
    """Return the machines of --inventory, or else rented ones with the cards that the user names, or with any card."""
    args, config, catalog = context.args, context.config, context.catalog
    notes: list[str] = []
    owns_gpus = config.billing in ("owned", "allocation") and not args.price
    named_cards = list(dict.fromkeys(card for name in args.cards for card in catalog.search(name)))
    if args.inventory:
        nodes, chosen_by_user = _inventory_nodes(args, catalog, named_cards, notes), True
        owns_gpus = owns_gpus and not all(node.price for node in nodes)  # prices in an inventory ask for dollars
        most_gpus = args.gpus or args.max_gpus or inf
    else:
        cards, chosen_by_user = _cards_to_rent(context, named_cards, owns_gpus, notes)
        nodes = [_rented_node(args, card) for card in cards]
        most_gpus = args.gpus or args.max_gpus or DEFAULT_MAX_GPUS
    nodes = _with_prices(context, nodes)
    in_dollars = _compares_in_dollars(context, nodes, owns_gpus, notes)
    rented_sizes = not args.inventory
    return AvailableMachines(tuple(nodes), most_gpus, rented_sizes, in_dollars, chosen_by_user, tuple(notes))


def _inventory_nodes(
    args: argparse.Namespace, catalog: Catalog, named_cards: list[Card], notes: list[str]
) -> list[Node]:
    """Return the nodes of --inventory. If --gpu names cards, return only the nodes that have those."""
    nodes, every_network_is_given = read_inventory(args.inventory, catalog, args.network)
    if args.link:
        raise usage_error("--link is for the catalog's cards. In an inventory, give each node its `link`.")
    if named_cards:
        nodes = [node for node in nodes if node.card in named_cards]
    if not nodes:
        raise usage_error(f"{args.inventory} has none of the cards that --gpu names.")
    if not every_network_is_given and sum(node.copies for node in nodes) > 1:
        notes.append(f"A machine with no network_gbits is taken to have {ETHERNET_GBITS} Gbit/s.")
    return nodes


def _cards_to_rent(
    context: CommandContext, named_cards: list[Card], owns_gpus: bool, notes: list[str]
) -> tuple[list[Card], bool]:
    """Return the cards of --gpu, else the config's, else those that are widely rented; and whether the user chose."""
    config, catalog = context.config, context.catalog
    if chosen := named_cards or [catalog.cards[card_id] for card_id in dict.fromkeys(config.available_gpus)]:
        return chosen, True
    if owns_gpus:
        hint = "Give --inventory or --gpu, or list available_gpus there."
        raise usage_error(f"The config has `billing: {config.billing}`, but names no cards. {hint}")
    notes.append(f"Only cards with {WELL_QUOTED_OFFERS} or more rental offers are tried. Name any other with --gpu.")
    return [card for card in catalog.cards.values() if _is_widely_rented(catalog.price(card))], False


def _is_widely_rented(price: Price | None) -> bool:
    """Say whether a GPU's price comes from enough rental offers, or is one without offers, such as the user's own.

    Otherwise one provider's bargain would win every plan, whether or not that provider has such machines.
    """
    return price is not None and (not price.offers or price.offers >= WELL_QUOTED_OFFERS)


def _rented_node(args: argparse.Namespace, card: Card) -> Node:
    """Return the machines that can be rented with this card.

    A card that is not rented in clusters stays within one machine, unless the flags ask for more.
    """
    may_span_machines = cluster_gbits(card) or args.network or (args.cards and args.max_gpus)
    machine_count = max((args.max_gpus or DEFAULT_MAX_GPUS) // BOARD_GPUS, 1) if may_span_machines else 1
    node = usual_node(card, args.gpus or machine_count * BOARD_GPUS)
    if problem := link_problem(card, args.link):
        raise usage_error(f"--link {args.link}: {problem}")
    return node._replace(link=resolved_link(card, args.link), network_gbits=args.network or node.network_gbits)


def _with_prices(context: CommandContext, nodes: list[Node]) -> list[Node]:
    """Price each node by --price, else by its inventory, else by the config's one price, else by the catalog."""
    flag_usd, config_usd = context.args.price, context.config.price
    is_one_kind_of_card = len({node.card for node in nodes}) == 1
    if flag_usd and not is_one_kind_of_card:
        hint = "Name one with --gpu ID, or give each a price in an inventory or in prices.yaml."
        raise usage_error(f"--price is for one kind of GPU. {hint}")
    if flag_usd:
        return [node._replace(price=Price(flag_usd)) for node in nodes]
    config_price = Price(config_usd) if config_usd and is_one_kind_of_card else None
    return [node._replace(price=node.price or config_price or context.catalog.price(node.card)) for node in nodes]


def _compares_in_dollars(context: CommandContext, nodes: list[Node], owns_gpus: bool, notes: list[str]) -> bool:
    """Say whether layouts are compared in dollars, or else in GPU-hours. Raise an error if --budget needs dollars."""
    unpriced = ", ".join(dict.fromkeys(node.card.label for node in nodes if not node.price))
    if not (owns_gpus or unpriced):
        return True
    if context.args.budget:
        cause = f"the config has `billing: {context.config.billing}`" if owns_gpus else f"the {unpriced} has no price"
        raise usage_error(f"--budget is in dollars, and {cause}. Give --price, or prices in an inventory.")
    if not owns_gpus:
        notes.append(f"There is no price for the {unpriced}, so layouts are compared by GPU-hours.")
    return False
