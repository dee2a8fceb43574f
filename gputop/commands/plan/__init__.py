"""gputop plan: which GPUs finish a training run soonest, or cheapest."""

import argparse
from math import inf

from gputop import units
from gputop.cli.progress import Progress
from gputop.cli.setup import CommandContext, print_json
from gputop.cli.training_job.check import not_judged
from gputop.cli.training_job.model import model_of
from gputop.cli.training_job.open_choices import unknown_size
from gputop.commands.plan.answer import Question, answer
from gputop.commands.plan.calibration import Run, calibrate, read_run
from gputop.commands.plan.compute import can_run
from gputop.commands.plan.flags import add_arguments, job_of, pins_of
from gputop.commands.plan.json_result import plan_report, unknown_report
from gputop.commands.plan.nodes import Node
from gputop.commands.plan.search import search
from gputop.commands.plan.space import Space, takes_tensor
from gputop.commands.plan.step import Predictor
from gputop.commands.plan.supply import Supply, supply
from gputop.commands.plan.text import plan_lines, unknown_lines
from gputop.errors import GputopError
from gputop.estimate.memory.job import flags_for, settings_in_words
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.keys import UnknownArchitectureError
from gputop.estimate.models.model import Model
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.client import Tracer
from gputop.render.terminal import print_lines, text_width

SHARED_FLAGS = ()

__all__ = ["add_arguments", "run"]

USUAL_TOKENS = 1e9
USUAL_BATCH, USUAL_BATCH_TOKENS = 512, 2**20  # whichever is less; fine-tuning with adapters takes a quarter of it
PROGRESS_AFTER_S = 0.5


def run(args: argparse.Namespace) -> int:
    setup = CommandContext.of(args)
    machines = supply(setup)
    with Progress(setup.look) as line, Tracer(progress=line.show) as tracer:
        model = model_of(args, tracer)
    try:
        question = _question(setup, model, machines)
    except UnknownArchitectureError as error:
        return _unknown(setup, model, str(error))
    with Progress(setup.look, PROGRESS_AFTER_S) as progress:
        front = search(question.space, question.predictor, lambda share: progress.show(share, "Searching layouts"))
        if not front:
            _check_possible(question.space, question.predictor)
            progress.show(None, "Nothing fits. Looking for what would")
        found = answer(question, [point.layout for point in front])
    if args.json:
        print_json(plan_report(question, found))
    else:
        print_lines(plan_lines(question, found, text_width(), args.all), setup.look)
    if args.check and found.reason:
        return not_judged(found.reason)
    return int(args.check and not found.front)


def _unknown(setup: CommandContext, model: Model, reason: str) -> int:
    """Print the answer for a model whose memory the formula cannot count, and return the exit status."""
    if setup.args.json:
        print_json(unknown_report(model.name, model.parameters, reason))
    else:
        print_lines(unknown_lines(reason, text_width()), setup.look)
    return not_judged(reason) if setup.args.check else 0


