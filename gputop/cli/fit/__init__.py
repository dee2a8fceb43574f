"""gputop fit: will this model fit that GPU, and if not, what would make it?"""

import argparse
import sys

from gputop.advisor.fit.answer import Answer, answer, half_precision
from gputop.advisor.fit.memory import Memory
from gputop.advisor.fit.predictors import ByFormula, ByTrace
from gputop.advisor.fit.recipe import Recipe
from gputop.advisor.fit.states import adapter_parameters
from gputop.catalog import Card, Price
from gputop.cli.fit.flags import add_arguments, recipe_of
from gputop.cli.progress import Progress
from gputop.cli.setup import Setup, print_json
from gputop.errors import GputopError
from gputop.models.model import Model, as_classifier, open_model
from gputop.output.fit_json import Subject, fit_report
from gputop.output.fit_text import fit_lines
from gputop.output.terminal import print_lines, text_width
from gputop.pytorch.trace.traced import TorchMissingError, Traced, UntraceableError

__all__ = ["add_arguments", "run"]
Prices = dict[Card, Price | None]
IMAGE_CHANNELS = 3


def run(args: argparse.Namespace) -> int:
    setup = Setup.of(args)
    prices = _prices(setup)
    model = open_model(args.model)
    model = as_classifier(model, args.labels) if args.labels else model
    recipe, notes = recipe_of(args, model, half_precision(list(prices)))
    subject, found = _answered(setup, model, recipe, prices)
    subject = subject._replace(notes=[*subject.notes, *notes, *_warnings(found)])
    if args.json:
        print_json(fit_report(subject, found))
    else:
        look = setup.look
        solid = sys.stdout.isatty() and look.colour and not look.ascii
        print_lines(fit_lines(subject, found, text_width(), args.all, solid), look)
    return int(args.check and found.cards[0].verdict != "yes")


def _prices(setup: Setup) -> Prices:
    args, catalog = setup.args, setup.catalog
    cards = [card for name in args.cards for card in catalog.search(name)] or list(catalog.cards.values())
    if args.price and len(set(cards)) > 1:
        raise GputopError("usage", "--price is what one kind of GPU costs. Give its id with --gpu.")
    return {card: Price(args.price) if args.price else catalog.price(card) for card in cards}


def _answered(setup: Setup, model: Model, recipe: Recipe, prices: Prices) -> tuple[Subject, Answer]:
    shape, notes = model.shape, list(model.notes)
    if not setup.args.formula:
        try:
            return _traced(setup, model, recipe, prices)
        except (TorchMissingError, UntraceableError) as error:
            if shape is None:
                raise GputopError(error.code, f"{model.name} can only be traced. {error}") from None
            notes.append(f"This is the formula's answer, not a trace. {error}")
    if shape is None:
        raise GputopError("usage", f"The formula is for transformers, and {model.name} can only be traced.")
    notes += ["With no optimizer there is no loss: the outputs are summed."] * (
        recipe.optimizer == "none" and recipe.mode != "infer"
    )
    trainable = {"train": shape.parameters, "infer": 0}.get(recipe.mode, adapter_parameters(shape, recipe))
    subject = Subject(model.name, shape, shape.parameters, trainable, True, None, notes)
    return subject, answer(ByFormula(shape), shape, recipe, prices)


def _traced(setup: Setup, model: Model, recipe: Recipe, prices: Prices) -> tuple[Subject, Answer]:
    from gputop.pytorch.trace.client import Tracer
    from gputop.pytorch.trace.spread import spread

    side = setup.args.image_size
    sample, dtype = setup.args.input or ((IMAGE_CHANNELS, side, side) if side else None, None)
    traces: dict[Recipe, Traced] = {}

    def trace(wanted: Recipe) -> Traced:
        alone = wanted._replace(data=1, tensor=1, pipeline=1, sharding="ddp")
        if alone not in traces:
            traces[alone] = tracer.trace(alone)
        return traces[alone]

    def phases(wanted: Recipe) -> list[Memory]:
        traced = trace(wanted)
        return list(traced.phases.values()) if wanted.gpus == 1 else [spread(traced, model.shape, wanted)]

    with (
        Progress(setup.look) as line,
        Tracer(model.config, model.shape, model.function, sample, dtype, line.show) as tracer,
    ):
        found, first = answer(ByTrace(phases, model.shape), model.shape, recipe, prices), trace(recipe)
    parameters = model.shape.parameters if model.shape and first.kind == "stand-in" else first.parameters
    notes = [*model.notes, *first.notes]
    trainable = min(first.trainable_parameters, parameters)
    return Subject(model.name, model.shape, parameters, trainable, first.reads_tokens, first.what, notes), found


def _warnings(found: Answer) -> list[str]:
    first, recipe = found.cards[0], found.recipe
    instead = {"bf16": "fp16", "fp8": "int8"}.get(first.lacks or "")
    recipes = [recipe, *(change.recipe for change, _ in found.changes)]
    conditions = {
        "Sharding is assumed to free each frozen layer after use. Published LoRA runs under FSDP in torch 2.1 took "
        "2 to 4 times as much, more than the whole model on each GPU.": any(
            each.mode.endswith("lora") and each.data > 1 and each.sharding in ("fsdp", "zero3") for each in recipes
        ),
        f"The {first.card.label} has no {first.lacks}. --precision {instead} takes as much memory.": first.lacks,
        "Adam on fp16 weights usually diverges. People train with --mixed, or in bf16.": recipe.mode == "train"
        and (recipe.precision, recipe.mixed) == ("fp16", False)
        and recipe.optimizer.startswith("adam"),
    }
    return [text for text, applies in conditions.items() if applies]
