"""Gather the flags, the config and the model of `gputop plan` into one request."""

import argparse
from math import inf
from typing import NamedTuple

from gputop import units
from gputop.cli.context import CommandContext
from gputop.cli.training_job.open_choices import unknown_size_reason
from gputop.commands.plan.calibration import CalibrationRun, calibrate, read_calibration_run
from gputop.commands.plan.flags import fixed_settings_of, job_of
from gputop.commands.plan.layout import Layout, Node
from gputop.commands.plan.machines import AvailableMachines
from gputop.commands.plan.search_space import FixedSettings, SearchSpace
from gputop.commands.plan.step_time import SpeedModel
from gputop.errors import GputopError, usage_error
from gputop.estimate.memory.job import TrainingJob, flags_for, settings_in_words
from gputop.estimate.memory.recipe import Recipe
from gputop.estimate.models.keys import UnknownArchitectureError
from gputop.estimate.models.model import Model
from gputop.estimate.models.shape import Shape
from gputop.estimate.training.compute_time import can_run

DEFAULT_TOKENS = 1e9
DEFAULT_BATCH, DEFAULT_BATCH_TOKENS = 512, 2**20  # the default global batch is the smaller of these
ADAPTER_BATCH_DIVISOR = 4  # fine-tuning with adapters usually takes a smaller batch


class PlanRequest(NamedTuple):
    """What the user asked `gputop plan`: the job, the machines, the amount of work and the limits."""

    job: TrainingJob  # in a lighter and a heavier version, if the user left out a flag such as --mixed
    space: SearchSpace  # the layouts to try, for the heavier version
    speed_model: SpeedModel
    tokens: float  # in the whole run
    budget_usd: float | None
    deadline_s: float | None
    calibration_layout: Layout | None  # of the real run that calibrated the speed model
    simulated: bool  # that run came from a demo
    notes: tuple[str, ...]


def build_request(context: CommandContext, model: Model, machines: AvailableMachines) -> PlanRequest:
    """Return the request. Raise UnknownArchitectureError if the job's memory cannot be counted."""
    args, fixed = context.args, fixed_settings_of(context.args)
    shape = _known_shape(args, model)
    run = read_calibration_run(context, args.calibrate) if args.calibrate else None
    if run:
        _default_flags_to_run(args, run, shape)
    half_precision = "bf16" if any(node.card.bf16_tflops for node in machines.nodes) else "fp16"
    job, job_notes = job_of(args, model, half_precision)
    if reason := job.uncounted or unknown_size_reason(args, model, job.heaviest):
        raise UnknownArchitectureError(reason)
    notes = [*model.notes, *job_notes, *machines.notes]
    if job.heavier:
        notes.append(_open_settings_note(job))
    space = _search_space(context, job.heaviest, fixed, machines, notes)
    speed_model, run_layout = SpeedModel(shape), None
    if run:
        speed_model, run_layout, calibration_notes = calibrate(run, speed_model, space)
        notes += calibration_notes
    tokens = _total_tokens(args, job.heaviest, notes)
    simulated = bool(run and run.simulated)
    return PlanRequest(job, space, speed_model, tokens, args.budget, args.deadline, run_layout, simulated, tuple(notes))


def _known_shape(args: argparse.Namespace, model: Model) -> Shape:
    """Return the transformer's dimensions. Raise an error if they are unknown: unlike `fit`, `plan` cannot trace."""
    if model.function or args.input:
        hint = "Give a Hugging Face id, a config.json or a size such as 7b, without --input."
        raise GputopError("bad-model", f"A plan needs a transformer's dimensions, and cannot trace a function. {hint}")
    if model.unknown or model.shape is None:
        raise UnknownArchitectureError(f"{model.unknown} `gputop fit` can trace it, with torch and transformers.")
    return model.shape