def _question(setup: CommandContext, model: Model, machines: Supply) -> Question:
    """Raise UnknownArchitectureError if no layout could be promised to fit."""
    args, pins = setup.args, pins_of(setup.args)
    if model.function or args.input:
        hint = "Give a Hugging Face id, a config.json or a size such as 7b, without --input."
        raise GputopError("bad-model", f"A plan needs a transformer's dimensions, and cannot trace a function. {hint}")
    if model.unknown or model.shape is None:
        raise UnknownArchitectureError(f"{model.unknown} `gputop fit` can trace it, with torch and transformers.")
    real = read_run(setup, args.calibrate) if args.calibrate else None
    if real:
        _take_defaults(args, real, model.shape)
    asked, notes = job_of(args, model, "bf16" if any(node.card.bf16_tflops for node in machines.nodes) else "fp16")
    job, notes = asked.heaviest, [*model.notes, *notes, *machines.notes]
    if reason := asked.uncounted or unknown_size(args, model, job):
        raise UnknownArchitectureError(reason)
    if asked.heavier:
        planned, other = (settings_in_words(each, asked.open_settings) for each in (job, asked.recipe))
        notes.append(f"This is for {planned}. For {other}, give {flags_for(asked.recipe, asked.open_settings)}.")
    nodes = _able(machines, job, notes)
    usual_batch = max(min(USUAL_BATCH, USUAL_BATCH_TOKENS // job.seq_len) // (1 if job.mode == "train" else 4), 1)
    space = Space(
        job,
        nodes,
        global_batch=args.global_batch or max(usual_batch, args.gpus or args.max_gpus or 1),
        exact_batch=bool(args.global_batch),
        pins=pins,
        most_gpus=machines.most_gpus,
        rented_sizes=machines.rented_sizes,
        in_dollars=machines.in_dollars,
        most_usd_per_hour=(machines.in_dollars and not pins.gpus and setup.config.budget) or inf,
    )
    if space.most_usd_per_hour < inf:
        notes.append(f"The config's budget leaves out layouts over {units.dollars(space.most_usd_per_hour)} an hour.")
    predictor, layout = Predictor(model.shape), None
    if real:
        predictor, layout, remarks = calibrate(real, predictor, job, pins, nodes)
        notes += remarks
    limits = _tokens(args, job, notes), args.budget, args.deadline
    return Question(space, predictor, *limits, layout, tuple(notes), bool(real and real.simulated), asked)


def _take_defaults(args: argparse.Namespace, real: Run, shape: Shape) -> None:
    """What the flags leave open is as it was in the real run."""
    if not args.precision:
        args.precision = real.facts.precision
        if args.mixed is None and real.facts.precision in ("fp16", "bf16"):
            args.mixed = bool(real.facts.autocast) and real.facts.parameter_dtype == "fp32"
    args.seq_len = args.seq_len or (None if shape.patch else real.seq_len)
    args.mode = args.mode or ("lora" if real.is_partial else None)


def _able(machines: Supply, job: Recipe, notes: list[str]) -> tuple[Node, ...]:
    able = tuple(node for node in machines.nodes if can_run(node.card, job.precision))
    unable = ", ".join(dict.fromkeys(node.card.label for node in machines.nodes if node not in able))
    problem = f"The catalog has no {job.precision} rate for the {unable}"
    if not able:
        raise GputopError("unsupported", f"{problem}. Try --precision fp16, or add its peaks to gpus.yaml.")
    if unable and machines.is_named:
        notes.append(f"{problem}, which is left out. Every card runs --precision fp16.")
    return able


def _tokens(args: argparse.Namespace, job: Recipe, notes: list[str]) -> float:
    if args.steps and (args.epochs or not args.global_batch):
        raise GputopError("usage", "--steps needs --global-batch, and does not go with --epochs.")
    if given := args.tokens or (args.samples or (args.steps or 0) * (args.global_batch or 0)) * job.seq_len:
        return float(given * (args.epochs or 1))
    if args.budget or args.deadline or args.epochs:
        raise GputopError("usage", "Say how much work there is, with --tokens, --samples or --steps.")
    notes.append("Times and costs are for 1B tokens; --tokens gives your own.")
    return USUAL_TOKENS


def _check_possible(space: Space, predictor: Predictor) -> None:
    """Where the front is empty for another reason than memory."""
    shape, pins = predictor.shape, space.pins
    if space.most_usd_per_hour < inf and search(space._replace(most_usd_per_hour=inf), predictor, any_will_do=True):
        limit = units.dollars(space.most_usd_per_hour)
        raise GputopError("no-layout", f"Every layout that fits costs more than the config's budget, {limit} an hour.")
    if not any(
        node.most_stages(width) and takes_tensor(node, recipe)
        for width in space.widths()
        for depth in space.depths(shape, width)
        for recipe in space.recipes(shape, width, depth > 1)
        for node in space.nodes
    ):
        given = {"global-batch": space.global_batch} | pins._asdict()
        flags = " ".join(f"--{name} {value}" for name, value in given.items() if type(value) in (int, str))
        rule = "The global batch must be --batch × --accumulation × the replicas, and --tensor must stay in a machine"
        have = sum(node.gpus * node.copies for node in space.nodes)
        cause = f"There are only {have} GPUs" if (pins.gpus or 0) > have else rule
        raise GputopError("no-layout", f"No layout of these machines has {flags}. {cause}.")
