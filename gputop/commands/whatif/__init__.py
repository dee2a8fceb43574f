"""gputop whatif: what a change would do to a job that flags or a file describe."""

import argparse

from gputop import units
from gputop.catalog import Card, Price
from gputop.cli.setup import CommandContext, print_json
from gputop.commands.whatif.answer import as_json, as_lines
from gputop.commands.whatif.assumptions import assumed_for
from gputop.commands.whatif.flags import add_arguments
from gputop.commands.whatif.recorded import Described, recorded_job
from gputop.errors import GputopError
from gputop.estimate.ranges import Estimate
from gputop.estimate.speed import Workload, supports
from gputop.estimate.speed.forecast import Setting, change_between, forecast
from gputop.estimate.speed.power import LOWEST_LIMIT_SHARE
from gputop.estimate.speed.speed import precision_is_modelled
from gputop.render.terminal import print_lines

__all__ = ["SHARED_FLAGS", "add_arguments", "run"]

SHARED_FLAGS = ("know",)

CHANGES = ("to", "to_batch", "to_precision", "to_gpus", "to_slice", "to_power_limit")
SM_OVER_UTIL_PCT = 10  # the two are sampled apart, so their means can cross by a little
HIGHEST_LIMIT_SHARE = 1.5  # of the TDP: an RTX 4090 can be raised from 450 to 600 W


def run(args: argparse.Namespace) -> int:
    setup = CommandContext.of(args)
    if not any(getattr(args, name) for name in CHANGES):
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in CHANGES)
        raise GputopError("usage", f"Nothing to change. Give one or more of {flags}.")
    target = setup.catalog.one(args.to) if args.to else None
    job = recorded_job(setup) if setup.is_recorded else Described()
    card = setup.catalog.one(args.gpu) if args.gpu else job.card
    job = job if card == job.card else job._replace(card=card, price=None, available_bytes=None)
    work = _workload(args, job.work)
    now, to = _settings(setup, job, work, target)
    _check_cards(args, work, now, to)
    _check_precisions(work, now, to)
    change = change_between(now, to, batch_is_stated=bool(args.to_batch))
    result = forecast(work, now, to, change, job.available_bytes)
    if result is None:
        needs = "fp32_tflops and bandwidth_gbs for another GPU, and tdp_w or --power-w for a power limit"
        raise GputopError("no-estimate", f"The catalog lacks a figure: whatif needs {needs}.")
    result = result._replace(memory_bytes=_on_other_gpus(result.memory_bytes, work, now.gpus / to.gpus))
    assumed = list(assumed_for(work, now, to, change))
    if args.json:
        print_json(as_json(job, work, now, to, result, assumed))
    else:
        print_lines(as_lines(job, work, now, to, result, assumed), setup.look)
    return 0


def _on_other_gpus(memory: Estimate | None, work: Workload, factor: float) -> Estimate | None:
    """Return the memory of one GPU when the job has `factor` times fewer of them.

    The GPUs of an LLM that generates split its layers. Those of any other job are likely replicas, but they may shard
    the model or the optimizer's state, which no reading shows. So on fewer GPUs the safe bound is for a sharded job.
    """
    if memory is None:
        return None
    likely = memory.value * factor if work.generates else memory.value
    return Estimate(likely, memory.low * min(factor, 1) if work.generates else memory.low, memory.high * max(factor, 1))


def _workload(args: argparse.Namespace, recorded: Workload) -> Workload:
    if args.util is not None:  # or the file's counters and gaps would outrank it
        recorded = recorded._replace(sm_active_pct=None, starved=None)
    given = {
        "kind": args.workload,
        "family": args.family,
        "precision": args.precision,
        "batch": args.batch,
        "util_pct": args.util,
        "sm_active_pct": args.sm_active,
        "power_w": args.power_w,
        "memory_bytes": args.memory_mib and args.memory_mib * units.MIB,
    }
    return recorded._replace(**{name: value for name, value in given.items() if value is not None})


def _settings(setup: CommandContext, job: Described, work: Workload, target: Card | None) -> tuple[Setting, Setting]:
    args, listed = setup.args, setup.catalog.price
    own_usd = args.price or (None if setup.is_recorded else setup.config.price)
    price = Price(own_usd) if own_usd else job.price or (listed(job.card) if job.card else None)
    new_price = listed(target) if target and target != job.card else price
    now = Setting(job.card, args.gpus or job.gpus, work.precision, work.batch, price=price)
    return now, Setting(
        target or now.card,
        args.to_gpus or now.gpus,
        args.to_precision or now.precision,
        args.to_batch or now.batch,
        int(args.to_slice[0]) if args.to_slice else None,
        args.to_power_limit,
        Price(args.to_price) if args.to_price else new_price,
    )


def _check_cards(args: argparse.Namespace, work: Workload, now: Setting, to: Setting) -> None:
    if args.to_batch and not now.batch:
        raise GputopError("usage", "--to-batch needs the batch size now. Give it with --batch.")
    if args.util is not None and (args.sm_active or 0) > args.util + SM_OVER_UTIL_PCT:
        raise GputopError("usage", "--sm-active cannot exceed --util: SMs are active only while a kernel runs.")
    if now.card is None or to.card is None:
        if args.to or args.to_gpus or args.to_slice or args.to_power_limit:
            raise GputopError("usage", "The GPU that the job runs on is unknown. Name it with --gpu ID.")
        return
    if args.memory_mib and (work.memory_bytes or 0) > now.card.memory_gb * units.GIB:
        has = f"{now.card.label} has {now.card.memory_gb:g} GB"
        raise GputopError("usage", f"--memory-mib is the memory of one GPU, in MiB, and the {has}.")
    if to.sevenths and not to.card.has_seven_slices:
        raise GputopError("unsupported", f"The {to.card.label} does not divide into seven MIG slices.")
    if to.sevenths and to.gpus > 1:
        raise GputopError("unsupported", "MIG slices cannot work together. Add --to-gpus 1.")
    if to.power_limit_w and to.card.tdp_w and to.power_limit_w > HIGHEST_LIMIT_SHARE * to.card.tdp_w:
        raise GputopError("usage", f"--to-power-limit is in watts, and the {to.card.label} has {to.card.tdp_w:g}.")
    if to.power_limit_w and to.power_limit_w < (lowest_w := LOWEST_LIMIT_SHARE * (to.card.tdp_w or 0)):
        raise GputopError("no-estimate", f"No run was measured below a third of the TDP, here {lowest_w:.0f} W.")


def _check_precisions(work: Workload, now: Setting, to: Setting) -> None:
    """A job that allows TF32 runs in fp32 where there is none, but asking to switch to it there is a mistake."""
    switched = to.precision != now.precision
    for setting, chosen in ((now, False), (to, switched)):
        card, precision = setting.card, setting.precision
        if card and precision and not supports(card, precision) and (chosen or precision != "tf32"):
            flag = "--precision" if setting is now else "--to-precision"
            raise GputopError("unsupported", f"The {card.label} has no {precision}. Try {flag} fp16.")
        if switched and precision and not precision_is_modelled(work, precision):
            hint = "Give --workload llm-decode or llm-prefill, if it is one."
            raise GputopError("no-estimate", f"Only an LLM that generates was measured in {precision}. {hint}")