def _default_flags_to_run(args: argparse.Namespace, run: CalibrationRun, shape: Shape) -> None:
    """Set the precision, sequence length and mode in `args` to those of the real run, unless they were given."""
    facts = run.facts
    if not args.precision:
        args.precision = facts.precision
        if args.mixed is None and facts.precision in ("fp16", "bf16"):
            args.mixed = bool(facts.autocast) and facts.parameter_dtype == "fp32"
    if not args.seq_len and not shape.patch:  # an image model would take it as pixels
        args.seq_len = run.seq_len
    if not args.mode and run.is_mostly_frozen:
        args.mode = "lora"


def _open_settings_note(job: TrainingJob) -> str:
    """Return a note that the plan assumes the heavier value of settings that the user did not give.

    The note has the flags that choose the lighter value.
    """
    heavier = settings_in_words(job.heaviest, job.open_settings)
    lighter = settings_in_words(job.recipe, job.open_settings)
    return f"This is for {heavier}. For {lighter}, give {flags_for(job.recipe, job.open_settings)}."


def _search_space(
    context: CommandContext, job: Recipe, fixed: FixedSettings, machines: AvailableMachines, notes: list[str]
) -> SearchSpace:
    """Return the layouts to search. The config's hourly budget applies unless --gpus fixes the number of GPUs."""
    args, nodes = context.args, _nodes_with_precision(machines, job.precision, notes)
    most_usd_per_hour = inf
    if context.config.budget and machines.in_dollars and not fixed.gpus:
        most_usd_per_hour = context.config.budget
        notes.append(f"The config's budget leaves out layouts over {units.dollars(most_usd_per_hour)} an hour.")
    return SearchSpace(
        job,
        nodes,
        global_batch=args.global_batch or _default_global_batch(job, args.gpus or args.max_gpus or 1),
        exact_batch=bool(args.global_batch),
        fixed=fixed,
        most_gpus=machines.most_gpus,
        rented_sizes=machines.rented_sizes,
        in_dollars=machines.in_dollars,
        most_usd_per_hour=most_usd_per_hour,
    )


def _default_global_batch(job: Recipe, gpus: int) -> int:
    """Return a usual number of samples in an optimizer step, and at least one for each GPU."""
    samples = min(DEFAULT_BATCH, DEFAULT_BATCH_TOKENS // job.seq_len)
    return max(samples if job.mode == "train" else samples // ADAPTER_BATCH_DIVISOR, gpus)


def _nodes_with_precision(machines: AvailableMachines, precision: str, notes: list[str]) -> tuple[Node, ...]:
    """Return the machines whose GPUs can run the precision, or raise GputopError if none can.

    If the user chose the machines, add a note to `notes` about those that are left out.
    """
    nodes = tuple(node for node in machines.nodes if can_run(node.card, precision))
    left_out = ", ".join(dict.fromkeys(node.card.label for node in machines.nodes if node not in nodes))
    problem = f"The catalog has no {precision} rate for the {left_out}"
    if not nodes:
        raise GputopError("unsupported", f"{problem}. Try --precision fp16, or add its peaks to gpus.yaml.")
    if left_out and machines.chosen_by_user:
        notes.append(f"{problem}, which is left out. Every card can run --precision fp16.")
    return nodes


def _total_tokens(args: argparse.Namespace, job: Recipe, notes: list[str]) -> float:
    """Return the tokens in the whole run, from --tokens, --samples or --steps, or else a default with a note."""
    if args.steps:
        if args.epochs or not args.global_batch:
            raise usage_error("--steps needs --global-batch, and does not go with --epochs.")
        return float(args.steps * args.global_batch * job.seq_len)
    if args.tokens or args.samples:
        tokens_an_epoch = args.tokens or args.samples * job.seq_len
        return float(tokens_an_epoch * (args.epochs or 1))
    if args.budget or args.deadline or args.epochs:
        raise usage_error("Say how much work there is, with --tokens, --samples or --steps.")
    notes.append("Times and costs are for 1B tokens. Give your own number with --tokens.")
    return DEFAULT_TOKENS
