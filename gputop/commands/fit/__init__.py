"""gputop fit: will this model fit that GPU, and if not, what would make it?"""

import argparse
import sys

from gputop.catalog import Price
from gputop.cli.progress import Progress
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.training_job.check import not_judged
from gputop.cli.training_job.flags import add_arguments
from gputop.cli.training_job.model import model_of
from gputop.cli.training_job.open_choices import job_of, unknown_size
from gputop.commands.fit.answer import Answer, OnCard, Prices, Unestimated, answer, half_precision, unestimated
from gputop.commands.fit.json_result import Subject, fit_report
from gputop.commands.fit.predictors import ByFormula, ByTrace
from gputop.commands.fit.text import fit_lines, unestimated_lines
from gputop.errors import CHECK_FAILED, GputopError
from gputop.estimate.memory.cache import final_cache_bytes
from gputop.estimate.memory.job import TrainingJob
from gputop.estimate.memory.peak import Memory
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.memory.states import adapter_parameters, least_memory, quantization
from gputop.estimate.models.model import Model
from gputop.pytorch.trace import client
from gputop.pytorch.trace.spread import spread, with_images
from gputop.pytorch.trace.traced import Source, TorchMissingError, Traced, UntraceableError
from gputop.render.terminal import print_lines, text_width

SHARED_FLAGS = ()

__all__ = ["add_arguments", "run"]
IMAGE_CHANNELS = 3


def run(args: argparse.Namespace) -> int:
    setup = CommandContext.of(args)
    prices = _prices(setup)
    with Progress(setup.look) as line, client.Tracer(progress=line.show) as tracer:
        model = model_of(args, tracer)
        job, notes = job_of(args, model, half_precision(list(prices)))
        subject, found = _answered(args, model, job, prices, tracer)
    subject = subject._replace(notes=[*subject.notes, *notes, *_warnings(job.recipe)])
    look = setup.look
    if args.json:
        print_json(fit_report(subject, found))
    elif isinstance(found, Unestimated):
        print_lines(unestimated_lines(subject, found, text_width(), args.all), look)
    else:
        solid = sys.stdout.isatty() and look.colour and not look.ascii
        print_lines(fit_lines(subject, found, text_width(), args.all, solid), look)
    return _check(setup, found.cards) if args.check else 0


def _check(setup: CommandContext, cards: list[OnCard]) -> int:
    """Return the exit status of --check. A name that stands for several cards passes only if the job fits them all."""
    first, verdicts = cards[0], {each.card: each.fits for each in cards}
    if first.fits is False:
        return CHECK_FAILED
    named = {name: setup.catalog.search(name) for name in setup.args.cards}
    if first.fits and (not named or any(all(map(verdicts.get, meant)) for meant in named.values())):
        return 0
    name = next((name for name, meant in named.items() if first.card in meant), "")
    reason = (
        first.reason or f"It fits only some of the GPUs that {name!r} could be. Give one id, such as {first.card.id}."
    )
    return not_judged(reason)


def _prices(setup: CommandContext) -> Prices:
    args, catalog = setup.args, setup.catalog
    cards = [card for name in args.cards for card in catalog.search(name)] or list(catalog.cards.values())
    if args.price and len(set(cards)) > 1:
        raise GputopError("usage", "--price is what one kind of GPU costs. Give its id with --gpu.")
    return {card: Price(args.price) if args.price else catalog.price(card) for card in cards}


def _answered(
    args: argparse.Namespace, model: Model, job: TrainingJob, prices: Prices, tracer: client.Tracer
) -> tuple[Subject, Answer | Unestimated]:
    """Answer by a trace, or else by the formula, or else say why neither can."""
    recipe, shape = job.recipe, model.shape
    bare = Subject(model.name, None, model.parameters, None, bool(shape), None, list(model.notes))
    if reason := unknown_size(args, model, recipe):
        return bare, unestimated(job, reason, None, prices)
    why_no_trace = "Without --formula, it is traced if torch and transformers are installed."
    if not args.formula:
        try:
            return _traced(args, model, job, prices, tracer)
        except (TorchMissingError, UntraceableError) as error:
            if model.function:
                raise GputopError(error.code, f"{model.name} can only be traced. {error}") from None
            why_no_trace = str(error)
    if model.function:
        raise GputopError("usage", f"The formula is for transformers, and {model.name} can only be traced.")
    if model.unknown or shape is None:
        lightest = recipe if args.precision or args.mixed else recipe._replace(precision="bf16", mixed=False)
        least = least_memory(model.parameters, quantization(shape, recipe), lightest) if model.parameters else None
        return bare, unestimated(job, f"{model.unknown} {why_no_trace}", least, prices)
    notes = list(model.notes)
    if not args.formula:
        notes.append(f"This is the formula's answer, not a trace. {why_no_trace}")
    if recipe.optimizer == "none" and recipe.mode != "infer":
        notes.append("With no optimizer there is no loss: the outputs are summed.")
    trainable = {"train": shape.parameters, "infer": 0}.get(recipe.mode, adapter_parameters(shape, recipe))
    subject = Subject(model.name, shape, shape.parameters, trainable, True, None, notes)
    if recipe.mode == "infer":
        subject = subject._replace(kept_cache_bytes=final_cache_bytes(shape, recipe) / recipe.pipeline)
    return subject, answer(ByFormula(shape), shape, job, prices)


def _traced(
    args: argparse.Namespace, model: Model, job: TrainingJob, prices: Prices, tracer: client.Tracer
) -> tuple[Subject, Answer]:
    shape, side = model.shape, None if job.heaviest.images else args.image_size
    sample, dtype = args.input or ((IMAGE_CHANNELS, side, side) if side else None, None)
    tracer.source = Source(model.config, shape, model.function, sample, dtype)
    traces: dict[Recipe, Traced] = {}

    def trace(wanted: Recipe) -> Traced:
        alone = wanted._replace(data=1, tensor=1, pipeline=1, sharding="ddp", images=0, image_size=None)
        if alone not in traces:
            traces[alone] = tracer.trace(alone)
        return with_images(traces[alone], shape, wanted) if shape and wanted.images else traces[alone]

    def phases(wanted: Recipe) -> list[Memory]:
        traced = trace(wanted)
        return list(traced.phases.values()) if wanted.gpus == 1 else [spread(traced, shape, wanted)]

    found, first = answer(ByTrace(phases, shape), shape, job, prices), trace(job.recipe)
    parameters = shape.parameters if shape and first.kind == "stand-in" else first.parameters
    trainable = min(first.trainable_parameters, parameters)
    known_shape, notes = None if model.unknown else shape, [*model.notes, *first.notes]
    subject = Subject(model.name, known_shape, parameters, trainable, first.reads_tokens, first.what, notes)
    return subject._replace(kept_cache_bytes=_share_of_cache(first, found.memory) * first.kept_cache_bytes), found


def _share_of_cache(traced: Traced, on_one_gpu: Memory) -> float:
    """Return the share of the traced cache that the fullest GPU holds, where several split the model."""
    return min(on_one_gpu.kv_cache_bytes / traced.memory.kv_cache_bytes, 1) if traced.memory.kv_cache_bytes else 1


def _warnings(recipe: Recipe) -> list[str]:
    learns_in_fp16 = (recipe.mode, recipe.precision, recipe.mixed) == ("train", "fp16", False)
    if learns_in_fp16 and recipe.optimizer.startswith("adam"):
        return ["Adam on fp16 weights usually diverges. People train with --mixed, or in bf16."]
    return []
