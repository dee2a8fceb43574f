"""gputop whatif: what a change would do to a job that flags or a file describe."""

import argparse

from gputop import units
from gputop.catalog import Card, Price
from gputop.cli.context import CommandContext, print_json
from gputop.commands.whatif.assumptions import assumptions_of
from gputop.commands.whatif.checks import check_question
from gputop.commands.whatif.flags import EXAMPLES, add_arguments
from gputop.commands.whatif.json_result import whatif_report
from gputop.commands.whatif.recorded import JobDescription, recorded_job
from gputop.commands.whatif.text import whatif_lines
from gputop.errors import GputopError, usage_error
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload
from gputop.estimate.speed.forecast import Setting, change_between, forecast
from gputop.render.terminal import print_lines

__all__ = ["EXAMPLES", "SHARED_FLAGS", "add_arguments", "run"]

SHARED_FLAGS = ("know",)

CHANGE_FLAGS = ("to", "to_batch", "to_precision", "to_gpus", "to_slice", "to_power_limit")


def run(args: argparse.Namespace) -> int:
    """Forecast the change that the flags ask about, print the result, and return the exit status."""
    context = CommandContext.of(args)
    if not any(getattr(args, name) for name in CHANGE_FLAGS):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in CHANGE_FLAGS)
        raise usage_error(f"Nothing to change. Give one or more of {flags}.")
    new_card = context.catalog.one(args.to) if args.to else None
    job = recorded_job(context) if context.is_recorded else JobDescription()
    card = context.catalog.one(args.gpu) if args.gpu else job.card
    if card != job.card:  # the recorded price and free memory were those of another card
        job = job._replace(card=card, price=None, available_bytes=None)
    workload = _workload_with_flags(args, job.workload)
    price = _current_price(context, job)
    current = Setting(job.card, args.gpus or job.gpus, workload.precision, workload.batch, price=price)
    proposed = _proposed_setting(context, current, new_card)
    check_question(args, workload, current, proposed)
    change = change_between(current, proposed, batch_is_stated=bool(args.to_batch))
    result = forecast(workload, current, proposed, change, job.available_bytes)
    if result is None:
        needs = "fp32_tflops and bandwidth_gbs for another GPU, and tdp_w or --power-w for a power limit"
        raise GputopError("no-estimate", f"The catalog lacks a figure: whatif needs {needs}.")
    result = result._replace(memory_bytes=_memory_per_gpu(result.memory_bytes, workload, current.gpus / proposed.gpus))
    assumptions = list(assumptions_of(workload, current, proposed, change))
    if args.json:
        print_json(whatif_report(job, workload, current, proposed, result, assumptions))
    else:
        print_lines(whatif_lines(job, workload, current, proposed, result, assumptions), context.appearance)
    return 0


def _memory_per_gpu(memory: Estimate | None, workload: Workload, factor: float) -> Estimate | None:
    """Return the memory of one GPU after a change in the number of GPUs. `factor` is the old number over the new.

    An LLM that generates text is taken to split its layers among its GPUs, so its memory scales by `factor`. Any other
    job is likely to have a replica on each GPU, so its estimate stays. But it may be sharded, which no GPU reading
    shows, so on fewer GPUs its upper bound grows.
    """
    if memory is None:
        return None
    high = memory.high * max(factor, 1)
    if workload.generates:
        return Estimate(memory.value * factor, memory.low * min(factor, 1), high)
    return memory._replace(high=high)


def _workload_with_flags(args: argparse.Namespace, recorded: Workload) -> Workload:
    """Return the recorded workload, with each fact that a flag gives replaced."""
    if args.util is not None:  # drop the recorded readings of the load, which would take priority over --util
        recorded = recorded._replace(sm_active_pct=None, starved=None)
    given = {
        "kind": args.workload,
        "family": args.family,
        "precision": args.precision,
        "batch": args.batch,
        "util_pct": args.util,
        "sm_active_pct": args.sm_active,
        "power_w": args.power_w,
        "memory_bytes": args.memory_mib * units.MIB if args.memory_mib else None,
    }
    return recorded._replace(**{name: value for name, value in given.items() if value is not None})


def _current_price(context: CommandContext, job: JobDescription) -> Price | None:
    """Return the price of one of the job's GPUs: --price, else the recording's or the config's, else the catalog's."""
    config_usd = None if context.is_recorded else context.config.price
    if usd_per_hour := context.args.price or config_usd:
        return Price(usd_per_hour)
    return job.price or (context.catalog.price(job.card) if job.card else None)


def _proposed_setting(context: CommandContext, current: Setting, new_card: Card | None) -> Setting:
    """Return the current setting with every --to flag applied."""
    args, price = context.args, current.price
    if args.to_price:
        price = Price(args.to_price)
    elif new_card and new_card != current.card:
        price = context.catalog.price(new_card)
    return Setting(
        card=new_card or current.card,
        gpus=args.to_gpus or current.gpus,
        precision=args.to_precision or current.precision,
        batch=args.to_batch or current.batch,
        sevenths=int(args.to_slice.removesuffix("g")) if args.to_slice else None,
        power_limit_w=args.to_power_limit,
        price=price,
    )
