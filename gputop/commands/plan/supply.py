"""The machines that gputop plan may use: an inventory's, or the catalog's as they are rented."""

from math import inf
from typing import NamedTuple

from gputop.advisor.gpu_choice.pick import WELL_QUOTED_OFFERS
from gputop.catalog import Card, Catalog, Price
from gputop.cli.setup import CommandContext
from gputop.commands.plan.flags import MOST_GPUS
from gputop.commands.plan.inventory import link_problem, linked, read_inventory
from gputop.commands.plan.nodes import BOARD_GPUS, ETHERNET_GBITS, Node, cluster_gbits, usual_node
from gputop.errors import GputopError


class Supply(NamedTuple):
    nodes: tuple[Node, ...]
    most_gpus: float
    rented_sizes: bool
    in_dollars: bool
    is_named: bool  # the user chose the cards
    notes: tuple[str, ...] = ()


def _rented(setup: CommandContext, card: Card) -> Node:
    """Cards that are not let as clusters stay within one machine, unless the user speaks of more."""
    args = setup.args
    spans = cluster_gbits(card) or args.network or (args.cards and args.max_gpus)
    most = max((args.max_gpus or MOST_GPUS) // BOARD_GPUS * BOARD_GPUS * bool(spans), BOARD_GPUS)
    node = usual_node(card, args.gpus or most)
    if problem := link_problem(card, args.link):
        raise GputopError("usage", f"--link {args.link}: {problem}")
    return node._replace(link=linked(card, args.link), network_gbits=args.network or node.network_gbits)


def _widely_let(catalog: Catalog) -> list[Card]:
    """One provider's bargain would win every plan, whether or not it has such machines."""
    prices = ((card, catalog.price(card)) for card in catalog.cards.values())
    return [card for card, price in prices if price and (price.offers or WELL_QUOTED_OFFERS) >= WELL_QUOTED_OFFERS]


def supply(setup: CommandContext) -> Supply:
    args, config, catalog = setup.args, setup.config, setup.catalog
    owns, notes = config.billing in ("owned", "allocation") and not args.price, []
    named = list(dict.fromkeys(card for name in args.cards for card in catalog.search(name)))
    if args.inventory:
        nodes, stated = read_inventory(args.inventory, catalog, args.network)
        if args.link:
            raise GputopError("usage", "--link is for the catalog's cards. In an inventory, give each node its `link`.")
        if not (nodes := [node for node in nodes if node.card in named or not named]):
            raise GputopError("usage", f"{args.inventory} has none of the cards that --gpu names.")
        if not stated and sum(node.copies for node in nodes) > 1:
            notes.append(f"A machine with no network_gbits is taken to have {ETHERNET_GBITS} Gbit/s.")
        owns &= not all(node.price for node in nodes)
    else:
        named = named or [catalog.cards[card_id] for card_id in dict.fromkeys(config.available_gpus)]
        if owns and not named:
            hint = "Give --inventory or --gpu, or list available_gpus there."
            raise GputopError("usage", f"The config has `billing: {config.billing}`, but names no cards. {hint}")
        nodes = [_rented(setup, card) for card in named or _widely_let(catalog)]
        notes += [f"Only cards with {WELL_QUOTED_OFFERS} offers or more are tried. --gpu names any other."] * (
            not named
        )
    one_card = len({node.card for node in nodes}) == 1
    if args.price and not one_card:
        hint = "Name one with --gpu ID, or give each a price in an inventory or in prices.yaml."
        raise GputopError("usage", f"--price is of one kind of GPU. {hint}")
    flagged, configured = (Price(usd) if usd and one_card else None for usd in (args.price, config.price))
    nodes = [node._replace(price=flagged or node.price or configured or catalog.price(node.card)) for node in nodes]
    unpriced = ", ".join(dict.fromkeys(node.card.label for node in nodes if not node.price))
    if unpriced and not owns:
        notes.append(f"There is no price for the {unpriced}, so layouts are compared by GPU-hours.")
    in_dollars = not (owns or unpriced)
    if args.budget and not in_dollars:
        cause = f"the config has `billing: {config.billing}`" if owns else f"the {unpriced} has no price"
        raise GputopError("usage", f"--budget is in dollars, and {cause}. Give --price, or prices in an inventory.")
    most_gpus = args.gpus or args.max_gpus or (inf if args.inventory else MOST_GPUS)
    return Supply(tuple(nodes), most_gpus, not args.inventory, in_dollars, bool(named or args.inventory), tuple(notes))
