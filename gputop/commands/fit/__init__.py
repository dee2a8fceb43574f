"""gputop fit: will this model fit that GPU, and if not, what would make it?"""

import argparse
import sys

from gputop.catalog import Price
from gputop.cli.context import CommandContext, print_json
from gputop.cli.progress import Progress
from gputop.cli.training_job.check import not_judged
from gputop.cli.training_job.model import model_of
from gputop.cli.training_job.open_choices import job_of
from gputop.commands.fit.answer import CardVerdict, NoEstimate, Prices, half_precision
from gputop.commands.fit.flags import EXAMPLES, add_arguments
from gputop.commands.fit.json_result import fit_report
from gputop.commands.fit.methods import answer_by_best_method
from gputop.commands.fit.text import fit_lines, no_estimate_lines
from gputop.errors import CHECK_FAILED, usage_error
from gputop.estimate.memory.recipe import Recipe
from gputop.pytorch.trace import client
from gputop.render.terminal import print_lines, text_width

__all__ = ["EXAMPLES", "SHARED_FLAGS", "add_arguments", "run"]

SHARED_FLAGS = ()


def run(args: argparse.Namespace) -> int:
    """Estimate the job's memory, print the verdict for each GPU, and return the exit status."""
    context = CommandContext.of(args)
    prices, appearance = _cards_with_prices(context), context.appearance
    with Progress(appearance) as progress, client.Tracer(progress=progress.show) as tracer:
        model = model_of(args, tracer)
        job, notes = job_of(args, model, half_precision(list(prices)))
        summary, answer = answer_by_best_method(args, model, job, prices, tracer)
    summary = summary._replace(notes=[*summary.notes, *notes, *_warnings(job.recipe)])
    if args.json:
        print_json(fit_report(summary, answer))
    elif isinstance(answer, NoEstimate):
        print_lines(no_estimate_lines(summary, answer, text_width(), every_card=args.all), appearance)
    else:
        has_colour_blocks = sys.stdout.isatty() and appearance.colour and not appearance.ascii
        print_lines(fit_lines(summary, answer, text_width(), args.all, has_colour_blocks), appearance)
    return _check_status(context, answer.cards) if args.check else 0


def _check_status(context: CommandContext, verdicts: list[CardVerdict]) -> int:
    """Return the exit status of --check, given each GPU's verdict with the best first.

    A --gpu name can match several cards, as a100 does. The check passes if the job fits every card that one of the
    names matches, or without --gpu any card. It has no verdict if the job fits only some of a name's cards.
    """
    best = verdicts[0]
    if best.fits is False:
        return CHECK_FAILED
    fitting_cards = {verdict.card for verdict in verdicts if verdict.fits}
    cards_by_name = {name: context.catalog.search(name) for name in context.args.cards}
    fits_all_cards_of_a_name = any(fitting_cards.issuperset(cards) for cards in cards_by_name.values())
    if best.fits and (fits_all_cards_of_a_name or not cards_by_name):
        return 0
    if best.reason:
        return not_judged(best.reason)
    name = next(name for name, cards in cards_by_name.items() if best.card in cards)
    return not_judged(f"It fits only some of the GPUs that {name!r} could be. Give one id, such as {best.card.id}.")


def _cards_with_prices(context: CommandContext) -> Prices:
    """Return the cards that --gpu names, or else the whole catalog, each with its price."""
    args, catalog = context.args, context.catalog
    cards = [card for name in args.cards for card in catalog.search(name)] or list(catalog.cards.values())
    if args.price and len(set(cards)) > 1:
        raise usage_error("--price is what one kind of GPU costs. Give its id with --gpu.")
    return {card: Price(args.price) if args.price else catalog.price(card) for card in cards}


def _warnings(recipe: Recipe) -> list[str]:
    """Return warnings about settings that may fit in memory, but would not train well."""
    trains_fp16_weights = recipe.mode == "train" and recipe.precision == "fp16" and not recipe.mixed
    if trains_fp16_weights and recipe.optimizer.startswith("adam"):
        return ["Adam on fp16 weights usually diverges. Train with --mixed, or in bf16."]
    return []
