"""gputop plan: which GPUs finish a training run soonest, or cheapest."""

import argparse
from math import inf

from gputop import units
from gputop.cli.context import CommandContext, print_json
from gputop.cli.progress import Progress
from gputop.cli.training_job.check import not_judged
from gputop.cli.training_job.model import model_of
from gputop.commands.plan.answer import answer_request
from gputop.commands.plan.flags import EXAMPLES, add_arguments
from gputop.commands.plan.json_result import plan_report, unknown_report
from gputop.commands.plan.machines import available_machines
from gputop.commands.plan.request import build_request
from gputop.commands.plan.search import anything_fits, search
from gputop.commands.plan.search_space import SearchSpace, tensor_groups_fit
from gputop.commands.plan.step_time import SpeedModel
from gputop.commands.plan.text import plan_lines, unknown_lines
from gputop.errors import CHECK_FAILED, GputopError
from gputop.estimate.models.keys import UnknownArchitectureError
from gputop.estimate.models.model import Model
from gputop.estimate.models.shape import Shape
from gputop.pytorch.trace.client import Tracer
from gputop.render.terminal import print_lines, text_width

__all__ = ["EXAMPLES", "SHARED_FLAGS", "add_arguments", "run"]

SHARED_FLAGS = ()
PROGRESS_AFTER_S = 0.5  # a quicker search shows no progress line


def run(args: argparse.Namespace) -> int:
    """Search for the fastest and cheapest ways to run the job on GPUs, print them, and return the exit status."""
    context = CommandContext.of(args)
    machines = available_machines(context)
    with Progress(context.appearance) as progress, Tracer(progress=progress.show) as tracer:
        model = model_of(args, tracer)
    try:
        request = build_request(context, model, machines)
    except UnknownArchitectureError as error:
        return _print_unknown(context, model, str(error))
    with Progress(context.appearance, PROGRESS_AFTER_S) as progress:
        pareto_front = search(
            request.space, request.speed_model, lambda share: progress.show(share, "Searching layouts")
        )
        if not pareto_front:
            _raise_unless_out_of_memory(request.space, request.speed_model)
            progress.show(None, "Nothing fits. Looking for what would")
        answer = answer_request(request, pareto_front)
    if args.json:
        print_json(plan_report(request, answer))
    else:
        print_lines(plan_lines(request, answer, text_width(), show_all=args.all), context.appearance)
    if not args.check or answer.verdict == "yes":
        return 0
    return not_judged(answer.reason) if answer.reason else CHECK_FAILED


def _print_unknown(context: CommandContext, model: Model, reason: str) -> int:
    """Print the answer for a model whose memory cannot be estimated, and return the exit status."""
    if context.args.json:
        print_json(unknown_report(model.name, model.parameters, reason))
    else:
        print_lines(unknown_lines(reason, text_width()), context.appearance)
    return not_judged(reason) if context.args.check else 0


def _has_any_layout(space: SearchSpace, shape: Shape) -> bool:
    """Say whether the flags allow any split of the job over the machines, whether or not it fits in memory.

    `depth` is the number of pipeline stages, `width` the GPUs in each stage, and a node is a kind of machine.
    """
    return any(
        node.most_stages(width) and tensor_groups_fit(node, recipe)
        for width in space.widths()
        for depth in space.depths(shape, width)
        for recipe in space.recipes(shape, width, pipelined=depth > 1)
        for node in space.nodes
    )


def _raise_unless_out_of_memory(space: SearchSpace, speed_model: SpeedModel) -> None:
    """Raise GputopError if the search found nothing because of the budget or the flags, and not because of memory."""
    if space.most_usd_per_hour < inf and anything_fits(space._replace(most_usd_per_hour=inf), speed_model):
        limit = units.dollars(space.most_usd_per_hour)
        raise GputopError("no-layout", f"Every layout that fits costs more than the config's budget, {limit} an hour.")
    if _has_any_layout(space, speed_model.shape):
        return
    settings = {"global-batch": space.global_batch} | space.fixed._replace(checkpointing=None)._asdict()
    flags = " ".join(f"--{name} {value}" for name, value in settings.items() if value is not None)
    available_gpus = sum(node.gpus * node.copies for node in space.nodes)
    if (space.fixed.gpus or 0) > available_gpus:
        cause = f"There are only {available_gpus} GPUs"
    else:
        cause = "The global batch must be --batch × --accumulation × the replicas, and --tensor must stay in a machine"
    raise GputopError("no-layout", f"No layout of these machines has {flags}. {cause}.")
